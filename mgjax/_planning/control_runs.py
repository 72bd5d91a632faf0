"""One control method run to its goal: in a compiled loop if traced, and from the host if not."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mgjax._core.compiling import jit_by_size
from mgjax._core.errors import is_traced
from mgjax._core.operators import sup_norm
from mgjax._models.mdp import MDP
from mgjax._models.process import Horizon
from mgjax._multigrid.hierarchy import Hierarchy
from mgjax._planning import control_methods as methods
from mgjax._planning import control_steps as steps
from mgjax._planning.control_methods import Method, Progress
from mgjax._planning.end_components import EndlessError
from mgjax._planning.evaluation import takes_dense_solve
from mgjax._planning.goal import MARGIN, Goal, working_tolerance
from mgjax._planning.residual import Pair
from mgjax._planning.solve import Answer, round_answer
from mgjax._planning.system import INVALID_MODEL
from mgjax._planning.undiscounted import Undiscounted


def _tolerance(table: steps.Table, rtol: Any) -> Callable[[steps.Point], Any]:
    """With a leak of at least 1 - γ in every row, the error is at most the residual over that."""
    leak = table.least_leak if is_traced(table) else np.float64(table.least_leak)
    return lambda point: rtol * leak * point.size


@jit_by_size
def _conclude(value: Pair, policy: jax.Array, bound: jax.Array, rtol: jax.Array) -> tuple[Answer, jax.Array]:
    bound = jnp.where(bound >= 0, MARGIN * bound, jnp.inf)
    answer = round_answer(value, bound, sup_norm, rtol)
    return answer, policy.T.astype(jnp.int32 if policy.ndim == 1 else rtol.dtype)


def run_traced(method: Method, mdp: MDP, temperature: Any, hierarchy: Hierarchy | None, goal: Goal) -> Any:
    table = steps.tabulate(mdp, temperature)
    progress = methods.start(table, hierarchy)
    limit = jnp.where(table.least_leak > 0, goal.max_cycles, 0)
    point, iterations, _ = methods.iterate(
        method, table, progress, _tolerance(table, working_tolerance(goal.rtol)), limit
    )
    answer, policy = _conclude(point.value, point.policy, point.excess / table.least_leak, goal.rtol)
    return answer, policy, iterations, table.least_leak.astype(goal.rtol.dtype)


def run_concrete(
    method: Method,
    mdp: MDP,
    temperature: Any,
    hierarchy: Hierarchy | None,
    goal: Goal,
    watch: Callable[[Progress], None] | None,
    stride: int,
    throw: bool,
) -> Any:
    table, rtol = steps.tabulate(mdp, temperature), working_tolerance(goal.rtol)
    leak, newton = np.float64(table.least_leak), isinstance(method, methods.Newton)
    if not leak >= 0:
        raise ValueError(INVALID_MODEL)
    if leak >= 0.5 / Horizon.LONG.value:
        if isinstance(method, methods.Newton):
            method = methods.Adaptive(method, trying=not (method.exact or takes_dense_solve(mdp)))
        progress = methods.start(table, hierarchy)
        point, iterations, _ = methods.iterate(
            method, table, progress, _tolerance(table, rtol), goal.max_cycles, watch, stride
        )
        value, policy, bound = point.value, point.policy, point.excess / leak
    else:
        try:
            search = Undiscounted(
                temperature, None if newton else method, rtol, int(goal.max_cycles), watch, stride
            )
            value, policy, bound, iterations = search.solve(table.mdp, hierarchy)
        except EndlessError as error:
            if throw:
                raise RuntimeError(str(error)) from None
            point = methods.start(table, None).point
            value, policy, bound, iterations = point.value, point.policy, np.inf, 0
    answer, policy = _conclude(value, policy, np.float64(bound), goal.rtol)
    return answer, policy, jax.device_put(np.int32(iterations)), 1.0
