"""A large model from a function as a world. It runs the function at each step, and stores nothing."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mgjax._jax.pytree import pytree
from mgjax._models.functions.rules import Rules
from mgjax.td._loops.random import Stream, random_words
from mgjax.td.simulators.choices import Choices, draw_states, pick
from mgjax.td.simulators.world import World


def _branch(rules: Rules, state: Any, action: Any, word: jax.Array) -> tuple[jax.Array, jax.Array]:
    targets, chances, rewards = rules.branches(state, action)
    chosen = pick(chances, word)
    return targets[chosen], rewards[chosen]


@pytree
class RulesWorld(World):
    """A state that no action leaves cuts the episode. Larger traps are not looked for."""

    rules: Rules
    start: Choices
    discount: jax.Array  # [S]
    complement: jax.Array

    @property
    def sizes(self) -> dict[str, int]:
        return {"states": self.rules.space.size, "actions": self.rules.num_actions}

    def draw(self, key: jax.Array, steps: jax.Array) -> tuple[Any, Any]:
        words = random_words(key, steps, Stream.MOVES), random_words(key, steps, Stream.CHANCE)
        return draw_states(key, steps, self.start), words

    def reset(self, drawn: Any, level: Any) -> tuple[Any, Any]:
        return drawn, None

    def _survey(self, state: Any) -> tuple[jax.Array, jax.Array]:
        """Which actions are allowed, and whether all of those stay in this state."""
        actions = jnp.arange(self.rules.num_actions, dtype=jnp.int32)
        targets, chances, rewards = jax.vmap(self.rules.branches, (None, 0))(state, actions)
        allowed = rewards[:, 0] != -np.inf
        stays = ((targets == state) | (chances == 0) | ~allowed[:, None]).all()
        if self.rules.chance is not None:
            targets, chances, _ = self.rules.chance.branches(state, np.int32(0))
            stays &= ((targets == state) | (chances == 0)).all()
        return allowed, stays

    def allowed(self, observation: Any, level: Any) -> jax.Array:
        return self._survey(observation)[0]

    def step(self, state: Any, action: Any, drawn: Any, level: Any) -> tuple[Any, dict[str, Any]]:
        here = state[0]
        after, reward = _branch(self.rules, here, action, drawn[0])
        if self.rules.chance is not None:
            later, more = _branch(self.rules.chance, jnp.maximum(after, 0), np.int32(0), drawn[1])
            after, reward = jnp.where(after < 0, -1, later), reward + jnp.where(after < 0, 0, more)
        absorbing = self._survey(here)[1]
        # With discount 1 such a state has a finite value only if that is 0.
        ends = (after < 0) | (absorbing & (self.complement[here] == 0) & (reward == 0))
        return None, {
            "next_observation": jnp.where(ends, here, after),
            "reward": reward,
            "discount": jnp.where(ends, 0, self.discount[here]),
            "complement": jnp.where(ends, 1, self.complement[here]),
            "done": ends | absorbing,
        }
