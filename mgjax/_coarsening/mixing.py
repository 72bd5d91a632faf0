"""Groups of states that mix fast, each of which needs only one coarse state.

On a random graph pairing makes the coarse levels no sparser, and is also needless: relaxation soon
makes any error constant. So each strongly joined component becomes one aggregate, if a trial shows
that relaxation does that.
"""

import numpy as np
import scipy.sparse as sp
from scipy.sparse.csgraph import connected_components

from mgjax._coarsening.chain import Chain

SAMPLES = 32
# An entry is strong if it is at least this fraction of its row's mean.
STRONG = 0.1
DAMPING = 0.9
# The trial ends unless every `STRETCH` sweeps shrink the roughness by this factor.
STRETCH, CONTRACTION = 4, 0.45


def spreads_like_a_tree(weights: sp.csr_array) -> bool:
    """Whether most three-step paths from a state end in different places, as they do not on a grid."""
    branching = int(np.clip(weights.nnz / weights.shape[0], 2, 5))
    ends = np.linspace(0, weights.shape[0] - 1, SAMPLES).astype(int)
    for _ in range(3):
        first, last = weights.indptr[ends, None], weights.indptr[ends + 1, None]
        ends = weights.indices.take(first + (last - first) * np.arange(branching) // branching, mode="clip")
    distinct = np.count_nonzero(np.diff(np.sort(ends.reshape(SAMPLES, -1))), axis=1) + 1
    return bool(np.median(distinct) > branching**3 / 2)


def mixed_groups(chain: Chain) -> np.ndarray | None:
    """The group of each state, or None if the chain does not mix fast within groups."""
    if not spreads_like_a_tree(chain.weights):
        return None
    weights = chain.weights
    shares = weights.data.astype(np.float32)
    shares /= np.repeat(np.maximum(chain.outflow, 1e-30).astype(np.float32), chain.lengths)
    shares *= shares * np.repeat(chain.lengths.astype(np.float32), chain.lengths) >= STRONG
    strong = sp.csr_array((shares, weights.indices, weights.indptr), shape=weights.shape)
    total = strong @ np.ones(chain.size, np.float32)

    # From this random start, each mode that the sweeps do not damp keeps a sum of squares of about 1.
    trial = np.random.default_rng(0).standard_normal(chain.size, np.float32)
    roughness = np.inf
    while roughness > 0.1:
        for _ in range(STRETCH):
            step = DAMPING * (strong @ trial - total * trial)
            trial += step
        previous, roughness = roughness, np.square(step).sum()
        if not roughness <= CONTRACTION**2 * previous:
            return None

    groups = np.zeros(chain.size, np.int32)
    if trial.var() * chain.size > 3:
        strong = strong.copy()
        strong.eliminate_zeros()
        count, groups = connected_components(strong, connection="weak")
        means = np.bincount(groups, trial) / np.bincount(groups)
        if count > chain.size / 4 or np.square(trial - means.take(groups)).sum() > 3:
            return None
    return groups
