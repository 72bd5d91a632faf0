"""Rough solvers of A·x = r. Nothing that is proved rests on them.

A solver is set up once for an operator. After that, `compute` solves for a residual, and `transpose` gives
the solver of Aᵀ from the same set-up. `refine` repeats it until the answer is proved, or says why not.
"""

from functools import partial
from typing import Any, Protocol

import numpy as np

from mgjax._jax.batching import in_blocks
from mgjax._jax.forms import namespace
from mgjax._jax.pytree import pytree, replaced, static
from mgjax._linear.status import Method
from mgjax._multigrid.cycles import run_cycle
from mgjax._multigrid.hierarchy import Hierarchy, precondition, transpose
from mgjax._multigrid.krylov import minimise_residual
from mgjax._multigrid.smoothers import FineRelaxation, Jacobi
from mgjax._sparse.factors import Factors
from mgjax._sparse.operators import Operator
from mgjax._sparse.vectors import dot

RESTART = 10


class Solver(Protocol):
    @property
    def method(self) -> Method: ...

    @property
    def transposed(self) -> bool: ...

    @property
    def patience(self) -> int:
        """It has stalled once this many calls in a row have not cut the residual by the factor `pace`."""

    @property
    def pace(self) -> float: ...

    @property
    def restart(self) -> int:
        """The most cycles in one call. A call that takes fewer needs to gain less to count as progress."""

    def compute(self, residual: Any, weight: Any, reduction: Any, max_cycles: Any) -> tuple[Any, Any]:
        """A correction in float64, and the cycles that it took.

        `weight·residual` has norm 1, and the correction should bring that to `reduction`.
        """

    def transpose(self) -> "Solver": ...


@pytree
class Direct:
    """Solves by LU factors."""

    factors: Factors
    method: Method = static()
    patience: int = static(default=2)
    pace: float = static(default=0.1)
    restart: int = static(default=1)

    @property
    def transposed(self) -> bool:
        return self.factors.transposed

    def compute(self, residual: Any, weight: Any, reduction: Any, max_cycles: Any) -> tuple[Any, Any]:
        return self.factors @ residual, np.int32(0)

    def transpose(self) -> "Direct":
        return replaced(self, factors=self.factors.T)


@pytree
class Iterative:
    """Each call runs one restart of the Krylov method, with a cycle as its preconditioner."""

    hierarchy: Hierarchy
    operator: Operator | None  # the model's, unless that is the hierarchy's finest level
    patience: int = static()
    method: Method = static(default=Method.MULTIGRID)
    pace: float = static(default=0.1)
    restart: int = static(default=RESTART)
    # Whether to weight the residual by the occupancy. With the true occupancy, A is positive definite in that
    # inner product, and the Krylov method cannot stagnate.
    weighted: bool = static(default=False)
    transposed: bool = static(default=False)

    def compute(self, residual: Any, weight: Any, reduction: Any, max_cycles: Any) -> tuple[Any, Any]:
        xp, levels = namespace(residual), self.hierarchy.levels
        dtype = levels[0].operator.diagonal.dtype
        # The weight makes the Krylov method minimise the same residual that the bound measures.
        start, scale = (weight * residual).astype(dtype), weight.astype(dtype) if np.ndim(weight) else None
        enough = xp.maximum(reduction, 10 * np.finfo(dtype).eps).astype(dtype)
        restart: Any = _restart
        if levels[0].operator.weights.fuses and all(
            isinstance(level.relax, Jacobi | FineRelaxation) for level in levels
        ):
            restart = (
                partial(in_blocks, restart)
                if self.operator is None or self.operator.weights.fuses
                else restart
            )
        return restart((self, scale), (start, enough, max_cycles))

    def transpose(self) -> "Iterative":
        operator = None if self.operator is None else self.operator.T
        return replaced(
            self, hierarchy=transpose(self.hierarchy), operator=operator, transposed=not self.transposed
        )


def _restart(matrices: tuple[Iterative, Any], vectors: tuple[Any, Any, Any]) -> tuple[Any, Any]:
    (solver, scale), (start, enough, max_cycles) = matrices, vectors
    hierarchy, finest, emphasis = solver.hierarchy, solver.hierarchy.levels[0].operator, None
    if solver.weighted:
        emphasis = namespace(start).sqrt(hierarchy.levels[0].occupancy)
        start, scale = emphasis * start, emphasis if scale is None else emphasis * scale

    def search(vector: Any) -> tuple[Any, Any, Any]:
        vector = vector if scale is None else vector / scale
        if solver.operator is None:
            direction, left = run_cycle(hierarchy.schedule, hierarchy.levels, vector)
            # After an elimination, `left` leaves out the rounding in the removed states.
            image = finest @ direction if hierarchy.levels[0].eliminates else vector - left
        else:
            direction = precondition(hierarchy, vector)
            image = solver.operator @ direction
        # A plain product rounds in proportion to the vector, which may be far larger than its image.
        rounding = 0
        if not finest.weights.fuses:
            terms = finest.diagonal * direction if scale is None else scale * finest.diagonal * direction
            rounding = np.finfo(terms.dtype).eps * np.sqrt(dot(terms, terms))
        return direction, image if scale is None else scale * image, rounding

    def done(left: Any) -> Any:
        left = left if emphasis is None else left / emphasis
        return (abs(left).sum(axis=0) if solver.transposed else abs(left).max(axis=0)) <= enough

    return minimise_residual(search, start, done, max_cycles, solver.restart)
