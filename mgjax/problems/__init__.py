"""Ready models, for trying things out and for benchmarks."""

from mgjax.problems.chains import (
    clusters,
    epsilon_greedy_walk,
    garnet,
    grid_walk,
    maze_walk,
    random_walk,
    shuffled_ring,
    swirl,
    tandem_queues,
)
from mgjax.problems.control import mountain_car, random_mdp, slippery_maze, two_queues

__all__ = [
    "clusters",
    "epsilon_greedy_walk",
    "garnet",
    "grid_walk",
    "maze_walk",
    "mountain_car",
    "random_mdp",
    "random_walk",
    "shuffled_ring",
    "slippery_maze",
    "swirl",
    "tandem_queues",
    "two_queues",
]
