"""What a transition says about each of a model's moves."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from mgjax._jax.pytree import is_traced
from mgjax._models.moves import MoveList
from mgjax._models.process import Process
from mgjax._sparse.convert import numpy_if_concrete


def discounts(model: Process) -> tuple[Any, Any]:
    """Each state's discount, and its complement."""
    both = numpy_if_concrete(model.discount), numpy_if_concrete(model.complement)
    zeros = np.zeros(model.num_states, both[0].dtype)
    return both[0] + zeros, both[1] + zeros


def outcomes_of(model: Process, moves: MoveList, settled: Any, cut: Any) -> dict[str, Any]:
    """The fields of a `Transition` for each move.

    A move from a `settled` state ends the episode. After a move that is `cut`, a new episode begins.
    """
    xp: Any = jnp if is_traced((model, moves, settled)) else np
    discount, complement = (xp.asarray(part)[moves.states] for part in discounts(model))
    ends = (moves.targets < 0) | xp.asarray(settled)[moves.states]
    return {
        "next_observation": xp.where(ends, moves.states, moves.targets),
        "reward": xp.where(moves.rewards == -np.inf, 0, moves.rewards),
        "discount": xp.where(ends, 0, discount),
        "complement": xp.where(ends, 1, complement),
        "done": ends | cut,
    }


def allowed_actions(mdp: Any) -> Any:
    """[S, A] booleans, or None if it is known that all are allowed."""
    allowed = numpy_if_concrete(mdp.reward) != -np.inf
    return allowed if is_traced(allowed) or not allowed.all() else None
