"""A matrix on the device. `HostMatrix` has the same methods, so an algorithm can be given either."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse as sp
from jax import lax

from mgjax._jax.forms import materialised
from mgjax._jax.pytree import Leaf, pytree, replaced, static
from mgjax._sparse.layouts import Dense, Layout, Term, sum_into, sum_slots
from mgjax._sparse.packing import laid_out, pack


@jax.custom_jvp
def _mix_blocks(weights: jax.Array, blocks: jax.Array) -> jax.Array:
    """Σ_a weights[a, s]·blocks[s, a, t], in one kernel with whatever computes the blocks."""
    return sum_slots(weights.T[:, :, None] * blocks, 1)


_mix_blocks.defjvps(
    lambda change, _, weights, blocks: jnp.einsum("as,sat->st", change, blocks, precision="highest"),
    lambda change, _, weights, blocks: (weights.T[:, :, None] * change).sum(axis=1),
)


@pytree
class Merging:
    """All actions' successors together. Every policy's chain has this layout."""

    layout: Layout
    places: Leaf | None  # each entry's index in `layout`; None if no mapping is needed


@pytree
class Matrix:
    """A matrix, or the transpose of the one stored. That of a decision process has row `a * S + s`."""

    layout: Layout
    values: Leaf
    merging: Merging | None = None
    transposed: bool = static(default=False)

    @classmethod
    def from_scipy(cls, matrix: sp.sparray, dtype: Any) -> "Matrix":
        layout, places = pack(matrix := sp.csr_array(matrix))
        return cls(layout, laid_out(layout.size, places, matrix.data.astype(dtype)))

    def to_scipy(self) -> sp.csr_array:
        matrix = self.layout.to_scipy(self.values)
        matrix.eliminate_zeros()
        return sp.csr_array(matrix.T) if self.transposed else matrix

    def to_dense(self) -> jax.Array:
        dense = self.layout.to_dense(self.values)
        return dense.T if self.transposed else dense

    @property
    def shape(self) -> tuple[int, int]:
        return self.layout.shape[::-1] if self.transposed else self.layout.shape

    @property
    def size(self) -> int:
        return self.layout.size

    @property
    def longest_row(self) -> int:
        """An upper limit that is known at compile time."""
        if self.transposed:
            return self.shape[1] if isinstance(self.layout, Dense) else self.size
        return self.layout.longest_row

    @property
    def fuses(self) -> bool:
        """Whether a sum of any terms costs no more than a plain product does."""
        return not isinstance(self.layout, Dense)

    @property
    def T(self) -> "Matrix":
        return replaced(self, transposed=not self.transposed)

    def coordinates(self) -> tuple[jax.Array, jax.Array]:
        """The row and the column of each value."""
        rows, columns = self.layout.coordinates(jnp)
        return (columns, rows) if self.transposed else (rows, columns)

    def __matmul__(self, vector: jax.Array) -> jax.Array:
        if self.fuses:
            return self.sum_rows(lambda value, _, at_column: value * at_column(vector))
        rows = self.values.reshape(self.layout.shape)
        if self.transposed:
            return jnp.matmul(vector.reshape(-1, rows.shape[1]).T.ravel(), rows, precision="highest")
        return jnp.matmul(rows, vector, precision="highest").reshape(vector.size, -1).T.ravel()

    def _as_stored(self, term: Term) -> Term:
        return (lambda value, at_row, at_column: term(value, at_column, at_row)) if self.transposed else term

    def map(self, term: Term) -> "Matrix":
        """The matrix of each entry's term."""
        return replaced(self, values=self.layout.map(self._as_stored(term), self.values))

    def sum_rows(self, term: Term) -> jax.Array:
        total = self.layout.sum_columns if self.transposed else self.layout.sum_rows
        return total(self._as_stored(term), self.values)

    def sum_row_pairs(self, terms: Callable[..., tuple[jax.Array, jax.Array]]) -> tuple[jax.Array, jax.Array]:
        """Two sums over the same entries. They are computed as one complex sum, which takes one pass."""
        if not self.fuses:
            return self.sum_rows(lambda *entry: terms(*entry)[0]), self.sum_rows(
                lambda *entry: terms(*entry)[1]
            )
        sums = self.sum_rows(lambda *entry: lax.complex(*terms(*entry)))
        return sums.real, sums.imag

    def row_sums(self) -> jax.Array:
        return self.sum_rows(lambda value, *_: value)

    def with_values(self, values: Leaf) -> "Matrix":
        return replaced(self, values=values)

    def scale_rows(self, factors: jax.Array) -> "Matrix":
        """The row of a forbidden action may hold anything, so what is not finite counts as 0."""
        return self.map(lambda value, at_row, _: jnp.where(jnp.isfinite(value), value, 0) * at_row(factors))

    def without_loops(self) -> "Matrix":
        """With no entry that leads from a state to itself."""
        states = jnp.arange(self.shape[1], dtype=np.int32)
        owners = jnp.tile(states, self.shape[0] // self.shape[1])
        moves = self.map(
            lambda value, at_row, at_column: jnp.where(at_row(owners) == at_column(states), 0, value)
        )
        # Every later product reads these, so XLA should write them out once.
        return moves.with_values(materialised(moves.values))

    def under(self, policy: jax.Array) -> "Matrix":
        """Each state's rows combined by a policy: actions [S], or weights [A, S]."""
        assert self.merging is not None
        if isinstance(self.layout, Dense):
            blocks = self.layout.blocks(self.values)
            if policy.ndim == 1:
                values = jax.vmap(lambda rows, action: rows[action])(blocks, policy)
            else:
                values = _mix_blocks(policy, blocks)
            return Matrix(self.merging.layout, values.ravel())
        if policy.ndim == 1:
            policy = jax.nn.one_hot(policy, self.shape[0] // self.shape[1], dtype=self.values.dtype, axis=0)
        values = self.scale_rows(policy.ravel()).values
        if self.merging.places is not None:
            values = sum_into(self.merging.layout.size, self.merging.places, values)
        return Matrix(self.merging.layout, values)
