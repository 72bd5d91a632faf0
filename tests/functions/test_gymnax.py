from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import mgjax as mg

gymnax = pytest.importorskip("gymnax")


def test_optimal_policies_earn_their_values_in_the_real_environments(tmp_path):
    from experiments.examples import gymnax_worlds

    means = gymnax_worlds.main(tmp_path, quick=True)
    assert_allclose(means["Catch-bsuite"], 0.98**8, rtol=1e-5)
    assert_allclose(means["DeepSea-bsuite"], 0.98**7 - 0.01 / 8 * (0.98 ** np.arange(8)).sum(), rtol=1e-5)
    for value, earned in means.values():
        assert earned == pytest.approx(value, rel=0.04)


def test_a_random_step_needs_samples_and_is_then_estimated():
    env, params = gymnax.make("FourRooms-misc")
    with pytest.raises(ValueError, match=r"random at the state .*num_samples"):
        mg.MDP.from_gymnax(env, 0.9, params.replace(fail_prob=0.001))
    mdp = mg.MDP.from_gymnax(env, 0.9, num_samples=2000)
    assert mdp.estimated and "estimated" in repr(mdp) and mdp.num_states == 103
    # A move fails with chance 1/3, and then goes each other way with 1/9.
    chances = mdp.to_scipy().data
    assert abs(9 * chances - np.rint(9 * chances)).max() < 0.45
    with pytest.raises(ValueError, match="no derivative"):
        jax.grad(lambda chance: mdp.replace(params=params.replace(fail_prob=chance)).reward.sum())(0.3)


def test_a_counter_that_the_step_needs_stays_in_the_state():
    env, params = gymnax.make("DiscountingChain-bsuite")
    mdp = mg.MDP.from_gymnax(env, 1, params)
    assert mg.policy_iteration(mdp).value[0] == pytest.approx(1.1)


def test_the_pendulum_is_differentiable_in_its_params():
    env, params = gymnax.make("Pendulum-v1")
    grid = mg.Grid([-np.pi, -8], [np.pi, 8], (12, 10), periodic=[0])
    mdp = mg.MDP.from_gymnax(env.with_transition_gradients(), 0.9, space=grid, actions=[-1.5, 1.5])

    def value(gravity):
        return mg.policy_iteration(mdp.replace(params=params.replace(g=gravity)), temperature=1).value.mean()

    assert jax.grad(value)(jnp.float32(10)) == pytest.approx(
        float(value(10.02) - value(9.98)) / 0.04, rel=0.02
    )


def test_the_discount_has_a_derivative_where_params_have_none():
    mdp = mg.MDP.from_gymnax(gymnax.make("Catch-bsuite")[0], 0.9)
    in_blocks = partial(mg.policy_iteration, devices=jax.devices()[:1])
    slope = jax.grad(lambda discount: in_blocks(mdp.replace(discount=discount)).value[0])(0.9)
    assert slope == pytest.approx(8 * 0.9**7, rel=1e-5)


def test_mistakes_point_to_the_right_call():
    env, params = gymnax.make("MountainCar-v0")
    with pytest.raises(ValueError, match=r"continuous.*Grid.*position, velocity"):
        mg.MDP.from_gymnax(env, 0.9)
    with pytest.raises(ValueError, match="more of its state"):
        mg.MDP.from_gymnax(env, 0.9, space=mg.Grid(-1.2, 0.6, 10))
    with pytest.raises(TypeError, match="from_gymnax"):
        mg.MDP.from_gymnasium(env, 0.9)
    with pytest.raises(TypeError, match="returns"):
        mg.MDP.from_gymnax((env, params), 0.9)
