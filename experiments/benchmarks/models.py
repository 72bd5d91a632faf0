"""The benchmark's models by name, each made for about a given number of states."""

from collections.abc import Callable

import jax
import numpy as np
import scipy.sparse as sp

import mgjax as mg
from experiments.benchmarks import hard_models as hard
from experiments.benchmarks.hard_models import Arrays
from mgjax import problems

Family = Callable[[int], Arrays]


def side(size: int, dimensions: int = 2) -> int:
    return round(size ** (1 / dimensions))


def _ready(make: Callable[[int], mg.MRP | mg.MDP]) -> Family:
    """One of mgjax's own models in float64, as the peers and mgjax are both given it."""

    def arrays(size: int) -> Arrays:
        with jax.enable_x64(True):
            model = make(size)
            return model.to_scipy(), np.asarray(model.reward), float(model.discount)

    return arrays


def _from_weights(weights: sp.sparray, discount: float = 0.9999) -> mg.MRP:
    reward = np.random.default_rng(2).standard_normal(weights.shape[0])
    return mg.MRP(sp.diags_array(1 / weights.sum(axis=1)) @ weights, reward, discount)


def _grid(size: int) -> sp.csr_array:
    return problems.grid_walk(side(size)).to_scipy()


def shuffled_swirl(size: int) -> mg.MRP:
    order = np.random.default_rng(3).permutation(side(size) ** 2)
    return _from_weights(problems.swirl(side(size), diffusion=0.03).to_scipy()[order][:, order])


def restart(size: int) -> mg.MRP:
    """Every state can fall back to state 0."""
    grid = _grid(size)
    states = np.arange(grid.shape[0])
    return _from_weights(
        grid + sp.csr_array((np.full(states.size, 1e-3), (states, 0 * states)), shape=grid.shape)
    )


def teleport(size: int) -> mg.MRP:
    """State 0 can jump to every state."""
    grid = _grid(size)
    states = np.arange(grid.shape[0])
    return _from_weights(grid + sp.csr_array((np.ones(states.size), (0 * states, states)), shape=grid.shape))


def wide_rows(size: int) -> mg.MRP:
    """A drifting 5 × 5 stencil."""
    band = sp.diags_array([1, 2, 4, 3, 1.5], offsets=range(-2, 3), shape=(side(size),) * 2)
    return _from_weights(sp.kron(band, band, format="csr"))


def rough_medium(size: int) -> mg.MRP:
    """A reversible walk whose conductances span many orders of magnitude."""
    upper = sp.triu(_grid(size), 1, format="csr")
    upper.data = np.random.default_rng(4).lognormal(0, 2, upper.nnz)
    return _from_weights(upper + upper.T)


def scale_free(size: int) -> mg.MRP:
    """Three links from each state, with a power law of incoming ones."""
    rng = np.random.default_rng(5)
    targets = (size * rng.random(3 * size) ** 3).astype(int)
    return _from_weights(
        sp.csr_array((rng.random(3 * size) + 0.1, (np.arange(3 * size) // 3, targets)), shape=(size, size))
    )


def controlled_queues(size: int) -> mg.MRP:
    """Serve the queue that costs more: two flows that collide along a line."""
    first, second = np.divmod(np.arange(side(size) ** 2), side(size))
    return problems.two_queues(side(size)).under((2 * second > first).astype(int))


def coasting_car(size: int) -> mg.MRP:
    """The car that pushes the way it is moving."""
    return problems.mountain_car(side(size)).under(
        (np.arange(side(size) ** 2) % side(size) >= side(size) / 2).astype(int)
    )


CHAINS: dict[str, Family] = {
    "walk": _ready(problems.random_walk),
    "grid2": _ready(lambda size: problems.grid_walk(side(size))),
    "grid3": _ready(lambda size: problems.grid_walk(side(size, 3), dimensions=3)),
    "maze": _ready(lambda size: problems.maze_walk(side(size))),
    "swirl": _ready(lambda size: problems.swirl(side(size))),
    "greedy": _ready(lambda size: problems.epsilon_greedy_walk(side(size))),
    "tandem": _ready(lambda size: problems.tandem_queues(side(size, 3))),
    "garnet": _ready(problems.garnet),
    "clusters": _ready(problems.clusters),
    "ring": _ready(problems.shuffled_ring),
}

# Chains whose structure tests the coarsening.
OTHER_CHAINS: dict[str, Family] = {
    "short horizon": _ready(lambda size: problems.grid_walk(side(size), 0.95)),
    **{
        make.__name__.replace("_", " "): _ready(make)
        for make in (
            shuffled_swirl,
            restart,
            teleport,
            wide_rows,
            rough_medium,
            scale_free,
            controlled_queues,
            coasting_car,
        )
    },
}

# A decision process's chain is that of its uniform policy.
HARD_CHAINS: dict[str, Family] = {
    "layered": lambda size: hard.uniform(hard.layered(size // 40, num_actions=1)),
    "ruin": lambda size: hard.ruin(size, 0.5 - 12.5 / size),
    "overflow": lambda size: hard.overflow(side(size)),
    "web": hard.web,
    "wells": lambda size: hard.wells(side(size)),
    "pendulum": lambda size: hard.uniform(hard.pendulum(side(size))),
    "inventory": lambda size: hard.uniform(hard.inventory(size, 3, 20, 8)),
    "savings": lambda size: hard.uniform(hard.savings(size // 11, 11, 3)),
    "engine": lambda size: hard.uniform(hard.engine_replacement(size)),
    "lake": lambda size: hard.uniform(hard.lake(side(size), 0.05, discount=0.999)),
    "labyrinth": lambda size: hard.uniform(hard.labyrinth(side(size), discount=0.9999)),
    "river": lambda size: hard.uniform(hard.river_swim(size)),
}

DECISION_PROCESSES: dict[str, Family] = {
    "car": _ready(lambda size: problems.mountain_car(side(size))),
    "slippery_maze": _ready(lambda size: problems.slippery_maze(side(size))),
    "two_queues": _ready(lambda size: problems.two_queues(side(size))),
    "random_mdp": _ready(problems.random_mdp),
}

# The peers need a discount under 1.
HARD_DECISION_PROCESSES: dict[str, Family] = {
    "layered": lambda size: hard.layered(size // 40, discount=0.9999),
    "pendulum": lambda size: hard.pendulum(side(size)),
    "inventory": lambda size: hard.inventory(size, 6, 30, 12),
    "savings": lambda size: hard.savings(size // 15),
    "engine": hard.engine_replacement,
    "lake": lambda size: hard.lake(side(size), 0.1, discount=0.999),
    "labyrinth": lambda size: hard.labyrinth(side(size), 0.1, 0.999, gaps=0.2),
    "river": hard.river_swim,
}
