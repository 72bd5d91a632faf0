import jax
import numpy as np
import pytest
import scipy.sparse as sp

from mgjax._jax.errors import error_if
from mgjax._jax.programs import in_float64
from mgjax._sparse.matrices import Matrix
from mgjax._sparse.packing import laid_out, locate, pack


def ragged(size=3000):
    """Rows of about four entries, one full row and many empty ones."""
    matrix = sp.random_array((size, size + 7), density=4 / size, rng=0, format="lil")
    matrix[5, :] = 1.5
    matrix[100:400, :] = 0
    return sp.csr_array(matrix)


def test_products_match_scipy(x64):
    matrix, rng = ragged(), np.random.default_rng(0)
    packed = jax.device_put(Matrix.from_scipy(matrix, float))
    right, left = rng.random(matrix.shape[1]), rng.random(matrix.shape[0])
    np.testing.assert_allclose(jax.jit(Matrix.__matmul__)(packed, right), matrix @ right)
    np.testing.assert_allclose(jax.jit(Matrix.__matmul__)(packed.T, left), left @ matrix)
    assert (packed.to_scipy() != matrix).nnz == 0


def test_a_long_row_does_not_widen_the_others():
    matrix = ragged()
    layout, places = pack(matrix)
    values = laid_out(layout.size, places, matrix.data)
    assert values.size < 2 * matrix.nnz
    rows, columns = matrix.nonzero()
    np.testing.assert_array_equal(values[locate(matrix, places, rows, columns, -1)], matrix.data)
    assert locate(matrix, places, np.array([100]), np.array([0]), -1) == -1


def test_error_names_the_first_failed_member_of_a_batch():
    checked = jax.jit(jax.vmap(lambda x: error_if(x, x > 2, "{} is too large".format, x)))
    np.testing.assert_array_equal(checked(np.array([0, 1, 2])), [0, 1, 2])
    with pytest.raises(Exception, match="7 is too large"):
        jax.block_until_ready(checked(np.array([0, 7, 9])))


def test_float64_survives_batching_and_lowering_in_float32_mode():
    def tiny_difference(x):
        wide = x.astype(np.float64)
        return (jax.lax.fori_loop(0, 3, lambda _, total: total + 1e-12, wide) - wide).astype(x.dtype)

    result = jax.jit(jax.vmap(jax.jit(lambda x: in_float64(tiny_difference, x))))(np.ones(2, np.float32))
    assert result.dtype == np.float32
    np.testing.assert_allclose(result, 3e-12, rtol=1e-3)
