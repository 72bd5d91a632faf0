"""Models from functions, stored and in blocks, against matrices that are built independently."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import softmax

import mgjax as mg
from mgjax import td
from tests.functions.worlds import WORLDS, optimum

DISCOUNT = 0.9


@pytest.fixture(params=WORLDS)
def world(request):
    return WORLDS[request.param]


def test_the_matrix_is_the_one_built_in_numpy(world, mode):
    mdp = world.build(world.params, DISCOUNT)
    transition, reward = world.matrices(world.params, mdp)
    tolerance = 1e-6 if mode == "float32" else 1e-14
    assert isinstance(mdp, mg.MDP) and not mdp.estimated
    assert_allclose(mdp.to_scipy().toarray().reshape(transition.shape), transition, atol=tolerance)
    assert_allclose(mdp.reward, reward, atol=tolerance)
    assert_allclose(mdp.termination, 1 - transition.sum(axis=2), atol=tolerance)


def test_control_and_evaluation(world, storage, x64):
    mdp = world.build(world.params, DISCOUNT)
    transition, reward = world.matrices(world.params, mdp)
    value, quality = optimum(transition, reward, DISCOUNT)
    for options in {}, {"evaluation": "exact"}, {"evaluation": 5}, {"state_rtol": None}:
        best = mg.policy_iteration(mdp, **options)
        assert (abs(best.value - value) <= best.state_bounds + 1e-13).all()
        assert_array_equal(best.policy, quality.argmax(axis=1))
    assert_allclose(mg.value_iteration(mdp).value, value, atol=1e-6 * abs(value).max())
    assert_allclose(mg.evaluate(mdp.under(best.policy)).value, value, rtol=1e-6)
    assert_allclose(mg.action_values(mdp, value), quality, rtol=1e-12)
    assert_array_equal(mg.greedy_policy(mdp, value), best.policy)
    assert_array_equal(mdp.allowed, reward > -np.inf)

    value, quality = optimum(transition, reward, DISCOUNT, 0.3)
    soft = mg.policy_iteration(mdp, temperature=0.3)
    assert (abs(soft.value - value) <= soft.state_bounds + 1e-13).all()
    assert_allclose(soft.policy, softmax(quality / 0.3, axis=1), atol=1e-5)
    assert_allclose(mg.greedy_policy(mdp, value, temperature=0.3), soft.policy, atol=1e-5)
    assert_allclose(
        mdp.under(soft.policy).to_scipy().toarray(),
        np.einsum("sa,sat->st", soft.policy, transition),
        atol=1e-12,
    )


def objective(value, policy):
    return value.sum() + (0 if policy is None else 10 * policy[:, 1].sum())


def finite_differences(world, mdp, temperature):
    def at(point):
        value, quality = optimum(*world.matrices(point[:3], mdp), point[3], temperature)
        return objective(value, temperature and softmax(quality / temperature, axis=1))

    point = np.append(world.params, DISCOUNT)
    return [(at(point + step) - at(point - step)) / 2e-6 for step in 1e-6 * np.eye(4)]


def gradient_of(mdp, temperature):
    def at(point):
        best = mg.policy_iteration(mdp.replace(params=point[:3], discount=point[3]), temperature=temperature)
        return objective(best.value, temperature and best.policy)

    return jax.grad(at)


@pytest.mark.parametrize("temperature", [None, 0.3])
def test_gradients_match_finite_differences(world, storage, temperature):
    mdp = world.build(world.params, DISCOUNT)
    gradient = gradient_of(mdp, temperature)(jnp.append(world.params, DISCOUNT))
    assert_allclose(gradient, finite_differences(world, mdp, temperature), rtol=3e-4)


def test_gradients_under_jit(world, x64):
    mdp = world.build(world.params, DISCOUNT)
    gradient = jax.jit(gradient_of(mdp, 0.3))(jnp.append(world.params, DISCOUNT))
    assert_allclose(gradient, finite_differences(world, mdp, 0.3), rtol=1e-5)


def test_a_second_derivative_in_blocks(in_blocks, x64):
    world = WORLDS["lattice"]
    gradient, point = (
        gradient_of(world.build(world.params, DISCOUNT), 0.3),
        jnp.append(world.params, DISCOUNT),
    )
    step = 1e-5 * np.array([1, 2, -1, 0.1])
    expected = (gradient(point + step) - gradient(point - step)) / 2
    assert_allclose(jax.grad(lambda point: gradient(point) @ step)(point), expected, rtol=1e-4)


def test_a_model_is_a_pytree_and_its_function_may_close_over_a_tracer(in_blocks):
    def corridor(slip):
        def step(state, action, params):
            return (
                jnp.stack([state + 1, state]),
                jnp.array([1 - slip, slip]),
                params,
                (state == 4) & (jnp.arange(2) == 0),
            )

        return mg.MDP.from_function(step, mg.Lattice(5), 1, 1, params=-1.0)

    def first_value(mdp):
        return mg.evaluate(mdp.under(np.zeros(5, int))).value[0]

    assert jax.grad(lambda slip: first_value(corridor(slip)))(0.0) == pytest.approx(-5)
    assert_allclose(
        jax.jit(jax.vmap(lambda slip: first_value(corridor(slip))))(jnp.array([0.5, 0.75])), [-10, -20]
    )
    assert jax.jit(first_value)(corridor(0.5).replace(params=3)) == pytest.approx(30)


def test_a_traced_graph_is_coarsened_as_the_concrete_one_is():
    def drift(state, action, speed):
        return (
            state + speed * jnp.array([[1, 0.3], [-0.8, 0.1], [0, -0.5]]),
            1 / 3,
            state[0] * state[1],
            False,
        )

    mdp, policy = mg.MDP.from_function(drift, mg.Grid(0, 1, (70, 70)), 1, 0.999, 0.01), np.zeros(4900, int)
    solution = jax.jit(lambda speed: mg.evaluate(mdp.replace(params=speed).under(policy)))(0.012)
    assert solution.method == "multigrid"
    assert_allclose(solution.value, mg.evaluate(mdp.replace(params=0.012).under(policy)).value, rtol=1e-4)


@pytest.mark.parametrize("cost", [0, 1])
def test_states_far_from_the_goal_are_right_in_blocks(in_blocks, cost):
    """A reward at the end of a corridor, or a cost on each step."""

    def step(state, action, params):
        after = jnp.maximum(state + 2 * action - 1, 0)
        return after, 1.0, -1.0 if cost else after == 250, after == 250

    best = mg.policy_iteration(mg.MDP.from_function(step, mg.Lattice(250), 2, 0.9))
    powers = 0.9 ** np.arange(250.0)
    expected = -np.cumsum(powers)[::-1] if cost else powers[::-1]
    assert (best.policy == 1).all() and (abs(np.float64(best.value) - expected) <= best.state_bounds).all()
    assert (best.state_bounds <= 1e-3 * abs(expected)).all()


@pytest.mark.parametrize("seed", range(4))
def test_random_models_in_blocks_match_stored_ones(in_blocks, seed):
    rng, size = np.random.default_rng(seed), 60

    def lookup(state, action, tables):
        return tuple(table[state[0], action] for table in tables)

    mdp = None
    for _ in range(10):
        targets = (np.arange(size)[:, None, None] + rng.integers(-1, 3, (size, 3, 2))).clip(0, size - 1)
        chances = rng.integers(0, 9, (size, 3, 1)) / 8 * [1, -1] + [0, 1]
        rewards = np.float32(rng.normal(size=(size, 3, 1)) * 10.0 ** rng.integers(-12, 3, (size, 1, 1)))
        rewards = rewards * (rng.random((size, 1, 1)) < rng.choice([0.05, 1]))
        rewards = (abs if seed % 2 else np.asarray)(rewards)
        tables, discount = (
            (targets, chances, rewards, rng.random(targets.shape) < 0.02),
            rng.choice([0.3, 0.9, 0.99999]),
        )
        mdp = mdp or mg.MDP.from_function(lookup, mg.Lattice(size), 3, 0.5, tables)
        best = mg.policy_iteration(mdp.replace(params=tables, discount=discount))
        dense = (np.eye(size)[targets] * (chances * ~tables[3])[..., None]).sum(axis=2)
        with jax.enable_x64(True):
            stored = mg.MDP(dense, rewards[..., 0], discount, substochastic=True)
            for expected in mg.policy_iteration(stored), mg.evaluate(stored.under(best.policy)):
                assert (abs(best.value - expected.value) <= best.state_bounds + expected.state_bounds).all()


def test_many_outcomes_with_few_targets_are_merged_and_stored():
    def step(state, action, params):
        return (state + action * (jnp.arange(6000) % 3)) % 200, 1 / 6000, state * 1.0, False

    mdp = mg.MDP.from_function(step, mg.Lattice(200), 4, 0.9)
    expected = [
        sum(np.roll(np.eye(200), action * jump, axis=1) for jump in range(3)) / 3 for action in range(4)
    ]
    assert not mdp.is_large
    assert_allclose(mdp.to_scipy().toarray(), np.stack(expected, axis=1).reshape(800, 200), atol=1e-12)


def test_discount_one_simulators_and_replacing_the_reward():
    world = WORLDS["reachable"]
    mdp = world.build(world.params, 1)
    transition, reward = world.matrices(world.params, mdp)
    best = mg.policy_iteration(mdp)
    assert_allclose(best.value, optimum(transition, reward, 1)[0], rtol=1e-5)
    steps = td.sample(jax.random.key(0), td.simulator(mdp.under(best.policy)), 500)
    chances = transition[steps.observation, best.policy[steps.observation], steps.next_observation]
    assert ((chances > 0) | steps.done).all() and steps.done.any()
    assert_allclose(mg.policy_iteration(mdp.replace(reward=2 * reward)).value, 2 * best.value, rtol=1e-5)


def test_progress_and_callback_in_blocks(in_blocks, capsys):
    seen, world = [], WORLDS["grid"]
    best = mg.policy_iteration(
        world.build(world.params, DISCOUNT), progress=True, callback=lambda value, _: seen.append(value)
    )
    assert len(seen) == best.num_iterations and "iteration" in capsys.readouterr().err
    assert_allclose(seen[-1], best.value, rtol=1e-6)
