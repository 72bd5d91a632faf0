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
from mgjax._planning.corrections import Effort, by_factorisation, by_multigrid, widened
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
    bound: jax.Array
    effort: Effort
    active: jax.Array


def refine(
    operator: Operator,
    rhs: jax.Array,
    guess: jax.Array,
    weight: jax.Array,
    hierarchy: Hierarchy | None,
    goal: Goal,
) -> Refined:
    """Solve Av = rhs or Aᵀv = rhs. Without a hierarchy the corrections come from a dense LU."""
    scale = sup_norm(rhs)
    usable = jnp.isfinite(scale) & is_valid(operator) & jnp.isfinite(weight).all()
    scale = power_of_two_above(scale)
    rhs = rhs / scale
    if hierarchy is None:
        correct, max_cycles = by_factorisation(operator, goal), DIRECT_STEPS
    else:
        hierarchy = widened(hierarchy, goal)
        correct, max_cycles = by_multigrid(operator, weight, hierarchy, goal), goal.max_cycles

    def step(state: _State) -> _State:
        value, effort = state.value, state.effort
        remainder, rounding = (transposed_residual if goal.transposed else residual)(operator, rhs, value)
        bound = MARGIN * goal.norm(weight * (abs(remainder) + rounding))
        wanted = goal.rtol * goal.norm(value[0]) + goal.atol / scale
        improvable = (bound > wanted) & (bound > 1.2 * goal.norm(weight * rounding))
        active = usable & improvable & (effort.cycles < max_cycles) & (effort.stalls < goal.max_stalls)

        def improve() -> tuple[Pair, Effort]:
            # The scaled answer's norm is at least 1/4, however small the iterate still is.
            reduction = ratio(0.8 * jnp.maximum(wanted, goal.rtol / 4), bound)
            correction, spent = correct(
                effort, remainder, reduction, jnp.where(active, max_cycles - effort.cycles, 0)
            )
            return add_to_pair(
                value, jnp.where(active & jnp.isfinite(goal.norm(correction)), correction, 0)
            ), spent

        improved, spent = lax.cond(batch_any(active), improve, lambda: (value, effort))
        return _State(improved, bound, spent, active)

    zero, following = jnp.int32(0), hierarchy if hierarchy is not None and hierarchy.follows else None
    effort = Effort(zero, zero, jnp.int32(goal.refreshes), following)
    start = _State((guess / scale, jnp.zeros_like(guess)), jnp.float64(jnp.inf), effort, jnp.bool_(True))
    value, bound, effort, _ = lax.while_loop(lambda state: batch_any(state.active), step, start)
    return Refined(
        (value[0] * scale, value[1] * scale),
        jnp.where(usable & (bound >= 0), bound * scale, jnp.inf),
        zero if hierarchy is None else effort.cycles,
        effort.stalls >= goal.max_stalls,
        effort.hierarchy or hierarchy,
    )


def is_valid(operator: Operator) -> jax.Array:
    """Whether the signs that the bound rests on hold. NaN fails too."""
    return (operator.weights >= 0).all() & (operator.leak >= 0).all()


def measure_sensitivity(
    operator: Operator, horizon: Horizon, hierarchy: Hierarchy | None, goal: Goal
) -> tuple[Sensitivity, jax.Array, jax.Array]:
    """What turns a residual into an error bound, the cycles that finding it took, and if they stalled."""
    plain = MARGIN / operator.leak.min()
    if horizon != Horizon.UNBOUNDED:
        return Sensitivity(plain, plain), jnp.int32(0), jnp.bool_(False)
    needed, diagonal = ~(plain <= 2 * Horizon.LONG.value), operator.diagonal
    rough = Goal(0.0, goal.max_cycles, jnp.where(needed, 0.2, 2.0), goal.max_stalls)
    zeros = jnp.zeros_like(diagonal)
    moves = refine(operator, diagonal, zeros, 1 / diagonal, hierarchy, rough)
    # `moves.bound` is max(|diag(A) - Au| / diag(A)), and u counts the moves until the end.
    image, count = diagonal * (1 - moves.bound) / MARGIN, moves.value[0]
    forward, backward = count.max() / image, count / image.min()
    found = needed & (moves.bound < 0.9)
    sensitivity = Sensitivity(
        jnp.where(found & (forward.min() < plain), forward, plain),
        jnp.where(found & (backward.max() < plain), backward, plain),
    )
    return sensitivity, moves.cycles, moves.stalled
