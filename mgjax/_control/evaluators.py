"""Rough evaluation of one policy after another, by the solvers that `evaluate` uses."""

from typing import Any

import numpy as np

from mgjax._control.driver import Progress
from mgjax._jax.pytree import pytree, static
from mgjax._linear.device import Recipe
from mgjax._linear.refinement import Refined, Task, refine
from mgjax._linear.solve import HostSolver
from mgjax._linear.status import Method, Status
from mgjax._multigrid.hierarchy import Hierarchy
from mgjax._sparse.operators import Operator

CYCLES_PER_POLICY = 200


def evaluation_cost(size: int, entries: float, method: Any) -> float:
    """Rough nanoseconds to make a policy's chain and solve it on the host."""
    return (1e6 + 300 * size + 40 * entries) * (3 if method in (Method.MULTIGRID, Method.SPARSE_LU) else 1)


@pytree
class HostEvaluator:
    """It chooses a method for each policy's own chain. Its memory is the last policy's solver."""

    hierarchy: Hierarchy | None
    num_entries: int = static()
    num_pairs: int = static()

    def first_memory(self) -> None:
        return None

    def cost_in_sweeps(self, progress: Progress) -> int:
        """About how many sweeps over all actions take as long as the last evaluation did."""
        size = progress.allowed.size
        entries = self.num_entries * size / self.num_pairs + self.num_pairs / 4
        evaluation = evaluation_cost(size, entries, progress.method)
        return max(2, int(evaluation / (15e3 + 0.7 * (self.num_entries + self.num_pairs))))

    def solve(self, chain: Operator, policy: Any, task: Task, progress: Progress) -> tuple[Refined, Any, Any]:
        last: HostSolver | None = progress.memory
        if task.start is not None and abs(left := task.rhs - chain @ task.start[0]).max() <= task.atol:
            return Refined(task.start, abs(left), 0, Status.CONVERGED), progress.method, None
        if last is None or last.current is None or not np.array_equal(policy, progress.policy):
            last = HostSolver(chain, self.hierarchy, last.retire() if last else None)
        for solver in last:
            result = refine(chain, solver, task, CYCLES_PER_POLICY)
            if result.status in (Status.CONVERGED, Status.ROUNDING):
                break
        return result, solver.method, last


@pytree
class CompiledEvaluator:
    """One hierarchy follows all policies, so nothing compiles anew. The memory holds its numbers."""

    recipe: Recipe

    def first_memory(self) -> Any:
        return self.recipe.stored_numbers()

    def cost_in_sweeps(self, progress: Progress) -> int:
        return 100

    def solve(self, chain: Operator, policy: Any, task: Task, progress: Progress) -> tuple[Refined, Any, Any]:
        numbers = self.recipe.set_up(chain, progress.memory)
        solver = self.recipe.solver(chain, numbers)
        return (
            refine(chain, solver, task, CYCLES_PER_POLICY),
            solver.method,
            None if progress.memory is None else numbers,
        )
