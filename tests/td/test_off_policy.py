"""Importance ratios in every learner of values, and the learners that are stable with them."""

from functools import partial

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import mgjax as mg
from mgjax import td
from mgjax._jax.pytree import replaced

close = partial(assert_allclose, rtol=1e-8, atol=1e-10)
RATIOS = np.random.default_rng(2).choice([0, 0.5, 1, 2], 240)


def plain_td(steps, size, alpha, decay):
    theta, trace = np.zeros((2, size))
    for (x, r, g, y, done), ratio in steps:
        trace = ratio * (trace + x)
        theta = theta + alpha * trace * (r + g * y @ theta - x @ theta)
        trace = trace * decay * g * (not done)
    return theta


def plain_tdc(steps, size, alpha, decay):
    theta, trace, second = np.zeros((3, size))
    for (x, r, g, y, done), ratio in steps:
        trace, error, later = ratio * (trace + x), r + g * y @ theta - x @ theta, decay * (not done)
        theta = theta + alpha * (error * trace - g * (1 - later) * (trace @ second) * y)
        second = second + 0.07 * (error * trace - (x @ second) * x)
        trace = trace * later * g
    return theta


def plain_emphatic(steps, size, alpha, decay):
    (theta, trace), follow_on = np.zeros((2, size)), 0
    for (x, r, g, y, done), ratio in steps:
        follow_on += 1
        trace = ratio * (trace + (decay + (1 - decay) * follow_on) * x)
        theta = theta + alpha * trace * (r + g * y @ theta - x @ theta)
        trace, follow_on = trace * decay * g * (not done), follow_on * ratio * g * (not done)
    return theta


def forward_view(steps, size, alpha, decay):
    """The definition that true online TD has to equal: all updates are redone at each new horizon."""
    steps, latest = list(steps), [np.zeros(size)]
    for horizon in range(1, len(steps) + 1):
        targets, surplus = [], 0
        for t in reversed(range(horizon)):
            (x, r, g, y, done), ratio = steps[t]
            targets.append(r + g * (y @ latest[t] + decay * (not done) * surplus))
            surplus = ratio * (targets[-1] - x @ latest[t - 1])
        theta = latest[0]
        for ((x, *_), ratio), target in zip(steps, reversed(targets), strict=False):
            theta = theta + alpha * ratio * x * (target - x @ theta)
        latest.append(theta)
    return latest[-1]


@pytest.mark.parametrize(
    ("decay", "kind"), [(0, "off"), (0.8, "off"), (0.8, "on"), (0, "levels"), (0.8, "levels")]
)
@pytest.mark.parametrize(
    ("learner", "loop"),
    [
        (td.TD, plain_td),
        (td.TrueOnlineTD, forward_view),
        (partial(td.TDC, correction_step_size=0.07), plain_tdc),
        (td.EmphaticTD, plain_emphatic),
    ],
    ids=["TD", "TrueOnlineTD", "TDC", "EmphaticTD"],
)
def test_each_matches_a_plain_loop(case, plain, learner, loop, decay, kind):
    ratios, stack, step_size, alpha, levels = RATIOS, np.eye(8), 0.03, 0.03, None
    if kind == "levels":
        levels, step_size = case.interpolators, [0.03, 0.02, 0.004]
        stack, alpha = np.hstack(plain.products(levels, 8)), np.repeat(step_size, [8, 4, 2])
    transitions = replaced(case.transitions, ratio=None if kind == "on" else ratios)
    steps = zip(
        plain.steps(transitions, case.phi @ stack), np.ones(240) if kind == "on" else ratios, strict=True
    )
    found = td.replay(learner(case.phi, step_size, decay, interpolators=levels), transitions)[1][-1]
    close(found, stack @ loop(steps, stack.shape[1], alpha, decay))


@pytest.fixture
def off_policy():
    """A model, two policies, features that cannot represent the value, and both limits for λ = 0.4."""
    rng = np.random.default_rng(1)
    moves, reward = rng.dirichlet(np.full(5, 0.5), (5, 2)), rng.normal(0, 2, (5, 2))
    behaviour, target = np.full((5, 2), 0.5), np.array([[0.8, 0.2], [0.2, 0.8]])[[0, 1, 1, 0, 1]]
    phi, chain = np.eye(5, 2) + 0.5 * rng.random((5, 2)), 0.7 * np.einsum("sa,sat->st", target, moves)
    shares = np.linalg.matrix_power(moves.mean(axis=1), 200)[0]
    emphasis = 0.4 * shares + 0.6 * np.linalg.solve(np.eye(5) - chain.T, shares)

    def limit(weights):
        tests = phi.T * weights @ np.linalg.inv(np.eye(5) - 0.4 * chain)
        return np.linalg.solve(tests @ (np.eye(5) - chain) @ phi, tests @ (target * reward).sum(axis=1))

    return (
        mg.MDP(moves, reward, 0.7),
        {"policy": behaviour, "target": target},
        phi,
        limit(shares),
        limit(emphasis),
    )


def test_the_off_policy_fixed_points(off_policy):
    mdp, policies, phi, expected, emphatic = off_policy
    assert_allclose(td.fixed_point(mdp, phi, 0.4, **policies), expected, rtol=1e-4)
    assert_allclose(td.fixed_point(mdp, phi, 0.4, **policies, emphatic=True), emphatic, rtol=1e-4)
    for other in emphatic, td.fixed_point(mdp, phi, 0.4, policy=policies["policy"]):
        assert abs(other - expected).max() > 0.15


def falling(step):
    return 20 / (2000.0 + step)


COARSE = [np.ones((2, 1))]
LEARNERS = {
    "TrueOnlineTD": lambda phi: td.TrueOnlineTD(phi, falling, 0.4),
    "TDC": lambda phi: td.TDC(phi, lambda t: 5 * falling(t), 0.4),
    "EmphaticTD": lambda phi: td.EmphaticTD(phi, falling, 0.4),
    "LSTD": lambda phi: td.LSTD(phi, 0.4),
    "RecursiveLSTD": lambda phi: td.RecursiveLSTD(phi, 0.4),
    "LSPE": lambda phi: td.LSPE(phi, 0.5, 0.4),
    "LevelBased": lambda phi: td.LevelBasedMultigridTD(phi, COARSE, falling, 0.4, phase_steps=500),
    "Preconditioned": lambda phi: td.PreconditionedTD(phi, COARSE, falling, 0.4),
}


@pytest.mark.parametrize("name", LEARNERS)
def test_each_learner_converges_to_its_off_policy_limit(key, off_policy, name):
    mdp, policies, phi, expected, emphatic = off_policy
    weights = td.run(key, LEARNERS[name](phi), td.simulator(mdp, **policies), 100_000, 8)[1][:, -1]
    assert_allclose(weights.mean(axis=0), emphatic if name == "EmphaticTD" else expected, atol=0.07)


def test_the_estimated_chain_is_the_targets(key, off_policy):
    mdp, policies, *_ = off_policy
    chain = td.estimate_mrp(td.sample(key, td.simulator(mdp, **policies), 200_000), 5)
    assert_allclose(mg.evaluate(chain).value, mg.evaluate(mdp.under(policies["target"])).value, atol=0.06)


def test_the_others_refuse_it_by_name(key, off_policy):
    @jax.tree_util.register_pytree_node_class
    class Homemade(td.Learner):
        tree_flatten = lambda self: ([self.features], None)  # noqa: E731
        tree_unflatten = classmethod(lambda cls, _, leaves: cls(*leaves))
        init = estimate = update = lambda self, *_: jax.numpy.zeros(5)

    mdp, policies, phi, *_ = off_policy
    for learner in td.SimultaneousMultigridTD(phi, COARSE), td.Sarsa(phi, 2), Homemade(td.tabular(5)):
        with pytest.raises(ValueError, match=f"{type(learner).__name__}.* cannot learn from off-policy"):
            td.run(key, learner, td.simulator(mdp, **policies), 10)


BAIRD_FEATURES = np.c_[np.diag([2] * 6 + [1]), [1] * 6 + [2]]
BAIRD_START = [1, 1, 1, 1, 1, 1, 10, 1]


def test_bairds_counterexample_undoes_td_and_not_tdc(key):
    moves = np.tile([[1 / 6] * 6 + [0], [0] * 6 + [1]], (7, 1, 1))
    star = td.simulator(mg.MDP(moves, np.zeros(7), 0.99), policy=[[6 / 7, 1 / 7]] * 7, target=[1] * 7)

    def largest_value(learner):
        weights = td.run(key, learner, star, 3000, 4, state=learner.init(BAIRD_START))[1]
        return abs(weights @ BAIRD_FEATURES.T).max()

    assert largest_value(td.TD(BAIRD_FEATURES, 0.01)) > 1000
    assert largest_value(td.TDC(BAIRD_FEATURES, 0.005, correction_step_size=0.05)) < 6  # from 12


def test_independent_samples_treat_an_absorbing_state_like_any_other(key, mode):
    star = td.simulator(mg.MRP(np.eye(7)[[6] * 7], np.zeros(7), 0.99), iid=True)
    drawn = td.sample(key, star, 7000)
    assert_allclose(drawn.discount, 0.99)
    assert_allclose(np.bincount(drawn.observation), 1000, rtol=0.12)
    learner = td.TD(BAIRD_FEATURES, 0.01)
    with pytest.raises(RuntimeError, match="diverged"):
        td.run(key, learner, star, 30_000, state=learner.init(BAIRD_START))


def test_without_a_discount_an_absorbing_goal_still_ends_the_episode(key):
    learner, goal = td.TD(td.tabular(2), 0.5), td.simulator(mg.MRP([[0, 1], [0, 1]], [-1, 0], 1), iid=True)
    assert_allclose(td.run(key, learner, goal, 500, state=learner.init([5, 5]))[1], [[-1, 0]], atol=1e-5)
