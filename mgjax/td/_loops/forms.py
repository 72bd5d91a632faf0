"""One function in several forms, chosen by the transformation or the platform that it meets."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from mgjax._core.batching import batch_any


def unless_batched(serial: Callable[..., Any], parallel: Callable[..., Any]) -> Callable[..., Any]:
    """One function in two forms: `serial` as it stands, and `parallel` under `vmap` and in derivatives."""
    function = jax.custom_batching.custom_vmap(serial)

    @function.def_vmap
    def _(size: int, batched: Any, *arguments: Any) -> Any:
        axes = jax.tree.map(lambda mapped: 0 if mapped else None, tuple(batched))
        return jax.vmap(parallel, axes, axis_size=size)(*arguments), True

    return differentiated_as(parallel, function)


def differentiated_as(plain: Callable[..., Any], function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, with the derivatives of `plain`.

    The value always comes from `function`: `vmap` needs its batch axis in the same place either way.
    """
    wrapped = jax.custom_jvp(lambda *arguments: function(*arguments))
    wrapped.defjvp(lambda primals, tangents: (wrapped(*primals), jax.jvp(plain, primals, tangents)[1]))
    return wrapped


def in_turn(function: Callable[..., Any], on_cpu: Callable[..., Any] | None = None) -> Callable[..., Any]:
    """`function`, which on the CPU takes the members of a batch in turn, in the form `on_cpu` if given."""
    serial = differentiated_as(function, jax.custom_batching.sequential_vmap(on_cpu or function))
    return lambda *arguments: lax.platform_dependent(*arguments, cpu=serial, default=function)


def when(condition: jax.Array, change: Callable[[Any], Any], value: Any) -> Any:
    """`change(value)` if the condition holds. Unlike `lax.cond`, a batch skips work that no member needs."""

    def apply(value: Any) -> Any:
        return jax.tree.map(lambda new, old: jnp.where(condition, new, old), change(value), value)

    return lax.cond(batch_any(condition), apply, lambda value: value, value)
