import numpy as np
import pytest

import mgjax as mg
from experiments.benchmarks.models import CHAINS, OTHER_CHAINS
from mgjax import problems
from mgjax._coarsening.independent import colour
from mgjax._sparse.csr import without_diagonal
from tests.references import assert_close, dense

MODELS = CHAINS | OTHER_CHAINS


def model(name, size):
    return mg.MRP(*MODELS[name](size), substochastic=True)


@pytest.mark.parametrize("name", MODELS)
def test_the_hierarchy_stays_in_proportion_to_the_model(name):
    mrp = model(name, 20_000)
    hierarchy = mg.build_hierarchy(mrp)
    assert hierarchy.operator_complexity < 3.5
    assert hierarchy.levels[-1].operator.size <= 99
    assert sum(level.operator.weights.size for level in hierarchy.levels) < 6 * mrp.to_scipy().nnz


@pytest.mark.parametrize("name", ["walk", "ring"])
def test_paths_are_eliminated_exactly(name):
    assert all(level.eliminates for level in mg.build_hierarchy(model(name, 5000)).levels[:-1])


def test_groups_that_mix_fast_become_single_states():
    assert mg.build_hierarchy(problems.garnet(5000)).operators[1].shape[0] == 1
    assert mg.build_hierarchy(problems.clusters(20_000)).operators[1].shape[0] == 100


def test_every_level_is_a_galerkin_product_and_an_m_matrix(x64):
    hierarchy = mg.build_hierarchy(problems.maze_walk(45))
    assert {level.eliminates for level in hierarchy.levels[:-1]} == {True, False}
    operators = [dense(operator) for operator in hierarchy.operators]
    for k, (restrictor, interpolator) in enumerate(
        zip(hierarchy.restrictors, hierarchy.interpolators, strict=True)
    ):
        coarse = operators[k + 1]
        assert_close(
            dense(restrictor) @ operators[k] @ dense(interpolator),
            coarse,
            1e-10,
        )
        assert (coarse - np.diag(coarse.diagonal())).max() <= 0 < coarse.sum(axis=1).min()


def test_neighbours_get_different_colours():
    graph = without_diagonal(OTHER_CHAINS["scale free"](500)[0]).tocoo()
    colours = colour(graph.tocsr())
    assert colours.min() == 0 and (colours[graph.row] != colours[graph.col]).all()
