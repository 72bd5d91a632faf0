"""Markov reward processes."""

import numpy as np

from mgjax._models.mrp import MRP
from mgjax.problems._builders import (
    count_states,
    from_moves,
    on_grid,
    random_moves,
    random_walls,
    scattered_goals,
    states,
)


def random_walk(
    num_states: int = 256, discount: float | None = None, *, edge_reward: float = 10, step_reward: float = -1
) -> MRP:
    """The reflecting walk of Ziv (2004), section 6.1.1. The discount defaults to 0.5^(1/N).

    Examples:
        >>> problems.random_walk(8)
        MRP(8 states, discount 0.917004043205, sparse)
    """
    if num_states < 2:
        raise ValueError(f"num_states must be at least 2, not {num_states}.")
    here = states(num_states)
    left, right = here - 1, here + 1
    left[0], right[-1] = 1, num_states - 2
    reward = np.full(num_states, float(step_reward))
    reward[[0, -1]] = edge_reward
    discount = 0.5 ** (1 / num_states) if discount is None else discount
    return MRP(from_moves([(left, 0.5), (right, 0.5)]), reward, discount)


def grid_walk(side: int = 32, discount: float = 0.9999, *, dimensions: int = 2, seed: int = 0) -> MRP:
    """A uniform walk on a square or cubic grid, with five goals.

    Examples:
        >>> problems.grid_walk(4)
        MRP(16 states, discount 0.9999, sparse)
    """
    transition = on_grid((side,) * dimensions, [1] * (2 * dimensions))
    return MRP(transition, scattered_goals(side**dimensions, seed), discount)


def maze_walk(side: int = 32, discount: float = 0.9999, *, wall_fraction: float = 0.33, seed: int = 0) -> MRP:
    """A uniform walk among random walls: dead ends, closed pockets and transient states.

    Examples:
        >>> problems.maze_walk(4)
        MRP(16 states, discount 0.9999, sparse)
    """
    walls = random_walls(side**2, wall_fraction, seed)
    return MRP(on_grid((side, side), [1] * 4, walls), scattered_goals(side**2, seed), discount)


def swirl(side: int = 32, discount: float = 0.9999, *, diffusion: float = 0.01, seed: int = 0) -> MRP:
    """A strong flow that circles the centre of a square, with a little diffusion.

    Examples:
        >>> problems.swirl(4)
        MRP(16 states, discount 0.9999, sparse)
    """
    x, y = np.pi * (np.array(np.divmod(states(side, side), side)) + 0.5) / side
    velocity = np.sin(x) * np.cos(y), -np.cos(x) * np.sin(y)
    rates = [np.maximum(sign * part, 0) + diffusion for part in velocity for sign in (-1, 1)]
    return MRP(on_grid((side, side), rates), scattered_goals(side**2, seed), discount)


def epsilon_greedy_walk(
    side: int = 32, discount: float = 0.9999, *, epsilon: float = 0.2, seed: int = 0
) -> MRP:
    """ε-greedy around a random policy on a grid, as early in learning: traps everywhere.

    Examples:
        >>> problems.epsilon_greedy_walk(4)
        MRP(16 states, discount 0.9999, sparse)
    """
    greedy = np.random.default_rng(seed).integers(4, size=count_states(side, side))
    rates = [epsilon / 4 + (1 - epsilon) * (greedy == action) for action in range(4)]
    return MRP(on_grid((side, side), rates), scattered_goals(side**2, seed), discount)


def tandem_queues(
    size: int = 10,
    discount: float = 0.9999,
    *,
    arrival_rate: float = 0.24,
    service_rates: tuple[float, ...] = (0.25, 0.255, 0.255),
) -> MRP:
    """Queues in series, each holding up to `size - 1` jobs. Every waiting job costs 1.

    Examples:
        >>> problems.tandem_queues(3)
        MRP(27 states, discount 0.9999, sparse)
    """
    shape = (size,) * len(service_rates)
    here = states(*shape)
    lengths = np.unravel_index(here, shape)
    strides = [size**power for power in reversed(range(len(shape)))]
    # An event takes a job from the queue before it and gives it to the queue after it.
    leaves = [(True, 0)] + [(length > 0, stride) for length, stride in zip(lengths, strides, strict=True)]
    joins = [(length < size - 1, stride) for length, stride in zip(lengths, strides, strict=True)] + [
        (True, 0)
    ]
    rates = np.array([arrival_rate, *service_rates])
    moves = [
        (np.where(has_job & has_room, here - down + up, here), chance)
        for (has_job, down), (has_room, up), chance in zip(leaves, joins, rates / rates.sum(), strict=True)
    ]
    return MRP(from_moves(moves), -sum(lengths), discount)


def garnet(num_states: int = 1000, discount: float = 0.9999, *, branching: int = 5, seed: int = 0) -> MRP:
    """A few random successors for each state. It mixes fast.

    Examples:
        >>> problems.garnet(10)
        MRP(10 states, discount 0.9999, sparse)
    """
    return MRP(*random_moves(num_states, branching, seed), discount)


def clusters(
    num_states: int = 1000, discount: float = 0.9999, *, cluster_size: int = 200, seed: int = 0
) -> MRP:
    """Well-mixed clusters, each left with a chance between 1e-5 and 1e-2.

    Examples:
        >>> problems.clusters(400)
        MRP(400 states, discount 0.9999, sparse)
    """
    rng = np.random.default_rng(seed)
    cluster, num_clusters = states(num_states) // cluster_size, num_states // cluster_size + 1
    inside = cluster * cluster_size + rng.integers(cluster_size, size=(4, num_states))
    outside = rng.integers(num_states, size=num_states)
    jump = 10 ** rng.uniform(-5, -2, num_clusters)[cluster]
    moves = [(target, (1 - jump) / 4) for target in np.minimum(inside, num_states - 1)]
    return MRP(from_moves([*moves, (outside, jump)]), rng.random(num_clusters)[cluster], discount)


def shuffled_ring(num_states: int = 1000, discount: float = 0.9999, *, seed: int = 0) -> MRP:
    """One deterministic cycle through all states, in random order.

    Examples:
        >>> problems.shuffled_ring(10)
        MRP(10 states, discount 0.9999, sparse)
    """
    target = states(num_states)
    order = np.random.default_rng(seed).permutation(num_states)
    target[order] = np.roll(order, 1)
    return MRP(from_moves([(target, 1.0)]), scattered_goals(num_states, seed), discount)
