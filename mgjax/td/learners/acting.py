"""What learners of action values share: exploring, and reading the values from the weights."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mgjax._jax.checking import unchecked
from mgjax._jax.pytree import assign, is_traced, pytree, static
from mgjax.td._arguments import as_partial, read_scalar, step_size_at
from mgjax.td._slots import max_short, sum_short
from mgjax.td.learners.base import Learner, RunState, State
from mgjax.td.transition import Transition, check_actions, check_states, require_actions


def masked(values: jax.Array, allowed: Any) -> jax.Array:
    """-inf for the actions that are forbidden."""
    return values if allowed is None else jnp.where(allowed, values, -np.inf)


@pytree
class ActingLearner(Learner):
    """Its weights are a flat table, with entry `feature * A + action`."""

    num_actions: int = static()
    epsilon: Any
    temperature: Any

    def _read_exploration(self, epsilon: Any, temperature: Any) -> None:
        def read(value: Any, name: str, low: float, high: float) -> Any:
            return as_partial(value) if callable(value) else read_scalar(value, name, low, high)

        if temperature is None:
            assign(self, epsilon=read(0.1 if epsilon is None else epsilon, "epsilon", 0, 1), temperature=None)
        elif epsilon is None:
            assign(self, epsilon=None, temperature=read(temperature, "temperature", 1e-30, np.inf))
        else:
            raise ValueError(
                "Give epsilon for ε-greedy exploration or temperature for Boltzmann's, not both."
            )

    def _values(self, state: State, observation: Any) -> jax.Array:
        """Q(s, ·) at one observation."""
        raise NotImplementedError

    @unchecked()
    def action_probabilities(self, state: Any, observation: Any, allowed: Any = None) -> jax.Array:
        """The chance [A] that it takes each action at one observation. Equal best actions share evenly.

        `allowed`, [A] booleans, rules actions out. By default, a tabular learner rules out those that it has
        seen forbidden there.
        """
        state = state.learner if isinstance(state, RunState) else state
        odds = self._odds(
            state, observation, self._known_allowed(state, observation) if allowed is None else allowed
        )
        return odds / odds.sum()

    def _known_allowed(self, state: State, observation: Any) -> Any:
        return None

    def _odds(self, state: State, observation: Any, allowed: Any) -> jax.Array:
        values = masked(self._values(state, observation), allowed)
        if self.temperature is not None:
            return jnp.exp(
                (values - max_short(values)) / jnp.maximum(step_size_at(self.temperature, state.step), 1e-30)
            )
        best = (values >= max_short(values)).astype(values.dtype)
        legal = jnp.ones_like(best) if allowed is None else jnp.asarray(allowed, best.dtype)
        epsilon = step_size_at(self.epsilon, state.step)
        return best * ((1 - epsilon) * sum_short(legal)) + legal * (epsilon * sum_short(best))

    def action_values(self, weights: Any, observations: Any = None) -> jax.Array:
        """Q(s, a), with the leading axes of the weights, then those of the observations, then [A].

        By default the observations are all states.
        """
        size, shape = self.features.num_features, np.shape(weights)
        if shape[-1:] != (size * self.num_actions,):
            raise ValueError(f"weights must have shape [..., {size * self.num_actions}], not {shape}.")
        by_action = jnp.moveaxis(jnp.reshape(jnp.asarray(weights), (*shape[:-1], size, -1)), -1, 0)
        return jnp.moveaxis(self.features.values(by_action, observations), 0, -1)

    def _read_table(self, weights: Any) -> tuple[jax.Array, Any]:
        """The table [features, A], from one that may be flat or None, and where that held -inf."""
        shape = self.features.num_features, self.num_actions
        forbidden: Any = np.zeros(shape, bool)
        if weights is not None and np.shape(weights) in (shape, (shape[0] * shape[1],)):
            xp: Any = jnp if is_traced(weights) else np
            forbidden = xp.reshape(xp.asarray(weights), shape) == -np.inf
            weights = xp.where(forbidden.ravel(), 0, xp.ravel(xp.asarray(weights)))
        return self._read_weights(weights, shape[0] * shape[1]).reshape(shape), forbidden

    @property
    def _sizes(self) -> dict[str, int | None]:
        return {"states": self.features.num_states, "actions": self.num_actions, "models": 1}

    def _accept(self, transition: Transition) -> None:
        require_actions(transition)

    def _check(self, transitions: Transition) -> None:
        check_actions(transitions, self.num_actions)
        check_states(transitions, self.features.num_states)
