"""When a solve may stop."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from mgjax._core.convert import float_dtype
from mgjax._core.errors import is_traced
from mgjax._core.operators import sup_norm
from mgjax._core.pytree import pytree, static
from mgjax._models.process import Horizon, Process

# Covers the rounding in evaluating a bound itself.
MARGIN = 1 + 1e-6


@pytree
class Goal:
    """Stop when the bound is under rtol·‖value‖ + atol, or when the cycles or the stalls run out."""

    rtol: Any
    max_cycles: Any
    atol: Any = 0.0
    max_stalls: Any = 2**30
    refreshes: Any = 2  # of a hierarchy that follows the model, before the first cycle
    transposed: bool = static(default=False)
    single_precision: bool = static(default=False)

    def norm(self, vector: jax.Array) -> jax.Array:
        return abs(vector).sum() if self.transposed else sup_norm(vector)


def make_goal(model: Process, rtol: Any, max_cycles: Any) -> Goal:
    """A caller's goal. The dtype of its `rtol` is that of the answer."""
    if is_traced(rtol):
        rtol = lax.stop_gradient(rtol).astype(float_dtype())
    elif rtol > 0:
        rtol = float_dtype().type(rtol)
    else:
        raise ValueError(f"rtol must be positive, not {rtol}.")
    if not is_traced(max_cycles):
        if not 0 <= max_cycles < 2**31:
            raise ValueError(f"The limit on cycles or iterations must lie in [0, 2**31), not {max_cycles}.")
        max_cycles = np.int32(max_cycles)
    return Goal(rtol, max_cycles, single_precision=model.horizon == Horizon.SHORT)


def working_tolerance(rtol: Any) -> Any:
    """What is left of `rtol` once rounding the answer to its dtype is paid for."""
    eps, maximum = float(jnp.finfo(rtol.dtype).eps), jnp.maximum if is_traced(rtol) else np.maximum
    return maximum(rtol.astype(np.float64) / MARGIN**5 - 0.51 * eps, 0.01 * eps)
