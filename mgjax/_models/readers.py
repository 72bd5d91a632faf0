"""Converts tables of transitions or rewards from every accepted input format to a common one."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse as sp
from jax.experimental.sparse import BCOO, BCSR

from mgjax._jax.forms import namespace
from mgjax._jax.programs import float_dtype, put
from mgjax._jax.pytree import is_traced
from mgjax._limits import check_index_range
from mgjax._models import checks
from mgjax._sparse.convert import as_csr, is_sparse, numpy_if_concrete, plain_bcoo, read_indices


def is_per_action_list(table: Any) -> bool:
    """A list of matrices holds one for each action; nested lists of numbers are one array."""
    objects = isinstance(table, np.ndarray) and table.dtype == object and table.ndim == 1
    listed = isinstance(table, list | tuple) or objects
    return listed and any(len(getattr(part, "shape", ())) == 2 for part in table)


def as_table(table: Any, name: str) -> Any:
    """A sparse matrix as it is, a list of matrices as one table, anything else as an array."""
    if callable(table):
        raise TypeError(f"{name} must be an array, not a function. For a function, call MDP.from_function.")
    if not is_per_action_list(table):
        return table if is_sparse(table) else checks.as_floats(table, name)
    parts = [as_table(part, name) for part in table]
    num_states, num_actions = parts[0].shape[-1], len(parts)
    for action, part in enumerate(parts):
        if part.shape != (num_states, num_states):
            raise ValueError(
                f"{name} is a list of one [S, S] matrix per action, but {name}[{action}] has shape "
                f"{part.shape}. For one [A, S] matrix per state, pass np.stack({name})."
            )
    if not any(map(is_sparse, parts)):
        return (jnp if is_traced(parts) else np).stack(parts, axis=1)
    if not is_traced(parts):
        stacked = sp.vstack([as_csr(part, name) for part in parts], format="csr")
        return regrouped(stacked, num_states)
    rows, columns, values = zip(*(entries_of(part, name) for part in parts), strict=True)
    xp = namespace(*rows)
    row = xp.concatenate([part * num_actions + action for action, part in enumerate(rows)])
    return as_traced_bcoo(
        row, xp.concatenate(columns), jnp.concatenate(values), (num_states * num_actions, num_states)
    )


def count_actions(shape: tuple[int, ...]) -> int:
    check_index_range(math.prod(shape[:-1]), "transition")
    if len(shape) == 3 and shape[0] != shape[2] == shape[1]:
        raise ValueError(
            f"transition has shape {shape}, which looks like [A, S, S], and the layout is [S, A, S]. "
            "Pass np.transpose(transition, (1, 0, 2))."
        )
    if 0 not in shape and len(shape) == 3 and shape[0] == shape[2]:
        return shape[1]
    if 0 not in shape and len(shape) == 2 and shape[0] % shape[1] == 0:
        return shape[0] // shape[1]
    raise ValueError(
        f"transition must be [S, A, S], [S * A, S] or a list of A matrices [S, S], but has shape {shape}."
    )


def regrouped(matrix: sp.csr_array, stride: int) -> sp.csr_array:
    """Rows 0, `stride`, 2·`stride` and so on, then 1, `stride` + 1. That swaps states and actions."""
    if stride in (1, matrix.shape[0]):
        return matrix
    return matrix[np.arange(matrix.shape[0], dtype=np.int32).reshape(-1, stride).T.ravel()]


def entries_of(table: Any, name: str) -> tuple[Any, Any, jax.Array]:
    """The rows, columns and values of a traced table, or of one used with it. Leading axes are merged.

    Positions that are concrete come back in NumPy.
    """
    if isinstance(table, BCOO | BCSR):
        table = plain_bcoo(table)
        indices, stored = read_indices(numpy_if_concrete(table.indices), table.shape)
        indices = (indices * stored[:, None]).astype(np.int32)
        rows = indices[:, 0] if table.ndim == 2 else indices[:, 0] * table.shape[1] + indices[:, 1]
        columns, values = indices[:, -1], jnp.where(stored, table.data, 0)
    elif is_traced(table):
        rows, columns = np.divmod(np.arange(table.size, dtype=np.int32), table.shape[-1])
        values = table.ravel()
    else:
        entries = as_csr(table, name).tocoo()
        rows, columns, values = entries.row, entries.col, entries.data
    return rows, columns, jnp.asarray(values, float_dtype())


def as_traced_bcoo(rows: Any, columns: Any, values: jax.Array, shape: tuple[int, int]) -> BCOO:
    """A BCOO with these entries. Concrete indices stay concrete, even under `jit`."""
    indices = namespace(rows, columns).stack([rows, columns], axis=1)
    with jax.ensure_compile_time_eval():
        return BCOO((values, indices if is_traced(indices) else put(indices)), shape=shape)


def group_positions(rows: jax.Array, columns: jax.Array) -> jax.Array:
    """For each traced position, the index of the first one that equals it."""
    order = jnp.lexsort((columns, rows))
    starts = (jnp.diff(rows[order], prepend=-1) != 0) | (jnp.diff(columns[order], prepend=-1) != 0)
    first = jax.lax.cummax(jnp.where(starts, jnp.arange(order.size), 0))
    return jnp.zeros_like(order).at[order].set(order[first])
