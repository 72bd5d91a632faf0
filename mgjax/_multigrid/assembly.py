"""Levels from the host's matrices, packed for the device."""

from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import scipy.sparse as sp

from mgjax._coarsening.chain import Chain, row_indices
from mgjax._coarsening.default import LARGE_COARSEST_SIZE, Step, coarsen
from mgjax._coarsening.elimination import detours
from mgjax._coarsening.transfers import Coarsening
from mgjax._core.layout import Layout, Padded, locate, pack, packed_places
from mgjax._core.limits import check_memory
from mgjax._core.operators import Matrix, Operator
from mgjax._core.pytree import replaced
from mgjax._multigrid.level import Galerkin, Level, Reversal
from mgjax._multigrid.smoothers import FineRelaxation, Jacobi, Smoother


def make_level(
    chain: Chain, smoother: Smoother, coarse: np.ndarray | None, dtype: Any, reversible: bool = True
) -> Level:
    """A level with no transfers yet."""
    layout, weights = pack(chain.weights, dtype)
    operator = Operator(
        layout, weights, chain.leak.astype(dtype, copy=False), chain.diagonal.astype(dtype, copy=False)
    )
    reversal = None
    if reversible:
        places = packed_places(chain.weights, layout) - layout.size
        reverse = sp.csr_array((places, chain.weights.indices, chain.weights.indptr), shape=layout.shape)
        reverse_layout, sources = pack(reverse.T.tocsr(), np.int32)
        reversal = Reversal(reverse_layout, sources + layout.size, smoother.prepare(reverse_layout, coarse))
    nonzeros = chain.weights.nnz + chain.size
    return Level(operator, smoother.prepare(layout, coarse), reversal=reversal, nonzeros=nonzeros)


def with_inverse(level: Level, chain: Chain) -> Level:
    check_memory(32 * chain.size**2, f"A coarsest level of {chain.size:,} states", "Allow more levels")
    weights = chain.weights.toarray().astype(np.float64)
    diagonal = chain.leak + weights.sum(axis=1)
    matrix = np.eye(chain.size) - weights / diagonal[:, None]
    try:
        result = np.linalg.inv(matrix)
    except np.linalg.LinAlgError:  # the leak is below rounding, or interpolators repeat a column
        result = np.linalg.pinv(matrix)
    return replaced(level, inverse=(result / diagonal).astype(level.operator.leak.dtype))


def _selection(columns: np.ndarray, values: np.ndarray, num_columns: int) -> Matrix:
    """The matrix with one entry in each row."""
    none: Any = np.zeros(0, np.int32)
    return Matrix(Padded(columns.astype(np.int32)[None], none, none, (columns.size, num_columns)), values)


class _Eliminate:
    def __init__(self, fine: np.ndarray) -> None:
        self.fine = fine

    def prepare(self, layout: Layout, coarse: np.ndarray | None) -> FineRelaxation:
        return FineRelaxation(self.fine)


def _labels(step: Step) -> np.ndarray:
    """Each state's coarse state. That of a removed state is arbitrary."""
    if step.fine is not None:
        return np.maximum(np.cumsum(~step.fine, dtype=np.int32) - 1, 0)
    assert step.aggregates is not None
    return step.aggregates


def _default_level(step: Step, smoother: Smoother, dtype: Any, reusable: bool) -> Level:
    chain = step.chain
    if step.fine is not None:
        level = make_level(chain, _Eliminate(step.fine), None, dtype, reusable)
        kept = np.flatnonzero(~step.fine)
        restrictor = _selection(kept, np.ones(kept.size, dtype), chain.size)
        interpolator = _selection(_labels(step), (~step.fine).astype(dtype), kept.size)
        level = replaced(
            level, restrictor=restrictor, interpolator=interpolator, transfer_nonzeros=2 * kept.size
        )
    elif step.aggregates is not None and step.shares is not None:
        level = make_level(chain, smoother, None, dtype, reusable)
        interpolator = _selection(step.aggregates, np.ones(chain.size, dtype), int(step.aggregates.max()) + 1)
        restrictor = replaced(interpolator, values=step.shares.astype(dtype)).T
        level = replaced(
            level, restrictor=restrictor, interpolator=interpolator, transfer_nonzeros=2 * chain.size
        )
    else:
        # With no coarser level the smoother is the solver, and damping would only slow it.
        level = make_level(chain, Jacobi(1.0), None, dtype, reusable)
        level = with_inverse(level, chain) if chain.size <= LARGE_COARSEST_SIZE else level
    occupancy = chain.occupancy if step.occupancy is None else step.occupancy
    return replaced(level, occupancy=(occupancy / occupancy.mean()).astype(dtype, copy=False))


def _galerkin(step: Step, level: Level, coarse: Chain, coarse_level: Level) -> Galerkin:
    weights, layout, coarse_layout = step.chain.weights, level.operator.layout, coarse_level.operator.layout
    assert isinstance(layout, Padded) and isinstance(coarse_layout, Padded)
    label = _labels(step)

    def destination(rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        return locate(coarse.weights, coarse_layout, label.take(rows), label.take(columns))

    rows, own = row_indices(weights), packed_places(weights, layout)
    places = np.full(layout.size, coarse_layout.size, np.int32)
    if step.fine is None:
        places[own] = destination(rows, weights.indices)
        return Galerkin(places)
    direct = np.flatnonzero(~(step.fine.take(rows) | step.fine.take(weights.indices)))
    places[own.take(direct)] = destination(rows.take(direct), weights.indices.take(direct))
    first, second = detours(weights, step.fine)
    places = np.concatenate([places, destination(rows.take(first), weights.indices.take(second))])
    return Galerkin(places, own.take(first), own.take(second))


def default_levels(
    chain: Chain, max_levels: int, smoother: Smoother, dtype: Any, reusable: bool
) -> tuple[Level, ...]:
    """`reusable` levels can be transposed and refreshed. The others serve one solve, and cost less."""
    # NumPy and SciPy release the GIL, so a level is packed while the next is being coarsened.
    with ThreadPoolExecutor(1) as worker:
        jobs = [
            (step, worker.submit(_default_level, step, smoother, dtype, reusable))
            for step in coarsen(chain, max_levels, reusable)
        ]
    steps, levels = [step for step, _ in jobs], [job.result() for _, job in jobs]
    if reusable:
        for k in range(len(levels) - 1):
            galerkin = _galerkin(steps[k], levels[k], steps[k + 1].chain, levels[k + 1])
            levels[k] = replaced(levels[k], galerkin=galerkin)
    return tuple(levels)


def galerkin_levels(
    matrix: sp.csr_array,
    coarsening: Coarsening,
    max_levels: int,
    coarsest_size: int,
    smoother: Smoother,
    dtype: Any,
) -> tuple[Level, ...]:
    """The set-up phase of Algorithm 3.1 of Ziv (2004): each operator is R·A·P of the one before."""
    levels: list[Level] = []
    while len(levels) < max_levels - 1 and matrix.shape[0] > coarsest_size:
        transfers = coarsening(matrix, len(levels))
        if transfers is None or transfers[0].shape[1] == matrix.shape[0]:
            break
        interpolator, restrictor, coarse = transfers
        level = replaced(
            make_level(Chain.from_matrix(matrix), smoother, coarse, dtype),
            interpolator=Matrix.from_scipy(interpolator, dtype),
            restrictor=Matrix.from_scipy(restrictor, dtype),
            transfer_nonzeros=interpolator.nnz + restrictor.nnz,
        )
        levels.append(level)
        matrix = sp.csr_array(restrictor @ matrix @ interpolator)
    chain = Chain.from_matrix(matrix)
    last = make_level(chain, Jacobi(1.0), None, dtype)
    # A split makes no progress once no state depends on another, and then one sweep is exact.
    return (*levels, with_inverse(last, chain) if chain.weights.nnz else last)
