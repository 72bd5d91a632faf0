"""A model's moves as flat lists, on the host unless the model is traced."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from mgjax._jax.pytree import is_traced
from mgjax._models.process import Process
from mgjax._sparse.convert import numpy_if_concrete


def list_moves(model: Process) -> tuple[Any, Any, Any]:
    """The row, target and chance of each stored entry, then of each row's end, whose target is -1.

    Row `a * S + s` belongs to state s and action a.
    """
    matrix = model.normalised_table().working()
    rows, targets = matrix.layout.coordinates(jnp if is_traced(matrix.layout) else np)
    chances, termination = numpy_if_concrete(matrix.values), numpy_if_concrete(model.termination).T.ravel()
    every_row = np.arange(matrix.shape[0], dtype=np.int32)
    parts = (rows, every_row), (targets, np.full_like(every_row, -1)), (chances, termination)
    rows, targets, chances = ((jnp if is_traced(part) else np).concatenate(part) for part in parts)
    return rows, targets, chances


def discounts(model: Process) -> tuple[Any, Any]:
    """Each state's discount, and its complement."""
    both = numpy_if_concrete(model.discount), numpy_if_concrete(model.complement)
    zeros = np.zeros(model.num_states, both[0].dtype)
    return both[0] + zeros, both[1] + zeros


def outcomes_of(model: Process, states: Any, targets: Any, rewards: Any, cut: Any) -> dict[str, Any]:
    """The fields of a `Transition` for each move. After one that is `cut`, a new episode begins."""
    xp: Any = jnp if is_traced((model, rewards, targets)) else np
    discount, complement = (xp.asarray(part)[states] for part in discounts(model))
    ends = targets < 0
    return {
        "next_observation": xp.where(ends, states, targets),
        "reward": rewards,
        "discount": xp.where(ends, 0, discount),
        "complement": xp.where(ends, 1, complement),
        "done": ends | cut,
    }
