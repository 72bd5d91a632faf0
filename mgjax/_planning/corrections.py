"""Rough solves of the residual equation, by a dense LU or by multigrid. Nothing proved rests on them."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.scipy.linalg import lu_factor, lu_solve

from mgjax._core.batching import batch_any, in_blocks
from mgjax._core.layout import Padded
from mgjax._core.limits import check_memory
from mgjax._core.operators import Operator, astype, ratio
from mgjax._core.pytree import replaced
from mgjax._multigrid.hierarchy import Hierarchy, precondition, transpose
from mgjax._multigrid.krylov import minimise_residual
from mgjax._multigrid.refresh import follow
from mgjax._multigrid.smoothers import FineRelaxation, Jacobi
from mgjax._planning.goal import Goal

RESTART = 10
# A restart is slow, or has stalled, if it leaves these shares of the residual.
SLOW, STALLED = 0.03, 0.1
REFRESHES_WHEN_SLOW = 4


class Effort(NamedTuple):
    """What one correction hands to the next."""

    cycles: jax.Array
    stalls: jax.Array
    refreshes: jax.Array
    hierarchy: Hierarchy | None  # if it follows the model


# (effort, residual, the factor by which to reduce it, the cycles allowed) -> correction, effort.
Correct = Callable[[Effort, jax.Array, jax.Array, jax.Array], tuple[jax.Array, Effort]]


def by_factorisation(operator: Operator, goal: Goal) -> Correct:
    check_memory(24 * operator.size**2, f"A dense solve of {operator.size:,} states", "Pass a hierarchy")
    diagonal = operator.diagonal
    factors = lu_factor(operator.to_dense() / diagonal[:, None])

    def correct(effort: Effort, residual: jax.Array, *_: jax.Array) -> tuple[jax.Array, Effort]:
        if goal.transposed:
            correction = lu_solve(factors, residual, trans=1) / diagonal
        else:
            correction = lu_solve(factors, residual / diagonal)
        return correction, effort._replace(cycles=effort.cycles + 1)

    return correct


def cycle_dtype(hierarchy: Hierarchy, goal: Goal) -> Any:
    direct = hierarchy.before is None and hierarchy.after is None
    return jnp.float32 if goal.single_precision and direct and not goal.transposed else jnp.float64


def in_cycle_precision(hierarchy: Hierarchy, goal: Goal) -> Hierarchy:
    stored, cast = hierarchy.levels[-1].inverse, astype(hierarchy, cycle_dtype(hierarchy, goal))
    if stored is None or stored.dtype == jnp.float64 or hierarchy.follows or goal.single_precision:
        return cast
    # At a long horizon the rounding of an inverse is larger than all but its slowest mode.
    coarsest = cast.levels[-1].operator
    inverse = jnp.linalg.inv(
        Operator.from_weights(coarsest.layout, coarsest.weights, coarsest.leak).to_dense()
    )
    return replaced(cast, levels=(*cast.levels[:-1], replaced(cast.levels[-1], inverse=inverse)))


def by_multigrid(operator: Operator, weight: jax.Array, given: Hierarchy, goal: Goal) -> Correct:
    """One restart of the Krylov method a call, with a cycle as its preconditioner."""
    dtype = cycle_dtype(given, goal)
    exact = given.levels[-1].inverse is not None and all(level.eliminates for level in given.levels[:-1])
    size = 1 if exact and given.disposable else RESTART
    # Scaled so, the residual that the Krylov method minimises is the one that the bound measures.
    row_scale = (weight / weight.max()).astype(dtype) if weight.ndim else None
    model = given.levels[0].operator if given.disposable else astype(operator, dtype)

    def restart(matrices: tuple[Hierarchy, Operator, Any], vectors: tuple[jax.Array, ...]) -> Any:
        (hierarchy, model, row_scale), (start, enough, allowed) = matrices, vectors
        row_scale = 1 if row_scale is None else row_scale

        def search(vector: jax.Array) -> tuple[jax.Array, jax.Array]:
            direction = precondition(hierarchy, vector / row_scale)
            image = model.transposed_product(direction) if goal.transposed else model @ direction
            return direction, row_scale * image

        def done(left: jax.Array) -> jax.Array:
            return (abs(left).sum(axis=0) if goal.transposed else abs(left).max(axis=0)) <= enough

        return minimise_residual(search, start, done, allowed, size)

    if isinstance(model.layout, Padded) and all(
        isinstance(level.relax, Jacobi | FineRelaxation) for level in given.levels
    ):
        restart = partial(in_blocks, restart)

    def correct(
        effort: Effort, residual: jax.Array, reduction: jax.Array, allowed: jax.Array
    ) -> tuple[jax.Array, Effort]:
        following = effort.hierarchy and follow(effort.hierarchy, operator, effort.refreshes)
        hierarchy = following or given
        residual = residual if row_scale is None else row_scale * residual
        scale = goal.norm(residual)
        start = (residual * ratio(1, scale)).astype(dtype)
        enough = jnp.maximum(reduction, 10 * jnp.finfo(dtype).eps).astype(dtype)
        correction, count, left = restart(
            (transpose(hierarchy) if goal.transposed else hierarchy, model, row_scale),
            (start, enough, allowed),
        )
        kept = jnp.where(count == size, jnp.sqrt(ratio(left, start @ start)), 0)
        refreshes = jnp.int32(REFRESHES_WHEN_SLOW) * batch_any(~(kept <= SLOW))
        return scale * correction, Effort(
            effort.cycles + count, effort.stalls + ~(kept <= STALLED), refreshes, following
        )

    return correct
