"""Action values, advantages and greedy policies."""

from typing import Any

import jax
import jax.numpy as jnp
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
    if temperature is not None and not is_traced(temperature) and not 0 < temperature < float("inf"):
        raise ValueError(f"temperature must be positive and finite, or None, not {temperature}.")


def advantages(mdp: MDP, value: Any) -> jax.Array:
    """A(s, a) = r(s, a) + γ·Σ P(s' | s, a)·v(s') - v(s), as [S, A]; -inf where forbidden."""
    require_mdp(mdp)
    value = read_vector(value, "value", mdp.num_states)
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
    gains = advantages(mdp, value)
    if temperature is not None:
        return soft_maximum(gains, temperature)[1]
    if mdp.horizon != Horizon.UNBOUNDED:
        return lax.argmax(gains, 1, jnp.int32)
    return _greedy_towards_end(
        *lax.stop_gradient((mdp, gains.T, read_vector(value, "value", mdp.num_states)))
    )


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
    allowed = gains != -jnp.inf
    best = lax.stop_gradient(gains.max(axis, keepdims=True))
    odds = jnp.where(allowed, jnp.exp(jnp.where(allowed, gains - best, 0) / temperature), 0)
    total = odds.sum(axis, keepdims=True)
    return (best + temperature * jnp.log(total)).squeeze(axis), odds / total


@jax.jit
def _greedy_towards_end(mdp: MDP, gains: jax.Array, value: jax.Array) -> jax.Array:
    weights, leak = weights_and_leak(mdp)
    tolerance = TIE * abs(value).max()
    tied = gains >= gains.max(axis=0) - tolerance

    def settle(state: Any) -> Any:
        policy, settled, _ = state
        leads_on = leak + Matrix(mdp.layout, weights) @ settled.astype(weights.dtype) > 0
        candidates = tied & leads_on.reshape(gains.shape)
        new = candidates.any(axis=0) & ~settled
        choice = lax.argmax(jnp.where(candidates, gains, -jnp.inf), 0, jnp.int32)
        return jnp.where(new, choice, policy), settled | new, new.any()

    def spread(policy: jax.Array, settled: jax.Array) -> Any:
        return lax.while_loop(lambda state: batch_any(state[2]), settle, (policy, settled, jnp.bool_(True)))

    policy, settled, _ = spread(lax.argmax(gains, 0, jnp.int32), jnp.zeros(value.shape, bool))
    # What cannot reach the end heads for states that are worth nothing, where looping loses nothing.
    return spread(policy, settled | (abs(value) <= tolerance))[0]
