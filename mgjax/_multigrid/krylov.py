"""The generalised conjugate residual method (Eisenstat, Elman & Schultz, 1983)."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from mgjax._core.batching import batch_any
from mgjax._core.layout import row, sum_slots
from mgjax._core.operators import ratio

# The share of the squared residual that a step must remove to count as progress.
PROGRESS = 0.3


class _State(NamedTuple):
    step: jax.Array
    taken: jax.Array  # a member of a batch that is done takes no more steps
    active: jax.Array
    residual: jax.Array
    source: jax.Array  # what the next direction is made from
    directions: jax.Array
    images: jax.Array  # orthonormal; row k is the image of `mixing[k] @ directions`
    mixing: jax.Array
    coefficients: jax.Array


def _dot(first: jax.Array, second: jax.Array) -> jax.Array:
    return (first * second).sum(axis=0)


def _with_row(rows: jax.Array, index: jax.Array, new: jax.Array) -> jax.Array:
    return lax.dynamic_update_index_in_dim(rows, new, index, 0, allow_negative_indices=False)


def _add_rows(total: jax.Array, coefficients: jax.Array, rows: jax.Array, count: jax.Array) -> jax.Array:
    """`total` plus a combination of the first `count` rows. The others are not read."""
    return lax.fori_loop(0, count, lambda k, total: total + row(coefficients, k) * row(rows, k), total)


def minimise_residual(
    search: Callable[[jax.Array], tuple[jax.Array, jax.Array]],
    residual: jax.Array,
    done: Callable[[jax.Array], jax.Array],
    max_steps: jax.Array,
    size: int,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The combination of up to `size` preconditioned residuals that leaves the least residual.

    `search` gives a preconditioned vector and its image under the matrix. `residual` may be a block
    [states, batch], and `max_steps` is then [batch].
    The residual never grows, so a cycle that would diverge alone is safe here, and the preconditioner
    need not be linear. It works in the residual's dtype, but adds the directions up in float64: they
    are large beside their images. Returns the correction, the steps taken and the residual's squared norm.
    """
    batch = residual.shape[1:]
    places = lax.broadcasted_iota(jnp.int32, (size, *batch), 0)

    def advance(state: _State) -> _State:
        direction, image = search(state.source)
        overlap = lax.fori_loop(
            0,
            state.step,
            lambda k, overlap: _with_row(overlap, k, _dot(row(state.images, k), image)),
            jnp.zeros(places.shape, image.dtype),
        )
        image = _add_rows(image, -overlap, state.images, state.step)
        scale = jnp.where(state.active, ratio(1, jnp.sqrt(_dot(image, image))), 0)
        length = scale * _dot(image, state.residual)
        mixing = scale * ((places == state.step) - sum_slots(overlap[:, None] * state.mixing))
        residual = state.residual - length * scale * image
        # After a step that gains little, the residual would give nearly the same direction again, and
        # rounding would swamp the difference. The new image does not (Jiránek & Rozložník, 2010).
        gained = length**2 > PROGRESS * _dot(state.residual, state.residual)
        taken = state.taken + state.active
        return _State(
            state.step + 1,
            taken,
            state.active & ~done(residual) & (taken < max_steps),
            residual,
            jnp.where(gained, residual, scale * image),
            _with_row(state.directions, state.step, direction),
            _with_row(state.images, state.step, scale * image),
            _with_row(state.mixing, state.step, mixing),
            state.coefficients + length * mixing,
        )

    basis, mixing = jnp.zeros((size, *residual.shape), residual.dtype), jnp.zeros((size, size, *batch))
    start = _State(
        jnp.int32(0),
        jnp.zeros(batch, jnp.int32),
        max_steps > 0,
        residual,
        residual,
        basis,
        basis,
        mixing,
        mixing[0],
    )
    end = lax.while_loop(lambda state: batch_any(state.active.any()) & (state.step < size), advance, start)
    correction = _add_rows(jnp.zeros(residual.shape), end.coefficients, end.directions, end.step)
    return correction, end.taken, _dot(end.residual, end.residual)
