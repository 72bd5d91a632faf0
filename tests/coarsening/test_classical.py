import numpy as np
import pytest
import scipy.sparse as sp

import mgjax as mg
from mgjax import problems
from mgjax._coarsening import classical
from tests.references import assert_close, dense

EXAMPLE = (
    np.array(
        [
            [3, 0, 0, 0, 0, 3],
            [0, 0, 0, 6, 0, 0],
            [2, 2, 2, 0, 0, 0],
            [0, 0, 2, 2, 0, 2],
            [2, 0, 2, 2, 0, 0],
            [0, 0, 0, 0, 6, 0],
        ]
    )
    / 6
)


def test_the_thesis_worked_example(x64):
    """Equations (4.1.18) and (4.1.19), to the digits printed."""
    hierarchy = mg.build_hierarchy(mg.MRP(EXAMPLE, np.ones(6), 0.9), mg.RugeStuben(), max_levels=2)
    interpolator = [
        [1, 0, 0, 0],
        [0, 1, 0, 0],
        [0, 0, 1, 0],
        [0, 0, 0.4286, 0.4286],
        [0.3, 0, 0.6, 0],
        [0, 0, 0, 1],
    ]
    operator = [
        [0.55, 0, 0.0514, -0.4886],
        [0, 1, -0.3857, -0.3857],
        [-0.3, -0.3, 0.8029, -0.0771],
        [-0.27, 0, -0.54, 1],
    ]
    np.testing.assert_allclose(dense(hierarchy.interpolators[0]), interpolator, atol=5e-5)
    np.testing.assert_allclose(dense(hierarchy.operators[1]), operator, atol=5e-5)


@pytest.mark.parametrize("seed", range(5))
def test_split_and_weights_match_a_plain_loop(seed):
    matrix = np.eye(40) - 0.95 * problems.garnet(40, branching=3, seed=seed).to_scipy().toarray()
    pull = -matrix * (1 - np.eye(40))
    strong = (pull > 0) & (pull >= 0.15 * pull.max(axis=1, keepdims=True))
    found = classical.strong_dependencies(sp.csr_array(matrix))
    np.testing.assert_array_equal(found.toarray() != 0, strong)

    coarse, expected = classical.split(found), np.eye(40)
    for i in np.flatnonzero(~coarse):
        sources = strong[i] & coarse
        helpers = np.flatnonzero(strong[i] & ~coarse)
        assert sources.any() and all((strong[m] & sources).any() for m in helpers)  # criterion (C1)
        total = matrix[i] * sources + sum(
            matrix[i, m] * matrix[m] * sources / matrix[m, sources].sum() for m in helpers
        )
        expected[i] = -total / matrix[i, ~strong[i]].sum()
    np.testing.assert_allclose(
        classical.ruge_stuben(sp.csr_array(matrix), found, coarse).toarray(), expected[:, coarse]
    )
    groups = classical.strict_aggregation(sp.csr_array(matrix), coarse)
    np.testing.assert_array_equal(groups.indices[~coarse], pull[~coarse][:, coarse].argmax(axis=1))


@pytest.mark.parametrize("discount", [0.9, np.linspace(0, 1, 144)])
def test_strict_aggregation_keeps_a_chain_on_every_level(x64, discount):
    """Lemma 4.3."""
    mrp = problems.mountain_car(12).under(np.full((144, 2), 0.5)).replace(discount=discount)
    hierarchy = mg.build_hierarchy(mrp, mg.StrictAggregation(), max_levels=3)
    models = mg.coarse_models(mrp, hierarchy)
    assert len(models) == 3
    for model, operator in zip(models, hierarchy.operators, strict=True):
        transition = model.to_scipy().toarray()
        assert_close(transition.sum(axis=1) + model.termination, np.ones(model.num_states), 1e-12)
        assert_close(
            np.eye(model.num_states) - np.reshape(model.discount, (-1, 1)) * transition,
            dense(operator),
            1e-12,
        )
    with pytest.raises(ValueError, match="StrictAggregation"):
        mg.coarse_models(mrp, mg.build_hierarchy(mrp, mg.RugeStuben()))


def test_the_pseudo_inverse_restrictor_inverts_overlapping_interpolation(x64):
    hierarchy = mg.build_hierarchy(
        problems.random_walk(20), mg.RugeStuben(restriction="pseudo-inverse"), max_levels=2
    )
    assert_close(dense(hierarchy.restrictors[0]), np.linalg.pinv(dense(hierarchy.interpolators[0])), 1e-12)
