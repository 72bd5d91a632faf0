"""The default coarsening: eliminate where that is exact, and otherwise aggregate.

Aggregates are restricted with weights q, a rough occupancy. Every coarse level is then a chain whose
states leave an aggregate as often as the fine chain does, which keeps the cycle stable on directed
chains, where classical coarsening diverges.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import scipy.sparse as sp

from mgjax._coarsening.chain import Chain, relax_occupancy, without_diagonal
from mgjax._coarsening.elimination import eliminable, eliminate
from mgjax._coarsening.mixing import mixed_groups
from mgjax._coarsening.pairing import pair

# OpenBLAS inverts a larger matrix on many threads, which then spin and take cores from the solve.
COARSEST_SIZE = 99
# A large model hardly feels that, and gains more from having two levels fewer to compile.
LARGE_MODEL, LARGE_COARSEST_SIZE = 500_000, 600
# Where every state leaks this share of its diagonal, relaxation alone is faster than coarsening.
FAST_LEAK = 0.09
# Stands for a weight that is zero now, so that SciPy keeps its place for other models.
PLACEHOLDER = 1e-100


@dataclass
class Step:
    """A level and how it is coarsened: by removing the `fine` states, by `aggregates`, or not at all."""

    chain: Chain
    fine: np.ndarray | None = None
    aggregates: np.ndarray | None = None
    shares: np.ndarray | None = None  # each state's share of its aggregate's occupancy
    occupancy: np.ndarray | None = None  # `chain.occupancy`, relaxed


def coarsen(chain: Chain, max_levels: int, reusable: bool) -> Iterator[Step]:
    """The levels, finest first. `reusable` ones also suit other numbers on the same graph."""
    coarsest_size = COARSEST_SIZE if chain.size < LARGE_MODEL else LARGE_COARSEST_SIZE
    for _ in range(max_levels - 1):
        if chain.size <= coarsest_size or not chain.weights.nnz:
            break
        if (fine := eliminable(chain)) is not None:
            yield Step(chain, fine=fine)
            chain = eliminate(chain, fine)
        elif not reusable and np.all(chain.leak >= FAST_LEAK * chain.diagonal):
            break
        else:
            aggregates = mixed_groups(chain)
            # Within a mixed group the smoother does the work, and uniform shares are close enough.
            occupancy = relax_occupancy(chain) if aggregates is None else chain.occupancy
            aggregates = pair(chain, occupancy) if aggregates is None else aggregates
            total = np.bincount(aggregates, occupancy).astype(occupancy.dtype)
            if total.size > 0.9 * chain.size:
                break
            shares = occupancy / total.take(aggregates)
            yield Step(chain, aggregates=aggregates, shares=shares, occupancy=occupancy)
            chain = _aggregate(chain, aggregates, shares, total)
        if reusable:
            np.maximum(chain.weights.data, PLACEHOLDER, out=chain.weights.data)
    yield Step(chain)


def _aggregate(chain: Chain, aggregates: np.ndarray, shares: np.ndarray, total: np.ndarray) -> Chain:
    """The Galerkin operator, w_IJ = Σ shares_i·w_ij over i in I and j in J."""
    shape, weights = (total.size, chain.size), chain.weights
    restrictor = sp.csc_array(
        (shares, aggregates, np.arange(chain.size + 1, dtype=np.int32)), shape=shape
    ).tocsr()
    merged = sp.csr_array((weights.data, aggregates.take(weights.indices), weights.indptr), shape=shape[::-1])
    return Chain(without_diagonal(restrictor @ merged), restrictor @ chain.leak, total)
