"""Iterative refinement in float64 around a Krylov method, until the error is proved small.

A = I - γP has no positive entry off its diagonal, so any u with Au > 0 shows that A⁻¹ ≥ 0, and then

    max|A⁻¹r| ≤ max(u)·max(|r| / Au)    and    ‖A⁻ᵀr‖₁ ≤ Σ|r|·u / min(Au).

With u = 1, Au is the leak. Where that is zero or tiny, u comes from a rough solve of Au = diag(A).
Everything here runs with x64 enabled.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from mgjax._core.batching import batch_any
from mgjax._core.operators import Operator, ratio, sup_norm
from mgjax._core.pytree import pytree
from mgjax._models.process import Horizon
from mgjax._multigrid.hierarchy import Hierarchy
from mgjax._multigrid.refresh import is_stale
from mgjax._planning.corrections import Effort, by_factorisation, by_multigrid, in_cycle_precision
from mgjax._planning.goal import MARGIN, Goal
from mgjax._planning.residual import Pair, add_to_pair, power_of_two_above, residual, transposed_residual

DIRECT_STEPS = 20


@pytree
class Sensitivity:
    """The error is at most max(forward·|r|), and for the transposed system Σ backward·|r|."""

    forward: jax.Array
    backward: jax.Array


class Refined(NamedTuple):
    value: Pair
    bound: jax.Array
    cycles: jax.Array
    stalled: jax.Array
    hierarchy: Hierarchy | None


class _State(NamedTuple):
    value: Pair
    remainder: jax.Array
    bound: jax.Array
    floor: jax.Array  # the part of the bound that is rounding
    wanted: jax.Array
    effort: Effort


def refine(
    operator: Operator,
    rhs: jax.Array,
    guess: jax.Array | None,
    weight: jax.Array,
    hierarchy: Hierarchy | None,
    goal: Goal,
) -> Refined:
    """Solve Av = rhs or Aᵀv = rhs. Without a hierarchy the corrections come from a dense LU."""
    scale = sup_norm(rhs)
    usable = jnp.isfinite(scale) & is_valid(operator) & jnp.isfinite(weight.sum())
    scale = power_of_two_above(scale)
    rhs = rhs / scale
    zero = jnp.int32(0)
    effort = Effort(zero, zero, zero, None)
    if hierarchy is None:
        correct, max_cycles = by_factorisation(operator, goal), DIRECT_STEPS
    else:
        stored, hierarchy = hierarchy.dtype, in_cycle_precision(hierarchy, goal)
        correct, max_cycles = by_multigrid(operator, weight, hierarchy, goal), goal.max_cycles
        if hierarchy.follows:
            # Widened numbers lack the digits for which the cycle needs float64.
            stale = stored.itemsize < hierarchy.dtype.itemsize or is_stale(hierarchy, operator)
            effort = Effort(zero, zero, jnp.int32(goal.refreshes) * stale, hierarchy)

    def measure(value: Pair, effort: Effort) -> _State:
        remainder, rounding = (transposed_residual if goal.transposed else residual)(operator, rhs, value)
        bound, floor = goal.norm(weight * (abs(remainder) + rounding)), goal.norm(weight * rounding)
        wanted = goal.rtol * goal.norm(value[0]) + goal.atol / scale
        return _State(value, remainder, MARGIN * bound, floor, wanted, effort)

    def is_active(state: _State) -> jax.Array:
        improvable = (state.bound > state.wanted) & (state.bound > 1.2 * state.floor)
        return (
            usable & improvable & (state.effort.cycles < max_cycles) & (state.effort.stalls < goal.max_stalls)
        )

    def step(state: _State) -> _State:
        # The scaled answer's norm is at least 1/4, however small the iterate still is.
        reduction = ratio(0.8 * jnp.maximum(state.wanted, goal.rtol / 4), state.bound)
        allowed = jnp.where(is_active(state), max_cycles - state.effort.cycles, 0)
        correction, effort = correct(state.effort, state.remainder, reduction, allowed)
        correction = jnp.where((allowed > 0) & jnp.isfinite(correction.sum()), correction, 0)
        return measure(add_to_pair(state.value, correction), effort)

    zeros = jnp.zeros_like(rhs)
    if guess is None:
        bound = MARGIN * goal.norm(weight * rhs)
        start = _State((zeros, zeros), rhs, bound, jnp.float64(0), goal.atol / scale, effort)
    else:
        start = measure((guess / scale, zeros), effort)
    value, _, bound, _, _, effort = lax.while_loop(lambda state: batch_any(is_active(state)), step, start)
    return Refined(
        (value[0] * scale, value[1] * scale),
        jnp.where(usable & (bound >= 0), bound * scale, jnp.inf),
        zero if hierarchy is None else effort.cycles,
        effort.stalls >= goal.max_stalls,
        effort.hierarchy or hierarchy,
    )


def is_valid(operator: Operator) -> jax.Array:
    """Whether the signs that the bound rests on hold. A minimum may skip NaN, but a sum does not."""
    least = jnp.minimum(operator.weights.min(initial=0), operator.leak.min())
    return (least >= 0) & (operator.diagonal.sum() >= 0)


def measure_sensitivity(
    operator: Operator, horizon: Horizon, hierarchy: Hierarchy | None, goal: Goal
) -> tuple[Sensitivity, jax.Array, jax.Array]:
    """What turns a residual into an error bound, the cycles that finding it took, and if they stalled."""
    plain = MARGIN / operator.leak.min()
    if horizon != Horizon.UNBOUNDED:
        return Sensitivity(plain, plain), jnp.int32(0), jnp.bool_(False)
    needed, diagonal = ~(plain <= 2 * Horizon.LONG.value), operator.diagonal
    rough = Goal(0.0, goal.max_cycles, jnp.where(needed, 0.2, 2.0), goal.max_stalls)
    moves = refine(operator, diagonal, None, 1 / diagonal, hierarchy, rough)
    # `moves.bound` is max(|diag(A) - Au| / diag(A)), and u counts the moves until the end.
    image, count = diagonal * (1 - moves.bound) / MARGIN, moves.value[0]
    forward, backward = count.max() / image, count / image.min()
    found = needed & (moves.bound < 0.9)
    sensitivity = Sensitivity(
        jnp.where(found & (forward.min() < plain), forward, plain),
        jnp.where(found & (backward.max() < plain), backward, plain),
    )
    return sensitivity, moves.cycles, moves.stalled
