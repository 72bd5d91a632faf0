"""What a chain's states can reach: by SciPy's searches on the host, and by spreading labels on the device."""

from typing import Any

import jax
import jax.numpy as jnp

from mgjax._graphs.components import closed_components, reached_from
from mgjax._jax.forms import while_loop
from mgjax._sparse.csr import without_zeros
from mgjax._sparse.host import HostMatrix
from mgjax._sparse.layouts import take
from mgjax._sparse.matrices import Matrix
from mgjax._sparse.operators import AnyMatrix, Operator


def leading_to(weights: AnyMatrix, targets: Any) -> Any:
    """Which states can reach one of the targets. With `weights.T`, which states the targets can reach."""
    if isinstance(weights, HostMatrix):
        return targets if targets.all() else reached_from(without_zeros(weights.T.csr), targets)
    return _largest_reachable(weights, targets.astype(jnp.int32), targets.any() & ~targets.all()) > 0


def closed_states(operator: Operator) -> Any:
    """Which states lie in a closed class: a set that is never left, never ends and is not discounted.

    Such a class makes I - γP singular. Its value is 0 if it pays nothing, and otherwise does not exist.
    """
    if isinstance(operator.weights, HostMatrix) and operator.leak.all():
        return operator.leak == 0
    return closed_classes(operator)[0]


def closed_classes(operator: Operator) -> tuple[Any, Any]:
    """`closed_states`, and labels below S. Two closed states share a label only if they share a class."""
    weights, ends = operator.weights, operator.leak != 0
    if isinstance(weights, HostMatrix):
        return closed_components(weights, ends).take(weights.components), weights.components
    states = jnp.arange(ends.size, dtype=jnp.int32)
    # Find each closed class by its highest-numbered state. That state reaches no higher one, and every state
    # that it reaches can return to it.
    highest = _largest_reachable(weights, jnp.where(ends, ends.size, states), ~ends.all())
    lowest = -_largest_reachable(weights, -highest, (highest == states).any())
    return leading_to(weights.T, (highest == states) & (lowest == states)), highest


def _largest_reachable(weights: Matrix, labels: jax.Array, needed: jax.Array) -> jax.Array:
    """For each state, the largest label among the states that it can reach, itself included."""
    states, (sources, targets) = jnp.arange(labels.size, dtype=jnp.int32), weights.coordinates()
    targets = jnp.where(weights.values > 0, targets, sources)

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
    return while_loop(lambda state: state[3], spread, (labels, up, down, needed), together=True)[0]
