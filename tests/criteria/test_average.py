"""Gain, bias and stationary distributions, against dense algebra and a linear programme."""

import os
from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal
from scipy.linalg import block_diag
from scipy.optimize import linprog

import mgjax as mg
from experiments.benchmarks import continuing, hard_models
from mgjax import problems, td

EXAMPLES = int(os.environ.get("MGJAX_EXAMPLES", 25))


def limit_matrix(transition):
    """lim (1/T) Σ Pᵗ, by squaring the lazy chain."""
    limit = (transition + np.eye(len(transition))) / 2
    for _ in range(70):
        limit = limit @ limit
        limit /= limit.sum(axis=1, keepdims=True)
    return limit


def gain_and_bias(transition, reward):
    limit = limit_matrix(transition)
    return limit @ reward, np.linalg.solve(np.eye(len(reward)) - transition + limit, reward - limit @ reward)


def best_gain(transition, reward):
    """The programme of Puterman (1994), section 9.3: the least g with g ≥ Pg and g + h ≥ r + Ph."""
    size, allowed = len(reward), np.isfinite(reward).ravel()
    own = np.repeat(np.eye(size), reward.shape[1], axis=0)
    fall = own - transition.reshape(-1, size)
    limits = np.block([[fall[allowed], 0 * fall[allowed]], [own[allowed], fall[allowed]]])
    floors = np.r_[np.zeros(allowed.sum()), reward.ravel()[allowed]]
    return linprog(np.repeat([1, 0], size), -limits, -floors, bounds=(None, None)).x[:size]


def random_moves(rng, size, num_actions):
    """Groups that may be closed or periodic, and states outside them that lead anywhere."""
    groups, phases = (
        rng.integers(rng.integers(1, 5), size=size),
        np.arange(size) % (period := rng.integers(1, 4)),
    )
    fits = (groups[:, None] == groups) & ((phases[:, None] + 1) % period == phases)
    fits = fits[:, None] | (rng.random((size, num_actions, 1)) < rng.choice([0, 0.1, 0.4]))
    odds = fits * rng.uniform(0.1, 1, (size, num_actions, size))
    odds *= odds >= np.sort(odds)[..., [-min(rng.integers(1, 4), size)]]
    odds += (odds.sum(axis=2, keepdims=True) == 0) * np.eye(size)[:, None]
    return odds / odds.sum(axis=2, keepdims=True)


def check_chain(transition, reward, start, result, shares):
    result, shares = jax.device_get((result, shares))
    gain, bias = gain_and_bias(transition, reward)
    noise = 1e-14 * (1 + abs(bias).max()) ** 2  # of the dense solve
    assert result.converged and abs(result.gain - gain).max() <= result.gain_bound + 1e-14
    assert abs(np.float64(result.bias) - bias).max() <= result.error_bound + noise
    errors = abs(np.float64(shares.value) - start @ limit_matrix(transition))
    assert shares.converged and errors.sum() <= shares.error_bound + 1e-13
    assert (errors <= shares.state_bounds + 1e-14).all()


def test_random_chains(mode):
    for seed in range(4 * EXAMPLES):
        rng = np.random.default_rng(seed)
        size = rng.integers(1, 60)
        transition, start = random_moves(rng, size, 1)[:, 0], rng.dirichlet(np.ones(size))
        reward = rng.normal(size=size) * (rng.random(size) < rng.choice([0.1, 1]))
        mrp = mg.MRP(sp.csr_array(transition) if seed % 2 else transition, reward, rng.random())
        check_chain(
            transition, reward, start, mg.evaluate_average(mrp), mg.stationary_distribution(mrp, start)
        )


def exact_average(transition, reward):
    """For an irreducible chain, in fractions. The last row of each system is its normalisation."""

    def solve(rows, rhs):
        table = np.column_stack([rows, rhs])
        for k in range(len(table)):
            table[[k, pivot]] = table[[pivot := k + (table[k:, k] != 0).argmax(), k]]
            table[k] /= table[k, k]
            table -= np.outer(table[:, k] - np.eye(len(table), dtype=int)[k], table[k])
        return table[:, -1]

    moves, reward = (np.vectorize(Fraction)(part) for part in (transition, reward))
    fall = np.eye(len(moves), dtype=int) - moves / moves.sum(axis=1, keepdims=True)
    shares = solve(np.vstack([fall.T[:-1], 0 * reward + 1]), np.eye(len(moves), dtype=int)[-1])
    bias = solve(np.vstack([fall[:-1], shares]), np.append((reward - shares @ reward)[:-1], 0))
    return np.float64(shares), float(shares @ reward), np.float64(bias)


def test_chances_of_many_sizes_against_exact_arithmetic():
    for seed in range(2 * EXAMPLES):
        rng = np.random.default_rng(seed)
        size = rng.integers(2, 8)
        edges = (rng.random((size, size)) < 0.3) | np.roll(np.eye(size, dtype=bool), 1, axis=1)
        odds = edges * 10.0 ** -rng.uniform(0, rng.choice([3, 10, 25]), (size, size))
        transition, reward = (
            odds / odds.sum(axis=1, keepdims=True),
            rng.normal(size=size) * (rng.random(size) < 0.6),
        )
        mrp, (shares, gain, bias) = mg.MRP(transition, reward, 1), exact_average(transition, reward)
        result, found = jax.device_get(
            (mg.evaluate_average(mrp, throw=False), mg.stationary_distribution(mrp))
        )
        assert (abs(found.value - shares) <= found.state_bounds).all(), seed
        assert result.converged and abs(np.float64(result.gain) - gain).max() <= result.gain_bound, seed
        assert abs(result.bias - bias).max() <= result.error_bound, seed


def test_random_chains_under_jit_and_vmap():
    rng = np.random.default_rng(0)
    transitions = np.stack([random_moves(rng, 20, 1)[:, 0] for _ in range(60)]).astype(np.float32)
    rewards, start = np.float32(rng.normal(size=(60, 20))), np.full(20, 0.05)

    @jax.jit
    @jax.vmap
    def solve(transition, reward):
        mrp = mg.MRP(transition, reward, 0.5)
        return mg.evaluate_average(mrp), mg.stationary_distribution(mrp, start)

    results = jax.tree.map(np.asarray, solve(transitions, rewards))
    for k, transition in enumerate(np.float64(transitions)):
        transition /= transition.sum(axis=1, keepdims=True)
        check_chain(
            transition, np.float64(rewards[k]), start, *jax.tree.map(lambda leaf, k=k: leaf[k], results)
        )


def test_random_decision_processes(mode):
    for seed in range(2 * EXAMPLES):
        rng = np.random.default_rng(seed)
        size, num_actions = rng.integers(1, 30), rng.integers(1, 4)
        transition, reward = random_moves(rng, size, num_actions), rng.normal(size=(size, num_actions))
        reward = reward.round() if seed % 2 else reward  # with ties
        reward[:, 1:][rng.random((size, num_actions - 1)) < 0.2] = -np.inf
        best = jax.device_get(mg.optimise_average(mg.MDP(transition, reward, 0.5)))
        assert abs(best.gain - best_gain(transition, reward)).max() <= best.gain_bound + 1e-9, seed
        gain, bias = gain_and_bias(*(part[np.arange(size), best.policy] for part in (transition, reward)))
        assert max(abs(best.gain - gain).max(), abs(best.bias - bias).max()) <= best.error_bound + 1e-10, seed


def test_a_better_class_beyond_the_first_discount_is_found():
    """Staying pays 1. Leaving costs 1e8 once, and then pays 2."""
    mdp = mg.MDP([[[1, 0], [0, 1]], [[0, 1], [0, 1]]], [[1, -1e8], [2, 2]], 1)
    assert_array_equal(mg.optimise_average(mdp).gain, [2, 2])


def birth_and_death(up, down):
    transition = sp.diags_array([up[:-1], down[1:]], offsets=[1, -1])
    logarithms = np.r_[0, np.cumsum(np.log(up[:-1] / down[1:]))]
    shares = np.exp(logarithms - logarithms.max())
    return transition + sp.diags_array(1 - transition.sum(axis=1)), shares / shares.sum()


def test_two_wells_that_hardly_meet(mode):
    up = np.where(np.arange(41) < 20, 0.1, np.where(np.arange(41) > 20, 0.9, 0.5))
    transition, shares = birth_and_death(up, 1 - up)
    mrp = mg.MRP(transition, np.arange(41) > 20, 0.9)
    assert_allclose(mg.stationary_distribution(mrp).value, shares, rtol=1e-6)
    assert_allclose(td.stationary_distribution(mrp), shares, rtol=1e-6)
    result = mg.evaluate_average(mrp)
    assert_allclose(result.gain, 0.5, rtol=1e-6)
    # The flow of excess reward across each edge decides the bias's step along it.
    steps = np.cumsum(shares * (0.5 - (np.arange(41) > 20)))[:20] / (shares * up)[:20]
    assert_allclose(result.bias[0], -steps.sum(), rtol=1e-5)


def test_a_narrow_peak_far_from_both_ends_and_a_rare_reward():
    share = np.arange(3001) / 3000
    transition, shares = birth_and_death((1 - share) / 2, share / 2)
    mrp = mg.MRP(transition, np.arange(3001) == 1750, 1)
    assert_allclose(mg.stationary_distribution(mrp).value, shares, rtol=1e-3, atol=1e-38)
    assert shares[1750] < 1e-19
    assert_allclose(mg.evaluate_average(mrp).gain, shares[1750], rtol=1e-3)


@pytest.mark.parametrize("traced", [False, True])
def test_a_large_chain_by_multigrid(traced):
    """A walk on a weighted graph spends its time in proportion to each state's total weight."""
    side = 11 if traced else 30
    line, rng = sp.eye_array(side, k=1), np.random.default_rng(0)
    weights = sp.csr_array(sp.kronsum(sp.kronsum(line, line), line))
    weights.data = rng.uniform(1, 3, weights.nnz)
    totals, reward = (weights + weights.T).sum(axis=1), np.sin(np.arange(side**3) / side**3 * 5)
    transition, shares = sp.diags_array(1 / totals) @ (weights + weights.T), totals / totals.sum()
    mrp = mg.MRP(transition, reward, 1)
    with jax.enable_x64(True):
        solve = jax.jit if traced else lambda function: function
        result = solve(lambda reward: mg.evaluate_average(mrp.replace(reward=reward)))(reward)
    gain, bias = np.asarray(result.gain), np.asarray(result.bias)
    assert result.method == "multigrid" and abs(gain - shares @ reward).max() <= result.gain_bound
    assert (
        abs(reward + transition @ bias - bias - gain).max() < 1e-5
        and abs(shares @ bias) <= result.error_bound
    )
    assert_allclose(mg.stationary_distribution(mrp).value, shares, rtol=1e-5)


def three_classes():
    """Two closed classes, one of them periodic, an absorbing state, and two transient states."""
    mask = block_diag(np.ones((3, 3)), np.kron([[0, 1], [1, 0]], np.ones((2, 2))), [[1.0]], np.ones((2, 2)))
    mask[8:] = 1
    return mask


@pytest.mark.parametrize(
    "mask, wrap",
    [(np.tri(10, k=1) * (np.arange(10) < 9), None), (three_classes(), None), (three_classes(), jax.jit)],
)
def test_derivatives_match_finite_differences(mask, wrap):
    rng = np.random.default_rng(0)
    point, direction, weights = rng.normal(size=(12, 10)), rng.normal(size=(12, 10)), rng.normal(size=(3, 10))

    def parts(point, xp):
        odds, start = mask * xp.exp(point[:10]), xp.exp(point[11])
        return odds / odds.sum(axis=1, keepdims=True), point[10], start / start.sum()

    def ours(point):
        transition, reward, start = parts(point, jnp)
        result = mg.evaluate_average(mrp := mg.MRP(transition, reward, 1))
        return (
            weights * jnp.stack([result.gain, result.bias, mg.stationary_distribution(mrp, start).value])
        ).sum()

    def dense(point):
        transition, reward, start = parts(point, np)
        return (weights * [*gain_and_bias(transition, reward), start @ limit_matrix(transition)]).sum()

    gradient = (wrap or (lambda function: function))(jax.grad(ours))(jnp.asarray(point))
    for step in 1e-6 * direction * np.eye(12)[:, :, None]:
        expected = (dense(point + step) - dense(point - step)) / 2
        assert float((gradient * step).sum()) == pytest.approx(expected, rel=1e-3, abs=1e-11)


def test_the_policy_gradient_and_its_derivative(x64):
    mdp, rng = problems.two_queues(4), np.random.default_rng(0)
    logits, step = rng.normal(size=(16, 2)), 1e-5 * rng.normal(size=(16, 2))
    gradient = jax.grad(lambda logits: mg.evaluate_average(mdp.under(jax.nn.softmax(logits))).gain[0])
    # The policy gradient theorem of Sutton, McAllester, Singh and Mansour (2000).
    policy, transition = np.asarray(jax.nn.softmax(logits)), mdp.to_scipy().toarray().reshape(16, 2, 16)
    chain = np.einsum("sa,sat->st", policy, transition)
    quality = transition @ gain_and_bias(chain, np.asarray(mdp.reward)[:, 0])[1]
    advantages = quality - (policy * quality).sum(axis=1, keepdims=True)
    assert_allclose(gradient(logits), limit_matrix(chain)[0][:, None] * policy * advantages, atol=1e-10)
    expected = (gradient(logits + step) - gradient(logits - step)) / 2
    assert_allclose(jax.jvp(gradient, (logits,), (step,))[1], expected, atol=1e-12)


def test_the_optimal_gain_under_jit_and_grad():
    mdp = problems.two_queues(4)
    gradient = jax.jit(jax.grad(lambda reward: mg.optimise_average(mdp.replace(reward=reward)).gain[0]))(
        mdp.reward
    )
    policy = mg.optimise_average(mdp).policy
    shares = limit_matrix(mdp.under(policy).to_scipy().toarray())[0]
    assert_allclose(gradient, shares[:, None] * np.eye(2)[policy], atol=1e-6)


def test_river_swim():
    transition, reward, _ = hard_models.river_swim(300)
    best = mg.optimise_average(mg.MDP(transition, reward, 1))
    assert (best.policy == 1).all()
    assert_allclose(best.gain, 6 / 7, rtol=1e-6)  # each state is seven times as likely as the one before


@pytest.mark.parametrize("devices", [None, jax.devices()[:1]], ids=["stored", "blocks"])
@pytest.mark.parametrize("make", [continuing.access_control, continuing.stock])
def test_models_from_functions(make, devices):
    mdp = make()
    transition = mdp.to_scipy().toarray().reshape(mdp.num_states, mdp.num_actions, -1)
    best = mg.optimise_average(mdp, devices=devices)
    assert_allclose(best.gain, best_gain(transition, np.float64(mdp.reward)), rtol=2e-6)


def test_several_classes_in_blocks():
    def step(state, action, params):
        """Move on or stay. Staying pays most at 1, and next most at 3."""
        return jnp.minimum(state + action, 4), 1, (1 - action) * jnp.array([0, 5, 1, 3, 2])[state], False

    best = mg.optimise_average(mg.MDP.from_function(step, mg.Lattice(5), 2, 1), devices=jax.devices()[:1])
    assert_array_equal(best.gain, [5, 5, 3, 3, 2])


def test_an_ending_that_no_good_policy_takes_is_refused_in_blocks():
    mdp = mg.MDP.from_function(
        lambda state, action, _: (state, 1, -action, action * state == 2), mg.Lattice(3), 2, 1
    )
    with pytest.raises(ValueError, match="can end at state 2, action 1"):
        mg.optimise_average(mdp, devices=jax.devices()[:1])


def test_errors():
    ending = mg.MRP([[0, 1], [0.5, 0]], [1, 1], 0.9, substochastic=True)
    for solve in mg.evaluate_average, mg.stationary_distribution:
        with pytest.raises(ValueError, match="can end at state 1"):
            solve(ending)
    with pytest.raises(ValueError, match="can end at state 0, action 1"):
        mg.optimise_average(mg.MDP([[[1], [0]]], [[1, 2]], 0.9, substochastic=True))
    assert mg.optimise_average(mg.MDP([[[1], [0]]], [[1, -np.inf]], 0.9)).gain == 1
    with pytest.raises(RuntimeError, match=r"states 0 and 1 never reach each other. Pass start"):
        mg.stationary_distribution(mg.MRP(np.eye(2), [0, 1], 1))
    with pytest.raises(RuntimeError, match="evaluate_average"):
        mg.evaluate(mg.MRP([[1]], [1], 1))
    with pytest.raises(RuntimeError, match="optimise_average"):
        mg.policy_iteration(mg.MDP([[[1]]], [[1]], 1))
    with pytest.raises(Exception, match="can end"):
        jax.jit(mg.stationary_distribution)(ending).value.block_until_ready()


def test_the_fixed_point_follows_where_episodes_start():
    mrp = mg.MRP([[0, 1], [0, 0]], [1, 3], 0.5, substochastic=True)
    # One shared weight w: from state 0, (1 - w/2) + (3 - w) = 0.
    assert_allclose(
        [td.fixed_point(mrp, np.ones((2, 1)), start=start)[0] for start in (0, 1)], [8 / 3, 3], rtol=1e-6
    )
