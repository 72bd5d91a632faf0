"""Arrays and matrices as users hold them, converted on the host. Inputs are copied, never altered."""

import math
from typing import Any

import jax
import numpy as np
import scipy.sparse as sp
from jax.experimental.sparse import BCOO, BCSR

from mgjax._jax.programs import float_dtype, put
from mgjax._jax.pytree import is_traced
from mgjax._limits import check_index_range


def numpy_if_concrete(array: Any) -> Any:
    """A concrete array in NumPy, where `jit` does not trace what is done with it."""
    return array if is_traced(array) else np.asarray(array)


def is_sparse(matrix: Any) -> bool:
    return sp.issparse(matrix) or isinstance(matrix, BCOO | BCSR)


def as_numpy(array: Any, name: str) -> np.ndarray:
    """A fresh float64 array."""
    if np.ma.is_masked(array):
        raise ValueError(
            f"{name} is a masked array, and its mask has no one meaning. To forbid actions pass allowed=, "
            f"and to give the masked entries a number pass {name}.filled(number)."
        )
    try:
        array = np.asarray(array)
        if array.dtype.kind in "cSU":
            raise TypeError(f"its dtype is {array.dtype}")
        return array.astype(np.float64)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must be a rectangular array of real numbers, but {error}") from None


def plain_bcoo(matrix: BCOO | BCSR) -> BCOO:
    """The matrix with one index tuple per entry: no batch and no dense dimensions."""
    with jax.ensure_compile_time_eval():
        matrix = matrix.to_bcoo() if isinstance(matrix, BCSR) else matrix
        return matrix.update_layout(n_batch=0, n_dense=0) if matrix.n_batch or matrix.n_dense else matrix


def read_indices(indices: Any, shape: tuple[int, ...]) -> tuple[Any, Any]:
    """A BCOO's indices as its own `todense` reads them, and which of them are not padding."""
    sizes = np.array(shape, np.int32)[None]
    indices = indices + (indices < 0) * sizes
    return indices, ((indices >= 0) & (indices < sizes)).all(axis=1)


def as_csr(matrix: Any, name: str) -> sp.csr_array:
    """A fresh float64 CSR array with sorted int32 indices, and repeated entries added up.

    Leading axes are merged, so [S, A, S] becomes [S * A, S]. Stored zeros stay stored.
    """
    if not is_sparse(matrix):
        matrix = as_numpy(matrix, name)
    if len(matrix.shape) < 2:
        raise ValueError(f"{name} must be a matrix, but has shape {matrix.shape}.")
    shape = (math.prod(matrix.shape[:-1]), matrix.shape[-1])
    check_index_range(max(shape), name)
    if isinstance(matrix, np.ndarray):
        result = sp.csr_array(matrix.reshape(shape))
    elif sp.issparse(matrix) and matrix.format == "csr":
        check_index_range(matrix.nnz, name)
        parts = as_numpy(matrix.data, name), matrix.indices.astype(np.int32), matrix.indptr.astype(np.int32)
        result = sp.csr_array(parts, shape=shape)
    else:
        if sp.issparse(matrix):
            entries = matrix.tocoo()
            data, coordinates = entries.data, entries.coords
        else:
            entries = plain_bcoo(matrix)
            indices, stored = read_indices(np.asarray(entries.indices), matrix.shape)
            data, coordinates = np.asarray(entries.data)[stored], tuple(indices[stored].T)
        rows = np.ravel_multi_index(coordinates[:-1], matrix.shape[:-1])
        result = sp.csr_array((as_numpy(data, name), (rows, coordinates[-1])), shape=shape)
    result.sum_duplicates()
    check_index_range(result.nnz, name)
    result.indices, result.indptr = (
        part.astype(np.int32, copy=False) for part in (result.indices, result.indptr)
    )
    return result


def as_bcoo(matrix: sp.sparray) -> BCOO:
    """A SciPy matrix on the device, in the dtype of JAX's current mode."""
    entries = matrix.tocoo()
    parts = entries.data.astype(float_dtype()), np.stack(entries.coords, axis=1).astype(np.int32)
    return BCOO(put(parts), shape=matrix.shape)
