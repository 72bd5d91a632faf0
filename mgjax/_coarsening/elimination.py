"""Exact elimination of states whose removal adds no entries. It is enough to solve paths and trees."""

import numpy as np
import scipy.sparse as sp

from mgjax._coarsening.chain import Chain
from mgjax._coarsening.independent import independent_set
from mgjax._sparse.csr import row_entries, without_diagonal


def eliminable(chain: Chain, least_share: float) -> np.ndarray | None:
    """An independent set of states with in × out ≤ in + out neighbours, if they are a large enough share."""
    incoming = np.bincount(chain.weights.indices, minlength=chain.size)
    candidates = (incoming <= 1) | (chain.lengths <= 1) | ((incoming == 2) & (chain.lengths == 2))
    if np.count_nonzero(candidates) < least_share * chain.size:
        return None
    fine = independent_set(chain.weights, candidates)
    return fine if least_share * chain.size <= np.count_nonzero(fine) < chain.size else None


def eliminate(chain: Chain, fine: np.ndarray) -> Chain:
    """The Schur complement, which is again a chain: w_ij gains Σ_f w_if·w_fj / A_ff."""
    kept, removed = np.flatnonzero(~fine), np.flatnonzero(fine)
    label = np.empty(chain.size, np.int32)
    label[kept], label[removed] = np.arange(kept.size), np.arange(kept.size, chain.size)
    inward, outward = chain.weights[kept], chain.weights[removed]
    inward.indices = label.take(inward.indices)
    diagonal = chain.diagonal.take(removed)

    # Kept states first, then removed ones, each as a combination of kept states.
    identity = np.arange(kept.size, dtype=np.int32)
    data = np.concatenate(
        [np.ones(kept.size, diagonal.dtype), outward.data / np.repeat(diagonal, np.diff(outward.indptr))]
    )
    indices = np.concatenate([identity, label.take(outward.indices)])
    starts = np.concatenate([identity, outward.indptr + kept.size])
    interpolator = sp.csr_array((data, indices, starts), shape=(chain.size, kept.size))

    lost = np.concatenate([np.zeros(kept.size, diagonal.dtype), chain.leak.take(removed) / diagonal])
    leak = chain.leak.take(kept) + inward @ lost
    return Chain(without_diagonal(inward @ interpolator), leak, chain.occupancy.take(kept))


def detours(weights: sp.csr_array, fine: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Every path i → f → j through a removed state, as the positions of its two entries."""
    inward = np.flatnonzero(fine.take(weights.indices))
    outward, counts = row_entries(weights, weights.indices.take(inward))
    return np.repeat(inward, counts), outward
