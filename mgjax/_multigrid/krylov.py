"""The generalised conjugate residual method (Eisenstat, Elman & Schultz, 1983)."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from mgjax._core.batching import batch_any
from mgjax._core.operators import ratio

Map = Callable[[jax.Array], jax.Array]

# The share of the squared residual that a step must remove to count as progress.
PROGRESS = 0.3

_matmul = partial(jnp.matmul, precision="highest")


class _State(NamedTuple):
    step: jax.Array
    taken: jax.Array  # under vmap, a member that is done takes no more steps
    active: jax.Array
    residual: jax.Array
    source: jax.Array  # what the next direction is made from
    directions: jax.Array
    images: jax.Array  # orthonormal; row k is the image of `mixing[k] @ directions`
    mixing: jax.Array
    coefficients: jax.Array


def minimise_residual(
    search: Callable[[jax.Array], tuple[jax.Array, jax.Array]],
    residual: jax.Array,
    done: Map,
    max_steps: jax.Array,
    size: int,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The combination of up to `size` preconditioned residuals that leaves the least residual.

    `search` gives a preconditioned vector and its image under the matrix.
    The residual never grows, so a cycle that would diverge alone is safe here, and the preconditioner
    need not be linear. It works in the residual's dtype, but adds the directions up in float64: they
    are large beside their images. Returns the correction, the steps taken and the residual left.
    """

    def advance(state: _State) -> _State:
        direction, image = search(state.source)
        overlap = _matmul(state.images, image)
        image -= _matmul(overlap, state.images)
        scale = jnp.where(state.active, ratio(1, jnp.sqrt(_matmul(image, image))), 0)
        image *= scale
        mixing = scale * ((jnp.arange(size) == state.step) - _matmul(overlap.astype(float), state.mixing))
        length = _matmul(image, state.residual)
        residual = state.residual - length * image
        # After a step that gains little, the residual would give nearly the same direction again, and
        # rounding would swamp the difference. The new image does not (Jiránek & Rozložník, 2010).
        source = jnp.where(length**2 > PROGRESS * _matmul(state.residual, state.residual), residual, image)
        taken = state.taken + state.active
        return _State(
            state.step + 1,
            taken,
            state.active & ~done(residual) & (taken < max_steps),
            residual,
            source,
            lax.dynamic_update_index_in_dim(state.directions, direction, state.step, 0),
            lax.dynamic_update_index_in_dim(state.images, image, state.step, 0),
            lax.dynamic_update_index_in_dim(state.mixing, mixing, state.step, 0),
            state.coefficients + length * mixing,
        )

    zero, basis = jnp.int32(0), jnp.zeros((size, *residual.shape), residual.dtype)
    start = _State(
        zero, zero, max_steps > 0, residual, residual, basis, basis, jnp.zeros((size, size)), jnp.zeros(size)
    )
    end = lax.while_loop(lambda state: batch_any(state.active) & (state.step < size), advance, start)
    correction = sum(end.coefficients[k] * end.directions[k].astype(float) for k in range(size))
    return jnp.asarray(correction), end.taken, end.residual
