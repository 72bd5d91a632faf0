"""Closed classes: sets of states that an undiscounted chain never leaves and that never end.

They make I - γP singular. Their value is 0 if they pay nothing, and otherwise does not exist.
Concrete models are searched on the host in linear time; traced ones on the device.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse as sp
from jax import lax
from scipy.sparse.csgraph import connected_components, dijkstra

from mgjax._coarsening.chain import row_indices
from mgjax._core.batching import batch_any
from mgjax._core.errors import is_traced
from mgjax._core.layout import take
from mgjax._models.mrp import MRP
from mgjax._models.process import Horizon
from mgjax._planning.system import host_chain, weights_and_leak


def closed_states(mrp: MRP) -> Any:
    """Which states lie in a closed class, or None if the discount rules them out."""
    if mrp.horizon != Horizon.UNBOUNDED:
        return None
    if is_traced(mrp):
        return _closed_on_device(lax.stop_gradient(mrp))
    chain = host_chain(mrp)
    return closed_classes(chain.weights, chain.leak > 0)


def communicating_classes(graph: sp.csr_array, ends: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each state's strongly connected component, and for each of those whether it has no way out."""
    count, component = connected_components(graph, connection="strong")
    sources = component.take(row_indices(graph))
    closed = np.ones(count, bool)
    closed[component[ends]] = closed[sources[sources != component.take(graph.indices)]] = False
    return component, closed


def closed_classes(graph: sp.csr_array, ends: np.ndarray) -> np.ndarray:
    """Which states lie in a component that has no way out."""
    component, closed = communicating_classes(graph, ends)
    return closed.take(component)


def visited_states(mrp: MRP, start: Any) -> Any:
    """Which states can be reached from those where `start` is not zero."""
    if is_traced((mrp, start)):
        sources, targets, _ = _edges(lax.stop_gradient(mrp))
        return _largest_reachable(targets, sources, (start != 0).astype(jnp.int32), True) > 0
    return np.isfinite(distances(host_chain(mrp).weights, np.asarray(start) != 0))


def distances(graph: sp.csr_array, sources: np.ndarray) -> np.ndarray:
    """The fewest edges from any of the sources to each node."""
    return dijkstra(graph, indices=np.flatnonzero(sources), unweighted=True, min_only=True)


def _edges(mrp: MRP) -> tuple[jax.Array, jax.Array, jax.Array]:
    weights, leak = weights_and_leak(mrp)
    sources = mrp.layout.rows()
    return sources, jnp.where(weights > 0, mrp.layout.columns(), sources), leak != 0


def _largest_reachable(sources: jax.Array, targets: jax.Array, labels: jax.Array, needed: Any) -> jax.Array:
    """For each state, the largest label among the states that it can reach, itself included."""
    states = jnp.arange(labels.size, dtype=jnp.int32)

    def spread(state: Any) -> Any:
        old, up, down, _ = state
        new = (
            jnp.maximum(old, jnp.maximum(take(old, up), take(old, down))).at[sources].max(take(old, targets))
        )
        # Two shortcuts that double in length each round cross a long path in logarithmic time.
        return new, take(up, up), take(down, down), (new != old).any()

    moving = jnp.where(sources != targets, sources, labels.size)
    up = jnp.full_like(states, -1).at[moving].max(targets, mode="drop")
    down = jnp.full_like(states, labels.size).at[moving].min(targets, mode="drop")
    up, down = jnp.where(up < 0, states, up), jnp.where(up < 0, states, down)
    return lax.while_loop(lambda state: batch_any(state[3]), spread, (labels, up, down, jnp.asarray(needed)))[
        0
    ]


@jax.jit
def _closed_on_device(mrp: MRP) -> jax.Array:
    sources, targets, ends = _edges(mrp)
    states = jnp.arange(ends.size, dtype=jnp.int32)
    # A closed class's highest state sees nothing higher, and everything that it sees can return to it.
    highest = _largest_reachable(sources, targets, jnp.where(ends, ends.size, states), ~ends.all())
    lowest = -_largest_reachable(sources, targets, -highest, (highest == states).any())
    roots = (highest == states) & (lowest == states)
    return _largest_reachable(targets, sources, roots.astype(jnp.int32), roots.any()) > 0
