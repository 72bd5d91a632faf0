"""Where a decision process can stay forever, and how it can end. On the host.

An end component (de Alfaro, 1997) is a set of states in which some policy can stay forever. Arrays over
actions are [A, S], and `graph` has row `a * S + s` and no self-loops.
"""

import numpy as np
import scipy.sparse as sp

from mgjax._graphs.components import search_order
from mgjax._sparse.csr import row_entries
from mgjax._sparse.host import HostMatrix


def _moves(graph: HostMatrix, usable: np.ndarray, backwards: bool = False) -> sp.csr_array:
    """The graph of states under the usable actions."""
    size, taken = graph.shape[1], np.flatnonzero(np.repeat(usable.ravel(), graph.lengths))
    edges = graph.rows.take(taken) % size, graph.csr.indices.take(taken)
    return sp.csr_array((np.ones(taken.size), edges[::-1] if backwards else edges), shape=(size, size))


def _discard(graph: HostMatrix, usable: np.ndarray, rows: np.ndarray) -> None:
    """Mark these rows unusable in place, and then every row that leads to a state with no usable row.

    Without this propagation, the caller would need one graph search for each state of a long corridor.
    """
    flat, incoming, last = usable.reshape(-1), graph.T.csr, np.empty(usable.shape[1], np.intp)
    while rows.size:
        flat[rows] = False
        states = rows % usable.shape[1]
        states = states[~usable.take(states, axis=1).any(axis=0)]
        last[states] = np.arange(states.size)  # to keep each state once
        rows = incoming.indices.take(row_entries(incoming, states[last[states] == np.arange(states.size)])[0])
        rows = rows[flat[rows]]


def end_components(graph: HostMatrix, usable: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The maximal end components under the usable actions: each state's label, and the actions inside."""
    size, moves = graph.shape[1], graph.lengths.reshape(usable.shape) > 0
    inside, labels = usable & moves, np.arange(size)
    while inside.any():
        labels = HostMatrix(_moves(graph, inside)).components
        crossing = np.repeat(np.tile(labels, len(usable)), graph.lengths) != labels.take(graph.csr.indices)
        leaving = graph.rows[crossing & np.repeat(inside.ravel(), graph.lengths)]
        if not leaving.size:
            break
        _discard(graph, inside, leaving)
    return (labels if inside.any() else np.arange(size)), inside | (usable & ~moves)


def approach(graph: HostMatrix, usable: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A policy of usable actions that heads for the target states, and which states can reach them.

    Of the actions that may come closer it takes the one that ends closest on average, so that it does not
    drift away.
    """
    size, order = targets.size, search_order(_moves(graph, usable, backwards=True), targets)[0]
    rank = np.full(size, float(size))  # the breadth-first order, used in place of the distance
    rank[order] = np.arange(order.size)
    change = rank.take(graph.csr.indices) - np.repeat(np.tile(rank, len(usable)), graph.lengths)
    closer = graph.with_values(1.0 * (change < 0)).row_sums() > 0
    score = graph.with_values(graph.values * change).row_sums() + 4 * size * ~closer
    return np.where(usable, score.reshape(usable.shape), np.inf).argmin(axis=0).astype(np.int32), rank < size


def end_surely(graph: HostMatrix, allowed: np.ndarray, leak: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The actions after which the episode can still be made to end for certain, and a policy that does so."""
    safe = allowed.copy()
    while True:
        ends = (safe & (leak > 0)).any(axis=0)
        policy, reaches = approach(graph, safe, ends)
        if not (lost := np.flatnonzero(safe & ~reaches)).size:
            return safe, np.where(ends, (leak * safe).argmax(axis=0), policy).astype(np.int32)
        _discard(graph, safe, lost)
