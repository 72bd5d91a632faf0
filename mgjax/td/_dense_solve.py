"""A dense solve whose residuals have twice the working precision.

LSTD's matrix has a condition number near 1 / (1 - γ), so a plain float32 solve at discount 0.9999
keeps three digits.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.linalg import lu_factor, lu_solve

from mgjax._jax.batching import in_turn

_MAX_REFINEMENTS = 8


def _two_sum(first: jax.Array, second: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The rounded sum, and its exact error (Knuth)."""
    total = first + second
    kept = total - first
    return total, (first - (total - kept)) + (second - kept)


def _halves(number: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The leading half of the digits, and the rest. A product of two leading halves is exact."""
    bits = lax.bitcast_convert_type(lax.stop_gradient(number), np.dtype(f"int{8 * number.dtype.itemsize}"))
    leading = lax.bitcast_convert_type(bits & -(1 << (jnp.finfo(number.dtype).nmant // 2 + 1)), number.dtype)
    return leading, number - leading


def _sum_columns(terms: jax.Array) -> tuple[jax.Array, jax.Array]:
    def add(sums: tuple[jax.Array, jax.Array], term: jax.Array) -> tuple[tuple[jax.Array, jax.Array], None]:
        total, error = _two_sum(sums[0], term)
        return (total, sums[1] + error), None

    zeros = jnp.zeros_like(terms[0])
    return lax.scan(add, (zeros, zeros), terms, unroll=8)[0]


@in_turn  # Batched LAPACK calls on several CPU devices can deadlock.
def solve_refined(terms: Sequence[jax.Array], right: jax.Array) -> jax.Array:
    """x with (Σ terms)·x = right. The matrix may be singular, if the equations are consistent."""
    matrix, rest = terms[0], jnp.zeros_like(terms[0])
    for term in terms[1:]:
        matrix, error = _two_sum(matrix, term)
        rest += error
    epsilon = jnp.finfo(matrix.dtype).eps
    # The shift keeps dependent features, as in tile coding, from amplifying rounding. Refinement undoes it.
    factors = lu_factor(matrix + jnp.diag(2 * epsilon * abs(jnp.diag(matrix))))
    leading, trailing = _halves(matrix)

    def refine(solution: jax.Array, _: jax.Array) -> tuple[jax.Array, jax.Array]:
        first, second = _halves(solution)
        total, error = _sum_columns(leading.T * first[:, None])
        small = (leading * second + (trailing + rest) * solution).sum(axis=1)
        correction = lu_solve(factors, ((right - total) - error) - small)
        # Errors fall geometrically, so after a correction of √ε the next would be lost in rounding.
        return solution + correction, abs(correction).max() > epsilon**0.5 * abs(solution).max()

    def refine_if_needed(state: tuple[jax.Array, jax.Array], _: None) -> tuple[Any, None]:
        return lax.cond(state[1], refine, lambda *same: same, *state), None

    start = lu_solve(factors, right), jnp.ones((), bool)
    return lax.scan(refine_if_needed, start, length=_MAX_REFINEMENTS)[0][0]
