"""The total-reward criterion, for discount 1, on the host."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import scipy.sparse as sp
from scipy.sparse.csgraph import connected_components

from mgjax._control.aims import Aim, error_bounds, error_problem, is_proved, proof_of
from mgjax._control.bellman import Bellman
from mgjax._control.discounted import Outcome, unsolved
from mgjax._control.driver import Progress, Stepper, begin, run
from mgjax._control.newton import Newton
from mgjax._control.proper import GROWING, Proper, TooLongError, eliminate_under
from mgjax._control.reduction import EndlessError, Reduction, stopping, with_action
from mgjax._graphs.end_components import end_surely
from mgjax._graphs.reachability import closed_states
from mgjax._jax.pytree import replaced
from mgjax._linear.status import Method, Status
from mgjax._linear.tolerance import MARGIN
from mgjax._sparse.operators import chosen

# Newton's method on a smooth equation needs fewer iterations than this, if there is a solution.
SOFT_ITERATIONS = 60
# Neighbours whose values agree to one of these shares are taken to lie on one plateau.
PLATEAUS = (1e-10, 1e-14, 1e-18, 1e-23, 1e-8)


@dataclass(frozen=True)
class Total:
    """Sweeps prove nothing here, so policy iteration finishes what the `first` method began."""

    make_newton: Callable[[Bellman], Newton]
    aim: Aim
    first: Stepper | None = None
    watch: Callable[[Progress], None] | None = None
    stride: int = 2**30
    persistent: bool = True  # whether to go on to elimination when episodes are too long for a residual

    def solve(self, original: Bellman) -> Outcome:
        reduction = Reduction(original)
        bellman = reduction.bellman
        safe, policy = end_surely(bellman.operator.weights, bellman.allowed, bellman.operator.leak)
        doomed = ~safe.any(axis=0)
        if doomed.any():
            self._check_dead_ends(bellman, safe, doomed)
            policy = np.where(doomed, bellman.allowed.argmax(axis=0), policy).astype(np.int32)
            stops = doomed & (np.arange(len(safe))[:, None] == policy)
            bellman = stopping(replaced(bellman, reward=np.where(safe, bellman.reward, -np.inf)), stops)

        def restored(value: Any, policy: Any) -> tuple[Any, Any]:
            value = np.where(doomed, -np.inf, value[0]), value[1]
            return tuple(map(reduction.of_states, value)), reduction.restore(policy)

        def watch(progress: Progress) -> None:
            value, policy = restored(progress.backup.value, progress.backup.policy)
            self.watch(progress._replace(backup=progress.backup._replace(value=value, policy=policy)))  # type: ignore[misc]

        outcome = replace(self, watch=self.watch and watch)._solve_proper(bellman, policy)
        proof, (value, policy) = outcome.proof, restored(outcome.proof.value, outcome.policy)
        proof = proof._replace(
            value=value, bounds=reduction.of_states(proof.bounds), scale=reduction.of_states(proof.scale)
        )
        return Outcome(proof, policy, outcome.advantages[: len(original.reward)], outcome.method)

    def _solve_proper(self, bellman: Bellman, policy: Any) -> Outcome:
        """Solve a process with no free loop, starting from a policy that ends.

        Up to three ways are tried, each slower than the one before.
        """
        newton, (value, policy, spent) = self.make_newton(bellman), self._start(bellman, policy)
        best, hard = unsolved(bellman, Status.ROUNDING), bellman.temperature is None
        zeros = np.zeros(bellman.operator.size)
        # First with plain residuals, then with careful ones, and last by elimination.
        ways = [(False, False), (True, False)] + [(False, True)] * (self.persistent and hard)
        for careful, eliminates in ways:
            aim, stepper = replaced(self.aim, careful=careful, keeps_policy=True), Proper(newton, eliminates)
            limit = aim.tolerance.limit - spent
            try:
                start = begin(bellman, aim, value, policy, None)
                progress, status = run(
                    bellman, stepper, aim, start, limit if hard else min(limit, SOFT_ITERATIONS), self.watch
                )
            except TooLongError:
                continue
            value, spent = progress.backup.value, spent + progress.iterations
            policy = progress.policy if hard else progress.backup.policy
            capped = status == Status.CAPPED and spent >= aim.tolerance.limit
            if not (hard or capped or progress.unsettled < 1e-9 * bellman.temperature):
                raise EndlessError(int(np.argmax(np.nan_to_num(value[0], nan=np.inf))), GROWING)
            bounds = zeros + np.inf
            with contextlib.suppress(TooLongError):
                if eliminates:
                    value, bounds = self._bound_by_plateaus(bellman, aim, policy, value)
                elif not capped:
                    bounds = _bound_by_leak(bellman, progress, policy)
                    bounds = np.fmin(bounds, _bound_errors(bellman, stepper, aim, progress, policy))
            backup, failure = (
                progress.backup._replace(value=value),
                Status.CAPPED if capped else Status.ROUNDING,
            )
            proof = proof_of(bellman, aim, backup, policy, bounds, spent, failure)
            if proof.bound <= best.proof.bound:
                method = Method.ELIMINATION if eliminates else progress.method
                best = Outcome(proof, policy, backup.advantages, method)
            if capped or is_proved(proof, aim):
                break
            # A value that was not settled may be far off, so the next way starts from the policy alone.
            value = value if status == Status.CONVERGED and careful else (zeros, zeros)
        return best

    def _start(self, bellman: Bellman, policy: Any) -> tuple[Any, Any, int]:
        """A value, a policy that ends, and the iterations that they took."""
        zeros, aim = np.zeros(bellman.operator.size), self.aim
        if bellman.temperature is not None:
            policy = bellman.allowed / bellman.allowed.sum(axis=0)
        if self.first is None:
            return (zeros, zeros), policy, 0
        rough = replaced(aim, leak=np.float64(1), tolerance=replaced(aim.tolerance, state_rtol=None))
        limit = min(aim.tolerance.limit // 2, 10 * zeros.size + 1000)
        end = run(
            bellman,
            self.first,
            rough,
            begin(bellman, rough, (zeros, zeros), None, None),
            limit,
            self.watch,
            self.stride,
        )[0]
        if policy.ndim == 2 or closed_states(bellman.operator.under(end.backup.policy)).any():
            return (zeros, zeros), policy, end.iterations
        return end.backup.value, end.backup.policy, end.iterations

    def _bound_by_plateaus(self, bellman: Bellman, aim: Aim, policy: Any, found: Any) -> tuple[Any, Any]:
        """The policy's value and a bound, when ties let a policy delay the end beyond what float64 can count.

        The policy's own value is a lower limit. It is the optimum if every other action is clearly worse.
        Otherwise, free moves within each plateau of equal values can only raise the optimum, and they turn
        the plateau into a single state, in which no policy can delay.
        """
        own = eliminate_under(bellman, policy, bellman.operator.under(policy))
        backup, operator, value = bellman.back_up(own.value, False), bellman.operator, own.value[0]
        doubt = backup.rounding + operator.diagonal * own.bounds + operator.successors(own.bounds)
        others = np.arange(len(doubt))[:, None] != policy
        if (backup.advantages + MARGIN * doubt <= 0)[others].all():
            return own.value, own.bounds
        (rows, columns), bounds = operator.weights.coordinates(), np.full(value.size, np.inf)
        rows = rows % value.size
        steps = abs(sum(part[rows] - part[columns] for part in found))
        for share in PLATEAUS:
            level = steps <= share * abs(value[rows])
            joins = sp.csr_array(
                (np.ones(level.sum()), (rows[level], columns[level])), shape=(value.size,) * 2
            )
            relaxed = with_action(bellman, _next_in_group(connected_components(joins, directed=False)[1]))
            with contextlib.suppress(EndlessError):
                upper = Total(self.make_newton, self.aim, persistent=False).solve(relaxed).proof
                above = upper.value[0] - value + upper.value[1] + upper.bounds
                bounds = np.fmin(bounds, MARGIN * np.maximum(own.bounds, above))
            if is_proved(own._replace(bound=bounds.max(), bounds=bounds), aim):
                break
        return own.value, bounds

    def _check_dead_ends(self, bellman: Bellman, safe: np.ndarray, doomed: Any) -> None:
        """States that cannot be sure to end are worth -inf, if every loop among them loses reward."""
        moves = bellman.operator.weights.lengths.reshape(safe.shape) > 0
        if not (bellman.allowed & ~doomed & (moves | (bellman.reward != 0))).any():
            raise EndlessError(
                int(doomed.argmax()), "no policy ends the episode or stops collecting rewards there"
            )
        if bellman.temperature is not None or (bellman.reward[:, doomed] > 0).any():
            # Give each doomed state an action that ends the episode. Solving that process raises an
            # EndlessError if some loop does not lose reward.
            escaping = with_action(replaced(bellman, reward=np.where(doomed, bellman.reward, -np.inf)), None)
            Total(self.make_newton, self.aim, persistent=False)._solve_proper(
                escaping, np.full(doomed.size, len(safe), np.int32)
            )


def _next_in_group(labels: np.ndarray) -> np.ndarray:
    """The successor of each state on a ring through all the states that share its label."""
    order, counts, result = (
        np.argsort(labels, kind="stable"),
        np.bincount(labels),
        np.empty(labels.size, np.int32),
    )
    following = np.arange(1, labels.size + 1)
    following[np.cumsum(counts) - 1] -= counts
    result[order] = order[following]
    return result


def _bound_by_leak(bellman: Bellman, optimum: Progress, policy: Any) -> np.ndarray:
    """The constant bound of the discounted criterion, which is finite if every action leaks.

    However small the leak is, this bound is useful where all actions tie.
    """
    backup, leak = optimum.backup, bellman.operator.leak[bellman.allowed].min()
    own = abs(bellman.paid_under(policy, backup.advantages)) + chosen(policy, backup.rounding)
    defect = (np.maximum(abs(backup.residual), own) + backup.slack).max()
    return np.full(own.size, MARGIN * defect / leak if leak > 0 else np.inf)


def _bound_errors(bellman: Bellman, stepper: Proper, aim: Aim, optimum: Progress, policy: Any) -> np.ndarray:
    """Each state's error bound, from solving the error problem.

    That problem's value only grows, so the solve is given up once it exceeds the optimum's largest value.
    """
    errors, own = error_problem(bellman, aim, optimum.backup, policy)
    zeros, hopeless = np.zeros(bellman.operator.size), abs(optimum.backup.value[0]).max()

    def watch(progress: Progress) -> None:
        if not progress.backup.value[0].max() <= hopeless:
            raise TooLongError

    start = begin(errors, own, (zeros, zeros), policy, optimum.memory if policy is optimum.policy else None)
    try:
        end, _ = run(
            errors, stepper, own, start, 1000 + zeros.size if policy.ndim == 1 else SOFT_ITERATIONS, watch
        )
    except EndlessError:
        # A loop that loses less than the rounding of a plain residual is not yet known to lose nothing.
        if aim.careful and bellman.reward.max() > 0 > np.where(bellman.allowed, bellman.reward, 0).min():
            raise
        return zeros + np.inf
    return error_bounds(own, end.backup)
