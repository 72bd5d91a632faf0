"""Multigrid Q-learning."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import mgjax as mg
from mgjax import problems, td


def optimal_table(mdp):
    moves, table = mdp.to_scipy(), np.zeros(mdp.reward.shape)
    for _ in range(300):
        table = np.asarray(mdp.reward) + float(mdp.discount) * (moves @ table.max(axis=1)).reshape(
            table.shape
        )
    return table


def test_each_level_of_the_corridor_has_the_fine_optimal_values():
    models, _ = problems.corridor_levels(16, 3)
    for level, model in enumerate(models):
        assert_allclose(optimal_table(model)[:, 1], 0.9 ** np.arange(15, -1, -(2**level)), rtol=1e-6)


@pytest.mark.parametrize("rescale", [False, True])
def test_matches_a_plain_loop(x64, rescale):
    models, interpolators = problems.corridor_levels(8, 2)
    rng = np.random.default_rng(0)
    table = rng.random((8, 2))
    learner = td.MultigridQ(models, interpolators, 0.3, 0.6, phase_steps=20, rescale=rescale)
    state = learner.init(table)
    states = np.r_[2 * rng.integers(4, size=(20, 2)), rng.integers(8, size=(30, 2))]
    actions, rewards, discounts = rng.integers(2, size=50), rng.random(50), 0.9 * (rng.random(50) > 0.1)

    def scale_gaps(table, factor):
        best = table.max(axis=1, keepdims=True)
        return best + (table - best) * (factor if rescale else 1)

    table[::2], trace = scale_gaps(table[::2], 1.9), np.zeros((8, 2))
    for t, (here, after) in enumerate(states):
        if t == 20:
            table, trace = np.asarray(interpolators[0].todense()) @ scale_gaps(table[::2], 1 / 1.9), 0 * trace
        trace[here, actions[t]] += 1
        table += 0.3 * trace * (rewards[t] + discounts[t] * table[after].max() - table[here, actions[t]])
        trace *= 0.6 * discounts[t]
    transitions = td.Transition(states[:, 0], rewards, discounts, states[:, 1], action=actions)
    state, _ = jax.lax.scan(lambda *step: (learner.update(*step), None), state, transitions)
    assert_allclose(learner.weights(state), table.ravel(), rtol=1e-10)


def test_the_grid_world_converges_and_beats_one_level(key):
    models, interpolators = problems.grid_world_levels(9, 3)
    optimal, errors = optimal_table(models[0]).ravel(), []
    for learner in td.MultigridQ(models, interpolators, 1.0), td.MultigridQ(models[0], [], 1.0):
        errors.append(
            td.rms_error(td.run(key, learner, learner.simulator, 40_000, 8, 1000)[1], optimal).mean(axis=0)
        )
    assert errors[0][0] < errors[1][0] / 3
    assert max(errors[0][-1], errors[1][-1]) < 1e-5


def test_boltzmann_exploration_and_forbidden_actions(key):
    """In a bandit with step 1/n on a known table, each action is taken in proportion to exp(Q / T)."""
    mdp = mg.MDP(np.zeros((1, 3, 1)), [[-1, 1, -np.inf]], 0.9, substochastic=True)

    def visits(temperature):
        learner = td.MultigridQ(mdp, [], 0.5, temperature=temperature)
        paid = td.run_episodes(
            key, learner, td.simulator(mdp), 20_000, state=learner.init([-1, 1, -np.inf])
        ).returns
        return jnp.array([(paid == -1).mean(), (paid == 1).mean(), (abs(paid) != 1).mean()])

    chance = 1 / (1 + np.exp([2, 4]))
    assert_allclose(
        jax.jit(jax.vmap(visits))(jnp.array([1, 0.5])), np.c_[chance, 1 - chance, 0 * chance], atol=0.01
    )


def test_a_legal_loop_beside_a_forbidden_action_and_a_sweep(key):
    mdp = mg.MDP([[[1], [0]]], [[-1, 0]], 0.9, allowed=[[True, False]])

    def table(step_size):
        learner = td.MultigridQ(mdp, [], step_size)
        return td.run(key, learner, learner.simulator, 1000)[1][-1]

    assert_allclose(jax.jit(jax.vmap(table))(jnp.array([0.5, 1])), [[-10, -np.inf]] * 2, rtol=1e-6)


def test_models_must_fit_the_interpolators():
    models, interpolators = problems.corridor_levels()
    with pytest.raises(ValueError, match="the interpolators need"):
        td.MultigridQ(models[:2], interpolators, 0.5)
    with pytest.raises(ValueError, match="2 coarse levels"):
        td.MultigridQ(models, interpolators, 0.5, phase_steps=[1, 2, 3])
    with pytest.raises(ValueError, match="on its own simulator"):
        td.run(jax.random.key(0), td.MultigridQ(models, interpolators, 0.5), td.simulator(models[0]), 10)


@pytest.mark.parametrize(
    ("successors", "reward", "discount", "expected"),
    [([1, 2, 2], [-1, -1, 0], 1, [-2, -1, 0]), ([1, 2, 3, 2], [1, 1, 1, 1], 0.9, [10] * 4)],
    ids=["a goal that pays nothing", "a loop that pays"],
)
def test_states_that_are_never_left_do_not_hold_or_shift_it(key, successors, reward, discount, expected):
    size = len(reward)
    learner = td.MultigridQ(mg.MDP(np.eye(size)[successors, None], reward, discount), [], 1.0)
    _, tables = td.run(key, learner, learner.simulator, 2000, state=learner.init(np.full(size, 5)))
    assert_allclose(tables[-1], expected, atol=1e-4)


def test_it_replays_recorded_actions():
    learner = td.MultigridQ(problems.corridor_levels(2, 1)[0], [], 1.0)
    recorded = td.Transition([1, 0], [1, 0], [0, 0.9], [1, 1], action=[1, 1])
    assert_allclose(td.replay(learner, recorded)[1], [[0, 0.9, 0, 1]])
    with pytest.raises(ValueError, match="action must be a whole number from 0 to 1"):
        td.replay(learner, td.Transition([1], [1], 0.9, [1], action=[2]))
