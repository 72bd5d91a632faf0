"""The plain iterations of Ziv (2004), for studying them: a fixed number of cycles, and no safeguard."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from mgjax._core.errors import is_traced
from mgjax._core.limits import check_index_range
from mgjax._core.operators import astype
from mgjax._core.pytree import pytree
from mgjax._models.mrp import MRP
from mgjax._multigrid.hierarchy import Hierarchy, precondition
from mgjax._multigrid.smoothers import GaussSeidel, Smoother
from mgjax._planning.building import require_mrp
from mgjax._planning.evaluation import check_hierarchy, read_vector
from mgjax._planning.recurrence import closed_states
from mgjax._planning.system import operator_of


@pytree
class History:
    """What `iterate` did.

    Attributes:
        value: the last iterate. It has no error bound; `evaluate` gives one.
        residual_norms: ‖r - (I - γP)v‖₂ at the start and after each cycle.
        work: the computational units spent at the same moments. A unit is one sweep of value
            iteration, 2·nnz(P) + S operations, and set-up is not counted.
    """

    value: jax.Array
    residual_norms: jax.Array
    work: jax.Array


def iterate(mrp: MRP, method: Hierarchy | Smoother, num_cycles: int, *, guess: Any = None) -> History:
    """Repeat v ← v + method(r - (I - γP)v) in a `lax.scan`. Algorithm 4.1 of Ziv (2004).

    Args:
        method: a hierarchy, for one cycle a step, or a smoother, for one sweep.
    """
    require_mrp(mrp)
    if num_cycles < 0:
        raise ValueError(f"num_cycles must not be negative, but is {num_cycles}.")
    check_index_range(num_cycles, "num_cycles")
    guess = jnp.zeros(mrp.num_states) if guess is None else read_vector(guess, "guess", mrp.num_states)
    if isinstance(method, Hierarchy):
        check_hierarchy(method, mrp.num_states)
        return _iterate(mrp, closed_states(mrp), method, guess, num_cycles)
    if not hasattr(method, "prepare") or isinstance(method, type):
        raise TypeError(f"method must be a hierarchy or a smoother such as Jacobi(), not {method!r}.")
    if is_traced(mrp.layout) and isinstance(method, GaussSeidel):
        raise ValueError(
            "GaussSeidel orders the entries on the host. Close over the model; do not pass it to jit."
        )
    with jax.core.eval_context():
        relax = method.prepare(mrp.layout, None)
    return _iterate(mrp, closed_states(mrp), relax, guess, num_cycles)


@partial(jax.jit, static_argnames="num_cycles")
def _iterate(mrp: MRP, closed: Any, method: Any, guess: jax.Array, num_cycles: int) -> History:
    mrp, method = astype((mrp, method), guess.dtype)
    operator = operator_of(mrp, closed)

    def step(value: jax.Array, _: None) -> tuple[jax.Array, jax.Array]:
        residual = mrp.reward - operator @ value
        correction = (
            precondition(method, residual) if isinstance(method, Hierarchy) else method(operator, residual)
        )
        return value + correction, jnp.linalg.norm(residual)

    value, norms = lax.scan(step, guess, length=num_cycles)
    norms = jnp.append(norms, jnp.linalg.norm(mrp.reward - operator @ value))
    units = 1.0
    if isinstance(method, Hierarchy):
        units = float(method.cycle_operations) / (2.0 * jnp.count_nonzero(mrp.probabilities) + mrp.num_states)
    return History(value, norms, units * jnp.arange(num_cycles + 1, dtype=norms.dtype))
