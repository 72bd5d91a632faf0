"""The default coarsening: eliminate where that is exact, and otherwise aggregate.

Aggregates are restricted with weights q, a rough occupancy. Every coarse level is then a chain whose
states leave an aggregate as often as the fine chain does, which keeps the cycle stable on directed
chains, where classical coarsening diverges.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import scipy.sparse as sp

from mgjax._coarsening.chain import Chain, relax_occupancy
from mgjax._coarsening.elimination import eliminable, eliminate
from mgjax._coarsening.fill import sparse_lu_cost
from mgjax._coarsening.mixing import mixed_groups
from mgjax._coarsening.pairing import pair
from mgjax._sparse.csr import selection, without_diagonal

# Where every state leaks this share of its diagonal, relaxation alone is faster than coarsening.
FAST_LEAK = 0.09
TINY = 512
CHEAP_LU = 1.5e7  # nanoseconds
# Replaces a weight of zero. SciPy would drop a zero, and another model on this graph may need the entry.
PLACEHOLDER = 1e-100


@dataclass(frozen=True)
class Plan:
    """How far and how fast to coarsen."""

    coarsest_size: int
    least_eliminated: float  # the share of its states that a level has to remove to be worth its cost
    reduction: float  # the factor by which pairing should reduce the edges or the states
    reusable: bool  # whether the levels must also suit other numbers on the same graph
    max_levels: int = 64
    late_reduction: float | None = None  # in place of `reduction`, once a tenth of the states is left

    def solves_directly(self, chain: Chain) -> bool:
        """The device inverts a level as a dense matrix. The host's sparse LU must also not fill in."""
        if chain.size > self.coarsest_size:
            return False
        return self.reusable or chain.size <= TINY or sparse_lu_cost(chain.weights) <= CHEAP_LU


@dataclass
class Step:
    """A level and how it is coarsened: by removing the `fine` states, by `aggregates`, or not at all."""

    chain: Chain
    fine: np.ndarray | None = None
    aggregates: np.ndarray | None = None
    shares: np.ndarray | None = None  # each state's share of its aggregate's occupancy
    occupancy: np.ndarray | None = None  # `chain.occupancy`, relaxed


def coarsen(chain: Chain, plan: Plan) -> Iterator[Step]:
    """The levels, finest first."""
    exact, small = True, chain.size / 10
    for _ in range(plan.max_levels - 1):
        if plan.solves_directly(chain) or not chain.weights.nnz:
            break
        # Whether a small level can be eliminated varies between similar models. Skipping the elimination lets
        # them share one compiled program.
        steady = plan.reusable and not exact and chain.size < small
        if not steady and (fine := eliminable(chain, plan.least_eliminated)) is not None:
            yield Step(chain, fine=fine)
            chain = eliminate(chain, fine)
        elif not plan.reusable and np.all(chain.leak >= FAST_LEAK * chain.diagonal):
            break
        else:
            aggregates = mixed_groups(chain)
            # Within a mixed group the smoother does the work, and uniform shares are close enough.
            occupancy = relax_occupancy(chain) if aggregates is None else chain.occupancy
            reduction = plan.late_reduction if plan.late_reduction and chain.size < small else plan.reduction
            aggregates = pair(chain, occupancy, reduction) if aggregates is None else aggregates
            total = np.bincount(aggregates, occupancy).astype(occupancy.dtype)
            if total.size > 0.9 * chain.size:
                break
            shares = occupancy / total.take(aggregates)
            yield Step(chain, aggregates=aggregates, shares=shares, occupancy=occupancy)
            chain, exact = aggregate(chain, aggregates, shares, total), False
        if plan.reusable:
            np.maximum(chain.weights.data, PLACEHOLDER, out=chain.weights.data)
    yield Step(chain)


def aggregate(chain: Chain, aggregates: np.ndarray, shares: np.ndarray, total: np.ndarray) -> Chain:
    """The Galerkin operator, w_IJ = Σ shares_i·w_ij over i in I and j in J."""
    weights, restrictor = chain.weights, selection(aggregates, shares, total.size).T.tocsr()
    merged = sp.csr_array(
        (weights.data, aggregates.take(weights.indices), weights.indptr), shape=(chain.size, total.size)
    )
    return Chain(without_diagonal(restrictor @ merged), restrictor @ chain.leak, total)
