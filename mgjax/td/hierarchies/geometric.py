"""Interpolators for grids and tile codings, from their geometry alone."""

import math
from functools import reduce
from typing import Any

import numpy as np
import scipy.sparse as sp
from jax.experimental.sparse import BCOO

from mgjax._limits import check_index_range
from mgjax.td._arguments import read_count
from mgjax.td._levels import on_device
from mgjax.td.features import TileCoding


def _every_other(nodes: np.ndarray, aggregation: bool) -> np.ndarray:
    return nodes[::2] if aggregation or len(nodes) <= 2 else np.union1d(nodes[::2], nodes[-1:])


def _along_axis(points: np.ndarray, nodes: np.ndarray, aggregation: bool) -> sp.csr_array:
    """[points, nodes]: linear between the two nearest nodes, or a copy of the node below."""
    below, above_share = np.divmod(np.interp(points, nodes, np.arange(len(nodes))), 1)
    above_share *= not aggregation
    columns = np.r_[below, np.minimum(below + 1, len(nodes) - 1)].astype(int)
    entries = np.r_[1 - above_share, above_share], (np.tile(np.arange(len(points)), 2), columns)
    matrix = sp.csr_array(entries, shape=(len(points), len(nodes)))
    matrix.eliminate_zeros()
    return matrix


def _on_grid(points: Any, nodes: Any, aggregation: bool) -> sp.csr_array:
    factors = (_along_axis(*axis, aggregation) for axis in zip(points, nodes, strict=True))
    return reduce(lambda left, right: sp.kron(left, right, format="csr"), factors)


def grid_interpolators(
    grid: Any, max_levels: int | None = None, aggregation: bool = False
) -> tuple[BCOO, ...]:
    """Halve a grid along every axis, down to one feature.

    Args:
        grid: the shape of a grid of states in row-major order, or a tile coding. Below a tile coding
            all tilings share one grid, sampled at the centres of their tiles.
        max_levels: counts the finest.
        aggregation: whether to copy each coarse value to its block, rather than interpolate linearly.

    Returns:
        A tuple of BCOO matrices [fine, coarse], finest first.

    Examples:
        >>> [matrix.shape for matrix in td.grid_interpolators((5, 5), max_levels=3)]
        [(25, 9), (9, 4)]
    """
    tiled = isinstance(grid, TileCoding)
    shape = grid.shape if tiled else [read_count(size, "A grid's side") for size in np.ravel(grid)]
    check_index_range(math.prod(shape), "This grid")
    max_levels = None if max_levels is None else read_count(max_levels, "max_levels")
    axes: list[np.ndarray] = [np.arange(size) for size in shape]
    matrices: list[sp.sparray] = []
    while max(map(len, axes)) > 1 and len(matrices) + 1 != max_levels:
        nodes = [_every_other(axis, aggregation) for axis in axes]
        if tiled and not matrices:
            centres = [
                [axis + 0.5 - shift for axis, shift in zip(axes, shifts, strict=True)]
                for shifts in np.asarray(grid.offsets)
            ]
            matrices.append(
                sp.vstack([_on_grid(tiling, nodes, aggregation) for tiling in centres]) / len(centres)
            )
        else:
            matrices.append(_on_grid(axes, nodes, aggregation))
        axes = nodes
    return on_device(matrices)
