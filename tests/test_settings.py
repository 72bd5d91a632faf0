"""JAX's meshes, kinds of key and checking modes change no result."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import mgjax as mg
from mgjax import problems, td

MESHES = """
import jax
jax.config.update("jax_num_cpu_devices", 2)
jax.config.update("jax_disable_most_optimizations", True)
import numpy as np
import mgjax as mg
from mgjax import problems, td

walk, key, mesh = problems.random_walk(8, 0.9), jax.random.key(0), jax.make_mesh((2,), ("batch",))
simulator, split = td.simulator(walk), jax.P("batch")
learn = lambda step, **options: td.run(key, td.TD(td.tabular(8), step), simulator, 64, 3, **options)[1]
solve = lambda scale: mg.evaluate(walk.replace(reward=scale * walk.reward)).value
numbers = np.array([0.1, 0.2, 0.3, 0.4], np.float32)
sharded = jax.device_put(numbers, jax.NamedSharding(mesh, split))
for function in solve, learn:
    expected, batched = [function(number) for number in numbers], jax.vmap(function)
    for whole in batched, jax.shard_map(batched, mesh=mesh, in_specs=split, out_specs=split):
        found = jax.jit(whole)(sharded)
        assert not found.sharding.is_fully_replicated
        np.testing.assert_allclose(found, expected, rtol=1e-5)
with jax.set_mesh(mesh):
    for found in np.asarray(jax.jit(jax.vmap(learn))(sharded))[0], learn(0.1, devices=jax.devices()):
        np.testing.assert_allclose(np.asarray(found), np.asarray(expected[0]), rtol=1e-5)
    td.run(key, td.TD(td.tabular(8), 0.1), simulator, 20_000, 4)
"""


def test_explicit_meshes_and_shard_map():
    finished = subprocess.run([sys.executable, "-c", MESHES], capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr


@pytest.mark.parametrize(
    ("kind", "partitionable"), [("rbg", True), ("unsafe_rbg", True), ("threefry2x32", False)]
)
def test_a_seed_does_not_depend_on_the_threads_for_any_kind_of_key(kind, partitionable):
    noise = td.function_simulator(
        lambda key: (0, 0), lambda key, _: (0, 0, jax.random.uniform(key), False, False), 0
    )
    job = jax.random.key(0, impl=kind), td.TD(td.tabular(1), 0.5), noise
    with jax.threefry_partitionable(partitionable):
        many, few = td.run(*job, 15_000, 4)[1], td.sample(job[0], noise, 15_000, 5).reward[:4, -30:]
    assert_allclose(many[:, 0, 0], few @ 0.5 ** np.arange(30, 0, -1), rtol=1e-5)


@pytest.fixture
def checking():
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"), jax.debug_nans(True):
        yield


def test_planning_with_no_reward_under_every_checking_mode(checking):
    maze = problems.slippery_maze(3, 0.9).replace(reward=np.zeros(9))
    slope = jax.jit(jax.grad(lambda logits: mg.evaluate(maze.under(jax.nn.softmax(logits))).value.sum()))
    assert_array_equal(slope(jnp.zeros((9, 4))), 0)
    assert_array_equal(jax.jit(mg.value_iteration)(maze).value, 0)

    def value(pay):
        stay = mg.MDP.from_function(
            lambda state, _, pay: (state, 1.0, pay, False), mg.Lattice(2), 2, 0.9, pay
        )
        return mg.policy_iteration(stay).value[0]

    assert_allclose(jax.value_and_grad(value)(0.0), [0, 10], rtol=1e-5)


def test_learning_with_no_reward_under_every_checking_mode(key, checking):
    maze, features = problems.slippery_maze(3, 0.9).replace(reward=np.zeros(9)), td.tabular(9)
    levels, simulator = td.grid_interpolators((3, 3)), td.simulator(maze, policy=np.full((9, 4), 0.25))
    learner = td.SimultaneousMultigridTD(features, levels)
    history = td.run(key, learner, simulator, 64, 2)[1]
    assert_array_equal(td.confidence_band(td.rms_error(features.values(history), np.zeros(9))), 0)
    acting, steps = td.QLearning(features, 4, None, levels, 0.5), td.sample(key, simulator, 2)
    states = jax.vmap(acting.update, (None, 0))(acting.init(), steps)
    assert_array_equal(acting.action_values(acting.weights(states)), 0)


def test_a_hierarchys_operators_can_be_read_under_jit():
    hierarchy = mg.build_hierarchy(problems.random_walk(40), mg.RugeStuben(), max_levels=2)
    expected = hierarchy.operators[1].todense()
    assert_allclose(jax.jit(lambda: hierarchy.operators[1].todense())(), expected)
    assert_allclose(jax.jit(lambda given: given.operators[1].todense())(hierarchy), expected)
