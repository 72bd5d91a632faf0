"""Linear features: what a learner sees of an observation."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse as sp
from jax import lax

from mgjax._jax.checking import unchecked
from mgjax._jax.programs import float_dtype
from mgjax._jax.pytree import is_traced, pytree, replaced, static
from mgjax._limits import check_index_range, check_memory
from mgjax._sparse.convert import as_csr, as_numpy, is_sparse
from mgjax._sparse.layouts import row
from mgjax.td._arguments import as_partial, put, read_count
from mgjax.td._vectors import Vector, dense
from mgjax.td.transition import Transition


@pytree
class Features:
    """A map φ from one observation to a vector of `num_features` entries.

    `num_states` is None unless the observations are the indices of that many states. An observation
    that has no features gives NaN, which a run reports.

    Examples:
        >>> print(td.tabular(3).values([10, 20, 30], [2, 0]))
        [30. 10.]
    """

    num_features: int = static()
    num_states: int | None = static()

    def __call__(self, observation: Any) -> Vector:
        raise NotImplementedError

    @property
    def num_slots(self) -> int:
        """How many entries a vector stores, if known. It only guides the layout of coarse levels."""
        return 1

    @unchecked()
    def pair(self, transition: Transition) -> tuple[Vector, Vector]:
        """φ(s) and φ(s'). Whatever follows a termination counts as zero."""
        after = self(transition.next_observation)
        after = replaced(after, values=jnp.where(transition.discount > 0, after.values, 0))
        return self(transition.observation), after

    @unchecked()
    def values(self, weights: Any, observations: Any = None) -> jax.Array:
        """φ(s)ᵀθ, [..., n], for weights [..., features] and n observations: by default, all states.

        States' indices, and points of a tile coding, may have any leading axes in place of n, or none.
        """
        weights = put(weights)
        if weights.shape[-1:] != (self.num_features,):
            raise ValueError(f"weights must have shape [..., {self.num_features}], not {weights.shape}.")
        observations = self._all_states() if observations is None else _as_arrays(observations)
        shape = self._leading_shape(observations)
        vectors = jax.vmap(self)(
            jax.tree.map(
                lambda leaf: jnp.reshape(leaf, (math.prod(shape), *jnp.shape(leaf)[len(shape) :])),
                observations,
            )
        )
        if vectors.indices is None:
            values = jnp.matmul(weights, vectors.values.T, precision="highest")
        else:
            values = (weights[..., vectors.indices] * vectors.values).sum(axis=-1)
        return values.reshape(weights.shape[:-1] + shape)

    def _leading_shape(self, observations: Any) -> tuple[int, ...]:
        """The axes along which observations are listed."""
        shape = jnp.shape(jax.tree.leaves(observations)[0])
        if self.num_states is None:
            return shape[:1]
        return shape[:1] if shape[1:] == (1,) else shape

    @unchecked()
    def to_scipy(self, observations: Any = None) -> sp.csr_array:
        """The matrix Φ on the host, with one row for each observation: by default, for each state."""
        with jax.ensure_compile_time_eval():
            vectors = _vectors(self, self._all_states() if observations is None else _as_arrays(observations))
        values = np.array(vectors.values, np.float64)
        if vectors.indices is None:
            return sp.csr_array(values)
        starts = np.arange(len(values) + 1) * values.shape[1]
        matrix = sp.csr_array(
            (values.ravel(), np.array(vectors.indices).ravel(), starts), (len(values), vectors.size)
        )
        matrix.sum_duplicates()
        matrix.eliminate_zeros()
        return matrix

    def for_states(self, num_states: int) -> sp.csr_array:
        """Φ for a model's states."""
        if self.num_states not in (None, num_states):
            raise ValueError(
                f"The model has {num_states} states, but the features are for {self.num_states}."
            )
        return read_matrix(self.to_scipy(np.arange(num_states, dtype=np.int32)), "features")

    def _all_states(self) -> np.ndarray:
        if self.num_states is None:
            raise ValueError("These features have no list of states, so pass the observations.")
        return np.arange(self.num_states, dtype=np.int32)


@jax.jit
def _vectors(features: Features, observations: Any) -> Vector:
    return jax.vmap(features)(observations)


def _as_arrays(observations: Any) -> Any:
    return jnp.asarray(observations) if isinstance(observations, list) else observations


def read_index(observation: Any, num_states: Any) -> tuple[jax.Array, jax.Array]:
    """The index of a state or an action, and a factor that is 1 if it is in range and NaN if not."""
    observation = jnp.asarray(observation)
    if observation.size != 1:
        raise ValueError(
            f"This takes a state's index or an action's, not an array of shape {observation.shape}."
        )
    index = jnp.clip(observation.reshape(()).astype(jnp.int32), 0, num_states - 1)
    return index, jnp.where(index == observation.reshape(()), 1, np.nan).astype(float_dtype())


@pytree
class Tabular(Features):
    def __call__(self, observation: Any) -> Vector:
        index, one = read_index(observation, self.num_states)
        return Vector(index[None], one[None], self.num_features, distinct=True)


def tabular(num_states: int) -> Features:
    """One indicator for each state.

    Examples:
        >>> print(td.tabular(3)(1).to_dense())
        [0. 1. 0.]
    """
    num_states = read_count(num_states, "num_states")
    return Tabular(num_states, num_states)


@pytree
class Table(Features):
    """The rows of a matrix: dense, or padded to the longest."""

    indices: jax.Array | None
    entries: jax.Array

    @property
    def num_slots(self) -> int:
        return self.entries.shape[1]

    def __call__(self, observation: Any) -> Vector:
        index, one = read_index(observation, self.num_states)
        indices = None if self.indices is None else row(self.indices, index)
        return Vector(indices, one * row(self.entries, index), self.num_features, distinct=True)


def read_matrix(matrix: Any, name: str) -> sp.csr_array:
    """A finite matrix on the host, without stored zeros."""
    if is_traced(matrix):
        raise TypeError(f"{name} is read on the host, so it cannot be traced. Pass the built object to jit.")
    shape = matrix.shape if is_sparse(matrix) else as_numpy(matrix, name).shape
    if len(shape) != 2 or 0 in shape:
        raise ValueError(f"{name} must be a matrix with rows and columns, but has shape {shape}.")
    matrix = as_csr(matrix, name)
    if not np.isfinite(matrix.data).all():
        entries = matrix.tocoo()
        bad = np.argmin(np.isfinite(entries.data))
        place = int(entries.row[bad]), int(entries.col[bad])
        raise ValueError(f"{name} must be finite, but is {entries.data[bad]} at {place}.")
    matrix.eliminate_zeros()
    return matrix


def padded_rows(matrix: sp.csr_array, name: str) -> tuple[np.ndarray, np.ndarray]:
    """Columns and entries, both [rows, longest row]. Padding has the value 0, and no column repeats."""
    lengths = np.diff(matrix.indptr)
    width = max(1, int(lengths.max()))
    check_memory(
        24.0 * len(lengths) * width, f"{name}, padded to rows of {width:,}", "Shorten its longest row"
    )
    stored = np.arange(width) < lengths[:, None]
    indices, entries = np.zeros(stored.shape, np.int32), np.zeros(stored.shape)
    indices[stored], entries[stored] = matrix.indices, matrix.data
    # Among the first `width` columns, a row leaves at least as many unused as it needs for padding.
    used, early = np.zeros(stored.shape, bool), stored & (indices < width)
    used[np.nonzero(early)[0], indices[early]] = True
    spare = np.argsort(used, axis=1, kind="stable")[:, ::-1].astype(np.int32)
    return np.where(stored, indices, spare), entries


def matrix_features(matrix: Any) -> Features:
    """Row s of Φ, [states, features], for state s. A step costs as much as the longest row.

    Any dense or sparse form is accepted, and a dense one may be traced.

    Examples:
        >>> print(td.matrix_features([[1, 0], [1, 2]]).values([1, 1]))
        [1. 3.]
    """
    if is_traced(matrix) and not is_sparse(matrix) and jnp.ndim(matrix) == 2:
        return Table(matrix.shape[1], matrix.shape[0], None, put(matrix))
    matrix = read_matrix(matrix, "features")
    num_states, num_features = matrix.shape
    indices, entries = padded_rows(matrix, "The feature matrix")
    if 2 * indices.shape[1] > num_features > 1:
        return Table(num_features, num_states, None, put(matrix.toarray()))
    return Table(num_features, num_states, put(indices, np.int32), put(entries))


def as_features(features: Any) -> Features:
    if callable(features) and not isinstance(features, Features):
        raise TypeError("Wrap a function of the observation: td.function_features(function, num_features).")
    return features if isinstance(features, Features) else matrix_features(features)


@pytree
class TileCoding(Features):
    """Feature `tiling * cells + cell`, where a tiling has one more cell than `tiles` along each axis."""

    low: jax.Array
    scale: jax.Array
    offsets: jax.Array  # [tilings, dimensions], in tiles
    tiles: tuple[int, ...] = static()

    @property
    def num_slots(self) -> int:
        return len(self.offsets)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(count + 1 for count in self.tiles)

    def _leading_shape(self, observations: Any) -> tuple[int, ...]:
        shape = jnp.shape(observations)
        if len(self.tiles) == 1:
            return shape[:-1] if len(shape) > 1 and shape[-1] == 1 else shape
        return shape[:-1] if shape[-1:] == (len(self.tiles),) else shape[:1]

    def __call__(self, observation: Any) -> Vector:
        point = jnp.ravel(jnp.asarray(observation))
        if point.shape != self.low.shape:
            raise ValueError(
                f"The tiles have {len(self.tiles)} dimensions, and the observation {point.size}."
            )
        limits = np.array(self.tiles, np.int32)
        position = jnp.clip((point - self.low) * self.scale, 0, limits)
        cells = jnp.clip((position + self.offsets).astype(jnp.int32), 0, limits)
        strides = np.cumprod((1, *self.shape[:0:-1]), dtype=np.int32)[::-1]
        indices = (cells * strides).sum(axis=1, dtype=jnp.int32)
        indices += lax.iota(jnp.int32, len(indices)) * math.prod(self.shape)
        one = jnp.where(jnp.isfinite(point).all(), 1, np.nan).astype(self.low.dtype)
        return Vector(indices, jnp.full(len(indices), one), self.num_features, distinct=True)


def tile_coding(low: Any, high: Any, tiles: Any = 8, num_tilings: int = 8) -> TileCoding:
    """Indicators of `num_tilings` shifted grids over a box (Sutton and Barto, 2018, section 9.5.4).

    Args:
        low, high: the corners of the box. An observation outside counts as the nearest point inside.
        tiles: how many tiles span the box: one number, or one for each dimension.
        num_tilings: tiling k is shifted by k·(1, 3, 5, ...)/num_tilings of a tile.

    Examples:
        >>> td.tile_coding([0, 0], [1, 1], tiles=4, num_tilings=2).num_features
        50
    """
    low, high = np.ravel(as_numpy(low, "low")), np.ravel(as_numpy(high, "high"))
    if low.shape != high.shape or not (np.isfinite(high - low) & (low < high)).all():
        raise ValueError(f"low and high must be finite, of one shape, with low < high, not {low} and {high}.")
    if np.shape(tiles) not in ((), low.shape):
        raise ValueError(f"tiles must be one number or {low.size}, not {tiles}.")
    tiles = tuple(read_count(count, "tiles") for count in np.broadcast_to(tiles, low.shape))
    num_tilings = read_count(num_tilings, "num_tilings")
    num_features = num_tilings * math.prod(count + 1 for count in tiles)
    check_index_range(num_features, "This tile coding")
    # An observation is rounded to JAX's dtype before its tile is found.
    if (
        np.finfo(float_dtype()).eps * np.maximum(abs(low), abs(high)) * tiles * num_tilings
        > 0.1 * (high - low)
    ).any():
        raise ValueError(
            f"The box from {low} to {high} lies too far from 0 for {float_dtype()} to tell its tiles apart. "
            "Shift the observations and the box by subtracting low, or enable jax_enable_x64."
        )
    offsets = np.outer(np.arange(num_tilings), 2 * np.arange(low.size) + 1) % num_tilings / num_tilings
    return TileCoding(num_features, None, put(low), put(np.array(tiles) / (high - low)), put(offsets), tiles)


@pytree
class Function(Features):
    function: jax.tree_util.Partial

    def __call__(self, observation: Any) -> Vector:
        result = self.function(observation)
        if not isinstance(result, tuple):
            if jnp.shape(result) != (self.num_features,):
                raise ValueError(
                    f"The features must have shape ({self.num_features},), not {jnp.shape(result)}."
                )
            return dense(jnp.asarray(result, float_dtype()))
        if len(result) != 2 or not jnp.issubdtype(jnp.asarray(result[0]).dtype, jnp.integer):
            raise ValueError(
                "A tuple of features must be (indices, values), with integer indices. For dense features, "
                "return an array."
            )
        indices, values = jnp.broadcast_arrays(jnp.ravel(result[0]), jnp.ravel(result[1]))
        clipped = jnp.clip(indices.astype(jnp.int32), 0, self.num_features - 1)
        values = jnp.where((clipped == indices) | (values == 0), values, np.nan)
        return Vector(clipped, values.astype(float_dtype()), self.num_features)


def function_features(function: Callable[[Any], Any], num_features: int) -> Features:
    """Any JAX function of one observation.

    It returns a vector [num_features], or a pair (indices, values) for sparse features.

    Examples:
        >>> print(td.function_features(lambda x: x ** np.arange(3), 3).values([1, 1, 1], [2.0]))
        [7.]
    """
    return Function(read_count(num_features, "num_features"), None, as_partial(function))
