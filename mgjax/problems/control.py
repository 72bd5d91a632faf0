"""Markov decision processes."""

import numpy as np

from mgjax._models.functions.spaces import Grid
from mgjax._models.mdp import MDP
from mgjax.problems._builders import count_states, from_moves, on_grid, random_moves, random_walls, states


def mountain_car(
    side: int = 100, discount: float | None = None, *, time_step: float | None = None, thrust: float = 4.0
) -> MDP:
    """The car on the hill of Moore & Atkeson, on a Kuhn triangulation as in Munos & Moore.

    State `i * side + j` is position i of [-1, 1] and velocity j of [-4, 4]. Action 0 pushes left
    and 1 right. Leaving on the left pays -1, and on the right from 1 at rest to -1 at full speed.

    Ziv (2004) gives no parameters. The default discount, 0.6 a second, is unsourced, and the default
    time step, 0.23 / side, is fitted to the thesis's count of value iterations.

    Examples:
        >>> problems.mountain_car(10)
        MDP(100 states, 2 actions, discount 0.988319760518, sparse)
    """
    if side < 2:
        raise ValueError(f"side must be at least 2, not {side}.")
    step = 0.23 / side if time_step is None else time_step
    indices = states(side, side)
    grid = Grid([-1, -4], [1, 4], (side, side), interpolation="simplex")
    nodes = grid.state(indices).T

    def rate(point: np.ndarray, force: float) -> np.ndarray:
        position, velocity = point
        slope = np.where(position < 0, 2 * position + 1, (1 + 5 * position**2) ** -1.5)
        steepness = 1 + slope**2
        return np.array([velocity, force / np.sqrt(steepness) - 9.81 * slope / steepness])

    matrices, rewards = [], []
    for force in (-thrust, thrust):
        stage, moved = np.zeros_like(nodes), nodes
        for reach, weight in ((0, 1 / 6), (0.5, 1 / 3), (0.5, 1 / 3), (1, 1 / 6)):  # Runge-Kutta
            stage = rate(nodes + reach * step * stage, force)
            moved = moved + weight * step * stage
        position, speed = moved[0], np.minimum(abs(moved[1]), 4)
        rewards.append(np.select([position < -1, position > 1], [-1.0, 1 - speed / 2]))

        corners, weights, _ = grid.corners(moved.T, np.float64)
        matrices.append(from_moves(list(zip(corners.T, weights.T * (abs(position) <= 1), strict=True))))
    discount = 0.6**step if discount is None else discount
    return MDP(matrices, np.transpose(rewards), discount, substochastic=True)


def slippery_maze(
    side: int = 32, discount: float = 0.999, *, slip: float = 0.3, wall_fraction: float = 0.25, seed: int = 0
) -> MDP:
    """Four moves among random walls, each going astray with chance `slip`. Three cells pay 1.

    Examples:
        >>> problems.slippery_maze(4)
        MDP(16 states, 4 actions, discount 0.999, sparse)
    """
    walls = random_walls(side**2, wall_fraction, seed)
    rates = np.where(np.eye(4, dtype=bool), 1 - slip, slip / 3)
    reward = np.zeros(side**2)
    reward[np.random.default_rng(seed + 1).choice(np.flatnonzero(~walls), 3)] = 1
    return MDP([on_grid((side, side), list(row), walls) for row in rates], reward, discount)


def two_queues(size: int = 32, discount: float = 0.9999, *, arrival_rate: float = 0.245) -> MDP:
    """One server chooses between two queues. Lengths a and b cost (a² + 2b²) / size².

    Examples:
        >>> problems.two_queues(4)
        MDP(16 states, 2 actions, discount 0.9999, sparse)
    """
    service = 1 - 2 * arrival_rate
    rates = [service, arrival_rate, 0, arrival_rate], [0, arrival_rate, service, arrival_rate]
    first, second = np.divmod(states(size, size), size)
    reward = -((first / size) ** 2) - 2 * (second / size) ** 2
    return MDP([on_grid((size, size), row) for row in rates], reward, discount)


def random_mdp(
    num_states: int = 1000,
    discount: float = 0.999,
    *,
    num_actions: int = 4,
    branching: int = 5,
    seed: int = 0,
) -> MDP:
    """An independent `garnet` for each action.

    Examples:
        >>> problems.random_mdp(10)
        MDP(10 states, 4 actions, discount 0.999, sparse)
    """
    count_states(num_states, weight=num_actions * branching / 5)
    parts = [random_moves(num_states, branching, seed + action) for action in range(num_actions)]
    return MDP([matrix for matrix, _ in parts], np.transpose([reward for _, reward in parts]), discount)
