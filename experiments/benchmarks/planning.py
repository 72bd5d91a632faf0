"""Evaluation and control beside SciPy, PyAMG, quantecon and mdpsolver."""

import math
import resource
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

import mgjax as mg
from experiments.benchmarks import host_peers, models
from experiments.benchmarks.timing import RTOL, Row, in_process, once, warm


def check_agreement(name: str, ours: Any, theirs: np.ndarray) -> bool:
    """Each may be off by rtol, and storing the model in float32 moves ours a little more."""
    error = abs(np.asarray(ours) - theirs).max() / abs(theirs).max()
    if not error <= 5 * RTOL:
        print(f"  {name} differs by {error:.1e}, and is not counted")
    return bool(error <= 5 * RTOL)


def race(
    job: Callable[..., Any],
    peers: Sequence[str],
    arguments: Sequence[Any],
    value: Any,
    limit: float,
    finish: str = "",
) -> dict[str, float]:
    """The time of each peer that gets the same value. All but `finish` are stopped once they have lost."""
    times: dict[str, float] = {}
    for peer in peers:
        allowed = limit if peer == finish else min(limit, 1.5 * min(times.values(), default=limit) + 0.1)
        runs = in_process(job, peer, *arguments, limit=allowed)
        if runs and check_agreement(peer, value, runs[0][1]):
            times[peer] = min(seconds for seconds, _ in runs)
    return times


def fastest(times: dict[str, float], limit: float) -> tuple[str, float]:
    return min(times.items(), key=lambda item: item[1], default=(f"none within {limit:.0f} s", limit))


def _first_call(device: str, solver: str, name: str, size: int) -> Iterator[Any]:
    """In a new process: the time of the first call and of the second, and the peak memory."""
    jax.config.update("jax_default_device", jax.devices(device)[0])
    model = jax.block_until_ready((models.CHAINS | models.DECISION_PROCESSES)[name](size))
    yield
    for _ in range(2):
        seconds = once(lambda: getattr(mg, solver)(model))[0]
        yield seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def first_call(solver: str, name: str, size: int) -> tuple[float, float, float]:
    """Seconds with and without compilation, and GiB."""
    device = jax.numpy.zeros(()).device.platform
    (first, memory), (second, _) = in_process(_first_call, device, solver, name, size, fresh=True)
    return first, second, memory


def evaluation(
    chains: dict[str, Any], size: int, job: str, fresh: bool = False, pairwise: bool = False
) -> Iterator[Row]:
    limit = max(3, size / 20_000)
    for name, make in chains.items():
        arrays = models.arrays(make, size)
        mrp = mg.MRP(*arrays, substochastic=True)
        seconds, compiling, solution = warm(lambda mrp=mrp: mg.evaluate(mrp), repeats=3)
        # With no cycles allowed, the same call does only its set-up and one check of the residual.
        setup = min(once(lambda mrp=mrp: mg.evaluate(mrp, max_cycles=0, throw=False))[0] for _ in range(2))
        order = sorted(host_peers.EVALUATORS, key=lambda peer: peer != "PyAMG pairwise")
        times = race(host_peers.evaluate, order, arrays, solution.value, limit, "PyAMG pairwise")
        note = f"{solution.num_cycles} cycles"
        yield Row(f"{job}, {size:,} states", name, *fastest(times, limit), seconds, setup, compiling, note)
        if pairwise:
            yield Row(
                f"{job}, {size:,} states, against pairwise",
                name,
                "PyAMG pairwise",
                times.get("PyAMG pairwise", limit),
                seconds,
                setup,
                compiling,
                note,
            )
        if fresh:
            first, second, _ = first_call("evaluate", name, size)
            yield Row(
                f"{job}, {size:,} states, new process",
                name,
                *fastest(times, limit),
                first,
                0,
                first - second,
                "compilation included",
            )


def control(names: Sequence[str], size: int, fresh: bool = False) -> Iterator[Row]:
    limit = max(5, size / 3000)
    for name in names:
        arrays = models.arrays(models.DECISION_PROCESSES[name], size)
        mdp = mg.MDP(*arrays, substochastic=True)
        seconds, compiling, best = warm(lambda mdp=mdp: mg.policy_iteration(mdp), repeats=1 if fresh else 3)
        job, note = f"policy_iteration, {size:,} states", f"{best.num_iterations} iterations"
        if fresh:
            seconds, second, _ = first_call("policy_iteration", name, size)
            job, compiling, note = f"{job}, new process", seconds - second, f"{note}, compilation included"
        tolerance = RTOL * float(abs(best.value).max())
        times = race(host_peers.optimise, host_peers.OPTIMISERS, (*arrays, tolerance), best.value, limit)
        yield Row(job, name, *fastest(times, limit), seconds, 0, compiling, note)


def growth(size: int) -> Iterator[Row]:
    """grid2 at two sizes, tenfold apart."""
    for count in (size, 10 * size):
        first, second, memory = first_call("evaluate", "grid2", count)
        yield Row(
            "growth",
            f"grid2, {count:,} states",
            "",
            math.nan,
            second,
            0,
            first - second,
            f"peak {memory:.2f} GiB",
        )


_TAXI = """
import time, sys, jax
start = time.perf_counter()
jax.config.update("jax_default_device", jax.devices(sys.argv[1])[0])
import gymnasium, numpy as np, mgjax as mg
env = gymnasium.make("Taxi-v4")
mdp = mg.MDP.from_gymnasium(env, 0.99)
values = np.array([mg.evaluate(mdp.under(np.full((500, 6), 1 / 6))).value, mg.policy_iteration(mdp).value])
print(time.perf_counter() - start)
np.testing.assert_allclose(values @ env.unwrapped.initial_state_distrib, [-384.804036836, 6.32746431492], 1e-5)
"""


def taxi() -> Iterator[Row]:
    import subprocess
    import sys

    command = [sys.executable, "-c", _TAXI, jax.numpy.zeros(()).device.platform]
    seconds = min(float(subprocess.check_output(command)) for _ in range(2))
    yield Row(
        "Taxi, new process", "build, evaluate, optimise", "", math.nan, seconds, note="all after `import jax`"
    )
