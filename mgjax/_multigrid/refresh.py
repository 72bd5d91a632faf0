"""A hierarchy's numbers, recomputed for another model on the same graph."""

from collections.abc import Sequence
from typing import Any

import chex
import numpy as np

from mgjax._jax.forms import materialised, namespace, ratio, repeat, while_loop
from mgjax._jax.pytree import replaced
from mgjax._multigrid.coarsest import invert
from mgjax._multigrid.level import Level
from mgjax._sparse.operators import Operator

SWEEPS = 4
DAMPING = 0.7
# Refreshing stops once a pass moves under this share of the occupancy.
SETTLED = 0.06
MAX_PASSES = 12
# The least occupancy, relative to the mean.
FLOOR = 1e-12


def refresh(levels: Sequence[Level], finest: Operator, needed: Any = True) -> tuple[Level, ...]:
    """The levels of `finest`, with an occupancy that suits it.

    Each pass is one cycle of the multilevel aggregation of Horton & Leutenegger (1994) on Aᵀq = constant:
    relax q, coarsen with it, and scale each aggregate's q by the coarse solution. Repeating it finds the
    states where a drifting chain spends its time, which a few local sweeps cannot do.
    """
    chex.assert_equal_shape([finest.leak, finest.diagonal, levels[0].occupancy])
    xp = namespace(finest.diagonal)

    def improve(state: Any) -> Any:
        numbers, count, _ = state
        old = with_numbers(levels, numbers)
        occupancy = old[0].occupancy
        source = xp.full_like(occupancy, (finest.leak * occupancy).mean())
        new, improved = _pass(old, finest, occupancy, source)
        improved = improved / improved.mean()
        improved = xp.where(xp.isfinite(improved.sum()), xp.maximum(improved, FLOOR), 1)
        new[0] = replaced(new[0], occupancy=improved)
        return numbers_of(new), count + 1, abs(improved - occupancy).mean() > 2 * SETTLED

    start = numbers_of(levels), xp.int32(0), xp.asarray(needed)
    end = while_loop(lambda state: state[2] & (state[1] < MAX_PASSES), improve, start, together=True)
    first, *others = with_numbers(levels, end[0])
    return replaced(first, operator=finest), *others


def numbers_of(levels: Sequence[Level]) -> list[Any]:
    """What refreshing changes. The positions stay out, so that a batch of models can share them."""
    return [
        (
            _contents(level.operator.weights),
            level.operator.leak,
            level.operator.diagonal,
            level.occupancy,
            level.inverse,
            None if level.restrictor is None or level.eliminates else level.restrictor.T.values,
        )
        for level in levels
    ]


def _contents(weights: Any) -> Any:
    return weights if weights is None or isinstance(weights.values, np.ndarray) else weights.values


def with_numbers(levels: Sequence[Level], numbers: Sequence[Any]) -> list[Level]:
    def restored(
        level: Level, weights: Any, leak: Any, diagonal: Any, occupancy: Any, inverse: Any, shares: Any
    ) -> Level:
        weights = level.operator.weights.with_values(weights) if hasattr(weights, "ndim") else weights
        restrictor = level.restrictor if shares is None else level.interpolator.with_values(shares).T
        operator = Operator(weights, leak, diagonal)
        return replaced(level, operator=operator, occupancy=occupancy, inverse=inverse, restrictor=restrictor)

    return [restored(level, *own) for level, own in zip(levels, numbers, strict=True)]


def _pass(
    levels: Sequence[Level], operator: Operator, occupancy: Any, source: Any
) -> tuple[list[Level], Any]:
    level, xp = replaced(levels[0], operator=operator, occupancy=occupancy), namespace(source)
    least = source / operator.diagonal
    if level.inverse is not None:
        inverse = invert(operator)
        return [replaced(level, inverse=inverse)], xp.maximum(inverse.T @ source, least)
    reverse, restrictor, interpolator = level.reversed(operator), level.restrictor, level.interpolator

    def sweep(_: Any, occupancy: Any) -> Any:
        return (1 - DAMPING) * occupancy + DAMPING * (
            source + reverse.successors(occupancy)
        ) / operator.diagonal

    if restrictor is None:
        return [level], repeat(SWEEPS, sweep, occupancy)
    if level.eliminates:
        shares, coarse_occupancy = None, restrictor @ occupancy
        leak = restrictor @ (operator.leak + operator.successors(level.relax(operator, operator.leak)))
        coarse_source = restrictor @ (source + reverse.successors(level.relax(reverse, source)))
    else:
        occupancy = repeat(SWEEPS, sweep, occupancy)
        coarse_source, coarse_occupancy = interpolator.T @ source, interpolator.T @ occupancy
        shares = ratio(occupancy, interpolator @ coarse_occupancy)
        restrictor = interpolator.with_values(shares).T
        leak = restrictor @ operator.leak

    # A state that is only padding has no occupancy, and keeps the row of I.
    leak = xp.where(coarse_occupancy > 0, leak, 1)
    coarse = Operator.from_weights(level.coarse_weights(operator, shares, levels[1]), leak)
    coarser, solution = _pass(levels[1:], *materialised((coarse, coarse_occupancy, coarse_source)))
    if level.eliminates:
        improved = materialised(interpolator @ solution)
        improved = improved + level.relax(reverse, source + reverse.successors(improved))
    else:
        improved = repeat(SWEEPS, sweep, shares * (interpolator @ solution))
    return [replaced(level, restrictor=restrictor, occupancy=occupancy), *coarser], improved
