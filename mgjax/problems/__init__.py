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
from mgjax.problems.learning import (
    corridor_levels,
    drifting_ring,
    four_rooms,
    grid_world_levels,
    slippery_rooms,
)

__all__ = [
    "clusters",
    "corridor_levels",
    "drifting_ring",
    "epsilon_greedy_walk",
    "four_rooms",
    "garnet",
    "grid_walk",
    "grid_world_levels",
    "maze_walk",
    "mountain_car",
    "random_mdp",
    "random_walk",
    "shuffled_ring",
    "slippery_maze",
    "slippery_rooms",
    "swirl",
    "tandem_queues",
    "two_queues",
]
