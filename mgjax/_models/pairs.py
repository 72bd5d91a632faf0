"""A decision process given as a list of its legal state-action pairs."""

from typing import Any

import jax.numpy as jnp
import numpy as np
import scipy.sparse as sp

from mgjax._jax.pytree import is_traced
from mgjax._limits import check_index_range, check_memory
from mgjax._models import checks, readers
from mgjax._sparse.convert import as_csr, as_numpy, is_sparse


class Pairs:
    """Spreads tables that have a row for each pair over all S × A rows."""

    def __init__(self, states: Any, actions: Any, transition_shape: tuple[int, ...]) -> None:
        if is_traced((states, actions)):
            raise ValueError("states and actions set the model's shape, so they cannot be traced.")
        states, actions = as_numpy(states, "states"), as_numpy(actions, "actions")
        if len(transition_shape) != 2 or not states.shape == actions.shape == transition_shape[:1] != (0,):
            raise ValueError(
                "states and actions must be [pairs], and transition [pairs, S], but their shapes are "
                f"{states.shape}, {actions.shape} and {transition_shape}."
            )
        num_states = transition_shape[1]
        for name, indices, limit in ("states", states, num_states), ("actions", actions, np.inf):
            checks.require(
                (indices >= 0) & (indices < limit) & (indices == np.floor(indices)),
                lambda k: f"{name}[{k[0]}] is {indices[k]:g}, and must be a whole number in [0, {limit}).",  # noqa: B023
            )
        self.shape = num_states, int(actions.max()) + 1
        size = self.shape[0] * self.shape[1]
        check_index_range(size, "A row for every state and action")
        check_memory(
            64.0 * size, f"A model of {self.shape[1]:,} actions", "Number each state's actions from 0"
        )
        self.rows = (states * self.shape[1] + actions).astype(np.int32)
        counts = np.bincount(self.rows, minlength=size).reshape(self.shape)
        checks.require(
            counts <= 1, lambda i: f"The pair of {checks.place(i)} is repeated. Give each pair one row."
        )
        self.allowed = counts > 0
        checks.require(
            np.bincount(self.rows // self.shape[1], minlength=num_states) > 0,
            lambda i: f"No pair has {checks.place(i)}. Give it an action that pays 0 and stays or ends.",
        )

    def spread(self, given: Any, name: str, per_transition: bool) -> Any:
        """A table [pairs, S] as sparse [S * A, S], or numbers [pairs] as [S, A]."""
        shape = (self.allowed.size, self.shape[0])
        if per_transition and is_traced(given):
            rows, columns, values = readers.entries_of(given, name)
            rows = jnp.asarray(self.rows)[rows] if is_traced(rows) else self.rows[rows]
            return readers.as_traced_bcoo(rows, columns, values, shape)
        if per_transition:
            matrix, lengths = as_csr(given, name), np.zeros(shape[0] + 1, np.int32)
            lengths[self.rows + 1] = np.diff(matrix.indptr)
            if (np.diff(self.rows) < 0).any():
                matrix = matrix[np.argsort(self.rows)]
            return sp.csr_array(
                (matrix.data, matrix.indices, np.cumsum(lengths, dtype=np.int32)), shape=shape
            )
        given = checks.as_floats(given, name)
        if given.shape not in ((), self.rows.shape):
            raise ValueError(
                f"{name} must have one entry for each pair, {self.rows.shape}, not {given.shape}."
            )
        if is_traced(given):
            return jnp.zeros(shape[0]).at[self.rows].set(given).reshape(self.shape)
        numbers = np.zeros(self.shape)
        numbers.reshape(-1)[self.rows] = given
        return numbers

    def spread_reward(self, reward: Any) -> Any:
        reward = reward if is_sparse(reward) else checks.as_floats(reward, "reward")
        return self.spread(reward, "reward", reward.shape == (self.rows.size, self.shape[0]))
