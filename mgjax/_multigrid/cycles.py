"""The multigrid cycle, and its cost."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from mgjax._core.operators import ratio
from mgjax._multigrid.level import Level

Shape = Literal["V", "W", "K", "full", "refinement"]

# A K-cycle's steps stay in this range. With a rough occupancy the Galerkin step can be wild.
STEP_RANGE = (0.6, 2.0)
# A K-cycle visits a level twice only while the work on it falls this fast from level to level.
WORK_DECAY = 0.8
# XLA compiles a chain of kernels for each sum shorter than this, but only one for two sums taken together.
_SHORT_SUM = 4096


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


def _visits(cycle: Cycle, levels: Sequence[Level]) -> list[int]:
    """How often each level calls the next."""
    visits, total, allowance = [], 1, float(levels[0].nonzeros)
    for level, coarse in pairwise(levels):
        twice = cycle.shape in ("W", "K") and not level.eliminates and coarse.inverse is None
        if cycle.shape == "K" and twice:
            allowance *= WORK_DECAY
            twice = 2 * total * coarse.nonzeros <= allowance
        visits.append(1 + twice)
        total *= visits[-1]
    return visits


def _galerkin_step(level: Level, direction: jax.Array, image: jax.Array, residual: jax.Array) -> jax.Array:
    """The multiple of `direction` that leaves the residual orthogonal to it, under the occupancy."""
    test = direction if level.occupancy is None else level.occupancy * direction
    products, zero = (test * residual, test * image), np.zeros((), test.dtype)
    if test.size > _SHORT_SUM:
        sums = tuple(product.sum(axis=0) for product in products)
    else:
        sums = lax.reduce(products, (zero, zero), lambda a, b: (a[0] + b[0], a[1] + b[1]), (0,))
    return jnp.clip(ratio(*sums), *STEP_RANGE)


def _smooth(level: Level, rhs: jax.Array, value: jax.Array | None, count: int) -> jax.Array:
    """`count` sweeps from `value`, or from zero."""
    if value is None:
        if count == 0:
            return jnp.zeros_like(rhs)
        value, count = level.relax(level.operator, rhs), count - 1

    def sweep(_: jax.Array, value: jax.Array) -> jax.Array:
        return value + level.relax(level.operator, rhs - level.operator @ value)

    # Unrolled, XLA would fuse each sweep into the next one's gathers and compute it once per entry.
    return lax.fori_loop(0, count, sweep, value) if count else value


def run_cycle(cycle: Cycle, levels: Sequence[Level], rhs: jax.Array) -> jax.Array:
    """An approximation of A⁻¹·rhs."""
    visits = _visits(cycle, levels)

    def descend(depth: int, rhs: jax.Array) -> jax.Array:
        level = levels[depth]
        if level.inverse is not None:
            return jnp.matmul(level.inverse, rhs, precision="highest")
        before, after = _sweeps(cycle, level)
        value = _smooth(level, rhs, None, before)
        if level.restrictor is None or level.interpolator is None:
            return value
        residual = level.restrictor @ (rhs - level.operator @ value if before else rhs)
        correction = level.interpolator @ correct(depth + 1, residual)
        if level.eliminates:  # the second relaxation makes the first one's result again
            return correction + level.relax(level.operator, rhs - level.operator @ correction)
        value += correction
        if cycle.shape == "full":
            inner = Cycle("V", cycle.pre_sweeps, cycle.post_sweeps)
            return value + run_cycle(inner, levels[depth:], rhs - level.operator @ value)
        return _smooth(level, rhs, value, after)

    def correct(depth: int, residual: jax.Array) -> jax.Array:
        level = levels[depth]
        scaled = cycle.shape == "K" and level.inverse is None and not levels[depth - 1].eliminates
        if visits[depth - 1] == 1 and not scaled:
            return descend(depth, residual)

        def visit(_: jax.Array, state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            total, residual = state
            direction = descend(depth, residual)
            image = level.operator @ direction
            step = _galerkin_step(level, direction, image, residual) if scaled else 1
            return total + step * direction, residual - step * image

        # A loop, so that the program holds each level once however often it is visited.
        return lax.fori_loop(0, visits[depth - 1], visit, (jnp.zeros_like(residual), residual))[0]

    return descend(0, rhs)


def count_operations(cycle: Cycle, levels: Sequence[Level]) -> int:
    """The additions and multiplications of one cycle, by the rules of Ziv (2004), section 6.2.1.

    A sweep costs 2·nnz(A) - n, a residual 2·nnz(A), a transfer twice its nonzeros, and the coarsest
    solve 2n², its factorisation being set-up.
    """
    visits, total = [*_visits(cycle, levels), 0], 0
    for depth, level in reversed(list(enumerate(levels))):
        size, (before, after) = level.operator.size, _sweeps(cycle, level)
        if level.inverse is not None:
            total = 2 * size**2
            continue
        total = visits[depth] * total + 2 * level.transfer_nonzeros
        if level.restrictor is not None:
            total += 2 * (level.nonzeros + (visits[depth] - 1) * levels[depth + 1].nonzeros)
            if cycle.shape == "full" and not level.eliminates:
                total += count_operations(Cycle("V", cycle.pre_sweeps, cycle.post_sweeps), levels[depth:])
                continue
        total += (before + after) * (2 * level.nonzeros - size)
    return total
