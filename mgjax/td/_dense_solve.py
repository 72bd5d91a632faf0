"""A dense solve whose residuals have twice the working precision.

LSTD's matrix has a condition number near 1 / (1 - γ), so a plain float32 solve at discount 0.9999
keeps three digits.
"""

import functools
from collections.abc import Sequence
from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.linalg import lu_factor, lu_solve

from mgjax._jax.batching import in_turn
from mgjax._jax.platforms import by_platform
from mgjax._sparse.sums import two_sum

_MAX_REFINEMENTS = 8


def _halves(number: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The leading half of the digits, and the rest. A product of two leading halves is exact."""
    bits = lax.bitcast_convert_type(number, np.dtype(f"int{8 * number.dtype.itemsize}"))
    leading = lax.bitcast_convert_type(bits & -(1 << (jnp.finfo(number.dtype).nmant // 2 + 1)), number.dtype)
    return leading, number - leading


def _sum_columns(terms: jax.Array) -> tuple[jax.Array, jax.Array]:
    def add(sums: tuple[jax.Array, jax.Array], term: jax.Array) -> tuple[tuple[jax.Array, jax.Array], None]:
        total, error = two_sum(sums[0], term)
        return (total, sums[1] + error), None

    zeros = jnp.zeros_like(terms[0])
    return lax.scan(add, (zeros, zeros), terms, unroll=8)[0]


def _shifted(matrix: jax.Array) -> jax.Array:
    """This keeps dependent features, as in tile coding, from amplifying rounding. Refinement undoes it."""
    return matrix + jnp.diag(2 * jnp.finfo(matrix.dtype).eps * abs(jnp.diag(matrix)))


@jax.custom_jvp
def _solve(terms: Sequence[jax.Array], right: jax.Array) -> jax.Array:
    matrix, rest = terms[0], jnp.zeros_like(terms[0])
    for term in terms[1:]:
        matrix, error = two_sum(matrix, term)
        rest += error
    epsilon = jnp.finfo(matrix.dtype).eps
    factors = lu_factor(_shifted(matrix))
    leading, trailing = _halves(matrix)

    def refine(state: Any) -> Any:
        solution, _, count = state
        first, second = _halves(solution)
        total, error = _sum_columns(leading.T * first[:, None])
        small = (leading * second + (trailing + rest) * solution).sum(axis=1)
        correction = lu_solve(factors, ((right - total) - error) - small)
        # Errors fall geometrically, so after a correction of √ε the next would be lost in rounding.
        return solution + correction, abs(correction).max() > epsilon**0.5 * abs(solution).max(), count + 1

    start = lu_solve(factors, right), jnp.ones((), bool), 0
    return lax.while_loop(lambda state: state[1] & (state[2] < _MAX_REFINEMENTS), refine, start)[0]


@_solve.defjvp
def _(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    solution, (changes, right) = _solve(*primals), tangents
    right -= jnp.matmul(sum(changes), solution, precision="highest")
    return solution, jnp.linalg.solve(_shifted(functools.reduce(jnp.add, primals[0])), right)


def solve_refined(terms: Sequence[jax.Array], right: jax.Array) -> jax.Array:
    """x with (Σ terms)·x = right. The matrix may be singular, if the equations are consistent."""
    chex.assert_shape(list(terms), 2 * right.shape)
    # Batched LAPACK calls on several CPU devices can deadlock.
    return by_platform(in_turn(_solve), _solve, terms, right)
