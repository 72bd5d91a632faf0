import functools
import re

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse as sp

import mgjax as mg
from experiments.benchmarks import models
from mgjax import problems
from tests.references import assert_close, compilations, optimal_value, random_transition

SOLVERS = {
    "default": mg.policy_iteration,
    "exact": functools.partial(mg.policy_iteration, evaluation="exact"),
    "modified": functools.partial(mg.policy_iteration, evaluation=4),
    "synchronous": mg.value_iteration,
    "gauss-seidel": functools.partial(mg.value_iteration, order="gauss-seidel"),
}
every_solver = pytest.mark.parametrize("solve", SOLVERS.values(), ids=SOLVERS)


@pytest.mark.parametrize(
    ("name", "options", "expected"),
    [
        ("Taxi-v4", {}, (6.32746431492, 7.93)),
        ("FrozenLake-v1", {"map_name": "8x8"}, (0.4146403618, 1)),
        ("CliffWalking-v1", {}, (-12.2478977001, -13)),
    ],
)
def test_gymnasium_optima_and_the_policy_earns_them(name, options, expected):
    env = gymnasium.make(name, **options)
    for discount, truth in zip((0.99, 1), expected, strict=True):
        mdp = mg.MDP.from_gymnasium(env, discount)
        best = mg.policy_iteration(mdp)
        assert env.unwrapped.initial_state_distrib @ np.asarray(best.value) == pytest.approx(truth, rel=3e-6)
        assert_close(mg.evaluate(mdp.under(best.policy)).value, best.value)
    assert_close(mg.evaluate(mdp.under(mg.greedy_policy(mdp, best.value))).value, best.value)


def two_states(first, reward, discount, **options):
    """State 0 has these two rows. State 1 absorbs and pays nothing."""
    return mg.MDP([first, [[0, 1], [0, 1]]], [reward, [0, 0]], discount, **options)


STAY, LEAVE = [1, 0], [0, 1]


@every_solver
def test_small_cases(mode, solve):
    cases = [
        (mg.MDP([[[0.6, 0.4]] * 2, [[0.4, 0.6]] * 2], [1, 0], 0.99), [50.62344, 49.37656], 0),
        (two_states([STAY, STAY], [1, 1], 0.9999), [10_000, 0], 0),
        (two_states([STAY, LEAVE], [0, -1], 0.9), [0, 0], 0),
        (two_states([STAY, [0, 0]], [-1, 0], 0.9, allowed=[[True, False], [True, True]]), [-10, 0], 0),
        (two_states([[np.nan, 0], STAY], [-np.inf, -1], 0.9), [-10, 0], 1),
        (two_states([STAY, LEAVE], [-1, -1], 1), [-1, 0], 1),
        (two_states([STAY, LEAVE], [0, 1], 1), [1, 0], 1),
        (two_states([LEAVE, STAY], [-1, 0], 1), [0, 0], 1),
    ]
    for mdp, value, action in cases:
        best = solve(mdp)
        assert best.converged and best.value.dtype == mode and best.policy[0] == action
        assert_close(best.value, value)


@every_solver
def test_no_finite_answer_names_a_state(solve):
    for mdp in (two_states([STAY, LEAVE], [1e-3, 5], 1), two_states([STAY, STAY], [-1, -2], 1)):
        with pytest.raises(RuntimeError, match="state 0 is infinite"):
            solve(mdp)
        assert not solve(mdp, throw=False).converged


def test_loops_that_cancel_or_gain_entropy_have_no_value():
    swap = mg.MDP([[LEAVE, [0, 0]], [STAY, [0, 0]]], [[1, 0], [-1, 0]], 1, substochastic=True)
    with pytest.raises(RuntimeError, match=r"state \d is infinite or undefined"):
        mg.policy_iteration(swap)
    loop = mg.MDP([[[1], [1], [0]]], [[-0.1, -0.1, 0]], 1, substochastic=True)
    with pytest.raises(RuntimeError, match="state 0 is infinite"):
        mg.policy_iteration(loop, temperature=1.0)
    assert_close(mg.policy_iteration(loop, temperature=0.1).value, [-0.1 * np.log(1 - 2 / np.e)])


@pytest.mark.parametrize("name", models.DECISION_PROCESSES)
def test_multigrid_control_matches_direct_solves_and_compiles_a_fixed_number_of_programs(name):
    arrays = models.DECISION_PROCESSES[name](1600)
    mdp = mg.MDP(*arrays, substochastic=True)
    with compilations() as events:
        best = mg.policy_iteration(mdp)
    assert len(events) <= 8 and best.num_iterations <= 12
    assert_close(best.value, optimal_value(*arrays))


def test_a_large_undiscounted_maze():
    """Every step costs 1 until a corner, and slipping can be undone."""
    transition = problems.slippery_maze(36, wall_fraction=0).to_scipy()
    ends = np.repeat(np.arange(1296) == 0, 4)
    transition, reward = sp.diags_array(1.0 - ends) @ transition, -np.ones((1296, 4))
    best = mg.policy_iteration(mg.MDP(transition, reward, 1, substochastic=True))
    assert_close(
        best.value,
        optimal_value(transition / np.maximum(transition.sum(axis=1), 0.5)[:, None], reward, 1 - 1e-10),
    )


def test_the_thesis_methods_take_their_textbook_steps(x64):
    table, reward = random_transition(3, 6, 2), np.random.default_rng(3).normal(size=(6, 2))

    def synchronous(value):
        return (reward + 0.9 * table @ value).max(axis=1)

    def modified(value):
        chosen = np.arange(6), (reward + 0.9 * table @ value).argmax(axis=1)
        for _ in range(5):
            value = reward[chosen] + 0.9 * table[chosen] @ value
        return value

    def exact(value):
        chosen = np.arange(6), (reward + 0.9 * table @ value).argmax(axis=1)
        return np.linalg.solve(np.eye(6) - 0.9 * table[chosen], reward[chosen])

    def gauss_seidel(value):
        value = value.copy()
        for state in range(6):
            value[state] = 0
            value[state] = (
                (reward[state] + 0.9 * table[state] @ value) / (1 - 0.9 * table[state, :, state])
            ).max()
        return value

    one_level = functools.partial(
        mg.policy_iteration, evaluation=lambda mrp: mg.build_hierarchy(mrp, mg.RugeStuben(), max_levels=1)
    )
    solvers = [SOLVERS[name] for name in ("synchronous", "modified", "exact", "gauss-seidel")]
    for solve, step in zip(
        [*solvers, one_level], (synchronous, modified, exact, gauss_seidel, exact), strict=True
    ):
        values = [np.zeros(6)]
        solve(
            mg.MDP(table, reward, 0.9),
            max_iterations=3,
            throw=False,
            callback=lambda value, _, seen=values: seen.append(value),
        )
        assert len(values) > 1
        assert_close(values[1:], [step(value) for value in values[:-1]], 1e-9)


def test_gauss_seidel_updates_its_values_in_place(optimised):
    """A copy for each entry would make a sweep quadratic in the states."""
    mdp = problems.slippery_maze(30)
    solve = jax.jit(
        lambda mdp: mg.value_iteration(mdp, order="gauss-seidel", state_rtol=None, throw=False).value
    )
    text = solve.lower(mdp).compile().as_text()
    assert "f64[902]" in text and not re.search(r"f64\[902\]\S* copy\(", text)


def test_running_out_of_iterations_raises_and_shows_progress(capsys):
    with pytest.raises(RuntimeError, match=r"after 5 iterations.*Raise max_iterations"):
        mg.value_iteration(two_states([STAY, STAY], [1, 1], 0.9), max_iterations=5, progress=True)
    assert "5iteration" in capsys.readouterr().err


class TestTransformations:
    table, reward = random_transition(1, 5, 3), np.random.default_rng(1).normal(size=(5, 3))
    allowed = np.arange(15).reshape(5, 3) % 4 > 0

    def quality(self, table, reward, value):
        return jnp.where(self.allowed, reward + 0.8 * table @ value, -1e9)

    @pytest.mark.parametrize("temperature", [None, 0.5])
    def test_derivatives_match_unrolled_value_iteration(self, x64, temperature):
        def ours(table, reward):
            best = mg.policy_iteration(
                mg.MDP(table, reward, 0.8, self.allowed), temperature=temperature, rtol=1e-10
            )
            return best.value[0] ** 2 + (0 if temperature is None else jnp.log(best.policy[1, 2]))

        def unrolled(table, reward):
            def backup(_, value):
                quality = self.quality(table, reward, value)
                return (
                    quality.max(axis=1)
                    if temperature is None
                    else temperature * jax.nn.logsumexp(quality / temperature, axis=1)
                )

            value = jax.lax.fori_loop(0, 200, backup, jnp.zeros(5))
            return value[0] ** 2 + (
                0
                if temperature is None
                else jax.nn.log_softmax(self.quality(table, reward, value) / temperature)[1, 2]
            )

        point = self.table.copy(), self.reward.copy()  # JAX caches a constant with its first dtype
        expected = jax.jit(jax.grad(unrolled, (0, 1)))(*point)
        for actual, truth in zip(jax.grad(ours, (0, 1))(*point), expected, strict=True):
            assert_close(actual, truth)
        assert_close(jax.jit(jax.hessian(ours, 1))(*point), jax.jit(jax.hessian(unrolled, 1))(*point))

    @pytest.mark.parametrize("solve", [mg.policy_iteration, mg.value_iteration])
    def test_jit_and_vmap(self, solve):
        mdp, scales = mg.MDP(self.table, self.reward, 0.8), np.array([1.0, -1e6, 0])
        best = jax.jit(jax.vmap(lambda scale: solve(mdp.replace(reward=scale * self.reward))))(scales)
        for scale, value in zip(scales, best.value, strict=True):
            assert_close(value, optimal_value(self.table.reshape(15, 5), scale * self.reward, 0.8))

    def test_action_values_advantages_and_greedy_policies(self):
        mdp, values = (
            mg.MDP(self.table, self.reward, 0.8, self.allowed),
            np.random.default_rng(2).normal(size=(2, 5)),
        )
        truth = np.where(
            self.allowed, self.reward + 0.8 * np.einsum("sat,bt->bsa", self.table, values), -np.inf
        )

        def mapped(function, **options):
            return jax.jit(jax.vmap(lambda value: function(mdp, value, **options)))(values)

        np.testing.assert_allclose(mapped(mg.action_values), truth, atol=1e-5)
        np.testing.assert_allclose(mapped(mg.advantages), truth - values[..., None], atol=1e-5)
        np.testing.assert_array_equal(mapped(mg.greedy_policy), truth.argmax(axis=2))
        assert_close(mapped(mg.greedy_policy, temperature=0.5), jax.nn.softmax(truth / 0.5), 1e-5)
        assert_close(
            jax.grad(lambda value: mg.action_values(mdp, value)[1, 2])(values[0]), 0.8 * self.table[1, 2]
        )

    def test_soft_control_under_jit_with_a_hierarchy(self):
        transition, reward, _ = models.DECISION_PROCESSES["slippery_maze"](400)
        mdp = mg.MDP(transition, reward, 0.99)
        hierarchy = mg.build_hierarchy(mdp.under(np.full((400, 4), 0.25)))
        best = jax.jit(lambda mdp: mg.policy_iteration(mdp, hierarchy, temperature=0.01))(mdp)
        assert_close(best.value, optimal_value(transition, reward, 0.99, 0.01))

    def test_discount_one_is_differentiable_outside_jit_and_explained_inside(self):
        def value(reward):
            return mg.policy_iteration(
                two_states([[0.5, 0.5], STAY], [-1, -1], 1).replace(reward=reward)
            ).value[0]

        reward = jnp.array([[-1.0, -1], [0, 0]])
        assert_close(jax.grad(value)(reward), [[2, 0], [0, 0]])
        with pytest.raises(Exception, match="needs a concrete model"):
            jax.block_until_ready(jax.jit(value)(reward))


@pytest.mark.parametrize(
    ("mdp", "value"),
    [
        (([[[1 - 1e-4], [1]]], [[1, -1]], 1), 1e4),
        (([[[1], [1]]], [[1, 2]], 1 - 2**-30), 2**31),
        (([[[1], [0]]], [[[-1], [-np.inf]]], 0.9), -10),
        ((sp.csr_array([[1], [0]]), sp.csr_array([[-1], [-np.inf]]), 0.9), -10),
    ],
)
def test_long_episodes_and_actions_forbidden_by_their_transitions(mdp, value):
    assert_close(mg.policy_iteration(mg.MDP(*mdp, substochastic=True)).value, [value])


def test_greedy_policy_keeps_a_best_action_that_ends_and_refuses_nan():
    ends = np.zeros((2, 3))
    mdp = mg.MDP(
        [[[0, 1, 0], [0, 0, 0]], ends.tolist(), ends.tolist()], [[0, 0], [1, 1], [2e6, 2e6]], 1, None, True
    )
    np.testing.assert_array_equal(mg.greedy_policy(mdp, [1, 1, 2e6]), [0, 0, 0])
    with pytest.raises(ValueError, match="value must be finite"):
        mg.greedy_policy(mdp, [np.nan, 0, 0])
