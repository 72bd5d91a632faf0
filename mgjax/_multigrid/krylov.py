"""The generalised conjugate residual method (Eisenstat, Elman & Schultz, 1983)."""

from collections.abc import Callable
from typing import Any, NamedTuple

import chex
import numpy as np

from mgjax._jax.forms import namespace, ratio, select, while_loop, with_row
from mgjax._jax.pytree import Leaf
from mgjax._sparse.vectors import add_rows, dot, overlaps, two_dots

# The share of the squared residual that a step must remove to count as progress.
PROGRESS = 0.3


class _State(NamedTuple):
    step: Leaf
    taken: Leaf  # a member of a batch that is done takes no more steps
    active: Leaf
    residual: Leaf
    source: Leaf  # what the next direction is made from
    directions: Leaf
    images: Leaf  # orthonormal; row k is the image of `mixing[k] @ directions`
    mixing: Leaf
    coefficients: Leaf
    noise: Leaf  # an estimate of the rounding error in `residual`, as a norm


def minimise_residual(
    search: Callable[[Any], tuple[Any, Any, Any]],
    residual: Any,
    done: Callable[[Any], Any],
    max_steps: Any,
    size: int,
) -> tuple[Any, Any]:
    """The combination of up to `size` preconditioned residuals that leaves the least residual.

    `search` gives a preconditioned vector, its image under the matrix, and the norm of that image's rounding.
    `residual` may be a block [states, batch], and `max_steps` is then [batch].
    The residual never grows, so a cycle that would diverge alone is safe here, and the preconditioner
    need not be linear. It works in the residual's dtype, but adds the directions up in float64: they
    are large beside their images. Returns the correction and the steps taken.
    """
    chex.assert_rank(residual, {1, 2})
    xp, batch = namespace(residual), residual.shape[1:]
    places = xp.arange(size, dtype=np.int32).reshape(size, *[1] * len(batch))

    def advance(state: _State) -> _State:
        direction, image, rounding = search(state.source)
        overlap = overlaps(state.images, state.step, image)
        image = add_rows(image, -overlap, state.images, state.step)
        scale = xp.where(state.active, ratio(1, xp.sqrt(dot(image, image))), 0)
        image = scale * image
        length, square = two_dots(state.residual, image, state.residual)
        own = (places == state.step).astype(np.float64)
        mixing = scale.astype(np.float64) * add_rows(
            own + 0 * state.mixing[0], -overlap.astype(np.float64), state.mixing, state.step
        )
        residual, taken = state.residual - length * image, state.taken + state.active.astype(np.int32)
        noise = state.noise + abs(length) * scale * rounding
        return _State(
            state.step + 1,
            taken,
            state.active & ~done(residual) & (taken < max_steps) & (square - length**2 >= noise**2),
            residual,
            # After a step that gains little, the residual would give nearly the same direction again, and
            # rounding would swamp the difference. The new image does not (Jiránek & Rozložník, 2010).
            select(length**2 > PROGRESS * square, residual, image),
            with_row(state.directions, state.step, direction),
            with_row(state.images, state.step, image),
            with_row(state.mixing, state.step, mixing),
            state.coefficients + length.astype(np.float64) * mixing,
            noise,
        )

    start = _State(
        xp.int32(0),
        xp.zeros(batch, np.int32),
        xp.asarray(max_steps > 0),
        residual,
        residual,
        xp.empty((size, *residual.shape), residual.dtype),
        xp.empty((size, *residual.shape), residual.dtype),
        xp.zeros((size, size, *batch)),
        xp.zeros((size, *batch)),
        xp.zeros(batch, residual.dtype),
    )
    end = while_loop(lambda state: state.active.any() & (state.step < size), advance, start, together=True)
    return add_rows(xp.zeros(residual.shape), end.coefficients, end.directions, end.step), end.taken
