"""The proof that a solution is right, in norm and in each state.

A = I - γP has no positive entry off its diagonal. So any u ≥ 0 with Au ≥ g > 0, called a barrier, shows
that A⁻¹ ≥ 0, and a residual r then gives an error of at most max(|r| / g)·u in each state.

With u = 1, g is the leak. Where the leak is zero or tiny, u counts the moves until the end instead. Both
barriers give all states the same bound. If that is too coarse for the states with a small scale, a second
barrier is found that follows the scale.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from mgjax._graphs.reachability import leading_to
from mgjax._jax.forms import Stage, in_stages, largest, namespace, ratio, select, while_loop
from mgjax._jax.pytree import Leaf
from mgjax._linear.refinement import Refined, Task, norm, refine
from mgjax._linear.solvers import Solver
from mgjax._linear.status import Status
from mgjax._linear.tolerance import MARGIN, Proof, Tolerance
from mgjax._models.dynamics import Horizon
from mgjax._sparse.operators import Operator
from mgjax._sparse.sums import Pair

# Sweeps that carry a lower limit on the scale to states where rewards of both signs cancel.
SCALE_SWEEPS = 8
# A barrier that follows the scale exceeds it by about the logarithm of the scale's range.
BARRIER_SLACK = 100


class Sensitivity(NamedTuple):
    """The error is at most max(forward·|r|), and for the transposed system Σ backward·|r|."""

    forward: Leaf
    backward: Leaf
    cycles: Leaf  # spent on measuring the sensitivity
    status: Leaf


def measure_sensitivity(operator: Operator, solver: Solver, horizon: Horizon, max_cycles: Any) -> Sensitivity:
    """The sensitivity, from a barrier that gives all states the same bound."""
    xp, diagonal = namespace(operator.diagonal), operator.diagonal
    plain = MARGIN / operator.leak.min()
    needed = ~(plain <= 2 * Horizon.LONG.value)
    if horizon != Horizon.UNBOUNDED or (xp is np and not needed):
        return Sensitivity(plain, plain, xp.int32(0), xp.asarray(Status.CONVERGED))
    moves = refine(
        operator, solver, Task(diagonal, None, 1 / diagonal, 0.0, xp.where(needed, 0.2, 2.0)), max_cycles
    )
    missed = largest(moves.defect / diagonal)
    image, count = diagonal * (1 - missed) / MARGIN, moves.value[0]
    forward, backward = count.max() / image, count / image.min()
    found = needed & (missed < 0.9)
    return Sensitivity(
        xp.where(found & (forward.min() < plain), forward, plain),
        xp.where(found & (backward.max() < plain), backward, plain),
        moves.cycles,
        xp.where(found | xp.isfinite(plain), Status.CONVERGED, moves.status),
    )


def raise_scale(operator: Operator, sizes: Any, scale: Any, enough: Any, max_sweeps: Any) -> Any:
    """Raise `scale` by sweeps until it reaches `enough` or stops growing.

    It stays a lower limit on A⁻¹·sizes, or with actions on the maximum of that over policies.
    """
    xp = namespace(scale)

    def sweep(state: Any) -> Any:
        raised = (sizes + operator.successors(state[0])) / (operator.diagonal * (1 + 1e-9))
        new = xp.fmax(state[0], raised if raised.ndim == 1 else raised.max(axis=0))
        return new, state[1] + 1, ((new > 1.01 * state[0]).any() & (new < enough).any())

    start = scale, xp.int32(0), (scale < enough).any()
    return while_loop(lambda state: state[2] & (state[1] < max_sweeps), sweep, start, together=True)[0]


def concave_barrier(scale: Any) -> Any:
    """s·(2 + log(max s / s)). Where As ≥ 0, Jensen's inequality makes its image at least leak·s."""
    xp = namespace(scale)
    return scale * (2 + xp.log(scale.max()) - xp.log(xp.where(scale > 0, scale, scale.max())))


class _State(NamedTuple):
    proof: Proof
    defect: Leaf
    support: Leaf  # the states that can reach a reward
    estimate: Leaf  # of the scale
    estimate_defect: Leaf
    barrier: Leaf
    image: Leaf  # a lower limit on A·barrier


class _Prover:
    """Up to four solves: the value, the scale, a barrier, and the value again. One is usually enough."""

    def __init__(
        self,
        operator: Operator,
        transposed: bool,
        sensitivity: Sensitivity,
        rhs: Any,
        unit: Any,
        tolerance: Tolerance,
    ) -> None:
        self.xp, self.transposed, self.rhs, self.unit, self.tolerance = (
            namespace(rhs),
            transposed,
            rhs,
            unit,
            tolerance,
        )
        self.hands_over: Callable[[float], bool] | None = None
        self.system = operator.T if transposed else operator
        self.weight = sensitivity.backward if transposed else sensitivity.forward
        # A residual of this share of a smooth vector causes an error of about that vector.
        self.rate = 1 / sensitivity.forward
        self.rtol = tolerance.before_rounding(tolerance.rtol)
        self.sign = self.xp.where(rhs.min() >= 0, 1.0, self.xp.where(rhs.max() <= 0, -1.0, 0.0))

    def task(self, rhs: Any, start: Pair, atol: Any, relative: Any, absolute: Any, support: Any) -> Task:
        """Every stage's task has the same shapes, so that one compiled loop serves all."""
        xp = self.xp
        relative, absolute = (
            xp.broadcast_to(xp.asarray(part, np.float64), rhs.shape) for part in (relative, absolute)
        )
        return Task(
            rhs, start, self.weight, self.rtol, xp.asarray(atol, np.float64), relative, absolute, support
        )

    def norm_bound(self, defect: Any) -> Any:
        return MARGIN * norm(self.weight * defect, self.transposed)

    def with_value(self, state: _State, value: Pair, defect: Any, bounds: Any = np.inf) -> _State:
        xp, bound = self.xp, self.norm_bound(defect)
        bounds = xp.where(state.support, xp.minimum(bounds, bound), 0)
        scale = xp.maximum(state.proof.scale, abs(value[0]) - bounds)
        return state._replace(
            proof=state.proof._replace(value=value, bound=bound, bounds=bounds, scale=scale), defect=defect
        )

    def counted(self, state: _State, result: Refined) -> _State:
        return state._replace(
            proof=state.proof._replace(count=state.proof.count + result.cycles, status=result.status)
        )

    def record_value(self, state: _State, task: Task, result: Refined) -> _State:
        state = self.with_value(self.counted(state, result), result.value, result.defect)
        if self.tolerance.state_rtol is None:
            return state
        enough = state.proof.bounds / self.tolerance.before_rounding(self.tolerance.state_rtol)
        sweeps = self.xp.where(self.sign == 0, SCALE_SWEEPS, 0)
        scale = raise_scale(self.system, abs(self.rhs), state.proof.scale, enough, sweeps)
        # The transposed bound is on the sum of all errors, which is far above any one of them. It is divided
        # among the states here, or it would overstate how many of them are small.
        small = abs(result.value[0]) < enough / scale.size if self.transposed else scale < enough
        if self.hands_over and result.status == Status.CONVERGED and self.hands_over(small.mean()):
            return state._replace(proof=state.proof._replace(status=Status.STALLED))
        return state._replace(proof=state.proof._replace(scale=scale))

    def is_unproved(self, state: _State) -> Any:
        proof = state.proof
        return (proof.status == Status.CONVERGED) & ~self.tolerance.holds_in_each_state(
            proof.bounds, proof.scale, self.unit
        )

    def scale_task(self, state: _State) -> Task:
        """Solve for the scale. If the rewards have one sign, it is |value|, so this refines the value too."""
        xp, (high, low), signed = self.xp, state.proof.value, self.sign != 0
        support = leading_to(self.system.weights, self.rhs != 0)
        start = (
            xp.where(support, xp.where(signed, self.sign * high, abs(high)), 0),
            xp.where(support, self.sign * low, 0),
        )
        relative = (
            self.rate
            * xp.where(signed, self.tolerance.before_rounding(self.tolerance.state_rtol), 1)
            / BARRIER_SLACK
        )
        absolute = xp.where(support, relative * self.tolerance.least_scale(self.unit), 0)
        return self.task(abs(self.rhs), start, xp.where(signed, 0, np.inf), relative, absolute, support)

    def record_scale(self, state: _State, task: Task, result: Refined) -> _State:
        xp, estimate = self.xp, result.value[0]
        scale = xp.maximum(state.proof.scale, estimate - self.norm_bound(result.defect))
        state = self.counted(state._replace(proof=state.proof._replace(scale=scale)), result)
        state = state._replace(support=task.support, estimate=estimate, estimate_defect=result.defect)
        own = tuple(xp.where(task.support, part, 0) for part in state.proof.value)
        signed = self.with_value(state, (self.sign * estimate, self.sign * result.value[1]), result.defect)
        unsigned = state._replace(
            proof=state.proof._replace(value=own, bounds=xp.where(task.support, state.proof.bounds, 0))
        )
        return select(self.sign != 0, signed, unsigned)

    def smallest(self, state: _State) -> Any:
        return self.xp.where(state.support, abs(state.estimate) + self.tolerance.least_scale(self.unit), 0)

    def barrier_task(self, state: _State) -> Task:
        xp, scale = self.xp, self.smallest(state)
        # The concave guess needs rows that sum to at most 1, and those of a transpose do not.
        guess = scale if self.transposed else concave_barrier(scale)
        # Where the guess's image already exceeds rate·scale, ask for that image, so that the solve has
        # nothing to correct there.
        rhs = xp.maximum(self.rate * scale, self.system @ guess)
        return self.task(rhs, (guess, xp.zeros_like(guess)), np.inf, 0, rhs / 2, state.support)

    def record_barrier(self, state: _State, task: Task, result: Refined) -> _State:
        state = self.counted(state, result)._replace(barrier=result.value[0], image=task.rhs - result.defect)
        scale = self.xp.fmax(
            state.proof.scale, state.estimate - self.state_bounds(state, state.estimate_defect)
        )
        state = state._replace(proof=state.proof._replace(scale=scale))
        bounds = self.xp.where(self.sign != 0, self.state_bounds(state, state.defect), np.inf)
        return state._replace(proof=state.proof._replace(bounds=self.xp.fmin(state.proof.bounds, bounds)))

    def state_bounds(self, state: _State, defect: Any) -> Any:
        """Each state's error bound, from the barrier. The term 2⁻⁹⁹⁰ covers products that underflowed."""
        shares = self.xp.where(state.image > 0, (defect + 2.0**-990) / state.image, np.inf)
        return MARGIN * largest(self.xp.where(state.support, shares, 0)) * state.barrier

    def final_task(self, state: _State) -> Task:
        scale = self.xp.maximum(state.proof.scale, self.tolerance.least_scale(self.unit))
        allowed = self.tolerance.before_rounding(self.tolerance.state_rtol) / (
            2 * largest(ratio(state.barrier, scale))
        )
        return self.task(self.rhs, state.proof.value, 0, 0, allowed * state.image, state.support)

    def record_final(self, state: _State, task: Task, result: Refined) -> _State:
        bounds = self.state_bounds(state, result.defect)
        return self.with_value(self.counted(state, result), result.value, result.defect, bounds)


def prove(
    operator: Operator,
    solver: Solver,
    sensitivity: Sensitivity,
    rhs: Any,
    guess: Any,
    unit: Any,
    tolerance: Tolerance,
    hands_over: Callable[[float], bool] | None = None,
) -> Proof:
    """Solve A·x = rhs, or Aᵀ·x = rhs if the solver is transposed, to the tolerance, in units of `unit`.

    On the host, `hands_over` may end it after the first solve, given the share of states still unproved.
    """
    xp, prover = namespace(rhs), _Prover(operator, solver.transposed, sensitivity, rhs, unit, tolerance)
    zeros, everywhere, start = xp.zeros_like(rhs), xp.ones(rhs.shape, bool), None
    if guess is not None:
        # No entry of the answer exceeds this limit. Entries of the guess that exceed it, or are NaN, would
        # only slow the solve, so they start from 0.
        start = xp.where(abs(guess) <= 2 * norm(prover.weight * rhs, solver.transposed), guess, 0), zeros
    first = Task(rhs, start, prover.weight, prover.rtol, 0.0)
    if tolerance.state_rtol is not None and xp is not np:
        first = prover.task(rhs, start or (zeros, zeros), 0, 0, np.inf, everywhere)

    stages = [
        Stage(lambda state: state.proof.status == Status.CONVERGED, lambda _: first, prover.record_value)
    ]
    if tolerance.state_rtol is not None:
        prover.hands_over = hands_over
        stages += [
            Stage(prover.is_unproved, prover.scale_task, prover.record_scale),
            Stage(prover.is_unproved, prover.barrier_task, prover.record_barrier),
            Stage(prover.is_unproved, prover.final_task, prover.record_final),
        ]
    unproved = Proof(
        (zeros, zeros),
        xp.asarray(np.inf, np.float64),
        zeros + np.inf,
        zeros,
        sensitivity.cycles,
        sensitivity.status,
    )
    proof = in_stages(
        stages,
        lambda state, task: refine(
            operator, solver, task, tolerance.limit - state.proof.count, tolerance.as_stored
        ),
        _State(unproved, zeros, everywhere, zeros, zeros, zeros, zeros),
    ).proof
    # Rewards of one sign give values of that sign, so moving a value to 0 only brings it nearer.
    wrong_sign = prover.sign * proof.value[0] < 0
    return proof._replace(value=tuple(xp.where(wrong_sign, 0, part) for part in proof.value))
