"""Building a hierarchy for a model."""

from collections.abc import Sequence
from typing import Any, Literal

import jax
import scipy.sparse as sp

from mgjax._coarsening import transfers
from mgjax._core.convert import as_csr, float_dtype
from mgjax._core.errors import is_traced
from mgjax._core.operators import Matrix
from mgjax._models.mrp import MRP
from mgjax._multigrid.assembly import default_levels, galerkin_levels
from mgjax._multigrid.cycles import Cycle
from mgjax._multigrid.hierarchy import Hierarchy
from mgjax._multigrid.smoothers import GaussSeidel, Jacobi, Smoother
from mgjax._planning.recurrence import closed_states
from mgjax._planning.system import host_chain

DEFAULT_CYCLE = Cycle("K", 3, 3)
MAX_LEVELS = 64
# Where the thesis's coarsenings stop if `max_levels` does not say.
CLASSICAL_COARSEST_SIZE = 16


def require_mrp(mrp: Any) -> None:
    if not isinstance(mrp, MRP):
        raise TypeError(f"Expected an MRP, not {type(mrp).__name__}. For an MDP, pass mdp.under(policy).")


def build_hierarchy(
    mrp: MRP,
    coarsening: transfers.Coarsening | Sequence[Any] | None = None,
    *,
    max_levels: int | None = None,
    smoother: Smoother | None = None,
    cycle: Cycle | None = None,
    form: Literal["direct", "least-squares", "kaczmarz"] = "direct",
) -> Hierarchy:
    """Coarsen I - γP, once, on the host.

    The default hierarchy follows the model: `evaluate` recomputes its numbers on the device, so it
    serves any policy, discount or probabilities on the same graph. The others keep their numbers.

    Args:
        mrp: a concrete model. For an MDP, take the chain of the uniform policy.
        coarsening: None for the default (exact elimination and occupancy-weighted aggregation),
            `RugeStuben()`, `StrictAggregation()`, or a sequence of interpolators [fine, coarse].
        max_levels: counts the finest.
        smoother: `Jacobi()` by default, and `GaussSeidel()` with another coarsening.
        cycle: `Cycle("K", 3, 3)` by default, and `Cycle("V", 1, 1)` with another coarsening.
        form: coarsen A, AᵀA or AAᵀ, as in section 4.1.4 of Ziv (2004).
    """
    require_mrp(mrp)
    if is_traced(mrp):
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
    chain, dtype = host_chain(mrp, closed_states(mrp), keep_zeros=coarsening is None), float_dtype()
    with jax.core.eval_context():
        if coarsening is None:
            levels = default_levels(
                chain, max_levels or MAX_LEVELS, smoother or Jacobi(), dtype, reusable=True
            )
            return jax.device_put(Hierarchy(levels, schedule=cycle or DEFAULT_CYCLE, follows=True))

        coarsest_size = CLASSICAL_COARSEST_SIZE if max_levels is None and callable(coarsening) else 1
        if not callable(coarsening):
            coarsening = transfers.given(
                [as_csr(part, f"interpolators[{k}]") for k, part in enumerate(coarsening)]
            )
        matrix, sides = chain.to_matrix(), {}
        if form != "direct":
            side = "before" if form == "least-squares" else "after"
            sides[side] = Matrix.from_scipy(matrix.T, dtype)
            matrix = sp.csr_array(matrix.T @ matrix if side == "before" else matrix @ matrix.T)
        smoother = smoother or GaussSeidel()
        levels = galerkin_levels(matrix, coarsening, max_levels or MAX_LEVELS, coarsest_size, smoother, dtype)
        return jax.device_put(Hierarchy(levels, sides.get("before"), sides.get("after"), cycle or Cycle()))


def disposable_hierarchy(mrp: MRP, closed: Any, dtype: Any) -> Hierarchy:
    """The default hierarchy without what transposing and refreshing it would need."""
    levels = default_levels(host_chain(mrp, closed, dtype=dtype), MAX_LEVELS, Jacobi(), dtype, reusable=False)
    return Hierarchy(levels, schedule=DEFAULT_CYCLE)
