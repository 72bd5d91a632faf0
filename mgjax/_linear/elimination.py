"""Elimination that never subtracts (Grassmann, Taksar & Heyman, 1985), on the host: the last resort.

Each pivot is a sum of a leak and weights, so it is accurate at any horizon, where a residual proves nothing.
By the matrix-tree theorem each entry of A⁻¹ is a ratio of two sums of products, with at most one factor from
each row. So changing a row's numbers by a relative ε changes the entry by at most 2ε (O'Cinneide, 1993),
and adding that up over all steps bounds the error before any residual is taken.
"""

from typing import Any

import numpy as np

from mgjax._coarsening.chain import Chain
from mgjax._coarsening.elimination import eliminate
from mgjax._coarsening.independent import independent_set
from mgjax._graphs.reachability import leading_to
from mgjax._jax.pytree import pytree, static
from mgjax._linear.refinement import norm
from mgjax._linear.residual import ROUNDINGS
from mgjax._linear.status import Status
from mgjax._linear.tolerance import MARGIN, Proof
from mgjax._sparse.factors import Factors
from mgjax._sparse.operators import Operator
from mgjax._sparse.sums import UNIT_ROUNDOFF

# Elimination gives up past these limits, because it would take minutes. MAX_DENSE limits the states left once
# the chain is dense, and MAX_ENTRIES the entries summed over all rounds.
MAX_DENSE, MAX_ENTRIES = 3000, 300_000_000
# A round removes states only from the cheapest share: those whose removal adds the fewest entries.
CHEAPEST = 0.3
DENSE_SHARE = 0.25


@pytree
class Elimination(Factors):
    rounds: Any  # each round's removed states, their diagonal, and the weights into and out of them
    tail: Any  # the dense factors of the rest: the weights as each state was removed, and the pivots
    roundings: float = static()  # the relative error of any entry of A⁻¹, in units of roundoff

    @classmethod
    def of(cls, operator: Operator) -> "Elimination | None":
        """Factor the operator, or return None if the model is too large."""
        chain = Chain(operator.weights.to_scipy(), operator.leak, operator.leak)
        rounds, entries, roundings = [], 0, 2.0 * ROUNDINGS * chain.size
        while chain.weights.nnz and chain.weights.nnz < DENSE_SHARE * chain.size**2:
            entries += chain.weights.nnz + chain.size
            if entries > MAX_ENTRIES or chain.weights.nnz > 4 * MAX_DENSE**2:
                return None
            fill = np.bincount(chain.weights.indices, minlength=chain.size) * chain.lengths
            fine = independent_set(chain.weights, fill <= np.quantile(fill, CHEAPEST))
            inward, outward = chain.weights[~fine][:, fine], chain.weights[fine][:, ~fine]
            rounds.append((fine, chain.diagonal[fine], inward, outward))
            touched = np.count_nonzero(np.diff(inward.indptr))
            roundings += 2.0 * (inward.nnz + outward.nnz + (touched + 1) * (chain.lengths[fine].max() + 4))
            chain = eliminate(chain, fine)
        if not chain.weights.nnz:
            return cls(False, rounds, (None, chain.leak), roundings + 2)
        if chain.size > MAX_DENSE:
            return None
        # NumPy sums by halves, so a pivot has at most 30 roundings.
        return cls(False, rounds, _eliminate_dense(chain), roundings + 40.0 * chain.size**2)

    def __matmul__(self, vector: np.ndarray) -> np.ndarray:
        removed = []
        for fine, diagonal, inward, outward in self.rounds:
            removed.append(vector[fine] / diagonal)
            vector = vector[~fine] + (outward.T if self.transposed else inward) @ removed[-1]
        weights, pivots = self.tail
        solution = (
            vector / pivots
            if weights is None
            else _substitute(weights.T if self.transposed else weights, pivots, vector)
        )
        for (fine, diagonal, inward, outward), own in zip(self.rounds[::-1], removed[::-1], strict=True):
            kept, solution = solution, np.empty(fine.size)
            solution[~fine], solution[fine] = (
                kept,
                own + (inward.T if self.transposed else outward) @ kept / diagonal,
            )
        return solution


def _eliminate_dense(chain: Chain) -> tuple[np.ndarray, np.ndarray]:
    """Eliminate the states from the last to the first. The diagonal of `weights` is never read."""
    weights, leak, pivots = chain.weights.toarray(), chain.leak.copy(), np.empty(chain.size)
    for last in reversed(range(chain.size)):
        pivots[last] = leak[last] + weights[last, :last].sum()
        leak[:last] += weights[:last, last] * (leak[last] / pivots[last])
        weights[:last, :last] += np.outer(weights[:last, last], weights[last, :last] / pivots[last])
    return weights, pivots


def _substitute(weights: np.ndarray, pivots: np.ndarray, rhs: np.ndarray) -> np.ndarray:
    solution = rhs.copy()
    for last in reversed(range(rhs.size)):
        solution[:last] += weights[:last, last] * (solution[last] / pivots[last])
    for first in range(rhs.size):
        solution[first] = (solution[first] + weights[first, :first] @ solution[:first]) / pivots[first]
    return solution


def prove_by_elimination(operator: Operator, factors: Elimination, rhs: np.ndarray) -> Proof:
    """Solve for the positive and negative parts of `rhs` separately, so that only the last step subtracts."""
    gains, losses, steps = (
        factors @ part for part in (np.maximum(rhs, 0), np.maximum(-rhs, 0), np.ones(rhs.size))
    )
    scale, error = gains + losses, MARGIN * np.expm1(UNIT_ROUNDOFF * factors.roundings)
    # A product that underflows loses at most 2^-1074 of a row.
    underflow = factors.roundings * (2.0**-1000 * (scale.sum() + 1)) * 2.0**-70 * steps
    support = leading_to(operator.weights.T if factors.transposed else operator.weights, rhs != 0)
    bounds = np.where(support, error * scale + underflow, 0)
    status = Status.CONVERGED if np.isfinite(bounds.sum()) else Status.RANGE
    return Proof(
        (gains - losses, 0 * scale),
        norm(bounds, factors.transposed),
        bounds,
        scale - bounds,
        np.int32(0),
        status,
    )
