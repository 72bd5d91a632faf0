"""Aggregation by repeated pairing, after Notay (2012), with no loop over states.

States are paired along the symmetrised flow, q_i·w_ij + q_j·w_ji. With masses m_i = q_i·A_ii, a
pair's quality is harmonic_mean(m_i, m_j) / (flow / 2), and lower is better: it bounds how much of an
error that differs between the two escapes both the smoother and the coarse level.
"""

from typing import NamedTuple

import numpy as np
import scipy.sparse as sp

from mgjax._coarsening.chain import Chain, scramble
from mgjax._sparse.csr import row_indices, with_data, without_zeros

# On a uniform graph every pair's quality is the degree, so the bound has to grow with it.
QUALITY_BOUND = 4.5
QUALITY_PER_NEIGHBOUR = 1.5
# Visiting the coarse level twice is cheap only if it is under half as large.
REDUCTION = 2.2
WIDE_ROW = 10
MAX_PASSES = 6
MATCHING_ROUNDS = 2
# A pass that keeps more of the states than this makes the next one accept poorer pairs.
POOR_PASS = 0.8


class _Graph(NamedTuple):
    """Undirected edges with low < high. Single precision is enough to rank them."""

    low: np.ndarray
    high: np.ndarray
    flow: np.ndarray
    mass: np.ndarray


def pair(chain: Chain, occupancy: np.ndarray, reduction: float = REDUCTION) -> np.ndarray:
    """The aggregate of each state, for a coarse level with `reduction` times fewer edges or states."""
    scale = occupancy / np.max(occupancy * chain.diagonal)
    flow = chain.weights.data.astype(np.float32, copy=False) * np.repeat(
        scale.astype(np.float32), chain.lengths
    )
    mass = np.maximum(scale * chain.diagonal, 1e-30).astype(np.float32)
    flows = with_data(chain.weights, flow)
    if wide := flow.size > WIDE_ROW * chain.size:
        # Drop the weak entries: no pair would be formed along them, and they would slow every pass.
        typical = (scale * chain.outflow / np.maximum(chain.lengths, 1)).astype(np.float32)
        flows = without_zeros(with_data(flows, flow * (flow >= 0.99 * np.repeat(typical, chain.lengths))))
        mass = np.maximum(mass - scale * chain.outflow + flows @ np.ones_like(mass), 1e-30).astype(np.float32)
    graph = _symmetrise(flows, mass)
    target, forced = graph.low.size / reduction, False
    # Pairing hardly reduces the number of long-range edges, so also stop at `fewest` states. Otherwise
    # aggregates would grow until they joined parts that the chain seldom moves between.
    aggregates, shrinkage, fewest = None, 1.0, chain.size / reduction / (1 + wide)
    for _ in range(MAX_PASSES):
        pairs, size = _pair_once(graph, forced)
        aggregates = pairs if aggregates is None else pairs.take(aggregates)
        forced = size > POOR_PASS * graph.mass.size
        edges = graph.low.size
        # Counting the new edges is slow, so first guess that they shrank as they did in the last pass.
        if size <= fewest or (edges * shrinkage <= target and not forced):
            break
        mass = np.bincount(pairs, graph.mass, size).astype(np.float32)
        graph = _merge(pairs.take(graph.low), pairs.take(graph.high), graph.flow, mass)
        shrinkage = graph.low.size / max(edges, 1)
        if graph.low.size <= target or (forced and size <= chain.size / 2):
            break
    assert aggregates is not None
    return aggregates


def _symmetrise(flows: sp.csr_array, mass: np.ndarray) -> _Graph:
    both = flows + flows.T
    rows = row_indices(both)
    upper = np.flatnonzero(rows < both.indices)
    return _Graph(
        rows.take(upper).astype(np.intp),
        both.indices.take(upper).astype(np.intp),
        both.data.take(upper),
        mass,
    )


def _merge(first: np.ndarray, second: np.ndarray, flow: np.ndarray, mass: np.ndarray) -> _Graph:
    """Add up the edges between each two nodes, and drop loops."""
    low, high = np.minimum(first, second), np.maximum(first, second)
    if (loops := low == high).any():
        kept = np.flatnonzero(~loops)
        low, high, flow = low.take(kept), high.take(kept), flow.take(kept)
    upper = sp.csr_array((flow, (low, high)), shape=(mass.size, mass.size))
    return _Graph(row_indices(upper, np.intp), upper.indices.astype(np.intp), upper.data, mass)


def _rank(low: np.ndarray, high: np.ndarray, strength: np.ndarray, size: int) -> np.ndarray:
    """Distinct keys, larger for better edges, with the edge's index in the low 32 bits.

    Strength is rounded to a power of two. Exact strengths often rise steadily along a path, and then only its
    last edge could be matched in a round. Ties go first to edges between near indices. Next they go to
    alternate edges in a run with the same stride, which matches a regular graph in one round. The remaining
    ties are broken at random.
    """
    stride = high - low
    # The factor keeps common strengths, such as 1/2, away from a boundary between two ranks.
    key = (strength * np.float32(1.19)).view(np.int32) >> 23 << 22
    key += 158 - (stride.astype(np.float32).view(np.int32) >> 23) << 17
    lengths, counts = np.unique(stride[:: stride.size // 997 + 1], return_counts=True)
    for length in lengths[counts > counts.sum() / 8]:
        edges = np.flatnonzero(stride == length)
        starts, continued = low.take(edges), np.zeros(size + length, bool)
        continued[length:][starts] = True
        position = (starts.astype(np.float32) / np.float32(length)).astype(np.int32)
        position -= np.maximum.accumulate(position * ~continued.take(starts))
        key[edges] += (~position & 1) << 16
    key += scramble(low.size)
    return key.astype(np.int64) << 32 | np.arange(low.size)


def _pair_once(graph: _Graph, forced: bool) -> tuple[np.ndarray, int]:
    """Match nodes that share their best edge, then add unmatched nodes of small mass to a nearby pair."""
    low, high, flow, mass = graph
    size, lightness = mass.size, 1 / mass
    strength = flow * (lightness.take(low) + lightness.take(high))  # 4 / quality
    least = 4 / max(QUALITY_BOUND, QUALITY_PER_NEIGHBOUR * 2 * low.size / size)
    if forced and low.size:
        least = min(least, float(np.median(strength)))
    if not (good := strength >= least).all():
        good = np.flatnonzero(good)
        low, high, flow, strength = (part.take(good) for part in (low, high, flow, strength))

    leader, free = np.arange(size), np.ones(size, bool)
    first, second, key = low, high, _rank(low, high, strength, size)
    offers = []
    for remaining in reversed(range(MATCHING_ROUNDS)):
        best = np.full(size, -1)
        np.maximum.at(best, first, key)
        np.maximum.at(best, second, key)
        offers.append(best)
        won = np.flatnonzero(np.maximum(best.take(first), best.take(second)) == key)
        leaders, followers = first.take(won), second.take(won)
        leader[followers] = leaders
        free[leaders] = free[followers] = False
        if remaining:
            undecided = np.flatnonzero(free.take(first) & free.take(second))
            first, second, key = first.take(undecided), second.take(undecided), key.take(undecided)

    # Unmatched nodes join a neighbour's pair. Otherwise a hub would absorb only one neighbour in each pass.
    left = np.flatnonzero(free & (offers[0] >= 0))
    edge = offers[0].take(left) & 0xFFFFFFFF
    other = low.take(edge) + high.take(edge) - left
    joins = ~free.take(other)
    if not forced:
        joins &= (2 * flow.take(edge) >= least * mass.take(left)) & (2 * mass.take(left) <= mass.take(other))
    leader[left[joins]] = leader.take(other[joins])
    count = np.cumsum(leader == np.arange(size), dtype=np.int32)
    return (count - 1).take(leader), int(count[-1])
