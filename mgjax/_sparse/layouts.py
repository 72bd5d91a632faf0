"""Where a matrix keeps its entries on the device: dense, or in padded rows.

A layout holds the positions only. The numbers travel beside it as one flat vector, `values`, so
that they can be differentiated, batched and refreshed without touching the structure.

Products are written as a `term(values, at_row, at_column)`, where `at_row(x)` and `at_column(x)`
give x at each entry's row and column. One term then serves both layouts. In the padded one, x
may be a block of vectors, [size, count], if `values` has a trailing axis of 1.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse as sp
from jax import lax

from mgjax._jax.pytree import Leaf, pytree, static

Lookup = Callable[[jax.Array], jax.Array]
Term = Callable[[jax.Array, Lookup, Lookup], jax.Array]

# The longest sum that XLA fuses. It splits a longer one in two, and writes its terms to memory.
FUSED_SLOTS = 32


def take(vector: jax.Array, indices: jax.Array) -> jax.Array:
    """`vector[indices]` without the bounds checks, which keep XLA from fusing it."""
    numbers = lax.GatherDimensionNumbers(
        tuple(range(indices.ndim, indices.ndim + vector.ndim - 1)), (0,), (0,)
    )
    return lax.gather(vector, indices[..., None], numbers, (1, *vector.shape[1:]), mode="promise_in_bounds")


def row(table: jax.Array, index: Any) -> jax.Array:
    """`table[index]` for a scalar index, without the test for a negative one."""
    return lax.dynamic_index_in_dim(table, index, keepdims=False, allow_negative_indices=False)


def add_at(vector: jax.Array, indices: jax.Array, updates: jax.Array) -> jax.Array:
    """`vector.at[indices].add(updates)`. An index past the end is dropped."""
    numbers = lax.ScatterDimensionNumbers(tuple(range(1, vector.ndim)), (0,), (0,))
    return lax.scatter_add(vector, indices[:, None], updates, numbers, mode="drop")


def sum_into(size: int, indices: jax.Array, updates: jax.Array) -> jax.Array:
    return add_at(jnp.zeros((size, *updates.shape[1:]), updates.dtype), indices, updates)


@partial(jax.custom_jvp, nondiff_argnums=(1,))
def sum_slots(terms: jax.Array, axis: int = 0) -> jax.Array:
    """`terms.sum(axis)` for a short axis, in one kernel with whatever computes the terms.

    On the CPU XLA hands a sum that it recognises to a library, which needs the terms written out first.
    """
    if terms.shape[axis] == 1:
        return terms.squeeze(axis)
    return lax.reduce(terms, np.zeros((), terms.dtype), lambda first, second: -(-first - second), (axis,))


sum_slots.defjvp(lambda axis, terms, tangents: (sum_slots(*terms, axis), tangents[0].sum(axis)))


@pytree
class Groups:
    """Sums of entries by group, as gathers. A GPU's scatter would add a large group's entries one by one.

    Each stage is [width, sums], and lists the results of the stage before that a sum takes; -1 is padding.
    """

    stages: tuple[Leaf, ...]

    def sum(self, entries: jax.Array) -> jax.Array:
        for members in self.stages:
            present = (members >= 0).reshape(members.shape + (1,) * (entries.ndim - 1))
            entries = jnp.where(present, take(entries, jnp.maximum(members, 0)), 0).sum(axis=0)
        return entries


@pytree
class Dense:
    """Every entry. Rows are numbered action by action, but lie in memory state by state, as given."""

    shape: tuple[int, int] = static()

    @property
    def size(self) -> int:
        return self.shape[0] * self.shape[1]

    @property
    def longest_row(self) -> int:
        return self.shape[1]

    def blocks(self, values: Any) -> Any:
        """[S, A, S]."""
        return values.reshape(self.shape[1], -1, self.shape[1])

    def by_state(self, vector: Any) -> Any:
        """One number for each row, as [S, A]."""
        return vector.reshape(-1, self.shape[1]).T

    def coordinates(self, xp: Any) -> tuple[Any, Any]:
        """The row and the column of each value."""
        rows, columns = (xp.arange(size, dtype=np.int32) for size in self.shape)
        return xp.repeat(self.by_state(rows).ravel(), self.shape[1]), xp.tile(columns, self.shape[0])

    def _terms(self, term: Term, values: jax.Array) -> jax.Array:
        if self.shape[0] == self.shape[1]:
            return term(values.reshape(self.shape), lambda x: x[:, None], lambda x: x[None])
        return term(self.blocks(values), lambda x: self.by_state(x)[:, :, None], lambda x: x[None, None])

    def map(self, term: Term, values: jax.Array) -> jax.Array:
        return self._terms(term, values).reshape(values.shape)

    def sum_rows(self, term: Term, values: jax.Array) -> jax.Array:
        terms = self._terms(term, values)
        # Runs of a few entries are summed as they are made, and only those sums are written out.
        run = max(length for length in range(1, FUSED_SLOTS + 1) if self.shape[1] % length == 0)
        return sum_slots(terms.reshape(*terms.shape[:-1], -1, run), terms.ndim).sum(axis=-1).T.ravel()

    def sum_columns(self, term: Term, values: jax.Array) -> jax.Array:
        return self._terms(term, values).reshape(self.shape).sum(axis=0)

    def to_scipy(self, values: Any) -> sp.csr_array:
        return sp.csr_array(self.blocks(np.asarray(values, np.float64)).swapaxes(0, 1).reshape(self.shape))

    def to_dense(self, values: jax.Array) -> jax.Array:
        """The [S, S] matrix. It applies only to a chain."""
        return values.reshape(self.shape)


@pytree
class Padded:
    """Rows padded to one width and stored slot by slot, then the overflow of longer rows.

    A product is then a gather and a sum over slots, which XLA fuses into one kernel. The overflow
    keeps memory in proportion to the nonzeros when a few rows are very long. Padding has the value 0
    and points at the diagonal.
    """

    slots: Leaf  # [width, rows]: the column in each slot
    overflow_rows: Leaf
    overflow_columns: Leaf
    shape: tuple[int, int] = static()
    # With these, sums of the overflow by row, and of all entries by column, need no scatter.
    overflow_groups: Groups | None = None
    column_groups: Groups | None = None

    @property
    def size(self) -> int:
        return self.slots.size + self.overflow_rows.size

    @property
    def longest_row(self) -> int:
        """An upper limit that is known at compile time."""
        return len(self.slots) + self.overflow_rows.size

    def coordinates(self, xp: Any) -> tuple[Any, Any]:
        """The row and the column of each value."""
        padded = xp.tile(xp.arange(self.shape[0], dtype=np.int32), len(self.slots))
        parts = (padded, self.overflow_rows), (xp.asarray(self.slots).ravel(), self.overflow_columns)
        return xp.concatenate(parts[0]), xp.concatenate(parts[1])

    def _overflow(self, term: Term, values: jax.Array) -> jax.Array:
        rows, columns = self.overflow_rows, self.overflow_columns
        return term(values[self.slots.size :], lambda x: take(x, rows), lambda x: take(x, columns))

    def _terms(self, term: Term, values: jax.Array) -> jax.Array:
        padded = values[: self.slots.size].reshape(*self.slots.shape, *values.shape[1:])
        return term(padded, lambda x: x[None], lambda x: take(x, self.slots))

    def map(self, term: Term, values: jax.Array) -> jax.Array:
        """Each entry's term, laid out as `values` is."""
        padded = lax.collapse(self._terms(term, values), 0, 2)
        return jnp.concatenate([padded, self._overflow(term, values)]) if self.overflow_rows.size else padded

    def sum_rows(self, term: Term, values: jax.Array) -> jax.Array:
        total = sum_slots(self._terms(term, values))
        if self.overflow_groups is not None:
            return total + self.overflow_groups.sum(self._overflow(term, values))
        if self.overflow_rows.size:
            total = add_at(total, self.overflow_rows, self._overflow(term, values))
        return total

    def sum_columns(self, term: Term, values: jax.Array) -> jax.Array:
        if self.column_groups is not None:
            return self.column_groups.sum(self.map(term, values))
        return sum_into(self.shape[1], self.coordinates(jnp)[1], self.map(term, values))

    def to_scipy(self, values: Any) -> sp.csr_array:
        """A fresh CSR array that keeps stored zeros, with the padding on its diagonal."""
        return sp.csr_array((np.asarray(values, np.float64), self.coordinates(np)), shape=self.shape)

    def to_dense(self, values: jax.Array) -> jax.Array:
        rows, columns = self.coordinates(jnp)
        return sum_into(self.shape[0] * self.shape[1], rows * self.shape[1] + columns, values).reshape(
            self.shape
        )


Layout = Dense | Padded


def scattered(rows: Any, columns: Any, shape: tuple[int, int]) -> Padded:
    """A layout that is all overflow, for positions that are traced."""
    return Padded(jnp.zeros((0, shape[0]), jnp.int32), rows, columns, shape)
