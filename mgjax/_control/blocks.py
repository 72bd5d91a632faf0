"""Discounted control of a model that is too large to store. Only the greedy step sees all its actions.

It runs in the same driver as a stored model, and proves its result by the same argument (see `aims`). It has
no table of advantages to tell when the actions are decided, so it goes on until the residual is rounding.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from mgjax._control.aims import Aim, is_proved, proof_of
from mgjax._control.bellman import Backup, Bellman, greedy_step
from mgjax._control.discounted import Outcome
from mgjax._control.driver import Progress, Step, begin, run
from mgjax._control.evaluators import HostEvaluator, evaluation_cost
from mgjax._control.newton import SETTLING, Newton, change_between
from mgjax._control.solve import Result, rounded_result
from mgjax._control.sweeps import Sweeps
from mgjax._jax.forms import largest
from mgjax._limits import check_memory
from mgjax._linear.residual import ROUNDINGS
from mgjax._linear.status import Method, Status
from mgjax._linear.tolerance import HEADROOM, MARGIN, NEGLIGIBLE, Proof, Tolerance
from mgjax._models.functions.backups import Summary, all_actions, best_actions, summarise_advantages
from mgjax._models.functions.rows import rows_of
from mgjax._models.functions.rules import Rules
from mgjax._sparse.csr import without_diagonal
from mgjax._sparse.host import HostMatrix
from mgjax._sparse.operators import Operator, chosen
from mgjax._sparse.sums import UNIT_ROUNDOFF, Pair

# The largest reward is not known before the first pass, so the unit is that of a reward of 1.
UNIT = np.float64(1 / HEADROOM)
# A rough evaluation leaves out the actions that are less likely than this.
UNLIKELY = 1e-6
# Rough nanoseconds for each entry in a pass over all actions.
ENTRY_COST = 8


@dataclass(frozen=True)
class BlockBellman:
    """The Bellman equation of `Rules`, on the host. A value is one float64 vector, so its low part is 0."""

    rules: Rules
    discounts: tuple[float, float]  # γ and 1 - γ
    temperature: float | None
    devices: Sequence[Any] | None
    bonus: Any = 0.0  # added to each state's rewards
    _last_chain: list[Any] = field(default_factory=list, init=False)

    def back_up(self, value: Pair) -> Backup:
        """One backup. Without a temperature, the result holds no advantages."""
        if self.temperature is None:
            gains, rounding, (best, policy, slack) = (
                None,
                None,
                self._summarised(value[0], best_actions, UNIT),
            )
        else:
            gains, rounding = self.advantages(value[0])
            best, policy, slack = greedy_step(gains, rounding, self.temperature)
        return Backup((value[0], np.zeros(best.size)), gains, rounding, policy, best + self.bonus, slack)

    def advantages(self, value: np.ndarray, paid: bool = True) -> tuple[Any, Any]:
        """The advantages and their rounding, [A, S].

        Unless `paid`, the rewards are scaled to almost 0, but a reward of -inf still forbids its action.
        """
        job = "A table of all states and actions"
        check_memory(64.0 * value.size * self.rules.num_actions, job, "Use fewer of them")
        gains, rounding = self._summarised(value, all_actions, UNIT if paid else 1 / NEGLIGIBLE)
        return np.ascontiguousarray(gains), np.ascontiguousarray(rounding)

    def _summarised(self, value: np.ndarray, summary: Summary, unit: Any) -> tuple[np.ndarray, ...]:
        rules = self.rules
        roundoff = (ROUNDINGS + rules.width + (rules.chance.width if rules.chance else 0)) * UNIT_ROUNDOFF
        return summarise_advantages(rules, self.discounts, value, summary, unit, roundoff, self.devices)

    def sweeps_per_evaluation(self, method: Any) -> int:
        """How many passes over all actions cost as much as evaluating one policy."""
        rules, size = self.rules, self.rules.space.size
        cost = evaluation_cost(size, size * min(rules.full_width, size), method)
        return int(cost / (size * (20 + ENTRY_COST * rules.num_actions * rules.width)))

    def chain(self, policy: np.ndarray, least: float = UNLIKELY) -> tuple[Operator, np.ndarray]:
        """A policy's operator, and its reward without the entropy. Only the last policy's are cached."""
        last = self._last_chain
        if not (last and np.array_equal(last[0], policy) and (policy.ndim == 1 or least >= UNLIKELY)):
            last.clear()
            last.extend((policy, self._chain(policy, least)))
        return last[1][0], last[1][1] + self.bonus

    def _chain(self, policy: np.ndarray, least: float) -> tuple[Operator, np.ndarray]:
        remedy = "Use fewer states or outcomes"
        if policy.ndim == 1:
            rows = rows_of(self.rules, np.arange(policy.size, dtype=np.int32), policy, remedy)
        else:
            states, actions = (part.astype(np.int32) for part in np.nonzero(least < policy.T))
            rows = rows_of(self.rules, states, actions, remedy, policy[actions, states])
        rows.matrix.data *= self.discounts[0]
        weights = HostMatrix(without_diagonal(rows.matrix))
        weights.csr.sort_indices()
        leak = self.discounts[1] + self.discounts[0] * rows.ending
        return Operator.from_weights(weights, leak), rows.reward / UNIT


@dataclass(frozen=True)
class _Settled:
    """The aim: each state's residual is down to its rounding, or to what `rtol` alone asks."""

    tolerance: Tolerance
    room: Any = 0.0

    def inspect(self, bellman: BlockBellman, value: Pair, policy: Any) -> tuple[Backup, Any, Any]:
        backup, tolerance = bellman.back_up(value), self.tolerance
        allowed, excess = backup.slack + self.room + NEGLIGIBLE, abs(backup.residual)
        if tolerance.state_rtol is None:
            allowed += (
                0.2 * bellman.discounts[1] * tolerance.before_rounding(tolerance.rtol) * abs(value[0]).max()
            )
        return backup, allowed, largest(np.where(excess <= allowed, 0, excess))


@dataclass(frozen=True)
class _BlockStep:
    """Policy iteration, or with `sweeps` value iteration and modified policy iteration."""

    newton: Newton
    aim: _Settled
    sweeps: Sweeps | None

    def step(self, bellman: BlockBellman, progress: Progress, budget: Any) -> Step:
        if self.sweeps is None and not self.newton.exact:
            progress = self._look_ahead(bellman, progress)
        backup, (high, low) = progress.backup, progress.backup.value
        if self.sweeps is not None and not self.sweeps.policy_sweeps:
            return Step((high + backup.residual, low), backup.policy, 1, Method.SWEEPS, None)
        if progress.memory is not None and not np.array_equal(backup.policy, progress.policy):
            progress.memory.retire()
        chain, paid = bellman.chain(backup.policy)
        if self.sweeps is not None:
            value = high + self.sweeps.under_policy(chain, backup.residual), low
            return Step(value, backup.policy, 1, Method.SWEEPS, None)
        rhs = np.where(self.newton.is_settled(progress), 0, backup.residual)
        paid_alone = paid if bellman.temperature is None else None
        return self.newton.correct(progress, rhs, paid_alone, None, backup.policy, chain)

    def _look_ahead(self, bellman: BlockBellman, progress: Progress) -> Progress:
        """Sweeps, for as long as they keep changing the policy and cost less than an evaluation."""
        first = None
        change = change_between(progress.policy, progress.backup.policy) if progress.iterations else 1
        for _ in range(bellman.sweeps_per_evaluation(progress.method)):
            if change <= SETTLING * (first or 0):
                break
            old = progress.backup
            backup, allowed, unsettled = self.aim.inspect(bellman, (old.value[0] + old.residual, None), None)
            if unsettled == 0:
                break
            progress, change = (
                progress._replace(backup=backup, allowed=allowed, unsettled=unsettled),
                change_between(old.policy, backup.policy),
            )
            first = first or change
        return progress


def solve_in_blocks(
    bellman: BlockBellman,
    tolerance: Tolerance,
    exact: bool,
    sweeps: Sweeps | None,
    watch: Callable[[Any, Progress], None] | None,
) -> Result:
    """The optimum v, and if a constant bound is too coarse for the small states, a value u above it.

    u is the optimum with a bonus in each state, so Tu ≤ u, and u - v is the barrier that `aims` describes.
    """
    zeros, newton = np.zeros(bellman.rules.space.size), Newton(HostEvaluator(None, 0, 0), None, exact)

    def settle(bellman: Any, aim: Any, start: Any, watch: Any) -> tuple[Progress, Any]:
        stepper: Any = _BlockStep(newton, aim, sweeps)
        return run(
            bellman, stepper, aim, begin(bellman, aim, (start, zeros), None, None), tolerance.limit, watch
        )

    progress, status = settle(bellman, _Settled(tolerance), zeros, watch and partial(watch, UNIT))
    backup, hard = progress.backup, bellman.temperature is None
    if progress.memory is not None:
        progress.memory.retire()
    chain, paid = bellman.chain(backup.policy, 0)
    paid = paid if hard else paid - bellman.temperature * chosen(backup.policy, np.log(backup.policy))
    # The policy's chain, as a process with one action, gives each state's scale and the sign of the values.
    own = Bellman(Operator(chain.weights, chain.leak[None], chain.diagonal[None]), paid[None], None)
    only = Backup(backup.value, zeros[None], zeros[None], zeros.astype(np.int32), zeros, zeros)
    aim, defect = Aim(tolerance, UNIT, bellman.discounts[1], False), abs(backup.residual) + backup.slack

    def proved(bounds: np.ndarray) -> Proof:
        failure = Status.ROUNDING if status == Status.CONVERGED else status
        # The bounds are doubled, since a value of the wrong sign is later moved to 0.
        return proof_of(own, aim, only, only.policy, 2 * MARGIN * bounds, progress.iterations, failure)

    bounds = zeros + largest(defect) / bellman.discounts[1]
    if (
        not is_proved(proof := proved(bounds), aim)
        and status != Status.CAPPED
        and tolerance.state_rtol is not None
    ):
        bonus = 16 * defect + 4 * NEGLIGIBLE
        upper = settle(replace(bellman, bonus=bonus), _Settled(tolerance, bonus / 4), backup.value[0], None)[
            0
        ].backup
        if (upper.residual + upper.slack + 2 * defect <= bonus).all():
            proof = proved(np.minimum(bounds, abs(upper.value[0] - backup.value[0])))
    outcome = Outcome(proof, backup.policy, backup.advantages, progress.method)
    return rounded_result(own.reward, bellman.temperature, aim, outcome)
