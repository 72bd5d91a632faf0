"""A recursion worked in float64 while JAX is in float32 mode, with its state kept as pairs of float32."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from mgjax._jax.batching import differentiated_as
from mgjax._jax.programs import in_float64
from mgjax._jax.pytree import astype


def _remainder(wide: jax.Array) -> jax.Array:
    if wide.dtype != jnp.float64:
        return jnp.zeros_like(wide)
    # A cast down and back may be optimised away; this may not.
    return wide - lax.reduce_precision(wide, exponent_bits=8, mantissa_bits=23)


@functools.cache
def doubled(step: Callable[..., Any]) -> Callable[..., tuple[Any, Any]]:
    """`step(state, *inputs) -> state` as `(high, low, *inputs) -> (high, low)`.

    Its derivatives are those of the step in float32.
    """

    def wide(*arguments: Any) -> tuple[Any, Any]:
        high, low, *inputs = astype(arguments, jnp.float64)
        state = step(jax.tree.map(jnp.add, high, low), *inputs)
        return astype((state, jax.tree.map(_remainder, state)), jnp.float32)

    return differentiated_as(
        lambda high, low, *inputs: (step(high, *inputs), low), functools.partial(in_float64, wide)
    )
