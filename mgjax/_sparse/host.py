"""A matrix on the host: a SciPy array behind the methods of `Matrix`."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
import scipy.sparse as sp
from scipy.sparse.csgraph import connected_components

from mgjax._sparse.csr import row_indices, with_data, without_zeros
from mgjax._sparse.products import fastest_product

# Setting up a faster product costs about ten products, so it is done only after this many uses.
_MANY_USES = 6
_SMALL = 20_000


class HostMatrix:
    """Wraps a SciPy array and never changes it. The array may be CSC, so that a transpose is free."""

    fuses = False

    def __init__(self, array: sp.csr_array | sp.csc_array) -> None:
        self.array, self._product, self._uses = array, array.__matmul__, 0

    @cached_property
    def csr(self) -> sp.csr_array:
        return self.array.tocsr()

    def to_scipy(self) -> sp.csr_array:
        return self.csr

    def to_dense(self) -> np.ndarray:
        return self.array.toarray()

    @property
    def values(self) -> np.ndarray:
        return self.csr.data

    @property
    def dtype(self) -> np.dtype:
        return self.array.dtype

    @property
    def shape(self) -> tuple[int, int]:
        return self.array.shape

    @property
    def size(self) -> int:
        return self.array.data.size

    @cached_property
    def lengths(self) -> np.ndarray:
        return self.csr.indptr[1:] - self.csr.indptr[:-1]

    @cached_property
    def longest_row(self) -> int:
        return int(self.lengths.max())

    @cached_property
    def components(self) -> np.ndarray:
        """Each state's strongly connected component."""
        return connected_components(self.csr, connection="strong")[1]

    @cached_property
    def rows(self) -> np.ndarray:
        return row_indices(self.csr)

    @cached_property
    def T(self) -> "HostMatrix":
        return HostMatrix(self.array.T)

    def astype(self, dtype: Any) -> "HostMatrix":
        return HostMatrix(with_data(self.array, self.array.data.astype(dtype)))

    def coordinates(self) -> tuple[np.ndarray, np.ndarray]:
        return self.rows, self.csr.indices

    def __matmul__(self, vector: np.ndarray) -> np.ndarray:
        self._uses += 1
        if self._uses == _MANY_USES and self.size > _SMALL and self.size > max(self.shape):
            self._product = fastest_product(self.csr)
        return self._product(vector)

    def _terms(self, term: Callable[..., Any]) -> Any:
        return term(self.values, lambda x: np.repeat(x, self.lengths), lambda x: x.take(self.csr.indices))

    def _sum(self, terms: np.ndarray) -> np.ndarray:
        return with_data(self.csr, terms) @ np.ones(self.shape[1], terms.dtype)

    def map(self, term: Callable[..., Any]) -> "HostMatrix":
        return self.with_values(self._terms(term))

    def sum_rows(self, term: Callable[..., Any]) -> np.ndarray:
        return self._sum(self._terms(term))

    def sum_row_pairs(self, terms: Callable[..., Any]) -> tuple[np.ndarray, np.ndarray]:
        first, second = self._terms(terms)
        return self._sum(first), self._sum(second)

    def row_sums(self) -> np.ndarray:
        return self.array @ np.ones(self.shape[1], self.dtype)

    def with_values(self, values: np.ndarray) -> "HostMatrix":
        return HostMatrix(with_data(self.csr, values))

    def scale_rows(self, factors: np.ndarray) -> "HostMatrix":
        if (factors == factors[0]).all():
            return self if factors[0] == 1 else self.with_values(self.values * factors[0])
        return self.map(lambda value, at_row, _: value * at_row(factors))

    def without_loops(self) -> "HostMatrix":
        """Drop self-loops and stored zeros, so that the remaining entries are the edges of the graph."""
        num_rows, size = self.shape
        owners = (
            self.rows
            if num_rows == size
            else np.repeat(np.tile(np.arange(size, dtype=np.int32), num_rows // size), self.lengths)
        )
        loops = np.flatnonzero(owners == self.csr.indices)
        if not loops.size:
            return HostMatrix(without_zeros(self.csr))
        matrix = self.csr.copy()
        matrix.data[loops] = 0
        matrix.eliminate_zeros()
        return HostMatrix(matrix)

    def under(self, policy: np.ndarray) -> "HostMatrix":
        num_rows, size = self.shape
        states = np.arange(size, dtype=np.int32)
        if policy.ndim == 1:
            chain = self.csr[policy * size + states]
            chain.has_canonical_format = self.csr.has_canonical_format
            chain.sum_duplicates()
            return HostMatrix(chain)
        rows = (states[:, None] + np.arange(0, num_rows, size, dtype=np.int32)).ravel()
        starts = np.arange(0, num_rows + 1, len(policy), dtype=np.int32)
        return HostMatrix(sp.csr_array((policy.T.ravel(), rows, starts), shape=(size, num_rows)) @ self.csr)
