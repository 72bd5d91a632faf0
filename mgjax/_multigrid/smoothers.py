"""Smoothers: each approximates A⁻¹, and a sweep is v ← v + smoother(A, b - Av).

A smoother has one method, `prepare(layout, coarse)`, which runs on the host for each level. It
returns a pytree that is called as `relax(operator, residual)`. That reads its numbers from the
operator, so it stays right when the hierarchy follows a changing model.
"""

from dataclasses import dataclass
from typing import Literal, Protocol

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse as sp
from jax import lax

from mgjax._coarsening.independent import colour
from mgjax._jax.pytree import Leaf, pytree, static
from mgjax._sparse.layouts import Layout, take
from mgjax._sparse.operators import Operator


class Relaxation(Protocol):
    def __call__(self, operator: Operator, residual: jax.Array) -> jax.Array: ...


class Smoother(Protocol):
    def prepare(self, layout: Layout, coarse: np.ndarray | None) -> Relaxation: ...


@pytree
class Richardson:
    """v ← v + weight·(b - Av). On I - γP with weight 1 this is value iteration.

    Examples:
        >>> print(mg.iterate(mg.MRP([[1]], [1], 0.5), mg.Richardson(), 1).value)
        [1.]
    """

    weight: float = static(default=1.0)

    def prepare(self, layout: Layout, coarse: np.ndarray | None) -> Relaxation:
        return self

    def __call__(self, operator: Operator, residual: jax.Array) -> jax.Array:
        return self.weight * residual


@pytree
class Jacobi:
    """v ← v + weight·D⁻¹(b - Av), where D is the diagonal of A.

    Examples:
        >>> print(mg.iterate(mg.MRP([[1]], [1], 0.5), mg.Jacobi(0.5), 1).value)
        [1.]
    """

    weight: float = static(default=0.8)

    def prepare(self, layout: Layout, coarse: np.ndarray | None) -> Relaxation:
        return self

    def __call__(self, operator: Operator, residual: jax.Array) -> jax.Array:
        return self.weight * residual / operator.diagonal


@dataclass(frozen=True)
class GaussSeidel:
    """Solve each state's equation in turn, with the newest values of the others.

    Args:
        order: "index"; "coarse-fine", the C-points and then the F-points, as in Ziv (2004); or
            "coloured", where states that are not neighbours move together. Only "coloured" is
            parallel, so choose it on a GPU.

    Examples:
        >>> chain = mg.MRP([[1, 0], [1, 0]], [1, 0], 0.5)
        >>> print(mg.iterate(chain, mg.GaussSeidel("index"), 1).value)
        [2. 1.]
    """

    order: Literal["index", "coarse-fine", "coloured"] = "coarse-fine"

    def __post_init__(self) -> None:
        if self.order not in ("index", "coarse-fine", "coloured"):
            raise ValueError(f"order must be 'index', 'coarse-fine' or 'coloured', not {self.order!r}.")

    def prepare(self, layout: Layout, coarse: np.ndarray | None) -> Relaxation:
        rows, columns = layout.coordinates(np)
        if self.order == "coloured":
            edges = rows[rows != columns], columns[rows != columns]
            colours = colour(sp.csr_array((np.ones(edges[0].size, bool), edges), shape=layout.shape))
            return _ByColour(colours, int(colours.max()) + 1)
        turn = np.arange(layout.shape[0])
        if self.order == "coarse-fine" and coarse is not None:
            turn += turn.size * ~coarse
        earlier = np.flatnonzero(turn[columns] < turn[rows])
        places = earlier[np.argsort(turn[rows[earlier]], kind="stable")].astype(np.int32)
        return _Substitution(places, rows[places], columns[places])


@pytree
class _Substitution:
    """Forward substitution, one entry per step, because on the CPU only a tiny loop body runs natively."""

    places: Leaf
    rows: Leaf
    columns: Leaf

    def __call__(self, operator: Operator, residual: jax.Array) -> jax.Array:
        def step(correction: jax.Array, entry: tuple[jax.Array, ...]) -> tuple[jax.Array, None]:
            row, column, factor = entry
            own, other = (
                lax.dynamic_slice(correction, (i,), (1,), allow_negative_indices=False) for i in (row, column)
            )
            return lax.dynamic_update_slice(
                correction, own + factor * other, (row,), allow_negative_indices=False
            ), None

        factors = take(operator.weights.values, self.places) / take(operator.diagonal, self.rows)
        return lax.scan(step, residual / operator.diagonal, (self.rows, self.columns, factors))[0]


@pytree
class _ByColour:
    colours: Leaf
    num_colours: int = static()

    def __call__(self, operator: Operator, residual: jax.Array) -> jax.Array:
        def step(turn: jax.Array, correction: jax.Array) -> jax.Array:
            return jnp.where(
                self.colours == turn, (residual - operator @ correction) / operator.diagonal, correction
            )

        return lax.fori_loop(0, self.num_colours, step, jnp.zeros_like(residual))


@pytree
class FineRelaxation:
    """Solve the equations of an independent set of states. The cycle uses this to eliminate them."""

    fine: Leaf

    def __call__(self, operator: Operator, residual: jax.Array) -> jax.Array:
        return self.fine * residual / operator.diagonal
