"""Transition tables in any accepted form, brought to the form that models store.

Stored rows are ordered action by action (row `a * S + s`), so that a maximum over actions is an
elementwise one. A chain is the case of one action.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse as sp
from jax.experimental.sparse import BCOO, BCSR

from mgjax._core.convert import as_csr, float_dtype, is_sparse, plain_bcoo
from mgjax._core.errors import is_traced
from mgjax._core.layout import Dense, Layout, coordinates, host_coordinates, pack
from mgjax._core.limits import check_index_range
from mgjax._models import checks


def is_per_action_list(table: Any) -> bool:
    """A list of matrices holds one for each action; nested lists of numbers are one array."""
    objects = isinstance(table, np.ndarray) and table.dtype == object and table.ndim == 1
    listed = isinstance(table, list | tuple) or objects
    return listed and any(len(getattr(part, "shape", ())) == 2 for part in table)


def as_table(table: Any, name: str) -> Any:
    """A sparse matrix as it is, a list of matrices as one table, anything else as an array."""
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
        return stacked[np.arange(num_actions * num_states).reshape(num_actions, -1).T.ravel()]
    rows, columns, values = zip(*(_traced_entries(part, 1, name) for part in parts), strict=True)
    row = jnp.concatenate([part * num_actions + action for action, part in enumerate(rows)])
    indices = jnp.stack([row, jnp.concatenate(columns)], axis=1)
    return BCOO((jnp.concatenate(values), indices), shape=(num_states * num_actions, num_states))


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


def _traced_entries(table: Any, num_actions: int, name: str) -> tuple[Any, Any, Any]:
    """The stored rows, columns and values of a table that is sparse, or sits beside sparse ones."""
    if isinstance(table, BCOO | BCSR):
        table = plain_bcoo(table)
        stored = (table.indices < np.array(table.shape)).all(axis=1)
        indices = jnp.where(stored[:, None], table.indices, 0).astype(jnp.int32)
        rows = indices[:, 0] if table.ndim == 2 else indices[:, 0] * num_actions + indices[:, 1]
        columns, values = indices[:, -1], jnp.where(stored, table.data, 0)
    elif is_traced(table):
        layout = Dense((table.size // table.shape[-1], table.shape[-1]))
        rows, columns, values = layout.rows(), layout.columns(), table.ravel()
    else:
        entries = as_csr(table, name).tocoo()
        rows, columns, values = entries.row, entries.col, entries.data
    rows = rows % num_actions * table.shape[-1] + rows // num_actions
    return rows, columns, jnp.asarray(values, float_dtype())


def _by_action(rows: Any, num_actions: int) -> Any:
    """A dense table's rows in stored order."""
    num_states = rows.shape[-1]
    return rows.reshape(num_states, num_actions, num_states).swapaxes(0, 1).reshape(-1, num_states)


def read_transition(
    table: Any, shape: tuple[int, ...], substochastic: bool, matters: Any = True
) -> tuple[dict[str, Any], Any]:
    """A model's transition fields, and which rows are valid. `shape` is (S,) or (S, A).

    A row for which `matters` is false may be invalid, and is then emptied.
    """
    num_states, num_actions = shape[0], int(np.prod(shape[1:]))
    check_index_range(num_states * num_actions, "transition")
    if not is_sparse(table):
        check_index_range(table.size, "A dense transition")
    if is_traced(table):
        return _read_traced(table, shape, substochastic, matters)
    matters = np.zeros(shape, bool) if is_traced(matters) else np.broadcast_to(matters, shape)

    matrix = as_csr(table, "transition")
    lengths = np.diff(matrix.indptr)
    faults = np.flatnonzero(~(matrix.data >= 0))
    fault_rows = np.searchsorted(matrix.indptr, faults, side="right") - 1
    checks.require(
        ~matters.ravel()[fault_rows],
        lambda k: (
            f"transition must hold probabilities, but has {matrix.data[faults[k]]:g} in row "
            f"{fault_rows[k]}, column {matrix.indices[faults[k]]}."
        ),
    )
    sums = matrix @ np.ones(num_states)
    sums[fault_rows] = np.inf
    valid = checks.valid_sums(sums, substochastic)
    if not valid.all():
        transposed = len(shape) == 1 and checks.valid_sums(matrix.sum(axis=0), False).all()
        checks.check_row_sums(sums.reshape(shape), matters, substochastic, transposed)
        matrix.data[np.repeat(~valid, lengths)] = 0
    divisor, termination = checks.normalise(np.where(valid, sums, 0))
    matrix.data /= np.repeat(divisor, lengths)

    layout, probabilities = store(matrix, num_actions, dense=not is_sparse(table))
    termination = termination.reshape(shape).astype(float_dtype())
    return {"layout": layout, "probabilities": probabilities, "termination": termination}, valid.reshape(
        shape
    )


def store(matrix: sp.csr_array, num_actions: int, dense: bool) -> tuple[Layout, np.ndarray]:
    """The layout and values of a matrix whose rows are ordered `s * A + a`."""
    if num_actions > 1:
        matrix = matrix[np.arange(matrix.shape[0]).reshape(-1, num_actions).T.ravel()]
    if dense:
        return Dense(matrix.shape), matrix.astype(float_dtype()).toarray().ravel()
    return pack(matrix, float_dtype())


def _read_traced(
    table: Any, shape: tuple[int, ...], substochastic: bool, matters: Any
) -> tuple[dict[str, Any], Any]:
    num_states, num_actions = shape[0], int(np.prod(shape[1:]))
    layout: Layout
    if is_sparse(table):
        rows, columns, values = _traced_entries(table, num_actions, "transition")
        layout = coordinates(rows, columns, (num_states * num_actions, num_states))
    else:
        layout, values = Dense((num_states * num_actions, num_states)), _by_action(table, num_actions).ravel()
    sums = layout.sum_rows(lambda p, *_: jnp.where(p >= 0, p, jnp.inf), values)
    valid = checks.valid_sums(sums, substochastic)
    divisor, termination = checks.normalise(jnp.where(valid, sums, 0))
    values = layout.map(lambda p, at_row, _: jnp.where(at_row(valid), p, 0) / at_row(divisor), values)
    valid, termination = (rows.reshape(shape[::-1]).T for rows in (valid, termination))
    termination = jnp.where(valid | ~jnp.asarray(matters), termination, jnp.nan)
    return {"layout": layout, "probabilities": values, "termination": termination}, valid


def entry_rewards(table: Any, layout: Layout, num_actions: int) -> Any:
    """A reward per transition, laid out like the model's probabilities."""
    num_states = layout.shape[1]
    stored_rows, columns = (
        (layout.rows(), layout.columns()) if is_traced(layout) else host_coordinates(layout)
    )
    rows = stored_rows % num_states * num_actions + stored_rows // num_states
    if not is_traced((table, layout)):
        matrix = as_csr(table, "reward") if is_sparse(table) else table.reshape(layout.shape)
        return matrix[rows, columns] if rows.size else np.zeros(0)
    if not is_sparse(table):
        return jnp.asarray(table, float_dtype()).reshape(layout.shape)[rows, columns]
    return _look_up(*_traced_entries(table, num_actions, "reward"), stored_rows, columns)


def _look_up(rows: Any, columns: Any, values: jax.Array, wanted_rows: Any, wanted_columns: Any) -> jax.Array:
    """The sum of the given entries at each wanted position, by one sort of both lists."""
    rows, columns = jnp.concatenate([rows, wanted_rows]), jnp.concatenate([columns, wanted_columns])
    order = jnp.lexsort((columns, rows))
    starts = (jnp.diff(rows[order], prepend=-1) != 0) | (jnp.diff(columns[order], prepend=-1) != 0)
    position = jnp.zeros_like(order).at[order].set(jnp.cumsum(starts) - 1)
    return jax.ops.segment_sum(values, position[: values.size], rows.size)[position[values.size :]]


def expected_reward(rewards: Any, layout: Layout, probabilities: Any, shape: tuple[int, ...]) -> Any:
    """Σ P(s' | row) r(row, s'). A transition that cannot happen may carry any reward."""
    if is_traced((rewards, layout, probabilities)):
        products = probabilities * jnp.where(jnp.isfinite(rewards) | (probabilities > 0), rewards, 0)
        sums = layout.sum_rows(lambda product, *_: product, products)
    else:
        weights = np.asarray(probabilities, np.float64)
        sums = layout.to_scipy(weights * np.where(weights > 0, rewards, 0)) @ np.ones(layout.shape[1])
    return sums.reshape(shape[::-1]).T
