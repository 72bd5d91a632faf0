"""Frozen dataclasses as pytrees."""

import dataclasses
from collections.abc import Iterable
from typing import Any, TypeVar, dataclass_transform

import jax

T = TypeVar("T")
# An array that is NumPy's while its pytree is put together on the host, and JAX's when it is used.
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


def replaced(instance: T, **fields: Any) -> T:
    """A copy with some fields changed, unchecked."""
    return assemble(type(instance), **(vars(instance) | fields))


@dataclass_transform(frozen_default=True, eq_default=False, field_specifiers=(static, dataclasses.field))
def pytree(cls: type[T]) -> type[T]:
    """Make `cls` a frozen dataclass and a pytree.

    Unflattening bypasses `__init__`: JAX rebuilds trees from batched arrays and placeholders,
    which no input check would pass.
    """
    dataclasses.dataclass(frozen=True, eq=False, init="__init__" not in vars(cls))(cls)
    fields = dataclasses.fields(cls)  # type: ignore[arg-type]
    fixed = [field.name for field in fields if field.metadata.get("static")]
    leaves = [field.name for field in fields if field.name not in fixed]

    def flatten(instance: T) -> tuple[list[Any], tuple[Any, ...]]:
        return [getattr(instance, name) for name in leaves], tuple(getattr(instance, name) for name in fixed)

    def flatten_with_keys(instance: T) -> tuple[Iterable[Any], tuple[Any, ...]]:
        children, structure = flatten(instance)
        return list(zip(map(jax.tree_util.GetAttrKey, leaves), children, strict=True)), structure

    def unflatten(structure: tuple[Any, ...], children: Iterable[Any]) -> T:
        return assemble(cls, **dict(zip(fixed + leaves, (*structure, *children), strict=True)))

    jax.tree_util.register_pytree_with_keys(cls, flatten_with_keys, unflatten, flatten)
    return cls
