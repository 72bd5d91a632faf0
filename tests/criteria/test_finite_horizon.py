import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import log_softmax

import mgjax as mg
from mgjax._models.functions import model
from tests.functions.worlds import WORLDS


def plain_loop(transition, rewards, discount, final, temperature=None):
    """The values, and the action values."""
    values, qualities = [final], []
    for reward in rewards[::-1]:
        qualities.insert(0, quality := reward + discount * transition @ values[0])
        values.insert(
            0,
            quality.max(axis=1)
            if temperature is None
            else temperature * np.logaddexp.reduce(quality / temperature, axis=1),
        )
    return np.array(values), np.array(qualities)


def test_frozen_lake_in_a_hundred_steps():
    lake = mg.MDP.from_gymnasium(gymnasium.make("FrozenLake-v1"), 1)
    assert mg.backward_induction(lake, 100).value[0, 0] == pytest.approx(0.744190, abs=6e-7)


@pytest.mark.parametrize("kind", ["dense", "sparse", "blocks"])
@pytest.mark.parametrize("temperature", [None, 0.5])
def test_it_equals_a_plain_loop(kind, temperature, monkeypatch):
    monkeypatch.setattr(model, "SMALL_MODEL", 0)
    world, rng = WORLDS["lattice"], np.random.default_rng(0)
    transition, reward = world.matrices(world.params, None)
    given = transition if kind == "dense" else sp.csr_array(transition.reshape(-1, 18))
    mdp = (
        world.build(world.params, 0.9) if kind == "blocks" else mg.MDP(given, reward, 0.9, substochastic=True)
    )
    final, varying = rng.normal(size=18), rng.normal(size=(7, 18, 3))
    for rewards in None, varying:
        paid = [reward] * 7 if rewards is None else np.where(reward > -np.inf, rewards, -np.inf)
        values, qualities = plain_loop(transition, paid, 0.9, final, temperature)

        def solve(final, rewards=rewards):
            return mg.backward_induction(mdp, 7, final, temperature, reward=rewards)

        for result in solve(final), jax.jit(solve)(final):
            assert_allclose(result.value, values, atol=1e-5)
            if temperature is None:
                assert_array_equal(result.policy, qualities.argmax(axis=2))
            else:
                assert_allclose(result.log_policy, log_softmax(qualities / temperature, axis=2), atol=3e-5)
                assert_allclose(result.policy.sum(axis=2), 1, atol=1e-5)


@pytest.mark.parametrize("limit", [0, model.SMALL_MODEL], ids=["blocks", "stored"])
def test_gradients_match_finite_differences(limit, monkeypatch):
    monkeypatch.setattr(model, "SMALL_MODEL", limit)
    world = WORLDS["lattice"]
    mdp = world.build(world.params, 1)

    def ours(params):
        result = mg.backward_induction(mdp.replace(params=params), 5, temperature=0.5)
        return result.value.sum() + result.log_policy[:, :, 0].sum()

    def plain(params):
        transition, reward = world.matrices(params, None)
        values, qualities = plain_loop(transition, [reward] * 5, 1, np.zeros(18), 0.5)
        return values.sum() + log_softmax(qualities / 0.5, axis=2)[:, :, 0].sum()

    expected = [(plain(world.params + step) - plain(world.params - step)) / 2e-6 for step in 1e-6 * np.eye(3)]
    assert_allclose(jax.grad(ours)(jnp.asarray(world.params)), expected, rtol=1e-4)


def test_a_chain_under_vmap():
    chain, rewards = mg.MRP([[0.5, 0.5], [0, 1]], [0, 0], 1), np.arange(12.0).reshape(2, 3, 2)
    result = jax.vmap(lambda reward: mg.backward_induction(chain, 3, reward=reward))(rewards)
    for value, reward in zip(result.value, rewards, strict=True):
        assert_allclose(
            value, plain_loop(np.array([[[0.5, 0.5]], [[0, 1]]]), reward[..., None], 1, np.zeros(2))[0]
        )
    assert result.policy is None


def test_no_steps_and_too_many():
    mdp = mg.MDP([[[1], [1]]], [[1, 2]], 1)
    result = mg.backward_induction(mdp, 0, [5])
    assert result.value.tolist() == [[5]] and result.policy.shape == (0, 1)
    with pytest.raises(ValueError, match="GiB"):
        mg.backward_induction(mdp, 10**10)
    with pytest.raises(ValueError, match="one row for each step"):
        mg.backward_induction(mdp, 3, reward=np.zeros((2, 1, 2)))
    with pytest.raises(Exception, match="not finite"):
        jax.jit(lambda row: mg.backward_induction(mg.MRP(row, [1], 1), 2).value)(
            np.array([[0.5]])
        ).block_until_ready()
