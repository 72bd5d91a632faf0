"""Iterative refinement in float64 around a rough solver, until the residual is proved small enough."""

from typing import Any, NamedTuple

import chex
import numpy as np

from mgjax._jax.forms import largest, namespace, when, while_loop
from mgjax._jax.pytree import Leaf
from mgjax._linear.residual import residual
from mgjax._linear.solvers import Solver
from mgjax._linear.status import Status
from mgjax._sparse.operators import Operator
from mgjax._sparse.sums import Pair, add_to_pair


class Task(NamedTuple):
    """Solve for `rhs` until the defect, which is |residual| plus its rounding, passes two tests.

    In norm: ‖weight·defect‖ ≤ rtol·‖x‖ + atol. In each state: defect ≤ relative·|x| + absolute.
    """

    rhs: Leaf
    start: Pair | None
    weight: Leaf
    rtol: Leaf
    atol: Leaf
    relative: Leaf | None = None  # None leaves out the second test
    absolute: Leaf | None = None
    support: Leaf | None = None  # where x can differ from 0


class Refined(NamedTuple):
    value: Pair
    defect: Leaf
    cycles: Leaf
    status: Leaf


class _State(NamedTuple):
    value: Pair
    defect: Leaf
    cycles: Leaf
    status: Leaf  # `_GOING` until it is known
    goal: Leaf  # the size of a residual that would count as progress
    milestone: Leaf  # the residual's size when it last counted as progress
    idle: Leaf  # the number of rounds since that progress


_GOING = np.int32(-1)


def norm(vector: Any, transposed: bool) -> Any:
    """The norm in which errors are measured: the largest entry, or for the transposed system the sum."""
    return abs(vector).sum() if transposed else largest(abs(vector))


def refine(
    operator: Operator, solver: Solver, task: Task, max_cycles: Any, as_stored: bool = False
) -> Refined:
    """Solve A·x = rhs, or Aᵀ·x = rhs if the solver is transposed.

    Once the test in norm is passed, the residual of each state that passes its own test is set to zero
    before the next rough solve. The rounding of large states then no longer swamps the small ones, and
    each round settles several more orders of magnitude.
    """
    chex.assert_shape([task.rhs, operator.diagonal], (operator.size,))
    xp, transposed, zeros = namespace(task.rhs), solver.transposed, namespace(task.rhs).zeros_like(task.rhs)
    # The rough solver needs only the relative sizes of the weights, so they are scaled to at most 1.
    heaviest = xp.max(task.weight)
    shape = task.weight / heaviest if np.ndim(task.weight) else 1.0
    # The answer is at least half as large as the right-hand side, however small the iterate still is.
    least_wanted = task.rtol * norm(task.rhs, transposed) / 2 / heaviest

    def weighted(vector: Any) -> Any:
        return norm(shape * vector if np.ndim(shape) else vector, transposed)

    def step(state: _State) -> _State:
        """Measure the residual, and correct the value unless there is a reason to stop."""
        high = state.value[0]
        wanted = (task.rtol * norm(high, transposed) + task.atol) / heaviest
        allowed = None if task.relative is None else task.relative * abs(high) + task.absolute

        def too_coarse(rounding: Any) -> Any:
            coarse = 10 * weighted(rounding) > xp.maximum(wanted, least_wanted)
            return coarse if allowed is None else coarse | ((10 * rounding > allowed) & (allowed > 0)).any()

        if xp is np and high is zeros:
            left, rounding = task.rhs, zeros
        else:
            left, rounding = residual(operator, task.rhs, state.value, transposed, too_coarse, as_stored)
        defect = abs(left) + rounding
        size = weighted(defect)
        passed, improvable = size <= wanted, size > 1.2 * weighted(rounding)
        target = 0.8 * xp.maximum(wanted, least_wanted)
        if allowed is not None:
            movable = abs(left) > rounding / 4
            left = xp.where(~passed | (2 * defect > allowed) & movable, left, 0)
            size, own_target = (
                weighted(left),
                0.5 * xp.where((defect > allowed) & movable, shape * allowed, np.inf).min(),
            )
            target = xp.minimum(xp.where(passed, 0.1 * size, target), own_target)
            improvable, passed = (
                xp.where(passed, own_target < np.inf, improvable),
                passed & (defect <= allowed).all(),
            )

        gained = size <= state.goal
        milestone, idle = xp.where(gained, size, state.milestone), xp.where(gained, 0, state.idle + 1)
        status = xp.where(idle < solver.patience, _GOING, Status.STALLED)
        status = xp.where(
            improvable, xp.where(state.cycles < max_cycles, status, Status.CAPPED), Status.ROUNDING
        )
        status = xp.where(state.status == _GOING, xp.where(passed, Status.CONVERGED, status), state.status)

        def correct(old: Any) -> Any:
            budget = xp.where(status == _GOING, max_cycles - state.cycles, 0).astype(np.int32)
            correction, spent = solver.compute(left / size, shape, target / size, budget)
            usable = (
                xp.isfinite(correction) if task.support is None else xp.isfinite(correction) & task.support
            )
            return add_to_pair(old[0], xp.where(usable, size * correction, 0)), xp.asarray(spent)

        value, spent = when(status == _GOING, correct, (state.value, xp.int32(0)))
        # A small gain is progress too, if it is all that was asked for, or took only a few cycles.
        pace = solver.pace ** xp.where(spent > 0, spent / solver.restart, 1).astype(np.float64)
        goal = milestone * xp.maximum(pace, xp.minimum(2 * target / size, 0.7))
        return _State(value, defect, state.cycles + spent, status, goal, milestone, idle.astype(np.int32))

    unknown = xp.float64(np.inf)
    start = _State(
        task.start or (zeros, zeros), zeros, xp.int32(0), xp.asarray(_GOING), unknown, unknown, xp.int32(0)
    )
    return Refined(*while_loop(lambda state: state.status == _GOING, step, start, together=True)[:4])
