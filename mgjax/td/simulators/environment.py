"""Sampling an environment: a user's own functions, or gymnax's."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from mgjax._jax.programs import float_dtype
from mgjax._jax.pytree import assemble, pytree
from mgjax._limits import MAX_INDEX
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


def _gymnax_reset(env: Any, params: Any, key: jax.Array) -> Any:
    observation, state = env.reset(key, params)
    return observation, (observation, state)


def _gymnax_step(env: Any, params: Any, policy: Any, key: jax.Array, current: Any) -> Any:
    policy_key, step_key = jax.random.split(key)
    arguments = step_key, current[1], policy(policy_key, current[0]), params
    if hasattr(env, "is_truncated"):
        _, state, reward, terminated, truncated, info = env.step(*arguments)
        observation = info["final_observation"]
    else:
        # Before version 1.0, `step` hides the last observation, and counts the time limit as termination.
        observation, state, reward, truncated, _ = env.step_env(*arguments)
        terminated = truncated & env.is_terminal(state, params.replace(max_steps_in_episode=MAX_INDEX))
    return observation, (observation, state), reward, terminated, truncated


def gymnax_simulator(env: Any, policy: Callable[..., Any], discount: Any, params: Any = None) -> Simulator:
    """Transitions of a gymnax environment. Its time limit is a truncation, and so bootstraps.

    Args:
        env: as returned by `gymnax.make`.
        policy: `(key, observation) -> action`.
        discount: a scalar in [0, 1].
        params: the environment's parameters, if not its default ones.
    """
    if not hasattr(env, "is_truncated") and not hasattr(type(env), "step_env"):
        raise TypeError("env must be a gymnax environment. A wrapped one needs gymnax 1.0 or later.")
    params = env.default_params if params is None else params
    reset = jax.tree_util.Partial(_Bound(_gymnax_reset, env), params)
    step = jax.tree_util.Partial(_Bound(_gymnax_step, env), params, as_partial(policy))
    return function_simulator(reset, step, discount)


@dataclass(frozen=True)
class _Bound:
    """`functools.partial` that compares equal to its like, so that a compiled run is found again."""

    function: Callable[..., Any]
    env: Any

    def __call__(self, *arguments: Any) -> Any:
        return self.function(self.env, *arguments)
