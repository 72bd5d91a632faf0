"""Checking and storing the probabilities of a model."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mgjax._jax.forms import namespace, stop_gradient
from mgjax._jax.precise import Precise, precisely
from mgjax._jax.pytree import assemble, is_traced
from mgjax._limits import check_index_range
from mgjax._models import checks, readers
from mgjax._models.tables import Pattern, Table, evenly
from mgjax._sparse.convert import as_csr, is_sparse
from mgjax._sparse.host import HostMatrix
from mgjax._sparse.layouts import Dense, scattered
from mgjax._sparse.operators import AnyMatrix
from mgjax._sparse.sums import Pair, split_row_sums

# A plain sum of this many probabilities is accurate enough for the error bound.
_SHORT_ROW = 16
_GRID = 2.0**-50


def read_transition(
    given: Any,
    shape: tuple[int, ...],
    rounding: float,
    substochastic: bool,
    termination: Any,
    matters: Any = True,
) -> tuple[dict[str, Any], Any]:
    """The transition fields of `Dynamics`, and which rows are valid. `shape` is (S,) or (S, A).

    A row for which `matters` is false may be invalid, and then counts as empty.
    """
    check_index_range(math.prod(shape), "transition")
    if not is_sparse(given) and not isinstance(given, Table):
        check_index_range(given.size, "A dense transition")
    ending = _read_termination(termination, shape, matters)
    if is_traced(given) or isinstance(given, Table):
        table, faulty = (
            given if isinstance(given, Table) else _traced_table(given, shape),
            np.zeros(shape, bool),
        )
    else:
        table, faulty = _host_table(given, shape, np.zeros(shape, bool) if is_traced(matters) else matters)
    limits = checks.sum_tolerance(rounding), rounding if substochastic else None
    normaliser, ending, sums = precisely(_normalise, table, ending, faulty.T, *limits)
    fields = {"table": table, "normaliser": normaliser, "termination": ending}
    if is_traced(sums):
        return fields, ~jnp.isnan(sums.working().T)
    valid = ~np.isnan(sums.exact().T)
    if not valid.all() and not is_traced(matters):
        matrix = table.exact()
        totals = matrix.row_sums().reshape(shape[::-1]).T + (
            0 if termination is None else checks.as_floats(termination, "termination")
        )
        transposed = len(shape) == 1 and bool((abs(matrix.T.row_sums() - 1) <= limits[0]).all())
        name = "sums" if termination is None else "and its termination sum"
        checks.check_row_sums(totals, valid | ~np.asarray(matters), transposed, name)
    return fields, valid


def _read_termination(termination: Any, shape: tuple[int, ...], matters: Any) -> Precise | None:
    if termination is None:
        return None
    chances = checks.as_floats(termination, "termination")
    if chances.shape not in ((), shape):
        raise ValueError(f"termination must be a scalar or have shape {shape}, not {chances.shape}.")
    chances = namespace(chances).broadcast_to(chances, shape)
    if not is_traced((chances, matters)):
        checks.require(
            (chances >= 0) & (chances <= 1 + checks.ROW_SUM_TOLERANCE) | ~np.asarray(matters),
            lambda i: f"termination must be a probability, but is {chances[i]:g}{checks.at(i)}.",
        )
    return Precise.of(chances.T)


def _host_table(given: Any, shape: tuple[int, ...], matters: Any) -> tuple[Table, np.ndarray]:
    """The table, and a mask of the rows that held a negative or non-finite entry."""
    matrix, faulty = as_csr(given, "transition"), np.zeros(shape, bool)
    if not (matrix.data.min(initial=0) >= 0 and matrix.data.max(initial=0) < np.inf):
        faults = np.flatnonzero(~(np.isfinite(matrix.data) & (matrix.data >= 0)))
        rows = np.searchsorted(matrix.indptr, faults, side="right") - 1
        checks.require(
            ~np.broadcast_to(matters, shape).ravel()[rows],
            lambda k: (
                f"transition must hold probabilities, but has {matrix.data[faults[k]]:g} in row "
                f"{rows[k]}, column {matrix.indices[faults[k]]}."
            ),
        )
        faulty.flat[rows], matrix.data[faults] = True, 0
    matrix = readers.regrouped(matrix, math.prod(shape[1:]))
    pattern = Pattern(lambda: matrix, None if is_sparse(given) else Dense(matrix.shape))
    return Table.on_pattern(pattern, HostMatrix(matrix), len(shape) == 2), faulty


def _traced_table(given: Any, shape: tuple[int, ...]) -> Table:
    stored_shape, has_actions = (math.prod(shape), shape[0]), len(shape) == 2
    if not is_sparse(given):
        values = assemble(Precise, rounded=given.ravel(), remainder=None)
        return Table.on_layout(Dense(stored_shape), values, has_actions)
    rows, columns, entries = stored_entries(given, math.prod(shape[1:]), "transition")
    if is_traced((rows, columns)):
        values = precisely(
            _add_up, Precise.of(entries), readers.group_positions(rows, columns), jnp.zeros_like(entries)
        )
        return Table.on_layout(scattered(rows, columns, stored_shape), values, has_actions)
    pattern = Pattern(lambda: evenly(rows, columns, stored_shape))
    values = precisely(
        _add_up, Precise.of(entries), pattern.places(rows, columns), jnp.zeros(pattern.layout.size)
    )
    return Table.on_pattern(pattern, values, has_actions)


def _add_up(entries: jax.Array, places: jax.Array, zeros: jax.Array) -> jax.Array:
    return zeros.astype(entries.dtype).at[places].add(entries)


def stored_entries(given: Any, num_actions: int, name: str) -> tuple[Any, Any, jax.Array]:
    """`readers.entries_of`, with the rows in stored order."""
    rows, columns, values = readers.entries_of(given, name)
    return rows % num_actions * given.shape[-1] + rows // num_actions, columns, values


def _row_sums(matrix: AnyMatrix, rounding: Any) -> tuple[Pair, Any]:
    """Each row's sum, to twice the digits of float64 where that matters, and its length."""
    if not isinstance(matrix, HostMatrix) and not matrix.fuses and rounding is None:
        # Nothing cancels, and the bound allows for a plain sum of a dense row.
        total = matrix.sum_rows(lambda p, *_: jnp.where(p >= 0, p, np.inf))
        return (total, jnp.zeros_like(total)), total
    if not isinstance(matrix, HostMatrix):
        sums = split_row_sums(matrix, lambda p, *_: jnp.where(p >= 0, p, np.inf), _GRID)
        return sums, matrix.sum_rows(lambda p, *_: (p > 0).astype(p.dtype))
    high = matrix.row_sums()
    low, rows = (
        np.zeros_like(high),
        np.flatnonzero((matrix.lengths > _SHORT_ROW) | (1 - high > (rounding or 1)) & (high > 0)),
    )
    if rows.size:
        part = matrix if rows.size == high.size else HostMatrix(matrix.csr[rows])
        high[rows], low[rows] = split_row_sums(part, lambda p, *_: p, _GRID)
    return (high, low), matrix.lengths


def _normalise(
    matrix: AnyMatrix, ending: Any, faulty: Any, tolerance: Any, rounding: Any
) -> tuple[Any, Any, Any]:
    """Each row's normaliser and chance of ending, and its total, which is NaN if the row is invalid.

    Missing mass ends the episode if it is more than the `rounding` of the user's dtype explains. Under
    differentiation the chance of ending is 1 - sum, so derivatives are those of (I - γP)⁻¹r.
    """
    (high, low), lengths = _row_sums(matrix, rounding)
    xp = namespace(high)
    high, low, lengths = (part.reshape(faulty.shape) for part in (high, low, lengths))
    given = 0 if ending is None else xp.where(ending >= 0, ending, np.nan)
    total, missing = high + low + given, (1 - high) - low - given
    ends = missing > (
        np.inf if rounding is None else rounding + xp.sqrt(lengths) * xp.minimum(rounding, 2.0**-23)
    )
    valid = (ends | (abs(missing) <= tolerance)) & ~faulty
    divisor = xp.where(ends | ~valid, 1, total)
    if ending is None:
        divisor = stop_gradient(divisor)
        termination = xp.where(ends, missing, (stop_gradient(total) - total) / divisor)
    else:
        termination = xp.where(ends, (1 - high) - low, given / divisor)
    # An MDP's invalid row may belong to a forbidden action, so it ends the episode here and the reward
    # decides whether it is an error. A chain's invalid row is always an error, so it gets NaN.
    invalid = 1 if faulty.ndim == 2 else np.nan
    return (
        xp.where(valid, 1 / divisor, 0),
        xp.where(valid, termination, invalid),
        xp.where(valid, total, np.nan),
    )
