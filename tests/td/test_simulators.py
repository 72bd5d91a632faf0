"""Simulators draw what their models say, and tell termination from truncation."""

import jax
import jax.extend
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal

import mgjax as mg
from mgjax import problems, td
from mgjax.td._loops.random import threefry


def test_threefry_is_jaxs():
    key, counts = jnp.array([123, 2**32 - 5], jnp.uint32), jnp.arange(64, dtype=jnp.uint32) * 77777777
    assert_array_equal(
        jnp.concatenate(threefry(key, counts[:32], counts[32:])), jax.extend.random.threefry_2x32(key, counts)
    )


@pytest.mark.parametrize("iid", [False, True])
def test_frequencies_match_a_random_chain(key, iid):
    rng = np.random.default_rng(1)
    chain = rng.dirichlet(np.ones(9), 9) * (
        rng.random((9, 9)) < np.linspace(0.1, 1, 9)[:, None]
    ) + 0.1 * np.roll(np.eye(9), 1, 1)
    chain /= chain.sum(axis=1, keepdims=True)
    rewards, discounts = rng.normal(size=(9, 9)), rng.random(9)
    mrp = mg.MRP(sp.coo_array(chain), rewards, discounts)
    assert_allclose(mrp.transition_reward.todense(), rewards * (chain > 0), rtol=1e-6)
    shares = np.linalg.matrix_power(chain, 1000)[0]
    assert_allclose(td.stationary_distribution(mrp), shares, rtol=1e-5)

    drawn = td.sample(key, td.simulator(mrp, iid), 400, 500)
    here, after = np.asarray(drawn.observation), np.asarray(drawn.next_observation)
    counts = np.bincount((9 * here + after).ravel(), minlength=81).reshape(9, 9)
    expected = here.size * shares[:, None] * chain
    assert (abs(counts - expected) <= 5 * np.sqrt(expected)).all()
    assert (abs(np.bincount(here[:, 0], minlength=9) - 500 * shares) <= 5 * np.sqrt(500 * shares)).all()
    assert_allclose(drawn.reward, rewards[here, after], rtol=1e-6)
    assert_allclose(drawn.discount, discounts[here], rtol=1e-6)
    assert (here[:, 1:] == after[:, :-1]).all() != iid
    assert (drawn.done == iid).all()


@pytest.mark.parametrize("size", [5000, 16])
def test_the_stationary_distribution_of_a_periodic_chain(size):
    expected = np.r_[1, np.full(size - 2, 2), 1] / (2 * size - 2)
    assert_allclose(td.stationary_distribution(problems.random_walk(size)), expected, rtol=1e-3)


SELF_LOOP = [[1]], [1], 0.9
CASES = {
    "two states": (([[0.6, 0.4], [0.4, 0.6]], [1, 0], 0.99), {}, [50.6234, 49.3766], 0.01),
    "no reward": (([[0.6, 0.4], [0.4, 0.6]], [0, 0], 0.99), {}, [0, 0], 0),
    "ends": ((np.eye(3, k=1), [0, 0, 1], 0.5, True), {}, [0.25, 0.5, 1], 1e-4),
    "stored twice": ((sp.coo_array(([0.5, 0.5], ([0, 0], [0, 0]))), [1], 0.9), {}, [10], 1e-3),
    "half ends": (([[0.5]], [1], 0.9, True), {}, [1.81818], 0.02),
    "absorbing goal": (([[0, 1], [0, 1]], [-1, 0], 1), {}, [-1, 0], 1e-3),
    "absorbing states that pay": ((np.eye(2), [1, 2], 0.9), {}, [10, 20], 1e-2),
    "truncated": (SELF_LOOP, {"max_episode_steps": 5}, [10], 1e-3),
}


@pytest.mark.parametrize("name", CASES)
def test_small_chains_through_a_learner(key, mode, name):
    model, options, expected, rtol = CASES[name]
    mrp = mg.MRP(*model)
    learner = td.SimultaneousMultigridTD(td.tabular(mrp.num_states), [np.ones((mrp.num_states, 1))])
    _, history = td.run(key, learner, td.simulator(mrp, **options), 200_000)
    assert_allclose(history[-1], expected, rtol=rtol, atol=rtol)


def test_a_traced_chain(key):
    def value(discount, stay):
        mrp = mg.MRP(jnp.array([[stay, 1 - stay], [1, 0]]), [1, 1], discount)
        return td.run(key, td.TD(td.tabular(2), 0.5), td.simulator(mrp, start=0), 2000)[1][-1, 0]

    values, slopes = jax.jit(jax.vmap(jax.value_and_grad(value)))(
        jnp.array([0.5, 0.9]), jnp.array([0.3, 0.6])
    )
    assert_allclose(values, [2, 10], rtol=1e-5)
    assert_allclose(slopes, [4, 100], rtol=1e-4)


def test_sampling_a_million_states_takes_memory_in_proportion():
    simulator = td.simulator(mg.MRP(sp.eye_array(10**6), np.ones(10**6), 0.9))
    assert sum(leaf.nbytes for leaf in jax.tree.leaves(simulator)) < 40 * 10**6


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (([[1]], [1], 1), {}, "State 0 has no finite value"),
        ((np.kron(np.eye(2), [[0, 1], [1, 0]]), [1, 2, 3, 4], 0.9), {}, "max_episode_steps"),
        (SELF_LOOP, {"start": 1}, "start must be a state below 1"),
        (SELF_LOOP, {"start": [0.5]}, "start must sum to 1"),
    ],
)
def test_chains_that_cannot_be_learned_are_refused(model, options, message):
    with pytest.raises(ValueError, match=message):
        td.simulator(mg.MRP(*model), **options)


@pytest.mark.parametrize(("terminates", "expected"), [(False, 10), (True, 1 / (1 - 0.9 * 0.8))])
def test_function_simulators_bootstrap_on_truncation_only(key, terminates, expected):
    def step(key, time):
        return 0, time + 1, 1, terminates & (time == 4), time == 4

    simulator = td.function_simulator(lambda key: (0, 0), step, 0.9)
    assert_allclose(td.run(key, td.LSTD(td.tabular(1)), simulator, 500, 2)[1], expected, rtol=1e-5)


def test_a_reset_never_leaks_into_a_bootstrap_or_a_trace(key):
    """State 0 leads to 1, which is truncated on its way to 2. State 2 is worth 7 and never updated."""
    simulator = td.function_simulator(
        lambda key: (0, 0), lambda key, s: (s + 1, s + 1, 1.0, False, s == 1), 0.5
    )
    learner = td.TD(td.tabular(3), 0.5, 0.9)
    run = jax.jit(lambda key: td.run(key, learner, simulator, 200, state=learner.init([0, 0, 7]))[1])
    assert_allclose(run(key)[-1], [3.25, 4.5, 7], rtol=1e-6)


def test_gymnax_termination_and_truncation(key):
    gymnax = pytest.importorskip("gymnax")
    env, params = gymnax.make("MountainCar-v0")
    params = params.replace(max_steps_in_episode=118)
    simulator = td.gymnax_simulator(env, lambda key, observation: 2 * (observation[1] >= 0), 0.99, params)
    drawn = jax.tree.map(np.asarray, jax.jit(lambda key: td.sample(key, simulator, 3000))(key))
    at_goal = drawn.next_observation[:, 0] >= params.goal_position
    assert_array_equal(drawn.discount == 0, at_goal)
    lengths = np.diff(np.flatnonzero(np.r_[True, drawn.done]))
    truncated = ~at_goal[drawn.done]
    assert truncated.any()
    assert not truncated.all()
    assert (lengths[truncated] == 118).all()
    assert abs(drawn.next_observation - drawn.observation)[:, 0].max() <= params.max_speed + 1e-6
    assert (drawn.observation[1:, 1][drawn.done[:-1]] == 0).all()


# 0 → 1 → the goal 2; 3 pays for ever; 4 → 5 ⇄ 6, which pay nothing.
GOALS = sp.coo_array((np.ones(7), (range(7), [1, 2, 2, 3, 5, 6, 5]))), np.array([-1, -1, 0, 1, 2, 0, 0.0])


@pytest.mark.parametrize("traced", ["reward", "model"])
def test_a_traced_chain_ends_its_episodes_where_a_concrete_one_does(key, traced):
    mrp = mg.MRP(*GOALS, 0.9)

    def sample(model):
        model = mrp.replace(reward=model.reward) if traced == "reward" else model
        return td.sample(key, td.simulator(model, start=np.full(7, 1 / 7)), 100)

    assert set(sample(mrp).observation.tolist()) == set(range(7))
    jax.tree.map(assert_allclose, jax.jit(sample)(mrp), sample(mrp))


def test_a_traced_chain_with_an_infinite_value_or_no_known_start_is_reported(key):
    def diverged(reward, **options):
        simulator = td.simulator(mg.MRP(GOALS[0], reward, 1), **options)
        return td.run(key, td.TD(td.tabular(7), 0.1), simulator, 100, throw=False)[0].diverged

    rewards = np.array([GOALS[1], GOALS[1] * (np.arange(7) != 3)])
    flags = jax.vmap(lambda reward: diverged(reward, start=np.full(7, 1 / 7)))(rewards)
    assert_array_equal(flags, [True, False])
    with pytest.raises(TypeError, match="pass start="):
        jax.jit(diverged)(GOALS[1])
