"""Residuals in float64, each with a proved limit on its own rounding error.

The plain residual is one product, and its rounding is in proportion to the value. The careful one holds
the value as a pair and uses only differences between neighbours, which near discount 1 are far smaller.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from mgjax._jax.batching import in_blocks
from mgjax._jax.forms import bits_as, namespace, when
from mgjax._sparse.operators import AnyMatrix, Operator
from mgjax._sparse.sums import UNIT_ROUNDOFF, Pair, power_of_two_above, split_row_sums

# The roundings in one term: normalising the model's row (17), forming the weight or the leak from it (6),
# the differences and the product (5), and the final additions (4).
ROUNDINGS = 32
# Longer rows are summed exactly, or their length would multiply the bound.
SHORT_ROW = 32


def residual(
    operator: Operator,
    rhs: Any,
    value: Pair,
    transposed: bool,
    too_coarse: Callable[[Any], Any],
    as_stored: bool = False,
) -> tuple[Any, Any]:
    """rhs - A·value or rhs - Aᵀ·value, and how far off each entry may be.

    The plain residual serves where it is cheaper, unless its rounding is `too_coarse`. With `as_stored`, the
    limit for Aᵀ leaves out the rounding of the model's own numbers, which the caller must then allow for.
    """
    careful = (_stored_transposed if as_stored else _careful_transposed) if transposed else _careful
    if not operator.weights.fuses:
        plain = _plain(operator, rhs, value[0], transposed)
        return when(too_coarse(plain[1]), lambda _: careful(operator, rhs, value), plain)
    if transposed or operator.weights.longest_row > SHORT_ROW or rhs.ndim > 1:
        return careful(operator, rhs, value)
    return in_blocks(lambda operator, vectors: _careful(operator, *vectors), operator, (rhs, value))


def _plain(operator: Operator, rhs: Any, value: Any, transposed: bool) -> tuple[Any, Any]:
    length = operator.weights.longest_row
    if transposed:
        operator = operator.T
        length = max(length, operator.weights.longest_row)
    own, arriving = operator.diagonal * operator.spread(value), operator.successors(value)
    mixed = (value.min() < 0) & (value.max() > 0)
    rounding = when(mixed, lambda _: operator.successors(abs(value)), abs(arriving))
    # On the host these work in place.
    rounding += abs(rhs)
    rounding += abs(own)
    rounding *= (ROUNDINGS + length) * UNIT_ROUNDOFF
    arriving -= own
    arriving += rhs
    return arriving, rounding


def _sum_rows(matrix: AnyMatrix, terms: Callable[..., Pair]) -> tuple[Any, Any]:
    """Each row's sum, given the terms and limits on their sizes, and its error in units of roundoff."""
    total, magnitude = matrix.sum_row_pairs(terms)
    length = matrix.longest_row
    if length <= SHORT_ROW:
        return total, float(ROUNDINGS + length) * magnitude
    grid = power_of_two_above(magnitude) * 2.0**-51
    high, low = split_row_sums(matrix, lambda *entry: terms(*entry)[0], grid)
    return high + low, ROUNDINGS * magnitude + length * namespace(grid).minimum(magnitude, length * grid)


def _careful(operator: Operator, rhs: Any, value: Pair) -> tuple[Any, Any]:
    owns = [operator.own(part) for part in value]

    def terms(weight: Any, at_row: Any, at_column: Any) -> Pair:
        high, low = (at_row(own) - at_column(part) for own, part in zip(owns, value, strict=True))
        return weight * (high + low), weight * (abs(high) + abs(low))

    flow, error = map(operator.by_action, _sum_rows(operator.weights, terms))
    lost = operator.leak * operator.spread(value[0] + value[1])
    roundings = ROUNDINGS + (0 if operator.weights.fuses else operator.weights.longest_row)
    return rhs - lost - flow, UNIT_ROUNDOFF * (roundings * (abs(rhs) + abs(lost)) + error)


def _careful_transposed(operator: Operator, rhs: Any, value: Pair) -> tuple[Any, Any]:
    """The careful residual for Aᵀ, in which only long sums get extra care.

    Visits are not nearly constant, as values are, so differences between neighbours would not help.
    """
    visits = value[0]

    def flows(weight: Any, _: Any, at_column: Any) -> Pair:
        return (flow := weight * at_column(visits)), abs(flow)

    inflow, error = _sum_rows(operator.weights.T, flows)
    outflow, outflow_error = _sum_rows(operator.weights, lambda weight, *_: (weight, weight))
    error += ROUNDINGS * (abs(rhs) + operator.leak * abs(visits)) + outflow_error * abs(visits)
    return rhs - (operator.leak + outflow) * visits + inflow, UNIT_ROUNDOFF * error


def _upper_half(number: Any) -> Any:
    """The number cut to its first 26 significant bits. A product of two such numbers is exact."""
    return bits_as(bits_as(number, np.int64) >> 27 << 27, np.float64)


def _stored_transposed(operator: Operator, rhs: Any, value: Pair) -> tuple[Any, Any]:
    """The flows in and out of a state nearly cancel, so their leading parts are formed and summed exactly."""
    (high, low), weights, top = value, operator.weights, _upper_half(value[0])
    rest, size = (high - top) + low, operator.diagonal * abs(high) + weights.T @ abs(high)
    grid = power_of_two_above(size) * 2.0**-51

    def flows(matrix: AnyMatrix, side: int) -> tuple[Any, Any, Any]:
        """The exact part of each row's sum, what is left, and the number of terms."""
        exact, left = split_row_sums(matrix, lambda weight, *at: _upper_half(weight) * at[side](top), grid)

        def small(weight: Any, *at: Any) -> Pair:
            return (weight - _upper_half(weight)) * at[side](top) + weight * at[side](rest), 1.0 * (
                weight > 0
            )

        more, count = matrix.sum_row_pairs(small)
        return exact, left + more, count

    inflow, outflow, lost = flows(weights.T, 1), flows(weights, 0), operator.leak * (high + low)
    left = (inflow[0] - outflow[0]) + (inflow[1] - outflow[1]) + (rhs - lost)
    terms = 8 + inflow[2] + outflow[2]
    return left, UNIT_ROUNDOFF * (terms * 2.0**-22 * size + 4 * (abs(rhs) + abs(lost) + abs(left)))
