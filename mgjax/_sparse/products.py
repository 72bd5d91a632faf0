"""Faster forms of a CSR array's product with a vector, for a matrix that is used many times."""

from collections.abc import Callable

import numpy as np
import scipy.sparse as sp

from mgjax._sparse.csr import row_indices

Product = Callable[[np.ndarray], np.ndarray]

SAMPLES = 512
# A product by diagonals is vectorised, so it is faster while its padded size is under this multiple of the
# entries.
DIAGONAL_PADDING = 1.8
# Longer rows are fast as they are.
SHORT_ROW = 12
# The processor mispredicts the end of a row whose length differs from the last one's.
IRREGULAR_SHARE = 0.15


def fastest_product(matrix: sp.csr_array) -> Product:
    """Multiply by diagonals if there are few, as on a lattice, or sort the rows if their lengths vary."""
    if matrix.nnz <= SHORT_ROW * matrix.shape[0] and (product := _by_diagonals(matrix)) is not None:
        return product
    lengths = np.diff(matrix.indptr)
    if np.count_nonzero(lengths[1:] != lengths[:-1]) < IRREGULAR_SHARE * max(lengths.size, matrix.nnz / 8):
        return matrix.__matmul__
    order = np.argsort(np.minimum(lengths, 255).astype(np.uint8), kind="stable")
    rank = np.empty_like(order)
    rank[order] = np.arange(order.size)
    rows = matrix[order]
    return lambda vector: (rows @ vector).take(rank, mode="wrap")


def _by_diagonals(matrix: sp.csr_array) -> Product | None:
    (num_rows, size), sample = matrix.shape, sample_entries(matrix, SAMPLES)
    offsets, counts = np.unique(sample[1] - sample[0], return_counts=True)
    # A diagonal that is mostly empty is left to a second product.
    offsets, covered = offsets[full := counts * matrix.nnz > 0.15 * size * counts.sum()], counts[full].sum()
    if covered < 0.9 * counts.sum() or offsets.size * size > DIAGONAL_PADDING * matrix.nnz:
        return None
    rows, starts = row_indices(matrix), np.full(num_rows + size, offsets.size * size)
    starts[offsets + num_rows] = np.arange(offsets.size) * size
    places = starts.take(matrix.indices - rows + np.intp(num_rows))
    others = np.flatnonzero(places == offsets.size * size)
    places += matrix.indices
    data = np.zeros((offsets.size + 1, size), matrix.dtype)
    np.add.at(data.reshape(-1), places, matrix.data)
    diagonals = sp.dia_array((data[:-1], offsets), shape=matrix.shape)
    if not others.size:
        return diagonals.__matmul__
    used, positions = np.unique(rows.take(others), return_inverse=True)
    rest = sp.csr_array(
        (matrix.data.take(others), (positions, matrix.indices.take(others))), shape=(used.size, size)
    )

    def product(vector: np.ndarray) -> np.ndarray:
        result = diagonals @ vector
        result[used] += rest @ vector
        return result

    return product


def sample_entries(matrix: sp.csr_array, count: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The rows, columns and values of entries that are spread evenly, but with no fixed stride."""
    places = (np.arange(min(count, matrix.nnz)) * 0.6180339887498949 % 1 * matrix.nnz).astype(
        matrix.indptr.dtype
    )
    return (
        np.searchsorted(matrix.indptr, places, "right") - 1,
        matrix.indices.take(places),
        matrix.data.take(places),
    )
