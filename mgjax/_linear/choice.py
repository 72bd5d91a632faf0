"""Which solvers to try on the host, from the structure of the chain.

Costs are rough times in nanoseconds on one core. Only their ratios matter, to within a factor of two.
"""

from collections.abc import Iterator
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp

from mgjax._coarsening.default import Plan
from mgjax._coarsening.fill import sparse_lu_cost
from mgjax._coarsening.mixing import spreads_like_a_tree
from mgjax._jax.pytree import astype, replaced
from mgjax._linear.elimination import Elimination
from mgjax._linear.solvers import RESTART, Direct, Iterative, Solver
from mgjax._linear.status import Method
from mgjax._models.dynamics import Horizon
from mgjax._multigrid.assembly import aggregating, default_levels
from mgjax._multigrid.building import DEFAULT_CYCLE
from mgjax._multigrid.hierarchy import Hierarchy
from mgjax._multigrid.level import Level
from mgjax._multigrid.placing import unpack_default
from mgjax._multigrid.refresh import refresh
from mgjax._multigrid.smoothers import Jacobi
from mgjax._sparse.csr import selection, with_data
from mgjax._sparse.factors import BandFactors, DenseFactors, SparseFactors
from mgjax._sparse.host import HostMatrix
from mgjax._sparse.operators import Operator
from mgjax._sparse.products import sample_entries

# A coarser level would cost more in Python's overhead than the sparse LU that it saves.
HOST_PLAN = Plan(coarsest_size=2500, least_eliminated=0.2, reduction=3.0, reusable=False)
# Where every state leaks this share of its diagonal, sweeps finish before a hierarchy could be built.
SHORT_HORIZON = 0.03
# Once multigrid has stalled, a sparse LU is tried if its estimated cost is at most this.
MAX_LU_COST = 1e11
# A chain that seldom ends makes a correction far rougher than its residual. Krylov's method then needs
# this many steps before it gains at all.
LONG_RESTART = 30
# SuperLU reserves 30 places for each entry, and counts them in 32 bits.
MAX_LU_ENTRIES = 2**31 // 40
# The numbers in the factors of a banded LU, which take 8 bytes each.
MAX_BAND = 2**28
# Past this size a sparse LU seldom beats multigrid, so its cost is estimated only if multigrid is slow.
LU_SIZE = 30_000
# Values span many orders of magnitude if the first bound is too coarse for this share of the states.
WIDE = 0.4


class Experience(NamedTuple):
    """The method that solved a similar chain, such as the last policy's."""

    method: Method
    occupancy: np.ndarray | None  # set only if multigrid needed the true occupancy

    @classmethod
    def of(cls, solver: Any) -> "Experience":
        refreshed = solver.method == Method.MULTIGRID and solver.weighted
        return cls(solver.method, solver.hierarchy.levels[0].occupancy if refreshed else None)


class Structure:
    """What each method would cost. Each estimate is made only when it is asked for."""

    def __init__(self, operator: Operator, reused: bool = False) -> None:
        self.operator, self.graph, self.size = operator, operator.weights.to_scipy(), operator.size
        self.krylov_cost = 1.5e6 + 50 * self.graph.nnz + 100 * self.size
        self.multigrid_cost = 7e6 + 200 * self.graph.nnz + 900 * self.size
        self.wide, self.reused = False, reused  # `reused`: one set-up will serve several hard solves
        self.dense_cost = 0.03 * self.size**3 + 10 * self.size**2

    @cached_property
    def sample(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        return sample_entries(self.graph, 200)

    def _band_cost(self, jumps: np.ndarray) -> tuple[float, int, int]:
        behind, ahead = -int(jumps.min(initial=-1)), int(jumps.max(initial=1))
        if self.size * (behind + 2 * ahead) > MAX_BAND:
            return np.inf, behind, ahead
        return self.size * (0.15 * behind * ahead + 8 * (behind + 2 * ahead)), behind, ahead

    @cached_property
    def band(self) -> tuple[float, int, int]:
        """The cost of a banded LU, and how far a move can go backwards and forwards in the states' order.

        A sample of the entries rules out most chains, which saves reading all of them.
        """
        sampled = self._band_cost(self.sample[1] - self.sample[0])
        return (
            sampled
            if sampled[0] > self.multigrid_cost
            else self._band_cost(self.graph.indices - self.operator.weights.rows)
        )

    @cached_property
    def components(self) -> tuple[float, np.ndarray | None]:
        """The cost of an LU that takes the strongly connected components in order, and that order.

        SciPy numbers them so that moves lead to lower numbers. Then a row fills in only within the
        components that it enters.
        """
        if self.graph.nnz + self.size > MAX_LU_ENTRIES:
            return np.inf, None
        labels = self.operator.weights.components
        sizes = np.bincount(labels).astype(float)
        if sizes.size == 1 or sizes.max() ** 2 > self.multigrid_cost:
            return np.inf, None
        targets = labels.take(self.graph.indices)
        if (targets > labels.take(self.operator.weights.rows)).any():
            return np.inf, None
        fill = sizes @ np.bincount(targets, minlength=sizes.size)
        return 250 * self.size + 10 * self.graph.nnz + 3 * fill, selection(
            labels, np.ones(self.size, bool), sizes.size
        ).tocsc().indices

    @cached_property
    def sparse_cost(self) -> float:
        if self.graph.nnz + self.size > MAX_LU_ENTRIES:
            return np.inf
        if self.operator.weights.longest_row <= 1:  # a deterministic chain fills in almost nothing
            return 400 * self.size
        return sparse_lu_cost(self.graph)

    def prefers_lu(self, unproved: float) -> bool:
        """Whether a sparse LU beats more cycles, when this share of the states is too small for the bound.

        Multigrid needs some cycles for each order of magnitude that the values span. An LU does not.
        """
        self.wide = unproved > WIDE and self.has_fair_lu
        return self.wide

    @property
    def has_fair_lu(self) -> bool:
        """Whether a sparse LU costs no more than a few solves by multigrid."""
        return self.sparse_cost <= 4 * self.multigrid_cost

    @cached_property
    def relaxes_fast(self) -> bool:
        """Whether the horizon is short, or the chain may mix fast by spreading out or by gathering."""
        operator, (rows, columns, weights) = self.operator, self.sample
        if (operator.leak >= SHORT_HORIZON * operator.diagonal).all():
            return True
        shares, (_, targets, visits) = (
            weights / operator.diagonal.take(rows),
            np.unique(columns, return_inverse=True, return_counts=True),
        )
        return shares[visits.take(targets) > 8].sum() > SHORT_HORIZON * shares.sum() or spreads_like_a_tree(
            self.graph
        )


def candidates(
    structure: Structure, given: Hierarchy | None = None, like: Experience | None = None
) -> Iterator[Solver]:
    """Solvers for a chain, the likeliest to be fastest first. Each is set up only when it is reached."""
    operator = structure.operator
    if given is not None and _covers(given, structure.graph):
        yield replaced(
            _iterative(refresh(unpack_default(given.levels), _for_cycles(operator)), 3, given.schedule),
            weighted=True,
        )
    yield from _own_candidates(structure, like)
    if (factors := Elimination.of(operator)) is not None:
        yield Direct(factors, Method.ELIMINATION)


def _own_candidates(structure: Structure, like: Experience | None) -> Iterator[Solver]:
    """The solvers that need no given hierarchy.

    The list ends at its first LU. If an LU fails, the horizon is too long for any residual to prove the
    answer, so another of these solvers would fail too.
    """
    operator = structure.operator
    if (direct := _by_shape(structure, structure.krylov_cost)) is not None:
        yield direct
        return
    if (like is None or like.method == Method.KRYLOV) and structure.relaxes_fast:
        yield _krylov(_for_cycles(operator))
    if (direct := _by_graph(structure, structure.multigrid_cost)) is not None:
        yield direct
        return
    if (like is None or like.method != Method.SPARSE_LU) and not (structure.reused and structure.has_fair_lu):
        for solver in _multigrid(structure, like):
            yield solver
            if structure.wide:
                break
    if structure.sparse_cost <= MAX_LU_COST:
        yield Direct(SparseFactors.of(operator), Method.SPARSE_LU)
    else:
        yield replaced(
            _iterative(refresh(default_levels(operator, HOST_PLAN), operator), 10),
            restart=LONG_RESTART,
            weighted=True,
        )


def _multigrid(structure: Structure, like: Experience | None) -> Iterator[Solver]:
    """Multigrid solvers, from the cheapest to the most robust.

    The first estimates the occupancy by a few sweeps. The later ones use the true occupancy, which a chain
    needs if its flows collide or it has regions that are hard to leave.
    """
    operator = structure.operator
    finest, occupancy = _for_cycles(operator), None if like is None else like.occupancy
    levels = default_levels(finest, HOST_PLAN, occupancy)
    if occupancy is None and not structure.reused:
        exact = levels[-1].inverse is not None and all(level.eliminates for level in levels[:-1])
        yield _iterative(levels, 2) if exact else replaced(_iterative(levels, 1), pace=0.02)
        if structure.size <= LU_SIZE and structure.sparse_cost <= 2 * structure.multigrid_cost:
            return
    levels = refresh(levels, finest)
    yield replaced(
        _iterative(levels, 2), pace=0.02, weighted=True, restart=LONG_RESTART if structure.reused else RESTART
    )
    if structure.sparse_cost > 5 * structure.multigrid_cost:
        # The aggregates or the float32 cycles may be at fault, so coarsen again in float64. An LU would be
        # slow, so this solver may gain more slowly before it counts as stalled.
        yield replaced(
            _iterative(default_levels(operator, HOST_PLAN, levels[0].occupancy), 4),
            weighted=True,
            pace=0.3,
            restart=LONG_RESTART,
        )


def _by_shape(structure: Structure, budget: float) -> Direct | None:
    """A dense or banded LU that costs less than the budget."""
    operator = structure.operator
    if structure.dense_cost <= min(budget, 1e5):
        return Direct(DenseFactors.of(operator), Method.DENSE_LU)
    cost, behind, ahead = structure.band
    if min(cost, structure.dense_cost) > budget:
        return None
    if cost < structure.dense_cost:
        return Direct(BandFactors.of(operator, behind, ahead), Method.BANDED_LU)
    return Direct(DenseFactors.of(operator), Method.DENSE_LU)


def _by_graph(structure: Structure, budget: float) -> Direct | None:
    """Any LU that costs less than the budget."""
    operator = structure.operator
    cost, order = structure.components
    if (
        direct := _by_shape(structure, min(budget, cost, 1000 * structure.size + 100 * structure.graph.nnz))
    ) is not None:
        return direct
    if cost <= budget:
        return Direct(SparseFactors.of(operator, order), Method.COMPONENTS)
    # On a large chain, estimating a sparse LU's cost would itself cost too much. If the fill is small enough
    # for an LU to win, multigrid's elimination levels take advantage of that too.
    if structure.size <= LU_SIZE and structure.sparse_cost <= min(budget, structure.dense_cost):
        return Direct(SparseFactors.of(operator), Method.SPARSE_LU)
    return _by_shape(structure, budget)


def _for_cycles(operator: Operator) -> Operator:
    short = operator.leak.min() * Horizon.SHORT.value >= 1
    # With at most two entries a state, coarsening eliminates most states exactly. In float64 that takes one
    # cycle, so such a chain is not rounded to float32.
    return astype(operator, np.float32) if short and operator.weights.size > 2 * operator.size else operator


def _iterative(levels: Any, patience: int, cycle: Any = DEFAULT_CYCLE) -> Iterative:
    return Iterative(Hierarchy(tuple(levels), schedule=cycle), None, patience)


def _krylov(operator: Operator) -> Iterative:
    """Sweeps, and the constant that cancels their mean residual: a hierarchy with one coarse state."""
    size, ones = operator.size, np.ones_like(operator.diagonal)
    finest = replaced(aggregating(operator, np.zeros(size, np.int32), ones / size, ones), relax=Jacobi(0.95))
    leak = operator.leak.mean(keepdims=True)
    coarsest = Level(
        Operator(HostMatrix(sp.csr_array((1, 1), dtype=leak.dtype)), leak, leak),
        Jacobi(),
        inverse=1 / leak[None],
    )
    return replaced(_iterative((finest, coarsest), 1), method=Method.KRYLOV, restart=5)


def _covers(hierarchy: Hierarchy, graph: sp.csr_array) -> bool:
    """Whether a default hierarchy has a place for each of the graph's edges."""
    layout = hierarchy.levels[0].operator.weights.layout
    return (layout.to_scipy(np.ones(layout.size)) * with_data(graph, np.ones(graph.nnz))).nnz == graph.nnz
