"""Classical algebraic coarsening, as in section 3.7 of Ziv (2004).

The C/F split is a greedy algorithm that visits states one by one, so it is a Python loop: about
ten seconds for a million states. The default coarsening does not use it.
"""

import heapq
from itertools import pairwise

import numpy as np
import scipy.sparse as sp

THRESHOLD = 0.15


def _keep(matrix: sp.coo_array, chosen: np.ndarray) -> sp.csr_array:
    return sp.csr_array((matrix.data[chosen], (matrix.row[chosen], matrix.col[chosen])), shape=matrix.shape)


def _row_lists(matrix: sp.csr_array) -> list[list[int]]:
    columns = matrix.indices.tolist()
    return [columns[start:end] for start, end in pairwise(matrix.indptr.tolist())]


def strong_dependencies(matrix: sp.sparray, threshold: float = THRESHOLD) -> sp.csr_array:
    """The negative entries A_ij, j ≠ i, with -A_ij ≥ threshold · max_k(-A_ik). Equation (3.7.62)."""
    entries = sp.coo_array(sp.csr_array(matrix))
    pull = np.where(entries.row == entries.col, 0, -entries.data)
    largest = np.zeros(matrix.shape[0])
    np.maximum.at(largest, entries.row, pull)
    return _keep(entries, (pull > 0) & (pull >= threshold * largest[entries.row]))


def split(strong: sp.csr_array) -> np.ndarray:
    """Which points are coarse: Algorithm 3.2, then Algorithm 3.3."""
    depends_on = _row_lists(strong)
    coarse = _choose_coarse_points(depends_on, _row_lists(sp.csr_array(strong.T)))
    _share_coarse_points(depends_on, coarse)
    return np.array(coarse, bool)


def _choose_coarse_points(depends_on: list[list[int]], influences: list[list[int]]) -> list[bool]:
    """Algorithm 3.2: the point that influences most becomes C, and its dependants F.

    Ties go to the highest index. Step 4 is printed backwards in the thesis: a point gains for each
    new F-point that depends on it.
    """
    size = len(depends_on)
    count = [len(points) for points in influences]
    coarse, assigned = [False] * size, [False] * size
    queue = [-(count[point] * size + point) for point in range(size)]
    heapq.heapify(queue)

    def change(points: list[int], amount: int) -> None:
        for point in points:
            if not assigned[point]:
                count[point] += amount
                heapq.heappush(queue, -(count[point] * size + point))

    while queue:
        queued_count, chosen = divmod(-heapq.heappop(queue), size)
        if assigned[chosen] or queued_count != count[chosen]:
            continue
        coarse[chosen] = assigned[chosen] = True
        fine = [point for point in influences[chosen] if not assigned[point]]
        for point in fine:
            assigned[point] = True
        for point in fine:
            change(depends_on[point], 1)
        change(depends_on[chosen], -1)
    return coarse


def _share_coarse_points(depends_on: list[list[int]], coarse: list[bool]) -> None:
    """Algorithm 3.3: an F-point and each F-point that it strongly depends on share a C-point."""
    for point, neighbours in enumerate(depends_on):
        if not coarse[point]:
            own = {other for other in neighbours if coarse[other]}
            offending = [
                other for other in neighbours if not coarse[other] and own.isdisjoint(depends_on[other])
            ]
            if offending:
                coarse[offending[0] if len(offending) == 1 else point] = True


def strict_aggregation(matrix: sp.sparray, coarse: np.ndarray) -> sp.csr_array:
    """Equation (3.7.64): an F-point copies the C-point that influences it most, the first on ties."""
    entries = sp.coo_array(sp.csr_array(matrix))
    candidates = ~coarse[entries.row] & coarse[entries.col]
    rows, columns = entries.row[candidates], entries.col[candidates]
    order = np.lexsort((columns, entries.data[candidates], rows))
    fine, first = np.unique(rows[order], return_index=True)
    source = np.arange(coarse.size)
    source[fine] = columns[order[first]]
    parts = np.ones(coarse.size), np.cumsum(coarse)[source] - 1, np.arange(coarse.size + 1)
    return sp.csr_array(parts, shape=(coarse.size, coarse.sum()))


def ruge_stuben(matrix: sp.sparray, strong: sp.csr_array, coarse: np.ndarray) -> sp.csr_array:
    """Equation (3.7.69): w_ij = -(A_ij + Σ_m A_im A_mj / Σ_k A_mk) / (A_ii + Σ_n A_in).

    j and k range over the C-points that strongly influence i, m over such F-points, and n over the
    rest. An m whose sum over k is zero counts among the rest.
    """
    matrix, entries = sp.csr_array(matrix), strong.tocoo()
    fine = ~coarse[entries.row]
    direct = _keep(entries, fine & coarse[entries.col])
    indirect = _keep(entries, fine & ~coarse[entries.col]).tocoo()
    sources = direct.astype(bool).astype(float)
    shared = (matrix[indirect.col] * sources[indirect.row]).sum(axis=1)
    usable = shared != 0
    diagonal = matrix.sum(axis=1) - direct.sum(axis=1) - _keep(indirect, usable).sum(axis=1)
    indirect.data = indirect.data / np.where(usable, shared, 1)
    weights = direct + (_keep(indirect, usable) @ matrix) * sources
    # If the matrix is not an M-matrix, the weak entries can cancel the diagonal.
    diagonal = np.where(diagonal != 0, diagonal, matrix.diagonal())
    scaled = sp.diags_array(-1 / np.where(coarse, 1, diagonal)) @ weights
    return sp.csr_array(scaled + sp.diags_array(coarse.astype(float)))[:, coarse]


def ruge_stuben_interpolator(matrix: sp.sparray, threshold: float = THRESHOLD) -> sp.csr_array:
    strong = strong_dependencies(matrix, threshold)
    return ruge_stuben(matrix, strong, split(strong))


def strict_aggregation_interpolator(matrix: sp.sparray, threshold: float = THRESHOLD) -> sp.csr_array:
    return strict_aggregation(matrix, split(strong_dependencies(matrix, threshold)))
