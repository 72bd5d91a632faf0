"""Sharing seeds among devices, or among the cores of one CPU."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from mgjax._jax.native import equations
from mgjax._jax.programs import in_isolation
from mgjax._jax.pytree import is_traced
from mgjax.td._loops.advance import Plan, advance

# Fewer transitions take less time than starting a thread does.
_WORTH_A_THREAD = 25_000
_TYPICAL_EPISODE = 100


def _groups(num_seeds: int, num_groups: int) -> np.ndarray:
    """[groups, seeds in each]. The last seed repeats to fill them, so that one program serves all."""
    size = -(-num_seeds // num_groups)
    return np.minimum(np.arange(num_groups * size, dtype=np.int32), num_seeds - 1).reshape(num_groups, size)


@partial(jax.jit, static_argnames=("plan", "num_seeds", "mesh"))
def _on_mesh(arguments: Any, plan: Plan, num_seeds: int, mesh: Mesh) -> Any:
    split, whole = PartitionSpec("seeds"), PartitionSpec()
    shard = jax.shard_map(
        lambda seeds, arguments: advance(seeds, *arguments, plan),
        mesh=mesh,
        in_specs=(split, whole),
        out_specs=split,
        check_vma=False,
    )
    results = shard(_groups(num_seeds, mesh.size).ravel(), arguments)
    # Every process gets every seed, so that the same script can go on to plot them.
    gathered = jax.lax.with_sharding_constraint(results, NamedSharding(mesh, whole))
    return jax.tree.map(lambda leaf: leaf[:num_seeds], gathered)


def over_devices(arguments: Any, plan: Plan, num_seeds: int, devices: Sequence[Any]) -> Any:
    mesh = Mesh(np.array(devices), ("seeds",))
    if is_traced((arguments, jnp.zeros(()))):
        return _on_mesh(arguments, plan, num_seeds, mesh)
    with jax.set_mesh(None):  # The caller's own mesh may be another.
        if not mesh.is_multi_process:
            arguments = jax.device_put(arguments, NamedSharding(mesh, PartitionSpec()))
        return _on_mesh(arguments, plan, num_seeds, mesh)


@partial(jax.jit, static_argnames="num_seeds")
def _join(parts: list[Any], num_seeds: int) -> Any:
    return jax.tree.map(lambda *leaves: jnp.concatenate(leaves)[:num_seeds], *parts)


@lru_cache(maxsize=32)
def _calls_batched_lapack(jaxpr: Any) -> bool:
    return any(
        hasattr(jax.lax.linalg, f"{equation.primitive.name}_p") and equation.invars[0].aval.ndim > 2
        for equation in equations(jaxpr)
    )


def _share_among_threads(arguments: Any, plan: Plan, num_seeds: int) -> np.ndarray:
    """[threads, seeds in each]."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    steps = num_seeds * plan.num_steps * (1 if plan.longest_episode is None else _TYPICAL_EPISODE)
    count, whole = min(cores, num_seeds, steps // _WORTH_A_THREAD), _groups(num_seeds, 1)
    if count < 2:
        return whole
    arrays = [leaf for leaf in jax.tree.leaves(arguments) if isinstance(leaf, jax.Array)]
    if any(device.platform != "cpu" for leaf in arrays for device in leaf.devices()):
        return whole
    groups = _groups(num_seeds, count)
    program = advance.trace(groups[0], *arguments, plan).jaxpr
    if len(program.in_avals) > len(jax.tree.leaves((groups[0], arguments))) or is_traced(program.consts):
        return whole  # A schedule or a simulator closes over a tracer.
    # A batched LAPACK call waits for XLA's thread pool, so programs that fill the pool would wait for ever.
    return whole if _calls_batched_lapack(program) else groups


def over_cores(arguments: Any, plan: Plan, num_seeds: int) -> Any:
    """A native loop uses one core, but programs that different threads start run side by side."""
    seeds = _groups(num_seeds, 1)[0]
    if is_traced((arguments, jnp.zeros(()))):
        return in_isolation(lambda *given: advance(seeds, *given, plan), *arguments)
    groups = _share_among_threads(arguments, plan, num_seeds)
    if len(groups) == 1:
        return advance(seeds, *arguments, plan)
    # JAX's settings belong to a thread, so the others are given a program that is compiled already.
    program = advance.trace(groups[0], *arguments, plan).lower().compile()
    with ThreadPoolExecutor(len(groups)) as pool:
        parts = pool.map(lambda own: jax.block_until_ready(program(own, *arguments)), groups)
        return _join(list(parts), num_seeds)
