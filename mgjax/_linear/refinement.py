"""Iterative refinement in float64 around a rough solver, until the residual is proved small enough."""

from typing import Any, NamedTuple

import numpy as np

from mgjax._jax.forms import largest, namespace, ratio, select, while_loop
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


class _Measured(NamedTuple):
    value: Pair
    defect: Leaf
    unsettled: Leaf  # the residual of the states that still need work
    size: Leaf  # its weighted norm
    reduction: Leaf  # by which that should fall
    passed: Leaf
    improvable: Leaf


def norm(vector: Any, transposed: bool) -> Any:
    """The norm in which errors are measured: the largest entry, or for the transposed system the sum."""
    return abs(vector).sum() if transposed else largest(abs(vector))


def refine(operator: Operator, solver: Solver, task: Task, max_cycles: Any) -> Refined:
    """Solve A·x = rhs, or Aᵀ·x = rhs if the solver is transposed.

    Once the test in norm is passed, the residual of each state that passes its own test is set to zero
    before the next rough solve. The rounding of large states then no longer swamps the small ones, and
    each round settles several more orders of magnitude.
    """
    xp, transposed = namespace(task.rhs), solver.transposed
    # The rough solver needs only the weight's shape.
    heaviest = xp.max(task.weight)
    shape = task.weight / heaviest if np.ndim(task.weight) else 1.0
    least_wanted = task.rtol * norm(task.rhs, transposed) / 2

    def weighted(vector: Any) -> Any:
        return norm(shape * vector if np.ndim(shape) else vector, transposed)

    def measure(value: Pair, known: Any = None) -> _Measured:
        wanted = (task.rtol * norm(value[0], transposed) + task.atol) / heaviest
        allowed = None if task.relative is None else task.relative * abs(value[0]) + task.absolute

        def too_coarse(rounding: Any) -> Any:
            coarse = 10 * weighted(rounding) > xp.maximum(wanted, least_wanted / heaviest)
            return coarse if allowed is None else coarse | ((10 * rounding > allowed) & (allowed > 0)).any()

        left, rounding = known or residual(operator, task.rhs, value, transposed, too_coarse)
        defect = abs(left) + rounding
        size = weighted(defect)
        passed, improvable = size <= wanted, size > 1.2 * weighted(rounding)
        reduction = ratio(0.8 * xp.maximum(wanted, least_wanted / heaviest), size)
        if allowed is None:
            return _Measured(value, defect, left, size, reduction, passed, improvable)
        failing = (defect > allowed) & (abs(left) > rounding / 4)
        unsettled = xp.where(~passed | (2 * defect > allowed) & (abs(left) > rounding / 4), left, 0)
        size = weighted(unsettled)
        own_reduction = ratio(0.5 * xp.where(failing, shape * allowed, np.inf).min(), size)
        reduction = xp.minimum(xp.where(passed, 0.1, reduction), own_reduction)
        improvable = xp.where(passed, failing.any(), improvable)
        return _Measured(
            value, defect, unsettled, size, reduction, passed & (defect <= allowed).all(), improvable
        )

    def unfinished(state: Any) -> Any:
        now, cycles, _, idle = state
        return ~now.passed & now.improvable & (cycles < max_cycles) & (idle < solver.patience)

    def step(state: Any) -> Any:
        now, cycles, milestone, idle = state
        allowed = xp.where(unfinished(state), max_cycles - cycles, 0).astype(np.int32)
        correction, spent = solver.compute(now.unsettled / now.size, shape, now.reduction, allowed)
        correction = select(
            (allowed > 0) & xp.isfinite(correction.sum()), now.size * correction, xp.zeros_like(correction)
        )
        correction = correction if task.support is None else xp.where(task.support, correction, 0)
        new = measure(add_to_pair(now.value, correction))
        # A small gain is progress too, if it is all that was asked for, or took only a few cycles.
        gained = (new.size <= solver.pace ** xp.where(spent > 0, spent / solver.restart, 1) * milestone) | (
            new.size <= xp.minimum(2 * now.reduction, 0.7) * milestone
        )
        idle = xp.where(gained, 0, idle + (allowed > 0)).astype(np.int32)
        return new, cycles + spent, xp.where(gained, new.size, milestone), idle

    zeros = xp.zeros_like(task.rhs)
    first = measure((zeros, zeros), (task.rhs, zeros)) if task.start is None else measure(task.start)
    end, cycles, _, _ = while_loop(
        unfinished, step, (first, xp.int32(0), first.size, xp.int32(0)), together=True
    )
    failure = xp.where(
        ~end.improvable, Status.ROUNDING, xp.where(cycles < max_cycles, Status.STALLED, Status.CAPPED)
    )
    return Refined(end.value, end.defect, cycles, xp.where(end.passed, Status.CONVERGED, failure))
