"""LU factors of I - γP: dense on the host or the device, and banded or sparse on the host.

Each factors Aᵀ, whose columns are dominated by their diagonals. No rows are then exchanged, the factors
keep the signs of A, and small entries of a solution are as accurate as large ones.
"""

from functools import partial
from typing import Any

import jax
import numpy as np
from scipy.linalg import lapack
from scipy.sparse.linalg import splu

from mgjax._jax.forms import on_device
from mgjax._jax.pytree import Leaf, astype, pytree, replaced, static
from mgjax._sparse.csr import permuted
from mgjax._sparse.operators import Operator


@pytree
class Factors:
    """`factors @ vector` is A⁻¹·vector."""

    transposed: bool = static()

    @property
    def T(self) -> "Factors":
        return replaced(self, transposed=not self.transposed)

    def __matmul__(self, vector: Any) -> Any:
        raise NotImplementedError


@pytree
class DenseFactors(Factors):
    factors: Leaf
    pivots: Leaf | None

    @classmethod
    def of(cls, operator: Operator, dtype: Any = np.float64) -> "DenseFactors":
        if not on_device(operator.diagonal):
            return cls(False, *lapack.dgetrf(operator.to_dense().T, overwrite_a=True)[:2])
        # The slightly larger diagonal wins every tie for the pivot, so the rows keep their order.
        diagonal = operator.diagonal * (1 + (2.0**-48 if dtype == np.float64 else 0))
        matrix = astype(replaced(operator, diagonal=diagonal), dtype).to_dense()
        return cls(False, jax.lax.linalg.lu(matrix.T)[0], None)

    def __matmul__(self, vector: Any) -> Any:
        """On the device, `vector` may also be a matrix."""
        if not on_device(vector):
            return lapack.dgetrs(self.factors, self.pivots, vector, int(not self.transposed))[0]
        solve = partial(
            jax.lax.linalg.triangular_solve, self.factors, left_side=True, transpose_a=not self.transposed
        )
        lower, upper = partial(solve, lower=True, unit_diagonal=True), partial(solve, lower=False)
        columns = vector.astype(self.factors.dtype).reshape(len(vector), -1)
        return (
            (upper(lower(columns)) if self.transposed else lower(upper(columns)))
            .reshape(vector.shape)
            .astype(vector.dtype)
        )


@pytree
class BandFactors(Factors):
    factors: Any
    behind: int = static()
    ahead: int = static()

    @classmethod
    def of(cls, operator: Operator, behind: int, ahead: int) -> "BandFactors":
        """For a chain whose moves go at most `behind` states back and `ahead` states forward."""
        matrix = operator.weights.to_scipy()
        if behind == ahead == 1 < operator.size - 1:
            return cls(
                False, lapack.dgttrf(-matrix.diagonal(1), operator.diagonal, -matrix.diagonal(-1))[:5], 1, 1
            )
        rows, columns = operator.weights.coordinates()
        band = np.zeros((operator.size, behind + 2 * ahead + 1))
        band.put(rows * np.intp(band.shape[1] - 1) + (columns + behind + ahead), -matrix.data)
        band[:, behind + ahead] = operator.diagonal
        return cls(False, lapack.dgbtrf(band.T, ahead, behind, overwrite_ab=True)[:2], behind, ahead)

    def __matmul__(self, vector: np.ndarray) -> np.ndarray:
        if len(self.factors) == 5:
            return lapack.dgttrs(*self.factors, vector, "N" if self.transposed else "T")[0]
        band, pivots = self.factors
        return lapack.dgbtrs(band, self.ahead, self.behind, vector, pivots, int(not self.transposed))[0]


@pytree
class SparseFactors(Factors):
    factors: Any  # None if a pivot vanished
    order: Leaf | None

    @classmethod
    def of(cls, operator: Operator, order: np.ndarray | None = None) -> "SparseFactors":
        """Eliminate the states in this order, or else by minimum degree."""
        matrix = operator.to_scipy()
        if order is not None:
            matrix = permuted(matrix, order)
        # With little fill, SuperLU's wide panels only cost time.
        ordering, panel = ("MMD_AT_PLUS_A", 4) if order is None else ("NATURAL", 1)
        try:
            factors = splu(
                matrix.T, ordering, 0, relax=panel, panel_size=panel, options={"SymmetricMode": True}
            )
        except RuntimeError:
            factors = None
        return cls(False, factors, order)

    def __matmul__(self, vector: np.ndarray) -> np.ndarray:
        if self.factors is None:
            return np.zeros_like(vector)
        side = "N" if self.transposed else "T"
        if self.order is None:
            return self.factors.solve(vector, side).astype(vector.dtype, copy=False)
        result = np.empty_like(vector)
        result[self.order] = self.factors.solve(vector.take(self.order), side)
        return result
