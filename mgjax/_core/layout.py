"""Where a matrix keeps its entries on the device: dense, or in padded rows.

A layout holds the positions only. The numbers travel beside it as one flat vector, `values`, so
that they can be differentiated, batched and refreshed without touching the structure.

Products are written as a `term(values, at_row, at_column)`, where `at_row(x)` and `at_column(x)`
give x at each entry's row and column. One term then serves both layouts. In the padded one, x
may be a block of vectors, [size, count], if `values` has a trailing axis of 1.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse as sp
from jax import lax
from jax.experimental.sparse import BCOO

from mgjax._core.limits import check_index_range
from mgjax._core.pytree import Leaf, pytree, static

Lookup = Callable[[jax.Array], jax.Array]
Term = Callable[[jax.Array, Lookup, Lookup], jax.Array]

# A scattered entry costs about as much as this many padded ones.
_SCATTER_COST = 4
# A matrix this small is padded in full: a second operation would cost more than the padding.
_SMALL = 2**14
# XLA splits a longer sum in two, and then writes its terms out.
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
    """`vector.at[indices].add(updates)`, likewise."""
    numbers = lax.ScatterDimensionNumbers(tuple(range(1, vector.ndim)), (0,), (0,))
    return lax.scatter_add(vector, indices[:, None], updates, numbers, mode="promise_in_bounds")


def sum_into(size: int, indices: jax.Array, updates: jax.Array) -> jax.Array:
    return add_at(jnp.zeros((size, *updates.shape[1:]), updates.dtype), indices, updates)


@jax.custom_jvp
def sum_slots(terms: jax.Array) -> jax.Array:
    """`terms.sum(axis=0)` for a short axis, in one kernel with whatever computes the terms.

    On the CPU XLA hands a sum that it recognises to a library, which needs the terms written out first.
    """
    if len(terms) == 1:
        return terms[0]
    return lax.reduce(terms, np.zeros((), terms.dtype), lambda first, second: -(-first - second), (0,))


sum_slots.defjvp(lambda terms, tangents: (sum_slots(*terms), tangents[0].sum(axis=0)))


@pytree
class Dense:
    """Every entry, row by row."""

    shape: tuple[int, int] = static()

    @property
    def size(self) -> int:
        return self.shape[0] * self.shape[1]

    def rows(self) -> jax.Array:
        return lax.broadcasted_iota(jnp.int32, self.shape, 0).ravel()

    def columns(self) -> jax.Array:
        return lax.broadcasted_iota(jnp.int32, self.shape, 1).ravel()

    def _terms(self, term: Term, values: jax.Array) -> jax.Array:
        return term(values.reshape(self.shape), lambda x: x[:, None], lambda x: x[None, :])

    def map(self, term: Term, values: jax.Array) -> jax.Array:
        return self._terms(term, values).ravel()

    def sum_rows(self, term: Term, values: jax.Array) -> jax.Array:
        return self._terms(term, values).sum(axis=1)

    def sum_columns(self, term: Term, values: jax.Array) -> jax.Array:
        return self._terms(term, values).sum(axis=0)

    def to_scipy(self, values: Any, dtype: Any = np.float64) -> sp.csr_array:
        return sp.csr_array(np.asarray(values, dtype).reshape(self.shape))

    def to_jax(self, values: jax.Array) -> jax.Array:
        return values.reshape(self.shape)

    to_dense = to_jax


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

    @property
    def size(self) -> int:
        return self.slots.size + self.overflow_rows.size

    def rows(self) -> jax.Array:
        padded = lax.broadcasted_iota(jnp.int32, self.slots.shape, 1)
        return jnp.concatenate([padded.ravel(), self.overflow_rows])

    def columns(self) -> jax.Array:
        return jnp.concatenate([self.slots.ravel(), self.overflow_columns])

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
        if self.overflow_rows.size:
            total = add_at(total, self.overflow_rows, self._overflow(term, values))
        return total

    def sum_columns(self, term: Term, values: jax.Array) -> jax.Array:
        return sum_into(self.shape[1], self.columns(), self.map(term, values))

    def to_scipy(self, values: Any, dtype: Any = np.float64) -> sp.csr_array:
        """A fresh CSR array that keeps stored zeros and padding. Its rows may be unsorted."""
        values, slots = np.asarray(values), np.asarray(self.slots)
        width, num_rows = slots.shape
        data = values[: slots.size].reshape(slots.shape).T.astype(dtype, order="C").ravel()
        indices = slots.T.flatten()
        lengths = np.full(num_rows + 1, width, np.int32)
        lengths[0] = 0
        if self.overflow_rows.size:
            rows = np.asarray(self.overflow_rows)
            order = np.argsort(rows, kind="stable")
            ends = (rows[order] + 1) * width
            data = np.insert(data, ends, values[slots.size :][order])
            indices = np.insert(indices, ends, np.asarray(self.overflow_columns)[order])
            lengths[1:] += np.bincount(rows, minlength=num_rows)
        return sp.csr_array((data, indices, np.cumsum(lengths, dtype=np.int32)), shape=self.shape)

    def to_jax(self, values: jax.Array) -> BCOO:
        return BCOO((values, jnp.stack([self.rows(), self.columns()], axis=1)), shape=self.shape)

    def to_dense(self, values: jax.Array) -> jax.Array:
        places = self.rows() * self.shape[1] + self.columns()
        return sum_into(self.shape[0] * self.shape[1], places, values).reshape(self.shape)


Layout = Dense | Padded


def coordinates(rows: Any, columns: Any, shape: tuple[int, int]) -> Padded:
    """A layout that is all overflow, for positions that are traced."""
    return Padded(jnp.zeros((0, shape[0]), jnp.int32), rows, columns, shape)


def _best_width(lengths: np.ndarray) -> int:
    longest = int(lengths.max(initial=0))
    if longest * lengths.size <= _SMALL:
        # Tiny models take one of a few widths, so that they share compiled programs.
        return longest + -longest % 4 if lengths.size <= 256 else longest
    longer = lengths.size - np.cumsum(np.bincount(lengths))
    overflow = np.cumsum(longer[::-1])[::-1]
    cost = np.arange(longest + 1) * lengths.size + _SCATTER_COST * overflow + (overflow > 0) * lengths.size
    return int(np.argmin(cost))


def pack(matrix: sp.csr_array, dtype: Any) -> tuple[Padded, np.ndarray]:
    """The padded layout of a CSR array and its values, both still on the host."""
    num_rows, num_columns = matrix.shape
    lengths = np.diff(matrix.indptr)
    width = _best_width(lengths) if matrix.nnz else 0
    long_rows = np.flatnonzero(lengths > width)
    counts = lengths[long_rows] - width
    rows = np.repeat(long_rows, counts)
    overflow = np.repeat(matrix.indptr[long_rows + 1] - np.cumsum(counts), counts) + np.arange(rows.size)
    check_index_range(width * num_rows + rows.size, "The matrix")

    slots = np.empty((width, num_rows), np.int32)
    values = np.empty(slots.size + rows.size, dtype)
    starts = matrix.indptr[:-1].astype(np.intp)
    for slot in range(width):
        part = values[slot * num_rows : (slot + 1) * num_rows]
        shift = min(slot, matrix.nnz - 1)
        part[:] = matrix.data[shift:].take(starts, mode="clip")
        matrix.indices[shift:].take(starts, mode="clip", out=slots[slot])
        short = np.flatnonzero(lengths <= slot)
        part[short] = 0
        slots[slot, short] = short % num_columns
    values[slots.size :] = matrix.data[overflow]
    layout = Padded(slots, rows.astype(np.int32), matrix.indices[overflow].astype(np.int32), matrix.shape)
    return layout, values


def packed_places(matrix: sp.csr_array, layout: Padded) -> np.ndarray:
    """The place in `values` that `pack` gave to each entry of `matrix`."""
    width, num_rows = layout.slots.shape
    lengths = np.diff(matrix.indptr)
    slot = np.arange(matrix.nnz, dtype=np.int32) - np.repeat(matrix.indptr[:-1], lengths)
    places = slot * np.int32(num_rows) + np.repeat(np.arange(num_rows, dtype=np.int32), lengths)
    places[slot >= width] = np.arange(layout.slots.size, layout.size)
    return places.astype(np.int32, copy=False)


def locate(matrix: sp.csr_array, layout: Padded, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """Likewise for the entries at the given positions. An absent one gets `layout.size`."""
    if not rows.size:
        return np.zeros(0, np.int32)
    offsets = packed_places(matrix, layout) - layout.size
    return (
        sp.csr_array((offsets, matrix.indices, matrix.indptr), shape=matrix.shape)[rows, columns]
        + layout.size
    )


def host_coordinates(layout: Layout) -> tuple[np.ndarray, np.ndarray]:
    """`layout.rows()` and `layout.columns()` in NumPy."""
    if isinstance(layout, Dense):
        return np.divmod(np.arange(layout.size, dtype=np.int32), layout.shape[1])
    width, num_rows = layout.slots.shape
    rows = np.concatenate([np.tile(np.arange(num_rows, dtype=np.int32), width), layout.overflow_rows])
    return rows, np.concatenate([np.asarray(layout.slots).ravel(), layout.overflow_columns])
