"""Linear operators on the device, dense or sparse by their layout."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse as sp

from mgjax._core.layout import Layout, pack
from mgjax._core.pytree import Leaf, pytree, replaced, static


@pytree
class Matrix:
    """A rectangular matrix, or the transpose of the one stored."""

    layout: Layout
    values: Leaf
    transposed: bool = static(default=False)

    def __matmul__(self, vector: jax.Array) -> jax.Array:
        if self.transposed:
            return self.layout.sum_columns(lambda m, at_row, _: m * at_row(vector), self.values)
        return self.layout.sum_rows(lambda m, _, at_column: m * at_column(vector), self.values)

    @property
    def T(self) -> "Matrix":
        return replaced(self, transposed=not self.transposed)

    @classmethod
    def from_scipy(cls, matrix: sp.sparray, dtype: Any) -> "Matrix":
        return cls(*pack(sp.csr_array(matrix), dtype))

    def to_scipy(self) -> sp.csr_array:
        matrix = self.layout.to_scipy(self.values)
        matrix.eliminate_zeros()
        return sp.csr_array(matrix.T) if self.transposed else matrix


@pytree
class Operator:
    """A square matrix as (Av)_i = leak_i·v_i + Σ_j weights_ij·(v_i - v_j).

    The leak is the row sum, and the weights are the negated entries off the diagonal. Near discount 1
    the vectors are large and nearly constant, and this form does not lose their small image.
    """

    layout: Layout
    weights: Leaf
    leak: Leaf
    diagonal: Leaf

    def __matmul__(self, vector: jax.Array) -> jax.Array:
        def term(weight: jax.Array, at_row: Any, at_column: Any) -> jax.Array:
            return weight * (at_row(vector) - at_column(vector))

        return self.leak * vector + self.layout.sum_rows(term, self.weights)

    def transposed_product(self, vector: jax.Array) -> jax.Array:
        return self.diagonal * vector - Matrix(self.layout, self.weights).T @ vector

    @property
    def size(self) -> int:
        return self.layout.shape[0]

    @classmethod
    def from_weights(cls, layout: Layout, weights: jax.Array, leak: jax.Array) -> "Operator":
        """`weights` must be zero on the diagonal."""
        return cls(layout, weights, leak, leak + layout.sum_rows(lambda weight, *_: weight, weights))

    def to_dense(self) -> jax.Array:
        return jnp.diag(self.diagonal) - self.layout.to_dense(self.weights)

    def to_scipy(self) -> sp.csr_array:
        weights = self.layout.to_scipy(self.weights)
        return sp.csr_array(sp.diags_array(np.asarray(self.leak) + weights.sum(axis=1)) - weights)


def astype(tree: Any, dtype: Any) -> Any:
    """A pytree with its floating-point leaves cast."""
    return jax.tree.map(
        lambda leaf: leaf.astype(dtype) if jnp.issubdtype(leaf.dtype, jnp.floating) else leaf, tree
    )


def ratio(numerator: jax.Array | float, denominator: jax.Array) -> jax.Array:
    """The quotient, and 0 where the denominator is 0."""
    return jnp.where(denominator != 0, numerator / jnp.where(denominator != 0, denominator, 1), 0)


def sup_norm(vector: jax.Array) -> jax.Array:
    """max|vector|, and infinity if it holds NaN. XLA's maximum of a long vector skips NaN on the CPU."""
    return jnp.where(jnp.isnan(vector), jnp.inf, abs(vector)).max()
