"""Rewards that are given for each transition."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mgjax._jax.forms import namespace
from mgjax._jax.precise import Precise, precisely
from mgjax._jax.programs import float_dtype
from mgjax._jax.pytree import is_traced
from mgjax._models import readers
from mgjax._models.dynamics import Dynamics
from mgjax._models.tables import Table
from mgjax._models.transitions import stored_entries
from mgjax._sparse.convert import as_csr, is_sparse
from mgjax._sparse.operators import AnyMatrix


def read_transition_rewards(given: Any, dynamics: Dynamics) -> tuple[Table, Precise]:
    """The reward of each of the model's entries, and the expected reward, [S] or [S, A]."""
    table, size = dynamics.table, dynamics.num_states
    num_actions = int(np.prod(dynamics.termination.shape)) // size
    on_host = not is_traced((given, dynamics.table))
    if on_host:
        stored_rows, columns = table.exact().coordinates()
    else:
        stored_rows, columns = table.layout.coordinates(jnp if is_traced(table.layout) else np)
    rows = stored_rows % size * num_actions + stored_rows // size
    if not is_traced((given, rows)):
        matrix = as_csr(given, "reward") if is_sparse(given) else given.reshape(-1, size)
        entries = matrix[rows, columns] if rows.size else np.zeros(0)
    elif not is_sparse(given):
        entries = jnp.asarray(given, float_dtype()).reshape(-1, size)[rows, columns]
    else:
        entries = _look_up(*stored_entries(given, num_actions, "reward"), stored_rows, columns)
    rewards = table.holding(table.exact().with_values(entries) if on_host else Precise.of(entries))
    return rewards, precisely(_expectation, table, rewards, dynamics.normaliser)


def _look_up(rows: Any, columns: Any, values: jax.Array, wanted_rows: Any, wanted_columns: Any) -> jax.Array:
    """The sum of the given entries at each wanted position."""
    first = readers.group_positions(
        jnp.concatenate([rows, wanted_rows]), jnp.concatenate([columns, wanted_columns])
    )
    return jax.ops.segment_sum(values, first[: values.size], first.size)[first[values.size :]]


def _expectation(table: AnyMatrix, rewards: AnyMatrix, normaliser: Any) -> Any:
    """Σ P(s' | row) r(row, s'). A transition that cannot happen may carry any reward."""
    xp, chances = namespace(normaliser), table.scale_rows(normaliser.ravel()).values
    paid = xp.where(xp.isfinite(rewards.values) | (chances > 0), rewards.values, 0)
    return table.with_values(chances * paid).row_sums().reshape(normaliser.shape).T
