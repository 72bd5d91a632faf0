"""Small values, rare endings and long horizons, with default settings, on the host and compiled."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse as sp
from jax.experimental.sparse import BCOO
from scipy.sparse.csgraph import dijkstra

import mgjax as mg
from experiments.benchmarks import hard_models as hard
from mgjax import problems
from tests.references import assert_close, compilations, direct_value

pytestmark = pytest.mark.usefixtures("optimised")


def mrp_of(arrays):
    return mg.MRP(*arrays, substochastic=True)


def mdp_of(arrays):
    return mg.MDP(*arrays, substochastic=True)


def test_a_rare_overflow(form):
    arrays = hard.overflow(60, 0.15, 0.45, 0.4)
    solution, truth = form(mg.evaluate)(mrp_of(arrays)), direct_value(*arrays)
    assert solution.value[60] == pytest.approx(6.92293e-26, rel=1e-5)
    assert (np.asarray(solution.value) >= 0).all()
    np.testing.assert_allclose(solution.value, truth, rtol=1e-3)
    assert (np.asarray(solution.state_bounds) <= 1e-3 * truth).all()


def test_multigrid_alone_reaches_the_small_states(mode):
    arrays = hard.overflow(40, 0.15, 0.45, 0.4)
    mrp, start = mrp_of(arrays), np.eye(1600)[40]
    solution, visits = (
        solve(mg.build_hierarchy(mrp))
        for solve in (lambda h: mg.evaluate(mrp, h), lambda h: mg.occupancy(mrp, start, h))
    )
    assert solution.method == visits.method == "multigrid"
    np.testing.assert_allclose(solution.value, direct_value(*arrays), rtol=1e-3)
    np.testing.assert_allclose(visits.value, direct_value(arrays[0], start, 1, transposed=True), rtol=1e-3)


def steps_to_goal(transition, policy):
    moves = hard.under(transition, policy)
    return dijkstra(moves.T, indices=moves.shape[0] - 1, unweighted=True)


@pytest.mark.parametrize("solve", [mg.policy_iteration, mg.value_iteration])
@pytest.mark.parametrize("sparse", [True, False])
def test_policies_are_right_far_from_the_goal(mode, solve, sparse):
    arrays = hard.labyrinth(40, 0, 0.9, sparse=sparse)
    best, shortest = solve(mdp_of(arrays)), steps_to_goal(arrays[0], np.ones((1600, 4)))
    # Beyond 300 steps of -1, float64 itself cannot tell the actions apart.
    told_apart = shortest <= (np.inf if sparse else 290)
    np.testing.assert_array_equal(
        steps_to_goal(arrays[0], np.eye(4)[best.policy])[told_apart], shortest[told_apart]
    )
    assert not sparse or best.value[0] == pytest.approx(1.02692e-12, rel=1e-5)


def test_a_lake_whose_start_is_nearly_hopeless(form):
    assert form(mg.policy_iteration)(mdp_of(hard.lake(64, 0.2, 0, 0.99))).value[0] == pytest.approx(
        6.29881e-9, rel=1e-5
    )


def test_large_residuals_that_are_allowed_do_not_swamp_tiny_ones_that_are_not():
    transition, reward, discount = arrays = hard.lake(300, 0.1, discount=0.999)
    value = np.asarray(mg.policy_iteration(mdp_of(arrays)).value, float)
    backed_up = (reward + discount * (transition @ value).reshape(reward.shape)).max(axis=1)
    np.testing.assert_allclose(value, backed_up, rtol=2e-3, atol=1e-37)


def test_the_smaller_of_two_tiny_risks(mode):
    best = mg.policy_iteration(mdp_of(([[[0, 3e-9], [0, 1e-9]], [[0, 0], [0, 0]]], [0, -1], 1)))
    assert best.policy[0] == 1 and best.value[0] == pytest.approx(-1e-9, rel=1e-6)


def test_a_break_even_gamble_ties_with_quitting(mode):
    best = mg.policy_iteration(mdp_of(([[[0, 0], [0, 0.5]], [[0, 0], [0, 0]]], [[0, -1], [2, 2]], 1)))
    assert_close(best.value, [0, 2])


def test_float32_storage_does_not_move_a_long_ruin(form):
    solution = form(mg.evaluate)(mrp_of(hard.ruin(19_999, 0.49995)))
    assert abs(float(solution.value[14_999]) - 0.35608574) <= float(solution.error_bound) + 5e-9


def test_rare_endings_and_tiny_probabilities_count(mode):
    assert_close(mg.evaluate(mg.MRP([[1 - 5e-6]], [1], 0.999999, substochastic=True)).value, [166_666.8])
    assert_close(mg.evaluate(mg.MRP([[1]], [1], 1, termination=[1e-12])).value, [1e12])
    assert_close(
        mg.evaluate(mg.MRP(np.float32([[1 - 2**-24]]), [1], 0.9999, substochastic=True)).value, [1e4]
    )
    leaving = mg.MRP([[1, 1e-46, 3e-46], [0, 0, 0], [0, 0, 0]], [0, 0, 1], 1, substochastic=True)
    for solve in mg.evaluate, jax.jit(mg.evaluate):
        assert_close(solve(leaving).value, [0.75, 0, 1])


def test_a_coarse_discount_is_refused_and_its_complement_is_not():
    with pytest.raises(ValueError, match="complement="):
        mg.MRP([[1]], [1], np.float32(0.999999))
    loop = mg.MRP([[1]], [1], 0.5)
    with pytest.raises(Exception, match="complement="):
        jax.block_until_ready(
            jax.jit(lambda discount: mg.evaluate(loop.replace(discount=discount)))(0.999999)
        )
    value, slope = jax.jit(
        jax.value_and_grad(lambda rest: mg.evaluate(loop.replace(complement=rest)).value[0])
    )(1e-6)
    np.testing.assert_allclose([value, slope], [1e6, -1e12], rtol=1e-6)
    with pytest.raises(ValueError, match="not both"):
        mg.MRP([[1]], [1], 0.5, complement=0.5)


def test_a_traced_bcoo_reads_as_its_own_todense():
    states, reward = jnp.arange(5), np.arange(5.0)
    ring = BCOO((jnp.ones(5), jnp.stack([states, states - 1], axis=1)), shape=(5, 5))
    truth = direct_value(np.asarray(ring.todense()), reward, 0.9)
    value = jax.jit(lambda matrix: mg.evaluate(mg.MRP(matrix, reward, 0.9)).value)
    assert_close(value(ring), truth)
    assert_close(mg.evaluate(mg.MRP(ring, reward, 0.9)).value, truth)
    assert_close(jax.jit(lambda matrix: value(2 * matrix + -1 * matrix))(ring), truth)


def test_a_nearly_deterministic_policy_in_a_training_loop():
    transition, reward, discount = hard.labyrinth(70, 0, 0.99999, gaps=0.2)
    mdp, rng = mdp_of((transition, reward, discount)), np.random.default_rng(0)
    logits = rng.normal(size=(4900, 4)).astype(np.float32)

    def loss(logits):
        solution = mg.evaluate(mdp.under(policy := jax.nn.softmax(logits)))
        return solution.value.mean(), (solution, policy)

    sharpen = jax.jit(
        lambda scales: jax.lax.map(lambda scale: jax.grad(loss, has_aux=True)(scale * logits), scales)
    )
    gradients, (solutions, policies) = sharpen(jnp.array([1.0, 20.0]))
    assert solutions.method[0] == "multigrid" != solutions.method[1]
    for gradient, value, policy in zip(gradients, solutions.value, np.asarray(policies, float), strict=True):
        policy /= policy.sum(axis=1, keepdims=True)
        chain = hard.under(transition, policy)
        # The chance of ending is tiny but real, so the reference must not take it for rounding.
        matrix = sp.csc_array(sp.eye_array(4900) - discount * chain)
        truth, visits = (
            sp.linalg.spsolve(matrix, (policy * reward).sum(axis=1)),
            sp.linalg.spsolve(matrix.T, np.full(4900, 1 / 4900)),
        )
        advantages = reward + discount * (transition @ truth).reshape(4900, 4) - truth[:, None]
        assert_close(value, truth)
        assert_close(gradient, visits[:, None] * policy * advantages, 1e-3)
    assert_close(mg.evaluate(mdp.under(policy)).value, truth)


def two_sided_well(depth):
    """From the middle, each end is reached only by `depth` heads in a row (Haddad & Monmege, 2018)."""
    middle, states = depth - 1, np.arange(2 * depth - 1)
    onward = states + np.sign(states - middle)
    inside, arm = (onward >= 0) & (onward < states.size), states != middle
    moves = [(onward * inside, 0.5 * inside * arm), (0 * states + middle, 0.5 * arm)]
    moves += [(0 * states + middle + side, chance * ~arm) for side, chance in ((-1, 0.7), (1, 0.3))]
    return hard.from_moves(moves), 0.5 * (states == 0), 1


def test_horizons_beyond_any_residual(mode):
    well = two_sided_well(100)
    assert mg.evaluate(mrp_of(well)).value[99] == pytest.approx(0.7, rel=1e-6)
    assert mg.policy_iteration(mdp_of(well)).value[99] == pytest.approx(0.7, rel=1e-6)
    loop = mrp_of(([[0, 1 - 1e-9, 1e-9, 0], [1 - 3e-9, 0, 0, 3e-9], [0] * 4, [0] * 4], [0, 0, 0, 1], 1))
    assert_close(mg.occupancy(loop, [1, 0, 0, 0]).value[2:], [0.25, 0.75])
    value, gradient = jax.jit(
        jax.value_and_grad(lambda reward: mg.evaluate(loop.replace(reward=reward)).value[0])
    )(loop.reward)
    np.testing.assert_allclose([value, *gradient], [0.75, 2.5e8, 2.5e8, 0.25, 0.75], rtol=1e-6)


@pytest.mark.parametrize(
    ("side", "holes", "seed"), [(32, 0.1, 0), (32, 0.1, 2), (40, 0.06, 0), (64, 0.05, 2), (64, 0.1, 1)]
)
def test_large_lakes_at_discount_one(side, holes, seed):
    arrays = hard.lake(side, holes, seed)
    best, value = mg.policy_iteration(mdp := mdp_of(arrays)), np.zeros(side**2)
    assert_close(mg.evaluate(mdp.under(best.policy)).value, best.value)
    for _ in range(3000):  # value iteration rises to the optimum from below
        value = (arrays[1] + (arrays[0] @ value).reshape(-1, 4)).max(axis=1)
    assert (value <= best.value + 1e-6).all() and best.value.max() <= 1


@pytest.mark.parametrize("temperature", [None, 0.1])
def test_an_avoidable_dead_end_is_worth_minus_infinity(mode, temperature):
    mdp = mdp_of(([[[0, 0.5], [0, 0]], [[0, 1], [0, 1]]], [[-1, -3], [-1, -1]], 1))
    best = mg.policy_iteration(mdp, temperature=temperature)
    np.testing.assert_array_equal(best.value, [-3, -np.inf])
    np.testing.assert_array_equal(mg.action_values(mdp, best.value)[0], [-np.inf, -3])
    assert mg.greedy_policy(mdp, best.value)[0] == 1
    gradient = jax.grad(
        lambda reward: mg.policy_iteration(mdp.replace(reward=reward), temperature=temperature).value[0]
    )
    np.testing.assert_array_equal(gradient(mdp.reward), [[0, 1], [0, 0]])


def test_a_dead_end_that_gains_is_an_error():
    swing = [[[0, 0.5, 0], [0, 0, 0]], [[0, 0, 1]] * 2, [[0, 1, 0]] * 2]
    np.testing.assert_array_equal(
        mg.policy_iteration(mdp_of((swing, [-1, 1, -2], 1))).value, [-1, -np.inf, -np.inf]
    )
    with pytest.raises(RuntimeError, match="state 1 is infinite"):
        mg.policy_iteration(mdp_of((swing, [-1, 2, -1], 1)))


def test_the_likelihood_of_rusts_model_stays_finite():
    mdp = mg.MDP(*hard.engine_replacement(300))

    def solve(cost):
        return mg.policy_iteration(mdp.replace(reward=mdp.reward.at[:, 1].set(-cost)), temperature=1.0)

    value, slope = jax.value_and_grad(lambda cost: solve(cost).log_policy.sum())(120.0)
    assert np.isfinite(value)
    assert_close(slope, (solve(121.0).log_policy.sum() - solve(119.0).log_policy.sum()) / 2, 1e-3)
    with pytest.raises(RuntimeError, match="log_policy"):
        jax.grad(lambda cost: jnp.log(solve(cost).policy).sum())(120.0)


def test_grad_outside_jit_solves_on_the_host():
    mrp = problems.grid_walk(70, 0.99)
    gradient = jax.grad(lambda reward: mg.evaluate(mrp.replace(reward=reward)).value[5])
    assert_close(
        gradient(mrp.reward), direct_value(mrp.to_scipy(), np.eye(1, 4900, 5)[0], 0.99, transposed=True)
    )
    with compilations() as events:
        gradient(mrp.reward)
    assert not events


def test_the_gradient_of_value_iteration_needs_no_dense_matrix():
    mdp = problems.two_queues(110, 0.9)
    program = jax.jit(jax.grad(lambda reward: mg.value_iteration(mdp.replace(reward=reward)).value.mean()))
    program = program.lower(mdp.reward).compile()
    assert program.memory_analysis().temp_size_in_bytes < 12_100**2
    assert program(mdp.reward).sum() == pytest.approx(10, rel=1e-5)


@pytest.mark.parametrize(
    "make",
    [
        lambda: problems.garnet(10**9),
        lambda: problems.slippery_maze(side=30_000),
        lambda: problems.mountain_car(40_000),
    ],
)
def test_a_huge_problem_is_refused_before_it_is_allocated(make):
    with pytest.raises(ValueError, match="The problem needs"):
        make()


def test_iterate_refuses_an_infinite_value():
    with pytest.raises(RuntimeError, match="state 0 is infinite"):
        mg.iterate(mg.MRP([[1]], [1], 1), mg.Jacobi(), 3)


def test_a_callback_runs_in_the_callers_mode():
    seen = []
    mg.policy_iteration(problems.two_queues(3), callback=lambda *_: seen.append(jnp.zeros(1).dtype))
    assert set(seen) == {np.dtype(np.float32)}


def test_each_remedy_works():
    mrp = problems.swirl(30, 0.999)
    with pytest.raises(RuntimeError, match=r"float32 cannot hold.*raise state_rtol.*jax_enable_x64"):
        mg.evaluate(mrp, state_rtol=1e-9)
    assert mg.evaluate(mrp, state_rtol=None).converged
    with pytest.raises(RuntimeError, match="out of the range of float32: rescale the reward"):
        mg.evaluate(mg.MRP([[1]], [1e38], 0.9))
    assert mg.evaluate(mg.MRP([[1]], [1e30], 0.9)).converged
    # The first action is worth 0.3 - 0.1·3, which is 0 but for rounding.
    cancelling = np.array([[0, 0.1], [0, 0]]), np.array([0.3, -3]), 1
    with jax.enable_x64(True):
        assert mg.evaluate(problems.swirl(30, 0.999), state_rtol=1e-9).converged
        assert mg.evaluate(mg.MRP([[1]], [1e38], 0.9)).converged
        assert mg.evaluate(mrp_of(cancelling)).converged
        with pytest.raises(RuntimeError, match=r"rounding of float64 limits the proof.*raise rtol"):
            mg.evaluate(mrp_of(cancelling), rtol=1e-16)
