"""The plain iterations of Ziv (2004), for studying them: a fixed number of cycles, and no safeguard."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from mgjax._graphs.reachability import closed_states
from mgjax._jax.errors import error_if
from mgjax._jax.precise import working
from mgjax._jax.programs import compiled, float_dtype
from mgjax._jax.pytree import astype, is_traced, pytree, static
from mgjax._limits import check_index_range
from mgjax._linear.failures import ENDLESS
from mgjax._models.checks import read_vector
from mgjax._models.dynamics import Dynamics, Horizon
from mgjax._models.mrp import MRP, require_mrp
from mgjax._multigrid.hierarchy import Hierarchy, check_hierarchy, precondition
from mgjax._multigrid.smoothers import GaussSeidel, Smoother


@pytree
class History:
    """What `iterate` did.

    Attributes:
        value: the last iterate. It has no error bound; `evaluate` gives one.
        residual_norms: ‖r - (I - γP)v‖₂ at the start and after each cycle.
        work: the computational units spent at the same moments. A unit is one sweep of value
            iteration, 2·nnz(P) + S operations, and set-up is not counted.

    Examples:
        >>> print(mg.iterate(mg.MRP([[1]], [1], 0.5), mg.Richardson(), 2).residual_norms)
        [1.   0.5  0.25]
    """

    value: jax.Array
    residual_norms: jax.Array
    work: jax.Array


def iterate(mrp: MRP, method: Hierarchy | Smoother, num_cycles: int, *, guess: Any = None) -> History:
    """Repeat v ← v + method(r - (I - γP)v) in a `lax.scan`. Algorithm 4.1 of Ziv (2004).

    Args:
        method: a hierarchy, for one cycle a step, or a smoother, for one sweep.
        num_cycles: how many steps to take.
        guess: [S], a value to start from.

    Returns:
        A `History`.

    Examples:
        >>> print(mg.iterate(mg.MRP([[1]], [1], 0.5), mg.Richardson(), 2).value)
        [1.5]
    """
    require_mrp(mrp)
    if num_cycles < 0:
        raise ValueError(f"num_cycles must not be negative, but is {num_cycles}.")
    check_index_range(num_cycles, "num_cycles")
    guess = np.zeros(mrp.num_states) if guess is None else read_vector(guess, "guess", mrp.num_states)
    layout = mrp.dynamics.table.layout
    step: Any = method
    if isinstance(method, Hierarchy):
        check_hierarchy(method, mrp.num_states)
    elif not hasattr(method, "prepare") or isinstance(method, type):
        raise TypeError(f"method must be a hierarchy or a smoother such as Jacobi(), not {method!r}.")
    elif is_traced(layout) and isinstance(method, GaussSeidel):
        raise ValueError(
            "GaussSeidel orders the entries on the host. Close over the model; do not pass it to jit."
        )
    else:
        with jax.core.eval_context():
            step = method.prepare(layout, None)
    history, endless = compiled(
        _iterate, working(mrp.dynamics), mrp.reward, _Repeat(step, num_cycles), guess.astype(float_dtype())
    )
    if endless is None:
        return history
    return error_if(history, endless.any(), ENDLESS["evaluate"].format, endless.argmax())


@pytree
class _Repeat:
    step: Any
    count: int = static()


def _iterate(dynamics: Dynamics, reward: jax.Array, repeat: _Repeat, guess: jax.Array) -> tuple[History, Any]:
    """The history, and, if the discount may be 1, the states that pay forever."""
    dynamics, reward, method = astype((dynamics, reward, repeat.step), guess.dtype)
    closed = (
        closed_states(lax.stop_gradient(dynamics).operator())
        if dynamics.horizon == Horizon.UNBOUNDED
        else None
    )
    operator = dynamics.operator(closed)

    def step(value: jax.Array, _: None) -> tuple[jax.Array, jax.Array]:
        residual = reward - operator.by_differences(value)
        correction = (
            precondition(method, residual) if isinstance(method, Hierarchy) else method(operator, residual)
        )
        return value + correction, jnp.linalg.norm(residual)

    value, norms = lax.scan(step, guess, length=repeat.count)
    norms, units = jnp.append(norms, jnp.linalg.norm(reward - operator.by_differences(value))), 1.0
    if isinstance(method, Hierarchy):
        units = method.cycle_operations / (2.0 * jnp.count_nonzero(dynamics.table.values) + operator.size)
    history = History(value, norms, units * jnp.arange(repeat.count + 1, dtype=norms.dtype))
    return history, None if closed is None else closed & (reward != 0)
