"""One level of a hierarchy, on the host or on the device, and its transpose."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from mgjax._coarsening.chain import Chain
from mgjax._coarsening.default import aggregate
from mgjax._coarsening.elimination import eliminate
from mgjax._jax.forms import ratio
from mgjax._jax.pytree import Leaf, pytree, replaced, static
from mgjax._multigrid.smoothers import FineRelaxation, Relaxation
from mgjax._sparse.host import HostMatrix
from mgjax._sparse.layouts import Padded, sum_into, take
from mgjax._sparse.matrices import Matrix
from mgjax._sparse.operators import Operator


@pytree
class Reversal:
    """The layout of a level's transpose on the device, so that products with it are gathers too."""

    layout: Padded
    sources: Leaf  # each entry's place in the level's weights; one past the end for padding
    relax: Relaxation


@pytree
class Galerkin:
    """For each weight on the device, the index of the coarse weight that it adds to; past the end if none.

    On an elimination level, `places` goes on to list the two-step paths through removed states.
    """

    places: Leaf
    first_steps: Leaf = None
    second_steps: Leaf = None


@pytree
class Level:
    operator: Operator
    relax: Relaxation
    restrictor: Any = None
    interpolator: Any = None
    inverse: Any = None  # on the coarsest level, if that is solved directly: it has `@` and `T`
    occupancy: Leaf = None  # weights the K-cycle's inner product
    reversal: Reversal | None = None
    galerkin: Galerkin | None = None
    counts: Leaf = None  # the states, the nonzeros and the transfers' nonzeros, without padding
    twice: bool | None = static(default=None)  # whether a K-cycle visits the next level twice, if decided
    unrolled: bool = static(default=False)  # whether its sweeps and visits are written out, as a GPU wants

    @property
    def eliminates(self) -> bool:
        return isinstance(self.relax, FineRelaxation)

    @property
    def work(self) -> int:
        """The entries that a product reads."""
        return self.operator.weights.size + self.operator.size

    def reversed(self, operator: Operator) -> Operator:
        """The transpose of an operator that has this level's positions."""
        if self.reversal is None:
            return operator.T
        weights = Matrix(
            self.reversal.layout, take(jnp.append(operator.weights.values, 0), self.reversal.sources)
        )
        return Operator(weights, operator.diagonal - weights.row_sums(), operator.diagonal)

    def transposed(self) -> "Level":
        # An elimination's transfers are each other's transposes already.
        swaps = self.restrictor is not None and not self.eliminates
        return replaced(
            self,
            operator=self.reversed(self.operator),
            relax=self.relax if self.reversal is None else self.reversal.relax,
            restrictor=self.interpolator.T if swaps else self.restrictor,
            interpolator=self.restrictor.T if swaps else self.interpolator,
            inverse=None if self.inverse is None else self.inverse.T,
            occupancy=None if self.occupancy is None else ratio(1, self.occupancy),
            reversal=None,
            galerkin=None,
        )

    def coarse_weights(self, operator: Operator, shares: Any, coarser: "Level") -> Matrix | HostMatrix:
        """The weights of the next level for `operator`. `shares` is None on an elimination level."""
        weights = operator.weights
        if isinstance(weights, HostMatrix):
            chain = Chain(weights.csr, operator.leak, operator.leak)
            if isinstance(self.relax, FineRelaxation):
                return HostMatrix(eliminate(chain, self.relax.fine).weights)
            total = np.empty(self.interpolator.shape[1])
            return HostMatrix(aggregate(chain, self.interpolator.csr.indices, shares, total).weights)
        assert self.galerkin is not None
        if shares is None:
            first = weights.map(lambda weight, _, at_column: weight / at_column(operator.diagonal)).values
            detours = take(first, self.galerkin.first_steps) * take(
                weights.values, self.galerkin.second_steps
            )
            flows = jnp.concatenate([weights.values, detours])
        else:
            flows = weights.map(lambda weight, at_row, _: weight * at_row(shares)).values
        coarse = coarser.operator.weights
        return coarse.with_values(sum_into(coarse.size, self.galerkin.places, flows))
