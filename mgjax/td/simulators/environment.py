"""An environment as a world: a user's own functions, or gymnax's."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax.tree_util import Partial

from mgjax._jax.programs import float_dtype
from mgjax._jax.pytree import pytree, static
from mgjax._limits import MAX_INDEX
from mgjax.td._arguments import as_partial
from mgjax.td._loops.random import Stream, random_keys
from mgjax.td.simulators.base import Simulator
from mgjax.td.simulators.policies import SampledPolicy, count_arguments, read_policies
from mgjax.td.simulators.world import World, WorldSimulator
from mgjax.td.transition import read_discount

_SMALL_STATE = 64  # numbers


@pytree
class FunctionWorld(World):
    begin: Partial  # key -> (observation, state)
    advance: Partial  # (key, state, action) -> (observation, state, reward, terminated, truncated)
    discount: jax.Array
    complement: jax.Array
    num_actions: int | None = static()

    @staticmethod
    def of(reset: Partial, step: Partial, discount: Any, num_actions: int | None = None) -> "FunctionWorld":
        if discount is None:
            raise TypeError("The simulator needs a discount.")
        discount, complement = read_discount(discount)
        if discount.ndim:
            raise ValueError(f"discount must be a scalar, not of shape {discount.shape}.")
        return FunctionWorld(reset, step, discount, complement, num_actions)

    @property
    def sizes(self) -> dict[str, int]:
        return {} if self.num_actions is None else {"actions": self.num_actions}

    def draw(self, key: jax.Array, steps: jax.Array) -> tuple[Any, Any]:
        starts: Any = random_keys(key, steps, Stream.STARTS)
        # Resets are much faster when many are made at once, but large ones would fill the memory.
        if sum(leaf.size for leaf in jax.tree.leaves(jax.eval_shape(self.begin, key))) <= _SMALL_STATE:
            starts = tuple(jax.vmap(self.begin)(starts))
        return starts, random_keys(key, steps, Stream.MOVES)

    def reset(self, drawn: Any, level: Any) -> tuple[Any, Any]:
        observation, state = drawn if isinstance(drawn, tuple) else self.begin(drawn)
        return observation, state

    def step(self, state: Any, action: Any, drawn: Any, level: Any) -> tuple[Any, dict[str, Any]]:
        after, hidden, reward, terminated, truncated = self.advance(drawn, state[1], action)
        terminated, truncated = (jnp.asarray(flag, bool).reshape(()) for flag in (terminated, truncated))
        return hidden, {
            "next_observation": after,
            "reward": jnp.asarray(reward, float_dtype()).reshape(()),
            "discount": jnp.where(terminated, 0, self.discount),
            "complement": jnp.where(terminated, 1, self.complement),
            "done": terminated | truncated,
        }


def function_simulator(
    reset: Callable[..., Any],
    step: Callable[..., Any],
    discount: Any,
    *,
    policy: Any = None,
    target: Any = None,
) -> Simulator:
    """Transitions from two JAX functions. Episodes restart by themselves.

    Args:
        reset: `key -> (observation, state)`.
        step: `(key, state, action) -> (observation, state, reward, terminated, truncated)`. It does not
            reset: a truncated step bootstraps from the observation returned. A function of `(key, state)`
            alone is a chain, which includes its policy.
        discount: a scalar in [0, 1].
        policy: the behaviour: `(key, observation) -> action`, `observation -> probabilities [A]`, or
            probabilities [A] or [S, A]. Without it the learner acts.
        target: the policy to learn about, if it is another. Both must then give probabilities.

    Examples:
        >>> def step(key, state, action):
        ...     return state + action, state + action, -1.0, state + action == 2, False
        >>> forward = td.function_simulator(lambda key: (0, 0), step, 0.9, policy=[0, 1])
        >>> print(td.sample(jax.random.key(0), forward, 4).observation)
        [0 1 0 1]
    """
    if policy is None and target is None and count_arguments(step) != 3:
        world = FunctionWorld.of(as_partial(reset), Partial(_without_action, as_partial(step)), discount)
        return WorldSimulator(world, SampledPolicy(Partial(_no_action)))
    if count_arguments(step) not in (3, None):
        raise TypeError("To follow a policy, step must take (key, state, action).")
    world = FunctionWorld.of(as_partial(reset), as_partial(step), discount)
    return WorldSimulator(world, read_policies(policy, target))


def _without_action(step: Partial, key: jax.Array, state: Any, action: None) -> Any:
    return step(key, state)


def _no_action(key: jax.Array, observation: Any) -> None:
    return None


def _gymnax_reset(env: Any, params: Any, key: jax.Array) -> Any:
    return env.reset(key, params)


def _gymnax_step(env: Any, params: Any, key: jax.Array, state: Any, action: Any) -> Any:
    if hasattr(env, "is_truncated"):
        # The flags are read from `info`, since gymnax's legacy wrapper merges those that it returns.
        _, state, reward, *_, info = env.step(key, state, action, params)
        return info["final_observation"], state, reward, info["terminated"], info["truncated"]
    # Before version 1.0, `step` hides the last observation, and counts the time limit as termination.
    observation, state, reward, truncated, _ = env.step_env(key, state, action, params)
    terminated = truncated & env.is_terminal(state, params.replace(max_steps_in_episode=MAX_INDEX))
    return observation, state, reward, terminated, truncated


def gymnax_simulator(
    env: Any, policy: Any = None, discount: Any = None, params: Any = None, *, target: Any = None
) -> Simulator:
    """Transitions of a gymnax environment. Its time limit is a truncation, and so bootstraps.

    Args:
        env: as returned by `gymnax.make`.
        policy, target: as in `function_simulator`. Without a policy the learner acts.
        discount: a scalar in [0, 1].
        params: the environment's parameters, if not its default ones.

    Examples:
        >>> import gymnax
        >>> td.gymnax_simulator(gymnax.make("MountainCar-v0")[0], discount=0.99).sizes["actions"]
        3
    """
    if not hasattr(env, "is_truncated") and not hasattr(type(env), "step_env"):
        raise TypeError("env must be a gymnax environment. A wrapped one needs gymnax 1.0 or later.")
    params = env.default_params if params is None else params
    fixed, num_actions = read_policies(policy, target), None
    if not isinstance(fixed, SampledPolicy):
        num_actions = getattr(env.action_space(params), "n", None)
        if num_actions is None:
            raise TypeError("env has continuous actions, so it needs a policy (key, observation) -> action.")
    reset, step = (Partial(_Bound(function, env), params) for function in (_gymnax_reset, _gymnax_step))
    return WorldSimulator(FunctionWorld.of(reset, step, discount, num_actions and int(num_actions)), fixed)


@dataclass(frozen=True)
class _Bound:
    """`functools.partial` that compares equal to its like, so that a compiled run is found again."""

    function: Callable[..., Any]
    env: Any

    def __call__(self, *arguments: Any) -> Any:
        return self.function(self.env, *arguments)
