"""One control problem, solved on the host or compiled, under the criterion that its discount calls for."""

import contextlib
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from mgjax._control.aims import Aim, is_proved
from mgjax._control.bellman import Bellman, highest
from mgjax._control.discounted import Outcome, solve_discounted, unsolved
from mgjax._control.driver import Progress, Stepper
from mgjax._control.evaluators import CompiledEvaluator, HostEvaluator
from mgjax._control.newton import LookAhead, Newton
from mgjax._control.total import Total
from mgjax._jax.forms import largest, namespace
from mgjax._jax.precise import Precise, exact
from mgjax._jax.programs import detached, redo_on_host
from mgjax._jax.pytree import Leaf, is_traced, pytree, replaced, static
from mgjax._linear.device import Recipe
from mgjax._linear.solve import check_model, to_host
from mgjax._linear.status import Status
from mgjax._linear.tolerance import Answer, Tolerance, round_answer, unit_for
from mgjax._models.dynamics import Dynamics, Horizon
from mgjax._models.functions.model import FunctionMDP
from mgjax._models.mdp import MDP
from mgjax._multigrid.hierarchy import Hierarchy

# With a smaller leak than this, the discount proves too little, and the total-reward criterion takes over.
LEAST_LEAK = 0.5 / Horizon.LONG.value
# A dense LU of this size costs no more than a few sweeps over dense actions, so looking ahead does not pay.
NO_LOOK_AHEAD = 512


@pytree
class Problem:
    dynamics: Dynamics
    reward: Precise
    temperature: Precise | None
    tolerance: Tolerance
    exact: bool = static()  # whether policy iteration is Howard's


class Result(NamedTuple):
    """In the caller's dtype. Arrays over actions are [S, A]."""

    answer: Answer
    policy: Leaf
    log_policy: Leaf | None


def suits_blocks(mdp: MDP, shared: bool = False, *others: Any) -> bool:
    """Whether to run the model's function in blocks. With `shared`, even a small model runs in blocks."""
    if not isinstance(mdp, FunctionMDP) or not (mdp.is_large or shared) or is_traced(detached((mdp, others))):
        return False
    complement = detached(mdp.discounts[1]).exact()
    return bool(complement.ndim == 0 and complement >= LEAST_LEAK)


def _pose(problem: Problem) -> tuple[Bellman, Aim, Any]:
    """The Bellman equation in a solve's units, the aim, and a status."""
    dynamics, reward, temperature = exact((problem.dynamics, problem.reward, problem.temperature))
    xp, operator = namespace(reward), dynamics.operator()
    reward = np.ascontiguousarray(reward.T) if xp is np else reward.T
    allowed = reward != -np.inf
    size = largest(xp.where(allowed, abs(reward), 0))
    valid = xp.isfinite(size) & allowed.any(axis=0).all()
    if temperature is not None:
        size, valid = xp.maximum(size, temperature), valid & (temperature > 0)
    status, unit = check_model(dynamics, operator), unit_for(size)
    bellman = Bellman(operator, reward / unit, None if temperature is None else temperature / unit)
    aim = Aim.of_optimum(bellman, problem.tolerance, unit, xp.where(allowed, operator.leak, 1).min())
    return bellman, aim, xp.where((status == Status.CONVERGED) & ~valid, Status.INVALID, status)


def rounded_result(reward: Any, temperature: Any, aim: Aim, outcome: Outcome) -> Result:
    xp, (high, low), dtype = namespace(reward), outcome.proof.value, aim.tolerance.dtype
    # Rewards of one sign give values of that sign, so moving a value to 0 only brings it nearer.
    gains, losses = reward.max() > 0, ((reward > -np.inf) & (reward < 0)).any()
    wrong = xp.where(high < 0, ~losses, ~gains & (temperature is None))
    proof = outcome.proof._replace(value=(xp.where(wrong, 0, high), xp.where(wrong, 0, low)))
    answer = round_answer(proof, aim.unit, aim.tolerance, outcome.method)
    if temperature is None:
        return Result(answer, outcome.policy, None)
    log_policy = (outcome.advantages - highest(outcome.advantages, temperature)[None]) / temperature
    return Result(answer, outcome.policy.T.astype(dtype), log_policy.T.astype(dtype))


def _host_newton(bellman: Bellman, hierarchy: Hierarchy | None, exact: bool) -> Newton:
    evaluator = HostEvaluator(hierarchy, bellman.operator.weights.size, bellman.reward.size)
    return Newton(evaluator, None if exact else LookAhead.of(bellman), exact)


def solve_on_host(
    problem: Problem,
    stepper: Stepper | None,
    hierarchy: Hierarchy | None,
    watch: Callable[[Any, Progress], None] | None,
    stride: int,
    tolerated: tuple[type[Exception], ...],
) -> Result:
    """`stepper` is None for policy iteration. `watch` is given the unit first."""
    bellman, aim, status = _pose(problem)
    outcome = None
    if status == Status.CONVERGED:
        with contextlib.suppress(*tolerated):
            watching = None if watch is None else partial(watch, aim.unit)
            outcome = solve_posed(bellman, aim, stepper, hierarchy, problem.exact, watching, stride)
        status = Status.ENDLESS
    return rounded_result(bellman.reward, bellman.temperature, aim, outcome or unsolved(bellman, status))


def solve_posed(
    bellman: Bellman,
    aim: Aim,
    stepper: Stepper | None = None,
    hierarchy: Hierarchy | None = None,
    exact: bool = False,
    watch: Callable[[Progress], None] | None = None,
    stride: int = 2**30,
) -> Outcome:
    """Solve on the host, under the criterion that the least leak calls for."""
    if aim.leak >= LEAST_LEAK:
        return solve_discounted(
            bellman, stepper or _host_newton(bellman, hierarchy, exact), None, aim, watch, stride
        )

    def make_newton(reduced: Bellman) -> Newton:
        return replaced(_host_newton(reduced, hierarchy, exact), exact=True)

    return Total(make_newton, replaced(aim, leak=np.float64(0)), stepper, watch, stride).solve(bellman)


def solve_compiled(problem: Problem, stepper: Stepper | None, recipe: Recipe | None) -> Result:
    """Solve by `stepper`, or if that is None by policy iteration with `recipe`."""
    bellman, aim, status = _pose(problem)
    status, memory = jnp.where((status == Status.CONVERGED) & (aim.leak == 0), Status.ENDLESS, status), None
    valid = status == Status.CONVERGED
    aim = replaced(aim, tolerance=replaced(aim.tolerance, limit=jnp.where(valid, aim.tolerance.limit, 0)))
    if stepper is None:
        assert recipe is not None
        evaluator, operator = CompiledEvaluator(recipe), bellman.operator
        cheap = recipe.hierarchy is None and operator.size <= (
            NO_LOOK_AHEAD if not operator.weights.fuses else 32
        )
        look_ahead = None if problem.exact or cheap else LookAhead.of(bellman, 1 / recipe.horizon.value)
        stepper, memory = Newton(evaluator, look_ahead, problem.exact), evaluator.first_memory()
    outcome = solve_discounted(bellman, stepper, memory, aim)
    if recipe is not None and recipe.rescued:
        outcome = redo_on_host(
            valid & (outcome.proof.status != Status.CAPPED) & ~is_proved(outcome.proof, aim),
            _rescue,
            (bellman, aim),
            outcome,
        )
    proof = outcome.proof
    proof = proof._replace(
        bound=jnp.where(valid, proof.bound, np.inf),
        bounds=jnp.where(valid, proof.bounds, np.inf),
        status=jnp.where(valid, proof.status, status),
    )
    return rounded_result(bellman.reward, bellman.temperature, aim, outcome._replace(proof=proof))


def _rescue(bellman: Bellman, aim: Aim) -> Outcome:
    bellman = replaced(bellman, operator=to_host(bellman.operator))
    return solve_discounted(bellman, _host_newton(bellman, None, False), None, aim)
