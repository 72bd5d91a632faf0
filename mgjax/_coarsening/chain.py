"""A level of the default hierarchy, as the host sees it."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import scipy.sparse as sp

from mgjax._sparse.csr import without_diagonal

OCCUPANCY_SWEEPS = 10
OCCUPANCY_DAMPING = 0.7
# The least occupancy, relative to where the sweeps began.
OCCUPANCY_FLOOR = 1e-4


@dataclass
class Chain:
    """The operator (Av)_i = leak_i·v_i + Σ_j weights_ij·(v_i - v_j), with no diagonal in `weights`.

    Both kinds of coarsening only add and multiply positive numbers in this form, so nothing cancels
    when the leak is tiny. `occupancy` is a rough positive solution of the transposed system.
    """

    weights: sp.csr_array
    leak: np.ndarray
    occupancy: np.ndarray

    @classmethod
    def from_matrix(cls, matrix: sp.csr_array) -> "Chain":
        """Any square matrix in this form; its weights may then be negative."""
        return cls(without_diagonal(-matrix), matrix.sum(axis=1), np.ones(matrix.shape[0]))

    @property
    def size(self) -> int:
        return self.leak.size

    @cached_property
    def lengths(self) -> np.ndarray:
        return np.diff(self.weights.indptr)

    @cached_property
    def outflow(self) -> np.ndarray:
        return self.weights @ np.ones(self.size, self.weights.dtype)

    @cached_property
    def diagonal(self) -> np.ndarray:
        return self.leak + self.outflow


def scramble(count: int) -> np.ndarray:
    """Sixteen fixed pseudo-random bits for each index, to break ties."""
    return np.random.SFC64(0).random_raw(count // 4 + 1).view(np.uint16)[:count]


def relax_occupancy(chain: Chain) -> np.ndarray:
    """Damped Jacobi sweeps on Aᵀq = leak·q₀, from q₀."""
    occupancy, inflow = chain.occupancy, chain.weights.T
    source, step = chain.leak * occupancy, OCCUPANCY_DAMPING / chain.diagonal
    for sweep in range(OCCUPANCY_SWEEPS):
        arriving = inflow @ occupancy
        arriving += source
        arriving *= step
        arriving += (1 - OCCUPANCY_DAMPING) * occupancy
        occupancy = arriving
        if sweep == 0 and np.max(abs(occupancy / chain.occupancy - 1)) < 1e-3:
            break
    return np.maximum(occupancy, OCCUPANCY_FLOOR * chain.occupancy)
