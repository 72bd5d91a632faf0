"""Multigrid TD with no tuning, against tuned TD(λ) and against solving the chain estimated so far.

All see the same trajectories. The measure is the number of samples until the RMS error in value,
weighted by the stationary distribution and averaged over seeds, is 10% of the initial one.
"""

from functools import partial
from itertools import product
from pathlib import Path

import jax
import matplotlib.pyplot as plt
import numpy as np
import scipy.sparse as sp
from scipy.sparse.linalg import spsolve

import mgjax as mg
from experiments.common import markdown_table, save
from mgjax import plot, problems, td

NUM_RECORDS = 100
TARGET = 0.1
DECAYS, STEP_SIZES = (0.95, 0.99, 1.0), (0.003, 0.01, 0.03, 0.1, 0.3, 1.0)


def grid(reward) -> mg.MRP:
    x, y = (np.array(np.divmod(np.arange(1024), 32)) + 0.5) / 32
    return problems.grid_walk(32, 0.999).replace(reward=reward(x, y))


# Each problem, how many samples it is given, and whether it drifts.
PROBLEMS = {
    "walk 256": (partial(problems.random_walk, 256), 200_000, False),
    "walk 1024": (partial(problems.random_walk, 1024), 2_000_000, False),
    "grid, smooth reward": (
        partial(grid, lambda x, y: np.cos(np.pi * x) + np.cos(np.pi * y) * np.cos(2 * np.pi * x)),
        1_500_000,
        False,
    ),
    "grid, reward in a corner": (partial(grid, lambda x, y: 1.0 * (x + y < 1.5 / 32)), 1_500_000, False),
    "four rooms": (problems.four_rooms, 1_500_000, False),
    "ring with drift": (problems.drifting_ring, 100_000, True),
    "cycle": (partial(problems.drifting_ring, forward=1), 20_000, True),
}


class Contest:
    def __init__(self, mrp: mg.MRP, num_steps: int, num_seeds: int):
        self.mrp, self.num_steps, self.num_seeds = mrp, num_steps, num_seeds
        self.key, self.simulator = jax.random.key(0), td.simulator(mrp)
        self.features, self.every = td.tabular(mrp.num_states), num_steps // NUM_RECORDS
        self.error = jax.tree_util.Partial(
            td.rms_error, target=mg.evaluate(mrp).value, distribution=td.stationary_distribution(mrp)
        )
        self.initial = float(self.error(np.zeros(mrp.num_states)))

    def errors(self, learner: td.Learner, num_seeds: int | None = None) -> np.ndarray:
        """[seeds, records], relative to the initial error. A seed that diverges gives infinity."""
        job = self.key, learner, self.simulator, self.num_steps, num_seeds or self.num_seeds, self.every
        return np.nan_to_num(td.run(*job, record=self.error, throw=False)[1] / self.initial, nan=np.inf)

    def averaged_errors(self, learner: td.Learner) -> np.ndarray:
        """The errors of the mean of the records so far, each weighted by its time."""
        job = self.key, learner, self.simulator, self.num_steps, self.num_seeds, self.every
        times = np.arange(1, NUM_RECORDS + 1)[:, None]
        means = np.cumsum(times * td.run(*job)[1], axis=1) / np.cumsum(times, axis=0)
        return np.asarray(self.error(means)) / self.initial

    def tuned(self, num_seeds: int) -> tuple[str, np.ndarray]:
        """TD(λ) with replacing traces, at the grid's best setting on the first few seeds."""

        def score(setting):
            mean = self.errors(td.TD(self.features, *setting, replacing=True), num_seeds).mean(axis=0)
            return np.argmax(np.r_[mean, 0] <= TARGET), mean[-NUM_RECORDS // 5 :].mean()

        best = min(product(STEP_SIZES, DECAYS), key=score)
        return "α = {}, λ = {}".format(*best), self.errors(td.TD(self.features, *best, replacing=True))

    def model_errors(self) -> np.ndarray:
        """The errors of the estimated chain's value, in which unvisited states are worth 0."""
        drawn, size = td.sample(self.key, self.simulator, self.num_steps, self.num_seeds), self.mrp.num_states
        shape = self.num_seeds, NUM_RECORDS, self.every
        columns = (
            np.asarray(column).reshape(shape)
            for column in (drawn.observation, drawn.reward, drawn.next_observation)
        )
        values, discount = [], 1 - float(self.mrp.complement)
        for seed in zip(*columns, strict=True):
            counts, rewards = sp.csc_array((size, size)), np.zeros(size)
            for here, reward, after in zip(*seed, strict=True):
                counts += sp.csc_array((np.ones(self.every), (here, after)), shape=(size, size))
                rewards += np.bincount(here, reward, size)
                values.append(
                    spsolve(
                        sp.diags_array(np.maximum(counts.sum(axis=1), 1), format="csc") - discount * counts,
                        rewards,
                    )
                )
        return np.asarray(self.error(np.reshape(values, (*shape[:2], size)))) / self.initial

    def samples_needed(self, errors: np.ndarray) -> str:
        reached = errors.mean(axis=0) <= TARGET
        return (
            f"{(reached.argmax() + 1) * self.every / 1000:g}"
            if reached.any()
            else f"over {self.num_steps / 1000:g}"
        )


def compare(name: str, quick: bool) -> tuple[list[str], dict[str, np.ndarray]]:
    """One row of the table, and its curves."""
    make, num_steps, drifts = PROBLEMS[name]
    contest = Contest(make(), num_steps // 10 if quick else num_steps, 4 if quick else 48)
    untuned = partial(td.SimultaneousMultigridTD, contest.features, td.build_interpolators(contest.mrp))
    setting, tuned = contest.tuned(4 if quick or num_steps > 10**6 else 48)
    curves = {
        "S-MGTD, untuned": contest.errors(untuned()),
        "TD(λ), tuned": tuned,
        "estimated model": contest.model_errors(),
    }
    if drifts:
        curves["S-MGTD(1), untuned"] = contest.errors(untuned(trace_decay=1.0))
        curves["S-MGTD, records averaged"] = contest.averaged_errors(untuned())
    counts = [contest.samples_needed(errors) for errors in curves.values()]
    return [name, counts[0], *(counts[3:] or ["", ""]), f"{counts[1]} ({setting})", counts[2]], curves


def summarise(results: list, output: Path) -> str:
    figure, axes = plt.subplots(2, 4, figsize=(12, 5.5), sharey=True, layout="constrained")
    for axis, (row, curves) in zip(axes.flat, results, strict=False):
        share = np.arange(1, NUM_RECORDS + 1) / NUM_RECORDS
        for label, errors in curves.items():
            plot.curves(share, errors, axis, label=label)
        axis.axhline(TARGET, color="black", linestyle=":")
        axis.set(
            title=row[0], xlabel=f"share of {PROBLEMS[row[0]][1]:,} samples", yscale="log", ylim=(0.02, 1.2)
        )
    for axis in axes.flat[len(results) :]:
        axis.axis("off")
    axes[0, 0].set_ylabel("relative RMS error")
    axes[-1, -1].legend(*axes.flat[len(results) - 1].get_legend_handles_labels(), loc="center")
    save(figure, output, "untuned_multigrid_td")
    header = [
        "thousands of samples",
        "S-MGTD, untuned",
        "with λ = 1",
        "with records averaged",
        "TD(λ), tuned",
        "estimated model",
    ]
    return markdown_table(header, [row for row, _ in results])


def reproduce(output: Path, quick: bool) -> str:
    return summarise([compare(name, quick) for name in (["cycle"] if quick else PROBLEMS)], output)
