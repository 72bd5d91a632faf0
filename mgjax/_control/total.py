"""The total-reward criterion, for discount 1, on the host. Only policies that end are evaluated."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from mgjax._control.aims import Aim, error_problem, is_proved, proof_of
from mgjax._control.bellman import Bellman
from mgjax._control.discounted import Outcome
from mgjax._control.driver import Progress, Step, Stepper, begin, run
from mgjax._control.newton import Newton
from mgjax._control.reduction import EndlessError, Reduction, stopping
from mgjax._graphs.end_components import end_surely
from mgjax._graphs.reachability import closed_states
from mgjax._jax.pytree import replaced
from mgjax._linear.status import Status
from mgjax._linear.tolerance import MARGIN
from mgjax._sparse.host import HostMatrix
from mgjax._sparse.operators import Operator, chosen

# Newton's method on a smooth equation needs fewer iterations than this, if there is a solution.
SOFT_ITERATIONS = 60
_ENTROPY = "it kept growing, as it does when a loop gains more entropy than it costs"


@dataclass(frozen=True)
class _Proper:
    """Policy iteration that moves only to policies under which every episode ends."""

    newton: Newton

    def step(self, bellman: Bellman, progress: Progress, budget: Any) -> Step:
        backup, old, advantages = progress.backup, progress.policy, Newton.unsettled_advantages(progress)

        def evaluate(guess: Any, policy: Any, check: bool = True) -> Step | np.ndarray:
            """The step, or the states that the policy returns to forever."""
            chain = bellman.operator.under(policy)
            if check and (closed := closed_states(chain)).any():
                return closed
            return self.newton.evaluate(bellman, progress, advantages, guess, policy, chain)

        if progress.iterations == 0:
            return evaluate(None, old, check=False)  # type: ignore[return-value]
        if bellman.temperature is not None:
            if isinstance(step := evaluate(None, backup.policy), Step):
                return step
            raise EndlessError(int(step.argmax()), _ENTROPY)
        own = chosen(old, backup.advantages)
        greedy = np.where(backup.residual - own > progress.allowed, backup.policy, old)
        if isinstance(step := evaluate(*self.newton.propose(bellman, progress, advantages, greedy)), Step):
            return step
        if isinstance(step := evaluate(None, greedy), Step):
            return step
        if (abs(own) > 4 * progress.allowed)[step].any():
            return evaluate(None, old, check=False)  # type: ignore[return-value]
        # The value is exact for a policy that ends, and a loop still does better.
        raise EndlessError(int(step.argmax()), "a policy can loop through it forever without losing reward")


def solve_total(
    original: Bellman,
    make_newton: Callable[[Bellman], Newton],
    first: Stepper | None,
    aim: Aim,
    watch: Callable[[Progress], None] | None,
    stride: int,
) -> Outcome:
    """The optimum. Sweeps prove nothing here, so policy iteration finishes what the `first` method began."""
    reduction = Reduction(original)
    bellman = reduction.bellman
    safe, policy = end_surely(bellman.operator.weights, bellman.allowed, bellman.operator.leak)
    doomed = ~safe.any(axis=0)
    if doomed.any():
        _check_dead_ends(bellman, safe, doomed, make_newton, aim)
        policy = np.where(doomed, bellman.allowed.argmax(axis=0), policy).astype(np.int32)
        stops = doomed & (np.arange(len(safe))[:, None] == policy)
        bellman = stopping(replaced(bellman, reward=np.where(safe, bellman.reward, -np.inf)), stops)

    def restored(value: Any, policy: Any) -> tuple[Any, Any]:
        return (
            reduction.of_states(np.where(doomed, -np.inf, value[0])),
            reduction.of_states(value[1]),
        ), reduction.restore(policy)

    def watch_original(progress: Progress) -> None:
        value, policy = restored(progress.backup.value, progress.backup.policy)
        watch(progress._replace(backup=progress.backup._replace(value=value, policy=policy)))  # type: ignore[misc]

    if bellman.temperature is not None:
        policy = bellman.allowed / bellman.allowed.sum(axis=0)
    outcome = _solve_proper(
        bellman, policy, make_newton(bellman), first, aim, watch and watch_original, stride
    )
    proof = outcome.proof
    value, policy = restored(proof.value, outcome.policy)
    bounds, scale = reduction.of_states(proof.bounds), reduction.of_states(proof.scale)
    return outcome._replace(
        proof=proof._replace(value=value, bounds=bounds, scale=scale),
        policy=policy,
        advantages=outcome.advantages[: len(original.reward)],
    )


def _solve_proper(
    bellman: Bellman, policy: Any, newton: Newton, first: Stepper | None, aim: Aim, watch: Any, stride: int
) -> Outcome:
    """From a policy that ends, in a process with no free loop."""
    zeros, limit, spent = np.zeros(bellman.operator.size), aim.tolerance.limit, 0
    value, hard, stepper = (zeros, zeros), bellman.temperature is None, _Proper(newton)
    if first is not None:
        rough = replaced(aim, leak=np.float64(1), tolerance=replaced(aim.tolerance, state_rtol=None))
        begun = run(
            bellman,
            first,
            rough,
            begin(bellman, rough, value, None, None),
            min(limit // 2, 10 * zeros.size + 1000),
            watch,
            stride,
        )[0]
        spent, greedy = begun.iterations, begun.backup.policy
        if hard and not closed_states(bellman.operator.under(greedy)).any():
            value, policy = begun.backup.value, greedy
    for careful in (False, True):
        aim = replaced(aim, careful=careful, keeps_policy=True)
        own_limit = limit - spent if hard else min(limit - spent, SOFT_ITERATIONS)
        progress, status = run(
            bellman, stepper, aim, begin(bellman, aim, value, policy, None), own_limit, watch
        )
        value, policy, spent = (
            progress.backup.value,
            progress.policy if hard else progress.backup.policy,
            spent + progress.iterations,
        )
        if (
            status != Status.CONVERGED
            and not hard
            and spent < limit
            and progress.unsettled > 1e-9 * bellman.temperature
        ):
            raise EndlessError(int(np.argmax(np.nan_to_num(value[0], nan=np.inf))), _ENTROPY)
        bounds = zeros + np.inf
        if status != Status.CAPPED:
            status, bounds = _bound_errors(bellman, stepper, aim, progress, policy)
        proof = proof_of(bellman, aim, value, policy, bounds, spent, status, zeros.size)
        if status == Status.CAPPED or is_proved(proof, aim):
            break
    return Outcome(proof, policy, progress.backup.advantages, progress.method)


def _bound_errors(
    bellman: Bellman, stepper: _Proper, aim: Aim, optimum: Progress, policy: Any
) -> tuple[Any, Any]:
    errors, own = error_problem(bellman, aim, optimum.backup, policy)
    zeros = np.zeros(bellman.operator.size)
    start = begin(errors, own, (zeros, zeros), policy, optimum.memory if policy is optimum.policy else None)
    try:
        end, status = run(
            errors, stepper, own, start, 1000 + zeros.size if policy.ndim == 1 else SOFT_ITERATIONS
        )
    except EndlessError:
        # A loop that loses less than the rounding of a plain residual is not yet known to lose nothing.
        if aim.careful and bellman.reward.max() > 0:
            raise
        status = Status.STALLED
    return Status.ROUNDING, MARGIN * abs(
        end.backup.value[0]
    ) if status == Status.CONVERGED else zeros + np.inf


def _check_dead_ends(
    bellman: Bellman, safe: np.ndarray, doomed: np.ndarray, make_newton: Any, aim: Aim
) -> None:
    """States that cannot be sure to end are worth -inf, if every loop among them loses reward."""
    if not (
        bellman.allowed
        & ~doomed
        & (~safe | (bellman.reward != 0) | (bellman.operator.weights.lengths > 0).reshape(safe.shape))
    ).any():
        raise EndlessError(
            int(doomed.argmax()), "no policy ends the episode or stops collecting rewards there"
        )
    if bellman.temperature is not None or (bellman.reward[:, doomed] > 0).any():
        # Give each of them a way out. Solving that finds any loop that does not lose.
        operator, size = stopping(bellman, ~doomed & bellman.allowed).operator, doomed.size
        weights = operator.weights.csr.copy()
        weights.resize((weights.shape[0] + size, size))
        operator = Operator.from_weights(HostMatrix(weights), np.vstack([operator.leak, np.ones(size)]))
        escaping = replaced(
            bellman,
            operator=operator,
            reward=np.vstack([np.where(doomed, bellman.reward, -np.inf), np.zeros(size)]),
        )
        policy = (
            np.full(size, len(safe), np.int32)
            if bellman.temperature is None
            else escaping.allowed / escaping.allowed.sum(axis=0)
        )
        _solve_proper(escaping, policy, make_newton(escaping), None, aim, None, 1)
