import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse as sp

import mgjax as mg
from mgjax import problems
from tests.references import assert_close, dense, direct_value


def system(mrp):
    return np.eye(mrp.num_states) - float(mrp.discount) * mrp.to_scipy().toarray(), np.asarray(mrp.reward)


def gauss_seidel(matrix, rhs, value, order):
    value = value.copy()
    for state in order:
        value[state] += (rhs[state] - matrix[state] @ value) / matrix[state, state]
    return value


@pytest.mark.parametrize(
    ("smoother", "sweep"),
    [
        (mg.Richardson(), lambda matrix, rhs, value: value + rhs - matrix @ value),
        (mg.Jacobi(0.5), lambda matrix, rhs, value: value + 0.5 * (rhs - matrix @ value) / matrix.diagonal()),
        (mg.GaussSeidel("index"), lambda *problem: gauss_seidel(*problem, range(25))),
        (
            mg.GaussSeidel("coloured"),
            lambda *problem: gauss_seidel(*problem, [*range(1, 25, 2), *range(0, 25, 2)]),
        ),
    ],
)
def test_smoothers_match_a_plain_loop(x64, smoother, sweep):
    mrp = problems.swirl(5, 0.9)
    (matrix, rhs), values = system(mrp), [np.zeros(25)]
    for _ in range(3):
        values.append(sweep(matrix, rhs, values[-1]))
    history = mg.iterate(mrp, smoother, 3)
    assert_close(history.value, values[-1], 1e-12)
    assert_close(history.residual_norms, [np.linalg.norm(rhs - matrix @ value) for value in values], 1e-12)
    np.testing.assert_array_equal(history.work, range(4))


def plain_cycle(shape, operators, restrictors, interpolators, rhs):
    matrix, value = operators[0], np.zeros_like(rhs)
    if len(operators) == 1:
        return np.linalg.solve(matrix, rhs)
    coarser = operators[1:], restrictors[1:], interpolators[1:]
    is_coarse = (interpolators[0] == 1).any(axis=1)
    order = np.argsort(~is_coarse, kind="stable")
    if shape in "VW":
        value = gauss_seidel(matrix, rhs, gauss_seidel(matrix, rhs, value, order), order)
    residual = restrictors[0] @ (rhs - matrix @ value)
    correction = plain_cycle(shape, *coarser, residual)
    if shape == "W":
        correction += plain_cycle(shape, *coarser, residual - operators[1] @ correction)
    value = value + interpolators[0] @ correction
    if shape == "full":
        return value + plain_cycle("V", operators, restrictors, interpolators, rhs - matrix @ value)
    return gauss_seidel(matrix, rhs, value, order)


@pytest.mark.parametrize("shape", ["V", "W", "full", "refinement"])
def test_cycles_match_a_plain_recursion(x64, shape):
    mrp = problems.swirl(7, 0.95, diffusion=0.5)
    hierarchy = mg.build_hierarchy(mrp, mg.RugeStuben(), max_levels=3, cycle=mg.Cycle(shape, 2, 1))
    parts = [
        [dense(part) for part in parts]
        for parts in (hierarchy.operators, hierarchy.restrictors, hierarchy.interpolators)
    ]
    assert_close(hierarchy.cycle(mrp.reward), plain_cycle(shape, *parts, np.asarray(mrp.reward)), 1e-10)


def to_target(history):
    count = int(np.argmax(np.asarray(history.residual_norms) <= 1e-10))
    return count, float(history.work[count])


def test_the_thesis_counts_on_the_walk(x64):
    """Figure 6.5. The multigrid counts are those of an independent NumPy implementation."""
    mrp = problems.random_walk(1000)
    assert to_target(mg.iterate(mrp, mg.Richardson(), 39_000))[0] == pytest.approx(38203, rel=0.01)
    assert to_target(mg.iterate(mrp, mg.GaussSeidel("index"), 19_500))[0] == pytest.approx(19103, rel=0.01)
    for coarsening, expected in ((mg.StrictAggregation(), (169, 1517)), (mg.RugeStuben(), (1, 9.7))):
        hierarchy = mg.build_hierarchy(mrp, coarsening, max_levels=6)
        assert to_target(mg.iterate(mrp, hierarchy, 250)) == pytest.approx(expected, rel=0.25)


@pytest.mark.parametrize(
    "options",
    [
        {"coarsening": mg.RugeStuben(), "form": "least-squares"},
        {"coarsening": mg.StrictAggregation(), "form": "kaczmarz"},
        {"coarsening": [sp.kron(sp.eye_array(32), np.ones((2, 1))), np.kron(np.eye(8), np.ones((4, 1)))]},
    ],
)
def test_other_hierarchies_give_the_same_value_and_gradient(options):
    mrp = problems.swirl(8, 0.9)
    hierarchy = mg.build_hierarchy(mrp, **options)
    value, gradient = jax.jit(
        jax.value_and_grad(lambda reward: mg.evaluate(mrp.replace(reward=reward), hierarchy).value[3])
    )(mrp.reward)
    assert_close(gradient, direct_value(mrp.to_scipy(), np.eye(64)[3], 0.9, transposed=True))
    assert value == pytest.approx(direct_value(mrp.to_scipy(), mrp.reward, 0.9)[3], abs=1e-5)


def test_a_diverging_cycle_is_safe_inside_evaluate():
    mrp = problems.grid_walk(12, 0.99)
    hierarchy = mg.build_hierarchy(mrp, mg.RugeStuben(), max_levels=2, smoother=mg.Jacobi(1.6))
    norms = mg.iterate(mrp, hierarchy, 8).residual_norms
    assert norms[-1] > 100 * norms[0]
    assert_close(mg.evaluate(mrp, hierarchy).value, direct_value(mrp.to_scipy(), mrp.reward, 0.99))


def test_cycle_and_iterate_under_jit_vmap_and_grad():
    mrp = problems.random_walk(32)
    hierarchy, inverse = mg.build_hierarchy(mrp, mg.RugeStuben(), max_levels=2), np.linalg.inv(system(mrp)[0])
    for solve in (hierarchy.cycle, lambda reward: mg.iterate(mrp.replace(reward=reward), hierarchy, 1).value):
        assert_close(jax.jit(jax.vmap(solve))(jnp.eye(32)), inverse.T, 1e-4)
        assert_close(
            jax.jit(jax.grad(lambda reward, solve=solve: solve(reward)[0]))(mrp.reward), inverse[0], 1e-4
        )


def test_gauss_seidel_compiles_to_a_native_loop():
    mrp = problems.random_walk(1000)
    hierarchy = mg.build_hierarchy(mrp, mg.RugeStuben(), max_levels=2)
    compiled = jax.jit(mg.Hierarchy.cycle).lower(hierarchy, mrp.reward).compile()
    assert jax.default_backend() != "cpu" or "xla_cpu_small_call" in compiled.as_text()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"coarsening": [np.ones((3, 2))]}, r"interpolators\[0\] must have 8 rows"),
        ({"coarsening": [np.eye(8, 2) * [1, 0]]}, "no empty column"),
        ({"form": "kaczmarz"}, "Choose a coarsening"),
        ({"max_levels": 0}, "max_levels"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        mg.build_hierarchy(problems.random_walk(8), **options)


def test_a_huge_coarsest_level_is_refused():
    with pytest.raises(ValueError, match=r"coarsest level of 40,000 states needs.*more levels"):
        mg.build_hierarchy(problems.grid_walk(200), mg.RugeStuben(), max_levels=1)


def test_a_w_cycle_is_linear_and_the_default_one_is_not():
    mrp, (first, second) = problems.grid_walk(24), np.random.default_rng(0).normal(size=(2, 576))

    def defect(cycle):
        apply = mg.build_hierarchy(mrp, cycle=cycle).cycle
        return abs(apply(first + second) - apply(first) - apply(second)).max() / abs(apply(first)).max()

    assert defect(mg.Cycle("W", 2, 4)) < 1e-4 < 1e-2 < defect(None)
