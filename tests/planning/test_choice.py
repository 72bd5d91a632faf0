"""Which method runs, and what is compiled for it."""

import gc
import weakref

import jax
import numpy as np
import pytest

import mgjax as mg
from experiments.benchmarks import hard_models as hard
from experiments.benchmarks import models
from mgjax import problems
from mgjax._jax import programs
from tests.references import assert_close, compilations, direct_value, optimal_value, random_transition

CHOICES = {
    "dense LU": lambda: (random_transition(0, 40), np.arange(40.0), 0.99),
    "banded LU": lambda: hard.uniform(hard.savings(300, 5, 3)),
    "components": lambda: hard.uniform(hard.layered(200)),
    "sparse LU": lambda: models.CHAINS["maze"](5000),
    "Krylov": lambda: models.CHAINS["garnet"](2500),
    "multigrid": lambda: models.CHAINS["grid3"](8000),
}


@pytest.mark.parametrize("method", CHOICES)
def test_the_structure_decides_and_nothing_is_compiled(mode, method):
    arrays = CHOICES[method]()
    with compilations() as events:
        solution = mg.evaluate(mg.MRP(*arrays, substochastic=True))
    assert solution.method == method and not events
    assert isinstance(solution.value, jax.Array) and solution.value.dtype == mode
    assert_close(solution.value, direct_value(*arrays))


def test_a_short_horizon_needs_no_hierarchy():
    assert mg.evaluate(problems.grid_walk(200, 0.9)).method == "Krylov"


def test_control_chooses_too_and_compiles_nothing():
    arrays = hard.river_swim(300)
    with compilations() as events:
        best = mg.policy_iteration(mg.MDP(*arrays))
    assert best.method == "banded LU" and not events
    assert_close(best.value, optimal_value(*arrays, start=1))


def test_a_batch_names_each_members_method():
    tables = np.stack([random_transition(seed, 6) for seed in range(3)])
    solutions = jax.vmap(lambda table: mg.evaluate(mg.MRP(table, np.arange(6.0), 0.9)))(tables)
    assert solutions.method.tolist() == ["dense LU"] * 3
    for table, value in zip(tables, solutions.value, strict=True):
        assert_close(value, direct_value(table, np.arange(6.0), 0.9))


def test_similar_models_share_their_shapes():
    """So one compiled program serves them."""

    def shapes(seed):
        mrp = problems.epsilon_greedy_walk(100, seed=seed)
        leaves, structure = jax.tree.flatten((mrp, mg.build_hierarchy(mrp)))
        return structure, tuple(map(np.shape, leaves))

    assert len({shapes(seed) for seed in range(8)}) <= 3


def test_old_programs_are_freed():
    def function(vector):
        return vector

    first = weakref.ref(programs._program(function, None, 0))
    for size in range(1, programs.MAX_PROGRAMS + 1):
        programs._program(function, None, size)
    gc.collect()
    assert first() is None
