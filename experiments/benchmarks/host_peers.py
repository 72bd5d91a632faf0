"""The peers that run on the host. Each job is a generator for `timing.in_process`."""

import time
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import scipy.sparse as sp
from scipy.sparse.linalg import bicgstab, splu

from experiments.benchmarks.timing import RTOL

EVALUATORS = ("splu", "PyAMG pairwise", "PyAMG Ruge-Stüben", "PyAMG AIR", "BiCGStab")
OPTIMISERS = ("quantecon MPI", "quantecon PI", "mdpsolver MPI")


class _Accurate(Exception):
    pass


def is_accurate(matrix: Any, reward: np.ndarray, discount: float, value: np.ndarray) -> bool:
    """The same test that mgjax has to pass."""
    return bool(abs(reward - matrix @ value).max() <= RTOL * (1 - discount) * abs(value).max())


def evaluate(peer: str, transition: sp.csr_array, reward: np.ndarray, discount: float) -> Iterator[Any]:
    """The seconds for set-up and solve, and the value; twice if quick. Checking accuracy is not timed."""
    import pyamg

    warnings.simplefilter("ignore")
    matrix = sp.csr_matrix(sp.eye_array(reward.size) - discount * transition)
    columns = matrix.tocsc()
    builders = {
        "PyAMG pairwise": pyamg.aggregation.pairwise_solver,
        "PyAMG Ruge-Stüben": pyamg.ruge_stuben_solver,
        "PyAMG AIR": pyamg.air_solver,
    }
    yield
    for _ in range(2):
        start, checking = time.perf_counter(), [0.0]

        def check(value: np.ndarray, checking: list[float] = checking) -> None:
            before = time.perf_counter()
            accurate = is_accurate(matrix, reward, discount, value)
            checking[0] += time.perf_counter() - before
            if accurate:
                raise _Accurate(value)

        try:
            if peer == "splu":
                options = {"SymmetricMode": True}
                check(
                    splu(columns, permc_spec="MMD_AT_PLUS_A", diag_pivot_thresh=0, options=options).solve(
                        reward
                    )
                )
            else:
                cycle = builders[peer](matrix).aspreconditioner() if peer in builders else None
                bicgstab(matrix, reward, rtol=0, M=cycle, callback=check)
        except _Accurate as done:
            seconds = time.perf_counter() - start - checking[0]
            yield seconds, done.args[0]
            if seconds > 1.5:
                return
        except (ValueError, np.linalg.LinAlgError):  # a hierarchy that holds NaN
            return
        else:
            return


def optimise(
    peer: str, transition: sp.csr_array, reward: np.ndarray, discount: float, tolerance: float
) -> Iterator[Any]:
    """The seconds for one solve, and the value. Converting the model and compiling are not timed."""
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
    problem = DiscreteDP(
        reward.ravel(), sp.csr_matrix(transition), discount, *np.divmod(np.arange(reward.size), num_actions)
    )
    problem.solve("value_iteration", max_iter=1)
    yield
    start = time.perf_counter()
    value = problem.solve(method, epsilon=2 * tolerance, max_iter=10**6).v  # it promises epsilon / 2
    yield time.perf_counter() - start, value[:num_states]
