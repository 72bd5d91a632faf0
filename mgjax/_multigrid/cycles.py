"""The multigrid cycle, and its cost."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Literal

from mgjax._jax.forms import materialised, namespace, ratio, repeat, switch
from mgjax._multigrid.level import Level
from mgjax._sparse.convert import numpy_if_concrete
from mgjax._sparse.vectors import two_dots

Shape = Literal["V", "W", "K", "full", "refinement"]

# A K-cycle's steps stay in this range. With a rough occupancy the Galerkin step can be far off.
STEP_RANGE = (0.6, 2.0)
# A K-cycle visits a level twice only while the work on it falls this fast from level to level.
WORK_DECAY = 0.8


@dataclass(frozen=True)
class Cycle:
    """How a cycle walks the levels. Algorithm 3.1 and sections 3.6.3 and 3.6.4 of Ziv (2004).

    On each level: smooth, restrict the residual, correct from the coarser level, and smooth again.

    Args:
        shape: "V" visits the coarser level once and "W" twice. "K" is a W-cycle whose corrections
            are scaled by a Galerkin step (after Notay & Vassilevski, 2008). "refinement" starts on
            the coarsest level and only interpolates and smooths. "full" does so with a V-cycle in
            place of the smoothing.
        pre_sweeps, post_sweeps: sweeps before and after the coarse correction.

    Examples:
        >>> mg.build_hierarchy(problems.random_walk(64), cycle=mg.Cycle("W", 2, 2)).schedule.shape
        'W'
    """

    shape: Shape = "V"
    pre_sweeps: int = 1
    post_sweeps: int = 1

    def __post_init__(self) -> None:
        if self.shape not in ("V", "W", "K", "full", "refinement"):
            raise ValueError(f"shape must be 'V', 'W', 'K', 'full' or 'refinement', not {self.shape!r}.")
        if min(self.pre_sweeps, self.post_sweeps) < 0 or self.pre_sweeps + self.post_sweeps < 1:
            raise ValueError("pre_sweeps and post_sweeps must not be negative, and one must be positive.")


def _sweeps(cycle: Cycle, level: Level) -> tuple[int, int]:
    if level.eliminates:
        return 1, 1
    if level.restrictor is None:
        return cycle.pre_sweeps + cycle.post_sweeps, 0
    return 0 if cycle.shape in ("full", "refinement") else cycle.pre_sweeps, cycle.post_sweeps


def count_visits(cycle: Cycle, levels: Sequence[Level]) -> list[int]:
    """How often each level calls the next."""
    visits, total, allowance = [], 1, float(levels[0].work)
    for level, coarse in pairwise(levels):
        twice = cycle.shape in ("W", "K") and not level.eliminates and coarse.inverse is None
        if cycle.shape == "K" and twice:
            allowance *= WORK_DECAY
            twice = 2 * total * coarse.work <= allowance if level.twice is None else level.twice
        visits.append(1 + twice)
        total *= visits[-1]
    return visits


def _galerkin_step(level: Level, direction: Any, image: Any, residual: Any) -> Any:
    """The multiple of `direction` that leaves the residual orthogonal to it, under the occupancy."""
    test = direction if level.occupancy is None else level.occupancy * direction
    step, xp = ratio(*two_dots(test, residual, image)), namespace(test)
    return xp.minimum(xp.maximum(step, STEP_RANGE[0]), STEP_RANGE[1])


def run_cycle(cycle: Cycle, levels: Sequence[Level], rhs: Any) -> tuple[Any, Any]:
    """An approximation v of A⁻¹·rhs, and its residual rhs - Av."""
    visits, xp = count_visits(cycle, levels), namespace(rhs)

    def descend(depth: int, rhs: Any) -> tuple[Any, Any]:
        level = levels[depth]
        operator, restrictor, interpolator = level.operator, level.restrictor, level.interpolator
        if level.inverse is not None:
            value = level.inverse @ rhs
            return value, rhs - operator @ value
        if level.eliminates:
            arriving = rhs + operator.successors(level.relax(operator, rhs))
            coarse, left = descend(depth + 1, restrictor @ arriving)
            value = materialised(interpolator @ coarse)
            # The removed states' equations now hold, so only the kept ones have a residual.
            return value + level.relax(operator, rhs + operator.successors(value)), interpolator @ left

        def smooth(residual: Any) -> Any:
            return level.relax(operator, residual)

        def from_coarser(residual: Any) -> Any:
            return interpolator @ correct(depth + 1, restrictor @ residual)

        def by_v_cycle(residual: Any) -> Any:
            return run_cycle(Cycle("V", cycle.pre_sweeps, cycle.post_sweeps), levels[depth:], residual)[0]

        before, after = _sweeps(cycle, level)
        finish, after = (by_v_cycle, 1) if cycle.shape == "full" and restrictor else (smooth, after)

        def update(turn: Any, state: tuple[Any, Any]) -> tuple[Any, Any]:
            value, residual = state
            value = value + (
                switch(turn == before, (finish, from_coarser), residual) if restrictor else smooth(residual)
            )
            return value, operator.residual(rhs, value)

        # On a CPU this stays one loop, so that only one matrix product is compiled for each level.
        start = xp.zeros(rhs.shape, rhs.dtype), rhs
        return repeat(before + bool(restrictor) + after, update, start, level.unrolled)

    def correct(depth: int, residual: Any) -> Any:
        level = levels[depth]
        scaled = cycle.shape == "K" and level.inverse is None
        if visits[depth - 1] == 1 and not scaled:
            return descend(depth, residual)[0]

        def visit(_: Any, state: tuple[Any, Any]) -> tuple[Any, Any]:
            total, residual = state
            direction, left = descend(depth, residual)
            image = residual - left
            step = _galerkin_step(level, direction, image, residual) if scaled else 1
            return total + step * direction, residual - step * image

        start = xp.zeros(residual.shape, residual.dtype), residual
        return repeat(visits[depth - 1], visit, start, level.unrolled)[0]

    return descend(0, rhs)


def count_operations(cycle: Cycle, levels: Sequence[Level]) -> Any:
    """The additions and multiplications of one cycle, by the rules of Ziv (2004), section 6.2.1.

    A sweep costs 2·nnz(A) - n, a residual 2·nnz(A), a transfer twice its nonzeros, and the coarsest
    solve 2n², its factorisation being set-up.
    """
    visits, total = [*count_visits(cycle, levels), 0], 0
    counts = [1.0 * numpy_if_concrete(level.counts) for level in levels]
    for depth, level in reversed(list(enumerate(levels))):
        (size, nonzeros, transfer_nonzeros), (before, after) = counts[depth], _sweeps(cycle, level)
        if level.inverse is not None:
            total = 2 * size**2
            continue
        total = visits[depth] * total + 2 * transfer_nonzeros
        if level.restrictor is not None:
            total += 2 * (nonzeros + (visits[depth] - 1) * counts[depth + 1][1])
            if cycle.shape == "full" and not level.eliminates:
                total += count_operations(Cycle("V", cycle.pre_sweeps, cycle.post_sweeps), levels[depth:])
                continue
        total += (before + after) * (2 * nonzeros - size)
    return total
