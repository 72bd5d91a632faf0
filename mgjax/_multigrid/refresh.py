"""A hierarchy's numbers, recomputed on the device for another model on the same graph."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from mgjax._core.batching import batch_any
from mgjax._core.layout import FUSED_SLOTS, Dense, Layout, Padded, sum_into, sum_slots, take
from mgjax._core.operators import Operator, astype
from mgjax._core.pytree import replaced
from mgjax._multigrid.hierarchy import Hierarchy
from mgjax._multigrid.level import Level

SWEEPS = 4
DAMPING = 0.7
# A hierarchy whose numbers are this close to a model's needs no refreshing.
CLOSE = 0.01


def _find(target: Padded, source: Layout) -> jax.Array:
    """The place in `target` of each entry of `source`; one past the end if it has none. Needs x64."""
    rows, columns, size = source.rows(), source.columns(), target.shape[0]

    def compare(places: jax.Array, slot: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, None]:
        return jnp.where(take(slot[1], rows) == columns, slot[0] * size + rows, places), None

    slots = jnp.arange(target.slots.shape[0], dtype=jnp.int32), target.slots
    places, _ = lax.scan(compare, jnp.full(rows.shape, target.size, jnp.int32), slots)
    if target.overflow_rows.size:
        keys = target.overflow_rows.astype(jnp.int64) * size + target.overflow_columns
        wanted = rows.astype(jnp.int64) * size + columns
        found = jnp.minimum(jnp.searchsorted(keys, wanted), keys.size - 1).astype(jnp.int32)
        places = jnp.where(take(keys, found) == wanted, target.slots.size + found, places)
    return places


def _is_narrow(layout: Padded) -> bool:
    """Whether comparing all pairs of slots in a row is cheaper than searching and scattering."""
    return not layout.overflow_rows.size and 0 < len(layout.slots) <= FUSED_SLOTS


def _load(hierarchy: Hierarchy, operator: Operator) -> Operator:
    """`operator` in the finest level's layout. An entry that has no place there becomes a self-loop."""
    target = hierarchy.levels[0].operator.layout
    assert isinstance(target, Padded)
    if isinstance(operator.layout, Dense):
        weights = take(operator.weights, target.rows() * operator.size + target.columns())
    elif _is_narrow(target) and _is_narrow(operator.layout):
        matches = operator.layout.slots[:, None] == target.slots
        weights = sum_slots(jnp.where(matches, operator.weights.reshape(-1, 1, operator.size), 0)).ravel()
    else:
        weights = sum_into(target.size + 1, _find(target, operator.layout), operator.weights)[:-1]
    # Dropped entries can strand states that have no leak, and a singular level would give NaN.
    return Operator.from_weights(target, weights, jnp.maximum(operator.leak, 1e-20 * operator.leak.max()))


def is_stale(hierarchy: Hierarchy, operator: Operator) -> jax.Array:
    """Whether the finest level differs from `operator`, in its leak or its image of one rough vector."""
    own = hierarchy.levels[0].operator
    states = lax.iota(jnp.uint32, own.size) * jnp.uint32(0x9E3779B1)
    probe = ((states ^ states >> 15) * jnp.uint32(0x85EBCA6B) >> 16).astype(own.leak.dtype) * 2.0**-16
    other, probe = astype(operator, probe.dtype), lax.optimization_barrier(probe)
    excess = jnp.maximum(
        abs(own @ probe - other @ probe) - CLOSE * own.diagonal, abs(own.leak - other.leak) - CLOSE * own.leak
    )
    return batch_any(excess.max() > 0)


def follow(hierarchy: Hierarchy, operator: Operator, count: jax.Array) -> Hierarchy:
    """The hierarchy after `count` refreshes for `operator`, which are worked in float64."""

    def refreshed() -> Hierarchy:
        finest, wide = _load(hierarchy, operator), astype(hierarchy, jnp.float64)
        wide = lax.fori_loop(0, count, lambda _, old: _refresh_all(old, finest), wide)
        return astype(wide, hierarchy.dtype)

    return lax.cond(count > 0, refreshed, lambda: hierarchy)


@jax.jit
def _refresh_all(hierarchy: Hierarchy, finest: Operator) -> Hierarchy:
    """Galerkin operators for `finest`, and a better occupancy for the next call.

    This is one cycle of the multilevel aggregation of Horton & Leutenegger (1994) on Aᵀq = constant:
    relax q, coarsen with it, and scale each aggregate's q by the coarse solution. Repeating it finds
    where a drifting chain piles up, which a few local sweeps cannot see.
    """
    occupancy = hierarchy.levels[0].occupancy
    assert occupancy is not None
    source = jnp.full_like(occupancy, (finest.leak * occupancy).mean())
    levels, improved = _refresh(hierarchy.levels, finest, occupancy, source)
    improved = improved / improved.mean()
    improved = jnp.where(jnp.isfinite(improved.sum()), jnp.maximum(improved, 1e-20), 1)
    return replaced(hierarchy, levels=(replaced(levels[0], occupancy=improved), *levels[1:]))


def _refresh(
    levels: Sequence[Level], operator: Operator, occupancy: jax.Array, source: jax.Array
) -> tuple[list[Level], jax.Array]:
    level = replaced(levels[0], operator=operator, occupancy=occupancy)
    least = source / operator.diagonal
    if level.inverse is not None:
        inverse = jnp.linalg.inv(operator.to_dense())
        return [replaced(level, inverse=inverse)], jnp.maximum(source @ inverse, least)
    assert level.reversal is not None
    reverse = level.reversal.transpose(operator)

    def relax(occupancy: jax.Array) -> jax.Array:
        def sweep(_: jax.Array, occupancy: jax.Array) -> jax.Array:
            return jnp.maximum(
                occupancy + DAMPING * (source - reverse @ occupancy) / operator.diagonal, least
            )

        return lax.fori_loop(0, SWEEPS, sweep, occupancy)

    if level.galerkin is None or level.restrictor is None or level.interpolator is None:
        return [level], relax(occupancy)
    layout, restrictor, interpolator = operator.layout, level.restrictor, level.interpolator
    if level.eliminates:
        assert level.galerkin.first_steps is not None and level.galerkin.second_steps is not None
        first = layout.map(lambda w, _, at_column: w / at_column(operator.diagonal), operator.weights)
        detours = take(first, level.galerkin.first_steps) * take(
            operator.weights, level.galerkin.second_steps
        )
        flows = jnp.concatenate([operator.weights, detours])
        leak = restrictor @ (operator.leak - operator @ level.relax(operator, operator.leak))
        coarse_source = restrictor @ (source - reverse @ level.relax(reverse, source))
        coarse_occupancy = restrictor @ occupancy
    else:
        occupancy = relax(occupancy)
        coarse_source, coarse_occupancy = interpolator.T @ source, interpolator.T @ occupancy
        shares = occupancy / (interpolator @ coarse_occupancy)
        restrictor = replaced(restrictor, values=shares)
        flows = layout.map(lambda w, at_row, _: w * at_row(shares), operator.weights)
        leak = restrictor @ operator.leak

    coarse_layout = levels[1].operator.layout
    weights = sum_into(coarse_layout.size + 1, level.galerkin.places, flows)[:-1]
    coarse = lax.optimization_barrier(
        (Operator.from_weights(coarse_layout, weights, leak), coarse_occupancy, coarse_source)
    )
    coarser, solution = _refresh(levels[1:], *coarse)
    if level.eliminates:
        improved = lax.optimization_barrier(interpolator @ solution)
        improved += level.relax(reverse, source - reverse @ improved)
    else:
        improved = relax(restrictor.values * (interpolator @ solution))
    return [replaced(level, restrictor=restrictor, occupancy=occupancy), *coarser], improved
