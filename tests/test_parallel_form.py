"""The form that a GPU runs, on a CPU and against the same references."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose
from scipy.sparse.linalg import spsolve

import mgjax as mg
from mgjax import problems, td
from mgjax._sparse import packing


def test_sums_by_group_take_no_more_room_than_their_entries():
    rng = np.random.default_rng(0)
    for labels in np.zeros(5000, int), rng.integers(900, size=5000), rng.zipf(1.5, 5000) % 1000:
        groups, entries = packing.group(labels, labels.max() + 2), rng.random((5000, 2)).astype(np.float32)
        expected = np.stack([np.bincount(labels, column, labels.max() + 2) for column in entries.T], axis=1)
        assert_allclose(
            jax.jit(lambda groups, entries: groups.sum(entries))(groups, entries), expected, rtol=1e-5
        )
        assert sum(stage.size for stage in groups.stages) < 15 * 5000


def hub(side):
    """State 0 can jump to every state, so its row overflows."""
    grid = problems.maze_walk(side).to_scipy().tolil()
    grid[0] = 1 / side**2
    return mg.MRP(grid, np.cos(np.arange(side**2)), 0.999)


@pytest.mark.parametrize("make", [lambda: hub(50), lambda: problems.clusters(2000)], ids=["hub", "clusters"])
def test_values_and_occupancy_match_a_sparse_solve(parallel_form, make):
    parallel_form()
    mrp = make()
    hierarchy, size = mg.build_hierarchy(mrp), mrp.num_states
    assert all(level.unrolled for level in hierarchy.levels)

    def objective(reward, complement):
        solution = mg.evaluate(mrp.replace(reward=reward, complement=complement), hierarchy, throw=False)
        return solution.value.mean(), solution

    visits, solution = jax.jit(jax.grad(objective, has_aux=True))(mrp.reward, 2.0**-10)
    matrix = sp.csc_array(sp.eye_array(size) - (1 - 2.0**-10) * mrp.to_scipy())
    assert solution.converged and solution.num_cycles < 40
    assert abs(solution.value - spsolve(matrix, np.asarray(mrp.reward, float))).max() <= solution.error_bound
    assert_allclose(visits, spsolve(matrix.T, np.full(size, 1 / size)), rtol=1e-3)


def test_value_iteration_stops_at_the_same_sweep(parallel_form):
    maze = problems.slippery_maze(5, 0.9)
    serial = mg.value_iteration(maze)
    parallel_form()
    strided = jax.jit(mg.value_iteration)(maze)
    assert strided.num_iterations == serial.num_iterations
    assert_allclose(strided.value, mg.policy_iteration(maze).value, atol=float(strided.error_bound) + 1e-6)


@pytest.mark.usefixtures("optimised")
def test_learners_agree_with_their_native_form(key, parallel_form):
    walk, rooms = td.simulator(problems.random_walk(16)), problems.slippery_rooms(5, 0.9)
    size, paper = rooms.num_states, td.MultigridQ(*problems.corridor_levels(), 0.5, 0.5, phase_steps=40)
    levels = td.build_interpolators(rooms.under(np.full((size, 4), 0.25)))
    jobs = [
        (td.SimultaneousMultigridTD(td.tabular(16), td.grid_interpolators(16, 3)), walk),
        (td.Sarsa(td.tabular(size), 4, interpolators=levels), td.simulator(rooms)),
        (paper, paper.simulator),
    ]
    native = [td.run(key, *job, 128, 3, 32)[1] for job in jobs]
    parallel_form()
    for job, expected in zip(jobs, native, strict=True):
        assert_allclose(td.run(key, *job, 128, 3, 32)[1], expected, rtol=1e-4, atol=1e-5)


def lowered(function, *arguments):
    return jax.jit(function).trace(*arguments).lower(lowering_platforms=("cuda",)).as_text()


def test_a_cycle_for_a_gpu_has_no_loop_no_branch_and_no_scatter():
    for mrp in hub(50), problems.garnet(3000):
        hierarchy = mg.build_hierarchy(mrp, platform="gpu")
        text = lowered(lambda residual: hierarchy.cycle(residual), mrp.reward)  # noqa: B023
        assert not re.search(r"stablehlo\.(while|case|scatter)", text)


def test_only_a_cpu_takes_a_batch_in_parts():
    maze = problems.slippery_maze(12, 0.9)
    solve = jax.vmap(lambda reward: mg.policy_iteration(maze.replace(reward=reward), throw=False).value)
    assert "tensor<2048x144x144x" in lowered(solve, jnp.zeros((2048, 144, 4)))
