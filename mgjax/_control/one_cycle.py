"""Algorithm 4.3 of Ziv (2004): a new hierarchy for each greedy policy, and one cycle of it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from mgjax._control.bellman import Bellman
from mgjax._control.driver import Progress, Step
from mgjax._jax.programs import in_float64
from mgjax._linear.status import Method
from mgjax._models.mrp import MRP
from mgjax._multigrid.hierarchy import Hierarchy, precondition
from mgjax._sparse.sums import add_to_pair


@dataclass(frozen=True)
class OneCycle:
    build: Callable[[MRP], Hierarchy]
    chain_of: Callable[[np.ndarray], MRP]

    def step(self, bellman: Bellman, progress: Progress, budget: Any) -> Step:
        backup = progress.backup
        hierarchy = self.build(self.chain_of(backup.policy.T))
        correction = np.asarray(in_float64(precondition, hierarchy, backup.residual))
        return Step(add_to_pair(backup.value, correction), backup.policy, 1, Method.MULTIGRID, None)
