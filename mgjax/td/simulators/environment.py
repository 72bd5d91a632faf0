"""Sampling an environment: a user's own functions, or gymnax's."""

from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from mgjax._core.convert import float_dtype
from mgjax._core.limits import MAX_INDEX
from mgjax._core.pytree import assemble, pytree
from mgjax.td._arguments import as_partial
from mgjax.td.simulators.base import Simulator
from mgjax.td.transition import Transition, read_discount


@pytree
class FunctionSimulator(Simulator):
    """Its state is the current observation, and the environment's state."""

    reset: jax.tree_util.Partial
    advance: jax.tree_util.Partial
    discount: jax.Array
    complement: jax.Array
    interleaved: ClassVar[bool] = False

    def _reset(self, key: jax.Array) -> Any:
        # A reset often returns Python numbers, whose types a loop would not keep.
        first = self.reset(key)
        later = jax.eval_shape(self.advance, key, first[1])[:2]
        return jax.tree.map(lambda leaf, like: jnp.asarray(leaf, like.dtype), tuple(first), tuple(later))

    def init(self, key: jax.Array) -> Any:
        return self._reset(jax.random.fold_in(key, MAX_INDEX))

    def draw(self, key: jax.Array, steps: jax.Array) -> Any:
        return jax.vmap(lambda step: jax.random.split(jax.random.fold_in(key, step)))(steps)

    def step(self, state: Any, drawn: Any, learner_state: Any) -> tuple[Any, Transition]:
        after, inner, reward, terminated, truncated = self.advance(drawn[0], state[1])
        terminated, truncated = (jnp.asarray(flag, bool).reshape(()) for flag in (terminated, truncated))
        transition = assemble(
            Transition,
            observation=state[0],
            reward=jnp.asarray(reward, float_dtype()).reshape(()),
            discount=jnp.where(terminated, 0, self.discount),
            complement=jnp.where(terminated, 1, self.complement),
            next_observation=after,
            done=terminated | truncated,
        )
        return jax.tree.map(
            partial(jnp.where, transition.done), self._reset(drawn[1]), (after, inner)
        ), transition


def function_simulator(reset: Callable[..., Any], step: Callable[..., Any], discount: Any) -> Simulator:
    """Transitions from two JAX functions. Episodes restart by themselves.

    Args:
        reset: `key -> (observation, state)`.
        step: `(key, state) -> (observation, state, reward, terminated, truncated)`. It includes the
            policy, and does not reset: a truncated step bootstraps from the observation returned.
        discount: a scalar in [0, 1].
    """
    discount, complement = read_discount(discount)
    if discount.ndim:
        raise ValueError(f"discount must be a scalar, not of shape {discount.shape}.")
    return FunctionSimulator(as_partial(reset), as_partial(step), discount, complement)
