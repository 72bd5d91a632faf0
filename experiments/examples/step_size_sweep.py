"""Step sizes × seeds as one `vmap`: TD and multigrid TD on the random walk."""

from functools import partial
from pathlib import Path

import jax
import matplotlib.pyplot as plt
import numpy as np

from experiments.common import parse_arguments, save
from mgjax import plot, problems, td


def main(output: Path, quick: bool) -> dict[str, float]:
    """Returns each learner's error at its best step size."""
    size, num_seeds, num_steps = (32, 4, 2000) if quick else (256, 100, 100_000)
    mrp, features = problems.random_walk(size), td.tabular(size)
    simulator, value = td.simulator(mrp), td.fixed_point(mrp, features)
    multigrid = partial(td.SimultaneousMultigridTD, features, td.grid_interpolators(size))

    def errors(make_learner, step_size):
        # With throw=False a step size that diverges gives NaN, and the others are kept.
        _, history = td.run(
            jax.random.key(0), make_learner(step_size), simulator, num_steps, num_seeds, throw=False
        )
        return td.rms_error(history[:, -1], value)

    step_sizes, best = np.geomspace(0.002, 2, 16), {}
    figure, axis = plt.subplots(figsize=(6, 3.6))
    for name, make_learner in {"TD(0)": partial(td.TD, features), "multigrid TD": multigrid}.items():
        by_seed = jax.jit(jax.vmap(partial(errors, make_learner)))(step_sizes).T
        plot.curves(step_sizes, by_seed, axis, marker=".", label=name)
        best[name] = float(np.nanmin(by_seed.mean(axis=0)))
    best["multigrid TD, untuned"] = float(errors(multigrid, None).mean())
    axis.axhline(best["multigrid TD, untuned"], color="black", linestyle=":", label="multigrid TD, untuned")
    axis.set(
        xscale="log",
        yscale="log",
        xlabel="step size",
        ylabel=f"RMS error after {num_steps:,} steps",
        ylim=(min(best.values()) / 2, 2 * abs(value).max()),
    )
    axis.legend()
    save(figure, output, "step_size_sweep")
    for name, error in best.items():
        print(f"{name}: RMS error {error:.1f}")
    return best


if __name__ == "__main__":
    arguments = parse_arguments(__doc__)
    main(arguments.output, arguments.quick)
