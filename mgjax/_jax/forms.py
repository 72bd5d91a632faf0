"""The primitives that let one algorithm run in two forms: on NumPy arrays, or compiled.

An algorithm takes its array functions from `namespace`, and loops and branches through this module.
Given NumPy arrays, these are Python's own loops and branches. Given JAX arrays, they are those of `lax`.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from mgjax._jax.batching import batch_any, in_batch
from mgjax._jax.platforms import by_platform

T = TypeVar("T")
STRIDE = 16
_HOST_TYPES = (np.ndarray, np.generic, int, float)


def on_device(tree: Any) -> bool:
    """Whether it holds JAX arrays or tracers. A loop's state, a tuple, is judged by its first member."""
    while isinstance(tree, tuple):
        tree = tree[0]
    return not isinstance(tree, _HOST_TYPES) and any(
        isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(tree)
    )


def namespace(*arrays: Any) -> Any:
    """`jax.numpy` if any of the arrays is JAX's, and otherwise `numpy`."""
    for array in arrays:
        if on_device(array):
            return jnp
    return np


def while_loop(unfinished: Callable[[T], Any], step: Callable[[T], T], state: T, together: bool = False) -> T:
    """`lax.while_loop`. With `together`, the members of a batch that are finished go on with the rest."""
    if on_device(state):
        return lax.while_loop(
            (lambda state: batch_any(unfinished(state))) if together else unfinished, step, state
        )
    while unfinished(state):
        state = step(state)
    return state


def while_loop_in_strides(unfinished: Callable[[T], Any], step: Callable[[T], T], state: T) -> T:
    """`while_loop` for a cheap step. A GPU asks the host only every `STRIDE` steps, and undoes extras."""
    if not on_device(state):
        return while_loop(unfinished, step, state)

    def stride(state: T) -> T:
        return repeat(STRIDE, lambda _, state: select(unfinished(state), step(state), state), state)

    return by_platform(partial(while_loop, unfinished, step), partial(while_loop, unfinished, stride), state)


def repeat(count: Any, step: Callable[[Any, T], T], state: T, unrolled: bool = False) -> T:
    """`lax.fori_loop` from 0. An `unrolled` one is written out, and `step` gets Python's integers."""
    if on_device(state) and not unrolled:
        return lax.fori_loop(0, count, step, state)
    for index in range(count):
        state = step(index, state)
    return state


def scan_backwards(step: Callable[[T, Any], tuple[T, Any]], state: T, inputs: Any, count: int) -> Any:
    """The outputs of `lax.scan` in reverse, over one array of inputs or None."""
    if on_device(state):
        return lax.scan(step, state, inputs, count, reverse=True)[1]
    outputs = None
    for index in reversed(range(count)):
        state, output = step(state, None if inputs is None else inputs[index])
        outputs = outputs or [
            None if part is None else np.empty((count, *part.shape), part.dtype) for part in output
        ]
        for rows, part in zip(outputs, output, strict=True):
            if rows is not None:
                rows[index] = part
    return outputs


def switch(index: Any, branches: Sequence[Callable[..., T]], *operands: Any) -> T:
    """`lax.switch`. The index may be a Boolean, and must be the same for all members of a batch."""
    if not isinstance(index, int) and on_device(index):
        return lax.switch(index.astype(np.int32), branches, *operands)
    return branches[int(index)](*operands)


def select(condition: Any, chosen: T, otherwise: T) -> T:
    """One of two pytrees, by a scalar condition."""
    if not on_device(condition):
        return chosen if condition else otherwise
    return jax.tree.map(
        lambda new, old: old if new is old else jnp.where(condition, new, old), chosen, otherwise
    )


def when(condition: Any, change: Callable[[T], T], value: T) -> T:
    """`change(value)` if the condition holds. Unlike `lax.cond`, a batch skips work that no member needs."""
    if not on_device(condition):
        return change(value) if condition else value
    return lax.cond(
        batch_any(condition),
        lambda old: select(in_batch(condition), change(old), old),
        lambda old: old,
        value,
    )


class Stage(NamedTuple):
    is_needed: Callable[..., Any]  # of the state
    task: Callable[..., Any]  # from the state
    record: Callable[..., Any]  # the next state, from the state, the task and the result


def in_stages(stages: Sequence[Stage], work: Callable[[T, Any], Any], state: T) -> T:
    """Run `work(state, task)` for each stage that is needed. The compiled form holds `work` only once."""

    def run(index: Any, state: T) -> T:
        def pick(role: str, *operands: Any) -> Any:
            return switch(index, [getattr(stage, role) for stage in stages], *operands)

        def perform(state: T) -> T:
            task = pick("task", state)
            return pick("record", state, task, work(state, task))

        return when(pick("is_needed", state), perform, state)

    return run(0, state) if len(stages) == 1 else repeat(len(stages), run, state)


def with_row(rows: Any, index: Any, new: Any) -> Any:
    """`rows` with one row replaced. A NumPy array is changed in place."""
    if on_device(rows):
        return lax.dynamic_update_index_in_dim(rows, new, index, 0, allow_negative_indices=False)
    rows[index] = new
    return rows


def materialised(tree: T) -> T:
    """The same arrays, computed once. XLA would otherwise fuse them into each gather that reads them."""
    return lax.optimization_barrier(tree) if on_device(tree) else tree


def stop_gradient(tree: T) -> T:
    return lax.stop_gradient(tree) if on_device(tree) else tree


def ratio(numerator: Any, denominator: Any) -> Any:
    """The quotient, and 0 where the denominator is 0."""
    if isinstance(denominator, np.generic):
        return numerator / denominator if denominator else numerator * denominator
    xp = namespace(numerator, denominator)
    return xp.where(denominator != 0, numerator / xp.where(denominator != 0, denominator, 1), 0)


def largest(vector: Any) -> Any:
    """The largest entry, and infinity if there is a NaN. XLA's maximum of a long vector skips NaN."""
    if on_device(vector):
        return jnp.where(jnp.isnan(vector), jnp.inf, vector).max()
    result = vector.max()
    return result if result == result else np.float64(np.inf)


def sum_in_groups(numbers: Any, groups: Any) -> Any:
    """For each entry, the sum of those in its group. Groups are numbered from 0 to at most the length."""
    if namespace(numbers, groups) is np:
        return np.bincount(groups, numbers).take(groups)
    return jax.ops.segment_sum(numbers, groups, groups.size + 1)[groups]


def largest_in_groups(numbers: Any, groups: Any) -> Any:
    """Likewise the largest."""
    if namespace(numbers, groups) is not np:
        return jax.ops.segment_max(numbers, groups, groups.size + 1)[groups]
    result = np.full(groups.size + 1, numbers.min())
    np.maximum.at(result, groups, numbers)
    return result.take(groups)


def bits_as(array: Any, dtype: Any) -> Any:
    """The same bits as another dtype of the same size."""
    return lax.bitcast_convert_type(array, dtype) if on_device(array) else np.asarray(array).view(dtype)


def to_halves(array: Any) -> tuple[Any, Any]:
    """The bits of a 64-bit array as two arrays of integers, which code in float32 mode leaves alone."""
    bits = bits_as(array, np.uint64)
    return (bits >> np.uint64(32)).astype(np.uint32), bits.astype(np.uint32)


def from_halves(halves: tuple[Any, Any], dtype: Any) -> Any:
    high, low = (half.astype(np.uint64) for half in halves)
    return bits_as(high << np.uint64(32) | low, dtype)
