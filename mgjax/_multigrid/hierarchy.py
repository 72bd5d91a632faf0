"""The hierarchy that users hold."""

from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse as sp
from jax.experimental.sparse import BCOO

from mgjax._jax.programs import compiled
from mgjax._jax.pytree import astype, is_traced, pytree, replaced, static
from mgjax._multigrid.cycles import Cycle, count_operations, run_cycle
from mgjax._multigrid.level import Level
from mgjax._multigrid.smoothers import FineRelaxation
from mgjax._sparse.convert import as_bcoo
from mgjax._sparse.matrices import Matrix
from mgjax._sparse.operators import Operator


@pytree
class Hierarchy:
    """Ever coarser versions of A = I - γP, made by `build_hierarchy`. A pytree.

    Examples:
        >>> walk = problems.random_walk(64)
        >>> [matrix.shape for matrix in mg.build_hierarchy(walk, mg.RugeStuben()).interpolators]
        [(64, 32), (32, 16)]
    """

    levels: tuple[Level, ...]
    # The normal-equation forms cycle on AᵀA or AAᵀ, with Aᵀ applied before or after.
    before: Matrix | None = None
    after: Matrix | None = None
    schedule: Cycle = static(default=Cycle())
    # Whether the numbers on all levels can be recomputed from another model.
    follows: bool = static(default=False)

    @property
    def num_states(self) -> int:
        return self.levels[0].operator.size

    def _counts(self) -> np.ndarray:
        """Each level's states and nonzeros."""
        if is_traced(self):
            raise ValueError(
                "The levels of a traced hierarchy cannot be read. Close over it, or read them outside jit."
            )
        return np.array([level.counts for level in self.levels])[:, :2]

    @property
    def operator_complexity(self) -> float:
        """The nonzeros of all levels, over those of the finest."""
        nonzeros = self._counts()[:, 1]
        return float(nonzeros.sum() / nonzeros[0])

    @property
    def cycle_operations(self) -> Any:
        """The additions and multiplications of one cycle, counted as in Ziv (2004)."""
        sides = sum(2 * side.size for side in (self.before, self.after) if side is not None)
        total = count_operations(self.schedule, self.levels) + sides
        return total if is_traced(total) else int(total)

    @property
    def operators(self) -> tuple[BCOO, ...]:
        """Each level's matrix, finest first: restrictor @ operator @ interpolator of the one before.

        If a default hierarchy is an argument of `jit`, its coarse levels keep their padding: rows of I.
        """
        if is_traced(self):
            return tuple(_traced_bcoo(level.operator) for level in self.levels)
        sizes = self._counts()[:, 0]
        return tuple(
            as_bcoo(level.operator.to_scipy()[:size, :size])
            for level, size in zip(self.levels, sizes, strict=True)
        )

    @property
    def interpolators(self) -> tuple[BCOO, ...]:
        """Element k maps level k + 1 to level k."""
        return tuple(as_bcoo(matrix) for matrix in self._interpolators(transposed=False))

    @property
    def restrictors(self) -> tuple[BCOO, ...]:
        """Element k maps level k to level k + 1."""
        return tuple(as_bcoo(matrix.T) for matrix in self._interpolators(transposed=True))

    def _interpolators(self, transposed: bool) -> list[sp.csr_array]:
        """The interpolators of A or of Aᵀ. On an elimination level they also solve for removed states."""
        sizes, result = self._counts()[:, 0], []
        for level, size, coarse_size in zip(self.levels, sizes, sizes[1:], strict=False):
            matrix = level.restrictor.to_scipy().T if transposed else level.interpolator.to_scipy()
            if isinstance(level.relax, FineRelaxation):
                operator = level.operator.to_scipy().T if transposed else level.operator.to_scipy()
                matrix = (
                    matrix
                    - sp.diags_array(np.asarray(level.relax.fine) / operator.diagonal()) @ operator @ matrix
                )
            result.append(sp.csr_array(matrix)[:size, :coarse_size])
        return result

    def cycle(self, residual: Any) -> jax.Array:
        """One cycle: the correction to add to a value whose residual r - (I - γP)v is given.

        The default cycle is not linear in the residual, because it scales each coarse correction by a
        step that depends on it. So it cannot precondition a method that assumes a fixed matrix, such as
        the `gmres`, `bicgstab` and `cg` of JAX or SciPy, and `jax.linear_transpose` does not apply to it.
        Use a flexible method such as GCR, or build the hierarchy with `cycle=Cycle("W", 2, 4)`, which is
        linear.

        Args:
            residual: [S].

        Returns:
            The correction, [S].
        """
        residual = jnp.asarray(residual, float)
        if residual.shape != (self.num_states,):
            raise ValueError(f"residual must have shape ({self.num_states},), not {residual.shape}.")
        return compiled(precondition, self, residual)

    def __repr__(self) -> str:
        heading = f"Hierarchy: {len(self.levels)} levels, {self.schedule.shape}-cycle"
        if is_traced(self):
            return heading
        lines = [
            f"{heading}, operator complexity {self.operator_complexity:.2f}",
            "level      states    nonzeros",
        ]
        for depth, (level, (size, nonzeros)) in enumerate(zip(self.levels, self._counts(), strict=True)):
            role = "eliminated" if level.eliminates else "solved" if level.inverse is not None else "smoothed"
            lines.append(f"{depth:5d} {size:11,d} {nonzeros:11,d}  {role}")
        return "\n".join(lines)


def _traced_bcoo(operator: Operator) -> BCOO:
    states, entries = jnp.arange(operator.size, dtype=np.int32), operator.weights.coordinates()
    indices = jnp.stack([jnp.concatenate([states, own]) for own in entries], axis=1)
    values = jnp.concatenate([operator.diagonal, -operator.weights.values])
    return BCOO((values, indices), shape=operator.weights.shape)


def precondition(hierarchy: Hierarchy, residual: jax.Array) -> jax.Array:
    """One cycle, in the residual's dtype."""
    chex.assert_axis_dimension(residual, 0, hierarchy.num_states)
    hierarchy = astype(hierarchy, residual.dtype)
    residual = residual if hierarchy.before is None else hierarchy.before @ residual
    correction = run_cycle(hierarchy.schedule, hierarchy.levels, residual)[0]
    return correction if hierarchy.after is None else hierarchy.after @ correction


def transpose(hierarchy: Hierarchy) -> Hierarchy:
    """The hierarchy of Aᵀ."""
    before, after = (None if side is None else side.T for side in (hierarchy.after, hierarchy.before))
    levels = tuple(level.transposed() for level in hierarchy.levels)
    return replaced(hierarchy, levels=levels, before=before, after=after)


def check_hierarchy(hierarchy: Any, num_states: int) -> None:
    if not isinstance(hierarchy, Hierarchy):
        raise TypeError(f"hierarchy must come from build_hierarchy, but is a {type(hierarchy).__name__}.")
    if hierarchy.num_states != num_states:
        raise ValueError(f"hierarchy has {hierarchy.num_states:,} states, but the model has {num_states:,}.")
