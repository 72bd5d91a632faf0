"""The hierarchy that users hold."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse as sp
from jax.experimental.sparse import BCOO

from mgjax._core.convert import as_bcoo
from mgjax._core.operators import Matrix, astype
from mgjax._core.pytree import pytree, replaced, static
from mgjax._multigrid.cycles import Cycle, count_operations, run_cycle
from mgjax._multigrid.level import Level
from mgjax._multigrid.smoothers import FineRelaxation


@pytree
class Hierarchy:
    """Ever coarser versions of A = I - γP, made by `build_hierarchy`. A pytree."""

    levels: tuple[Level, ...]
    # The normal-equation forms cycle on AᵀA or AAᵀ, with Aᵀ applied before or after.
    before: Matrix | None = None
    after: Matrix | None = None
    schedule: Cycle = static(default=Cycle())
    # Whether the numbers on all levels can be recomputed on the device from another model.
    follows: bool = static(default=False)

    @property
    def num_states(self) -> int:
        return self.levels[0].operator.size

    @property
    def dtype(self) -> np.dtype:
        return self.levels[0].operator.leak.dtype

    @property
    def disposable(self) -> bool:
        """Whether `evaluate` made it for one solve, so that it cannot be transposed."""
        return self.levels[0].reversal is None

    @property
    def operator_complexity(self) -> float:
        """The nonzeros of all levels, over those of the finest."""
        return sum(level.nonzeros for level in self.levels) / self.levels[0].nonzeros

    @property
    def cycle_operations(self) -> int:
        """The additions and multiplications of one cycle, counted as in Ziv (2004)."""
        sides = sum(2 * side.values.size for side in (self.before, self.after) if side is not None)
        return count_operations(self.schedule, self.levels) + sides

    @property
    def operators(self) -> tuple[BCOO, ...]:
        """Each level's matrix, finest first: restrictor @ operator @ interpolator of the one before."""
        return tuple(as_bcoo(level.operator.to_scipy()) for level in self.levels)

    @property
    def interpolators(self) -> tuple[BCOO, ...]:
        """Element k maps level k + 1 to level k."""
        return tuple(as_bcoo(_interpolator(level)) for level in self.levels[:-1])

    @property
    def restrictors(self) -> tuple[BCOO, ...]:
        """Element k maps level k to level k + 1."""
        return tuple(as_bcoo(_interpolator(level.transposed()).T) for level in self.levels[:-1])

    def cycle(self, residual: Any) -> jax.Array:
        """One cycle: the correction to add to a value whose residual r - (I - γP)v is given."""
        residual = jnp.asarray(residual, float)
        if residual.shape != (self.num_states,):
            raise ValueError(f"residual must have shape ({self.num_states},), not {residual.shape}.")
        return _cycle(self, residual)

    def __repr__(self) -> str:
        lines = [
            f"Hierarchy: {len(self.levels)} levels, {self.schedule.shape}-cycle, "
            f"operator complexity {self.operator_complexity:.2f}",
            "level      states    nonzeros",
        ]
        for depth, level in enumerate(self.levels):
            role = "eliminated" if level.eliminates else "solved" if level.inverse is not None else "smoothed"
            lines.append(f"{depth:5d} {level.operator.size:11,d} {level.nonzeros:11,d}  {role}")
        return "\n".join(lines)


def _interpolator(level: Level) -> sp.csr_array:
    """The level's interpolator, with the relaxation that completes it on an elimination level."""
    assert level.interpolator is not None
    matrix = level.interpolator.to_scipy()
    if isinstance(level.relax, FineRelaxation):
        operator = level.operator.to_scipy()
        matrix = (
            matrix - sp.diags_array(np.asarray(level.relax.fine) / operator.diagonal()) @ operator @ matrix
        )
    return matrix


def precondition(hierarchy: Hierarchy, residual: jax.Array) -> jax.Array:
    """`hierarchy.cycle` for a residual of the hierarchy's own dtype."""
    residual = residual if hierarchy.before is None else hierarchy.before @ residual
    correction = run_cycle(hierarchy.schedule, hierarchy.levels, residual)
    return correction if hierarchy.after is None else hierarchy.after @ correction


@jax.jit
def _cycle(hierarchy: Hierarchy, residual: jax.Array) -> jax.Array:
    return precondition(astype(hierarchy, residual.dtype), residual)


def transpose(hierarchy: Hierarchy) -> Hierarchy:
    """The hierarchy of Aᵀ."""
    before, after = (None if side is None else side.T for side in (hierarchy.after, hierarchy.before))
    levels = tuple(level.transposed() for level in hierarchy.levels)
    return replaced(hierarchy, levels=levels, before=before, after=after)
