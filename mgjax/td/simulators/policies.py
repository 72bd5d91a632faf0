"""Fixed policies of a world that is simulated step by step."""

import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from mgjax._jax.programs import float_dtype
from mgjax._jax.pytree import is_traced, pytree
from mgjax._models import checks
from mgjax.td._arguments import as_partial, put
from mgjax.td._loops.random import Stream, random_keys, random_words
from mgjax.td.simulators.choices import pick

UNCOVERED = "target takes an action that policy never does{}. Let policy take it with some chance."
_SUM_TOLERANCE = 1e-2  # It catches logits and odds, and passes any dtype's rounding.


@pytree
class SampledPolicy:
    """`(key, observation) -> action`."""

    function: Partial

    def draw(self, key: jax.Array, steps: jax.Array) -> jax.Array:
        return random_keys(key, steps, Stream.ACTIONS)

    def choose(
        self, key: jax.Array, observation: Any, allowed: Any, num_actions: int | None
    ) -> tuple[Any, Any, Any]:
        """The action, its importance ratio, and whether the policies are valid here."""
        return self.function(key, observation), None, True


@pytree
class KnownPolicy:
    """A behaviour and perhaps a target, each as `observation -> probabilities [A]`."""

    behaviour: Partial
    target: Partial | None

    def draw(self, key: jax.Array, steps: jax.Array) -> jax.Array:
        return random_words(key, steps, Stream.ACTIONS)

    def choose(
        self, word: jax.Array, observation: Any, allowed: Any, num_actions: int | None
    ) -> tuple[Any, Any, Any]:
        chances, valid = _probabilities(self.behaviour, observation, "policy")
        if num_actions not in (None, len(chances)):
            raise ValueError(f"policy has {len(chances)} actions, but the environment has {num_actions}.")
        action = pick(chances, word)
        if allowed is not None:
            valid &= (allowed | (chances == 0)).all()
        if self.target is None:
            return action, None, valid
        wanted, also_valid = _probabilities(self.target, observation, "target")
        if wanted.shape != chances.shape:
            raise ValueError(f"policy has {len(chances)} actions, and target has {len(wanted)}.")
        valid &= also_valid & ((chances > 0) | (wanted == 0)).all()
        return action, wanted[action] / chances[action], valid


def _probabilities(policy: Partial, observation: Any, name: str) -> tuple[jax.Array, jax.Array]:
    chances = jnp.asarray(policy(observation), float_dtype())
    if chances.ndim != 1:
        raise ValueError(
            f"{name}(observation) must return probabilities [A], not shape {chances.shape}. A policy that "
            "returns an action takes (key, observation)."
        )
    total = chances.sum()
    return chances / total, (chances >= 0).all() & (abs(total - 1) <= _SUM_TOLERANCE)


def count_arguments(function: Callable[..., Any]) -> int | None:
    """How many positional arguments a function needs, or None if it takes any number."""
    parameters = inspect.signature(function).parameters.values()
    if any(parameter.kind == parameter.VAR_POSITIONAL for parameter in parameters):
        return None
    return sum(
        parameter.default is parameter.empty and parameter.kind < parameter.VAR_POSITIONAL
        for parameter in parameters
    )


def _look_up(table: jax.Array, observation: Any) -> jax.Array:
    if table.ndim == 1:
        return table
    if jnp.size(observation) != 1 or not jnp.issubdtype(jnp.result_type(observation), jnp.integer):
        raise ValueError("A policy [S, A] needs observations that are states' indices. Pass a function.")
    return table.at[jnp.reshape(observation, ())].get(mode="fill", wrap_negative_indices=False)


def _read_probabilities(policy: Any, name: str) -> Partial:
    if callable(policy):
        if count_arguments(policy) != 1:
            raise TypeError(
                f"The importance ratio needs probabilities, so {name} must be a function of the observation "
                "alone that returns them, or an array of them."
            )
        return as_partial(policy)
    table = checks.as_floats(policy, name)
    if table.ndim not in (1, 2):
        raise ValueError(f"{name} must be a function, or probabilities [A] or [S, A], not {table.shape}.")
    if not is_traced(table):
        checks.read_policy(np.atleast_2d(policy), np.ones_like(np.atleast_2d(table), bool))
    return Partial(_look_up, put(table))


def read_policies(policy: Any, target: Any) -> SampledPolicy | KnownPolicy | None:
    """None if the learner is to act."""
    if policy is None:
        require_no_target(target)
        return None
    if target is None and callable(policy) and count_arguments(policy) != 1:
        return SampledPolicy(as_partial(policy))
    return KnownPolicy(
        _read_probabilities(policy, "policy"),
        None if target is None else _read_probabilities(target, "target"),
    )


def require_no_target(target: Any) -> None:
    if target is not None:
        raise ValueError("target needs a behaviour to compare with, so pass policy= too.")
