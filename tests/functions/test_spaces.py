import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.interpolate import RegularGridInterpolator

import mgjax as mg


@pytest.fixture(params=["eager", "jit"])
def call(request):
    return jax.jit if request.param == "jit" else lambda function: function


def test_a_lattice_is_in_c_order(call):
    space = mg.Lattice((2, 3, 4))
    assert_array_equal(space.states, list(itertools.product(range(2), range(3), range(4))))
    assert_array_equal(call(space.index)(space.states), np.arange(24))
    assert call(space.interpolate)(np.arange(24), np.array([1, 0, 2])) == 14


def test_a_state_outside_the_space():
    space = mg.Lattice((2, 3))
    with pytest.raises(ValueError, match=r"\[0, 3\] is not in Lattice"):
        space.index([[0, 1], [0, 3]])
    assert jax.jit(space.index)(np.array([0, 3])) == -1
    assert np.isnan(jax.jit(space.interpolate)(np.ones(6), np.array([0, 3])))


def test_a_grid_interpolates_as_scipy_does(call):
    rng, low, high, shape = np.random.default_rng(0), [-1, 0, 2], [1, 5, 3], (3, 5, 4)
    grid, values, points = mg.Grid(low, high, shape), rng.normal(size=(60, 2)), rng.uniform(-2, 6, (200, 3))
    axes = list(map(np.linspace, low, high, shape))
    assert_allclose(grid.states, list(itertools.product(*axes)), rtol=1e-7)
    expected = RegularGridInterpolator(axes, values.reshape(*shape, 2))(points.clip(low, high))
    assert_allclose(call(grid.interpolate)(values, points), expected, atol=1e-5)
    distances = np.linalg.norm(points[:, None] - np.asarray(grid.states), axis=2)
    assert_array_equal(call(grid.index)(points), distances.argmin(axis=1))


def test_simplices_keep_the_mean_with_few_corners(call):
    grid = mg.Grid(0, 1, (3, 4, 5), interpolation="simplex")
    points = np.random.default_rng(0).random((100, 3)).round(1)  # with ties
    weights = call(grid.interpolate)(np.eye(60), points)
    assert (weights >= 0).all() and (np.count_nonzero(weights, axis=1) <= 4).all()
    assert_allclose(weights @ grid.states, points, atol=1e-6)


@pytest.mark.parametrize("periodic", [0, [0], [-2], (True, False)])
def test_a_periodic_axis_wraps(periodic):
    grid = mg.Grid([0, 0], [4, 4], (5, 5), periodic)
    assert_allclose(grid.interpolate(grid.states, [[5.5, 5.5], [-0.5, -0.5]]), [[1.5, 4], [3.5, 0]])


def test_rounding_does_not_leak_from_a_node():
    grid = mg.Grid(-0.3, 0.7, 31)
    mdp = mg.MDP.from_function(lambda state, action, _: (state + action / 30, 1, 0, False), grid, 2, 0.9)
    assert mdp.to_scipy().nnz == 62


def count_to_ten(state, action, params):
    return state + 2, 1.0, 0.0, state.ravel()[0] >= 8


@pytest.mark.parametrize("starts", [(0, 5), ([0, 5],), (0, 5, 0)])
def test_several_starts(starts):
    space = mg.MDP.from_function(count_to_ten, mg.Reachable(*starts), 1, 0.9).space
    assert_array_equal(space.states, [0, 5, 2, 7, 4, 9, 6, 8])


def test_starts_along_an_axis_and_mixed_dtypes(call, mode):
    def flip(state, action, params):
        place, sign, flags = state
        return (
            (jnp.minimum(jnp.stack([place[0] + 1, place[1]]), 2).reshape(2), -sign, ~flags),
            1.0,
            0.0,
            False,
        )

    starts = (
        np.array([[0, 0], [0, 1], [2, 2]], np.int8),
        np.array([0.0, 0.1, 0.0]),
        np.array([True, False, True]),
    )
    space = mg.MDP.from_function(flip, mg.Reachable(starts), 1, 0.9).space
    assert space.size == 10 and [leaf.dtype for leaf in space.states] == [np.int8, mode, bool]
    assert_array_equal(call(space.index)(space.states), np.arange(10))
    assert call(space.index)((np.array([0, 0]), -0.0, True)) == 0


def test_a_long_thin_space_is_found_whole():
    def walk(state, action, params):
        return jnp.clip(state + jnp.array([-1, 1]), -3000, 20_000), 0.5, 0.0, False

    space = mg.MDP.from_function(walk, mg.Reachable(0), 1, 0.9).space
    assert_array_equal(np.sort(space.states), np.arange(-3000, 20_001))


@pytest.mark.parametrize(
    "make, message",
    [
        (lambda: mg.Lattice((3, 0)), "whole numbers"),
        (lambda: mg.Lattice((2.5,)), "whole numbers"),
        (lambda: mg.Lattice((10**6, 10**6)), "int32"),
        (lambda: mg.Grid([0, 0], [1, 1, 1], 5), "each axis"),
        (lambda: mg.Grid(1, 0, 5), "low under high"),
        (lambda: mg.Grid(0, 1, 1), "at least 2"),
        (lambda: mg.Grid(0, 1, 5, periodic=[1]), "must list axes"),
        (lambda: mg.Reachable(0).states, "not been searched"),
    ],
)
def test_bad_spaces(make, message):
    with pytest.raises(ValueError, match=message):
        make()
