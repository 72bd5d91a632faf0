"""What the speed of a solve and of its compilation rests on, read from the compiled text."""

import re

import jax
import numpy as np
import pytest
from mgjax._planning.building import disposable_hierarchy
from mgjax._planning.system import operator_of

import mgjax as mg
from mgjax import problems
from mgjax._multigrid.refresh import _load, is_stale
from mgjax._sparse.operators import Matrix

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
    hierarchy = disposable_hierarchy(mrp, None, np.float32)

    def solve(reward, mrp, hierarchy):
        return mg.evaluate(mrp.replace(reward=reward), hierarchy, throw=False).value

    program = compiled(jax.vmap(solve, (0, None, None)), np.ones((7, 4900), np.float32), mrp, hierarchy)
    assert count_kernels(program) <= 130 + 25 * len(hierarchy.levels)
    coarse = hierarchy.levels[1].operator.size
    assert f"f32[{coarse},7]" in program.as_text() and f"f32[7,{coarse}]" not in program.as_text()
    assert "f32[10,4900,7]" in program.as_text()  # the Krylov vectors


def test_a_hierarchy_is_refreshed_only_for_other_numbers(x64):
    mrp = problems.swirl(20, 0.9999)
    hierarchy, stale = mg.build_hierarchy(mrp), jax.jit(lambda old, mrp: is_stale(old, operator_of(mrp)))
    assert not stale(hierarchy, mrp)
    assert stale(hierarchy, mrp.replace(discount=0.99999))
    assert stale(hierarchy, problems.grid_walk(20, 0.9999))

    other = operator_of(problems.grid_walk(20))
    np.testing.assert_allclose(
        jax.jit(_load)(hierarchy, other).to_scipy().toarray(), other.to_scipy().toarray()
    )
