"""The advantages of a concrete model, by running its function in blocks. No matrix of all actions exists."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mgjax._jax.blocks import BLOCK, joined, over_blocks
from mgjax._jax.pytree import Leaf, pytree, replaced, static
from mgjax._models.functions.rows import MIN_STATES, all_rows, chance_rows
from mgjax._models.functions.rules import Rules
from mgjax._sparse.layouts import sum_slots, take

# (advantages, limits on their rounding), both [A, B] -> arrays whose last axis is B
Summary = Callable[[jax.Array, jax.Array], tuple[jax.Array, ...]]


@pytree
class _Pass:
    rules: Rules
    value: Leaf
    arrival: Leaf  # what reaching each state is worth: chance's reward, and the discounted value after it
    sizes: Leaf | None  # the same sum in absolute values, if anything in it can cancel
    scalars: Leaf  # the discount, its complement, the factor for rewards, and the relative rounding of a sum
    summary: Summary = static()


def _summarise(job: _Pass, states: jax.Array) -> Any:
    discount, complement, factor, roundoff = job.scalars

    def advantage(state: jax.Array, action: jax.Array) -> tuple[jax.Array, jax.Array]:
        moves, own = (
            job.rules.moves(state, action, np.float64),
            take(job.value, state),
        )

        def at_targets(vector: jax.Array) -> jax.Array:
            return jnp.where(moves.chances > 0, take(vector, moves.targets), 0)

        arrival, reward = at_targets(job.arrival), factor * moves.reward
        gain = (
            reward
            + sum_slots(moves.chances * (arrival - discount * own))
            - (complement + discount * moves.ending) * own
        )
        size = sum_slots(moves.chances * (abs(arrival) if job.sizes is None else at_targets(job.sizes)))
        return gain, jnp.where(gain == -np.inf, 0, abs(reward) + size + abs(own))

    # Many outcomes are taken a few actions at a time. The last action repeats to fill the groups.
    count = job.rules.num_actions
    groups = min(-(-count * states.size * job.rules.footprint // BLOCK), count)
    actions = np.minimum(np.arange(count + -count % groups, dtype=np.int32), count - 1).reshape(groups, -1)
    for_all = partial(jax.vmap(jax.vmap(advantage, (0, None)), (None, 0)), states)
    results = for_all(actions[0]) if groups == 1 else jax.lax.map(for_all, actions)
    gains, sizes = (part.reshape(-1, states.size)[:count] for part in results)
    # XLA's maximum may skip NaN, and an infinity is as good a sign of a fault.
    return tuple(part.T for part in job.summary(jnp.where(jnp.isnan(gains), np.inf, gains), roundoff * sizes))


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
    arrival, sizes = discounts[0] * value, None
    if rules.chance is not None:
        after = chance_rows(rules.chance)
        paid = after.reward / unit
        if np.fmin(value, paid).min() < 0 < np.fmax(value, paid).max():
            sizes = after.matrix @ abs(arrival) + abs(paid)
        arrival = after.matrix @ arrival + paid
    job = _Pass(
        replaced(rules, chance=None),
        value,
        arrival,
        sizes,
        np.array([*discounts, 1 / unit, roundoff]),
        summary,
    )
    states = np.arange(value.size, dtype=np.int32)
    result = joined(
        over_blocks(_summarise, job, states, rules.num_actions * rules.footprint, devices, MIN_STATES)
    )
    if not (valid := np.isfinite(result[0].reshape(value.size, -1).max(axis=1))).all():
        all_rows(rules, states[valid.argmin(), None], "Give it fewer outcomes")  # raises, with the cause
        raise ValueError(f"The values overflow at {rules.describe(int(valid.argmin()))}. Rescale the reward.")
    return tuple(part.T for part in result)


def all_actions(gains: jax.Array, rounding: jax.Array) -> tuple[jax.Array, ...]:
    return gains, rounding


def best_actions(gains: jax.Array, rounding: jax.Array) -> tuple[jax.Array, ...]:
    """The advantage, number and rounding of the action with the highest upper limit.

    No other can beat that one by more than its own rounding.
    """
    upper = gains + rounding
    # Plain maxima and minima are vectorised, and take a third of the time of argmax.
    best = upper == (highest := upper.max(axis=0, keepdims=True))
    policy = jnp.where(best, jnp.arange(len(gains), dtype=np.int32)[:, None], len(gains) - 1).min(axis=0)
    slack = jnp.where(best, rounding, 0).max(axis=0)
    return highest[0] - slack, policy, slack
