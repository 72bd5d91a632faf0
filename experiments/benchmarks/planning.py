"""Evaluation and control beside SciPy, PyAMG, quantecon and mdpsolver."""

import math
import resource
import subprocess
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

import mgjax as mg
from experiments.benchmarks import host_peers, models
from experiments.benchmarks.timing import RTOL, Row, in_process, once

MODELS = models.CHAINS | models.OTHER_CHAINS | models.DECISION_PROCESSES


def check_agreement(name: str, ours: Any, theirs: np.ndarray) -> bool:
    """Each may be off by rtol, and storing the model in float32 moves ours a little more."""
    error = abs(np.asarray(ours) - theirs).max() / abs(theirs).max()
    if not error <= 5 * RTOL:
        print(f"  {name} differs by {error:.1e}, and is not counted")
    return bool(error <= 5 * RTOL)


def race(
    job: Callable[..., Any], peers: Sequence[str], arguments: Sequence[Any], value: Any, limit: float
) -> tuple[str, float]:
    """The fastest peer that gets the same value, and its time. Each is stopped once it has lost."""
    best = f"none within {limit:.3g} s", limit
    for peer in peers:
        # The slack is for a peer's checks of its accuracy, which are not timed.
        runs = in_process(job, peer, *arguments, limit=best[1] + min(0.3 * best[1] + 0.1, 5))
        if runs and check_agreement(peer, value, runs[0][1]):
            best = min(best, (peer, min(seconds for seconds, _ in runs)), key=lambda entry: entry[1])
    return best


class Timing(NamedTuple):
    first: float
    warm: float
    setup: float
    memory: float  # the process's peak, in GiB
    result: Any


def _time(solver: str, make: Callable[[int], Any], size: int, repeats: int) -> Timing:
    kind = mg.MRP if solver == "evaluate" else mg.MDP
    model = jax.block_until_ready(kind(*models.arrays(make, size), substochastic=True))
    first, result = once(lambda: getattr(mg, solver)(model))
    memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    seconds = min(once(lambda: getattr(mg, solver)(model))[0] for _ in range(repeats))
    # With no cycles allowed, the same call does only its set-up and one check of the residual.
    setup = once(lambda: mg.evaluate(model, max_cycles=0, throw=False))[0] if solver == "evaluate" else 0
    return Timing(first, seconds, setup, memory, jax.device_get(result))


def _platform() -> str:
    return jax.numpy.zeros(()).device.platform


def _time_anew(device: str, solver: str, name: str, size: int) -> Iterator[Any]:
    jax.config.update("jax_default_device", jax.devices(device)[0])
    yield
    yield _time(solver, MODELS[name], size, 2 if size <= 10**6 and solver == "evaluate" else 1)


def measure(solver: str, name: str, size: int, fresh: bool) -> Timing:
    """`fresh` times it in a new process."""
    if fresh:
        return in_process(_time_anew, _platform(), solver, name, size, fresh=True)[0]
    return _time(solver, MODELS[name], size, 3)


def evaluation(
    names: Iterable[str], size: int, job: str, fresh: bool = False, pairwise: bool = False
) -> Iterator[Row]:
    job = f"{job}, {size:,} states"
    for name in names:
        ours, arrays = measure("evaluate", name, size, fresh), models.arrays(MODELS[name], size)
        # A peer is stopped at eight times our time, which can only understate our lead.
        peer = race(
            host_peers.evaluate, host_peers.EVALUATORS, arrays, ours.result.value, max(8 * ours.warm, 0.5)
        )
        times = ours.warm, ours.setup, ours.first - ours.warm, f"{ours.result.num_cycles} cycles"
        yield Row(job, name, *peer, *times)
        if pairwise:
            other = race(host_peers.evaluate, ["PyAMG pairwise"], arrays, ours.result.value, 12)
            yield Row(f"{job}, against pairwise", name, *other, *times)
        if fresh:
            yield Row(f"{job}, new process", name, *peer, ours.first, 0, times[2], "compilation included")


def control(names: Iterable[str], size: int, fresh: bool = False) -> Iterator[Row]:
    for name in names:
        ours = measure("policy_iteration", name, size, fresh)
        job, note = f"policy_iteration, {size:,} states", f"{ours.result.num_iterations} iterations"
        seconds = ours.first if fresh else ours.warm
        if fresh:
            job, note = f"{job}, new process", f"{note}, compilation included"
        arguments = *models.arrays(MODELS[name], size), RTOL * float(abs(ours.result.value).max())
        peer = race(
            host_peers.optimise,
            host_peers.OPTIMISERS,
            arguments,
            ours.result.value,
            max((6 if fresh else 15) * seconds, 2),
        )
        yield Row(job, name, *peer, seconds, 0, ours.first - ours.warm, note)


def growth(size: int) -> Iterator[Row]:
    """grid2 at two sizes, tenfold apart."""
    for count in (size, 10 * size):
        # Not `fresh`: a spawned process inherits this one's record of peak memory.
        (ours,) = in_process(_time_anew, _platform(), "evaluate", "grid2", count)
        times = ours.warm, ours.setup, ours.first - ours.warm
        yield Row("growth", f"grid2, {count:,} states", "", math.nan, *times, f"peak {ours.memory:.2f} GiB")


_TAXI = """
import time, sys, jax
start = time.perf_counter()
jax.config.update("jax_default_device", jax.devices(sys.argv[1])[0])
import gymnasium, numpy as np, mgjax as mg
env = gymnasium.make("Taxi-v4")
mdp = mg.MDP.from_gymnasium(env, 0.99)
uniform = mg.evaluate(mdp.under(np.full((500, 6), 1 / 6)))
values = np.array([uniform.value, mg.policy_iteration(mdp).value])
print(time.perf_counter() - start)
returns = values @ env.unwrapped.initial_state_distrib
np.testing.assert_allclose(returns, [-384.804036836, 6.32746431492], 1e-5)
"""


def taxi() -> Iterator[Row]:
    command = [sys.executable, "-c", _TAXI, _platform()]
    seconds = min(float(subprocess.check_output(command)) for _ in range(2))
    yield Row(
        "Taxi, new process", "build, evaluate, optimise", "", math.nan, seconds, note="all after `import jax`"
    )
