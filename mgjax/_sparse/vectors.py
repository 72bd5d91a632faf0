"""Inner products and combinations of vectors, each in the fastest way for the host or the device.

On the device a vector may be a block, [size, batch]. On the host these avoid BLAS, whose idle threads
spin, and take the cores from the sparse products.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from mgjax._jax.forms import with_row
from mgjax._jax.platforms import by_platform
from mgjax._sparse.layouts import row

# XLA compiles a chain of kernels for each sum shorter than this, but only one for two sums taken together.
_SHORT_SUM = 4096


def dot(first: Any, second: Any) -> Any:
    return np.einsum("i,i", first, second) if isinstance(first, np.ndarray) else (first * second).sum(axis=0)


def two_dots(vector: Any, first: Any, second: Any) -> tuple[Any, Any]:
    if isinstance(vector, np.ndarray) or vector.size > _SHORT_SUM:
        return dot(vector, first), dot(vector, second)
    zero = np.zeros((), vector.dtype)
    return lax.reduce(
        (vector * first, vector * second), (zero, zero), lambda a, b: (a[0] + b[0], a[1] + b[1]), (0,)
    )


def overlaps(rows: Any, count: Any, vector: Any) -> Any:
    """The inner product of `vector` with each of the first `count` rows, and 0 for the others."""
    if isinstance(rows, np.ndarray):
        products = np.zeros(len(rows), rows.dtype)
        products[:count] = np.einsum("ki,i->k", rows[:count], vector)
        return products

    def one_by_one() -> jax.Array:
        zeros = jnp.zeros((len(rows), *vector.shape[1:]), vector.dtype)
        return lax.fori_loop(0, count, lambda k, found: with_row(found, k, dot(row(rows, k), vector)), zeros)

    return by_platform(one_by_one, lambda: _first(count, (rows * vector[None]).sum(axis=1)))


def add_rows(total: Any, coefficients: Any, rows: Any, count: Any) -> Any:
    """`total` plus a combination of the first `count` rows. The others may hold anything."""
    if isinstance(rows, np.ndarray):
        return total + np.einsum("k,ki->i", coefficients[:count], rows[:count]) if count else total
    dtype = jnp.result_type(total)

    return by_platform(
        lambda: lax.fori_loop(
            0, count, lambda k, total: total + row(coefficients, k)[None] * row(rows, k).astype(dtype), total
        ),
        lambda: total + _first(count, coefficients[:, None] * rows.astype(dtype)).sum(axis=0),
    )


def _first(count: Any, rows: jax.Array) -> jax.Array:
    """Zero the rows from `count` on. A GPU reads them all, as a loop to a traced count waits for the host."""
    return jnp.where(lax.broadcasted_iota(jnp.int32, rows.shape, 0) < count, rows, 0)
