"""Sets of numbered states: the interface, integer lattices and grids of real vectors."""

import itertools
import math
from collections.abc import Callable, Sequence
from functools import cached_property, reduce
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from mgjax._jax.checking import unchecked
from mgjax._jax.forms import namespace, stop_gradient
from mgjax._jax.programs import float_dtype, on_host, put
from mgjax._jax.pytree import assign, is_traced, pytree, static
from mgjax._limits import check_index_range

# However coarse the dtype, a point is never moved further than this share of a cell to lie on a node.
MAX_SNAP = 1e-3


@pytree
class Space:
    """Numbered states. Every method takes one state, or many along leading axes."""

    # Turns a state as its environment holds it into the space's own form.
    reader: Callable[[Any], Any] | None = static()

    @property
    def size(self) -> int:
        raise NotImplementedError

    @property
    def num_corners(self) -> int:
        return 1

    @property
    def template(self) -> Any:
        """The shapes and dtypes of one state."""
        raise NotImplementedError

    def state(self, index: Any) -> Any:
        raise NotImplementedError

    def corners(self, state: Any, dtype: Any) -> tuple[Any, Any, Any]:
        """The states to interpolate from and their weights, both [..., C], and whether `state` is inside."""
        raise NotImplementedError

    def _as_arrays(self, state: Any, xp: Any) -> Any:
        raise NotImplementedError

    @cached_property
    def states(self) -> Any:
        """All states, in order, along a leading axis."""
        states = self.state(np.arange(self.size, dtype=np.int32))
        return put(jax.tree.map(lambda leaf, like: leaf.astype(like.dtype), states, self.template))

    @unchecked()
    def index(self, state: Any) -> jax.Array:
        """The number of a state; on a `Grid`, of the nearest node. A traced one that is not there has -1."""
        indices, weights, inside = self._locate(state)
        xp = namespace(indices)
        nearest = xp.take_along_axis(indices, weights.argmax(axis=-1)[..., None], axis=-1)[..., 0]
        return put(xp.where(inside, nearest, -1))

    @unchecked()
    def interpolate(self, values: Any, state: Any) -> jax.Array:
        """`values`, [S, ...], at a state. A traced one that is not there gives NaN."""
        indices, weights, inside = self._locate(state)
        xp: Any = jnp if is_traced((values, indices)) else np
        values = xp.asarray(values)
        if values.shape[:1] != (self.size,):
            raise ValueError(
                f"values must have one entry for each of {self.size:,} states, not {values.shape}."
            )
        weights = xp.where(inside[..., None], weights, np.nan).reshape(
            weights.shape + (1,) * (values.ndim - 1)
        )
        shared = xp.where((weights == 0) & xp.isinf(values[indices]), 0, values[indices])
        return put((weights * shared).sum(axis=inside.ndim).astype(float_dtype()))

    def _locate(self, state: Any) -> tuple[Any, Any, Any]:
        state = state if self.reader is None else self.reader(state)
        if is_traced((state, self)):
            return self.corners(self._as_arrays(state, jnp), float_dtype())
        state = self._as_arrays(state, np)
        found = on_host(self.corners, state, np.float64)
        if not found[2].all():
            place = np.unravel_index(found[2].argmin(), found[2].shape)
            raise ValueError(
                f"The state {show(jax.tree.map(lambda leaf: leaf[place], state))} is not in {self}."
            )
        return found


def show(state: Any) -> str:
    return str(jax.tree.map(lambda leaf: np.asarray(leaf).tolist(), state))


@pytree
class Vectors(Space):
    """Vectors that are numbered in C order."""

    shape: tuple[int, ...] = static()

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def strides(self) -> list[int]:
        return [math.prod(self.shape[axis + 1 :]) for axis in range(len(self.shape))]

    def coordinates(self, index: Any) -> list[Any]:
        # Unsigned division needs no correction for signs, so it is faster.
        index = index.astype(np.uint32)
        return [
            (index // np.uint32(stride) % np.uint32(length)).astype(np.int32)
            for stride, length in zip(self.strides, self.shape, strict=True)
        ]

    def _as_arrays(self, state: Any, xp: Any) -> Any:
        state = xp.asarray(state)
        state = state[..., None] if len(self.shape) == 1 and state.shape[-1:] != (1,) else state
        if state.shape[-1:] != (len(self.shape),):
            raise ValueError(f"A state of {self} has {len(self.shape)} numbers, not shape {state.shape}.")
        return state


def _read_shape(shape: Any, least: int) -> tuple[int, ...]:
    lengths = np.atleast_1d(shape).tolist()
    if not lengths or not all(isinstance(length, int) and length >= least for length in lengths):
        raise ValueError(f"shape must hold whole numbers of at least {least}, not {shape}.")
    check_index_range(math.prod(lengths), f"A space of shape {tuple(lengths)}")
    return tuple(lengths)


@pytree
class Lattice(Vectors):
    """The integer vectors with 0 ≤ state < shape, numbered in C order.

    Examples:
        >>> print(Lattice((3, 4)).index([2, 1]))
        9
    """

    def __init__(self, shape: int | Sequence[int]) -> None:
        assign(self, shape=_read_shape(shape, 1), reader=None)

    @property
    def template(self) -> Any:
        return jax.ShapeDtypeStruct((len(self.shape),), np.int32)

    def state(self, index: Any) -> Any:
        return namespace(index).stack(self.coordinates(index), axis=-1)

    def corners(self, state: Any, dtype: Any) -> tuple[Any, Any, Any]:
        xp, index, inside = namespace(state), 0, True
        for axis, (stride, length) in enumerate(zip(self.strides, self.shape, strict=True)):
            given = state[..., axis]
            whole = given.astype(np.int32)
            index, inside = (
                index + whole * stride,
                inside & (whole == given) & (whole >= 0) & (whole < length),
            )
        indices = xp.where(inside, index, 0)[..., None]
        return indices, xp.ones(indices.shape, dtype), inside

    def __repr__(self) -> str:
        return f"Lattice({self.shape})"


@pytree
class Grid(Vectors):
    """Evenly spaced real vectors from `low` to `high`, both included, numbered in C order.

    A successor is clipped to the box, and shared among the corners of its cell so that its mean is kept.

    Args:
        periodic: the axes that wrap around in place of being clipped, such as angles. On those, `low` and
            `high` are the same point.
        interpolation: "multilinear" uses all 2^d corners. "simplex" uses the d + 1 corners of Kuhn's
            triangulation (Munos & Moore, 2002), which is cheaper in many dimensions.

    Examples:
        >>> print(Grid([0, 0], [1, 1], (2, 2)).interpolate([0, 1, 2, 3], [0.5, 0.25]))
        1.25
    """

    low: tuple[float, ...] = static()
    high: tuple[float, ...] = static()
    periodic: tuple[int, ...] = static()
    interpolation: str = static()

    def __init__(
        self,
        low: Any,
        high: Any,
        shape: int | Sequence[int],
        periodic: int | Sequence[int] = (),
        *,
        interpolation: Literal["multilinear", "simplex"] = "multilinear",
    ) -> None:
        given = np.atleast_1d(np.asarray(low, float), np.asarray(high, float), shape)
        if len({part.size for part in given} - {1}) > 1 or max(part.ndim for part in given) > 1:
            raise ValueError(
                f"low, high and shape need one number for each axis, not {low}, {high}, {shape}."
            )
        low, high, lengths = np.broadcast_arrays(*given)
        if not (np.isfinite(low) & np.isfinite(high) & (low < high)).all():
            raise ValueError(f"low and high must be finite, with low under high, not {low} and {high}.")
        axes = np.atleast_1d(periodic)
        axes = np.flatnonzero(axes) if axes.dtype == bool and axes.size == low.size else axes
        if axes.dtype == bool or not np.isin(axes, np.arange(-low.size, low.size)).all():
            raise ValueError(f"periodic must list axes, from 0 to {low.size - 1}, not {periodic}.")
        if interpolation not in ("multilinear", "simplex"):
            raise ValueError(f"interpolation must be 'multilinear' or 'simplex', not {interpolation!r}.")
        assign(self, low=tuple(low.tolist()), high=tuple(high.tolist()), shape=_read_shape(lengths, 2))
        periodic = tuple(sorted({int(axis) % low.size for axis in axes}))
        assign(self, periodic=periodic, interpolation=interpolation, reader=None)

    @property
    def num_corners(self) -> int:
        return 2 ** len(self.shape) if self.interpolation == "multilinear" else len(self.shape) + 1

    @property
    def template(self) -> Any:
        return jax.ShapeDtypeStruct((len(self.shape),), float_dtype())

    def state(self, index: Any) -> Any:
        xp, axes = namespace(index), map(np.linspace, self.low, self.high, self.shape)
        pairs = zip(axes, self.coordinates(index), strict=True)
        return xp.stack([xp.asarray(nodes).take(place, mode="clip") for nodes, place in pairs], axis=-1)

    def _cell(self, axis: int, given: Any, dtype: Any) -> tuple[Any, Any]:
        """Along one axis: the node below a point, and how far the point is towards the next."""
        xp, low, high, cells = namespace(given), self.low[axis], self.high[axis], self.shape[axis] - 1
        place = (given.astype(dtype) - low) * (cells / (high - low))
        # A point that misses a node only by its own rounding must not leak to the neighbours.
        eps = float(jnp.finfo(given.dtype if jnp.issubdtype(given.dtype, jnp.floating) else dtype).eps)
        miss = stop_gradient(place - xp.rint(place))
        near = min(2 * eps * max(abs(low), abs(high)) * cells / (high - low), MAX_SNAP)
        place = place - xp.where(abs(miss) <= near, miss, 0)
        place = place % cells if axis in self.periodic else xp.clip(place, 0, cells)
        node = xp.clip(place.astype(np.int32), 0, cells - 1)
        return node, place - node.astype(dtype)

    def corners(self, state: Any, dtype: Any) -> tuple[Any, Any, Any]:
        xp, axes = namespace(state), range(len(self.shape))
        nodes, shares = zip(*(self._cell(axis, state[..., axis], dtype) for axis in axes), strict=True)
        inside = ~xp.isnan(sum(shares))
        first = sum(node * stride for node, stride in zip(nodes, self.strides, strict=True))
        steps: Any
        if self.interpolation == "multilinear":
            steps = list(itertools.product((0, 1), repeat=len(axes)))
            weights = [
                reduce(
                    xp.multiply, [share if up else 1 - share for up, share in zip(step, shares, strict=True)]
                )
                for step in steps
            ]
        else:
            # Corner k has moved up the k axes with the largest shares.
            ranks = [
                sum(shares[j] >= shares[i] if j < i else shares[j] > shares[i] for j in axes) for i in axes
            ]
            steps = [[xp.asarray(rank < k, np.int32) for rank in ranks] for k in range(len(axes) + 1)]
            ordered = [sum(xp.where(ranks[i] == k, shares[i], 0) for i in axes) for k in axes]
            weights = [larger - smaller for larger, smaller in itertools.pairwise([1, *ordered, 0])]
        indices = [
            first + sum(up * stride for up, stride in zip(step, self.strides, strict=True)) for step in steps
        ]
        return xp.stack(indices, axis=-1), xp.where(inside[..., None], xp.stack(weights, axis=-1), 0), inside

    def __repr__(self) -> str:
        periodic = f", periodic={self.periodic}" if self.periodic else ""
        return f"Grid({self.low}, {self.high}, {self.shape}{periodic})"
