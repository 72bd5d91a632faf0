"""Components and searches of a SciPy graph, whose stored entries are its edges. Nothing here imports JAX."""

import numpy as np
import scipy.sparse as sp
from scipy.sparse.csgraph import breadth_first_order

from mgjax._sparse.host import HostMatrix


def closed_components(graph: HostMatrix, ends: np.ndarray) -> np.ndarray:
    """For each of `graph.components`, whether it has no way out."""
    component = graph.components
    closed = np.ones(component.max() + 1, bool)
    closed[component[ends]] = False
    if closed.size > 1:
        sources = component.take(graph.rows)
        closed[sources[sources != component.take(graph.csr.indices)]] = False
    return closed


def search_order(graph: sp.csr_array, sources: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The nodes that the sources reach, nearest first, and each node's predecessor. A source's is `size`."""
    size = graph.shape[0]
    indices = np.concatenate([graph.indices, np.flatnonzero(sources).astype(graph.indices.dtype)])
    starts = np.append(graph.indptr, graph.indptr.dtype.type(indices.size))
    rooted = sp.csr_array((np.broadcast_to(1.0, indices.size), indices, starts), shape=(size + 1, size + 1))
    order, predecessors = breadth_first_order(rooted, size)
    return order[1:], predecessors[:size]


def reached_from(graph: sp.csr_array, sources: np.ndarray) -> np.ndarray:
    """Which nodes lie at the end of a path from one of the sources, the sources included."""
    return search_order(graph, sources)[1] >= 0
