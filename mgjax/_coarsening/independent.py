"""Independent sets and colourings. Each round picks the states that outrank their neighbours (Luby, 1986)."""

import numpy as np
import scipy.sparse as sp

from mgjax._coarsening.chain import scramble
from mgjax._sparse.csr import row_indices

ROUNDS = 3


def independent_set(graph: sp.csr_array, candidates: np.ndarray) -> np.ndarray:
    """Many of the candidates, no two of them joined in either direction. `graph` has no diagonal."""
    size = candidates.size
    # Odd indices first: that takes every other state of an ordered path in one round.
    priority = (np.arange(size, dtype=np.int32) & 1) << 16 | scramble(size)
    first, second = row_indices(graph, np.intp), graph.indices.astype(np.intp)
    undecided, chosen = candidates.copy(), np.zeros(size, bool)
    for _ in range(ROUNDS):
        if not undecided.all():
            live = np.flatnonzero(undecided.take(first) & undecided.take(second))
            first, second = first.take(live), second.take(live)
        margin = priority.take(first) - priority.take(second)
        first_wins = (margin > 0) | ((margin == 0) & (first > second))
        winners = undecided.copy()
        winners[first + first_wins * (second - first)] = False
        chosen |= winners
        undecided &= ~winners
        undecided[second.compress(winners.take(first))] = False
        undecided[first.compress(winners.take(second))] = False
        if not undecided.any():
            break
    return chosen


def colour(graph: sp.csr_array) -> np.ndarray:
    """A colour for each state, different from its neighbours'."""
    colours = np.full(graph.shape[0], -1, np.int32)
    while (uncoloured := colours < 0).any():
        colours[independent_set(graph, uncoloured)] = colours.max() + 1
    return colours
