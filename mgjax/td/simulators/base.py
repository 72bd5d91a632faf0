"""The interface between a source of transitions and the driver."""

from typing import Any, ClassVar

import jax

from mgjax.td.transition import Transition


class Simulator:
    """A pytree that makes transitions. Its randomness is drawn ahead, many steps at a time."""

    # Whether a step is cheap enough to share the learner's loop. If not, all seeds are stepped together
    # for a while, and then the learner catches up.
    interleaved: ClassVar[bool] = True

    def init(self, key: jax.Array) -> Any:
        """The state before the first step."""
        raise NotImplementedError

    def draw(self, key: jax.Array, steps: jax.Array) -> Any:
        """The randomness of the given steps, which depends on the key and the step's number alone."""
        raise NotImplementedError

    def step(self, state: Any, drawn: Any, learner_state: Any) -> tuple[Any, Transition]:
        """One step. Only an interleaved simulator sees the learner's state, to act on it."""
        raise NotImplementedError
