import jax
import jax.numpy as jnp
import numpy as np

from mgjax._multigrid.krylov import minimise_residual
from tests.references import assert_close


def test_steps_that_gain_nothing_do_not_stop_it(x64):
    """A cyclic shift leaves the residual as it is until the last step, where plain GCR breaks down."""
    matrix, rhs = jnp.float32(np.roll(np.eye(5), 1, axis=0)), jnp.float32(np.eye(5)[0])
    solve = jax.jit(
        lambda rhs: minimise_residual(
            lambda x: (x, matrix @ x, 0), rhs, lambda left: abs(left).max() < 1e-6, jnp.int32(9), 8
        )
    )
    solution, count = solve(rhs)
    assert count == 5
    assert_close(solution, np.linalg.solve(matrix, rhs))
