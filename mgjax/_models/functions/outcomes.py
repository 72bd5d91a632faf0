"""What a user's function returns for one state and one action, brought to one shape."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from mgjax._jax.checking import unchecked
from mgjax._jax.programs import float_dtype

# (state, action, params) -> (next states, probabilities, rewards, terminated)
Function = Callable[[Any, Any, Any], Any]


class Outcomes(NamedTuple):
    """K outcomes, along the first axis of every leaf."""

    successors: Any
    probabilities: jax.Array
    rewards: jax.Array
    terminated: jax.Array

    @property
    def happens(self) -> jax.Array:
        return ~(self.probabilities <= 0)

    @property
    def forbidden(self) -> jax.Array:
        """Whether an outcome that can happen pays -inf, or all do."""
        refused = self.rewards == -np.inf
        return (refused & self.happens).any() | refused.all()


def checked(function: Function, name: str) -> Callable[[Any, Any, Any], Outcomes]:
    """The function, with its result as `Outcomes`. A wrong shape raises when it is traced."""

    def outcomes(state: Any, action: Any, params: Any) -> Outcomes:
        result = function(state, action, params)
        try:
            return _read(result, state)
        except ValueError as error:
            where = "state 0" if name == "then" else "state 0, action 0"
            raise ValueError(
                f"{name} returns a wrong shape at {where}, as it does everywhere: {error}"
            ) from None

    return outcomes


@unchecked()
def _read(result: Any, state: Any) -> Outcomes:
    if not isinstance(result, tuple | list) or len(result) != 4:
        raise ValueError("it must return four things: next_states, probabilities, rewards and terminated.")
    structure: Any
    own, structure = jax.tree.flatten(state)
    successors = [
        _successors(given, like) for given, like in zip(structure.flatten_up_to(result[0]), own, strict=True)
    ]
    numbers = [jnp.asarray(part) for part in result[1:]]
    for name, part in zip(Outcomes._fields[1:], numbers, strict=True):
        if part.shape[1:] != (1,) * len(part.shape[1:]):
            raise ValueError(f"{name} must be a scalar or have shape [K], not {part.shape}.")
    counts = [len(part) for part in successors] + [part.size for part in numbers]
    if len(set(counts) - {1}) > 1 or 0 in counts:
        raise ValueError(
            f"next_states holds {max(counts[:-3])} outcomes, and probabilities, rewards and terminated "
            f"{counts[-3]}, {counts[-2]} and {counts[-1]}. Each needs K of them along axis 0, or one for all."
        )
    count = max(counts)
    probabilities, rewards, terminated = (jnp.broadcast_to(part.ravel(), count) for part in numbers)
    return Outcomes(
        structure.unflatten(jnp.broadcast_to(part, (count, *part.shape[1:])) for part in successors),
        probabilities
        if jnp.issubdtype(probabilities.dtype, jnp.floating)
        else probabilities.astype(float_dtype()),
        rewards.astype(float_dtype()),
        terminated.astype(bool),
    )


def _successors(given: Any, like: Any) -> jax.Array:
    """One leaf of the next states, as [K, ...] or [1, ...]."""
    given = jnp.asarray(given)
    if given.shape == like.shape:
        return given[None]
    if given.shape[1:] == like.shape and given.ndim:
        return given
    if like.shape == (1,) and given.ndim < 2:
        return given.reshape(-1, 1)
    raise ValueError(
        f"next_states has shape {given.shape}, where a state has shape {like.shape}. The outcomes go along "
        "axis 0, so join a vector's parts with jnp.stack(parts, axis=-1)."
    )


def composed(first: Function, then: Function) -> Function:
    """One function that applies `then` after each outcome of `first`. Both must return `Outcomes`."""

    def outcomes(state: Any, action: Any, params: Any) -> Outcomes:
        own = first(state, action, params)
        after = jax.vmap(then, (0, None, None))(own.successors, action, params)
        # After an ending, or an outcome that cannot happen, whatever `then` returns is ignored.
        goes_on = (own.happens & ~own.terminated & (own.rewards != -np.inf))[:, None]
        chances = jnp.where(goes_on, after.probabilities, 1 / after.probabilities.shape[1])
        both = Outcomes(
            after.successors,
            own.probabilities[:, None] * chances,
            own.rewards[:, None] + jnp.where(goes_on, after.rewards, 0),
            after.terminated | ~goes_on,
        )
        return jax.tree.map(lambda leaf: jax.lax.collapse(leaf, 0, 2), both)

    return outcomes
