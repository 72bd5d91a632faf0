"""What a sparse LU would cost, estimated from the graph alone."""

import numpy as np
import scipy.sparse as sp
from scipy.sparse.csgraph import reverse_cuthill_mckee

from mgjax._sparse.csr import row_indices, with_data


def sparse_lu_cost(weights: sp.csr_array) -> float:
    """Rough nanoseconds, from the envelope of a breadth-first order, which bounds the fill in that order.

    The LU itself uses a minimum-degree order, which fills in less. States with very many neighbours are
    counted as if they were eliminated last.
    """
    size, graph = weights.shape[0], with_data(weights, np.ones(weights.nnz, bool))
    graph = sp.csr_array(graph + graph.T)
    hubs = np.diff(graph.indptr) > 30 + 5 * graph.nnz / size
    if hubs.any():
        graph = graph[~hubs][:, ~hubs]
    order = reverse_cuthill_mckee(graph, symmetric_mode=True)
    rank = np.empty_like(order)
    rank[order] = np.arange(order.size, dtype=order.dtype)
    first = rank.copy()
    np.minimum.at(first, row_indices(graph), rank.take(graph.indices))
    widths = (rank - first).astype(float) + np.count_nonzero(hubs)
    separator = np.sqrt(np.square(widths).mean())
    return (400 + 20 * np.count_nonzero(hubs)) * size + 150 * weights.nnz + 5 * (widths.sum() + separator**3)
