"""One step of experience."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mgjax._jax.pytree import assign, is_traced, pytree
from mgjax._models import checks
from mgjax._sparse.convert import as_numpy
from mgjax.td._arguments import put, read_floats


def read_discount(discount: Any) -> tuple[jax.Array, jax.Array]:
    """The discount, and 1 - discount taken before rounding."""
    rounded = read_floats(discount, "discount", 0, 1)
    return rounded, 1 - rounded if is_traced(rounded) else put(1 - as_numpy(discount, "discount"))


@pytree
class Transition:
    """One step, or many along leading axes.

    Args:
        observation: a state's index, an array, or a tree of arrays.
        reward: what the step paid.
        discount: the factor on the next observation's value; 0 when the episode terminates.
        next_observation: what followed, before any reset. Ignored where the discount is 0.
        done: whether the episode ends here, which clears traces. With a positive discount that is a
            truncation, and the step still bootstraps.
        action: what was done, which learners of action values need.
        ratio: the importance ratio π(a|s) / μ(a|s) of the target to the behaviour. None means on-policy.
        next_action: what the same policy chose at the next observation, which Sarsa needs.
        allowed, next_allowed: [..., A] booleans, if some actions are forbidden at either observation.

    Attributes:
        complement: 1 - discount. In float32 it tells apart discounts near 1 that round alike.

    Examples:
        >>> step = td.Transition(0, reward=1, discount=0.5, next_observation=1)
        >>> print(step.temporal_difference(value=1, next_value=4))
        2.0
    """

    observation: Any
    reward: jax.Array
    discount: jax.Array
    next_observation: Any
    done: jax.Array
    complement: jax.Array
    action: Any = None
    ratio: Any = None
    next_action: Any = None
    allowed: Any = None
    next_allowed: Any = None

    def __init__(
        self,
        observation: Any,
        reward: Any,
        discount: Any,
        next_observation: Any,
        done: Any = False,
        *,
        action: Any = None,
        ratio: Any = None,
        next_action: Any = None,
        allowed: Any = None,
        next_allowed: Any = None,
    ) -> None:
        reward = read_floats(reward, "reward")
        discount, complement = read_discount(discount)
        per_step = {"discount": discount, "complement": complement, "done": put(done, bool)}
        if ratio is not None:
            per_step["ratio"] = read_floats(ratio, "ratio", 0)
        for name, array in per_step.items():
            if array.shape not in ((), reward.shape):
                raise ValueError(f"{name} must be a scalar or have shape {reward.shape}, not {array.shape}.")
            assign(self, **{name: jnp.broadcast_to(array, reward.shape)})
        trees = {"observation": observation, "action": action, "allowed": allowed}
        trees |= {
            "next_observation": next_observation,
            "next_action": next_action,
            "next_allowed": next_allowed,
        }
        assign(
            self,
            reward=reward,
            **{name: _read_tree(tree, name, reward.shape) for name, tree in trees.items()},
        )

    def temporal_difference(self, value: jax.Array, next_value: jax.Array) -> jax.Array:
        """r + γv' - v, arranged so that a discount near 1 loses no digits."""
        return self.reward + self.discount * (next_value - value) - self.complement * value


def _read_tree(tree: Any, name: str, shape: tuple[int, ...]) -> Any:
    def read(leaf: Any) -> jax.Array:
        given = leaf if is_traced(leaf) else np.array(leaf)
        leaf = jnp.asarray(given)
        if leaf.shape[: len(shape)] != shape:
            raise ValueError(
                f"{name} must begin with the reward's shape {shape}, but has shape {leaf.shape}."
            )
        if not is_traced(given) and given.size and given.dtype != leaf.dtype:
            _check_rounding(given.reshape(-1, *given.shape[len(shape) :]), leaf.dtype, name)
        return leaf

    return jax.tree.map(read, tree, is_leaf=lambda node: isinstance(node, list))


def _check_rounding(steps: np.ndarray, dtype: Any, name: str) -> None:
    """Large observations that differ little, such as timestamps, would run together in 32 bits."""
    with np.errstate(all="ignore"):
        lost = abs(steps.astype(dtype) - steps).max(axis=0)
    if (lost > 1e-3 * np.maximum(np.ptp(steps, axis=0), 1)).any():
        raise ValueError(
            f"{name} loses up to {np.max(lost):g} when it is rounded to {dtype}, which is too much beside "
            "its spread. Shift the observations towards 0, or enable jax_enable_x64."
        )


def check_states(transitions: Transition, num_states: int | None) -> None:
    """Raise unless every observation that matters is one of `num_states` indices, as far as can be seen."""
    if num_states is not None:
        _check_indices(transitions, "observation", "a state", num_states)


def check_actions(transitions: Transition, num_actions: int) -> None:
    """Likewise for the actions."""
    require_actions(transitions)
    _check_indices(transitions, "action", "a whole number", num_actions)


def require_actions(transitions: Transition) -> None:
    if transitions.action is None:
        raise ValueError(
            "These transitions have no action. Simulate an MDP, as in td.simulator(mdp), give the step "
            "function an action, or record them with td.Transition(..., action=)."
        )


def _check_indices(transitions: Transition, field: str, kind: str, count: int) -> None:
    if is_traced(transitions):
        return
    for name, ignored in (field, False), (f"next_{field}", np.asarray(transitions.discount) == 0):
        if getattr(transitions, name) is None:
            continue
        indices = np.asarray(getattr(transitions, name))
        if indices.size != transitions.reward.size:
            raise ValueError(f"{name} must hold one index for each step, but has shape {indices.shape}.")
        indices = indices.reshape(transitions.reward.shape)
        checks.require(
            ignored | ((indices >= 0) & (indices < count) & (indices == np.round(indices))),
            lambda i, name=name, indices=indices: (  # type: ignore[misc]
                f"{name} must be {kind} from 0 to {count - 1}, but is {indices[i]}{checks.at(i)}."
            ),
        )


def flatten(transitions: Transition) -> Transition:
    """Transitions along one axis, on the host."""
    if is_traced(transitions):
        raise TypeError("These transitions are read on the host, so they cannot be traced.")
    num_axes = transitions.reward.ndim
    return jax.tree.map(lambda leaf: np.asarray(leaf).reshape(-1, *leaf.shape[num_axes:]), transitions)
