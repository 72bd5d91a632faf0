"""A short demonstration: a certified value on the mountain car, and TD beside multigrid TD."""

import argparse
import time
from typing import Any

import jax
import numpy as np

import mgjax as mg
from mgjax import problems, td

SIDE, NUM_SEEDS, NUM_STEPS, RECORD_EVERY = 100, 64, 200_000, 2000


def evaluate_car() -> np.ndarray:
    car = problems.mountain_car(SIDE)
    # Push the way the car is moving. Velocity is the second axis.
    chain = car.under((np.arange(SIDE**2) % SIDE >= SIDE // 2).astype(int))
    start = time.perf_counter()
    solution = jax.block_until_ready(mg.evaluate(chain))
    seconds = time.perf_counter() - start
    value = np.asarray(solution.value).reshape(SIDE, SIDE)
    print(f"Mountain car, {SIDE**2:,} states, pushing the way it moves")
    print(f"  value at rest in the valley  {value[SIDE // 4, SIDE // 2]:.6f}")
    print(f"  proved error bound           {solution.error_bound:.1e}")
    print(f"  time                         {seconds:.3f} s, by {solution.method}")
    return value


def learn_walk() -> dict[str, np.ndarray]:
    walk = problems.random_walk(256)
    truth, features = np.asarray(mg.evaluate(walk).value), td.tabular(256)
    learners = {
        "TD(0), step 0.1": td.TD(features, step_size=0.1),
        "S-MGTD, untuned": td.SimultaneousMultigridTD(features, td.build_interpolators(walk)),
    }
    print(f"\nRandom walk, 256 states, {NUM_SEEDS} seeds: RMS error as a share of the initial one")
    shown = np.array([10, 25, 50, 100])
    print("  transitions    " + "".join(f"{count:>10,}" for count in shown * RECORD_EVERY))
    curves = {}
    for name, learner in learners.items():
        _, history = td.run(
            jax.random.key(0),
            learner,
            td.simulator(walk),
            NUM_STEPS,
            num_seeds=NUM_SEEDS,
            record_every=RECORD_EVERY,
        )
        curves[name] = np.linalg.norm(np.asarray(history) - truth, axis=-1) / np.linalg.norm(truth)
        print(f"  {name}" + "".join(f"{error:10.1%}" for error in curves[name].mean(axis=0)[shown - 1]))
    return curves


def draw(pyplot: Any, value: np.ndarray, curves: dict[str, np.ndarray], path: str) -> None:
    from mgjax import plot

    figure, (left, right) = pyplot.subplots(1, 2, figsize=(10, 3.6), layout="constrained")
    plot.values(mg.Grid([-1, -4], [1, 4], value.shape), value.ravel(), left)
    left.set(title="Mountain car: pushing the way it moves", xlabel="position", ylabel="velocity")
    left.locator_params(nbins=4)
    for name, curve in curves.items():
        plot.curves(np.arange(RECORD_EVERY, NUM_STEPS + 1, RECORD_EVERY) / 1000, curve, right, label=name)
    right.set(
        title=f"Random walk: mean of {NUM_SEEDS} seeds",
        xlabel="thousand transitions",
        ylabel="relative RMS error",
        yscale="log",
    )
    right.legend()
    figure.savefig(path, dpi=90)
    print(f"\nSaved {path}")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m mgjax", description=__doc__)
    parser.add_argument("--plot", metavar="FILE", help="save a picture; needs matplotlib")
    path = parser.parse_args().plot
    if path:
        try:
            from matplotlib import pyplot
        except ImportError:
            parser.error("--plot needs matplotlib: pip install matplotlib")
    value, curves = evaluate_car(), learn_walk()
    if path:
        draw(pyplot, value, curves, path)


if __name__ == "__main__":
    main()
