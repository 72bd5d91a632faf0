"""Coarsenings that users choose or write: each gives the transfers between two levels.

A coarsening is any callable `(matrix, depth) -> (interpolator, restrictor, coarse)`, or None to stop.
`coarse` marks the C-points, or is None if there are none.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import scipy.sparse as sp

from mgjax._coarsening import classical

Transfers = tuple[sp.csr_array, sp.csr_array, np.ndarray | None]
Coarsening = Callable[[sp.csr_array, int], Transfers | None]
Restriction = Literal["transpose", "pseudo-inverse"]

MAX_DENSE_RESTRICTOR = 10**7


def restrictor(interpolator: sp.csr_array, restriction: Restriction) -> sp.csr_array:
    """Pᵀ, or (PᵀP)⁻¹Pᵀ. The second is sparse only if no two columns of P overlap."""
    transpose = sp.csr_array(interpolator.T)
    if restriction == "transpose":
        return transpose
    if restriction != "pseudo-inverse":
        raise ValueError(f"restriction must be 'transpose' or 'pseudo-inverse', not {restriction!r}.")
    gram = transpose @ interpolator
    if gram.nnz == gram.shape[0]:
        return sp.diags_array(1 / gram.diagonal()) @ transpose
    if interpolator.shape[0] * interpolator.shape[1] > MAX_DENSE_RESTRICTOR:
        raise ValueError(
            f"The pseudo-inverse of an interpolator of shape {interpolator.shape} is dense, and the limit is "
            f"{MAX_DENSE_RESTRICTOR:,} entries. Use restriction='transpose'."
        )
    return sp.csr_array(np.linalg.solve(gram.toarray(), transpose.toarray()))


@dataclass(frozen=True)
class RugeStuben:
    """The C/F split of Algorithms 3.2 and 3.3, with the interpolation (3.7.69) of Ziv (2004).

    Args:
        threshold: the ε of (3.7.62), above which a dependence is strong.
        restriction: "transpose" restricts by Pᵀ, and "pseudo-inverse" by (PᵀP)⁻¹Pᵀ.

    Examples:
        >>> len(mg.build_hierarchy(problems.random_walk(64), mg.RugeStuben()).operators)
        3
    """

    threshold: float = classical.THRESHOLD
    restriction: Restriction = "transpose"

    def __call__(self, matrix: sp.csr_array, depth: int) -> Transfers:
        strong = classical.strong_dependencies(matrix, self.threshold)
        coarse = classical.split(strong)
        interpolator = classical.ruge_stuben(matrix, strong, coarse)
        return interpolator, restrictor(interpolator, self.restriction), coarse


@dataclass(frozen=True)
class StrictAggregation:
    """The same split as `RugeStuben`, with each F-point copying one C-point: (3.7.64) of Ziv (2004).

    Its arguments are those of `RugeStuben`.

    Examples:
        >>> len(mg.build_hierarchy(problems.random_walk(64), mg.StrictAggregation()).operators)
        3
    """

    threshold: float = classical.THRESHOLD
    restriction: Restriction = "pseudo-inverse"

    def __call__(self, matrix: sp.csr_array, depth: int) -> Transfers:
        coarse = classical.split(classical.strong_dependencies(matrix, self.threshold))
        interpolator = classical.strict_aggregation(matrix, coarse)
        return interpolator, restrictor(interpolator, self.restriction), coarse


def given(interpolators: Sequence[sp.csr_array]) -> Coarsening:
    """Geometric multigrid: these interpolators, and their transposes."""

    def coarsening(matrix: sp.csr_array, depth: int) -> Transfers | None:
        if depth == len(interpolators):
            return None
        interpolator = interpolators[depth]
        if not 0 < interpolator.shape[1] < interpolator.shape[0] == matrix.shape[0]:
            raise ValueError(
                f"interpolators[{depth}] must have {matrix.shape[0]} rows and fewer columns, but has shape "
                f"{interpolator.shape}. They go finest first, each [fine, coarse]."
            )
        if not (np.isfinite(interpolator.data).all() and abs(interpolator).sum(axis=0).all()):
            raise ValueError(f"interpolators[{depth}] must be finite, with no empty column.")
        return interpolator, restrictor(interpolator, "transpose"), None

    return coarsening
