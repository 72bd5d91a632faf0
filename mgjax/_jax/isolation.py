"""A compiled function that the caller's settings and meshes do not reach.

Settings such as `jax.enable_x64` hold only while their block runs, but JAX batches and lowers a traced
function later, under whatever holds then. So the function is wrapped in a primitive whose every rule sets
them again. The primitive also hides how its operands are sharded: inside `shard_map` they seem not to vary,
and a batch that is sharded over an explicit mesh is split so that each device works through its own part.
"""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.sharding import NamedSharding, PartitionSpec

from mgjax._jax import platforms
from mgjax._jax.batching import vmap_in_parts
from mgjax._jax.checking import unchecked

# A solver's program holds some hundreds of memory maps, and a process that reaches Linux's limit of
# 65,530 dies. So only the programs that were used last are kept.
MAX_PROGRAMS = 48

_primitive = Primitive("isolated")
_primitive.multiple_results = True


@contextlib.contextmanager
def _settings(x64: bool) -> Iterator[None]:
    with jax.enable_x64(x64), unchecked():
        yield


def plain_type(array: Any) -> Any:
    """The type of an array, or another type, with nothing about how it is sharded."""
    own = array if isinstance(array, jax.core.ShapedArray) else jax.typeof(array)
    return jax.core.ShapedArray(own.shape, own.dtype, own.weak_type)


def isolated(program: Any, leaves: Sequence[Any], x64: bool, in_parts: bool = False) -> Any:
    """`program(*leaves)`, for a jitted function. With `in_parts`, a CPU takes a large batch in parts."""
    leaves = [gathered(leaf) for leaf in leaves]
    with _settings(x64):
        structure = jax.tree.structure(program.trace(*map(plain_type, leaves)).out_info)
    results = _primitive.bind(*leaves, function=program, serial=program if in_parts else None, x64=x64)
    return jax.tree.unflatten(structure, results)


def gathered(leaf: Any) -> Any:
    """On every device of its mesh, if its type says that it is sharded."""
    sharding = jax.typeof(leaf).sharding
    return jax.reshard(leaf, NamedSharding(sharding.mesh, PartitionSpec())) if any(sharding.spec) else leaf


def body_of(equation: Any) -> list[Any]:
    """The program that this operation runs, if it is an isolated one."""
    if equation.primitive is not _primitive:
        return []
    with _settings(equation.params["x64"]):
        types = (plain_type(each.aval) for each in equation.invars)
        return [equation.params["function"].trace(*types).jaxpr.jaxpr]


@_primitive.def_impl
def _run(*leaves: jax.Array, function: Any, serial: Any, x64: bool) -> list[jax.Array]:
    with _settings(x64):
        return jax.tree.leaves((function if platforms.is_parallel(leaves) else serial or function)(*leaves))


@_primitive.def_abstract_eval
def _types(*types: Any, function: Any, serial: Any, x64: bool) -> list[Any]:
    # Both forms have the same types, so the one that will most likely be compiled is traced.
    with _settings(x64):
        traced = (function if platforms.is_parallel() else serial or function).trace(*map(plain_type, types))
    results = list(map(plain_type, traced.jaxpr.out_avals))
    if varying := [each for each in types if each.manual_axis_type.varying]:
        axes = frozenset().union(*(each.manual_axis_type.varying for each in varying))
        kind = varying[0].manual_axis_type.update(varying=axes)
        sharding = NamedSharding(varying[0].sharding.mesh, PartitionSpec())
        return [each.update(sharding=sharding, manual_axis_type=kind) for each in results]
    return results


def _lower(context: Any, *operands: Any, function: Any, serial: Any, x64: bool) -> Any:
    is_serial = serial is not None and tuple(context.module_context.platforms) == (platforms.SERIAL,)
    run = functools.partial(_run, function=serial if is_serial else function, serial=None, x64=x64)
    types = {name: list(map(plain_type, getattr(context, name))) for name in ("avals_in", "avals_out")}
    with _settings(x64):
        return mlir.lower_fun(run)(context.replace(**types), *operands)


@functools.lru_cache(maxsize=MAX_PROGRAMS)
def _batched(function: Any, axes: tuple[int | None, ...], shapes: Any, in_parts: bool) -> Any:
    return jax.jit((vmap_in_parts if in_parts else jax.vmap)(function, axes))


def _batch(
    leaves: Sequence[Any], axes: Sequence[int | None], *, function: Any, serial: Any, x64: bool
) -> Any:
    def bind(*leaves: jax.Array) -> list[jax.Array]:
        batch = tuple(axes), tuple(map(np.shape, leaves))
        forms = {
            "function": _batched(function, *batch, False),
            "serial": serial and _batched(serial, *batch, True),
        }
        return _primitive.bind(*leaves, **forms, x64=x64)

    shardings = [(jax.typeof(leaf).sharding, axis) for leaf, axis in zip(leaves, axes, strict=True)]
    split = [(own.mesh, own.spec[axis]) for own, axis in shardings if axis is not None and own.spec[axis]]
    if split:
        mesh, name = split[0]
        specs = tuple(PartitionSpec(*(() if axis is None else (*[None] * axis, name))) for axis in axes)
        leaves = [
            jax.reshard(leaf, NamedSharding(mesh, spec)) for leaf, spec in zip(leaves, specs, strict=True)
        ]
        results = jax.shard_map(
            bind, mesh=mesh, in_specs=specs, out_specs=PartitionSpec(name), check_vma=False
        )(*leaves)
    else:
        results = bind(*leaves)
    return results, [0] * len(results)


def _differentiate(primals: Any, tangents: Any, *, function: Any, serial: Any, x64: bool) -> Any:
    """Derivatives see through it. So a function that needs x64 in float32 mode must be given none."""
    varied = [k for k, tangent in enumerate(tangents) if not isinstance(tangent, ad.Zero)]

    def run(*changed: jax.Array) -> list[jax.Array]:
        leaves = dict(enumerate(primals)) | dict(zip(varied, changed, strict=True))
        return _run(*leaves.values(), function=function, serial=None, x64=x64)

    with unchecked():
        results, changes = jax.jvp(run, [primals[k] for k in varied], [tangents[k] for k in varied])
    return results, [
        ad.Zero(jax.typeof(result).to_tangent_aval()) if change.dtype == jax.dtypes.float0 else change
        for result, change in zip(results, changes, strict=True)
    ]


mlir.register_lowering(_primitive, _lower)
batching.primitive_batchers[_primitive] = _batch
ad.primitive_jvps[_primitive] = _differentiate
