"""Reading, adding up and writing a few entries of a table, in the forms that XLA compiles well."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from mgjax._jax.batching import unless_batched
from mgjax._jax.platforms import by_platform
from mgjax._sparse.layouts import sum_slots

Places = tuple[jax.Array, ...]  # for each axis, an index for each slot
_SHORT = 16  # the most terms that a GPU adds without a reduction
_IN_RANGE: dict[str, Any] = {"mode": "promise_in_bounds", "wrap_negative_indices": False}


def rows(table: jax.Array, indices: Any, axis: int = 0) -> jax.Array:
    """`table[indices]` along `axis`, for indices known to be in range."""
    where = (slice(None),) * axis + (indices,)
    return table.at[where].get(**_IN_RANGE)


def computed_once(number: jax.Array) -> jax.Array:
    """The same scalar, as a sum, which XLA does not fuse with its users.

    Fused into a pass over the weights, whatever it reads of them would have to be copied first.
    """
    return by_platform(lambda x: sum_slots(jnp.where(np.array([True, False]), x, 0)), lambda x: x, number)


def _halving(combine: Callable[..., jax.Array], terms: jax.Array) -> jax.Array:
    rest = []
    while len(terms) > 1:
        half = len(terms) // 2
        rest += [terms[-1]] * (len(terms) % 2)
        terms = combine(terms[:half], terms[half : 2 * half])
    return functools.reduce(combine, rest, terms[0])


def sum_short(terms: jax.Array) -> jax.Array:
    """The sum along axis 0. On a GPU a reduction is a kernel of its own, so a short one is written out."""
    if not 1 < len(terms) <= _SHORT:
        return sum_slots(terms) if terms.ndim > 1 else terms.sum()
    return by_platform(sum_slots, functools.partial(_halving, jnp.add), terms)


def max_short(terms: jax.Array) -> jax.Array:
    """Likewise the largest."""
    if not 1 < len(terms) <= _SHORT:
        return terms.max(axis=0)
    return by_platform(lambda terms: terms.max(axis=0), functools.partial(_halving, jnp.maximum), terms)


def _slot_by_slot(change: Callable[[jax.Array, jax.Array], jax.Array], axis: int) -> Callable[..., jax.Array]:
    """A scatter as a loop of in-place writes: the form that a native loop can hold.

    Unrolled it is no faster, and XLA then fuses reads across the writes and copies the table for them.
    """

    def scatter(table: jax.Array, places: Places, values: jax.Array) -> jax.Array:
        kept, zero = table.shape[axis + len(places) :], jnp.zeros((), jnp.int32)
        window = (*table.shape[:axis], *(1,) * len(places), *kept)

        def write(table: jax.Array, slot: tuple[Places, jax.Array]) -> tuple[jax.Array, None]:
            start = (zero,) * axis + slot[0] + (zero,) * len(kept)
            new = change(lax.dynamic_slice(table, start, window, allow_negative_indices=False), slot[1])
            return lax.dynamic_update_slice(table, new, start, allow_negative_indices=False), None

        return lax.scan(write, table, (places, values))[0]

    return scatter


def add_compensated(parts: jax.Array, increment: Any) -> jax.Array:
    """One step of Kahan's summation, on the rounded sum and its remainder along axis 0."""
    pending = parts[1] + increment
    total = parts[0] + pending
    first = lax.broadcasted_iota(jnp.int32, parts.shape, 0) == 0
    return jnp.where(first, total[None], (pending - (total - parts[0]))[None])


def _scatter_add(table: jax.Array, places: Places, values: jax.Array) -> jax.Array:
    return table.at[places].add(values, **_IN_RANGE)


def _write_pairs(parts: jax.Array, places: Places, values: jax.Array) -> jax.Array:
    """For places that do not repeat. As one scatter of whole rows, it needs no transposes on a GPU."""
    table = parts.reshape(-1, *values.shape[1:])
    pairs = table.at[places[0] + np.array([[0], [len(table) // 2]], np.int32)]
    return pairs.set(
        add_compensated(pairs.get(**_IN_RANGE), values), unique_indices=True, **_IN_RANGE
    ).reshape(parts.shape)


def _add_and_carry(parts: jax.Array, places: Places, values: jax.Array) -> jax.Array:
    # Adding before carrying lets a place repeat: every copy then writes the same pair.
    pairs = parts.at[(1, *places)].add(values, **_IN_RANGE).at[(slice(None), *places)]
    return pairs.set(add_compensated(pairs.get(**_IN_RANGE), 0), **_IN_RANGE)


add_slots = unless_batched(_slot_by_slot(jnp.add, 0), _scatter_add)
add_compensated_at = unless_batched(_slot_by_slot(add_compensated, 1), _add_and_carry)
add_compensated_at_distinct = unless_batched(_slot_by_slot(add_compensated, 1), _write_pairs)
