"""First answers of evaluation and control, beside SciPy, PyAMG, quantecon and mdpsolver.

Each time runs from the user's SciPy arrays to the answer, and includes whatever is compiled on the way.
"""

import math
import resource
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
import scipy.sparse as sp

import mgjax as mg
from experiments.benchmarks import hard_models, host_peers, models
from experiments.benchmarks.models import Family
from experiments.benchmarks.timing import RTOL, Row, in_process, once

# Storm's sound method on one core, without building the model, on models of the Quantitative Verification
# Benchmark Set (Hartmanns, Klauck, Parker, Quatmann and Ruijters, 2019) that have over 40,000 states.
STORM_SECONDS = {
    "nand-20-2": 0.06, "egl-5-8": 0.05, "crowds-5-15": 0.11, "consensus-4-4-c2": 0.18,
    "consensus-4-4-steps": 0.38, "csma-2-6-tmin": 0.03, "resource-30": 0.10, "wlan-3-cost": 0.06,
    "firewire-36-tmin": 0.21, "zeroconf-20-4-min": 0.20,
}  # fmt: skip

_winners: dict[tuple[Any, str], str] = {}


def check_agreement(name: str, ours: Any, theirs: np.ndarray) -> bool:
    """Each may be off by rtol."""
    error = abs(np.asarray(ours) - theirs).max() / abs(theirs).max()
    if not error <= 5 * RTOL:
        print(f"  {name} differs by {error:.1e}, and is not counted")
    return bool(error <= 5 * RTOL)


def race(
    job: Callable[..., Any],
    name: str,
    peers: Sequence[str],
    arguments: Sequence[Any],
    value: Any,
    limit: float,
) -> tuple[str, float]:
    """The fastest peer that gets the same value, and its time. Each is stopped once it has lost."""
    best = f"none within {limit:.3g} s", limit
    # The winner at the last size goes first, so that the others can be stopped early.
    for peer in sorted(peers, key=lambda peer: peer != _winners.get((job, name))):
        # The slack is for a peer's checks of its accuracy, which are not timed.
        runs = in_process(job, peer, *arguments, limit=best[1] + min(0.25 * best[1] + 0.05, 5))
        if runs and check_agreement(peer, value, runs[0][1]):
            best = min(best, (peer, min(seconds for seconds, _ in runs)), key=lambda entry: entry[1])
    _winners[job, name] = best[0]
    return best


def first_answer(solve: Callable[[], Any]) -> tuple[float, Any]:
    """The best of a few runs if it is quick, as for the peers. None may reuse what another compiled."""
    runs = [once(solve)]
    while len(runs) < (host_peers.RUNS if runs[0][0] < host_peers.QUICK else 1):
        if _platform() != "cpu":
            jax.clear_caches()
        runs.append(once(solve))
    return min(runs, key=lambda run: run[0])


def _platform() -> str:
    return jax.device_put(np.zeros(())).device.platform


def _timed(solve: Callable[..., Any], make: Callable[[], Any]) -> tuple[float, Any, str]:
    """With default settings. The note gives the method, and the cost beside that of `state_rtol=None`."""
    seconds, result = first_answer(lambda: solve(make()))
    plain, _ = first_answer(lambda: solve(make(), state_rtol=None))
    return seconds, result, f"{result.method}; {seconds / plain:.2f} times rtol alone"


def evaluation(families: dict[str, Family], size: int, job: str = "evaluate") -> Iterator[Row]:
    for name, family in families.items():
        transition, reward, discount = arrays = family(size)
        seconds, solution, note = _timed(
            mg.evaluate, lambda arrays=arrays: mg.MRP(*arrays, substochastic=True)
        )
        horizon = (
            1 / (1 - discount)
            if discount < 1
            else float(
                mg.evaluate(
                    mg.MRP(transition, np.ones(reward.size), 1, True), rtol=0.01, state_rtol=None
                ).value.max()
            )
        )
        # A peer is stopped at five times our time, which can only understate our lead.
        peer = race(
            host_peers.evaluate,
            name,
            host_peers.EVALUATORS,
            (*arrays, horizon),
            solution.value,
            max(5 * seconds, 0.1),
        )
        yield Row(f"{job}, {size:,} states", name, *peer, seconds, note=note)


def control(families: dict[str, Family], size: int) -> Iterator[Row]:
    for name, family in families.items():
        arrays = family(size)
        seconds, best, note = _timed(
            mg.policy_iteration, lambda arrays=arrays: mg.MDP(*arrays, substochastic=True)
        )
        arguments = *arrays, RTOL * float(abs(np.asarray(best.value)).max())
        peer = race(
            host_peers.optimise,
            name,
            host_peers.OPTIMISERS,
            arguments,
            best.value,
            max(min(10 * seconds, 15), 1),
        )
        yield Row(f"policy_iteration, {size:,} states", name, *peer, seconds, note=note)


def published(folder: Path) -> Iterator[Row]:
    """Total-reward models in .npz files: a CSR row a pair, `first_pair`, `reward`, `initial`, `value`."""
    for path in sorted(folder.glob("*.npz")):
        file = dict(np.load(path))
        first = file["first_pair"]
        states = np.repeat(np.arange(first.size - 1), np.diff(first))
        transition = sp.csr_array(
            (file["data"], file["indices"], file["indptr"]), shape=(states.size, first.size - 1)
        )

        def solve(
            states: Any = states,
            first: Any = first,
            parts: Any = (transition, file["reward"], 1, True),
            **options: Any,
        ) -> Any:
            if states.size == first.size - 1:
                return mg.evaluate(mg.MRP(*parts), **options)
            return mg.policy_iteration(
                mg.MDP.from_pairs(states, np.arange(states.size) - first[states], *parts), **options
            )

        seconds, result = first_answer(solve)
        errors = [
            abs(np.asarray(each.value, float)[file["initial"]].max() / file["value"] - 1)
            for each in (result, solve(state_rtol=1e-6))
        ]
        assert errors[0] <= 1e-3 and errors[1] <= 1e-6, f"{path.stem} is off by {errors}"
        note = f"{result.method}; relative error {errors[0]:.0e}"
        yield Row(
            "published models",
            path.stem,
            "Storm, not rerun",
            STORM_SECONDS.get(path.stem, math.nan),
            seconds,
            note=note,
        )


def _grow(size: int) -> Iterator[Any]:
    yield
    arrays = models.CHAINS["grid2"](size)
    yield (
        once(lambda: mg.evaluate(mg.MRP(*arrays)))[0],
        resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20,
    )


def growth(size: int) -> Iterator[Row]:
    """grid2 at two sizes, tenfold apart."""
    for count in (size, 10 * size):
        ((seconds, memory),) = in_process(_grow, count)
        yield Row("growth", f"grid2, {count:,} states", "", math.nan, seconds, note=f"peak {memory:.2f} GiB")


def many_models(count: int) -> Iterator[Row]:
    """Models of different shapes in one process, each evaluated and optimised. It reads Linux's /proc."""
    spent = 0.0
    for index in range(1, count + 1):
        arrays = (
            hard_models.lake(20 + index % 40, seed=index, discount=0.99)
            if index % 2
            else hard_models.river_swim(200 + index)
        )
        mdp = mg.MDP(*arrays, substochastic=True)
        spent += once(lambda mdp=mdp: mg.evaluate(mdp.under(mg.policy_iteration(mdp).policy)))[0]
        if index % (count // 5) == 0:
            maps, pages = (
                len(Path("/proc/self/maps").read_text().splitlines()),
                int(Path("/proc/self/statm").read_text().split()[1]),
            )
            note = f"{maps} memory maps, {pages * resource.getpagesize() / 2**20:.0f} MiB"
            yield Row("many models", f"after {index}", "", math.nan, spent, note=note)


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
