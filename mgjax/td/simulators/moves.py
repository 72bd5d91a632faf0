"""A model's moves as flat lists, on the host unless the model is traced."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mgjax._core.convert import on_host
from mgjax._core.errors import is_traced
from mgjax._models.process import Process


def list_moves(model: Process) -> tuple[Any, Any, Any]:
    """The row, target and chance of each stored entry, then of each row's end, whose target is -1.

    Row `a * S + s` belongs to state s and action a.
    """
    with jax.ensure_compile_time_eval():
        rows, targets = on_host(model.layout.rows()), on_host(model.layout.columns())
    chances, termination = on_host(model.probabilities), on_host(model.termination).T.ravel()
    every_row = np.arange(model.layout.shape[0], dtype=np.int32)
    parts = (rows, every_row), (targets, np.full_like(every_row, -1)), (chances, termination)
    rows, targets, chances = ((jnp if is_traced(part) else np).concatenate(part) for part in parts)
    return rows, targets, chances


def discounts(model: Process) -> tuple[Any, Any]:
    """Each state's discount, and its complement."""
    with jax.ensure_compile_time_eval():
        both = on_host(model.discount), on_host(model.complement)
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
