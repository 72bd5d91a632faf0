"""Residuals in float64, each with a proved limit on its own rounding error.

A value is a pair, `high + low`, of which the residual uses only differences between neighbours. Its
rounding then scales with those differences and not with the value, which near discount 1 is far larger.
Two sums over the same entries travel as one complex number, so that XLA takes them in one pass.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from mgjax._core.batching import in_blocks
from mgjax._core.layout import Dense, Layout, Term
from mgjax._core.operators import Operator
from mgjax._core.pytree import Leaf

Pair = tuple[Leaf, Leaf]

UNIT_ROUNDOFF = 2.0**-53
# The roundings in one term: forming the weight or leak from the stored model (5), scaling the
# right-hand side (1), the differences and the product (4), and the final additions (3).
ROUNDINGS = 13
# Longer rows are summed exactly, or their length would multiply the bound.
SHORT_ROW = 32


def power_of_two_above(number: jax.Array) -> jax.Array:
    """The least power of two above `number`, once that is clipped to 2^-960 and 2^1000."""
    bits = lax.bitcast_convert_type(jnp.clip(number, 2.0**-960, 2.0**1000), jnp.int64)
    return lax.bitcast_convert_type((bits >> 52) + 1 << 52, jnp.float64)


def add_to_pair(pair: Pair, step: jax.Array) -> Pair:
    """`pair + step`, by Knuth's two-sum."""
    high, step = pair[0], pair[1] + step
    total = high + step
    virtual = total - high
    return total, (high - (total - virtual)) + (step - virtual)


def differences(own: Pair, successor: Pair) -> Term:
    """The term w_ij·(own_i - successor_j)."""

    def term(weight: jax.Array, at_row: Any, at_column: Any) -> jax.Array:
        high, low = (at_row(mine) - at_column(theirs) for mine, theirs in zip(own, successor, strict=True))
        return weight * (high + low)

    return term


def _split_sum(
    total: Callable[[Term], jax.Array], term: Term, magnitude: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """A sum of terms whose absolute values add up to at most `magnitude`, and the grid used.

    Each term is split into a multiple of a power of two, which add up exactly in any order, and a
    remainder of at most half of it.
    """
    grid = power_of_two_above(magnitude) * 2.0**-51

    def parts(*arguments: Any) -> jax.Array:
        value = term(*arguments)
        whole = jnp.rint(value / grid) * grid
        return lax.complex(whole, value - whole)

    sums = total(parts)
    return sums.real + sums.imag, grid


def _longest_row(layout: Layout) -> int:
    """An upper limit that is known at compile time."""
    return layout.shape[1] if isinstance(layout, Dense) else layout.slots.shape[0] + layout.overflow_rows.size


def row_residual(
    layout: Layout, weights: jax.Array, leak: jax.Array, rhs: jax.Array, own: Pair, successor: Pair
) -> tuple[jax.Array, jax.Array]:
    """rhs_i - leak_i·own_i - Σ_j w_ij·(own_i - successor_j), and how far off each may be."""

    def with_size(weight: jax.Array, at_row: Any, at_column: Any) -> jax.Array:
        high, low = (at_row(mine) - at_column(theirs) for mine, theirs in zip(own, successor, strict=True))
        return lax.complex(weight * (high + low), weight * (abs(high) + abs(low)))

    sums, length = layout.sum_rows(with_size, weights), _longest_row(layout)
    flow, magnitude, inexact = sums.real, sums.imag, sums.imag
    if length > SHORT_ROW:
        flow, grid = _split_sum(
            lambda part: layout.sum_rows(part, weights), differences(own, successor), magnitude.max()
        )
        inexact = jnp.minimum(magnitude, length * grid)
    rounding = ROUNDINGS * (abs(rhs) + leak * abs(own[0]) + magnitude) + float(length) * inexact
    return rhs - leak * (own[0] + own[1]) - flow, UNIT_ROUNDOFF * rounding


def residual(operator: Operator, rhs: jax.Array, value: Pair) -> tuple[jax.Array, jax.Array]:
    """rhs - A·value, and how far off each entry may be."""

    def compute(operator: Operator, vectors: Any) -> tuple[jax.Array, jax.Array]:
        return row_residual(
            operator.layout, operator.weights, operator.leak, vectors[0], vectors[1], vectors[1]
        )

    if _longest_row(operator.layout) > SHORT_ROW or isinstance(operator.layout, Dense):
        return compute(operator, (rhs, value))
    return in_blocks(compute, operator, (rhs, value))


def transposed_residual(operator: Operator, rhs: jax.Array, value: Pair) -> tuple[jax.Array, jax.Array]:
    """rhs - Aᵀ·value, and its rounding, which is charged to the state that each flow leaves.

    That is sound under any weights u with Au ≥ 0, as those of the error bound are: Σ_j w_ij·u_j ≤ A_ii·u_i.
    """
    layout, visits = operator.layout, value[0] + value[1]
    flows, throughput = (
        layout.map(lambda w, at_row, _: w * at_row(visits), operator.weights),
        abs(operator.diagonal * visits),
    )
    outflow, grid = _split_sum(
        lambda part: layout.sum_rows(part, flows), lambda flow, *_: flow, throughput.sum()
    )
    inflow, _ = _split_sum(
        lambda part: layout.sum_columns(part, flows), lambda flow, *_: flow, throughput.sum()
    )
    # Each remainder is at most grid / 2 and joins two sums, neither longer than the whole layout.
    remainders = float(layout.size) ** 2 * jnp.minimum(grid, throughput.sum()) / rhs.size
    rounding = ROUNDINGS * (abs(rhs) + 2 * throughput) + remainders
    return rhs - operator.leak * visits - (outflow - inflow), UNIT_ROUNDOFF * rounding
