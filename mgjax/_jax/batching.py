"""What makes an iteration fast under `vmap`."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from mgjax._jax.checking import unchecked

# A large batch is solved this many members at a time, which fill a cache line and keep the rest in cache.
LANES = 16
LARGE_BATCH = 2**21
PART = 2**20


@jax.custom_batching.custom_vmap
def batch_any(flag: jax.Array) -> jax.Array:
    """`flag`, or under `vmap` whether it holds for any member.

    A batched predicate would make `cond` run both branches, and `while_loop` batch and copy its
    whole state on every step.
    """
    return flag


@batch_any.def_vmap
def _(size: int, batched: Any, flag: jax.Array) -> tuple[jax.Array, bool]:
    return batch_any(flag.any(axis=0)), False


@jax.custom_batching.custom_vmap
def in_batch(flag: jax.Array) -> jax.Array:
    """`flag` under `vmap`, and otherwise True: the mask for code that `batch_any(flag)` guards."""
    return jnp.ones_like(flag)


@in_batch.def_vmap
def _(size: int, batched: Any, flag: jax.Array) -> tuple[jax.Array, bool]:
    return flag, batched[0]


def in_blocks(function: Callable[[Any, Any], Any], matrices: Any, vectors: Any) -> Any:
    """`function(matrices, vectors)`, which has no derivative. Scalars may stand among the vectors.

    If `vmap` maps only the vectors, they go in as [size, batch], so that one index fetches a whole row
    of numbers. `vmap` itself would put the batch first. The matrices' numbers get an axis to broadcast.
    """

    def widen(leaf: jax.Array) -> jax.Array:
        return leaf[:, None] if leaf.ndim == 1 and not jnp.issubdtype(leaf.dtype, jnp.integer) else leaf

    def rule(size: int, batched: Any, matrices: Any, vectors: Any) -> Any:
        def as_block(leaf: jax.Array, mapped: bool) -> jax.Array:
            return leaf.T if mapped else jnp.broadcast_to(leaf[..., None], (*leaf.shape, size))

        if not any(jax.tree.leaves(batched[0])):
            blocks = lax.optimization_barrier(jax.tree.map(as_block, vectors, batched[1]))
            blocks = function(jax.tree.map(widen, matrices), blocks)
            result = jax.tree.map(jnp.transpose, lax.optimization_barrier(blocks))
        else:
            axes = jax.tree.map(lambda mapped: 0 if mapped else None, batched)
            result = jax.vmap(function, tuple(axes))(matrices, vectors)
        return result, jax.tree.map(lambda _: True, result)

    wrapped = jax.custom_batching.custom_vmap(function)
    wrapped.def_vmap(rule)
    return wrapped(matrices, vectors)


def vmap_in_parts(function: Callable[..., Any], axes: tuple[int | None, ...]) -> Callable[..., Any]:
    """`jax.vmap(function, axes)`, with a large batch taken in parts."""

    def mapped(*arrays: jax.Array) -> Any:
        batched = {k: jnp.moveaxis(arrays[k], axis, 0) for k, axis in enumerate(axes) if axis is not None}
        size, largest = len(next(iter(batched.values()))), max(array.size for array in batched.values())
        # Members that share a large matrix gain from filling a cache line together.
        shared = any(
            axis is None and array.size >= largest / size for array, axis in zip(arrays, axes, strict=True)
        )
        parts = max(
            1, min(size // (LANES if shared else 1), 2 * largest // (LARGE_BATCH if shared else PART))
        )
        while size % parts:
            parts -= 1
        one_part = jax.vmap(lambda own: function(*(own.get(k, array) for k, array in enumerate(arrays))))
        if parts == 1:
            return one_part(batched)
        # Every part draws on the whole batch, so each device of a sharded one has work in each.
        split = jax.tree.map(lambda array: array.reshape(-1, parts, *array.shape[1:]), batched)

        def solve_part(index: jax.Array) -> Any:
            return one_part(
                jax.tree.map(lambda array: lax.dynamic_index_in_dim(array, index, 1, False), split)
            )

        results = lax.map(solve_part, jnp.arange(parts, dtype=jnp.int32))
        return jax.tree.map(lambda array: lax.collapse(array.swapaxes(0, 1), 0, 2), results)

    return mapped


def unless_batched(serial: Callable[..., Any], parallel: Callable[..., Any]) -> Callable[..., Any]:
    """One function in two forms: `serial` as it stands, and `parallel` under `vmap` and in derivatives."""
    function = jax.custom_batching.custom_vmap(serial)

    @function.def_vmap
    @unchecked()
    def _(size: int, batched: Any, *arguments: Any) -> Any:
        axes = jax.tree.map(lambda mapped: 0 if mapped else None, tuple(batched))
        return jax.vmap(parallel, axes, axis_size=size)(*arguments), True

    return differentiated_as(parallel, function)


def differentiated_as(plain: Callable[..., Any], function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, with the derivatives of `plain`.

    The value always comes from `function`: `vmap` needs its batch axis in the same place either way.
    """
    wrapped = jax.custom_jvp(lambda *arguments: function(*arguments))
    wrapped.defjvp(
        unchecked()(lambda primals, tangents: (wrapped(*primals), jax.jvp(plain, primals, tangents)[1]))
    )
    return wrapped


def in_turn(function: Callable[..., Any], form: Callable[..., Any] | None = None) -> Callable[..., Any]:
    """`function`, which takes the members of a batch in turn, in another `form` if one is given."""
    return differentiated_as(function, jax.custom_batching.sequential_vmap(form or function))
