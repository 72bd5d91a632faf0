"""Building a hierarchy for a model."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
import scipy.sparse as sp

from mgjax._coarsening import transfers
from mgjax._coarsening.default import PLACEHOLDER, Plan
from mgjax._graphs.reachability import closed_states
from mgjax._jax.platforms import is_parallel
from mgjax._jax.precise import exact
from mgjax._jax.programs import float_dtype, on_host, put
from mgjax._jax.pytree import is_traced
from mgjax._models.checks import INVALID_MODEL
from mgjax._models.dynamics import Dynamics, Horizon
from mgjax._models.mrp import MRP, require_mrp
from mgjax._multigrid.assembly import default_levels, galerkin_levels
from mgjax._multigrid.cycles import Cycle
from mgjax._multigrid.hierarchy import Hierarchy
from mgjax._multigrid.placing import pack_default, pack_fixed
from mgjax._multigrid.refresh import refresh
from mgjax._multigrid.smoothers import GaussSeidel, Jacobi, Smoother
from mgjax._sparse.convert import as_csr
from mgjax._sparse.csr import with_data
from mgjax._sparse.host import HostMatrix
from mgjax._sparse.matrices import Matrix
from mgjax._sparse.operators import Operator

DEFAULT_CYCLE = Cycle("K", 2, 4)
# Each level costs compilation, so a hierarchy for the device has few.
DEVICE_PLAN = Plan(coarsest_size=64, least_eliminated=0.2, reduction=2.2, reusable=True)
LARGE_MODEL = 30_000
# On a GPU a dense inverse of this size is one kernel, and quicker than the launches of another level.
GPU_COARSEST_SIZE = 4096
# Where the thesis's coarsenings stop if `max_levels` does not say.
CLASSICAL_COARSEST_SIZE = 16
# The leak that coarsening assumes when the discount is traced.
TYPICAL_LEAK = 1e-4


def build_hierarchy(
    mrp: MRP,
    coarsening: transfers.Coarsening | Sequence[Any] | None = None,
    *,
    max_levels: int | None = None,
    smoother: Smoother | None = None,
    cycle: Cycle | None = None,
    form: Literal["direct", "least-squares", "kaczmarz"] = "direct",
    platform: Literal["cpu", "gpu"] | None = None,
) -> Hierarchy:
    """Coarsen I - γP, once, on the host.

    The default hierarchy follows the model: `evaluate` recomputes its numbers, so it
    serves any policy, discount or probabilities on the same graph. The others keep their numbers.

    Args:
        mrp: a concrete model. For an MDP, take the chain of the uniform policy.
        coarsening: None for the default (exact elimination and occupancy-weighted aggregation),
            `RugeStuben()`, `StrictAggregation()`, or a sequence of interpolators [fine, coarse].
        max_levels: counts the finest.
        smoother: `Jacobi()` by default, and `GaussSeidel()` with another coarsening.
        cycle: `Cycle("K", 2, 4)` by default, and `Cycle("V", 1, 1)` with another coarsening.
        form: coarsen A, AᵀA or AAᵀ, as in section 4.1.4 of Ziv (2004).
        platform: what to shape it for; by default, where the model is. One for a GPU has fewer levels,
            and its cycle launches few kernels. Either runs anywhere.

    Returns:
        A `Hierarchy`, to pass to a solver.

    Examples:
        >>> mg.build_hierarchy(problems.grid_walk(20)).num_states
        400
    """
    require_mrp(mrp)
    if is_traced(mrp.dynamics):
        raise ValueError("build_hierarchy needs a concrete model. Call it once, outside jit, grad and vmap.")
    if isinstance(coarsening, type | str) or len(getattr(coarsening, "shape", ())) == 2:
        raise TypeError("coarsening must be an instance such as RugeStuben(), or a list of interpolators.")
    if max_levels is not None and max_levels < 1:
        raise ValueError(f"max_levels must be at least 1, not {max_levels}.")
    if form not in ("direct", "least-squares", "kaczmarz"):
        raise ValueError(f"form must be 'direct', 'least-squares' or 'kaczmarz', not {form!r}.")
    if coarsening is None and form != "direct":
        raise ValueError(
            f"form={form!r} gives no chain to aggregate. Choose a coarsening, such as RugeStuben()."
        )
    if platform not in (None, "cpu", "gpu", "cuda", "rocm", "tpu"):
        raise ValueError(f"platform must be 'cpu' or 'gpu', not {platform!r}.")
    parallel = is_parallel(mrp) if platform is None else platform != "cpu"
    coarsest_size = CLASSICAL_COARSEST_SIZE if max_levels is None and callable(coarsening) else 1
    max_levels = max_levels or DEVICE_PLAN.max_levels
    if coarsening is None:
        return put(
            following_hierarchy(
                mrp.dynamics, parallel, max_levels, smoother or Jacobi(), cycle or DEFAULT_CYCLE
            )
        )

    if not callable(coarsening):
        coarsening = transfers.given(
            [as_csr(part, f"interpolators[{k}]") for k, part in enumerate(coarsening)]
        )
    matrix, dtype, sides = _own_operator(mrp.dynamics).to_scipy(), float_dtype(), {}
    if form != "direct":
        side = "before" if form == "least-squares" else "after"
        sides[side] = Matrix.from_scipy(matrix.T, dtype)
        matrix = sp.csr_array(matrix.T @ matrix if side == "before" else matrix @ matrix.T)
    levels = list(galerkin_levels(matrix, coarsening, max_levels, coarsest_size))
    packed = pack_fixed(levels, smoother or GaussSeidel(), dtype, parallel)
    return put(Hierarchy(packed, sides.get("before"), sides.get("after"), cycle or Cycle()))


def following_hierarchy(
    dynamics: Dynamics,
    parallel: bool,
    max_levels: int = DEVICE_PLAN.max_levels,
    smoother: Smoother = Jacobi(),  # noqa: B008
    cycle: Cycle = DEFAULT_CYCLE,
) -> Hierarchy:
    """The default hierarchy, still on the host, for a model whose graph is concrete.

    If its numbers are traced, or it has actions, the hierarchy is that of typical numbers on the same graph.
    """
    pattern, has_actions = dynamics.table.graph_to_coarsen(), len(dynamics.termination.shape) == 2
    typical = (pattern.merged if has_actions else pattern).typical
    if is_traced(dynamics) or has_actions:
        complement = TYPICAL_LEAK if is_traced(dynamics.complement) else dynamics.complement.exact()
        leak = np.maximum(
            complement + np.maximum(1 - HostMatrix(typical).row_sums(), 0), 1 / Horizon.LONG.value
        )
        weights = typical
    else:
        own = _own_operator(dynamics)
        weights, leak = own.weights.to_scipy(), own.leak
    positions = with_data(typical, np.full(typical.nnz, PLACEHOLDER))
    operator = Operator.from_weights(HostMatrix(weights + positions).without_loops(), leak)
    # A large model gains more from having fewer levels than it loses by larger aggregates and inverses.
    coarsest_size = int(
        np.clip(2 ** (operator.size // 320).bit_length() // 2, DEVICE_PLAN.coarsest_size, 512)
    )
    plan = dataclasses.replace(DEVICE_PLAN, max_levels=max_levels, coarsest_size=coarsest_size)
    if parallel:
        coarsest_size = int(np.clip(operator.size // 32, 256, GPU_COARSEST_SIZE))
        plan = dataclasses.replace(
            plan, coarsest_size=coarsest_size, reduction=3.0, late_reduction=4.0, least_eliminated=0.4
        )
    elif operator.size > LARGE_MODEL:
        plan = dataclasses.replace(plan, reduction=4.0, least_eliminated=0.4)
    levels = on_host(default_levels, operator, plan)
    levels = on_host(refresh, levels, operator) if len(levels) > 1 else levels
    return Hierarchy(pack_default(levels, smoother, float_dtype(), parallel), schedule=cycle, follows=True)


def _own_operator(dynamics: Dynamics) -> Operator:
    """I - γP on the host, with the rows of I for closed states."""
    dynamics = exact(dynamics)
    operator = dynamics.operator()
    if not operator.is_valid():
        raise ValueError(INVALID_MODEL)
    closed = closed_states(operator)
    return dynamics.operator(closed) if closed.any() else operator
