"""Checks of the scalars that learners, simulators and runs take."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mgjax._jax.programs import float_dtype
from mgjax._jax.pytree import is_traced
from mgjax._limits import check_index_range
from mgjax._models import checks
from mgjax._sparse.convert import as_numpy


def read_count(count: Any, name: str, least: int = 1) -> int:
    """A whole number that fits in int32. 1e6 counts as one."""
    if is_traced(count):
        raise TypeError(f"{name} sets a shape, so it cannot be traced. Make it a static argument.")
    number: Any = np.asarray(count)
    if number.shape or number.dtype.kind not in "iuf" or not (least <= number < np.inf and number % 1 == 0):
        raise ValueError(f"{name} must be a whole number, at least {least}, not {count!r}.")
    check_index_range(int(number), name)
    return int(number)


def put(array: Any, dtype: Any = None) -> jax.Array:
    """An array on the default device, of floats unless told. It stays concrete under `jit`."""
    dtype = dtype or float_dtype()
    if is_traced(array):
        return jnp.asarray(array, dtype)
    if isinstance(array, jax.Array) and array.dtype == dtype and not array.weak_type:
        return array
    with jax.ensure_compile_time_eval():
        return jax.device_put(np.array(array, dtype))


def read_floats(array: Any, name: str, low: float = -np.inf, high: float = np.inf) -> jax.Array:
    """Finite numbers in [low, high]. Traced ones that are not become NaN, which a run reports."""
    if is_traced(array):
        array = put(array)
        return jnp.where((array >= low) & (array <= high), array, np.nan)
    array = as_numpy(array, name)
    within = "" if (low, high) == (-np.inf, np.inf) else f" and lie in [{low:g}, {high:g}]"
    checks.require(
        np.isfinite(array) & (array >= low) & (array <= high),
        lambda i: f"{name} must be finite{within}, but is {array[i]}{checks.at(i)}.",
    )
    return put(array)


def read_scalar(value: Any, name: str, low: float = 0, high: float = np.inf) -> jax.Array:
    value = read_floats(value, name, low, high)
    if value.ndim:
        raise ValueError(f"{name} must be a scalar, not of shape {value.shape}. For a sweep, use jax.vmap.")
    return value


def as_partial(function: Callable[..., Any]) -> jax.tree_util.Partial:
    """A function as a pytree. The arrays that a `jax.tree_util.Partial` holds stay traceable."""
    return function if isinstance(function, jax.tree_util.Partial) else jax.tree_util.Partial(function)


def read_step_size(step_size: Any, num_levels: int | None = None) -> Any:
    """A scalar or a schedule; with `num_levels`, also a sequence with one of those for each level."""
    if callable(step_size):
        return as_partial(step_size)
    if num_levels is None or not (isinstance(step_size, list | tuple) or np.ndim(step_size)):
        return read_scalar(step_size, "step_size")
    if len(step_size) != num_levels:
        raise ValueError(f"step_size has {len(step_size)} entries, but there are {num_levels} levels.")
    if any(map(callable, step_size)):
        return tuple(map(read_step_size, step_size))
    return read_floats(step_size, "step_size", 0)


def step_size_at(step_size: Any, step: jax.Array) -> jax.Array:
    """The step size, or sizes, after `step` updates."""
    if isinstance(step_size, tuple):
        return jnp.stack([step_size_at(level, step) for level in step_size])
    return jnp.asarray(step_size(step), float_dtype()) if callable(step_size) else step_size
