"""Levels on the host, from the steps of a coarsening."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import scipy.sparse as sp

from mgjax._coarsening.chain import Chain
from mgjax._coarsening.default import Plan, Step, coarsen
from mgjax._coarsening.transfers import Coarsening
from mgjax._multigrid.coarsest import invert
from mgjax._multigrid.level import Level
from mgjax._multigrid.smoothers import FineRelaxation, Jacobi
from mgjax._sparse.csr import selection
from mgjax._sparse.host import HostMatrix
from mgjax._sparse.operators import Operator


def operator_of(chain: Chain) -> Operator:
    return Operator(HostMatrix(chain.weights), chain.leak, chain.diagonal)


def default_levels(operator: Operator, plan: Plan, occupancy: np.ndarray | None = None) -> tuple[Level, ...]:
    """The default coarsening, in the operator's dtype. `occupancy` is a guess to start from."""
    occupancy = np.ones_like(operator.leak) if occupancy is None else occupancy.astype(operator.leak.dtype)
    chain = Chain(operator.weights.to_scipy(), operator.leak, occupancy)
    vars(chain)["diagonal"] = operator.diagonal
    return tuple(_level(step, plan) for step in coarsen(chain, plan))


def _level(step: Step, plan: Plan) -> Level:
    operator = operator_of(step.chain)
    occupancy = step.chain.occupancy if step.occupancy is None else step.occupancy
    occupancy = occupancy / occupancy.mean()
    if step.fine is not None:
        return eliminating(operator, step.fine, occupancy)
    if step.aggregates is not None:
        return aggregating(operator, step.aggregates, step.shares, occupancy)
    # With no coarser level the smoother is the solver, and damping would only slow it.
    inverse = invert(operator) if plan.solves_directly(step.chain) else None
    return Level(operator, Jacobi(1.0), inverse=inverse, occupancy=occupancy)


def eliminating(operator: Operator, fine: np.ndarray, occupancy: np.ndarray) -> Level:
    kept = np.flatnonzero(~fine).astype(np.int32)
    restrictor = HostMatrix(selection(kept, np.ones(kept.size, occupancy.dtype), fine.size))
    return Level(operator, FineRelaxation(fine), restrictor, restrictor.T, occupancy=occupancy)


def aggregating(operator: Operator, aggregates: np.ndarray, shares: Any, occupancy: np.ndarray) -> Level:
    interpolator = HostMatrix(selection(aggregates, np.ones_like(occupancy), int(aggregates.max()) + 1))
    return Level(operator, Jacobi(), interpolator.with_values(shares).T, interpolator, occupancy=occupancy)


def galerkin_levels(
    matrix: sp.csr_array, coarsening: Coarsening, max_levels: int, coarsest_size: int
) -> Iterator[tuple[Level, np.ndarray | None]]:
    """The set-up phase of Algorithm 3.1 of Ziv (2004): each operator is R·A·P of the one before.

    Each level comes with the mask of its C-points, if it has any.
    """
    for depth in range(max_levels - 1):
        transfers = coarsening(matrix, depth) if matrix.shape[0] > coarsest_size else None
        if transfers is None or transfers[0].shape[1] == matrix.shape[0]:
            break
        interpolator, restrictor = (HostMatrix(sp.csr_array(part)) for part in transfers[:2])
        yield Level(operator_of(Chain.from_matrix(matrix)), Jacobi(), restrictor, interpolator), transfers[2]
        matrix = sp.csr_array(restrictor.csr @ matrix @ interpolator.csr)
    yield Level(operator_of(Chain.from_matrix(matrix)), Jacobi(1.0)), None
