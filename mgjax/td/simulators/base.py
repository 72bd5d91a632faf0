"""The interface between a source of transitions and the driver."""

from typing import Any, NamedTuple

import jax

from mgjax.td.transition import Transition


class Agent(NamedTuple):
    """A learner and its present state, for a simulator that lets it choose the actions."""

    learner: Any
    state: Any


class Simulator:
    """A pytree that makes transitions. Its randomness is drawn ahead, many steps at a time."""

    @property
    def interleaved(self) -> bool:
        """Whether a step shares the learner's loop. If not, the learner catches up a chunk at a time."""
        return True

    @property
    def sizes(self) -> dict[str, int]:
        """How many "states", "actions" and "models" a learner must be made for, as far as is known."""
        return {}

    @property
    def may_end(self) -> bool:
        """False if it is known that no episode ever ends."""
        return True

    def looking_ahead(self) -> "Simulator":
        """The same simulator, which also gives `next_action` if it has actions."""
        return self

    def init(self, key: jax.Array) -> Any:
        """The state before the first step."""
        raise NotImplementedError

    def draw(self, key: jax.Array, steps: jax.Array) -> Any:
        """The randomness of the given steps, which depends on the key and the step's number alone."""
        raise NotImplementedError

    def step(self, state: Any, drawn: Any, agent: Agent | None) -> tuple[Any, Transition]:
        """One step. Only an interleaved simulator is given the agent."""
        raise NotImplementedError
