"""Action values, advantages and greedy policies."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from mgjax._core.batching import batch_any
from mgjax._core.errors import is_traced
from mgjax._core.operators import Matrix
from mgjax._models.mdp import MDP
from mgjax._models.process import Horizon
from mgjax._planning.evaluation import read_vector
from mgjax._planning.residual import Pair, differences
from mgjax._planning.system import weights_and_leak

# With discount 1, actions this close, relative to the largest value, count as tied.
TIE = 1e-6


def require_mdp(mdp: Any, temperature: Any = None) -> None:
    if not isinstance(mdp, MDP):
        raise TypeError(f"Expected an MDP, not {type(mdp).__name__}. For an MRP, call evaluate.")
    if np.ndim(temperature):
        raise ValueError("temperature must be a scalar. For several, use jax.vmap.")
    if temperature is not None and not is_traced(temperature) and not 0 < temperature < float("inf"):
        raise ValueError(f"temperature must be positive and finite, or None, not {temperature}.")


def advantages(mdp: MDP, value: Any) -> jax.Array:
    """A(s, a) = r(s, a) + γ·Σ P(s' | s, a)·v(s') - v(s), as [S, A]; -inf where forbidden."""
    require_mdp(mdp)
    value = read_vector(value, "value", mdp.num_states, finite=True)
    return pair_advantages(mdp, (value, jnp.zeros_like(value)))


def action_values(mdp: MDP, value: Any) -> jax.Array:
    """Q(s, a) = r(s, a) + γ·Σ P(s' | s, a)·v(s'), as [S, A]; -inf where forbidden."""
    return advantages(mdp, value) + read_vector(value, "value", mdp.num_states)[:, None]


def greedy_policy(mdp: MDP, value: Any, *, temperature: Any = None) -> jax.Array:
    """The best action for `value` in each state, [S], or with a temperature softmax(Q / τ), [S, A].

    Ties go to the first action. With discount 1 they go to one that leads towards the end, as an
    action that loops forever ties with the best one and yet earns nothing.
    """
    require_mdp(mdp, temperature)
    value = read_vector(value, "value", mdp.num_states, finite=True)
    gains = advantages(mdp, value)
    if temperature is not None:
        return jnp.where(temperature > 0, soft_maximum(gains, temperature)[1], jnp.nan)
    policy = lax.argmax(gains, 1, jnp.int32)
    if mdp.horizon == Horizon.UNBOUNDED:
        policy = _greedy_towards_end(*lax.stop_gradient((mdp, gains.T, value)))
    # An invalid traced model gives an action that `under` refuses.
    return jnp.where(jnp.isnan(gains).any(axis=1), -1, policy)


@jax.jit
def pair_advantages(mdp: MDP, value: Pair) -> jax.Array:
    """From differences between neighbours, so they stay accurate when the values are large."""
    weights, leak = weights_and_leak(mdp)
    own = tiled(value, mdp.num_actions)
    loss = leak * own[0] + mdp.layout.sum_rows(differences(own, value), weights)
    return mdp.reward - loss.reshape(mdp.num_actions, -1).T


def tiled(value: Pair, num_actions: int) -> Pair:
    """The value of each stored row's own state."""
    return jnp.tile(value[0], num_actions), jnp.tile(value[1], num_actions)


def soft_maximum(gains: jax.Array, temperature: Any, axis: int = 1) -> tuple[jax.Array, jax.Array]:
    """τ·log Σ exp(gain / τ) and softmax(gain / τ). A gain of -inf leaves no NaN in their derivatives."""
    best = lax.stop_gradient(gains.max(axis, keepdims=True))
    allowed = ~(gains - best < -1e3 * temperature)  # the rest underflow in any case
    odds = jnp.where(allowed, jnp.exp(jnp.where(allowed, gains - best, 0) / temperature), 0)
    total = odds.sum(axis, keepdims=True)
    return (best + temperature * jnp.log(total)).squeeze(axis), odds / total


@jax.jit
def _greedy_towards_end(mdp: MDP, gains: jax.Array, value: jax.Array) -> jax.Array:
    """Work backwards from the end, and take a wider view of ties only for the states still left."""
    weights, leak = weights_and_leak(mdp)
    best, loss, widest = lax.argmax(gains, 0, jnp.int32), gains.max(axis=0) - gains, TIE * abs(value).max()
    tied = jnp.stack(
        [jnp.arange(len(gains))[:, None] == best, loss <= TIE * abs(value), *[loss <= widest] * 2]
    )
    # What cannot reach the end heads, last, for states that are worth nothing, where a loop loses nothing.
    worthless = (jnp.arange(4) == 3)[:, None] & (abs(value) <= widest)

    def spread(state: Any, stage: Any) -> Any:
        def settle(state: Any) -> Any:
            policy, settled, _ = state
            leads_on = leak + Matrix(mdp.layout, weights) @ settled.astype(weights.dtype) > 0
            candidates = stage[0] & leads_on.reshape(gains.shape)
            new = candidates.any(axis=0) & ~settled
            choice = lax.argmax(jnp.where(candidates, gains, -jnp.inf), 0, jnp.int32)
            return jnp.where(new, choice, policy), settled | new, new.any()

        start = state[0], state[1] | stage[1], ~state[1].all()
        return lax.while_loop(lambda state: batch_any(state[2]), settle, start)[:2], None

    return lax.scan(spread, (best, jnp.zeros(value.shape, bool)), (tied, worthless))[0][0]
