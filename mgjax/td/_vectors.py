"""Feature vectors, sparse or dense, and running sums of them that do not stall in float32."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from mgjax._jax.native import MAX_OPERAND
from mgjax._jax.pytree import pytree, replaced, static
from mgjax._sparse.layouts import FUSED_SLOTS, row, sum_slots
from mgjax.td._slots import add_compensated, add_compensated_at, add_compensated_at_distinct, add_slots, rows

_FEW_ROWS = 4
_LANES = 16  # the numbers that one vector instruction adds


@pytree
class Vector:
    """A vector as `values` in slots. A slot's place is in `indices`, where repeats add up.

    Without indices the vector is dense. A padding slot has the value 0.
    """

    indices: jax.Array | None
    values: jax.Array
    size: int = static()
    distinct: bool = static(default=False)  # whether it is known that no index repeats

    def __mul__(self, factor: Any) -> "Vector":
        """Times a scalar, or one factor for each slot."""
        return replaced(self, values=self.values * factor)

    def __add__(self, other: "Vector") -> "Vector":
        if self.indices is None and other.indices is None:
            return dense(self.values + other.values)
        if self.indices is None or other.indices is None:
            return dense(self.to_dense() + other.to_dense())
        indices = jnp.concatenate([self.indices, other.indices])
        return Vector(indices, jnp.concatenate([self.values, other.values]), self.size)

    def pick(self, array: jax.Array, axis: int = 0) -> jax.Array:
        """The entries of a dense array that belong to the slots."""
        return array if self.indices is None else rows(array, self.indices, axis)

    def dot(self, array: jax.Array) -> jax.Array:
        """The product with a dense [size] or [size, n] array."""
        if array.ndim == 1:
            return (self.pick(array) * self.values).sum()
        # Slices vectorise, and a gather does not.
        if self.indices is not None and len(self.indices) <= _FEW_ROWS:
            terms = [
                row(array, index) * value for index, value in zip(self.indices, self.values, strict=True)
            ]
            return sum(terms[1:], terms[0])
        return jnp.matmul(self.values, self.pick(array), precision="highest")

    def mix_columns(self, array: jax.Array) -> jax.Array:
        """`array @ self`."""
        columns = self.pick(array, axis=1)
        if columns.size <= MAX_OPERAND:  # A native loop cannot hold this kind of `matmul`.
            return (columns * self.values).sum(axis=1)
        return jnp.matmul(columns, self.values, precision="highest")

    def add_to(self, array: jax.Array) -> jax.Array:
        if self.indices is None:
            return array + self.values
        if len(self.indices) == 1:  # A comparison fuses with the pass that made `array`.
            return array + jnp.where(lax.iota(jnp.int32, self.size) == self.indices, self.values, 0)
        return add_slots(array, (self.indices,), self.values)

    def to_dense(self) -> jax.Array:
        return self.add_to(jnp.zeros(self.size, self.values.dtype))


def dense(values: jax.Array) -> Vector:
    return Vector(None, values, len(values))


@pytree
class Sum:
    """A running sum with its rounding error beside it (Kahan, 1965).

    A float32 weight near 10,000 ignores increments below 0.0005. At discount 0.9999 and step 0.01,
    plain TD would therefore stop 5% short of the value.
    """

    parts: jax.Array  # [2, size, ...]: the rounded sum, and what rounding has left out

    @staticmethod
    def of(total: jax.Array) -> "Sum":
        return Sum(jnp.stack([total, jnp.zeros_like(total)]))

    @property
    def total(self) -> jax.Array:
        return self.parts[0] + self.parts[1]

    def at(self, vector: Vector) -> jax.Array:
        """The entries that belong to the slots of `vector`."""
        parts = vector.pick(self.parts, axis=1)
        return parts[0] + parts[1]

    def dot(self, vector: Vector) -> jax.Array:
        terms = self.at(vector) * vector.values
        if len(terms) > 4 * _LANES:  # A plain sum is one chain of additions, which cannot be vectorised.
            terms = sum_slots(jnp.pad(terms, (0, -len(terms) % _LANES)).reshape(-1, _LANES))
        return terms.sum()

    def left_product(self, vector: jax.Array) -> jax.Array:
        """`vector @ matrix` for the rounded sum. A native loop would copy the matrix for a `matmul`."""
        if len(vector) <= FUSED_SLOTS:
            return sum_slots(vector[:, None] * self.parts[0])
        return jnp.matmul(vector, self.parts[0], precision="highest")

    def add(self, vector: Vector, active: Vector | None = None, amount: Any = None) -> "Sum":
        """Add a vector, in time proportional to its slots, and `amount` times `active` if that is given.

        A dense vector that is large only where `active` has lately been, as a trace is, takes one pass
        in place: it joins the remainders, and only those of the active slots are carried over.
        """
        if vector.indices is None and active is not None and active.indices is not None:
            # The product with 0 makes this write wait for every read, or XLA would copy the table.
            extra = 0 * vector.values[0] + active.values * (0 if amount is None else amount)
            return self._add((active.indices,), extra, active.distinct).add_uncarried(vector)
        if active is not None and amount is not None:
            vector = vector + active * amount
        return self._add((vector.indices,), vector.values, vector.distinct)

    def add_uncarried(self, vector: Vector, start: int = 0) -> "Sum":
        """Add to the remainders from `start` on, in place. A later `add` at a slot carries it over."""
        if vector.indices is not None:
            flat = add_slots(
                self.parts.ravel(), (vector.indices + (self.parts.shape[1] + start),), vector.values
            )
            return Sum(flat.reshape(self.parts.shape))
        remainders = self.parts[1:, start : start + vector.size] + vector.values
        return Sum(lax.dynamic_update_slice(self.parts, remainders, (1, start)))

    def mix_rows(self, vector: Vector, width: int) -> jax.Array:
        """`vector @ table`, [width], for a flat table with rows of this width."""
        return sum_slots(Sum(self.parts.reshape(2, -1, width)).at(vector) * vector.values[:, None])

    def add_rows(self, vector: Vector, changes: jax.Array) -> "Sum":
        """Add a row to such a table for each slot of `vector`. One write for a row is faster than several."""
        table = Sum(self.parts.reshape(2, -1, changes.shape[1]))
        return Sum(table._add((vector.indices,), changes, vector.distinct).parts.reshape(2, -1))

    def add_outer(self, left: Vector, right: Vector) -> "Sum":
        """Add an outer product to a matrix. `left` is sparse wherever `right` is."""
        values = left.values[:, None] * right.values
        if left.indices is None or right.indices is None:
            return self._add((left.indices,), values)
        places = jnp.meshgrid(left.indices, right.indices, indexing="ij")
        return self._add(tuple(place.ravel() for place in places), values.ravel())

    def _add(self, places: tuple[Any, ...], values: jax.Array, distinct: bool = False) -> "Sum":
        if places[0] is None:
            return Sum(add_compensated(self.parts, values))
        return Sum(
            (add_compensated_at_distinct if distinct else add_compensated_at)(self.parts, places, values)
        )
