"""Levels moved from the host to the device, and back.

On the device the coarse levels of a default hierarchy are padded to standard sizes, with states whose
rows are those of I. So hierarchies of similar models have the same shapes, and share compiled programs.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import scipy.sparse as sp

from mgjax._coarsening.elimination import detours
from mgjax._jax.pytree import astype, replaced
from mgjax._multigrid.assembly import aggregating, eliminating
from mgjax._multigrid.coarsest import invert_for_device
from mgjax._multigrid.cycles import Cycle, count_visits
from mgjax._multigrid.level import Galerkin, Level, Reversal
from mgjax._multigrid.smoothers import FineRelaxation, Jacobi, Smoother
from mgjax._sparse.csr import row_indices, with_data
from mgjax._sparse.host import HostMatrix
from mgjax._sparse.layouts import Padded
from mgjax._sparse.matrices import Matrix
from mgjax._sparse.operators import Operator
from mgjax._sparse.packing import group, laid_out, locate, pack, room_for, round_up, without_scatter

# A level this small costs little, so it is padded further.
_SMALL_LEVEL = 2048
# About how many kernels a cycle on a GPU may launch, at up to 100,000 states.
_MAX_LAUNCHES = 130


def _standard_size(size: int) -> int:
    size = round_up(size, 1 if size < _SMALL_LEVEL else 4)
    # Slots that lie a large power of two apart would compete for the same lines of the cache.
    return size + 16 * (size >= 256)


def _padded(vector: np.ndarray, size: int, padding: Any = 0) -> np.ndarray:
    return np.concatenate([vector, np.full(size - vector.size, padding, vector.dtype)])


def _selection(
    columns: np.ndarray, values: np.ndarray, shape: tuple[int, int], grouped: bool = False
) -> Matrix:
    """The matrix with one entry in each row. If `grouped`, its transpose needs no scatter."""
    none = np.zeros(0, np.int32)
    slots, groups = (
        _padded(columns.astype(np.int32), shape[0])[None],
        group(columns, shape[1]) if grouped else None,
    )
    return Matrix(Padded(slots, none, none, shape, column_groups=groups), _padded(values, shape[0]))


class _Packed:
    """A level's operator and smoother in the device's layout, with `size` states.

    A `cheap` level is a small part of the work, so its rows get a standard width.
    """

    def __init__(
        self,
        level: Level,
        size: int,
        smoother: Smoother,
        coarse: np.ndarray | None,
        parallel: bool,
        cheap: bool = False,
    ) -> None:
        operator, weights = level.operator, level.operator.weights.to_scipy().sorted_indices()
        self.weights = sp.csr_array(
            (weights.data, weights.indices, _padded(weights.indptr, size + 1, weights.nnz)),
            shape=(size, size),
        )
        reverse = with_data(self.weights, np.arange(weights.nnz, dtype=np.int32)).T.tocsr()
        # With the same sizes both ways, the transposed cycle shares the forward one's kernels.
        room = room_for(self.weights, reverse, parallel=parallel)
        if cheap and not room.overflow:
            room = room._replace(width=max(room.width, 12))
        (layout, self.places), (reverse_layout, reverse_places) = (
            pack(self.weights, room),
            pack(reverse, room),
        )
        if parallel:
            layout, reverse_layout = (
                without_scatter(each, int(np.count_nonzero(places >= each.slots.size)))
                for each, places in ((layout, self.places), (reverse_layout, reverse_places))
            )
        matrix = Matrix(layout, laid_out(layout.size, self.places, weights.data))
        operator = Operator(matrix, _padded(operator.leak, size, 1), _padded(operator.diagonal, size, 1))
        if isinstance(level.relax, FineRelaxation):
            relaxations: Any = [FineRelaxation(_padded(level.relax.fine, size))] * 2
        else:
            smoother = level.relax if level.restrictor is None else smoother  # type: ignore[assignment]
            relaxations = [smoother.prepare(each, coarse) for each in (layout, reverse_layout)]
        sources = laid_out(layout.size, reverse_places, self.places.take(reverse.data), layout.size)
        transfers = 0 if level.restrictor is None else level.restrictor.size + level.interpolator.size
        self.level = Level(
            operator,
            relaxations[0],
            occupancy=None if level.occupancy is None else _padded(level.occupancy, size),
            reversal=Reversal(reverse_layout, sources, relaxations[1]),
            counts=np.array([level.operator.size, level.work, transfers], np.int32),
            unrolled=parallel,
        )

    def with_inverse(self) -> Level:
        operator = replaced(self.level.operator, weights=HostMatrix(self.weights))
        return replaced(self.level, inverse=invert_for_device(operator, np.float64))


def pack_default(
    levels: Sequence[Level], smoother: Smoother, dtype: Any, parallel: bool
) -> tuple[Level, ...]:
    """Levels that can be transposed and refreshed on the device."""
    sizes = [level.operator.size for level in levels]
    sizes[1:] = [_standard_size(size) for size in sizes[1:]]
    packed = [
        _Packed(level, size, smoother, None, parallel, 16 * size <= sizes[0])
        for level, size in zip(levels, sizes, strict=True)
    ]
    linked = [_linked(*parts) for parts in zip(levels, packed, packed[1:], strict=False)]
    # Padding would make the coarse levels look too costly to visit twice.
    visits = _parallel_visits(levels) if parallel else count_visits(Cycle("K"), levels)
    linked = [replaced(level, twice=count > 1) for level, count in zip(linked, visits, strict=True)]
    last = packed[-1].level if levels[-1].inverse is None else packed[-1].with_inverse()
    return _cast((*linked, last), dtype)


def _launches(level: Level) -> int:
    """About how many kernels a visit takes, as counted for an H100. XLA splits the products of long rows."""
    if level.restrictor is None:
        return 1
    return 8 if level.eliminates else 15 if level.operator.weights.lengths.max() > 12 else 10


def _parallel_visits(levels: Sequence[Level]) -> list[int]:
    """Visits that limit a cycle's kernel launches, since on a GPU a small level needs as many as a large."""
    visits = count_visits(Cycle("W"), levels)
    costs = list(map(_launches, levels))
    most = _MAX_LAUNCHES * max(1, levels[0].operator.size / 1e5) ** 0.25
    while 2 in visits and np.cumprod([1, *visits]) @ costs > most:
        # Keep the levels that are visited once apart: two in a row converge far more slowly.
        doubled = [depth for depth, count in enumerate(visits) if count == 2]
        visits[max(doubled, key=lambda depth: (depth + 1 in doubled, depth))] = 1
    return visits


def _linked(level: Level, own: _Packed, coarser: _Packed) -> Level:
    """The packed level with its transfers, and the places that its entries take on the coarser one."""
    shape, weights = (own.weights.shape[0], coarser.weights.shape[0]), own.weights
    fine = level.relax.fine if isinstance(level.relax, FineRelaxation) else None
    labels = (
        level.interpolator.csr.indices
        if fine is None
        else np.maximum(np.cumsum(~fine, dtype=np.int32) - 1, 0)
    )
    nowhere, rows = coarser.level.operator.weights.size, row_indices(weights)

    def destination(rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        return locate(coarser.weights, coarser.places, labels.take(rows), labels.take(columns), nowhere)

    places = laid_out(
        own.level.operator.weights.size, own.places, destination(rows, weights.indices), nowhere
    )
    if fine is None:
        interpolator = _selection(labels, np.ones(labels.size), shape, own.level.unrolled)
        shares = _padded(level.restrictor.T.values, shape[0])
        restrictor, galerkin = interpolator.with_values(shares).T, Galerkin(places)
    else:
        interpolator = _selection(labels, 1.0 * ~fine, shape)
        restrictor = _selection(np.flatnonzero(~fine), np.ones(level.restrictor.size), shape[::-1])
        places[own.places[fine.take(rows) | fine.take(weights.indices)]] = nowhere
        first, second = detours(weights, fine)
        count = round_up(max(first.size, shape[0] // 8), 1)
        beyond = _padded(destination(rows.take(first), weights.indices.take(second)), count, nowhere)
        steps = (_padded(own.places.take(part), count) for part in (first, second))
        galerkin = Galerkin(np.concatenate([places, beyond]), *steps)
    return replaced(own.level, restrictor=restrictor, interpolator=interpolator, galerkin=galerkin)


def pack_fixed(
    levels: Sequence[tuple[Level, Any]], smoother: Smoother, dtype: Any, parallel: bool
) -> tuple[Level, ...]:
    """Levels that keep their numbers. Each comes with the mask of its C-points."""
    result = []
    for level, coarse in levels:
        packed = _Packed(level, level.operator.size, smoother, coarse, parallel)
        if level.restrictor is not None:
            restrictor, interpolator = (
                Matrix.from_scipy(part.csr, float) for part in (level.restrictor, level.interpolator)
            )
            result.append(replaced(packed.level, restrictor=restrictor, interpolator=interpolator))
        else:
            # Coarsening also stops when the matrix is diagonal. One sweep then solves it, with no inverse.
            result.append(packed.with_inverse() if packed.weights.nnz else packed.level)
    return _cast(tuple(result), dtype)


def _cast(levels: tuple[Level, ...], dtype: Any) -> tuple[Level, ...]:
    with np.errstate(over="ignore"):
        return astype(levels, dtype)


def unpack_default(levels: Sequence[Level]) -> tuple[Level, ...]:
    """The transfers and the occupancy, on the host, for `refresh` to fill in the rest."""
    result = []
    for level in levels:
        size, blank = int(np.asarray(level.counts)[0]), Operator(None, None, None)
        occupancy = np.asarray(level.occupancy)[:size]
        if isinstance(level.relax, FineRelaxation):
            result.append(eliminating(blank, np.asarray(level.relax.fine)[:size], occupancy))
        elif level.restrictor is not None:
            aggregates = np.asarray(level.interpolator.layout.slots)[0, :size]
            result.append(replaced(aggregating(blank, aggregates, occupancy, occupancy), relax=level.relax))
        else:
            result.append(Level(blank, Jacobi(1.0), inverse=level.inverse and (), occupancy=occupancy))
    return tuple(result)
