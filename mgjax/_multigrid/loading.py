"""A model's operator, moved into the layout of a hierarchy's finest level on the device."""

import jax
import jax.numpy as jnp
from jax import lax

from mgjax._jax.batching import batch_any
from mgjax._sparse.layouts import FUSED_SLOTS, Dense, Layout, Padded, sum_into, sum_slots, take
from mgjax._sparse.matrices import Matrix
from mgjax._sparse.operators import Operator

# A hierarchy whose numbers are this close to a model's needs no refreshing.
CLOSE = 0.01


def load(target: Padded, operator: Operator) -> Operator:
    """`operator` in this layout. An entry that has no place there becomes a self-loop."""
    layout, values = operator.weights.layout, operator.weights.values
    if isinstance(layout, Dense):
        rows, columns = target.coordinates(jnp)
        weights = take(values, rows * operator.size + columns)
    elif _is_narrow(target) and _is_narrow(layout):
        matches = layout.slots[:, None] == target.slots[None]
        weights = sum_slots(jnp.where(matches, values.reshape(-1, 1, operator.size), 0)).ravel()
    else:
        weights = sum_into(target.size, _find(target, layout), values)
    # Dropping entries can cut states off from every leak, which would make the level singular and give NaN. A
    # tiny least leak prevents that.
    return Operator.from_weights(
        Matrix(target, weights), jnp.maximum(operator.leak, 1e-20 * operator.leak.max())
    )


def differ(own: Operator, other: Operator) -> jax.Array:
    """Whether two operators in one layout differ in a leak or a weight."""
    changes = own.weights.with_values(abs(own.weights.values - other.weights.values)).row_sums()
    return batch_any(
        ((changes > CLOSE * own.diagonal) | (abs(own.leak - other.leak) > CLOSE * own.leak)).any()
    )


def _is_narrow(layout: Padded) -> bool:
    """Whether comparing all pairs of slots in a row is cheaper than searching and scattering."""
    return not layout.overflow_rows.size and 0 < len(layout.slots) <= FUSED_SLOTS


def _find(target: Padded, source: Layout) -> jax.Array:
    """The place in `target` of each entry of `source`; one past the end if it has none. Needs x64."""
    (rows, columns), size = source.coordinates(jnp), target.shape[0]

    def compare(places: jax.Array, slot: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, None]:
        return jnp.where(take(slot[1], rows) == columns, slot[0] * size + rows, places), None

    slots = jnp.arange(target.slots.shape[0], dtype=jnp.int32), target.slots
    places, _ = lax.scan(compare, jnp.full(rows.shape, target.size, jnp.int32), slots)
    if target.overflow_rows.size:
        keys = target.overflow_rows.astype(jnp.int64) * size + target.overflow_columns.astype(jnp.int64)
        wanted = rows.astype(jnp.int64) * size + columns.astype(jnp.int64)
        found = jnp.minimum(jnp.searchsorted(keys, wanted), keys.size - 1).astype(jnp.int32)
        places = jnp.where(take(keys, found) == wanted, target.slots.size + found, places)
    return places
