"""A model's stored matrix. It stays in SciPy until JAX asks for it, and then crosses to the device once.

Rows are ordered action by action (row `a * S + s`), so that a maximum over actions is an elementwise one.
A chain is the case of one action.
"""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import jax.numpy as jnp
import numpy as np
import scipy.sparse as sp

from mgjax._jax.precise import Placement, Precise
from mgjax._jax.pytree import Stored, assemble, assign, is_traced, register
from mgjax._sparse.csr import row_indices
from mgjax._sparse.host import HostMatrix
from mgjax._sparse.layouts import Dense, Layout, scattered
from mgjax._sparse.matrices import Matrix, Merging
from mgjax._sparse.operators import AnyMatrix
from mgjax._sparse.packing import laid_out, locate, pack


class Pattern:
    """The concrete positions that a table's entries can take. The chains of all policies share one."""

    def __init__(self, make_typical: Callable[[], sp.csr_array], dense: Dense | None = None) -> None:
        self._make_typical, self._dense, self._placement = make_typical, dense, Placement()

    @classmethod
    def of_layout(cls, layout: Layout) -> "Pattern":
        """The pattern of a layout that is on the device already, with even chances."""
        if isinstance(layout, Dense):
            return cls(lambda: sp.csr_array(np.full(layout.shape, 1 / layout.shape[1])), layout)
        rows, columns = layout.coordinates(np)
        _, places = np.unique(rows.astype(np.int64) * layout.shape[1] + columns, return_index=True)
        pattern = cls(lambda: evenly(rows[places], columns[places], layout.shape))
        vars(pattern).update(_packed=(layout, places.astype(np.int32)), layout=layout)
        return pattern

    @cached_property
    def typical(self) -> sp.csr_array:
        """A matrix with an entry in every position, used for coarsening when the true numbers are traced."""
        return self._make_typical()

    @cached_property
    def _packed(self) -> tuple[Layout, np.ndarray]:
        return pack(self.typical)

    @cached_property
    def layout(self) -> Layout:
        return self._dense or self._placement.put(self._packed[0])

    def places(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """Where the layout keeps the entries at these positions. Padding gets the first place."""
        return locate(self.typical, self._packed[1], rows, columns, 0)

    def lay_out(self, matrix: sp.csr_array) -> np.ndarray:
        """The layout's values for a matrix that has entries in some of the positions."""
        if self._dense:
            size = matrix.shape[1]
            return matrix.toarray().reshape(-1, size, size).swapaxes(0, 1).ravel()
        own = matrix.indices is self.typical.indices
        places = self._packed[1] if own else self.places(row_indices(matrix), matrix.indices)
        return laid_out(self.layout.size, places, matrix.data)

    @cached_property
    def merged(self) -> "Pattern":
        """The pattern of every policy's chain. Its `typical` matrix is the uniform policy's chain."""

        def uniform() -> sp.csr_array:
            matrix = self.typical
            num_rows, size = matrix.shape
            positions = row_indices(matrix) % size, matrix.indices
            return sp.csr_array((matrix.data * (size / num_rows), positions), shape=(size, size))

        pattern = Pattern(uniform, self._dense and Dense((self._dense.shape[1],) * 2))
        pattern._placement = self._placement
        return pattern

    @cached_property
    def merging(self) -> Merging:
        if self._dense:
            return Merging(self.merged.layout, None)
        rows, columns = self._packed[0].coordinates(np)
        return Merging(
            self.merged.layout, self._placement.put(self.merged.places(rows % self.layout.shape[1], columns))
        )


def evenly(rows: np.ndarray, columns: np.ndarray, shape: tuple[int, int]) -> sp.csr_array:
    """The matrix that shares each row's chance evenly among these positions."""
    return sp.csr_array((1 / np.bincount(rows)[rows], (rows, columns)), shape=shape)


class Table(Stored):
    """A matrix in float64. Its leaves are `layout`, `values`, and for a decision process `merging`."""

    _matrix: HostMatrix | None = None
    _has_actions = False
    # If the positions are traced, this may return the pattern of a similar concrete model.
    similar: Callable[[], Pattern] | None = None

    @classmethod
    def on_pattern(
        cls, pattern: Pattern, contents: HostMatrix | Precise, has_actions: bool = False
    ) -> "Table":
        """From a matrix on the host, or from the values of the pattern's layout."""
        field = "_matrix" if isinstance(contents, HostMatrix) else "values"
        return assemble(cls, pattern=pattern, _has_actions=has_actions, **{field: contents})

    @classmethod
    def on_layout(cls, layout: Layout, values: Precise, has_actions: bool = False) -> "Table":
        """From a layout that is dense, or all overflow."""
        merging, size = None, layout.shape[1]
        if has_actions and isinstance(layout, Dense):
            merging = Merging(Dense((size, size)), None)
        elif has_actions:
            rows, columns = layout.coordinates(jnp)
            merging = Merging(scattered(rows % size, columns, (size, size)), None)
        return assemble(cls, layout=layout, values=values, merging=merging)

    @cached_property
    def pattern(self) -> Pattern | None:
        """None if the positions are traced."""
        if is_traced((self.layout, self.merging)):
            return None
        pattern = Pattern.of_layout(self.layout)
        if self.merging is not None:
            vars(pattern).update(merging=self.merging, merged=Pattern.of_layout(self.merging.layout))
        return pattern

    @cached_property
    def layout(self) -> Layout:
        return self._known_pattern.layout

    @cached_property
    def values(self) -> Precise:
        assert self._matrix is not None
        return Precise(self._known_pattern.lay_out(self._matrix.csr), self._known_pattern._placement)

    @cached_property
    def merging(self) -> Merging | None:
        return self._known_pattern.merging if self._has_actions else None

    @property
    def _known_pattern(self) -> Pattern:
        assert self.pattern is not None
        return self.pattern

    @property
    def shape(self) -> tuple[int, int]:
        return self.layout.shape

    def graph_to_coarsen(self) -> Pattern | None:
        """Its own pattern, or a similar one, or None."""
        return self.pattern or (self.similar() if self.similar else None)

    @property
    def is_dense(self) -> bool:
        return isinstance(self.layout if "layout" in vars(self) else self._known_pattern._dense, Dense)

    @property
    def on_device(self) -> Any:
        return [vars(self).get(name) for name in ("layout", "values", "merging")]

    def exact(self) -> AnyMatrix:
        if is_traced(self):
            return Matrix(self.layout, self.values.exact(), self.merging)
        if self._matrix is None:
            values = self.values.exact()
            self._matrix = HostMatrix(self.layout.to_scipy(np.where(np.isfinite(values), values, 0)))
        return self._matrix

    def working(self) -> Matrix:
        return Matrix(self.layout, self.values.working(), self.merging)

    def detached(self) -> "Table":
        """The table with its values detached. Concrete positions stay concrete."""
        return assemble(Table, **(vars(self) | {"values": self.values.detached()}))

    def holding(self, contents: HostMatrix | Precise) -> "Table":
        """Other numbers in the same positions."""
        if isinstance(contents, HostMatrix) or ("pattern" in vars(self) and self.pattern):
            return Table.on_pattern(self._known_pattern, contents)
        return assign(Table.on_layout(self.layout, contents), similar=self.similar)

    def chain_holding(self, contents: HostMatrix | Precise) -> "Table":
        """A policy's chain with these numbers."""
        if isinstance(contents, HostMatrix) or ("pattern" in vars(self) and self.pattern):
            return Table.on_pattern(self._known_pattern.merged, contents)
        assert self.merging is not None
        similar = self.similar
        return assign(
            Table.on_layout(self.merging.layout, contents), similar=similar and (lambda: similar().merged)
        )

    def filled(self) -> "Table":
        """The table with the same pytree leaves as a concrete one has."""
        return assemble(Table, layout=self.layout, values=self.values.filled(), merging=self.merging)


register(Table, ("layout", "values", "merging"))


def contents_of(matrix: AnyMatrix) -> Any:
    """What `precisely` should return for a matrix: on the device, its layout is known already."""
    return matrix if isinstance(matrix, HostMatrix) else matrix.values
