"""Q-learning and Sarsa, the simulators that let them act, and runs by episodes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import mgjax as mg
from mgjax import problems, td


def plain_loop(transitions, steps, blocks, phi, start, sarsa, step_size, decay, replacing):
    """From `QLearning`'s docstring. Each of `blocks` interpolates from one level to the finest."""
    tables = [start.copy(), *(np.zeros((block.shape[1], 3)) for block in blocks[1:])]
    traces, visits = ([np.zeros_like(table) for table in tables] for _ in range(2))
    actions, low, high = zip(transitions.action, transitions.next_action, strict=True), None, None

    def values(x):
        return sum(x @ block @ table for block, table in zip(blocks, tables, strict=True))

    for (x, r, g, y, done), (a, next_action) in zip(steps, actions, strict=True):
        greedy, target = values(x)[a] == values(x).max(), values(y)[next_action] if sarsa else values(y).max()
        if step_size is None:
            low = min(r / (1 - g), min(start.min(), 0) * abs(x).sum() if low is None else low)
            high = max(r / (1 - g), max(start.max(), 0) * abs(x).sum() if high is None else high)
            target = np.clip(target, low, high)
        error, effect = r + g * target - values(x)[a], 0
        for level, block in enumerate(blocks):
            if level:
                scale, span = abs(x).sum() * block.sum(axis=1).mean(), max(1, 8 / 2 / block.shape[1])
                unit, shares = greedy * (x @ block) / scale**2, 0.1 + 0.2 / span**0.5 * np.eye(3)[a]
            else:
                scale, unit, shares = abs(x).sum(), x / (x @ x), 0.3 * np.eye(3)[a]
            visits[level][:, a] += abs(unit) * scale
            unit = unit * ((x @ x) / 0.3 if step_size else (1 + visits[level][:, a] / 40) ** -0.5)
            change, kept = np.outer(unit, shares), traces[level] * (sarsa or greedy)
            traces[level] = np.where(change != 0, change, kept) if replacing else kept + change
            effect += x @ block @ traces[level][:, a]
        for level, trace in enumerate(traces):
            tables[level] += trace * error * (step_size or 1 / max(1, effect))
            trace *= decay * g * (not done)
    return values(np.eye(phi.shape[1]))


@pytest.mark.parametrize("learner", [td.QLearning, td.Sarsa])
@pytest.mark.parametrize(
    ("step_size", "num_levels", "decay", "replacing"),
    [
        (0.1, 1, 0, False),
        (0.1, 1, 0.8, True),
        (None, 1, 0, False),
        (None, 3, 0, False),
        (None, 3, 0.8, False),
        (0.1, 3, 0.8, False),
    ],
)
def test_each_matches_a_plain_loop(case, plain, learner, step_size, num_levels, decay, replacing):
    levels, start = case.interpolators[: num_levels - 1], np.random.default_rng(0).normal(size=(8, 3))
    built = learner(case.phi, 3, step_size, levels or None, decay, replacing=replacing)
    found = td.replay(built, case.transitions, state=built.init(start))[1][-1]
    recorded = jax.tree.map(np.asarray, case.transitions)
    job = plain.products(levels, 8), case.phi, start, learner is td.Sarsa, step_size, decay, replacing
    expected = plain_loop(recorded, plain.steps(recorded, case.phi), *job)
    assert_allclose(found.reshape(8, 3), expected, rtol=1e-8, atol=1e-10)
    assert_allclose(built.action_values(found), case.phi @ expected, rtol=1e-8, atol=1e-10)


def test_action_values_take_the_axes_of_weights_and_observations():
    weights = np.arange(60.0).reshape(5, 12)
    learner = td.QLearning(td.tabular(4), 3)
    assert_array_equal(learner.action_values(weights[0], 2), [6, 7, 8])
    assert_array_equal(
        learner.action_values(weights, [[0, 3], [1, 1]]), weights.reshape(5, 4, 3)[:, [[0, 3], [1, 1]]]
    )
    tiled = td.Sarsa(td.tile_coding([0, 0], [1, 1], 1, 1), 3)
    assert_array_equal(tiled.action_values(weights[0], np.array([0.2, 1.0])), [3, 4, 5])
    assert tiled.action_values(weights, np.zeros((7, 2))).shape == (5, 7, 3)


@pytest.fixture
def forbidding():
    """A model that costs, so that an untouched 0 would look best, with some actions forbidden."""
    rng = np.random.default_rng(0)
    moves, allowed = rng.dirichlet(np.full(6, 0.3), (6, 3)), np.arange(18).reshape(6, 3) % 4 > 0
    mdp = mg.MDP(moves, -rng.random((6, 3, 6)), 0.8, allowed)
    return mdp, mdp.reward + 0.8 * moves @ mg.policy_iteration(mdp).value


@pytest.mark.parametrize("acts", [True, False])
def test_untuned_q_learning_converges_and_keeps_to_allowed_actions(key, forbidding, acts):
    mdp, optimal = forbidding
    uniform = mdp.allowed / mdp.allowed.sum(axis=1, keepdims=True)
    levels = td.build_interpolators(mdp.under(uniform))
    learner = td.QLearning(td.tabular(6), 3, interpolators=levels, epsilon=0.5)
    simulator = td.simulator(mdp, policy=None if acts else uniform)
    weights = td.run(key, learner, simulator, 100_000, 8)[1][:, -1]
    assert_allclose(learner.action_values(weights).mean(axis=0), optimal, atol=0.06)
    assert_array_equal(learner.weights(learner.init(weights[0])), weights[0])


def test_sarsa_learns_the_values_of_a_fixed_policy_across_truncations(key, forbidding):
    mdp, _ = forbidding
    uniform = mdp.allowed / mdp.allowed.sum(axis=1, keepdims=True)
    expected = mdp.reward + 0.8 * mdp.transition @ mg.evaluate(mdp.under(uniform)).value
    learner = td.Sarsa(td.tabular(6), 3, lambda t: 100 / (500.0 + t), trace_decay=0.5)
    weights = td.run(key, learner, td.simulator(mdp, policy=uniform, max_episode_steps=3), 50_000, 8)[1]
    assert_allclose(learner.action_values(weights[:, -1]).mean(axis=0), expected, atol=0.04)


def test_sarsa_takes_the_action_that_it_bootstrapped_from(key):
    """With step 1, a weight is its reward plus half the next action's weight, which shows that action."""
    learner = td.Sarsa(td.tabular(1), 2, 1.0, epsilon=1.0)
    simulator = td.simulator(mg.MDP([[[1], [1]]], [[1, 10]], 0.5))
    history = np.r_[
        [[0, 7]], td.run(key, learner, simulator, 12, record_every=1, state=learner.init([0, 7]))[1]
    ]
    taken = abs(np.diff(history, axis=0)).argmax(axis=1)
    assert set(taken) == {0, 1}
    steps = np.arange(11)
    assert_allclose(history[steps + 1, taken[:-1]], 1 + 9 * taken[:-1] + history[steps, taken[1:]] / 2)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [0.1 / 3, 0.45 + 0.1 / 3, 0.45 + 0.1 / 3, 0]),
        ({"temperature": lambda t: 1 / np.log(2)}, [0.2, 0.4, 0.4, 0]),
    ],
)
def test_exploration_shares_ties_evenly(key, options, expected):
    bandit = mg.MDP(np.zeros((1, 4, 1)), [[0, 1, 2, -np.inf]], 0.9, substochastic=True)
    learner = td.QLearning(td.tabular(1), 4, 0.0, **options)
    paid = td.run_episodes(
        key, learner, td.simulator(bandit), 100, 200, state=learner.init([0, 1, 1, 5])
    ).returns
    assert_allclose(np.bincount(paid.astype(int).ravel(), minlength=4) / paid.size, expected, atol=0.012)


def test_on_the_cliff_sarsa_earns_more_and_q_learning_finds_the_shortest_path(key):
    """Example 6.6 of Sutton and Barto (2018)."""
    cliff = mg.MDP.from_gymnasium(pytest.importorskip("gymnasium").make("CliffWalking-v1"), 1)
    sarsa, q_learning = (
        td.run_episodes(key, learner(td.tabular(48), 4, 0.5), td.simulator(cliff, start=36), 400, 20)
        for learner in (td.Sarsa, td.QLearning)
    )
    assert -32 < sarsa.returns[:, 200:].mean() < -20
    assert -60 < q_learning.returns[:, 200:].mean() < -40
    assert_allclose(q_learning.weights[:, -1, 36 * 4], -13, atol=0.01)


def test_levels_need_far_fewer_samples_than_tuned_traces(key, optimised):
    """0.3 and 0.8 are the best step size and λ here."""
    rooms = problems.slippery_rooms(33)
    size, optimum = rooms.num_states, mg.policy_iteration(rooms).value.mean()
    levels = td.build_interpolators(rooms.under(np.full((size, 4), 0.25)))

    def excess_cost(learner, num_steps):
        weights = td.run(key, learner, td.simulator(rooms, max_episode_steps=500), num_steps, 4)[1][:, -1]
        policies = learner.action_values(weights).argmax(axis=-1)
        return np.median([mg.evaluate(rooms.under(policy)).value.mean() / optimum - 1 for policy in policies])

    assert excess_cost(td.QLearning(td.tabular(size), 4, interpolators=levels), 50_000) < 0.25
    assert excess_cost(td.QLearning(td.tabular(size), 4, 0.3, None, 0.8, replacing=True), 200_000) > 0.25


def test_untuned_q_learning_stays_bounded_on_bairds_star(key):
    phi = np.c_[np.diag([2] * 6 + [1]), [1] * 6 + [2]]
    moves = np.tile([[1 / 6] * 6 + [0], [0] * 6 + [1]], (7, 1, 1))
    star = td.simulator(mg.MDP(moves, np.zeros(7), 0.99), policy=[[6 / 7, 1 / 7]] * 7)
    start = np.c_[np.zeros(8), [1, 1, 1, 1, 1, 1, 10, 1]]

    def largest(learner):
        return abs(
            learner.action_values(td.run(key, learner, star, 50_000, state=learner.init(start))[1])
        ).max()

    assert largest(td.QLearning(phi, 2, 0.01)) > 1e4
    assert largest(td.QLearning(phi, 2, interpolators=[np.ones((8, 1))])) < 40


def test_episodes_are_the_steps_of_a_run(key, parallel_form):
    walk = td.simulator(
        mg.MRP((np.eye(15, k=1) + np.eye(15, k=-1)) / 2, np.arange(15), 1, substochastic=True)
    )
    learner = td.TD(td.tabular(15), 0.1, 0.5)
    drawn, history = td.sample(key, walk, 3000, 3), td.run(key, learner, walk, 3000, 3, 1)[1]
    native = td.run_episodes(key, learner, walk, 20, 3)
    parallel_form()
    for episodes in native, jax.jit(lambda key: td.run_episodes(key, learner, walk, 20, 3))(key):
        assert episodes.lengths.max() > 64
        for seed in range(3):
            ends = np.flatnonzero(drawn.done[seed])[:20]
            assert_array_equal(episodes.lengths[seed], np.diff(ends, prepend=-1))
            assert_allclose(episodes.returns[seed], np.diff(drawn.reward[seed].cumsum()[ends], prepend=0))
            assert_allclose(episodes.weights[seed], history[seed, ends], rtol=1e-4)


def test_an_episode_that_does_not_end_is_an_error(key):
    learner = td.TD(td.tabular(1), 0.1)
    with pytest.raises(ValueError, match="never end"):
        td.run_episodes(key, learner, td.simulator(mg.MRP([[1]], [1], 0.5)), 3)
    endless = td.function_simulator(lambda key: (0, 0), lambda key, s: (0, 0, 1.0, False, False), 0.5)
    with pytest.raises(RuntimeError, match="reached max_steps"):
        td.run_episodes(key, learner, endless, 3, max_steps=100)
    episodes = td.run_episodes(key, learner, endless, 3, max_steps=100, throw=False)
    assert episodes.lengths.tolist() == [100, 0, 0] and jnp.isnan(episodes.returns).all()


def test_the_estimated_model_counts_what_happened(key, forbidding):
    steps = td.Transition([0, 0, 0, 1], [1, 3, 5, -1], [0.5, 0.5, 0, 0.5], [0, 1, 9, 2], action=[1, 1, 1, 0])
    model = td.estimate_mdp(steps, 3, 2)
    assert_allclose(model.reward, [[-np.inf, 3], [-1, -np.inf], [0, 0]])
    assert_allclose(mg.policy_iteration(model).value, [(3 - 1 / 6) * 6 / 5, -1, 0], rtol=1e-6)
    mdp, optimal = forbidding
    drawn = td.sample(
        key, td.simulator(mdp, policy=mdp.allowed / mdp.allowed.sum(axis=1)[:, None]), 20_000, 4
    )
    assert_allclose(mg.policy_iteration(td.estimate_mdp(drawn, 6, 3)).value, optimal.max(axis=1), atol=0.03)


def test_learners_and_simulators_that_do_not_fit_are_named(key, forbidding):
    mdp, features = forbidding[0], td.tabular(6)
    with pytest.raises(TypeError, match="needs a learner that acts"):
        td.run(key, td.TD(features, 0.1), td.simulator(mdp), 10)
    with pytest.raises(TypeError, match="give it policy="):
        td.sample(key, td.simulator(mdp), 10)
    with pytest.raises(ValueError, match="have no action"):
        td.run(key, td.QLearning(features, 3), td.simulator(problems.random_walk(6)), 10)
    with pytest.raises(ValueError, match="3 actions, but the learner is for 2"):
        td.run(key, td.QLearning(features, 2), td.simulator(mdp), 10)
    with pytest.raises(ValueError, match="next_action="):
        td.replay(td.Sarsa(features, 3), td.Transition([0], [1], 0.5, [0], action=[1]))
    with pytest.raises(ValueError, match="not both"):
        td.Sarsa(features, 3, epsilon=0.1, temperature=1)


def test_a_learner_can_act_from_a_runs_state_and_at_temperature_0(key):
    bandit = mg.MDP([[[1], [1], [1]]], [[-np.inf, -2, -1]], 0.5)
    learner = td.QLearning(td.tabular(1), 3, 0.5, temperature=lambda step: jnp.maximum(0, 1 - step / 50))
    state, _ = td.run(key, learner, td.simulator(bandit), 100)
    assert_array_equal(learner.action_probabilities(state, 0), [0, 0, 1])
    with pytest.raises(ValueError, match="another kind of simulator"):
        td.run(key, learner, td.simulator(bandit, policy=[1]), 10, state=state)


def test_an_estimate_keeps_to_allowed_actions_where_it_has_no_samples():
    steps = td.Transition([0], [1], 0.5, [1], action=[0])
    assert_array_equal(td.estimate_mdp(steps, 2, 2, [[1, 1], [0, 1]]).allowed, [[1, 0], [0, 1]])
