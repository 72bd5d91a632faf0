"""Frozen dataclasses as pytrees, and questions about their leaves."""

import dataclasses
import functools
import inspect
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeVar, dataclass_transform

import jax
import numpy as np

T = TypeVar("T")
# An array of NumPy's on the host, or of JAX's on the device.
Leaf = Any


def static(**options: Any) -> Any:
    """A field that is part of the tree's structure: hashable, and compiled into programs."""
    return dataclasses.field(metadata={"static": True}, **options)


def assign(instance: T, **fields: Any) -> T:
    """Set fields of a frozen instance that is still under construction."""
    vars(instance).update(fields)
    return instance


def assemble(cls: type[T], **fields: Any) -> T:
    """An instance with these fields, made without calling `__init__`."""
    return assign(object.__new__(cls), **fields)


@functools.cache
def _field_names(cls: Any) -> tuple[str, ...]:
    return tuple(field.name for field in dataclasses.fields(cls))


def replaced(instance: T, **fields: Any) -> T:
    """A copy with some fields changed, unchecked. Cached properties are left behind."""
    own = vars(instance)
    cls: Any = type(instance)
    kept = {name: own[name] for name in _field_names(cls) if name in own}
    return assemble(type(instance), **(kept | fields))


def register(cls: type[T], leaves: Sequence[str], fixed: Sequence[str] = ()) -> None:
    """Make `cls` a pytree of these attributes. A method `_for_jax` may give the instance to read them from.

    Unflattening bypasses `__init__`: JAX rebuilds trees from batched arrays and placeholders,
    which no input check would pass.
    """
    source = getattr(cls, "_for_jax", lambda instance: instance)

    def flatten(instance: T) -> tuple[list[Any], tuple[Any, ...]]:
        instance = source(instance)
        return [getattr(instance, name) for name in leaves], tuple(getattr(instance, name) for name in fixed)

    def flatten_with_keys(instance: T) -> tuple[Iterable[Any], tuple[Any, ...]]:
        children, structure = flatten(instance)
        return list(zip(map(jax.tree_util.GetAttrKey, leaves), children, strict=True)), structure

    def unflatten(structure: tuple[Any, ...], children: Iterable[Any]) -> T:
        return assemble(cls, **dict(zip((*fixed, *leaves), (*structure, *children), strict=True)))

    jax.tree_util.register_pytree_with_keys(cls, flatten_with_keys, unflatten, flatten)


@dataclass_transform(frozen_default=True, eq_default=False, field_specifiers=(static, dataclasses.field))
def pytree(cls: type[T]) -> type[T]:
    """Make `cls` a frozen dataclass and a pytree."""
    # A class that adds no field keeps the constructor that it inherits.
    needs_init = "__init__" not in vars(cls) and bool(inspect.get_annotations(cls))
    dataclasses.dataclass(frozen=True, eq=False, init=needs_init)(cls)
    fields = dataclasses.fields(cls)  # type: ignore[arg-type]
    fixed = [field.name for field in fields if field.metadata.get("static")]
    register(cls, [field.name for field in fields if field.name not in fixed], fixed)
    return cls


class Stored:
    """Numbers that were made on the host, and cross to the device only when JAX asks for their leaves."""

    @property
    def on_device(self) -> Any:
        """The leaves that are on the device already."""
        raise NotImplementedError

    def exact(self) -> Any:
        """In float64: in NumPy if concrete, and otherwise traced, for which x64 must be enabled."""
        raise NotImplementedError

    def detached(self) -> "Stored":
        """Without derivatives."""
        return jax.lax.stop_gradient(self)

    def working(self) -> Any:
        """On the device, in the dtype of JAX's mode. Derivatives flow through this form."""
        raise NotImplementedError


def is_stored(node: Any) -> bool:
    return isinstance(node, Stored)


def present_leaves(tree: Any) -> Iterator[Any]:
    """The leaves of a tree, without those that would first have to cross to the device."""
    for leaf in jax.tree.leaves(tree, is_leaf=is_stored):
        if isinstance(leaf, Stored):
            yield from present_leaves(leaf.on_device)
        else:
            yield leaf


def is_traced(tree: Any) -> bool:
    """Whether any leaf is a tracer of `jit`, `grad` or `vmap`."""
    return not isinstance(tree, np.ndarray) and any(
        isinstance(leaf, jax.core.Tracer) for leaf in present_leaves(tree)
    )


def astype(tree: Any, dtype: Any) -> Any:
    """A pytree with its floating-point leaves cast."""

    def cast(leaf: Any) -> Any:
        return leaf.astype(dtype) if leaf.dtype != dtype and np.dtype(leaf.dtype).kind == "f" else leaf

    return jax.tree.map(cast, tree)
