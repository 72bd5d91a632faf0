"""One certified linear solve: float64 inside, the caller's precision outside."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mgjax._core.errors import error_if
from mgjax._core.operators import astype, sup_norm
from mgjax._core.precision import in_float64
from mgjax._core.pytree import pytree, replaced
from mgjax._models.mrp import MRP
from mgjax._multigrid.hierarchy import Hierarchy
from mgjax._planning.goal import MARGIN, Goal, working_tolerance
from mgjax._planning.refinement import Sensitivity, is_valid, measure_sensitivity, refine
from mgjax._planning.residual import Pair
from mgjax._planning.system import INVALID_MODEL, operator_of


@pytree
class Problem:
    """What a solve needs besides its right-hand side. The derivatives' solves reuse it."""

    mrp: MRP
    closed: jax.Array | None
    hierarchy: Hierarchy | None
    goal: Goal
    sensitivity: Sensitivity | None = None


@pytree
class Answer:
    """A value in the caller's precision, and its certificate."""

    value: jax.Array
    rounding: jax.Array  # what rounding took from `value`
    error_bound: jax.Array
    relative_bound: jax.Array
    converged: jax.Array
    failed: jax.Array


@pytree
class Outcome:
    answer: Answer
    valid: jax.Array
    stalled: jax.Array
    num_cycles: jax.Array
    sensitivity: Sensitivity


def solve(problem: Problem, rhs: jax.Array, guess: jax.Array | None) -> Outcome:
    """Solve the system that `problem.goal` names. The answer has the dtype of its `rtol`."""
    return in_float64(_solve, problem, rhs, guess)


def round_answer(value: Pair, bound: jax.Array, norm: Any, rtol: jax.Array) -> Answer:
    """The value in the dtype of `rtol`, with a bound that counts that rounding and is itself rounded up."""
    dtype, limits, size = rtol.dtype, jnp.finfo(rtol.dtype), norm(value[0])
    underflow = norm(jnp.where((value[0] != 0) & (abs(value[0]) < limits.tiny), float(limits.tiny), 0))
    bound = MARGIN * (bound + 0.5 * float(limits.eps) * size + underflow)
    bound = jnp.where(bound + size > 0, jnp.maximum(bound, 2 * float(limits.tiny)), bound)
    bound = jnp.where(sup_norm(value[0]) <= float(limits.max), bound, jnp.inf)
    converged = (bound * MARGIN <= rtol * size) & (bound <= float(limits.max))
    # A cast down and back may be optimised away; this may not.
    rounded = jax.lax.reduce_precision(value[0], limits.nexp, limits.nmant)
    numbers = rounded, value[0] - rounded + value[1], bound, bound / size
    return Answer(*astype(numbers, dtype), converged, ~converged)  # type: ignore[call-arg]


def _solve(problem: Problem, rhs: jax.Array, guess: jax.Array | None) -> Outcome:
    mrp, rhs = astype((problem.mrp, rhs), jnp.float64)
    operator, rtol = operator_of(mrp, problem.closed), problem.goal.rtol
    goal = replaced(problem.goal, rtol=working_tolerance(rtol))
    if problem.sensitivity is None:
        sensitivity, cycles, stalled = measure_sensitivity(operator, mrp.horizon, problem.hierarchy, goal)
    else:
        sensitivity, cycles, stalled = (
            astype(problem.sensitivity, jnp.float64),
            jnp.int32(0),
            jnp.bool_(False),
        )
    weight = sensitivity.backward if goal.transposed else sensitivity.forward
    if guess is not None:
        # The answer is no larger than this. A guess that is, or is NaN, would only slow the solve.
        guess = jnp.where(abs(guess) <= 2 * goal.norm(weight * rhs), guess, 0)
    goal = replaced(goal, max_cycles=goal.max_cycles - cycles)
    refined = refine(operator, rhs, guess, weight, problem.hierarchy, goal)
    return Outcome(
        round_answer(refined.value, refined.bound, goal.norm, rtol),
        is_valid(operator) & jnp.isfinite(sup_norm(rhs)),
        stalled | refined.stalled,
        cycles + refined.cycles,
        astype(sensitivity, rtol.dtype),
    )


def check_converged(result: Any, outcome: Outcome, goal: Goal, job: str) -> Any:
    """`result`, or an error that says why the solve failed and what to do."""
    details = outcome.valid, outcome.answer.relative_bound, outcome.num_cycles, goal.rtol, goal.max_cycles
    return error_if(result, outcome.answer.failed, _describer(job, outcome.answer.value.dtype), *details)


@functools.cache
def _describer(job: str, dtype: np.dtype) -> Callable[..., str]:
    def describe(valid: Any, relative: Any, cycles: Any, rtol: Any, max_cycles: Any) -> str:
        if not valid:
            return f"{job} failed. {INVALID_MODEL}"
        if cycles >= max_cycles:
            remedy = "Raise max_cycles, or build a default hierarchy for this model."
            if np.isinf(relative):
                remedy += " With discount 1, episodes may be too long for float64: lower the discount."
        elif dtype == np.float32 and rtol < np.finfo(dtype).eps:
            remedy = "float32 cannot hold the answer so precisely: raise rtol, or enable jax_enable_x64."
        else:
            remedy = (
                f"The answer is out of the range of {dtype}, or episodes are so long that float64 cannot "
                "prove it. Rescale the reward, lower the discount, or raise rtol."
            )
        return (
            f"{job} did not converge: after {cycles} cycles the error bound is {relative:.3g} of the "
            f"answer, and rtol is {rtol:.3g}. {remedy} With throw=False the best value is returned."
        )

    return describe
