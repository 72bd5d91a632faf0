"""Features, hierarchies, estimated chains, fixed points and curves."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse as sp
from jax.experimental.sparse import BCOO, BCSR
from numpy.testing import assert_allclose, assert_array_equal

import mgjax as mg
from mgjax import problems, td


def to_numpy(matrix):
    return sp.coo_array((matrix.data, np.asarray(matrix.indices).T), shape=matrix.shape).toarray()


def repeated(matrix):
    entries = sp.coo_array(matrix)
    return sp.coo_array((np.tile(entries.data / 2, 2), np.tile(entries.coords, 2)), shape=matrix.shape)


@pytest.mark.parametrize(
    "form",
    [
        np.ndarray.tolist,
        jnp.asarray,
        sp.lil_matrix,
        repeated,
        lambda m: BCOO.from_scipy_sparse(sp.coo_matrix(m)),
        lambda m: BCSR.from_scipy_sparse(sp.csr_matrix(m)),
    ],
)
def test_any_matrix_format_gives_the_same_learner(case, form):
    expected = td.SimultaneousMultigridTD(case.phi, case.interpolators)
    learner = td.SimultaneousMultigridTD(form(case.phi), [form(matrix) for matrix in case.interpolators])
    jax.tree.map(assert_array_equal, learner, expected)
    assert_allclose(learner.features.to_scipy().toarray(), case.phi)


def test_functions_and_repeated_indices(case, plain):
    def sparse(state):
        return jnp.array([state % 8, state % 4, 7]), jnp.array([1, 0.5, state / 12])

    phi = td.function_features(sparse, 8).to_scipy(np.arange(12)).toarray()
    assert_allclose(
        phi[[1, 7]], [[0, 1.5, 0, 0, 0, 0, 0, 1 / 12], [0, 0, 0, 0.5, 0, 0, 0, 1 + 7 / 12]], rtol=1e-6
    )
    expected = plain.adaptive(case.transitions, phi, case.interpolators, 0)[-1:]
    for function in sparse, lambda state: jnp.asarray(phi)[state]:
        learner = td.SimultaneousMultigridTD(td.function_features(function, 8), case.interpolators)
        assert_allclose(td.replay(learner, case.transitions)[1], expected, rtol=1e-6)


def test_tile_coding():
    features = td.tile_coding([0, -1], [4, 1], tiles=(4, 2), num_tilings=2)
    points = [[0.25, -0.75], [1.75, 0.75], [9, 9], [4, 1]]
    active = features.to_scipy(points).indices.reshape(4, 2)
    assert_array_equal(active, [[0, 15], [4, 15 + 8], [14, 29], [14, 29]])
    values = jax.jit(jax.vmap(lambda weights: features.values(weights, jnp.array(points))))(np.eye(30))
    assert_array_equal(values.T, features.to_scipy(points).toarray())
    assert np.isnan(features.values(np.ones(30), [[np.nan, 0]]))


def test_coarse_levels_of_a_tile_coding_represent_planes():
    features = td.tile_coding([0, 0], [1, 1], 8, 8)
    first, *others = (to_numpy(matrix) for matrix in td.grid_interpolators(features))
    assert [matrix.shape[1] for matrix in (first, *others)] == [25, 9, 4, 1]
    points = np.random.default_rng(0).uniform(0.1, 0.9, (50, 2))
    x, y = np.divmod(np.arange(25), 5)
    assert_allclose(features.values(first @ (x + 2 * y) / 4, points), points @ [1, 2], atol=3 / 64)


def test_multigrid_on_tiles_matches_a_plain_loop(case, plain):
    """Tilings share coarse features: the first coarse level stays sparse, and the rest are merged."""
    features, old = td.tile_coding([0, 0], [1, 1], 8, 4), case.transitions
    points, interpolators = np.random.default_rng(0).random((12, 2)), td.grid_interpolators(features)
    transitions = td.Transition(
        points[old.observation], old.reward, old.discount, points[old.next_observation], old.done
    )
    learner = td.SimultaneousMultigridTD(features, interpolators)
    assert learner.levels.num_sparse == 2
    expected = plain.adaptive(old, features.to_scipy(points).toarray(), list(map(to_numpy, interpolators)), 0)
    assert_allclose(td.replay(learner, transitions)[1], expected[-1:], atol=1e-10)


def test_features_are_differentiable_in_a_traced_matrix():
    slope = jax.jit(jax.grad(lambda matrix: td.matrix_features(matrix).values(jnp.array([2.0, 3.0])).sum()))
    assert_array_equal(slope(jnp.ones((3, 2))), [[2, 3]] * 3)


def test_grid_interpolators():
    pairs = td.grid_interpolators(256, max_levels=6, aggregation=True)
    assert [matrix.shape[1] for matrix in pairs] == [128, 64, 32, 16, 8]
    assert_array_equal(to_numpy(pairs[0]), np.kron(np.eye(128), [[1], [1]]))
    linear = np.array([[1, 0, 0], [0.5, 0.5, 0], [0, 1, 0], [0, 0, 1]])
    assert_array_equal(to_numpy(td.grid_interpolators((4, 3))[0]), np.kron(linear, linear[:3, :2]))


def sizes_if_constants_are_kept(interpolators):
    for matrix in interpolators:
        assert_allclose(to_numpy(matrix).sum(axis=1), 1, rtol=1e-5)
    return [matrix.shape[1] for matrix in interpolators]


def test_interpolators_from_a_model_and_from_samples(key):
    mrp = problems.random_walk(32)
    transitions = td.sample(key, td.simulator(mrp), 2000, 4)
    for interpolators in td.build_interpolators(mrp), td.sampled_interpolators(td.tabular(32), transitions):
        assert sizes_if_constants_are_kept(interpolators) == [16, 8, 4, 2, 1]
    assert set(td.build_interpolators(mrp)[0].data.tolist()) == {0.5, 1}
    assert sizes_if_constants_are_kept(
        td.build_interpolators(mrp, np.kron(np.eye(8), np.ones((4, 1))), 3, True)
    ) == [4, 2]


def test_separate_pockets_are_never_mixed():
    mrp = problems.maze_walk(12)
    labels = sp.csgraph.connected_components(mrp.to_scipy(), directed=False)[1]
    reach = np.eye(144)
    for matrix in td.build_interpolators(mrp):
        reach = reach @ to_numpy(matrix)
        assert all(len(set(labels[column != 0])) == 1 for column in reach.T)
    assert reach.shape[1] <= 3


def test_online_interpolators_learn_as_level_based_td_does(key, x64):
    features, transitions = td.tabular(8), td.sample(key, td.simulator(problems.random_walk(8)), 600)
    interpolators, weights = td.online_interpolators(
        features, transitions, 0.05, 0.5, phase_steps=200, max_levels=3
    )
    assert sizes_if_constants_are_kept(interpolators) == [4, 2]
    learner = td.LevelBasedMultigridTD(features, interpolators, 0.05, 0.5, phase_steps=200)
    assert_allclose(weights, td.replay(learner, transitions)[1][-1], rtol=1e-9)


def test_an_estimated_chain_has_lstds_value(case, plain):
    expected = plain.least_squares(case.transitions, np.eye(13)[:12], 0, 1e-12)[-1]
    mrp = td.estimate_mrp(case.transitions, 13)
    assert_allclose(
        np.linalg.solve(
            np.eye(13) - np.asarray(mrp.discount)[:, None] * mrp.to_scipy().toarray(), mrp.reward
        ),
        expected,
        atol=1e-9,
    )


def test_an_estimated_chain_keeps_its_discount_and_stays_sparse():
    mrp = td.estimate_mrp(td.Transition([5, 5], [1, 1], 0.999999, [5, 5]), 10**6)
    assert_allclose(mrp.complement, 1e-6, rtol=1e-6)
    assert sum(leaf.nbytes for leaf in jax.tree.leaves(mrp)) < 60 * 10**6  # a few float64 numbers a state


@pytest.mark.parametrize("seed", range(5))
def test_fixed_points_of_random_chains(x64, seed):
    rng = np.random.default_rng(seed)
    chain, reward, discount, decay = (
        rng.dirichlet(np.ones(6), 6),
        rng.normal(size=6),
        rng.random(6),
        [0, 1, 0.3, 0.6, 0.9][seed],
    )
    phi, shares = rng.normal(size=(6, 3)), rng.dirichlet(np.ones(6))
    moves = discount[:, None] * chain
    tests = phi.T * shares @ np.linalg.inv(np.eye(6) - decay * moves)
    expected = np.linalg.solve(tests @ (np.eye(6) - moves) @ phi, tests @ reward)
    mrp = mg.MRP(chain, reward, discount)
    assert_allclose(td.fixed_point(mrp, phi, decay, shares), expected, rtol=1e-9)
    # Of the solutions for repeated features, the shortest.
    assert_allclose(td.fixed_point(mrp, np.c_[phi, phi], decay, shares), np.tile(expected / 2, 2), rtol=1e-9)


def test_the_fixed_point_in_float32():
    assert_allclose(td.fixed_point(mg.MRP([[1]], [1], 0.9999), td.tabular(1)), 10_000, rtol=1e-6)
    ring = mg.MRP(np.roll(np.eye(1000), 1, axis=1), np.eye(1000)[0], 0.999)
    assert_allclose(td.fixed_point(ring, td.tabular(1000))[0], 1.581516, rtol=1e-6)
    with pytest.raises(ValueError, match=r"use mg\.evaluate"):
        td.fixed_point(problems.random_walk(50_000), td.tabular(50_000))


def test_curves_under_jit_vmap_and_grad():
    history, target = np.array([[[4.0, 1]], [[4, 9]]]), np.array([1.0, 1])

    @jax.jit
    @jax.vmap
    def curves(history):
        errors = td.rms_error(history, target, [3, 1])
        return (
            td.bias(history, target),
            errors,
            td.confidence_band(errors),
            jax.grad(lambda h: td.bias(h, target)[0])(history),
        )

    bias, errors, band, slope = jax.tree.map(lambda leaf: leaf[0], curves(history[None]))
    expected = np.sqrt([27 / 4, 91 / 4])
    assert_allclose(bias, [5])
    assert_allclose(errors[:, 0], expected, rtol=1e-6)
    assert_allclose(
        np.ravel(band), expected.mean() + np.array([0, -1, 1]) * 1.959964 * np.ptp(expected) / 2, rtol=1e-5
    )
    assert_allclose(slope[0, 0], [0.3, 0.4], rtol=1e-6)


def test_an_estimated_chain_keeps_a_rare_ending():
    count = 400_000
    discounts, zeros = np.where(np.arange(count) % 200_000, 0.99999, 0), np.zeros(count, int)
    mrp = td.estimate_mrp(td.Transition(zeros, np.ones(count), discounts, zeros), 1)
    assert_allclose(mg.evaluate(mrp).value, 1 / (1 - discounts.mean()), rtol=1e-5)


def test_the_fixed_point_does_not_depend_on_the_scale_of_features(x64):
    mrp, states = problems.random_walk(1000), np.arange(1000.0)[:, None]
    raw, scaled = (basis ** np.arange(5) for basis in (states, states / 1000))
    expected = scaled @ td.fixed_point(mrp, scaled)
    assert_allclose(raw @ td.fixed_point(mrp, raw), expected, atol=1e-6 * abs(expected).max())
    # Of the solutions for a feature and its triple, the shortest.
    single = td.fixed_point(mrp, states)
    assert_allclose(td.fixed_point(mrp, states * [1, 3]), single * np.array([0.1, 0.3]))


def test_a_tuple_of_dense_features_is_refused():
    with pytest.raises(ValueError, match="return an array"):
        td.function_features(lambda state: (1.0, state, state**2), 3)(2.0)


def test_levels_of_a_random_graph_stay_sparse():
    interpolators = td.build_interpolators(problems.garnet(2000))
    learner = td.SimultaneousMultigridTD(td.tabular(2000), interpolators)
    assert len(learner.levels(0).values) <= 30
    assert sizes_if_constants_are_kept(interpolators)[-1] == 1


def test_observations_that_float32_would_run_together_are_refused():
    times = 1.7e9 + np.arange(100.0)
    with pytest.raises(ValueError, match="Shift the observations"):
        td.Transition(times, np.zeros(100), 0.9, times + 1)
    with pytest.raises(ValueError, match="Shift the observations"):
        td.tile_coding(1.7e9, 1.7e9 + 100, tiles=10)
    shifted = td.Transition(times - 1.7e9, np.ones(100), 0.0, times - 1.7e9)
    learner = td.TD(td.tile_coding(0, 100, tiles=10, num_tilings=1), step_size=1.0)
    assert_allclose(td.replay(learner, shifted)[1][-1][:10], 1)
