"""One level of a hierarchy, and its transpose."""

import jax
import jax.numpy as jnp

from mgjax._core.layout import Padded, take
from mgjax._core.operators import Matrix, Operator
from mgjax._core.pytree import Leaf, pytree, replaced, static
from mgjax._multigrid.smoothers import FineRelaxation, Relaxation


@pytree
class Reversal:
    """The layout of a level's transpose, so that products with it are gathers too."""

    layout: Padded
    sources: jax.Array  # each entry's place in the level's weights; one past the end for padding
    relax: Relaxation

    def transpose(self, operator: Operator) -> Operator:
        weights = take(jnp.append(operator.weights, 0), self.sources)
        inflow = self.layout.sum_rows(lambda weight, *_: weight, weights)
        return Operator(self.layout, weights, operator.diagonal - inflow, operator.diagonal)


@pytree
class Galerkin:
    """Where this level's weights land among the next level's; one past the end if nowhere.

    On an elimination level, the two-step paths through removed states follow the entries.
    """

    places: Leaf
    first_steps: Leaf | None = None
    second_steps: Leaf | None = None


@pytree
class Level:
    operator: Operator
    relax: Relaxation
    restrictor: Matrix | None = None
    interpolator: Matrix | None = None
    inverse: jax.Array | None = None  # on the coarsest level, if that is solved directly
    occupancy: jax.Array | None = None  # weights the K-cycle's inner product
    reversal: Reversal | None = None
    galerkin: Galerkin | None = None
    nonzeros: int = static(default=0)
    transfer_nonzeros: int = static(default=0)  # of the restrictor and the interpolator together

    @property
    def eliminates(self) -> bool:
        return isinstance(self.relax, FineRelaxation)

    def transposed(self) -> "Level":
        assert self.reversal is not None
        return replaced(
            self,
            operator=self.reversal.transpose(self.operator),
            relax=self.reversal.relax,
            restrictor=None if self.interpolator is None else self.interpolator.T,
            interpolator=None if self.restrictor is None else self.restrictor.T,
            inverse=None if self.inverse is None else self.inverse.T,
            occupancy=None if self.occupancy is None else 1 / self.occupancy,
            reversal=None,
        )
