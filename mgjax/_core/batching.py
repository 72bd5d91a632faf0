"""Decisions that a whole `vmap` batch takes together."""

from typing import Any

import jax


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
