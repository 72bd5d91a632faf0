"""Small tools for SciPy's CSR arrays. Nothing here imports JAX."""

import copy

import numpy as np
import scipy.sparse as sp


def row_indices(matrix: sp.csr_array, dtype: type = np.int32) -> np.ndarray:
    if matrix.nnz < 20_000:
        return np.repeat(np.arange(matrix.shape[0], dtype=dtype), matrix.indptr[1:] - matrix.indptr[:-1])
    return matrix.tocoo(copy=False).row.astype(dtype, copy=False)


def row_entries(matrix: sp.csr_array, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The positions of these rows' entries, row after row, and how many each row has."""
    ends = matrix.indptr.take(rows + 1)
    counts = ends - matrix.indptr.take(rows)
    return np.repeat(ends - np.cumsum(counts), counts) + np.arange(counts.sum()), counts


def with_data(matrix: sp.csr_array, data: np.ndarray) -> sp.csr_array:
    """Other numbers in the same positions, whose index arrays are shared."""
    result = copy.copy(matrix)
    result.data = data
    return result


def without_zeros(matrix: sp.csr_array) -> sp.csr_array:
    """The matrix itself if it stores no zero, and otherwise a copy that does not."""
    if matrix.data.all():
        return matrix
    matrix = matrix.copy()
    matrix.eliminate_zeros()
    return matrix


def without_diagonal(matrix: sp.csr_array) -> sp.csr_array:
    """Drop the diagonal and all zeros, in place."""
    matrix.data *= matrix.indices != row_indices(matrix)
    matrix.eliminate_zeros()
    return matrix


def selection(columns: np.ndarray, values: np.ndarray, num_columns: int) -> sp.csr_array:
    """The matrix with one entry in each row."""
    starts = np.arange(columns.size + 1, dtype=columns.dtype)
    return sp.csr_array((values, columns, starts), shape=(columns.size, num_columns))


def permuted(matrix: sp.csr_array, order: np.ndarray) -> sp.csr_array:
    """`matrix[order][:, order]`, with unsorted rows."""
    rank = np.empty(order.size, matrix.indices.dtype)
    rank[order] = np.arange(order.size, dtype=rank.dtype)
    rows = matrix[order]
    return sp.csr_array((rows.data, rank.take(rows.indices), rows.indptr), shape=matrix.shape)
