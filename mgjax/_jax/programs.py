"""Running a function on the host or compiled, in float64 whatever JAX's mode is."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from mgjax._jax import platforms
from mgjax._jax.batching import batch_any, in_batch
from mgjax._jax.checking import unchecked
from mgjax._jax.forms import from_halves, select, to_halves
from mgjax._jax.isolation import MAX_PROGRAMS, isolated, plain_type
from mgjax._jax.pytree import is_stored, is_traced, present_leaves, pytree, static


def float_dtype() -> np.dtype:
    """float32 or float64, by JAX's current mode."""
    return np.dtype(jax.dtypes.canonicalize_dtype(np.float64))


def suits_host(tree: Any) -> bool:
    """Whether the arrays are concrete and on one CPU, where NumPy answers before a compiler could."""
    arrays = [leaf for leaf in present_leaves(tree) if isinstance(leaf, jax.Array)]
    if any(isinstance(array, jax.core.Tracer) for array in arrays):
        return False
    devices = set().union(*(array.devices() for array in arrays))
    return (
        [device.platform for device in devices] == ["cpu"]
        if devices
        else platforms.default_platform() == "cpu"
    )


def put(tree: Any, beside: Any = None) -> Any:
    """NumPy arrays as JAX arrays, on the device that `beside` is committed to, or on the default one.

    They stay concrete even while something else is being traced. A tree of JAX arrays stays where it is.
    """
    if all(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(tree)):
        return tree
    arrays = (leaf for leaf in present_leaves(beside) if isinstance(leaf, jax.Array))
    device = next((min(array.devices(), key=str) for array in arrays if array.committed), None)
    with jax.core.eval_context():
        if not is_traced(tree):
            return jax.device_put(tree, device)
        return jax.tree.map(lambda leaf: leaf if is_traced(leaf) else jax.device_put(leaf, device), tree)


def detached(tree: Any) -> Any:
    """The tree without derivatives. Under `grad` alone, that leaves concrete arrays."""

    def detach(node: Any) -> Any:
        if not is_traced(node):
            return node
        return node.detached() if is_stored(node) else lax.stop_gradient(node)

    return jax.tree.map(detach, tree, is_leaf=is_stored)


@functools.lru_cache(maxsize=MAX_PROGRAMS)
def _program(function: Callable[..., Any], tree: Any, types: Any) -> Any:
    """A jitted function for each set of shapes, so that dropping it frees its compiled code."""
    return jax.jit(lambda *leaves: function(*jax.tree.unflatten(tree, leaves)))


def compiled(function: Callable[..., Any], *arguments: Any) -> Any:
    """`jax.jit(function)(*arguments)`, from a cache of bounded size."""
    leaves, tree = jax.tree.flatten(arguments)
    with unchecked():
        return _program(function, tree, tuple(map(jax.typeof, leaves)))(*leaves)


def on_host(function: Callable[..., Any], *arguments: Any) -> Any:
    """`function(*arguments)` in NumPy, which then passes over infinities in silence, as JAX does."""
    with np.errstate(all="ignore"):
        return function(*arguments)


def in_float64(function: Callable[..., Any], *arguments: Any, in_parts: bool = False) -> Any:
    """`function(*arguments)`, compiled, with x64 enabled. It should return the caller's dtypes.

    It has no derivative, so stop gradients before it.

    With `in_parts`, a CPU takes a large batch a part at a time, so that its arrays stay in the cache.
    """
    if not is_traced(arguments):
        with jax.enable_x64(True), jax.core.eval_context(), unchecked():
            return compiled(function, *arguments)
    leaves, tree = jax.tree.flatten(arguments)
    # The barrier keeps XLA from working through large constants at compile time.
    leaves = [
        jnp.asarray(leaf)
        if is_traced(leaf) or np.size(leaf) < 1000
        else lax.optimization_barrier(jnp.asarray(leaf))
        for leaf in leaves
    ]
    return isolated(_program(function, tree, tuple(map(plain_type, leaves))), leaves, True, in_parts)


def in_isolation(function: Callable[..., Any], *arguments: Any) -> Any:
    """`function(*arguments)`, out of reach of the caller's meshes. It may close over tracers."""
    leaves, tree = jax.tree.flatten(arguments)
    types = [
        jax.ShapeDtypeStruct(own.shape, own.dtype, weak_type=own.weak_type) for own in map(jax.typeof, leaves)
    ]
    traced, shapes = jax.make_jaxpr(function, return_shape=True)(*jax.tree.unflatten(tree, types))
    count = len(traced.consts)
    program = jax.jit(lambda *given: jax.core.eval_jaxpr(traced.jaxpr, given[:count], *given[count:]))
    results = isolated(program, [*traced.consts, *leaves], float_dtype() == np.float64)
    return jax.tree.unflatten(jax.tree.structure(shapes), results)


@pytree
class Bits:
    """A tree whose 64-bit arrays are held as pairs of integers, which code in float32 mode leaves alone."""

    leaves: list[Any]
    tree: Any = static()
    dtypes: tuple[np.dtype, ...] = static()

    @classmethod
    def of(cls, tree: Any) -> "Bits":
        leaves, structure = jax.tree.flatten(tree)
        narrow = [to_halves(leaf) if leaf.dtype.itemsize == 8 else leaf for leaf in leaves]
        return cls(narrow, structure, tuple(leaf.dtype for leaf in leaves))

    def restored(self) -> Any:
        pairs = zip(self.leaves, self.dtypes, strict=True)
        return self.tree.unflatten(
            from_halves(leaf, dtype) if dtype.itemsize == 8 else leaf for leaf, dtype in pairs
        )


def redo_on_host(needed: jax.Array, function: Callable[..., Any], arguments: Any, result: Any) -> Any:
    """Inside `in_float64`: `result`, or `function(*arguments)` in NumPy where that is needed.

    A program that does not need it never calls the host. The callback's thread may be in float32 mode.
    """

    def call() -> Any:
        shapes = jax.eval_shape(Bits.of, result)

        def callback(needed: Any, given: Bits) -> Bits:
            if not np.asarray(needed):
                return jax.tree.map(lambda shape: np.zeros(shape.shape, shape.dtype), shapes)
            new = jax.tree.leaves(on_host(function, *jax.tree.map(np.asarray, given).restored()))
            return Bits.of(shapes.tree.unflatten(map(np.asarray, new, shapes.dtypes)))

        new = jax.pure_callback(callback, shapes, needed, Bits.of(arguments), vmap_method="sequential")
        return select(in_batch(needed), new.restored(), result)

    return lax.cond(batch_any(needed), call, lambda: result)
