"""The advantages of a concrete model, by running its function in blocks. No matrix of all actions exists."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mgjax._jax.blocks import BLOCK, joined, over_blocks
from mgjax._jax.forms import ratio
from mgjax._jax.pytree import Leaf, pytree, replaced, static
from mgjax._models.functions.rows import MIN_STATES, all_rows, chance_rows
from mgjax._models.functions.rules import Rules
from mgjax._sparse.layouts import take

# If an action has at least this many targets, a first pass caches the results of `_total`, and later passes
# skip the rewards and the checks. That is faster, and the cache is small compared with one policy's chain.
MANY_TARGETS = 64

# (advantages, limits on their rounding), both [A, B] -> arrays whose last axis is B
Summary = Callable[[jax.Array, jax.Array], tuple[jax.Array, ...]]


_totals: "weakref.WeakKeyDictionary[Rules, Any]" = weakref.WeakKeyDictionary()


@pytree
class _Pass:
    rules: Rules
    value: Leaf
    arrival: Leaf  # the worth of reaching each state: the reward of `then` plus the discounted next value
    sizes: Leaf | None  # the same sum in absolute values, unless all its terms have one sign
    scalars: Leaf  # the discount, its complement, the factor for rewards, and the relative rounding of a sum
    summary: Summary = static()


def _over_actions(rules: Rules, function: Any, states: jax.Array) -> Any:
    """`function(state, action)` as [A, B]. Many outcomes are taken a few actions at a time."""

    def for_all(actions: Any) -> Any:
        return jax.vmap(jax.vmap(function, (0, None)), (None, 0))(states, actions)

    count = rules.num_actions
    groups = min(-(-count * states.size * rules.footprint // BLOCK), count)
    # The last action repeats to fill the groups.
    actions = np.minimum(np.arange(count + -count % groups, dtype=np.int32), count - 1).reshape(groups, -1)
    results = for_all(actions[0]) if groups == 1 else jax.lax.map(for_all, actions)
    return tuple(part.reshape(-1, states.size)[:count] for part in results)


def _total(rules: Rules, states: jax.Array) -> Any:
    """The reward, the chance of ending, and the factor that normalises the chances, each [B, A]."""

    def totals(state: jax.Array, action: jax.Array) -> Any:
        moves, given = rules.moves(state, action, np.float64), rules.unchecked_moves(state, action)[1]
        return moves.reward, moves.ending, jnp.nan_to_num(ratio(moves.chances.sum(), given.sum()))

    return tuple(part.T for part in _over_actions(rules, totals, states))


def _summarise(job: _Pass, block: tuple[jax.Array, Any]) -> Any:
    (discount, complement, factor, roundoff), (states, totals) = job.scalars, block

    def sums(state: jax.Array, action: jax.Array) -> Any:
        """The expected change in value and the size of its terms; also ending and reward if not cached."""
        moves = (
            job.rules.unchecked_moves(state, action) if totals else job.rules.moves(state, action, np.float64)
        )

        def expected(vector: jax.Array, centre: Any) -> jax.Array:
            return jnp.where(moves[1] > 0, moves[1] * (take(vector, moves[0]) - centre), 0).sum()

        change = expected(job.arrival, discount * take(job.value, state))
        return change, change if job.sizes is None else expected(job.sizes, 0), *moves[2:]

    change, size, *rest = _over_actions(job.rules, sums, states)
    reward, ending, scale = (part.T for part in totals) if totals else (rest[1], rest[0], 1)
    own, reward = take(job.value, states)[None], factor * reward
    change = jnp.where(reward == -np.inf, 0, scale * change)
    gains = reward + change - (complement + discount * ending) * own
    size = abs(change + discount * (1 - ending) * own) if job.sizes is None else scale * size
    rounding = jnp.where(gains == -np.inf, 0, roundoff * (abs(reward) + size + abs(own)))
    # XLA's maximum may skip NaN, so a fault is marked by infinity instead.
    return tuple(part.T for part in job.summary(jnp.where(jnp.isnan(gains), np.inf, gains), rounding))


def summarise_advantages(
    rules: Rules,
    discounts: tuple[float, float],
    value: np.ndarray,
    summary: Summary,
    unit: float = 1.0,
    roundoff: float = 0.0,
    devices: Sequence[Any] | None = None,
) -> tuple[np.ndarray, ...]:
    """`summary` for all states, in float64 and in units of `unit`. `discounts` holds γ and 1 - γ.

    Its first result must be the advantages or their maximum.
    """
    after = rules.chance and chance_rows(rules.chance)
    paid = after.reward / unit if after else value
    arrival, sizes = discounts[0] * value, None
    if np.fmin(value, paid).min() < 0 < np.fmax(value, paid).max():
        sizes = after.matrix @ abs(arrival) + abs(paid) if after else abs(arrival)
    arrival = after.matrix @ arrival + paid if after else arrival

    states, own = np.arange(value.size, dtype=np.int32), replaced(rules, chance=None)
    blocking = rules.num_actions * rules.footprint, devices, MIN_STATES
    if rules not in _totals and rules.width >= max(MANY_TARGETS, rules.num_actions):
        _totals[rules] = joined(over_blocks(_total, own, states, *blocking))
    job = _Pass(own, value, arrival, sizes, np.array([*discounts, 1 / unit, roundoff]), summary)
    result = joined(over_blocks(_summarise, job, (states, _totals.get(rules)), *blocking))
    if not (valid := np.isfinite(result[0].reshape(value.size, -1).max(axis=1))).all():
        all_rows(rules, states[valid.argmin(), None], "Give it fewer outcomes")  # raises, with the cause
        raise ValueError(f"The values overflow at {rules.describe(int(valid.argmin()))}. Rescale the reward.")
    return tuple(part.T for part in result)


def all_actions(gains: jax.Array, rounding: jax.Array) -> tuple[jax.Array, ...]:
    return gains, rounding


def best_actions(gains: jax.Array, rounding: jax.Array) -> tuple[jax.Array, ...]:
    """The advantage, number and rounding of the action with the highest upper limit.

    No other action's true advantage can exceed the returned advantage plus the returned rounding.
    """
    upper = gains + rounding
    # Plain maxima and minima are vectorised, and take a third of the time of argmax.
    best = upper == (highest := upper.max(axis=0, keepdims=True))
    policy = jnp.where(best, jnp.arange(len(gains), dtype=np.int32)[:, None], len(gains) - 1).min(axis=0)
    slack = jnp.where(best, rounding, 0).max(axis=0)
    return highest[0] - slack, policy, slack
