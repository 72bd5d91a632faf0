"""What the speed of a solve and of its compilation rests on, read from the compiled text."""

import re

import jax
import numpy as np
import pytest

import mgjax as mg
from mgjax import problems
from mgjax._jax.precise import working
from mgjax._multigrid.loading import differ, load
from mgjax._sparse.matrices import Matrix

on_cpu = pytest.mark.skipif(jax.default_backend() != "cpu", reason="the CPU's form")


def compiled(function, *arguments):
    return jax.jit(function).lower(*arguments).compile()


def count_kernels(program):
    return len(re.findall(r" fusion\(", program.as_text()))


@on_cpu
def test_a_product_is_one_kernel_that_writes_only_its_result(optimised):
    matrix = Matrix.from_scipy(problems.grid_walk(30, dimensions=3).to_scipy(), np.float32)
    program = compiled(Matrix.__matmul__, matrix, np.ones(27_000, np.float32))
    assert count_kernels(program) == 1
    assert program.memory_analysis().temp_size_in_bytes == 0


@on_cpu
def test_a_batched_solve_has_few_kernels_and_its_batch_axis_last(optimised):
    mrp = problems.grid_walk(70)
    hierarchy = mg.build_hierarchy(mrp)

    def solve(reward):
        return mg.evaluate(mrp.replace(reward=reward), hierarchy, state_rtol=None, throw=False).value

    program = compiled(jax.vmap(solve), np.ones((7, 4900), np.float32))
    assert count_kernels(program) <= 130 + 25 * len(hierarchy.levels)
    coarse = hierarchy.levels[1].operator.size
    assert f"f32[{coarse},7]" in program.as_text() and f"f32[7,{coarse}]" not in program.as_text()
    assert "f32[10,4900,7]" in program.as_text()  # the Krylov vectors


def test_a_hierarchy_is_refreshed_only_for_other_numbers(x64):
    mrp = problems.swirl(20, 0.9999)
    finest = mg.build_hierarchy(mrp).levels[0].operator

    @jax.jit
    def loaded(mrp):
        operator = load(finest.weights.layout, working(mrp.dynamics).operator())
        return operator, differ(finest, operator)

    assert not loaded(mrp)[1]
    assert loaded(mrp.replace(discount=0.99999))[1]
    other, stale = loaded(grid := problems.grid_walk(20, 0.9999))
    assert stale
    np.testing.assert_allclose(other.to_scipy().toarray(), np.eye(400) - 0.9999 * grid.to_scipy().toarray())
