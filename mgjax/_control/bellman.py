"""One Bellman backup, with a proved limit on its rounding. Arrays over actions are [A, S]."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from mgjax._jax.forms import namespace, stop_gradient
from mgjax._jax.pytree import Leaf, pytree
from mgjax._linear.residual import residual
from mgjax._sparse.operators import Operator, chosen
from mgjax._sparse.sums import UNIT_ROUNDOFF, Pair

# The least diagonal that a sweep divides by; an undiscounted self-loop has none.
LEAST_DIAGONAL = 1e-6


class Backup(NamedTuple):
    """A value v, and what the Bellman operator T shows about it."""

    value: Pair
    advantages: Leaf
    rounding: Leaf  # of each advantage
    policy: Leaf  # greedy: actions [S], or probabilities [A, S]
    residual: Leaf  # Tv - v
    slack: Leaf  # how far off the residual, or the greedy policy's own residual, may be


@pytree
class Bellman:
    """The equation v = max_a (r + γPv), or with a temperature v = τ·log Σ_a exp((r + γPv) / τ)."""

    operator: Operator
    reward: Leaf  # -inf where forbidden
    temperature: Leaf  # None for the hard maximum

    @property
    def allowed(self) -> Any:
        return self.reward > -np.inf

    def back_up(self, value: Pair, careful: Any) -> Backup:
        xp, allowed = namespace(self.reward), self.allowed
        all_allowed = xp is np and allowed.all()
        paid = self.reward if all_allowed else xp.where(allowed, self.reward, 0)
        gains, rounding = residual(self.operator, paid, value, False, lambda _: careful)
        gains = gains if all_allowed else xp.where(allowed, gains, -np.inf)
        best, policy, slack = greedy_step(gains, rounding, self.temperature)
        return Backup(value, gains, rounding, policy, best, slack)

    def paid_under(self, policy: Any, numbers: Any) -> Any:
        """The policy's expectation of rewards or advantages, with its bonus for entropy."""
        if self.temperature is not None:
            numbers = numbers - self.temperature * namespace(policy).log(policy + (policy == 0))
        return chosen(policy, numbers)


def greedy_step(gains: Any, rounding: Any, temperature: Any) -> tuple[Any, Any, Any]:
    """The maximum over actions, its policy, and how far off the maximum or that policy's gain may be."""
    best, policy = maximum(gains, temperature)
    slack = highest(gains + rounding, temperature) - best
    if temperature is None:
        return best, policy, namespace(gains).maximum(slack, chosen(policy, rounding))
    # The soft maximum is convex, so it falls by no more than it rises; the rest is its own rounding.
    others = (gains != -np.inf).sum(axis=0) - 1.0
    return best, policy, slack + 16 * others * UNIT_ROUNDOFF * (temperature + abs(best))


def maximum(gains: Any, temperature: Any) -> tuple[Any, Any]:
    """The maximum over actions, hard or soft, and the policy that attains it. Ties go to the first action."""
    if temperature is not None:
        return soft_maximum(gains, temperature)
    if isinstance(gains, np.ndarray):
        best, policy = gains.max(axis=0), np.zeros(gains.shape[1], np.int32)
        beaten = np.ones(gains.shape[1], bool)
        for row in gains[:-1]:
            beaten &= row < best
            policy += beaten
        return best, policy

    # The actions are compared one by one, because XLA's own reductions over a short axis are ten times slower
    # on the CPU.
    def compare(best: Any, candidate: Any) -> Any:
        return (
            jnp.maximum(best[0], candidate[0]),
            jnp.where(candidate[0] > best[0], candidate[1], best[1]),
        ), None

    start = jnp.full(gains.shape[1], -np.inf, gains.dtype), jnp.zeros(gains.shape[1], np.int32)
    return lax.scan(compare, start, (gains, jnp.arange(len(gains), dtype=np.int32)), unroll=8)[0]


def highest(gains: Any, temperature: Any) -> Any:
    """`maximum` without the policy."""
    plain = temperature is None and isinstance(gains, np.ndarray)
    return gains.max(axis=0) if plain else maximum(gains, temperature)[0]


def soft_maximum(gains: Any, temperature: Any) -> tuple[Any, Any]:
    """τ·log Σ exp(gain / τ) and softmax(gain / τ). A gain of -inf leaves no NaN in their derivatives."""
    xp, best = namespace(gains, temperature), stop_gradient(gains.max(axis=0, keepdims=True))
    counts = ~(gains - best < -1e3 * temperature)  # the rest underflow in any case
    odds = xp.where(counts, xp.exp(xp.where(counts, gains - best, 0) / temperature), 0)
    total = odds.sum(axis=0, keepdims=True)
    return (best + temperature * xp.log(total))[0], odds / total
