"""Policy iteration, which is Newton's method on the Bellman equation.

Each step works on a correction δ to the value, whose rewards are the advantages.
"""

from typing import Any

import numpy as np

from mgjax._control.bellman import LEAST_DIAGONAL, Bellman, highest, maximum
from mgjax._control.driver import Progress, Step
from mgjax._graphs.reachability import leading_to
from mgjax._jax.forms import largest, namespace, repeat, when, while_loop
from mgjax._jax.pytree import Leaf, astype, pytree, static
from mgjax._linear.refinement import Task
from mgjax._linear.status import Status
from mgjax._sparse.operators import AnyMatrix, Operator, chosen
from mgjax._sparse.sums import Pair, add_to_pair

# The limits on the factor by which an evaluation cuts the residual. The less the policy has changed, the
# smaller the factor.
FORCING = (1e-9, 0.03)
# After this many iterations, the upper limit of FORCING halves in each iteration. So if rough steps wander,
# the method turns into exact policy iteration, which cannot wander.
ROUGH_ITERATIONS = 10
# Looking ahead goes in stretches that double from this length.
FIRST_STRETCH = 4
# Looking ahead stops once a stretch changes under this share of the actions that the previous one changed.
SETTLING = 0.2
# Once the residual is below this share of the value, states that can reach no reward are set to exactly 0.
DEEP = 1e-10


@pytree
class LookAhead:
    """Fast sweeps, which spread a change in value further than one greedy step does.

    Without a temperature, each sweep also solves the states' self-loops.
    """

    weights: AnyMatrix
    step: Leaf
    stay: Leaf | None

    @classmethod
    def of(cls, bellman: Bellman, least_leak: float = 0) -> "LookAhead":
        diagonal, xp, hard = bellman.operator.diagonal, namespace(bellman.reward), bellman.temperature is None
        step = 1 / xp.maximum(diagonal, LEAST_DIAGONAL) if hard else xp.ones_like(diagonal)
        solved = hard and (diagonal.min() if xp is np else least_leak) >= LEAST_DIAGONAL
        weights, stay = astype(
            (bellman.operator.weights.scale_rows(step.ravel()), None if solved else 1 - diagonal * step),
            np.float32,
        )
        return cls(weights, step, stay)

    def __call__(
        self, advantages: Any, temperature: Any, policy: Any, size: Any, max_sweeps: Any
    ) -> tuple[Any, Any]:
        """δ and its greedy policy, after sweeping for as long as that policy keeps changing."""
        xp, dtype = namespace(advantages), self.weights.values.dtype
        unit = size * 2.0**-40
        rewards = (advantages * (self.step / unit)).astype(dtype)
        temperature = None if temperature is None else xp.minimum(temperature / unit, 1e30).astype(dtype)

        def gains(correction: Any) -> Any:
            total = (self.weights @ correction).reshape(rewards.shape)
            total += rewards
            return total if self.stay is None else total + self.stay * correction

        def stretch(state: Any) -> Any:
            correction, old, count, _, changed = state
            length = xp.minimum(xp.maximum(count, FIRST_STRETCH), max_sweeps - count)
            last = gains(repeat(length - 1, lambda _, now: highest(gains(now), temperature), correction))
            correction, new = maximum(last, temperature)
            if temperature is None:
                # An action gives way only to one that is better by more than the sweeps' own rounding.
                new = xp.where(
                    correction - chosen(old, last) > 16 * np.finfo(dtype).eps * abs(correction), new, old
                )
            else:
                new = new.astype(np.float64) / new.astype(np.float64).sum(axis=0, keepdims=True)
            change = change_between(old, new)
            return (
                correction,
                new,
                count + length,
                change > xp.maximum(SETTLING * changed, 1e-3 / correction.size),
                xp.where(count > 0, change, 0),
            )

        start = xp.zeros(rewards.shape[1], dtype), policy, xp.int32(0), xp.asarray(True), xp.float64(0)
        correction, policy, *_ = while_loop(lambda state: state[3] & (state[2] < max_sweeps), stretch, start)
        return unit * correction.astype(np.float64), policy


def change_between(old: Any, new: Any) -> Any:
    """The share of the states, or of their probability, in which two policies differ."""
    return (old != new).mean(dtype=np.float64) if new.ndim == 1 else abs(old - new).sum(axis=0).mean() / 2


@pytree
class Newton:
    """Unless it is `exact`, it looks ahead before it picks a policy, and evaluates that only roughly."""

    evaluator: Any
    look_ahead: LookAhead | None
    exact: bool = static()

    def step(self, bellman: Bellman, progress: Progress, budget: Any) -> Step:
        advantages = self.unsettled_advantages(progress)
        guess, policy = self.propose(bellman, progress, advantages, progress.backup.policy)
        return self.evaluate(bellman, progress, advantages, guess, policy, bellman.operator.under(policy))

    @staticmethod
    def is_settled(progress: Progress) -> Any:
        """The states whose residuals a step leaves out, as their rounding would swamp far smaller ones."""
        size = abs(progress.backup.residual)
        settled = (size <= progress.allowed / 2) & (size > 1e-3 * progress.unsettled)
        # A residual above every unsettled one must be within its own allowance. It is left out too, since a
        # step works in units of the unsettled residuals and could overflow.
        return settled | (size > progress.unsettled)

    @classmethod
    def unsettled_advantages(cls, progress: Progress) -> Any:
        backup, xp = progress.backup, namespace(progress.allowed)
        return backup.advantages - xp.where(cls.is_settled(progress), backup.residual, 0)[None]

    def propose(self, bellman: Bellman, progress: Progress, advantages: Any, policy: Any) -> tuple[Any, Any]:
        """A guess at the correction, and the policy to evaluate."""
        if self.look_ahead is None:
            return None, policy
        sweeps = np.int32(self.evaluator.cost_in_sweeps(progress))
        return self.look_ahead(advantages, bellman.temperature, policy, progress.unsettled, sweeps)

    def evaluate(
        self, bellman: Bellman, progress: Progress, advantages: Any, guess: Any, policy: Any, chain: Operator
    ) -> Step:
        paid = chosen(policy, bellman.reward) if bellman.temperature is None else None
        return self.correct(progress, bellman.paid_under(policy, advantages), paid, guess, policy, chain)

    def correct(
        self, progress: Progress, rhs: Any, paid: Any, guess: Any, policy: Any, chain: Operator
    ) -> Step:
        """Add the policy's value of `rhs`. `paid` is its reward, unless there is a temperature."""
        xp, forcing = namespace(rhs), 1e-12
        if not self.exact:
            ceiling = FORCING[1] * 0.5 ** xp.maximum(progress.iterations - ROUGH_ITERATIONS, 0).astype(
                np.float64
            )
            change = xp.where(progress.iterations > 0, change_between(progress.policy, policy), 1)
            forcing = xp.maximum(xp.minimum(change**2.5, ceiling), FORCING[0])
        atol = xp.maximum(forcing * progress.unsettled, progress.allowed.min() / 4)
        task = Task(rhs, None if guess is None else (guess, xp.zeros_like(guess)), 1.0, 0.0, atol)
        result, method, memory = self.evaluator.solve(chain, policy, task, progress)
        value = add_to_pair(progress.backup.value, result.value[0])
        if paid is not None:
            deep = (progress.unsettled < DEEP * largest(abs(value[0]))) & (paid == 0).any()
            value = when(deep, lambda value: _where(leading_to(chain.weights, paid != 0), value), value)
        return Step(value, policy, 1, method, memory, result.status == Status.STALLED)


def _where(support: Any, value: Pair) -> Pair:
    xp = namespace(support)
    return xp.where(support, value[0], 0), xp.where(support, value[1], 0)
