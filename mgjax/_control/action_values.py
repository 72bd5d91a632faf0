"""Action values, advantages and greedy policies."""

from typing import Any

import jax
import numpy as np

from mgjax._control.bellman import maximum
from mgjax._control.solve import suits_blocks
from mgjax._jax.forms import namespace, repeat, stop_gradient, while_loop
from mgjax._jax.precise import Precise, exact, working
from mgjax._jax.programs import compiled, float_dtype, on_host, put, suits_host
from mgjax._jax.pytree import astype, is_traced
from mgjax._limits import check_memory
from mgjax._models import checks
from mgjax._models.dynamics import Dynamics, Horizon
from mgjax._models.functions.backups import all_actions, best_actions, summarise_advantages
from mgjax._models.mdp import MDP, require_mdp
from mgjax._sparse.operators import Operator

# With discount 1, actions this close, relative to the largest value, count as tied.
TIE = 1e-6


def read_temperature(temperature: Any) -> Precise | None:
    if temperature is None:
        return None
    if np.ndim(temperature):
        raise ValueError("temperature must be a scalar. For several, use jax.vmap.")
    if not is_traced(temperature) and not 0 < temperature < np.inf:
        raise ValueError(f"temperature must be positive and finite, or None, not {temperature}.")
    return Precise.of(checks.as_floats(temperature, "temperature"))


def advantages(mdp: MDP, value: Any) -> jax.Array:
    """A(s, a) = r(s, a) + γ·Σ P(s' | s, a)·v(s') - v(s), as [S, A]; -inf where forbidden or doomed.

    Args:
        mdp: a decision process with S states and A actions.
        value: [S], any value of the states.

    Returns:
        An array [S, A].

    Examples:
        >>> mdp = mg.MDP([[[1], [1]]], reward=[[1, 2]], discount=0.5)
        >>> print(mg.advantages(mdp, [4]))
        [[-1.  0.]]
    """
    return _apply(_advantages, mdp, value)


def action_values(mdp: MDP, value: Any) -> jax.Array:
    """Q(s, a) = r(s, a) + γ·Σ P(s' | s, a)·v(s'), as [S, A]; -inf where forbidden or doomed.

    Args:
        mdp: a decision process with S states and A actions.
        value: [S], any value of the states.

    Returns:
        An array [S, A].

    Examples:
        >>> mdp = mg.MDP([[[1], [1]]], reward=[[1, 2]], discount=0.5)
        >>> print(mg.action_values(mdp, [4]))
        [[3. 4.]]
    """
    return _apply(_action_values, mdp, value)


def greedy_policy(mdp: MDP, value: Any, *, temperature: Any = None) -> jax.Array:
    """The best action for `value` in each state, [S], or with a temperature softmax(Q / τ), [S, A].

    Ties go to the first action. With discount 1 they go to one that leads towards the end, as an
    action that loops forever ties with the best one and yet earns nothing.

    Args:
        mdp: a decision process with S states and A actions.
        value: [S], any value of the states.
        temperature: τ, a positive scalar.

    Examples:
        >>> mdp = mg.MDP([[[1], [1]]], reward=[[1, 2]], discount=0.5)
        >>> print(mg.greedy_policy(mdp, [4]))
        [1]
    """
    return _apply(_greedy, mdp, value, read_temperature(temperature))


def _apply(function: Any, mdp: MDP, value: Any, *others: Any) -> jax.Array:
    require_mdp(mdp)
    value = checks.read_vector(value, "value", mdp.num_states)
    if not is_traced(value):
        checks.require(
            value < np.inf, lambda i: f"value must be finite or -inf, not {value[i]}{checks.at(i)}."
        )
    if suits_blocks(mdp) and not is_traced((mdp, value, others)) and np.isfinite(value).all():
        return put(astype(on_host(_in_blocks, function, mdp, value, *exact(others)), float_dtype()))
    arguments = mdp.dynamics, mdp.rewards, Precise.of(value), *others
    if suits_host(arguments):
        return put(on_host(lambda: astype(function(*exact(arguments)), float_dtype())), arguments)
    return compiled(function, *working(arguments))


def _in_blocks(function: Any, mdp: Any, value: np.ndarray, temperature: Any = None) -> np.ndarray:
    """What `function` gives, for a model that is too large to store."""
    arguments = mdp.rules, exact(mdp.discounts), value
    if function is _greedy and temperature is None:
        return summarise_advantages(*arguments, best_actions)[1]
    check_memory(
        32.0 * value.size * mdp.num_actions, "A number for each state and action", "Use fewer of them"
    )
    gains = summarise_advantages(*arguments, all_actions)[0]
    if function is _greedy:
        return maximum(gains, temperature)[1].T
    return gains.T + value[:, None] if function is _action_values else gains.T


def _gains(operator: Operator, reward: Any, value: Any) -> Any:
    """The advantages, [A, S]: from differences between neighbours, so accurate when the values are large."""
    xp, doomed = namespace(value), value == -np.inf
    gains = reward.T - operator.by_differences(xp.where(doomed, 0, value))
    return xp.where(doomed[None] | (operator.successors(doomed.astype(value.dtype)) > 0), -np.inf, gains)


def _advantages(dynamics: Dynamics, reward: Any, value: Any) -> Any:
    return _gains(dynamics.operator(), reward, value).T


def _action_values(dynamics: Dynamics, reward: Any, value: Any) -> Any:
    return _advantages(dynamics, reward, value) + value[:, None]


def _greedy(dynamics: Dynamics, reward: Any, value: Any, temperature: Any) -> Any:
    xp, operator = namespace(value), dynamics.operator()
    # Where every action is doomed, any that is allowed will do.
    gains = _gains(operator, reward, value)
    gains = xp.where((gains == -np.inf).all(axis=0)[None] & (-np.inf < reward.T), 0, gains)
    policy = maximum(gains, temperature)[1]
    if temperature is not None:
        return xp.where(temperature > 0, policy.T, np.nan)
    if dynamics.horizon == Horizon.UNBOUNDED:
        policy = _towards_end(*stop_gradient((operator, gains, xp.where(value == -np.inf, 0, value))), policy)
    # An invalid traced model gives an action that `under` refuses.
    return xp.where(xp.isnan(gains).any(axis=0), -1, policy)


def _towards_end(operator: Operator, gains: Any, value: Any, best: Any) -> Any:
    """Break ties towards the end of the episode, by working backwards from it.

    Each stage takes a wider view of ties, and applies it only to the states that are still unsettled.
    """
    xp, loss, widest = namespace(value), gains.max(axis=0, keepdims=True) - gains, TIE * abs(value).max()
    tied = xp.stack(
        [xp.arange(len(gains))[:, None] == best[None], loss <= TIE * abs(value)[None], *[loss <= widest] * 2]
    )

    def spread(stage: Any, state: Any) -> Any:
        def settle(state: Any) -> Any:
            policy, settled, _ = state
            candidates = tied[stage] & (operator.leak + operator.successors(settled.astype(gains.dtype)) > 0)
            new = candidates.any(axis=0) & ~settled
            return (
                xp.where(new, maximum(xp.where(candidates, gains, -np.inf), None)[1], policy),
                settled | new,
                new.any(),
            )

        # In the last stage, states that cannot reach the end head for states that are worth 0, where a loop
        # loses nothing.
        start = state[0], state[1] | (stage == 3) & (abs(value) <= widest), ~state[1].all()
        return while_loop(lambda state: state[2], settle, start, together=True)[:2]

    return repeat(4, spread, (best, xp.zeros(value.shape, bool)))[0]
