"""Where the learners converge to."""

from typing import Any

import jax
import numpy as np
import scipy.linalg
import scipy.sparse as sp
from scipy.sparse.linalg import splu

from mgjax._jax.pytree import is_traced
from mgjax._limits import check_memory
from mgjax._models.mrp import MRP
from mgjax.td._arguments import put, read_scalar
from mgjax.td.features import as_features
from mgjax.td.simulators.visits import find_structure, leaky_laplacian, long_run_shares, read_start

_RANK_TOLERANCE = 1e-13


def fixed_point(
    mrp: MRP, features: Any, trace_decay: Any = 0.0, distribution: Any = None, start: Any = None
) -> jax.Array:
    """The weights that solve ΦᵀDM(I - γP)Φθ = ΦᵀDMr, with M = (I - λγP)⁻¹. Equation (3.4.29) of Ziv (2004).

    It is solved on the host in float64. If the solution is not unique, this is the shortest one, which
    is where TD goes from zero.

    Args:
        features: `Features` of the states, or a matrix [states, features].
        trace_decay: λ.
        distribution: the diagonal of D. By default, `stationary_distribution(mrp, start)`.
        start: where episodes begin, as in `simulator`.
    """
    if is_traced((mrp, features, trace_decay, distribution, start)):
        raise TypeError("The fixed point is solved on the host, so its arguments cannot be traced.")
    if distribution is not None and start is not None:
        raise ValueError("start only decides the distribution, so give one of the two.")
    features, size = as_features(features), mrp.num_states
    decay = float(np.asarray(read_scalar(trace_decay, "trace_decay", 0, 1)))
    count = features.num_features
    job = f"The fixed point of {count:,} features on {size:,} states"
    check_memory(32.0 * count * (count + size * (decay > 0)), job, "For tabular features, use mg.evaluate")
    matrix, structure = features.for_states(size), find_structure(mrp)
    if distribution is None:
        shares = long_run_shares(mrp, structure, start)
    else:
        shares = np.asarray(read_start(distribution, size, "distribution"), float)

    # As in the simulator, a settled state ends the episode, and an absorbing one cuts the trace.
    complement = np.where(structure.settled, 1, mrp.dynamics.complement.exact())
    moves = sp.diags_array(1 - complement) @ mrp.to_scipy()
    leak = complement + (1 - complement) * mrp.dynamics.termination.exact()
    operator = leaky_laplacian(moves, leak)

    tests = sp.diags_array(shares) @ matrix
    if decay:
        traces = sp.diags_array(np.where(structure.absorbing, 0, decay))
        inverse = sp.eye_array(size) - traces + traces @ operator
        tests = splu(sp.csc_array(inverse.T)).solve(tests.toarray())
    system = sp.csr_array(tests.T @ (operator @ matrix)).toarray()
    units = abs(matrix).max(axis=0).toarray().ravel()
    return put(_shortest_solution(system, tests.T @ mrp.rewards.exact(), np.where(units > 0, units, 1)))


def _shortest_solution(system: np.ndarray, right: np.ndarray, units: np.ndarray) -> np.ndarray:
    # Neither a small feature's column nor a seldom visited one's row may pass for zero.
    system = system / units
    scale = abs(system).max(axis=1)
    scale[scale == 0] = 1
    system /= scale[:, None]
    solution, _, rank, _ = scipy.linalg.lstsq(
        system, right / scale, cond=_RANK_TOLERANCE, lapack_driver="gelsy"
    )
    solution /= units
    if rank < len(units) and np.ptp(units):
        free = scipy.linalg.orth(scipy.linalg.null_space(system, _RANK_TOLERANCE) / units[:, None])
        solution -= free @ (free.T @ solution)
    return solution
