"""Raising from compiled code."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.tree_util import Partial

from mgjax._jax.isolation import gathered
from mgjax._jax.programs import compiled
from mgjax._jax.pytree import is_traced

T = TypeVar("T")


@jax.custom_batching.custom_vmap
def _first_failure(failed: jax.Array, details: Any) -> tuple[jax.Array, Any]:
    return failed, details


@_first_failure.def_vmap
def _(size: int, batched: Any, failed: jax.Array, details: Any) -> Any:
    # An unbatched predicate keeps the `cond` below a branch, so a healthy batch never calls the host.
    failed, details = jax.tree.map(gathered, (jnp.broadcast_to(failed, (size,)), details))
    first = lax.argmax(failed, 0, jnp.int32)
    details = jax.tree.map(lambda leaf, mapped: leaf[first] if mapped else leaf, details, batched[1])
    result = _first_failure(failed.any(), details)
    return result, jax.tree.map(lambda _: False, result)


def error_if(result: T, failed: Any, describe: Callable[..., str], *details: Any) -> T:
    """Return `result`, or raise `RuntimeError(describe(*details))` if the scalar `failed` is true.

    Under `jit` the error comes when the program runs, provided that `result` is used. Under `vmap`
    it describes the first member that failed.
    """
    if is_traced((failed, details)):
        return compiled(_error_if, result, failed, Partial(describe), details)
    if failed:
        _fail(describe, *details)
    return result


def _fail(describe: Callable[..., str], *details: Any) -> None:
    raise RuntimeError(describe(*jax.tree.map(np.asarray, details)))


def _error_if(result: T, failed: jax.Array, describe: Callable[..., str], details: Any) -> T:
    failed, details = _first_failure(failed, lax.stop_gradient(details))
    raised = lax.cond(
        failed,
        lambda: jax.pure_callback(partial(_fail, describe), jax.ShapeDtypeStruct((), bool), *details),
        lambda: jnp.zeros((), bool),
    )
    # The result depends on the callback, or the compiler would drop it.
    return jax.tree.map(lambda leaf: jnp.where(raised, jnp.zeros_like(leaf), leaf), result)
