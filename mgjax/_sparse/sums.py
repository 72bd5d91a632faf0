"""Sums that keep what plain floating-point addition would lose."""

from collections.abc import Callable
from typing import Any

import numpy as np

from mgjax._jax.forms import bits_as, namespace
from mgjax._jax.pytree import Leaf
from mgjax._sparse.operators import AnyMatrix

# A number held as `high + low`, which has twice the digits of either.
Pair = tuple[Leaf, Leaf]

UNIT_ROUNDOFF = 2.0**-53


def two_sum(first: Any, second: Any) -> Pair:
    """The rounded sum, and its exact error (Knuth)."""
    total = first + second
    virtual = total - first
    return total, (first - (total - virtual)) + (second - virtual)


def add_to_pair(pair: Pair, step: Any) -> Pair:
    return two_sum(pair[0], pair[1] + step)


def power_of_two_above(number: Any) -> Any:
    """The least power of two above a float64 number, once that is clipped to 2^-960 and 2^1000."""
    xp = namespace(number)
    bits = bits_as(xp.minimum(xp.maximum(number, 2.0**-960), 2.0**1000), np.int64)
    return bits_as((bits >> 52) + 1 << 52, np.float64)


def split_row_sums(matrix: AnyMatrix, term: Callable[..., Any], grid: Any) -> Pair:
    """Each row's sum of terms, as the sum of their multiples of `grid` and the sum of what is left.

    `grid` is a power of two, or one for each row. If a row's absolute values add up to at most 2^52 times
    it, the first sum is exact in any order, and only the second, of terms under grid / 2, is rounded.
    """

    def parts(value: Any, at_row: Any, at_column: Any) -> Pair:
        whole, spacing = term(value, at_row, at_column), at_row(grid) if np.ndim(grid) else grid
        multiple = namespace(whole).rint(whole / spacing) * spacing
        return multiple, whole - multiple

    return matrix.sum_row_pairs(parts)
