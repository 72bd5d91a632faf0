"""SciPy matrices laid out in padded rows, on the host.

Sizes are rounded up to a few standard ones, so that similar matrices share compiled programs.
"""

from typing import Any, NamedTuple

import chex
import numpy as np
import scipy.sparse as sp

from mgjax._jax.pytree import replaced
from mgjax._limits import check_index_range
from mgjax._sparse.csr import row_indices
from mgjax._sparse.layouts import Groups, Padded

# An entry in the overflow costs about as much as this many padded ones.
_SCATTER_COST = 4
# Having an overflow at all costs more kernels to compile and to launch: about this many padded entries.
_OVERFLOW_COST = 2**13
# A GPU reads about this many entries in the time that it takes to launch the overflow's kernels.
_LAUNCH_COST = 2**21
# A long sum is first taken in pieces of this length.
_PIECE = 32


class Room(NamedTuple):
    """The sizes of a padded layout."""

    width: int
    overflow: int


def round_up(count: int, steps: int) -> int:
    """The next of `steps` evenly spaced sizes between two powers of two."""
    spacing = max(1, 2 ** (max(count, 1).bit_length() - 1) // steps)
    return count + -count % spacing


def room_for(*matrices: sp.csr_array, parallel: bool = False) -> Room:
    """The cheapest sizes that hold each of the matrices, on a CPU or on a parallel device."""
    lengths = [np.diff(matrix.indptr) for matrix in matrices]
    num_rows, longest = lengths[0].size, max(int(part.max(initial=0)) for part in lengths)
    if num_rows <= 256:
        return Room(longest + -longest % 4, 0)
    longer = num_rows - np.cumsum([np.bincount(part, minlength=longest + 1) for part in lengths], axis=1)
    overflow = np.cumsum(longer[:, ::-1], axis=1)[:, ::-1].max(axis=0)
    cost = np.arange(longest + 1) * num_rows + _SCATTER_COST * overflow
    width = int(
        np.argmin(cost + (overflow > 0) * (2 * num_rows + (_LAUNCH_COST if parallel else _OVERFLOW_COST)))
    )
    if not overflow[width]:
        return Room(round_up(width, 4 if width <= 8 else 2), 0)
    return Room(width, round_up(max(int(overflow[width]), num_rows // 16), 1))


def pack(matrix: sp.csr_array, room: Room | None = None) -> tuple[Padded, np.ndarray]:
    """The padded layout of a CSR array, and the place that it gives to each entry."""
    (num_rows, num_columns), (width, overflow) = matrix.shape, room or room_for(matrix)
    check_index_range(width * num_rows + overflow, "The matrix")
    rows = row_indices(matrix)
    slot = np.arange(matrix.nnz, dtype=np.int32) - matrix.indptr.take(rows)
    places = (slot * num_rows + rows).astype(np.int32, copy=False)
    beyond = np.flatnonzero(slot >= width)
    places[beyond] = width * num_rows + np.arange(beyond.size)

    overflow_rows = np.full(overflow, num_rows - 1, np.int32)
    overflow_rows[: beyond.size] = rows.take(beyond)
    columns = (
        np.concatenate([np.tile(np.arange(num_rows, dtype=np.int32), width), overflow_rows]) % num_columns
    )
    columns[places] = matrix.indices
    slots, overflow_columns = np.split(columns, [width * num_rows])
    return Padded(slots.reshape(width, num_rows), overflow_rows, overflow_columns, matrix.shape), places


def group(labels: np.ndarray, count: int) -> Groups:
    """The sums of entries by their label, from 0 to `count` - 1. Entries past the last label are left out."""
    chex.assert_rank(labels, 1)
    stages: list[np.ndarray] = []
    members = np.argsort(labels, kind="stable").astype(np.int32)
    labels = labels.take(members)
    while True:
        lengths = np.bincount(labels, minlength=count)
        rank, width = np.arange(labels.size) - (np.cumsum(lengths) - lengths).take(labels), int(lengths.max())
        if width <= _PIECE or width * count <= 4 * labels.size:
            return Groups((*stages, _members(rank, labels, members, (round_up(max(width, 1), 2), count))))
        pieces = np.cumsum(begins := rank % _PIECE == 0) - 1
        stages.append(_members(rank % _PIECE, pieces, members, (_PIECE, round_up(int(begins.sum()), 2))))
        labels, members = labels[begins], np.arange(begins.sum(), dtype=np.int32)


def _members(slots: np.ndarray, sums: np.ndarray, members: np.ndarray, shape: tuple[int, int]) -> np.ndarray:
    return laid_out(shape[0] * shape[1], slots * shape[1] + sums, members, -1).reshape(shape)


def without_scatter(layout: Padded, num_entries: int) -> Padded:
    """The same layout for a parallel device. `num_entries` of its overflow are in use."""
    if not layout.overflow_rows.size:
        return layout
    return replaced(layout, overflow_groups=group(layout.overflow_rows[:num_entries], layout.shape[0]))


def laid_out(size: int, places: np.ndarray, entries: np.ndarray, padding: Any = 0) -> np.ndarray:
    """A layout's vector of values, from the entries and their places."""
    values = np.full(size, padding, entries.dtype)
    values[places] = entries
    return values


def locate(
    matrix: sp.csr_array, places: np.ndarray, rows: np.ndarray, columns: np.ndarray, absent: int
) -> np.ndarray:
    """The places of the entries at these positions."""
    if not rows.size:
        return np.zeros(0, np.int32)
    return (
        sp.csr_array((places - absent, matrix.indices, matrix.indptr), shape=matrix.shape)[rows, columns]
        + absent
    )
