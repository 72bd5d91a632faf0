"""Setting a solver up in the compiled form: a dense LU, or multigrid on a hierarchy from the host."""

from typing import Any

import numpy as np

from mgjax._jax.platforms import is_parallel
from mgjax._jax.pytree import astype, pytree, replaced, static
from mgjax._limits import check_memory
from mgjax._linear.solvers import Direct, Iterative, Solver
from mgjax._linear.status import Method
from mgjax._models.dynamics import Dynamics, Horizon
from mgjax._multigrid.building import following_hierarchy
from mgjax._multigrid.coarsest import invert
from mgjax._multigrid.hierarchy import Hierarchy
from mgjax._multigrid.loading import differ, load
from mgjax._multigrid.refresh import numbers_of, refresh, with_numbers
from mgjax._sparse.factors import DenseFactors
from mgjax._sparse.operators import Operator

# A dense solve is the fastest method up to SMALL_MODEL states. For a traced graph with no hierarchy it is the
# only method, and is allowed up to MAX_DENSE_SOLVE states.
SMALL_MODEL, MAX_DENSE_SOLVE = 1024, 4096


@pytree
class Recipe:
    """How a compiled program solves with a chain."""

    hierarchy: Hierarchy | None  # None for a dense LU
    horizon: Horizon = static()
    rescued: bool = static()  # whether the host takes over from a solver that stalls

    @classmethod
    def choose(cls, dynamics: Dynamics, hierarchy: Hierarchy | None, rescued: bool) -> "Recipe":
        """The hierarchy that was given, or a dense LU, or a hierarchy that is built now."""
        size, table = dynamics.num_states, dynamics.table
        # A dense LU cannot stall, so it is used on larger models when the host cannot take over.
        dense = size <= (SMALL_MODEL if rescued and not table.is_dense else MAX_DENSE_SOLVE)
        if hierarchy is not None or dense or (table.pattern is None and size <= MAX_DENSE_SOLVE):
            return cls(hierarchy, dynamics.horizon, rescued)
        if table.graph_to_coarsen() is None:
            raise ValueError(
                f"A model of {size:,} states whose graph is traced needs a hierarchy: the limit for a dense "
                f"solve is {MAX_DENSE_SOLVE:,}. Close over the model in place of passing it as an argument, "
                "or call build_hierarchy once, outside jit and vmap, and pass that."
            )
        return cls(following_hierarchy(dynamics, is_parallel(dynamics)), dynamics.horizon, rescued)

    @property
    def dtype(self) -> Any:
        normal_form = self.hierarchy is not None and (self.hierarchy.before or self.hierarchy.after)
        return np.float32 if self.horizon == Horizon.SHORT and not normal_form else np.float64

    def stored_numbers(self) -> Any:
        """The hierarchy's numbers if it follows the model, else None. A first `set_up` starts from them."""
        if self.hierarchy is None or not self.hierarchy.follows:
            return None
        return numbers_of(astype(self.hierarchy.levels, self.dtype))

    def set_up(self, operator: Operator, previous: Any = None) -> Any:
        """The numbers that `solver` needs. Index arrays are left out, so that a batch can share them."""
        if self.hierarchy is None:
            check_memory(
                24 * operator.size**2, f"A dense solve of {operator.size:,} states", "Pass a hierarchy"
            )
            # A tiny LU costs the same in float64, and then needs no second solve.
            return DenseFactors.of(operator, self.dtype if operator.size > 48 else np.float64)
        levels, model = astype((self.hierarchy.levels, operator), self.dtype)
        # Numbers that were stored in float32 lack the digits for which the cycle needs float64.
        widened = self.hierarchy.levels[0].operator.diagonal.dtype.itemsize < np.dtype(self.dtype).itemsize
        if not self.hierarchy.follows:
            return (
                model.weights.values,
                model.leak,
                model.diagonal,
                invert(levels[-1].operator, is_chain=False) if widened and levels[-1].inverse else None,
            )
        if previous is not None:
            levels = with_numbers(levels, previous)
        finest = load(levels[0].operator.weights.layout, model)
        return numbers_of(
            refresh(levels, finest, (widened and previous is None) or differ(levels[0].operator, finest))
        )

    def solver(self, operator: Operator, numbers: Any) -> Solver:
        if self.hierarchy is None:
            return Direct(numbers, Method.DENSE_LU)
        hierarchy, patience = astype(self.hierarchy, self.dtype), 3 if self.rescued else 20
        if hierarchy.follows:
            return Iterative(
                replaced(hierarchy, levels=tuple(with_numbers(hierarchy.levels, numbers))),
                None,
                patience,
                weighted=True,
            )
        *model, inverse = numbers
        if inverse is not None:
            hierarchy = replaced(
                hierarchy, levels=(*hierarchy.levels[:-1], replaced(hierarchy.levels[-1], inverse=inverse))
            )
        return Iterative(hierarchy, Operator(operator.weights.with_values(model[0]), *model[1:]), 20)
