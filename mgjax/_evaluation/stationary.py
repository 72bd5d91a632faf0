"""The stationary distribution of a chain."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mgjax._evaluation.discounted import Solution
from mgjax._evaluation.recurrence import Pinned, Tangents, endless, tangents_of
from mgjax._jax.forms import namespace, when
from mgjax._jax.precise import Precise, exact, working
from mgjax._jax.programs import detached, put
from mgjax._jax.pytree import is_traced, replaced
from mgjax._linear.failures import check_converged
from mgjax._linear.status import Status
from mgjax._linear.tolerance import (
    HEADROOM,
    UNLIMITED,
    Answer,
    Proof,
    Tolerance,
    read_tolerance,
    round_answer,
)
from mgjax._models.checks import read_distribution
from mgjax._models.dynamics import Dynamics
from mgjax._models.mrp import MRP, require_mrp
from mgjax._multigrid.hierarchy import Hierarchy, check_hierarchy

# This replaces `recurrence.LATE`. It is larger because pins that take long to reach harm the proof of the
# distribution far less than that of the bias.
LATE_FOR_SHARES = 1e4


def stationary_distribution(
    mrp: MRP,
    start: Any = None,
    hierarchy: Hierarchy | None = None,
    *,
    rtol: float = 1e-6,
    state_rtol: float | None = 1e-3,
    throw: bool = True,
) -> Solution:
    """The long-run share of time in each state: πᵀ = lim (1/T) Σ_{t<T} startᵀPᵗ, with a proved bound.

    It takes no notice of the discount, and works under `jit`, `vmap` and any derivative. The chain may be
    periodic and have transient states, but it may not end.

    Args:
        start: a state or a distribution. It is needed, and matters, only if there are several closed classes.
        hierarchy, throw: as in `evaluate`.
        rtol: the largest sum of all errors.
        state_rtol: the largest relative error in each state.

    Examples:
        >>> print(stationary_distribution(MRP([[0.75, 0.25], [0.75, 0.25]], [0, 0], 1)).value)
        [0.75 0.25]
    """
    require_mrp(mrp)
    if hierarchy is not None:
        check_hierarchy(hierarchy, mrp.num_states)
    start = None if start is None else Precise.of(read_distribution(start, "start", mrp.num_states))
    given, tolerance = (endless(mrp.dynamics), start), read_tolerance(rtol, state_rtol, UNLIMITED)
    dynamics, start, hierarchy = detached((*given, hierarchy))
    pinned = Pinned.of(dynamics, hierarchy, throw, start, tolerance, late=LATE_FOR_SHARES)
    answer, shares, visits = pinned.run(solve_stationary, start, tolerance)
    solution = put(Solution.of(answer), dynamics)
    if is_traced(given):
        tangents = tangents_of(pinned, tolerance, solution.converged, throw)
        value = _with_derivatives(*working(given), (solution.value, shares, visits), tangents)[0]
        solution = replaced(solution, value=value)
    if not throw:
        return solution
    pins = pinned.classes.pins
    return check_converged(
        solution,
        answer,
        tolerance,
        "stationary_distribution",
        (pins.argmax(), pins.size - 1 - pins[::-1].argmax()),
    )


def solve_stationary(pinned: Pinned, start: Any, tolerance: Tolerance) -> tuple[Answer, Any, Any]:
    """The answer, each class's own distribution, and the visits from `start` until a pin is reached."""
    operator, classes = exact(pinned.dynamics).operator(), pinned.classes
    xp, own = namespace(operator.diagonal), pinned.shares(operator, tolerance.share(0.7, 0.7))

    def absorbed(_: Any) -> Any:
        """The chance of ending up in a class is that of reaching its pin."""
        chances = start.exact() / start.exact().sum()
        proof, unit, *_ = pinned.system.prove(chances, None, tolerance.for_each_state(0.2), True)
        return unit * proof.value[0], unit * proof.bounds, unit * proof.bound, proof.status

    certain = xp.ones(operator.size), xp.zeros(operator.size), xp.float64(0), xp.asarray(Status.CONVERGED)
    visits, errors, error, status = certain if start is None else when(classes.several, absorbed, certain)
    if start is None:
        status = xp.where(classes.several, Status.SEVERAL, status)
    status = xp.where(own.status == Status.CONVERGED, status, own.status)
    weights, doubts = (xp.where(classes.members, part[classes.home], 0) for part in (visits, errors))
    value, bounds = own.value * weights, own.bounds * (weights + doubts) + own.value * doubts
    at_pins = xp.where(classes.pins, own.class_bounds * (weights + doubts), 0).sum()
    bound = at_pins + xp.minimum(error, xp.where(classes.pins, doubts, 0).sum())
    invalid = Status.is_fault(status)
    proof = Proof(
        (HEADROOM * value, 0 * value),
        xp.where(invalid, np.inf, HEADROOM * bound),
        xp.where(invalid, np.inf, HEADROOM * bounds),
        HEADROOM * (value - bounds),
        own.count,
        status,
    )
    answer = round_answer(proof, 1 / xp.float64(HEADROOM), tolerance, own.method, True)
    return answer, own.value.astype(tolerance.dtype), visits.astype(tolerance.dtype)


@jax.custom_jvp
def _with_derivatives(dynamics: Dynamics, start: Any, known: Any, tangents: Tangents) -> Any:
    return known


@_with_derivatives.defjvp
def _(primals: Any, changes: Any) -> Any:
    (dynamics, start, _, tangents), known = primals, _with_derivatives(*primals)
    (_, shares, visits), classes = known, tangents.classes
    of_shares = tangents.of_shares(dynamics, changes[0], shares)
    if start is None:
        return known, (of_shares, of_shares, jnp.zeros_like(visits))

    def imbalance(dynamics: Dynamics, start: jax.Array) -> jax.Array:
        return start / start.sum() - dynamics.operator(classes.pins).T @ visits

    source = jnp.where(classes.several, jax.jvp(imbalance, (dynamics, start), changes[:2])[1], 0)
    of_visits = tangents.solve(dynamics, source, True)
    return known, (of_shares * visits[classes.home] + shares * of_visits[classes.home], of_shares, of_visits)
