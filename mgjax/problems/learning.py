"""Problems for the learners: four rooms, a drifting ring, and the models of multigrid Q-learning."""

import numpy as np
import scipy.sparse as sp
from jax.experimental.sparse import BCOO

from mgjax._models.mdp import MDP
from mgjax._models.mrp import MRP
from mgjax._sparse.convert import as_bcoo
from mgjax.problems._builders import count_states, from_moves, on_grid, states
from mgjax.td import grid_interpolators

Levels = tuple[list[MDP], tuple[BCOO, ...]]


def _room_walls(side: int) -> np.ndarray:
    if side < 5:
        raise ValueError(f"side must be at least 5, not {side}.")
    count_states(side, side)
    middle, doors = side // 2, [side // 4, side - 1 - side // 4]
    walls = np.zeros((side, side), bool)
    walls[middle] = walls[:, middle] = True
    walls[middle, doors] = walls[doors, middle] = False
    return walls.ravel()


def four_rooms(side: int = 33, discount: float = 0.999) -> MRP:
    """A uniform walk in four rooms, with one door in each inner wall. One corner pays 1.

    The states are the free cells, in row-major order.

    Examples:
        >>> problems.four_rooms(9)
        MRP(68 states, discount 0.999, sparse)
    """
    walls = _room_walls(side)
    free = np.flatnonzero(~walls)
    return MRP(on_grid((side, side), [1] * 4, walls)[free][:, free], 1.0 * (free == 0), discount)


def slippery_rooms(side: int = 33, discount: float = 0.999, *, slip: float = 0.2, walls: bool = True) -> MDP:
    """Four moves in four rooms, or with no `walls` on an open grid. Each goes astray with chance `slip`.

    Every step costs 1, and the episode ends in the last corner. The states are the free cells, in row-major
    order.

    Examples:
        >>> problems.slippery_rooms(9)
        MDP(68 states, 4 actions, discount 0.999, sparse)
    """
    blocked = _room_walls(side) & walls
    free = np.flatnonzero(~blocked)
    goes_on = sp.diags_array(1.0 * (free < free[-1]))
    rates = np.where(np.eye(4, dtype=bool), 1 - slip, slip / 3)
    moves = [goes_on @ on_grid((side, side), list(row), blocked)[free][:, free] @ goes_on for row in rates]
    return MDP(moves, np.full(len(free), -1), discount, substochastic=True)


def drifting_ring(
    num_states: int = 256, discount: float | None = None, *, forward: float = 0.75, noise: float = 1.0
) -> MRP:
    """A walk on a ring that steps forward with this chance, and otherwise back.

    The expected reward is one period of a cosine. A step's direction moves it up or down, with standard
    deviation `noise`, unless there is only one direction. The discount defaults to 0.5^(1/N).

    Examples:
        >>> problems.drifting_ring(8)
        MRP(8 states, discount 0.917004043205, sparse)
    """
    if num_states < 3:
        raise ValueError(f"num_states must be at least 3, not {num_states}.")
    here, back = states(num_states), 1 - forward
    ahead, behind = (here + 1) % num_states, (here - 1) % num_states
    mean = np.cos(2 * np.pi * here / num_states)
    spread = noise / np.sqrt(forward * back) if 0 < forward < 1 else 0
    reward = from_moves([(ahead, mean + spread * back), (behind, mean - spread * forward)])
    discount = 0.5 ** (1 / num_states) if discount is None else discount
    return MRP(from_moves([(ahead, forward), (behind, back)]), reward, discount)


def _check_levels(length: int, num_levels: int, name: str) -> list[int]:
    """The spacing of each level's states."""
    if num_levels < 1 or length < 1 or length % 2 ** (num_levels - 1):
        raise ValueError(
            f"{name} must be a multiple of 2^(num_levels - 1), not {length} with {num_levels} levels."
        )
    return [2**level for level in range(num_levels)]


def corridor_levels(num_states: int = 16, num_levels: int = 3, discount: float = 0.9) -> Levels:
    """The chain of Anderson and Crawford-Hines (1994) at spacings 1, 2, 4, ..., and its interpolators.

    The actions step left and right. Leaving on the right pays 1; at spacing h it pays γ^(h - 1), since
    the last state is that far from the end. The last state is extrapolated.

    Examples:
        >>> [model.num_states for model in problems.corridor_levels(16, 3)[0]]
        [16, 8, 4]
    """
    models, interpolators = [], []
    for spacing in _check_levels(num_states, num_levels, "num_states"):
        size = num_states // spacing
        reward = np.zeros((size, 2))
        reward[-1, 1] = discount ** (spacing - 1)
        moves = [sp.eye_array(size, k=-1), sp.eye_array(size, k=1)]
        models.append(MDP(moves, reward, discount**spacing, substochastic=True))
        if spacing > 1:
            position = np.arange(2 * size) / 2
            below = np.clip(position.astype(int), 0, max(size - 2, 0))
            above, share = np.minimum(below + 1, size - 1), position - below
            interpolators.append(as_bcoo(from_moves([(below, 1 - share), (above, share)])[:, :size]))
    return models, tuple(interpolators)


def grid_world_levels(side: int = 17, num_levels: int = 3, discount: float = 0.95) -> Levels:
    """A square grid at spacings 1, 2, 4, ..., and its interpolators. `side - 1` is a multiple of each.

    The four actions step along the axes. Any action in the last corner pays 1 and ends the episode.

    Examples:
        >>> [model.num_states for model in problems.grid_world_levels(9, 3)[0]]
        [81, 25, 9]
    """
    models = []
    for spacing in _check_levels(side - 1, num_levels, "side - 1"):
        shape = ((side - 1) // spacing + 1,) * 2
        goal = states(*shape) == np.prod(shape) - 1
        moves = [sp.diags_array(1.0 - goal) @ on_grid(shape, rates) for rates in np.eye(4).tolist()]
        models.append(MDP(moves, 1.0 * goal, discount**spacing, substochastic=True))
    return models, grid_interpolators((side, side), num_levels)
