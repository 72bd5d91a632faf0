"""Sparse transition matrices from lists of moves."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import scipy.sparse as sp

from mgjax._limits import check_index_range, check_memory

# About what building and storing a model with a few moves from each state takes.
BYTES_PER_STATE = 300


def count_states(*shape: int, weight: float = 1) -> int:
    """The states of a grid, if a model of `weight` times the usual size on it would fit."""
    count = int(np.prod(shape, dtype=object))
    if min(shape) < 1:
        raise ValueError(f"A problem's sizes must be positive, not {shape}.")
    check_index_range(count, "The problem")
    check_memory(BYTES_PER_STATE * weight * count, "The problem", "Choose fewer states")
    return count


def states(*shape: int) -> np.ndarray:
    """The indices of all states of a grid."""
    return np.arange(count_states(*shape), dtype=np.int32)


def from_moves(moves: Sequence[tuple[np.ndarray, Any]]) -> sp.csr_array:
    """Each move is (every state's target, its probability). Moves to one target add up."""
    count = len(moves[0][0])
    check_index_range(count * len(moves), "The problem")
    targets = np.stack([target for target, _ in moves], axis=1).astype(np.int32)
    chances = np.stack([np.broadcast_to(chance, count) for _, chance in moves], axis=1).astype(float)
    starts = np.arange(count + 1, dtype=np.int32) * len(moves)
    matrix = sp.csr_array((chances.ravel(), targets.ravel(), starts), shape=(count, count))
    matrix.sum_duplicates()
    matrix.eliminate_zeros()
    return matrix


def on_grid(shape: Sequence[int], rates: Sequence[Any], walls: np.ndarray | None = None) -> sp.csr_array:
    """Step back or forth along each axis in turn, in proportion to `rates`. A blocked step stays."""
    here = states(*shape)
    total, moves = sum(rates), []
    for direction, rate in enumerate(rates):
        axis, step = direction // 2, direction % 2 * 2 - 1
        stride = int(np.prod(shape[axis + 1 :]))
        coordinate = here // stride % shape[axis] + step
        target = np.where((coordinate >= 0) & (coordinate < shape[axis]), here + step * stride, here)
        moves.append((target if walls is None else np.where(walls[target], here, target), rate / total))
    return from_moves(moves)


def random_walls(count: int, fraction: float, seed: int) -> np.ndarray:
    return np.random.default_rng(seed).random(count_states(count)) < fraction


def random_moves(count: int, branching: int, seed: int) -> tuple[sp.csr_array, np.ndarray]:
    """Uniform successors with Dirichlet probabilities, and a uniform reward."""
    count_states(count, weight=branching / 5)
    rng = np.random.default_rng(seed)
    chances = rng.dirichlet(np.ones(branching), count).T
    targets = rng.integers(count, size=(branching, count))
    return from_moves(list(zip(targets, chances, strict=True))), rng.random(count)


def scattered_goals(count: int, seed: int) -> np.ndarray:
    """A reward of 1 in five states, less a cost of up to 0.001 in every state."""
    reward = -1e-3 * np.random.default_rng(seed + 1).random(count)
    reward[np.random.default_rng(seed).choice(count, 5)] += 1
    return reward
