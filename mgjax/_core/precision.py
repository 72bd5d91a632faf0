"""float64 inside a program that is traced in float32 mode.

`jax.enable_x64` holds only while its block runs, but JAX batches and lowers a traced function later,
and would then narrow it to float32. So the function is wrapped in a primitive whose every rule
enables x64 again. It has no derivative: stop gradients before it.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from mgjax._core.batching import vmap_in_parts
from mgjax._core.compiling import jit_by_size
from mgjax._core.errors import is_traced

_primitive = Primitive("in_float64")
_primitive.multiple_results = True


def in_float64(function: Callable[..., Any], *arguments: Any) -> Any:
    """`function(*arguments)`, compiled, with x64 enabled. It should return the caller's dtypes."""
    leaves, tree = jax.tree.flatten(arguments)
    if not is_traced(leaves):
        with jax.enable_x64(True):
            return _direct(function)(*arguments)
    flat = _flattened(function, tree)
    leaves = [jax.numpy.asarray(leaf) for leaf in leaves]
    with jax.enable_x64(True):
        structure = jax.tree.structure(flat.trace(*map(jax.typeof, leaves)).out_info)
    return jax.tree.unflatten(structure, _primitive.bind(*leaves, function=flat))


def body_of(equation: Any) -> list[Any]:
    """The program that this operation runs, if it is a call of `in_float64`."""
    if equation.primitive is not _primitive:
        return []
    with jax.enable_x64(True):
        return [equation.params["function"].trace(*(each.aval for each in equation.invars)).jaxpr.jaxpr]


@functools.lru_cache(maxsize=256)
def _flattened(function: Callable[..., Any], tree: Any) -> Any:
    return jax.jit(lambda *leaves: function(*jax.tree.unflatten(tree, leaves)))


_direct = functools.cache(jit_by_size)


@functools.lru_cache(maxsize=256)
def _batched(function: Any, axes: tuple[int | None, ...]) -> Any:
    return jax.jit(vmap_in_parts(function, axes))


@_primitive.def_impl
def _run(*leaves: jax.Array, function: Any) -> list[jax.Array]:
    with jax.enable_x64(True):
        return jax.tree.leaves(function(*leaves))


@_primitive.def_abstract_eval
def _types(*types: Any, function: Any) -> list[Any]:
    with jax.enable_x64(True):
        return function.trace(*types).jaxpr.out_avals


def _lower(context: Any, *operands: Any, function: Any) -> Any:
    with jax.enable_x64(True):
        return mlir.lower_fun(functools.partial(_run, function=function))(context, *operands)


def _batch(leaves: Sequence[jax.Array], axes: Sequence[int | None], *, function: Any) -> Any:
    results = _primitive.bind(*leaves, function=_batched(function, tuple(axes)))
    return results, [0] * len(results)


mlir.register_lowering(_primitive, _lower)
batching.primitive_batchers[_primitive] = _batch
