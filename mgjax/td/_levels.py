"""The features of all levels, side by side. Equation (5.1.1) of Ziv (2004)."""

from collections.abc import Sequence
from itertools import accumulate, groupby
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse as sp
from jax.experimental.sparse import BCOO

from mgjax._jax.platforms import by_platform
from mgjax._jax.pytree import pytree, static
from mgjax._limits import check_index_range
from mgjax._sparse.convert import as_bcoo, is_sparse
from mgjax._sparse.layouts import sum_slots
from mgjax.td._arguments import put
from mgjax.td._slots import rows
from mgjax.td._vectors import Vector, dense
from mgjax.td.features import Features, padded_rows, read_matrix

_FEW = 256  # A level with more slots stays sparse, which bounds the memory of E.


def read_interpolators(interpolators: Sequence[Any], size: int) -> list[sp.csr_array]:
    """The interpolators on the host, finest first, checked to chain down from `size` rows."""
    if is_sparse(interpolators) or getattr(interpolators, "ndim", None) == 2:
        raise ValueError("interpolators must be a sequence of matrices. Put a single one in a list.")
    matrices = []
    for level, interpolator in enumerate(interpolators):
        matrices.append(read_matrix(interpolator, f"interpolators[{level}]"))
        if matrices[-1].shape[0] != size:
            raise ValueError(
                f"interpolators[{level}] has shape {matrices[-1].shape}, but level {level} has size {size}. "
                "Interpolators are [fine, coarse], finest first."
            )
        size = matrices[-1].shape[1]
    return matrices


def on_device(interpolators: Sequence[sp.sparray]) -> tuple[BCOO, ...]:
    """Interpolators as users get them. They stay concrete under `jit`, so that a learner can read them."""
    with jax.ensure_compile_time_eval():
        return tuple(map(as_bcoo, interpolators))


def to_finest(interpolators: Sequence[Any], size: int) -> list[sp.csr_array]:
    """For each level, the interpolator from it to the finest. Equation (5.3.50)."""
    matrices = read_interpolators(interpolators, size)
    return list(
        accumulate(matrices, lambda left, right: left @ right, initial=sp.eye_array(size, format="csr"))
    )


def _entries_by_all_pairs(vector: Any, other: Any) -> jax.Array:
    """More comparisons than are needed, but one kernel."""
    return sum_slots(jnp.where(vector.indices[:, None] == other.indices[None], vector.values[:, None], 0))


@pytree
class Levels(Features):
    """φ(s)ᵀE, where E holds the interpolators from some levels to the finest, side by side."""

    finest: Features
    indices: jax.Array  # [finest features, columns]: the rows of E, each level padded to its own width
    entries: jax.Array
    widths: tuple[int, ...] = static()
    sizes: tuple[int, ...] = static()
    # The later levels have fewer features than they would fill slots, so each feature gets one slot.
    num_sparse: int = static()

    @staticmethod
    def of(finest: Features, matrices: Sequence[sp.csr_array]) -> "Levels":
        sizes = tuple(matrix.shape[1] for matrix in matrices)
        check_index_range(sum(sizes), "This hierarchy")
        blocks = [padded_rows(matrix, "An interpolator") for matrix in matrices]
        num_sparse = len(blocks)
        while (
            num_sparse > 1
            and sizes[num_sparse - 1] < finest.num_slots * blocks[num_sparse - 1][1].shape[1] < _FEW
        ):
            num_sparse -= 1
            full = matrices[num_sparse].toarray()
            blocks[num_sparse] = np.indices(full.shape)[1], full
        indices = np.hstack(
            [block[0] + start for block, start in zip(blocks, np.cumsum((0, *sizes)), strict=False)]
        )
        tables = put(indices, np.int32), put(np.hstack([block[1] for block in blocks]))
        widths = tuple(block[1].shape[1] for block in blocks)
        return Levels(sum(sizes), finest.num_states, finest, *tables, widths, sizes, num_sparse)

    def __call__(self, observation: Any) -> Vector:
        fine = self.finest(observation)
        if fine.indices is None:
            terms = self.entries * fine.values[:, None]
            return dense(jnp.zeros(self.num_features, terms.dtype).at[self.indices].add(terms))
        indices, values = (
            rows(self.indices, fine.indices),
            rows(self.entries, fine.indices) * fine.values[:, None],
        )
        # Transposed, so that each level's slots are adjacent.
        split = sum(self.widths[: self.num_sparse])
        indices = jnp.concatenate([indices[:, :split].T.ravel(), indices[0, split:]])
        values = jnp.concatenate([values[:, :split].T.ravel(), values[:, split:].sum(axis=0)])
        return Vector(indices, values, self.num_features, distinct=len(fine.indices) == 1)

    def _slots(self, vector: Vector) -> tuple[int, ...]:
        """How many slots of a vector each level has."""
        if vector.indices is None:
            return self.sizes
        sparse, full = self.widths[: self.num_sparse], self.widths[self.num_sparse :]
        return tuple(width * (len(vector.indices) - sum(full)) // sum(sparse) for width in sparse) + full

    def entries_at(self, vector: Vector, other: Vector) -> jax.Array:
        """The entries of `vector` at the slots of `other`, with repeats added up."""
        if vector.indices is None or other.indices is None:
            return vector.values
        if vector is other and vector.distinct:
            return vector.values
        return by_platform(self._entries_by_level, _entries_by_all_pairs, vector, other)

    def _entries_by_level(self, vector: Any, other: Any) -> jax.Array:
        # Only slots of one level can meet, and levels of one width are compared at once.
        parts, start = [], 0
        for width, run in groupby(self._slots(vector)[: self.num_sparse]):
            end = start + width * len(list(run))
            slots = vector.indices, vector.values, other.indices
            own, values, wanted = (array[start:end].reshape(-1, width, 1) for array in slots)
            parts.append(jnp.where(own == wanted.swapaxes(1, 2), values, 0).sum(axis=1).ravel())
            start = end
        return jnp.concatenate([*parts, vector.values[start:]])

    def row_sums(self) -> np.ndarray:
        """For each level, the mean size of a row of its interpolator to the finest, empty rows apart."""
        blocks = np.split(abs(np.asarray(self.entries)), np.cumsum(self.widths)[:-1], axis=1)
        return np.array([block.sum() / block.any(axis=1).sum() if block.any() else 1 for block in blocks])

    def level_of(self, vector: Vector) -> np.ndarray:
        """The level of each slot of a vector."""
        return np.repeat(np.arange(len(self.sizes), dtype=np.int32), self._slots(vector))

    def spread(self, per_level: jax.Array, vector: Vector) -> jax.Array:
        """A scalar, or one number for each level, as a factor for the slots of a vector."""
        if per_level.shape not in ((), (len(self.sizes),)):
            raise ValueError(
                f"step_size has shape {per_level.shape}, but there are {len(self.sizes)} levels."
            )
        if not per_level.ndim:
            return per_level
        return rows(per_level, self.level_of(vector))

    def embed(self, fine_weights: jax.Array) -> jax.Array:
        """Weights of the finest level, with zeros on the others."""
        padding = [(0, self.num_features - len(fine_weights))] + [(0, 0)] * (fine_weights.ndim - 1)
        return jnp.pad(fine_weights, padding)

    def interpolate(self, weights: jax.Array) -> jax.Array:
        """Eω: the weights of the finest features that give the same values. Equation (5.3.61)."""
        entries = self.entries.reshape(self.entries.shape + (1,) * (weights.ndim - 1))
        return (entries * rows(weights, self.indices)).sum(axis=1)
