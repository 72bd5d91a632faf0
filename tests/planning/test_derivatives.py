import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.sparse import BCOO

import mgjax as mg
from mgjax import problems
from tests.references import assert_close, direct_value, random_transition


def test_frozen_lake_policy_gradient(mode):
    mdp = mg.MDP.from_gymnasium(gymnasium.make("FrozenLake-v1", map_name="8x8"), 0.99)

    def objective(logits, discount):
        return mg.evaluate(mdp.replace(discount=discount).under(jax.nn.softmax(logits))).value[0]

    value, (gradient, slope) = jax.jit(jax.value_and_grad(objective, (0, 1)))(
        jnp.tile(jnp.array([0.0, 1, 1, 0]), (64, 1)), 0.99
    )
    np.testing.assert_allclose(
        [value, np.linalg.norm(gradient), slope], [0.004288245925713, 0.001905131486323, 0.186529192175], 3e-6
    )


@pytest.mark.parametrize("reward", [0.0, 1.0])
def test_reward_gradient_at_any_scale(mode, reward):
    def loss(rewards, scale):
        return scale * mg.evaluate(mg.MRP(np.eye(3, k=1), rewards, 0.5, substochastic=True)).value[0]

    for scale in (1, 1e-9, 0):
        assert_close(jax.grad(loss)(jnp.full(3, reward), scale), scale * np.array([1, 0.5, 0.25]))


def test_the_way_to_an_absorbing_goal_keeps_its_gradient():
    chain = [[0, 1, 0], [0, 0, 1], [0, 0, 1]]
    assert_close(
        jax.grad(lambda reward: mg.evaluate(mg.MRP(chain, reward, 1)).value[0])(jnp.array([-1.0, 0, 0])),
        [1, 1, 0],
    )


@pytest.mark.parametrize("transposed", [False, True], ids=["evaluate", "occupancy"])
def test_both_modes_and_second_order_match_a_dense_solve(x64, transposed):
    rng = np.random.default_rng(0)
    point = random_transition(0, 3), rng.normal(size=3), rng.uniform(0.5, 0.95, 3)

    def ours(transition, vector, discount):
        mrp = mg.MRP(transition, vector, discount)
        return jnp.sin((mg.occupancy(mrp, vector) if transposed else mg.evaluate(mrp)).value).sum()

    def dense(transition, vector, discount):
        matrix = jnp.eye(3) - discount[:, None] * transition
        return jnp.sin(jnp.linalg.solve(matrix.T if transposed else matrix, vector)).sum()

    def derivatives(function):
        first = jax.grad(lambda point: function(*point))
        return jax.tree.leaves(jax.jit(lambda point: (first(point), jax.jacfwd(first)(point)))(point))

    for actual, expected in zip(derivatives(ours), derivatives(dense), strict=True):
        assert_close(actual, expected)


def test_policy_gradient_by_multigrid_is_accurate_in_float32_near_discount_one():
    with jax.enable_x64(True):
        wide = problems.two_queues(24)
        transition, reward = wide.to_scipy(), np.asarray(wide.reward)
    mdp, discount = mg.MDP(transition, reward, 0.999999), 0.999999
    hierarchy = mg.build_hierarchy(mdp.under(np.full((576, 2), 0.5)))
    logits = np.random.default_rng(0).normal(size=(576, 2)).astype(np.float32)
    gradient = jax.jit(
        jax.grad(lambda logits: mg.evaluate(mdp.under(jax.nn.softmax(logits)), hierarchy).value[0])
    )(logits)

    policy = np.exp(logits.astype(float))
    policy /= policy.sum(axis=1, keepdims=True)
    chain = np.einsum("sa,sat->st", policy, transition.toarray().reshape(576, 2, 576))
    value = direct_value(chain, (policy * reward).sum(axis=1), discount)
    advantage = reward + discount * (transition @ value).reshape(576, 2) - value[:, None]
    assert_close(
        gradient, direct_value(chain, np.eye(576)[0], discount, True)[:, None] * policy * advantage, 1e-4
    )


class TestSparseProbabilities:
    mrp = problems.swirl(20, 0.99)
    hierarchy = mg.build_hierarchy(mrp)
    matrix = BCOO.from_scipy_sparse(mrp.to_scipy())

    def value(self, data, **options):
        transition = BCOO((data, self.matrix.indices), shape=self.matrix.shape)
        return mg.evaluate(self.mrp.replace(transition=transition), self.hierarchy, **options).value

    def test_gradient(self):
        visits = direct_value(self.mrp.to_scipy(), np.eye(400)[0], 0.99, transposed=True)
        value, (rows, columns) = (
            direct_value(self.mrp.to_scipy(), self.mrp.reward, 0.99),
            np.asarray(self.matrix.indices).T,
        )
        gradient = jax.jit(jax.grad(lambda data: self.value(data)[0]))(self.matrix.data)
        assert_close(gradient, 0.99 * visits[rows] * value[columns], 1e-5)

    def test_a_failed_adjoint_raises_or_is_nan(self):
        """With no reward the first solve is trivial, so only the adjoint can fail."""

        def gradient(throw):
            def loss(reward):
                return mg.evaluate(
                    self.mrp.replace(reward=reward), self.hierarchy, max_cycles=1, throw=throw
                ).value[0]

            return jax.block_until_ready(jax.jit(jax.grad(loss))(jnp.zeros(400)))

        assert np.isnan(gradient(throw=False)).all()
        with pytest.raises(Exception, match="inside a derivative did not converge"):
            gradient(throw=True)
