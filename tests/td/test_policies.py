"""Simulators with actions: real rewards, the policy's frequencies and the importance ratio."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import mgjax as mg
from mgjax import td
from mgjax._models.functions import model as function_model


def sample(simulator, num_steps=40_000):
    return jax.tree.map(np.asarray, td.sample(jax.random.key(0), simulator, num_steps))


@pytest.mark.parametrize("form", ["policy", "chain", "traced"])
def test_frozen_lake_pays_0_or_1(mode, form):
    """In state 62 one action can end the episode in a hole, for 0, or at the goal, for 1."""
    env = pytest.importorskip("gymnasium").make("FrozenLake8x8-v1")
    lake, uniform = mg.MDP.from_gymnasium(env, 0.9), np.full((64, 4), 0.25)

    def draw(lake):
        options = {"start": 62, "iid": True}
        if form == "chain":
            return td.sample(
                jax.random.key(0), td.simulator(lake.under(uniform).replace(discount=1), **options), 9999
            )
        return td.sample(jax.random.key(0), td.simulator(lake, policy=uniform, **options), 9999)

    drawn = (jax.jit(draw) if form == "traced" else draw)(lake)
    assert set(drawn.reward.tolist()) == {0, 1}
    assert_allclose([drawn.reward.mean(), (drawn.discount == 0).mean()], [0.25, 0.5], atol=0.02)


MOVES = np.array([[[0.5, 0.5], [0.1, 0.9]], [[1, 0], [0.3, 0.7]]])
REWARDS = np.arange(8.0).reshape(2, 2, 2)
BEHAVIOUR, TARGET = np.array([[0.25, 0.75], [0.6, 0.4]]), np.array([[1, 0], [0.3, 0.7]])


def outcomes(state, action, params):
    return jnp.arange(2), jnp.asarray(MOVES)[state[0], action], jnp.asarray(REWARDS)[state[0], action], False


def step(key, state, action):
    after = (jax.random.uniform(key) >= jnp.asarray(MOVES)[state, action, 0]).astype(int)
    return after, after, jnp.asarray(REWARDS)[state, action, after], False, False


def simulator_of(kind, monkeypatch, **policies):
    if kind == "steps":
        return td.function_simulator(lambda key: (0, 0), step, 0.5, **policies)
    if kind == "matrix":
        return td.simulator(mg.MDP(MOVES, REWARDS, 0.5), **policies)
    mdp = mg.MDP.from_function(outcomes, mg.Lattice(2), 2, 0.5)
    if kind == "large":
        monkeypatch.setattr(function_model, "SMALL_MODEL", 0)
    return td.simulator(mdp, **policies)


KINDS = ["matrix", "function", "large", "steps"]


@pytest.mark.parametrize("kind", KINDS)
def test_actions_outcomes_rewards_and_ratios(kind, monkeypatch):
    drawn = sample(simulator_of(kind, monkeypatch, policy=BEHAVIOUR, target=TARGET))
    here, action, after = drawn.observation, drawn.action, drawn.next_observation
    counts = np.bincount(4 * here + 2 * action + after, minlength=8).reshape(2, 2, 2)
    assert_allclose(counts / counts.sum(axis=(1, 2), keepdims=True), BEHAVIOUR[..., None] * MOVES, atol=0.012)
    assert_array_equal(drawn.reward, REWARDS[here, action, after])
    assert_allclose(drawn.ratio, (TARGET / BEHAVIOUR)[here, action], rtol=1e-6)
    assert_array_equal(drawn.next_action[:-1], action[1:])
    assert_array_equal(after[:-1], here[1:])


@pytest.mark.parametrize("kind", KINDS)
def test_the_learner_acts(key, kind, monkeypatch):
    optimal = (
        MOVES * (REWARDS + 0.5 * np.asarray(mg.policy_iteration(mg.MDP(MOVES, REWARDS, 0.5)).value))
    ).sum(axis=2)
    learner = td.QLearning(td.tabular(2), 2, epsilon=0.5)
    weights = td.run(key, learner, simulator_of(kind, monkeypatch), 20_000, 4)[1][:, -1]
    assert_allclose(learner.action_values(weights).mean(axis=0), optimal, atol=0.3)


@pytest.mark.parametrize("large", [False, True])
def test_chance_pays_its_own_rewards_and_forbidden_actions_are_marked(large, monkeypatch):
    def move(state, action, params):
        return state, 1.0, jnp.where(action > state[0], -np.inf, 10.0 * action), False

    def then(state, params):
        return jnp.array([0.25, 0]), jnp.array([0.8, 0.2]), jnp.array([1, 2]), jnp.array([False, True])

    mdp = mg.MDP.from_function(move, mg.Grid(0, 1, 2), 2, 0.5, then=then)
    monkeypatch.setattr(function_model, "SMALL_MODEL", 0 if large else 100)
    drawn = sample(td.simulator(mdp, policy=[0, 1], start=1))
    assert_array_equal(drawn.reward, 10 * drawn.observation + 1 + drawn.done)
    assert_array_equal(drawn.allowed[:, 1], drawn.observation)
    assert_allclose([drawn.done.mean(), drawn.next_observation[~drawn.done].mean()], [0.2, 0.25], atol=0.01)


def test_a_traced_target_has_a_derivative(key):
    def value(chance):
        target = jnp.array([[1 - chance, chance]])
        simulator = td.simulator(mg.MDP([[[1], [1]]], [[0, 1]], 0.5), policy=[[0.5, 0.5]], target=target)
        return td.run(key, td.LSTD(td.tabular(1)), simulator, 20_000)[1][-1, 0]

    assert_allclose(jax.jit(jax.value_and_grad(value))(0.3), [0.6, 2], rtol=0.03)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"policy": [0, 0], "target": TARGET}, "target takes an action that policy never does.*state 1"),
        ({"target": TARGET}, "pass policy= too"),
        ({"policy": 2 * BEHAVIOUR}, "sums to 2"),
        ({"iid": BEHAVIOUR}, "policy="),
    ],
)
def test_bad_policies_are_refused(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        td.simulator(mg.MDP(MOVES, REWARDS, 0.5), **options)


def test_bad_policies_of_an_environment_are_reported(key):
    with pytest.raises(TypeError, match="needs probabilities"):
        simulator_of("steps", None, policy=lambda key, observation: 0, target=TARGET)
    for policies in {"policy": lambda _: jnp.array([2, 3])}, {"policy": [1, 0], "target": [0.5, 0.5]}:
        with pytest.raises(RuntimeError, match="policies give probabilities"):
            td.run(key, td.TD(td.tabular(2), 0.1), simulator_of("steps", None, **policies), 10)


@pytest.mark.parametrize("legacy", [False, True])
def test_gymnax_with_a_target_and_with_the_learner_acting(key, legacy):
    gymnax = pytest.importorskip("gymnax")
    env, _ = gymnax.make("MountainCar-v0")
    env = pytest.importorskip("gymnax.wrappers").LegacyStepAPIWrapper(env) if legacy else env
    policies = {"policy": [0.25, 0.25, 0.5], "target": lambda observation: jnp.array([0, 0, 1])}
    drawn = sample(td.gymnax_simulator(env, discount=1, **policies), 400)
    assert_array_equal(drawn.ratio, 2 * (drawn.action == 2))
    assert_array_equal(np.flatnonzero(drawn.done), [199, 399])
    if not legacy:
        tiles = td.tile_coding([-1.2, -0.07], [0.6, 0.07])
        learner = td.Sarsa(tiles, 3, interpolators=td.grid_interpolators(tiles), epsilon=0)
        lengths = td.run_episodes(key, learner, td.gymnax_simulator(env, discount=1), 200, 2).lengths
        assert lengths[:, 0].min() == 200 and lengths[:, -20:].mean() < 170


def test_a_policys_chain_forgets_its_model_once_its_numbers_are_replaced():
    chain = mg.MDP(MOVES, REWARDS, 0.5).under([0, 1])
    repaid = sample(td.simulator(chain.replace(reward=[10, 20])), 100)
    assert_array_equal(repaid.reward, 10 + 10 * repaid.observation)
    swapped = sample(td.simulator(chain.replace(transition=[[0, 1], [1, 0]])), 100)
    assert_array_equal(swapped.next_observation, 1 - swapped.observation)
