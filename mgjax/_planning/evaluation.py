"""Policy evaluation and occupancy."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from mgjax._core.convert import float_dtype
from mgjax._core.errors import error_if, is_traced
from mgjax._core.layout import Dense
from mgjax._core.pytree import pytree, replaced
from mgjax._models import checks
from mgjax._models.mrp import MRP
from mgjax._models.process import Process
from mgjax._multigrid.hierarchy import Hierarchy
from mgjax._planning.building import build_hierarchy, disposable_hierarchy, require_mrp
from mgjax._planning.derivatives import linear_equation, with_derivatives
from mgjax._planning.goal import Goal, make_goal
from mgjax._planning.recurrence import closed_states, visited_states
from mgjax._planning.solve import Outcome, Problem, check_converged, solve

# A dense solve is the fastest way up to the first size, and the only way for a traced model with no
# hierarchy up to the second.
SMALL_MODEL, MAX_DENSE_SOLVE = 1024, 4096


@pytree
class Solution:
    """A value or occupancy with its certificate.

    Attributes:
        error_bound: a proved limit on max|value - truth|; for occupancy, on Σ|value - truth|.
        converged: whether `error_bound` is at most rtol times the same norm of `value`.
        num_cycles: multigrid cycles used; 0 for a dense solve.
    """

    value: jax.Array
    error_bound: jax.Array
    converged: jax.Array
    num_cycles: jax.Array


def evaluate(
    mrp: MRP,
    hierarchy: Hierarchy | None = None,
    *,
    rtol: float = 1e-6,
    guess: Any = None,
    max_cycles: int = 200,
    throw: bool = True,
) -> Solution:
    """The value v = r + γPv, with a proved error bound.

    It works under `jit`, `vmap` and any derivative, in the model's rewards, probabilities and discount.

    Args:
        hierarchy: from `build_hierarchy`. It only accelerates, and never changes the answer. A traced
            model of more than 4,096 states needs one.
        rtol: the largest error, relative to max|value|. Derivatives are solved to it too.
        guess: a value to start from.
        throw: whether a failed solve raises, here or in a derivative. If not, `converged` is false
            and a failed derivative is NaN.

    >>> solution = evaluate(MRP([[0.6, 0.4], [0.4, 0.6]], [1, 0], 0.99))
    >>> print(f"{solution.value[0]:.3f}", solution.converged)
    50.623 True
    """
    require_mrp(mrp)
    return _certified(mrp, mrp.reward, hierarchy, guess, make_goal(mrp, rtol, max_cycles), throw)


def occupancy(
    mrp: MRP,
    start: Any,
    hierarchy: Hierarchy | None = None,
    *,
    rtol: float = 1e-6,
    guess: Any = None,
    max_cycles: int = 200,
    throw: bool = True,
) -> Solution:
    """Expected discounted visits from the distribution `start`: q = start + (γP)ᵀq, not normalised.

    The other arguments are those of `evaluate`, with errors measured in the 1-norm.
    """
    require_mrp(mrp)
    start = read_vector(start, "start", mrp.num_states, finite=True)
    goal = replaced(make_goal(mrp, rtol, max_cycles), transposed=True)
    return _certified(mrp, start, hierarchy, guess, goal, throw)


def read_vector(vector: Any, name: str, num_states: int, finite: bool = False) -> Any:
    vector = checks.as_floats(vector, name)
    if vector.shape != (num_states,):
        raise ValueError(f"{name} must have one entry per state, shape ({num_states},), not {vector.shape}.")
    if finite and not is_traced(vector):
        checks.require(
            np.isfinite(vector), lambda i: f"{name} must be finite, not {vector[i]}{checks.at(i)}."
        )
    return vector.astype(float_dtype())


def takes_dense_solve(model: Process) -> bool:
    """Whether a model that comes without a hierarchy is solved without one."""
    if not is_traced(model):
        return model.num_states <= (MAX_DENSE_SOLVE if isinstance(model.layout, Dense) else SMALL_MODEL)
    check_dense_limit(model.num_states)
    return True


def check_dense_limit(num_states: int) -> None:
    if num_states > MAX_DENSE_SOLVE:
        raise ValueError(
            f"A traced model of {num_states:,} states needs a hierarchy: the limit for a dense solve is "
            f"{MAX_DENSE_SOLVE:,}. Call build_hierarchy once, outside jit, grad and vmap, and pass it."
        )


def check_hierarchy(hierarchy: Any, num_states: int) -> None:
    if not isinstance(hierarchy, Hierarchy):
        raise TypeError(f"hierarchy must come from build_hierarchy, but is a {type(hierarchy).__name__}.")
    if hierarchy.num_states != num_states:
        raise ValueError(f"hierarchy has {hierarchy.num_states:,} states, but the model has {num_states:,}.")


def _certified(
    mrp: MRP, rhs: Any, hierarchy: Hierarchy | None, guess: Any, goal: Goal, throw: bool
) -> Solution:
    if hierarchy is not None:
        check_hierarchy(hierarchy, mrp.num_states)
    guess = None if guess is None else read_vector(guess, "guess", mrp.num_states)
    dense, traced = (
        hierarchy is None and takes_dense_solve(mrp),
        is_traced((mrp, rhs, hierarchy, guess, goal)),
    )
    closed = closed_states(replaced(mrp, reward=None, entry_rewards=None))
    job = "occupancy" if goal.transposed else "evaluate"

    endless = None
    if closed is not None:
        reward = rhs if is_traced(rhs) else np.asarray(rhs)
        endless = closed & (visited_states(mrp, rhs) if goal.transposed else reward != 0)
        if throw:
            rhs = error_if(rhs, endless.any(), _ENDLESS[job].format, endless.argmax())

    if traced:
        hierarchy = build_hierarchy(mrp) if hierarchy is None and not dense else hierarchy
        problem, fixed_rhs, guess = lax.stop_gradient((Problem(mrp, closed, hierarchy, goal), rhs, guess))
        outcome = solve(problem, fixed_rhs, guess)
    else:
        with jax.core.eval_context():
            outcome = _solve_now(Problem(mrp, closed, hierarchy, goal), rhs, guess, dense)
    answer = outcome.answer
    if endless is not None and not throw:
        bound = jnp.where(endless.any(), jnp.inf, answer.error_bound)
        answer = replaced(answer, converged=answer.converged & ~endless.any(), error_bound=bound)

    value = answer.value
    if traced:
        problem = replaced(problem, sensitivity=outcome.sensitivity)
        value = with_derivatives(linear_equation, throw, (mrp, rhs), problem, answer)
    solution = Solution(value, answer.error_bound, answer.converged, outcome.num_cycles)
    return check_converged(solution, outcome, goal, job) if throw else solution


def _solve_now(problem: Problem, rhs: Any, guess: Any, dense: bool) -> Outcome:
    """Try the given hierarchy or the cheapest one, and if that stalls, one that adapts as it goes."""
    mrp, goal, hierarchy = problem.mrp, problem.goal, problem.hierarchy
    if dense:
        return solve(problem, rhs, guess)
    spent = 0
    if hierarchy is not None or not goal.transposed:
        precision = np.float32 if goal.single_precision else np.float64
        hierarchy = hierarchy or disposable_hierarchy(mrp, problem.closed, precision)
        impatient = replaced(goal, max_stalls=2 if problem.hierarchy is None else 4)
        outcome = solve(replaced(problem, hierarchy=hierarchy, goal=impatient), rhs, guess)
        spent, guess = int(outcome.num_cycles), outcome.answer.value
        if outcome.answer.converged or spent >= goal.max_cycles or not outcome.stalled:
            return outcome
    goal = replaced(goal, max_cycles=np.int32(goal.max_cycles - spent))
    outcome = solve(replaced(problem, hierarchy=build_hierarchy(mrp), goal=goal), rhs, guess)
    return replaced(outcome, num_cycles=outcome.num_cycles + spent)


_ENDLESS = {
    "evaluate": (
        "The value of state {} is infinite or undefined: with discount 1 the chain returns to it "
        "forever, and it pays a reward. Lower the discount, or let the episode end."
    ),
    "occupancy": (
        "The occupancy of state {} is infinite: with discount 1 the chain returns to it forever. Lower the "
        "discount, or end the episode there with an empty row and substochastic=True."
    ),
}
