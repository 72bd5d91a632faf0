"""Where the learners converge to."""

from typing import Any

import jax
import numpy as np
import scipy.linalg
import scipy.sparse as sp
from scipy.sparse.linalg import splu

from mgjax._jax.pytree import is_traced
from mgjax._limits import check_memory
from mgjax._models.mdp import MDP
from mgjax._models.mrp import MRP
from mgjax.td._arguments import put, read_scalar
from mgjax.td.features import as_features
from mgjax.td.simulators.known import read_table_policies
from mgjax.td.simulators.visits import (
    acting_chain,
    find_structure,
    leaky_laplacian,
    long_run_shares,
    read_start,
)

_RANK_TOLERANCE = 1e-13


def fixed_point(
    mrp: MRP | MDP,
    features: Any,
    trace_decay: Any = 0.0,
    distribution: Any = None,
    start: Any = None,
    *,
    policy: Any = None,
    target: Any = None,
    emphatic: bool = False,
) -> jax.Array:
    """The weights that solve ΦᵀDM(I - γP)Φθ = ΦᵀDMr, with M = (I - λγP)⁻¹. Equation (3.4.29) of Ziv (2004).

    It is solved on the host in float64. If the solution is not unique, this is the shortest one, which
    is where TD goes from zero. Off-policy, P and r are the target's and D is the behaviour's. `TDC` and
    `LSTD` converge there, and `TD` does unless it diverges.

    Args:
        mrp: a chain, or with `policy` a decision process.
        features: `Features` of the states, or a matrix [states, features].
        trace_decay: λ.
        distribution: the diagonal of D. By default, the behaviour's `stationary_distribution`. On
            `simulator(iid=True, start=distribution)` no trace outlasts a step, so take λ = 0 and no emphasis.
        start, policy, target: as in `simulator`.
        emphatic: whether to give `EmphaticTD`'s limit, where D is λD + (1 - λ)(I - γPᵀ)⁻¹D.

    Returns:
        The weights θ, [features].

    Examples:
        >>> print(td.fixed_point(mg.MRP([[0, 1], [1, 0]], [3, 1], 0.5), np.ones((2, 1))))
        [4.]
    """
    if is_traced((mrp, features, trace_decay, distribution, start, policy, target)):
        raise TypeError("The fixed point is solved on the host, so its arguments cannot be traced.")
    if distribution is not None and start is not None:
        raise ValueError("start only decides the distribution, so give one of the two.")
    behaviour = mrp
    if isinstance(mrp, MDP):
        if policy is None:
            raise TypeError(
                "The fixed point of an MDP needs policy=. For its optimum, call mg.policy_iteration."
            )
        policy, target = read_table_policies(mrp, policy, target)
        behaviour, mrp = acting_chain(mrp, policy), mrp.under(policy if target is None else target)
    elif policy is not None or target is not None:
        raise TypeError("A chain has no actions. For policy= or target=, pass the MDP.")
    assert isinstance(behaviour, MRP)
    features, size = as_features(features), mrp.num_states
    decay = float(np.asarray(read_scalar(trace_decay, "trace_decay", 0, 1)))
    count = features.num_features
    job = f"The fixed point of {count:,} features on {size:,} states"
    check_memory(32.0 * count * (count + size * (decay > 0)), job, "For tabular features, use mg.evaluate")
    matrix, structure = features.for_states(size), find_structure(behaviour)
    if distribution is None:
        shares = long_run_shares(behaviour, structure, start)
    else:
        shares = np.asarray(read_start(distribution, size, "distribution"), float)

    # As in the simulator, a settled state ends the episode, and an absorbing one cuts the trace.
    complement = mrp.dynamics.complement.exact()
    complement = np.where(structure.settled & ((distribution is None) | (complement == 0)), 1, complement)
    moves = sp.diags_array(1 - complement) @ mrp.to_scipy()
    leak = complement + (1 - complement) * mrp.dynamics.termination.exact()
    operator = leaky_laplacian(moves, leak)

    def carried_forward(amounts: np.ndarray, share: float) -> np.ndarray:
        traces = sp.diags_array(np.where(structure.absorbing, 0, share))
        return splu(sp.csc_array((sp.eye_array(size) - traces + traces @ operator).T)).solve(amounts)

    if emphatic:
        shares = decay * shares + (1 - decay) * carried_forward(shares, 1.0)
    tests = sp.diags_array(shares) @ matrix
    if decay:
        tests = carried_forward(tests.toarray(), decay)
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
