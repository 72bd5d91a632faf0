"""Iterative refinement in float64 around a Krylov method, until the error is proved small.

A = I - γP has no positive entry off its diagonal, so any u with Au > 0 shows that A⁻¹ ≥ 0, and then

    max|A⁻¹r| ≤ max(u)·max(|r| / Au)    and    ‖A⁻ᵀr‖₁ ≤ Σ|r|·u / min(Au).

With u = 1, Au is the leak. Where that is zero or tiny, u comes from a rough solve of Au = diag(A).
Everything here runs with x64 enabled.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy.linalg import lu_factor, lu_solve

from mgjax._core.batching import batch_any
from mgjax._core.limits import check_memory
from mgjax._core.operators import Matrix, Operator, astype, ratio
from mgjax._core.pytree import pytree, replaced, static
from mgjax._models.process import Horizon
from mgjax._multigrid.hierarchy import Hierarchy, precondition, transpose
from mgjax._multigrid.krylov import minimise_residual
from mgjax._multigrid.refresh import find, load, refresh
from mgjax._planning.residual import Pair, add_to_pair, residual, transposed_residual

RESTART = 10
DIRECT_STEPS = 20
# Refreshes of a hierarchy that follows the model: at the start, and after each slow restart.
FIRST_REFRESHES, LATER_REFRESHES = 2, 4
# A restart is slow, or has stalled, if it leaves these shares of the residual.
SLOW, STALLED = 0.03, 0.3
# Covers the rounding in evaluating the bound itself.
MARGIN = 1 + 1e-6


@pytree
class Sensitivity:
    """The error is at most max(forward·|r|), and for the transposed system Σ backward·|r|."""

    forward: jax.Array
    backward: jax.Array


@pytree
class Goal:
    """Stop when the bound is under rtol·‖value‖ + atol, or when the cycles or stalls run out."""

    rtol: Any
    max_cycles: Any
    atol: Any = 0.0
    max_stalls: Any = 2**30
    refreshes: Any = FIRST_REFRESHES
    transposed: bool = static(default=False)
    single_precision: bool = static(default=False)

    def norm(self, vector: jax.Array) -> jax.Array:
        return abs(vector).sum() if self.transposed else abs(vector).max()


class Refined(NamedTuple):
    value: Pair
    bound: jax.Array
    cycles: jax.Array
    stalled: jax.Array
    hierarchy: Hierarchy | None


class _State(NamedTuple):
    value: Pair
    bound: jax.Array
    cycles: jax.Array
    stalls: jax.Array
    refreshes: jax.Array
    hierarchy: Hierarchy | None
    active: jax.Array


Correct = Callable[[_State, jax.Array, jax.Array], tuple[jax.Array, _State]]


def refine(
    operator: Operator,
    rhs: jax.Array,
    guess: jax.Array,
    weight: jax.Array,
    hierarchy: Hierarchy | None,
    goal: Goal,
) -> Refined:
    """Solve Av = rhs or Aᵀv = rhs. Without a hierarchy the corrections come from a dense LU."""
    scale = abs(rhs).max()
    usable = jnp.isfinite(scale) & is_valid(operator) & jnp.isfinite(weight).all()
    scale = jnp.ldexp(1.0, jnp.clip(jnp.frexp(scale)[1], -1000, 1000))
    rhs = rhs / scale

    if hierarchy is None:
        correct, max_cycles = _direct(operator, goal), DIRECT_STEPS
    else:
        hierarchy = _ready(hierarchy, goal)
        correct, max_cycles = _multigrid(operator, weight, hierarchy, goal), goal.max_cycles

    def step(state: _State) -> _State:
        measure = transposed_residual if goal.transposed else residual
        remainder, rounding = measure(operator, rhs, state.value)
        bound = MARGIN * goal.norm(weight * (abs(remainder) + rounding))
        size = goal.norm(state.value[0])
        wanted = goal.rtol * size + goal.atol / scale
        at_floor = bound <= 1.2 * goal.norm(weight * rounding)
        active = (
            usable
            & (bound > wanted)
            & ~at_floor
            & (state.cycles < max_cycles)
            & (state.stalls < goal.max_stalls)
        )
        state = state._replace(bound=bound, active=active)
        reduction = ratio(0.8 * jnp.maximum(wanted, goal.rtol * goal.norm(rhs) / 2), bound)

        def improve() -> _State:
            correction, improved = correct(state, remainder, reduction)
            correction = jnp.where(active & jnp.isfinite(goal.norm(correction)), correction, 0)
            return improved._replace(value=add_to_pair(state.value, correction))

        return lax.cond(batch_any(active), improve, lambda: state)

    zero = jnp.int32(0)
    following = hierarchy if hierarchy is not None and hierarchy.follows else None
    start = _State(
        (guess / scale, jnp.zeros_like(guess)),
        jnp.float64(jnp.inf),
        zero,
        zero,
        jnp.int32(goal.refreshes),
        following,
        jnp.bool_(True),
    )
    end = lax.while_loop(lambda state: batch_any(state.active), step, start)
    bound = jnp.where(usable & (end.bound >= 0), end.bound * scale, jnp.inf)
    value = end.value[0] * scale, end.value[1] * scale
    return Refined(
        value,
        bound,
        zero if hierarchy is None else end.cycles,
        end.stalls >= goal.max_stalls,
        end.hierarchy or hierarchy,
    )


def is_valid(operator: Operator) -> jax.Array:
    """Whether the signs that the bound rests on hold. NaN fails too."""
    return (operator.weights >= 0).all() & (operator.leak >= 0).all()


def _direct(operator: Operator, goal: Goal) -> Correct:
    diagonal = operator.diagonal
    check_memory(24 * operator.size**2, f"A dense solve of {operator.size:,} states", "Pass a hierarchy")
    factors = lu_factor(operator.to_dense() / diagonal[:, None])

    def correct(state: _State, remainder: jax.Array, _: jax.Array) -> tuple[jax.Array, _State]:
        if goal.transposed:
            correction = lu_solve(factors, remainder, trans=1) / diagonal
        else:
            correction = lu_solve(factors, remainder / diagonal)
        return correction, state._replace(cycles=state.cycles + 1)

    return correct


def _ready(hierarchy: Hierarchy, goal: Goal) -> Hierarchy:
    """The hierarchy in float64, unless it was made for this one solve."""
    last = hierarchy.levels[-1]
    if last.reversal is None:
        return hierarchy
    rounded = last.inverse is not None and last.inverse.dtype == jnp.float32
    hierarchy = astype(hierarchy, jnp.float64)
    if rounded and not hierarchy.follows and not goal.single_precision:
        coarsest = hierarchy.levels[-1].operator
        exact = Operator.from_weights(coarsest.layout, coarsest.weights, coarsest.leak).to_dense()
        last = replaced(hierarchy.levels[-1], inverse=jnp.linalg.inv(exact))
        hierarchy = replaced(hierarchy, levels=(*hierarchy.levels[:-1], last))
    return hierarchy


def _multigrid(operator: Operator, weight: jax.Array, given: Hierarchy, goal: Goal) -> Correct:
    disposable = given.levels[0].reversal is None
    single = goal.single_precision and not goal.transposed and given.before is None and given.after is None
    dtype = jnp.float32 if single else jnp.float64
    # Elimination alone is exact, and needs no Krylov space.
    size = (
        1
        if disposable
        and given.levels[-1].inverse is not None
        and all(level.eliminates for level in given.levels[:-1])
        else RESTART
    )
    # Scaled so, the residual that the Krylov method minimises is the one that the bound measures.
    row_scale = (weight / weight.max()).astype(dtype)
    model = given.levels[0].operator if disposable else astype(operator, dtype)
    if given.follows:
        layout = given.levels[0].operator.layout
        finest = load(layout, operator, find(layout, operator.layout))  # type: ignore[arg-type]

    def apply(vector: jax.Array) -> jax.Array:
        if goal.transposed:
            return row_scale * (model.diagonal * vector - Matrix(model.layout, model.weights).T @ vector)
        return row_scale * (model @ vector)

    def correct(state: _State, remainder: jax.Array, reduction: jax.Array) -> tuple[jax.Array, _State]:
        hierarchy = given
        if state.hierarchy is not None:
            hierarchy = lax.fori_loop(
                0, state.refreshes, lambda _, old: refresh(old, finest), state.hierarchy
            )
            state = state._replace(hierarchy=hierarchy)
        hierarchy = astype(transpose(hierarchy) if goal.transposed else hierarchy, dtype)
        scale = goal.norm(row_scale * remainder)
        start = ratio(row_scale * remainder, scale).astype(dtype)
        enough = jnp.maximum(reduction, 10 * jnp.finfo(dtype).eps).astype(dtype)
        correction, count, left = minimise_residual(
            apply,
            lambda vector: precondition(hierarchy, vector / row_scale),
            start,
            lambda vector: goal.norm(vector) <= enough,
            jnp.where(state.active, goal.max_cycles - state.cycles, 0),
            size,
        )
        kept = jnp.where(count == size, jnp.sqrt(ratio(left @ left, start @ start)), 0 * left.sum())
        return scale * correction, state._replace(
            cycles=state.cycles + count,
            stalls=state.stalls + ~(kept <= STALLED),
            refreshes=jnp.where(batch_any(~(kept <= SLOW)), LATER_REFRESHES, 0).astype(jnp.int32),
        )

    return correct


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
