"""A model's linear system, I - γP, on the device and on the host."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mgjax._coarsening.chain import Chain, without_diagonal
from mgjax._coarsening.default import PLACEHOLDER
from mgjax._core.layout import Padded
from mgjax._core.operators import Operator
from mgjax._models.mrp import MRP
from mgjax._models.process import Process


def weights_and_leak(model: Process) -> tuple[jax.Array, jax.Array]:
    """γ·p for each entry and 1 - γ·(1 - termination) for each row, in stored order."""
    num_states = model.num_states
    discount = model.discount + jax.lax.stop_gradient(model.discount_rounding)
    leak = (model.complement + discount * model.termination.T).ravel()
    if discount.ndim == 0:
        return discount * model.probabilities, leak
    discount = jnp.tile(discount, leak.size // num_states)
    return model.layout.map(lambda p, at_row, _: p * at_row(discount), model.probabilities), leak


def operator_of(mrp: MRP, closed: jax.Array | None = None) -> Operator:
    """I - γP. The rows of `closed` states, whose value is 0, are those of I."""
    weights, leak = weights_and_leak(mrp)
    states = jnp.arange(mrp.num_states, dtype=jnp.int32)

    def moving(weight: jax.Array, at_row: Any, at_column: Any) -> jax.Array:
        dropped = at_row(states) == at_column(states)
        return jnp.where(dropped if closed is None else dropped | at_row(closed), 0, weight)

    leak = leak if closed is None else jnp.where(closed, 1, leak)
    return Operator.from_weights(mrp.layout, mrp.layout.map(moving, weights), leak)


def host_discount_and_leak(model: Process) -> tuple[np.ndarray, np.ndarray]:
    """The discount and `weights_and_leak`'s leak, in NumPy and float64."""
    rounded, rounding, termination = (
        np.asarray(part, np.float64) for part in (model.discount, model.discount_rounding, model.termination)
    )
    return rounded + rounding, ((1 - rounded - rounding) + (rounded + rounding) * termination.T).ravel()


def host_chain(
    mrp: MRP, closed: np.ndarray | None = None, keep_zeros: bool = False, dtype: Any = np.float64
) -> Chain:
    """`operator_of` in SciPy."""
    discount, leak = host_discount_and_leak(mrp)
    weights = mrp.layout.to_scipy(mrp.probabilities, dtype)
    if isinstance(mrp.layout, Padded) and not mrp.layout.slots.size:
        weights.sum_duplicates()
    if not (np.min(leak) >= 0 and np.min(weights.data, initial=0) >= 0):
        raise ValueError(INVALID_MODEL)
    if closed is not None:
        discount, leak = np.where(closed, 0, discount), np.where(closed, 1, leak)
    discount = discount.astype(dtype)
    weights.data *= np.repeat(discount, np.diff(weights.indptr)) if discount.ndim else discount
    if keep_zeros:
        np.maximum(weights.data, PLACEHOLDER, out=weights.data)
    return Chain(without_diagonal(weights), leak.astype(dtype), np.ones(leak.size, dtype))


INVALID_MODEL = (
    "The model is invalid, and was traced when it was made, so it could not be checked then. Look for "
    "NaN or infinity, a negative probability, a transition or policy row that does not sum to 1, a "
    "forbidden or out-of-range action, or a discount outside [0, 1]. Build it outside jit to find the place."
)
