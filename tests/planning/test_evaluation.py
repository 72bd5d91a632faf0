import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse as sp

import mgjax as mg
from experiments.benchmarks import models
from mgjax import problems
from tests.references import assert_close, compilations, direct_value

ENVIRONMENTS = {
    "Taxi-v4": ({}, -384.804036836, -9681.79297189),
    "FrozenLake-v1": ({"map_name": "8x8"}, 0.00109961481037, 0.00190371334908),
    "CliffWalking-v1": ({}, -1072.23602668, -65375.1303988),
}


@pytest.mark.parametrize("name", ENVIRONMENTS)
def test_uniform_policy_on_gymnasium(mode, name):
    options, *expected = ENVIRONMENTS[name]
    env = gymnasium.make(name, **options)
    for discount, truth in zip((0.99, 1), expected, strict=True):
        mdp = mg.MDP.from_gymnasium(env, discount)
        solution = mg.evaluate(mdp.under(np.full(mdp.reward.shape, 1 / mdp.num_actions)))
        assert solution.value.dtype == solution.error_bound.dtype == mode
        assert env.unwrapped.initial_state_distrib @ np.asarray(solution.value) == pytest.approx(
            truth, rel=2e-6
        )


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        (([[0.6, 0.4], [0.4, 0.6]], [1, 0], 0.99), [50.62344, 49.37656]),
        (([[0.6, 0.4], [0.4, 0.6]], [0, 0], 0.99), [0, 0]),
        ((sp.coo_array(([0.5, 0.5], ([0, 0], [0, 0]))), [1], 0.9), [10]),
        (([[0.5]], [1], 0.9, True), [1 / 0.55]),
        (([[1]], [1], 0.9999), [10_000]),
        (([[1]], [1], 1 - 2**-40), [2**40]),
        (([[0, 1], [0, 1]], [-1, 0], 1), [-1, 0]),
        (([[0, 1], [1, 0]], [1, 2], [1, 0.5]), [6, 5]),
        (([[1 - 1e-12, 1e-12], [0, 1]], [1, 0], 1), [1e12, 0]),
    ],
)
def test_small_cases(mode, model, expected):
    solution = mg.evaluate(mg.MRP(*model))
    assert solution.converged
    assert_close(solution.value, expected)


@pytest.mark.parametrize("guess", [10, 0, 1e30, np.nan])
def test_any_guess_gives_the_answer(mode, guess):
    assert_close(mg.evaluate(mg.MRP([[1]], [1], 0.9), guess=[guess]).value, [10])
    assert mg.evaluate(mg.MRP([[1]], [0], 0.9), guess=[guess]).value == 0


def test_a_million_self_loops():
    assert_close(mg.evaluate(mg.MRP(sp.eye_array(10**6), np.ones(10**6), 0.9)).value, np.full(10**6, 10))


def test_directed_ring(mode):
    ring = mg.MRP(sp.eye_array(1000, k=1) + sp.eye_array(1000, k=-999), np.eye(1000)[0], 0.999)
    assert mg.evaluate(ring).value[0] == pytest.approx(1.581516, abs=2e-6)


MOST_CYCLES = {
    "walk": 2, "ring": 2, "grid2": 16, "grid3": 16, "maze": 22, "swirl": 28, "greedy": 26,
    "tandem": 24, "garnet": 10, "clusters": 12,
    "shuffled swirl": 32, "restart": 22, "teleport": 18, "wide rows": 20,
}  # fmt: skip


def by_multigrid(mrp, compiled):
    """A hierarchy that is given is used, whatever would have been chosen."""
    return (jax.jit(mg.evaluate) if compiled else mg.evaluate)(mrp, mg.build_hierarchy(mrp), state_rtol=None)


@pytest.mark.parametrize("compiled", [False, True], ids=["host", "compiled"])
@pytest.mark.parametrize("name", MOST_CYCLES)
def test_few_cycles_reach_the_float64_truth(name, compiled):
    arrays = (models.CHAINS | models.OTHER_CHAINS)[name](3000 if name in ("garnet", "clusters") else 8000)
    solution = by_multigrid(mg.MRP(*arrays), compiled)
    assert 0 < solution.num_cycles <= MOST_CYCLES[name] and solution.method == "multigrid"
    assert solution.error_bound <= 1e-6 * abs(solution.value).max()
    assert_close(solution.value, direct_value(*arrays))


@pytest.mark.usefixtures("optimised")
def test_float32_is_right_near_discount_one(form, optimised):
    transition, reward, _ = models.CHAINS["greedy"](2500)
    for discount in (0.999999, 1 - 1e-7):
        assert_close(
            form(mg.evaluate)(mg.MRP(transition, reward, discount)).value,
            direct_value(transition, reward, discount),
            2e-6,
        )


@pytest.mark.parametrize("compiled", [False, True], ids=["host", "compiled"])
def test_colliding_flows_converge_by_adapting_the_occupancy(compiled):
    transition, reward, discount = models.OTHER_CHAINS["controlled queues"](22_500)
    solution = by_multigrid(mg.MRP(transition, reward, discount), compiled)
    assert solution.method == "multigrid"
    assert_close(solution.value, direct_value(transition, reward, discount))


def test_a_long_undiscounted_corridor(form):
    """The expected time to leave a walk, i·(n + 1 - i), is 2.5e9 steps here."""
    size = 100_000
    corridor = mg.MRP(
        sp.diags_array([0.5, 0.5], offsets=[-1, 1], shape=(size, size)), np.ones(size), 1, substochastic=True
    )
    position = np.arange(1.0, size + 1)
    assert_close(form(mg.evaluate)(corridor).value, position * (size + 1 - position))


def test_occupancy(mode, form):
    transition, reward, _ = models.CHAINS["swirl"](1600)
    start = np.eye(1600)[7]
    solution, truth = (
        form(lambda mrp: mg.occupancy(mrp, start + 0 * mrp.reward))(mg.MRP(transition, reward, 0.999999)),
        direct_value(transition, start, 0.999999, True),
    )
    assert abs(np.asarray(solution.value) - truth).sum() <= 2e-6 * truth.sum()
    assert solution.error_bound <= 1e-6 * truth.sum()


# 0 and 1 lead to the closed pair {2, 3}; 4 is a closed state of its own; 5 ends.
REDUCIBLE = np.array(
    [
        [0, 1, 0, 0, 0, 0],
        [0.5, 0, 0.5, 0, 0, 0],
        [0, 0, 0, 1, 0, 0],
        [0, 0, 1, 0, 0, 0],
        [0, 0, 0, 0, 1, 0],
        [0, 0, 0, 0, 0, 0.5],
    ]
)


@pytest.mark.parametrize("transform", [lambda function: function, jax.jit], ids=["eager", "jit"])
def test_closed_classes(transform):
    value = transform(lambda table, reward: mg.evaluate(mg.MRP(table, reward, 1, True)).value)
    assert_close(value(REDUCIBLE, np.array([1.0, 0, 0, 0, 0, 1])), [2, 1, 0, 0, 0, 2])
    for reward, state in (([0, 0, 0, 0, 1e-9, 0], 4), ([0.0, 0, 1, -1, 0, 0], 2)):
        with pytest.raises(Exception, match=f"value of state {state} is infinite"):
            jax.block_until_ready(value(REDUCIBLE, np.array(reward)))
    visits = transform(lambda start: mg.occupancy(mg.MRP(REDUCIBLE, np.zeros(6), 1, True), start).value)
    assert_close(visits(np.eye(6)[5]), 2 * np.eye(6)[5])
    with pytest.raises(Exception, match="occupancy of state 2 is infinite"):
        jax.block_until_ready(visits(np.eye(6)[5] + 1e-20 * np.eye(6)[0]))


def test_vmap_over_discounts_reports_each_member(mode):
    loop = mg.MRP([[1]], [1], 0.3)
    solutions = jax.vmap(lambda discount: mg.evaluate(loop.replace(discount=discount), throw=False))(
        jnp.array([0.5, 0.9, 1])
    )
    assert_close(solutions.value[:2, 0], [2, 10])
    np.testing.assert_array_equal(solutions.converged, [True, True, False])
    assert solutions.error_bound[2] == np.inf


class TestWithAHierarchy:
    mrp = problems.swirl(30, 0.999)
    hierarchy = mg.build_hierarchy(problems.grid_walk(30, 0.5))
    truth = direct_value(mrp.to_scipy(), mrp.reward, 0.999)

    def test_it_follows_another_model_and_compiles_once(self):
        solve = jax.jit(mg.evaluate)
        assert_close(solve(self.mrp, self.hierarchy, rtol=1e-6, max_cycles=200).value, self.truth)
        other = problems.epsilon_greedy_walk(30, 0.9999)
        with compilations() as events:
            solutions = [
                form(other, self.hierarchy, rtol=5e-7, max_cycles=60) for form in (solve, mg.evaluate)
            ]
        assert not events
        for solution in solutions:
            assert solution.method == "multigrid"
            assert_close(solution.value, direct_value(other.to_scipy(), other.reward, 0.9999))

    def test_a_capped_solve_raises_or_gives_a_true_bound(self):
        with pytest.raises(RuntimeError, match=r"after 3 cycles.*Raise max_cycles"):
            mg.evaluate(self.mrp, self.hierarchy, max_cycles=3)
        with pytest.raises(RuntimeError, match="float32 cannot hold"):
            mg.evaluate(self.mrp, self.hierarchy, rtol=1e-9)
        solution = mg.evaluate(self.mrp, self.hierarchy, max_cycles=3, throw=False)
        assert not solution.converged
        assert 1e-6 < abs(solution.value - self.truth).max() <= solution.error_bound < np.inf

    def test_one_of_another_graph_costs_only_time(self):
        ring = problems.shuffled_ring(900)
        assert_close(
            mg.evaluate(ring, self.hierarchy).value, direct_value(ring.to_scipy(), ring.reward, 0.9999)
        )

    def test_a_batch_of_rewards_and_starts(self):
        vectors = np.random.default_rng(0).random((3, 900)) * [[1e-20], [0], [1e20]]

        def both(vector):
            return mg.evaluate(self.mrp.replace(reward=vector), self.hierarchy).value, mg.occupancy(
                self.mrp, vector, self.hierarchy
            ).value

        for transposed, results in enumerate(jax.jit(jax.vmap(both))(vectors)):
            for vector, result in zip(vectors, results, strict=True):
                assert_close(result, direct_value(self.mrp.to_scipy(), vector, 0.999, transposed), 1e-5)

    def test_it_lowers_for_cuda_with_no_callback(self):
        def objective(reward, mrp):
            return mg.evaluate(mrp.replace(reward=reward), self.hierarchy, throw=False).value.sum()

        text = jax.export.export(
            jax.jit(
                lambda reward, discount: jax.value_and_grad(objective)(
                    reward, self.mrp.replace(discount=discount)
                )
            ),
            platforms=["cuda"],
        )(self.mrp.reward, 0.999).mlir_module()
        assert "python_gpu_callback" not in text and "cusolver" in text


def test_misuse_is_explained():
    mrp = problems.grid_walk(70)
    with pytest.raises(ValueError, match="needs a hierarchy"):
        jax.jit(mg.evaluate)(mrp)
    with pytest.raises(ValueError, match="outside jit"):
        jax.jit(mg.build_hierarchy)(mrp)
    with pytest.raises(ValueError, match="hierarchy has 8 states"):
        mg.evaluate(mrp, mg.build_hierarchy(problems.random_walk(8)))
    with pytest.raises(TypeError, match=r"mdp\.under"):
        mg.evaluate(problems.two_queues(3))
    with pytest.raises(ValueError, match="start must have one entry per state"):
        mg.occupancy(mrp, 0)
