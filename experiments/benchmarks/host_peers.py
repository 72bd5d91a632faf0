"""The peers that run on the host. Each job is a generator for `timing.in_process`."""

import time
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import scipy.sparse as sp
from scipy.sparse.linalg import bicgstab, splu

from experiments.benchmarks.timing import RTOL

EVALUATORS = ("splu", "splu, COLAMD", "BiCGStab", "PyAMG Ruge-Stüben", "PyAMG AIR", "PyAMG pairwise")
OPTIMISERS = ("quantecon MPI", "quantecon PI", "mdpsolver MPI")
# A job that takes under this many seconds is timed as the best of this many runs.
QUICK, RUNS = 0.3, 3


class _Accurate(Exception):
    pass


def is_accurate(matrix: Any, reward: np.ndarray, horizon: float, value: np.ndarray) -> bool:
    """Whether the residual proves `rtol`, which is less than mgjax has to prove."""
    return bool(abs(reward - matrix @ value).max() <= RTOL / horizon * abs(value).max())


def evaluate(
    peer: str, transition: sp.csr_array, reward: np.ndarray, discount: float, horizon: float
) -> Iterator[Any]:
    """The seconds from the arrays to the value, and that value. Checking accuracy is not timed."""
    import pyamg

    warnings.simplefilter("ignore")
    builders = {
        "PyAMG pairwise": pyamg.aggregation.pairwise_solver,
        "PyAMG Ruge-Stüben": pyamg.ruge_stuben_solver,
        "PyAMG AIR": pyamg.air_solver,
    }
    yield
    for _ in range(RUNS):
        start, checking = time.perf_counter(), [0.0]
        matrix = sp.csr_matrix(sp.eye_array(reward.size, format="csr") - discount * transition)
        matrix.indices, matrix.indptr = sp.safely_cast_index_arrays(matrix)  # PyAMG takes only int32

        def check(value: np.ndarray, checking: list[float] = checking, matrix: Any = matrix) -> None:
            before = time.perf_counter()
            accurate = is_accurate(matrix, reward, horizon, value)
            checking[0] += time.perf_counter() - before
            if accurate:
                raise _Accurate(value)

        try:
            # A direct solve is taken on trust here, and then compared with ours.
            if peer == "splu":
                raise _Accurate(
                    splu(matrix.tocsc(), "MMD_AT_PLUS_A", 0, options={"SymmetricMode": True}).solve(reward)
                )
            if peer == "splu, COLAMD":
                raise _Accurate(splu(matrix.tocsc()).solve(reward))
            cycle = builders[peer](matrix).aspreconditioner() if peer in builders else None
            bicgstab(matrix, reward, rtol=0, M=cycle, callback=check)
        except _Accurate as done:
            seconds = time.perf_counter() - start - checking[0]
            yield seconds, done.args[0]
            if seconds > QUICK:
                return
        except (ValueError, RuntimeError, MemoryError, np.linalg.LinAlgError):
            # A hierarchy that holds NaN, or whose coarsest level is huge, has lost.
            return
        else:
            return


def optimise(
    peer: str, transition: sp.csr_array, reward: np.ndarray, discount: float, tolerance: float
) -> Iterator[Any]:
    """The seconds for one solve, and the value. Compiling, and mdpsolver's lists, are not timed."""
    num_states, num_actions = reward.shape
    missing = 1 - transition.sum(axis=1)
    if missing.max() > 1e-9:  # both peers want the end of an episode as a state
        stay = sp.csr_array(np.ones((num_actions, 1)))
        transition = sp.block_array(
            [[transition, sp.csr_array(np.where(missing > 1e-9, missing, 0)[:, None])], [None, stay]],
            format="csr",
        )
        reward = np.vstack([reward, np.zeros(num_actions)])
    if peer == "mdpsolver MPI":
        import mdpsolver

        def nested(entries: np.ndarray) -> list[Any]:
            rows = [part.tolist() for part in np.split(entries, transition.indptr[1:-1])]
            return [rows[first : first + num_actions] for first in range(0, len(rows), num_actions)]

        model = mdpsolver.model()
        model.mdp(
            discount,
            reward.tolist(),
            tranMatProbs=nested(transition.data),
            tranMatColumns=nested(transition.indices),
        )
        yield
        start = time.perf_counter()
        model.solve(tolerance=tolerance)
        yield time.perf_counter() - start, np.array(model.getValueVector())[:num_states]
        return

    from quantecon.markov import DiscreteDP

    method = "modified_policy_iteration" if peer == "quantecon MPI" else "policy_iteration"
    DiscreteDP(np.ones(1), sp.csr_matrix(np.ones((1, 1))), 0.5, np.zeros(1, int), np.zeros(1, int)).solve(
        method
    )

    def pose() -> Any:
        return DiscreteDP(
            reward.ravel(),
            sp.csr_matrix(transition),
            discount,
            *np.divmod(np.arange(reward.size), num_actions),
        )

    pose().solve("value_iteration", max_iter=1)
    yield
    for _ in range(RUNS):
        start = time.perf_counter()
        value = pose().solve(method, epsilon=2 * tolerance, max_iter=10**6).v  # it promises epsilon / 2
        yield (seconds := time.perf_counter() - start), value[:num_states]
        if seconds > QUICK:
            return
