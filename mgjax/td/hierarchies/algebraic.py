"""Interpolators from the flow between states: a model's, or one that was sampled."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import scipy.sparse as sp
from jax.experimental.sparse import BCOO

from mgjax._coarsening.chain import Chain
from mgjax._coarsening.classical import ruge_stuben_interpolator, strict_aggregation_interpolator
from mgjax._coarsening.pairing import pair
from mgjax._jax.checking import unchecked
from mgjax._jax.pytree import is_traced, replaced
from mgjax._models.mdp import MDP
from mgjax._models.mrp import MRP
from mgjax._sparse.csr import without_diagonal
from mgjax.td._arguments import put, read_count
from mgjax.td._levels import Levels, on_device, to_finest
from mgjax.td.features import Features, as_features
from mgjax.td.learners.temporal_difference import TD
from mgjax.td.recordings import replay
from mgjax.td.simulators.visits import acting_chain, find_structure, leaky_laplacian, long_run_shares
from mgjax.td.transition import Transition, check_states, flatten

# On a random graph, classical coarsening makes each level denser. Past this growth, pairing takes over.
_MAX_FILL = 1.5


def _pairs(operator: sp.csr_array) -> sp.csr_array:
    """The default solver's aggregates, as an interpolator."""
    size = operator.shape[0]
    aggregates = pair(
        Chain(without_diagonal((-operator).maximum(0)), np.zeros(size), np.ones(size)), np.ones(size)
    )
    return sp.csr_array((np.ones(size), aggregates, np.arange(size + 1)))


def _coarsen(operator: sp.csr_array, method: Callable[[sp.csr_array], sp.csr_array]) -> sp.csr_array | None:
    """One level's interpolator, or None if no two features are connected."""
    entries = operator.tocoo()
    # A feature that has absorbed its whole component keeps only rounding errors.
    pulls = (entries.row != entries.col) & (entries.data < -1e-12 * abs(operator.diagonal())[entries.row])
    connected = np.unique(entries.row[pulls])
    if not connected.size:
        return None
    # Features with no neighbour would stay coarse for ever. They keep their own level and go no further.
    kept = sp.eye_array(operator.shape[0], format="csr")[:, connected]
    interpolator = method(sp.csr_array(kept.T @ operator @ kept))
    return sp.csr_array(kept @ interpolator) if interpolator.shape[1] < connected.size else None


def _descend(
    operator_at: Callable[[list[sp.csr_array]], sp.csr_array], max_levels: Any, aggregation: bool
) -> tuple[BCOO, ...]:
    """Coarsen the Galerkin products of `operator_at(interpolators so far)`, which is on the finest level."""
    max_levels = None if max_levels is None else read_count(max_levels, "max_levels")
    method: Any = strict_aggregation_interpolator if aggregation else ruge_stuben_interpolator
    matrices: list[sp.csr_array] = []
    while True:
        operator = operator_at(matrices)
        most_entries = _MAX_FILL * operator.nnz
        for matrix in matrices:
            operator = sp.csr_array(matrix.T @ operator @ matrix)
        interpolator = None if len(matrices) + 1 == max_levels else _coarsen(operator, method)
        if interpolator is not None and (interpolator.T @ operator @ interpolator).nnz > most_entries:
            method = _pairs
            interpolator = _coarsen(operator, method)
        if interpolator is None:
            return on_device(matrices)
        matrices.append(interpolator)


def build_interpolators(
    mrp: MRP | MDP, features: Any = None, max_levels: int | None = None, aggregation: bool = False
) -> tuple[BCOO, ...]:
    """Interpolators for learning on a known chain, finest first, down to one feature.

    Ruge-Stüben coarsening of ΦᵀLΦ, where L is the Laplacian of the symmetrised flow DP + PᵀD, and D
    holds the stationary distribution. L has no discount, so every level can represent a constant.

    Args:
        mrp: a chain, or a decision process, whose uniform policy is then taken.
        features: `Features` of the states, or a matrix. By default, tabular.
        max_levels: counts the finest.
        aggregation: whether to use strict aggregation, which learns more slowly on grids.

    Returns:
        A tuple of BCOO matrices [fine, coarse], finest first.

    Examples:
        >>> [matrix.shape for matrix in td.build_interpolators(problems.random_walk(8))]
        [(8, 4), (4, 2), (2, 1)]
    """
    if is_traced(mrp.dynamics.table):
        raise TypeError("Interpolators are built on the host, so the chain cannot be traced.")
    mrp = acting_chain(mrp).replace(discount=0) if isinstance(mrp, MDP) else mrp
    structure = find_structure(mrp)
    shares = long_run_shares(mrp, structure, throw=False) if structure.explorable else np.ones(mrp.num_states)
    # States that are seldom visited, or never, are still grouped with their neighbours.
    flow = sp.diags_array(np.maximum(shares, 1e-6 * shares.mean())) @ mrp.to_scipy()
    operator = leaky_laplacian(flow + flow.T, np.zeros(mrp.num_states))
    if features is not None:
        matrix = as_features(features).for_states(mrp.num_states)
        operator = sp.csr_array(matrix.T @ operator @ matrix)
    return _descend(lambda _: operator, max_levels, aggregation)


def _sampled_operator(features: Features, transitions: Transition) -> sp.csr_array:
    """Σ (φ(s) - φ(s'))(φ(s) - φ(s'))ᵀ over the steps that continue: ΦᵀLΦ, sampled."""
    continues = np.asarray(transitions.discount) > 0
    ends = transitions.observation, transitions.next_observation
    here, after = (features.to_scipy(observations)[continues] for observations in ends)
    if not np.isfinite((difference := here - after).data).all():
        raise ValueError("Some observations have no finite features.")
    return sp.csr_array(difference.T @ difference)


def sampled_interpolators(
    features: Any, transitions: Transition, max_levels: int | None = None, aggregation: bool = False
) -> tuple[BCOO, ...]:
    """`build_interpolators` with no model, from transitions of any shape. Section 5.4 of Ziv (2004).

    Features that were never active belong to the finest level only.

    Returns:
        A tuple of BCOO matrices [fine, coarse], finest first.

    Examples:
        >>> steps = td.Transition([0, 1], reward=[1, 0], discount=0.5, next_observation=[1, 0])
        >>> [matrix.shape for matrix in td.sampled_interpolators(td.tabular(2), steps)]
        [(2, 1)]
    """
    features = as_features(features)
    check_states(transitions, features.num_states)
    operator = _sampled_operator(features, flatten(transitions))
    return _descend(lambda _: operator, max_levels, aggregation)


@unchecked()
def online_interpolators(
    features: Any,
    transitions: Transition,
    step_size: Any,
    trace_decay: Any = 0.0,
    phase_steps: int = 5000,
    max_levels: int | None = None,
    aggregation: bool = False,
) -> tuple[tuple[BCOO, ...], jax.Array]:
    """Build the hierarchy during the first descent of a V-cycle. Equations (5.4.80) to (5.4.82).

    Each level runs TD(λ) on the next `phase_steps` transitions, and is then coarsened from all
    transitions so far. The sampled matrix is the one-step one, which stays sparse whatever λ is.

    Returns:
        The interpolators, and the weights learned on the way, to pass to a multigrid learner's `init`.

    Examples:
        >>> steps = td.Transition([0, 1], reward=[1, 0], discount=0.5, next_observation=[1, 0])
        >>> print(td.online_interpolators(td.tabular(2), steps, step_size=1.0)[1])
        [1.  0.5]
    """
    features, transitions = as_features(features), flatten(transitions)
    check_states(transitions, features.num_states)
    phase_steps, num_steps = read_count(phase_steps, "phase_steps"), len(transitions.reward)
    weights = np.zeros(features.num_features)
    operator = sp.csr_array((features.num_features,) * 2)

    def learn_and_sample(matrices: list[sp.csr_array]) -> sp.csr_array:
        nonlocal weights, operator
        first = len(matrices) * phase_steps
        if first >= num_steps:  # The remaining levels are built without learning.
            return operator
        phase = jax.tree.map(lambda column: column[first : first + phase_steps], transitions)
        here = features.values(weights, phase.observation)
        after = np.where(phase.discount > 0, features.values(weights, phase.next_observation), 0)
        residuals = replaced(phase, reward=phase.temporal_difference(here, after))
        to_fine = to_finest(matrices, features.num_features)[-1]
        correction = replay(TD(Levels.of(features, [to_fine]), step_size, trace_decay), residuals)[1][-1]
        weights = weights + to_fine @ np.asarray(correction)
        operator = operator + _sampled_operator(features, phase)
        return operator

    return _descend(learn_and_sample, max_levels, aggregation), put(weights)
