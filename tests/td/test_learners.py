"""Each learner against a plain loop, the thesis's lemmas, and the contract that all share."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import mgjax as mg
from mgjax import td

close = partial(assert_allclose, rtol=1e-8, atol=1e-10)


def learn(learner, case, record_every=40):
    return td.replay(learner, case.transitions, record_every)[1]


@pytest.mark.parametrize(("decay", "replacing"), [(0, False), (0.8, False), (0.8, True)])
def test_td_matches_a_plain_loop(case, plain, decay, replacing):
    schedule = pytest.importorskip("optax").linear_schedule(0.25, 0.125, 128)
    expected = plain.td(case.transitions, case.phi, lambda t: 0.25 - min(t, 128) / 1024, decay, replacing)
    close(learn(td.TD(case.phi, schedule, decay, replacing), case), expected[39::40])


@pytest.mark.parametrize("decay", [0, 0.7])
@pytest.mark.parametrize(
    ("learner", "step_size"),
    [(td.LSTD, None), (td.RecursiveLSTD, None), (partial(td.LSPE, step_size=0.4), 0.4)],
)
def test_least_squares_matches_a_plain_loop(case, plain, learner, step_size, decay):
    expected = plain.least_squares(case.transitions, case.phi, decay, 0.5, step_size)
    close(learn(learner(case.phi, trace_decay=decay, regularization=0.5), case), expected[39::40])


@pytest.mark.parametrize(
    ("decay", "is_dense", "window"), [(0, False, None), (0.8, False, None), (0, True, 50), (1, True, None)]
)
def test_the_adaptive_rule_matches_a_plain_loop(case, plain, decay, is_dense, window):
    phi = case.phi - 0.1 * is_dense
    learner = td.SimultaneousMultigridTD(phi, case.interpolators, trace_decay=decay, window=window)
    expected = plain.adaptive(case.transitions, phi, case.interpolators, decay, window or np.inf)
    close(learn(learner, case), expected[39::40])


@pytest.mark.parametrize("decay", [0, 0.8])
def test_algorithms_5_2_and_5_3_agree_step_for_step(case, plain, decay):
    steps = [0.1, lambda t: 1 / (10.0 + t), 0.02]
    expected = plain.simultaneous(
        case.transitions, case.phi, case.interpolators, lambda t: [0.1, 1 / (10 + t), 0.02], decay
    )
    for learner in td.SimultaneousMultigridTD, td.PreconditionedTD:
        close(learn(learner(case.phi, case.interpolators, steps, decay), case, 1), expected)


@pytest.mark.parametrize(
    ("coarsest", "options", "decay"),
    [
        (None, None, 0.8),
        (partial(td.LSTD, regularization=0.5), (0.5,), 0.8),
        (partial(td.LSPE, step_size=0.3, regularization=2), (2, 0.3), 0),
    ],
)
def test_level_based_matches_the_printed_recursion(case, plain, coarsest, options, decay):
    learner = td.LevelBasedMultigridTD(
        case.phi, case.interpolators, 0.1, decay, phase_steps=17, coarsest=coarsest
    )
    expected = plain.v_cycles(case.transitions, case.phi, case.interpolators, 0.1, decay, 17, options)
    close(learn(learner, case), expected[39::40])


def test_lemma_5_5_step_for_step(case, plain):
    """Simultaneous TD with one level's step at a time, and traces cleared between, is level-based TD."""
    old = case.transitions
    done = old.done | (np.arange(240) % 17 == 16)
    cleared = td.Transition(old.observation, old.reward, old.discount, old.next_observation, done)

    def masked(step):
        return 0.1 * (jnp.arange(3) == jnp.array([0, 1, 2, 1])[step // 17 % 4])

    simultaneous = td.replay(
        td.SimultaneousMultigridTD(case.phi, case.interpolators, masked, 0.8), cleared, 1
    )[1]
    close(simultaneous, plain.v_cycles(old, case.phi, case.interpolators, 0.1, 0.8, 17))
    close(
        simultaneous,
        learn(td.LevelBasedMultigridTD(case.phi, case.interpolators, 0.1, 0.8, phase_steps=17), case, 1),
    )


@pytest.mark.parametrize(
    ("schedule", "levels"),
    [("refinement", [2] * 5 + [1] * 5 + [0] * 230), ([(1, 3), (0, 7)], ([1] * 3 + [0] * 7) * 24)],
)
def test_schedules(case, plain, schedule, levels):
    steps = np.array([0.1, 0.05, 0.02])
    learner = td.LevelBasedMultigridTD(case.phi, case.interpolators, steps, schedule=schedule, phase_steps=5)
    masked = steps * np.eye(3)[levels]
    expected = plain.simultaneous(case.transitions, case.phi, case.interpolators, masked.__getitem__, 0)
    close(learn(learner, case), expected[39::40])


@pytest.fixture
def directed():
    """A directed chain, features that cannot represent its value, and equation (3.4.29) for λ = 0.6."""
    rng = np.random.default_rng(3)
    chain = 0.6 * np.roll(np.eye(7), 1, axis=1) + 0.4 * rng.dirichlet(np.full(7, 0.3), 7)
    reward, phi = rng.normal(1, 2, 7), np.eye(7, 4) + 0.3 * rng.random((7, 4))
    weighted = phi.T * np.linalg.matrix_power(chain, 500)[0] @ np.linalg.inv(np.eye(7) - 0.6 * 0.8 * chain)
    return mg.MRP(chain, reward, 0.8), phi, weighted @ (np.eye(7) - 0.8 * chain) @ phi, weighted @ reward


PAIRS = np.kron(np.eye(2), np.ones((2, 1)))


def falling(step):
    return 20 / (1000.0 + step)


@pytest.mark.parametrize("coarsest", [None, td.LSTD, td.LSPE])
def test_proposition_1(key, directed, coarsest):
    """Left on the coarse level, each solver finds the Galerkin correction of the frozen fine weights."""
    mrp, phi, a, b = directed
    frozen = np.array([1.0, -2, 0.5, 3])
    expected = frozen + PAIRS @ np.linalg.solve(PAIRS.T @ a @ PAIRS, PAIRS.T @ (b - a @ frozen))
    learner = td.LevelBasedMultigridTD(phi, [PAIRS], falling, 0.6, [(1, None)], coarsest=coarsest)
    _, history = td.run(key, learner, td.simulator(mrp), 20_000, 8, state=learner.init(frozen))
    assert abs(expected - np.linalg.solve(a, b)).max() > 1
    assert_allclose(history[:, -1].mean(axis=0), expected, atol=0.06)


def test_theorem_3_on_a_directed_chain_with_traces(key, optimised, directed):
    mrp, phi, a, b = directed
    expected = np.linalg.solve(a, b)
    assert_allclose(td.fixed_point(mrp, phi, 0.6), expected, rtol=1e-4)
    assert abs(td.fixed_point(mrp, phi, 0) - expected).max() > 0.1
    learner = td.SimultaneousMultigridTD(phi, [PAIRS], lambda t: jnp.array([3, 0.5]) * falling(t), 0.6)
    _, history = td.run(key, learner, td.simulator(mrp), 100_000, 16)
    assert_allclose(history[:, -1].mean(axis=0), expected, atol=0.03)


# Every learner, from features, interpolators and a number that it is smooth in.
LEARNERS = {
    "TD": lambda features, _, x: td.TD(features, x, 0.5),
    "LSTD": lambda features, _, x: td.LSTD(features, regularization=x),
    "RecursiveLSTD": lambda features, _, x: td.RecursiveLSTD(features, regularization=x),
    "LSPE": lambda features, _, x: td.LSPE(features, x),
    "LevelBased": lambda features, levels, x: td.LevelBasedMultigridTD(features, levels, x, phase_steps=9),
    "Simultaneous": lambda features, levels, x: td.SimultaneousMultigridTD(features, levels, x),
    "Adaptive": lambda features, levels, x: td.SimultaneousMultigridTD(features, levels, trace_decay=x),
    "Preconditioned": lambda features, levels, x: td.PreconditionedTD(features, levels, x),
    "TrueOnlineTD": lambda features, levels, x: td.TrueOnlineTD(features, x, 0.5, interpolators=levels),
    "TDC": lambda features, _, x: td.TDC(features, x, 0.5),
    "EmphaticTD": lambda features, _, x: td.EmphaticTD(features, x),
    "QLearning": lambda features, _, x: td.QLearning(features, 3, x, trace_decay=0.5),
    "UntunedQLearning": lambda features, levels, x: td.QLearning(features, 3, None, levels, x),
    "Sarsa": lambda features, levels, x: td.Sarsa(features, 3, x, levels),
}


@pytest.mark.parametrize("name", LEARNERS)
def test_contract(case, name):
    """`init`, `update` and `weights` are pure, and work under jit, vmap and grad."""
    start = np.sqrt(np.arange(8.0 * getattr(LEARNERS[name](case.phi, [], 0.05), "num_actions", 1)))

    def loss(x):
        learner = LEARNERS[name](case.phi, case.interpolators, x)
        first = learner.init(start)
        last, _ = jax.lax.scan(lambda *step: (learner.update(*step), None), first, case.transitions)
        return (learner.weights(last) ** 2).sum(), learner.weights(first)

    (values, initial), slopes = jax.jit(jax.vmap(jax.value_and_grad(loss, has_aux=True)))(
        0.05 + np.array([-1e-6, 0, 1e-6])
    )
    close(initial[1], start)
    assert_allclose(slopes[1], (values[2] - values[0]) / 2e-6, rtol=1e-5)
    learner = LEARNERS[name](case.phi, case.interpolators, 0.05)
    state, history = td.replay(learner, case.transitions, state=learner.init(start))
    close((history[-1] ** 2).sum(), values[1])
    close(learner.weights(state), history[-1])


@pytest.mark.parametrize(
    "learner",
    [
        lambda: td.TD(td.tabular(2), 0.05),
        lambda: td.TD(td.tabular(2), 0.02, 0.5),
        lambda: td.SimultaneousMultigridTD(td.tabular(2), [np.ones((2, 1))], 0.02),
        lambda: td.LevelBasedMultigridTD(td.tabular(2), [np.ones((2, 1))], 0.1),
        lambda: td.LSTD(td.tabular(2)),
        lambda: td.RecursiveLSTD(td.tabular(2), regularization=1e-4),
        lambda: td.LSPE(td.tabular(2)),
    ],
)
def test_float32_does_not_stall_near_discount_1(key, optimised, learner):
    """A rounded discount would give 9998.34, and an uncompensated sum stops up to 2% short."""
    simulator = td.simulator(mg.MRP([[0, 1], [1, 0]], [1, 1], 0.9999))
    _, history = td.run(key, learner(), simulator, 6_000_000)
    assert history.dtype == np.float32
    assert_allclose(history[-1], 10_000, rtol=3e-5)


def test_the_adaptive_rule_in_float32_near_discount_1(key, optimised):
    """With one feature the step is 1 until D reaches 0.9, and from then on the rule is a running mean."""
    learner = td.SimultaneousMultigridTD(td.tabular(1), [])
    _, history = td.run(key, learner, td.simulator(mg.MRP([[1]], [1], 0.9999)), 3_000_000)
    assert_allclose(history[-1], 10_000 * (1 - np.exp(-0.9) / 300.1), rtol=1e-6)


@pytest.mark.usefixtures("optimised")
def test_lstd_in_float32_with_dependent_features_and_a_long_horizon(key):
    rng = np.random.default_rng(0)
    mrp = mg.MRP(rng.dirichlet(np.ones(6), 6), rng.random(6), 0.99999)
    transitions, phi = (
        td.sample(key, td.simulator(mrp), 20_000),
        np.c_[np.eye(6), np.kron(np.eye(3), np.ones((2, 1)))],
    )
    counts = np.zeros((6, 6))
    np.add.at(counts, (transitions.observation, transitions.next_observation), 1)
    expected = np.linalg.solve(np.eye(6) - 0.99999 * counts / counts.sum(axis=1, keepdims=True), mrp.reward)
    assert_allclose(phi @ td.replay(td.LSTD(phi), transitions)[1][-1], expected, rtol=1e-5)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda f: td.TD(f, -0.1), "step_size must be finite and lie in"),
        (lambda f: td.TD(f, [0.1, 0.2]), "jax.vmap"),
        (lambda f: td.TD(f, 0.1, 1.01), "trace_decay must"),
        (lambda f: td.TD(f, 0.1).init(np.ones(3)), r"weights must have shape \(4,\)"),
        (lambda f: td.SimultaneousMultigridTD(f, [PAIRS.T]), r"\[fine, coarse\]"),
        (lambda f: td.SimultaneousMultigridTD(f, PAIRS), "in a list"),
        (lambda f: td.SimultaneousMultigridTD(f, [PAIRS * np.nan]), r"interpolators\[0\] must be finite"),
        (lambda f: td.SimultaneousMultigridTD(f, [PAIRS], [0.1] * 3), "3 entries, but there are 2 levels"),
        (lambda f: td.LevelBasedMultigridTD(f, [PAIRS], 0.1, schedule=[(2, 5)]), "levels 0 to 1"),
        (lambda f: td.LevelBasedMultigridTD(f, [PAIRS], 0.1, schedule="w"), "'v_cycle'"),
        (lambda f: td.LSTD(td.tabular(10**6)), "LSTD on 1,000,000 features needs .* GiB.*estimate_mrp"),
        (lambda f: td.LSPE(td.tabular(10**5)), "LSPE on 100,000 features needs"),
        (lambda f: td.PreconditionedTD(td.tabular(10**5), [], 0.1), "Use SimultaneousMultigridTD"),
    ],
)
def test_bad_arguments_are_named(make, message):
    with pytest.raises(ValueError, match=message):
        make(td.tabular(4))


@pytest.mark.parametrize("learner", [td.RecursiveLSTD, td.LSPE])
def test_recursive_least_squares_in_float32_on_dependent_and_unscaled_features(key, optimised, learner):
    rng = np.random.default_rng(0)
    mrp = mg.MRP(rng.dirichlet(np.ones(6), 6), rng.random(6), 0.99)
    phi = np.c_[np.eye(6), np.kron(np.eye(3), np.ones((2, 1))), 1000 * np.arange(6)]
    transitions = td.sample(key, td.simulator(mrp), 200_000)
    expected = mg.evaluate(td.estimate_mrp(transitions, 6)).value
    assert_allclose(phi @ td.replay(learner(phi), transitions)[1][-1], expected, rtol=2e-4)


def test_a_step_worked_in_float64_has_derivatives_under_vmap(key):
    mrp, phi = mg.MRP([[0, 1], [1, 0]], [1, 0], 0.5), np.array([[1, 1, 0], [1, 0, 1]])

    def value(scale):
        simulator = td.simulator(mrp.replace(reward=scale * mrp.reward))
        return phi[0] @ td.run(key, td.RecursiveLSTD(phi), simulator, 500)[1][-1]

    values, slopes = jax.jit(jax.vmap(jax.value_and_grad(value)))(jnp.array([1.0, 3]))
    assert_allclose(values, [4 / 3, 4], rtol=1e-4)
    assert_allclose(slopes, 4 / 3, rtol=1e-2)
