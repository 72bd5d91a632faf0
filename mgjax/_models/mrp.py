"""The Markov reward process."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.sparse import BCOO

from mgjax._core.convert import float_dtype, is_sparse
from mgjax._core.errors import is_traced
from mgjax._core.pytree import assign, pytree, replaced
from mgjax._models import checks, transitions
from mgjax._models.process import Process, on_device


@pytree
class MRP(Process):
    """A Markov chain with rewards. Its value solves v = r + γPv.

    Args:
        transition: [S, S] with the current state in its rows: NumPy, JAX, nested lists, any SciPy
            sparse format, BCOO or BCSR. Repeated entries add up.
        reward: one per state [S], or per transition [S, S].
        discount: in [0, 1]; a scalar, or one per current state.
        substochastic: whether the mass missing from a row ends the episode.

    Attributes:
        reward: the expected reward of each state.
        termination: each state's chance of ending the episode.

    >>> MRP([[0.6, 0.4], [0.4, 0.6]], [1, 0], 0.99)
    MRP(2 states, discount 0.99, dense)
    """

    entry_rewards: jax.Array | None

    def __init__(self, transition: Any, reward: Any, discount: Any, substochastic: bool = False) -> None:
        assign(self, substochastic=bool(substochastic))
        assign(self, **self._read_transition(transition))
        assign(
            self, **self._read_reward(reward), **on_device(checks.read_discount(discount, self.num_states))
        )

    def _read_transition(self, transition: Any) -> dict[str, Any]:
        table = transitions.as_table(transition, "transition")
        if len(table.shape) != 2 or not table.shape[0] == table.shape[1] > 0:
            raise ValueError(f"transition must be [S, S], but has shape {table.shape}. For actions, use MDP.")
        return on_device(transitions.read_transition(table, table.shape[:1], self.substochastic)[0])

    def _read_reward(self, reward: Any) -> dict[str, Any]:
        shape, entries = (self.num_states,), None
        reward = reward if is_sparse(reward) else checks.as_floats(reward, "reward")
        if reward.shape == self.layout.shape:
            entries = transitions.entry_rewards(reward, self.layout, 1)
            reward = transitions.expected_reward(entries, self.layout, self.probabilities, shape)
            entries = (jnp if is_traced(entries) else np).nan_to_num(entries, posinf=0, neginf=0)
        elif reward.shape != shape:
            raise ValueError(f"reward must have shape {shape} or {self.layout.shape}, not {reward.shape}.")
        reward = checks.round_reward(checks.as_floats(reward, "reward"))
        entries = None if entries is None else entries.astype(float_dtype())
        return on_device({"reward": reward, "entry_rewards": entries})

    @property
    def transition(self) -> jax.Array | BCOO:
        """[S, S]: dense if it was given dense, and otherwise BCOO, which may hold zeros."""
        return self.layout.to_jax(self.probabilities)

    @property
    def transition_reward(self) -> jax.Array | BCOO | None:
        """The reward of each entry of `transition`, if rewards were given per transition."""
        return None if self.entry_rewards is None else self.layout.to_jax(self.entry_rewards)

    def replace(self, *, transition: Any = None, reward: Any = None, discount: Any = None) -> "MRP":
        """A copy with new parts, which may be traced."""
        model = self
        if transition is not None:
            if reward is None and self.entry_rewards is not None:
                raise ValueError("The reward is per transition, so pass reward together with transition.")
            model = replaced(model, **self._read_transition(transition))
            if model.num_states != self.num_states:
                raise ValueError(f"transition must have shape {self.layout.shape}, not {model.layout.shape}.")
        if reward is not None:
            model = replaced(model, **model._read_reward(reward))
        if discount is not None:
            model = replaced(model, **on_device(checks.read_discount(discount, self.num_states)))
        return model

    def __repr__(self) -> str:
        return self._describe(f"{self.num_states:,} states")
