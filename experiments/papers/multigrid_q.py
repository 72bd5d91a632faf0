"""Anderson and Crawford-Hines (1994): Figures 3 to 5, and the same method on a grid world."""

from functools import partial
from itertools import product
from pathlib import Path

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np

from experiments.common import markdown_table, save
from mgjax import problems, td

MAGNITUDE = 0.15  # of the initial error. The paper gives none; this one was chosen to fit its results.
STEP_SIZES, DECAYS = (0.3, 0.45, 0.6, 0.8, 1.0), (0.0, 0.25, 0.5, 0.75)


def optimal_table(mdp) -> np.ndarray:
    moves, table = mdp.to_scipy(), np.zeros(mdp.reward.shape)
    for _ in range(500):
        table = np.asarray(mdp.reward) + float(mdp.discount) * (moves @ table.max(axis=1)).reshape(
            table.shape
        )
    return table


def wave(size: int, periods: int, square: bool = False) -> np.ndarray:
    """An error on both actions, of the same mean size whatever its shape. No periods gives a constant."""
    error = np.sin(2 * np.pi * periods * (np.arange(size) + 0.5) / size) if periods else np.ones(size)
    error = np.sign(error) if square else error
    return (MAGNITUDE * error / abs(error).mean())[:, None]


def total_error(optimal, table):
    return abs(table - optimal).sum()


def errors(levels, error, num_steps, num_seeds, rescale, setting, seed=0, every=1):
    """Σ|Q - Q*|, [seeds, records]. A setting is the step size, λ, and the coarse phases' lengths."""
    with jax.ensure_compile_time_eval():
        optimal = optimal_table(levels[0][0])
    learner = td.MultigridQ(*levels, setting[0], setting[1], setting[2:], rescale=rescale)
    options = {
        "state": learner.init(optimal + error),
        "record": jax.tree_util.Partial(total_error, optimal.ravel()),
        "throw": False,
    }
    return td.run(jax.random.key(seed), learner, learner.simulator, num_steps, num_seeds, every, **options)[1]


def finest(levels):
    return levels[0][:1], ()


def tuned(levels, error, num_steps, num_seeds, rescale, lengths):
    """The mean curve, on fresh seeds, of the setting with the least area on 33 runs."""
    count = len(levels[1])
    # Each coarse phase is as long as the next finer one, or half as long.
    phases = {
        tuple(length // ratio**level for level in range(count)) for length in lengths for ratio in (1, 2)
    }
    settings = np.array(
        [(*first, *second) for first, second in product(product(STEP_SIZES, DECAYS), sorted(phases))]
    )
    curves = partial(errors, levels, error, num_steps)
    areas = jax.jit(jax.vmap(lambda setting: curves(min(33, num_seeds), rescale, setting, every=10).sum()))(
        settings
    )
    best = settings[jnp.nanargmin(areas)]
    return np.asarray(curves(num_seeds, rescale, best, seed=1).mean(axis=0))


def plot(axis, curve, **style):
    curve = np.asarray(curve).T
    axis.plot(np.arange(1, len(curve) + 1), curve, **style)
    axis.set(xlabel="updates", ylabel="Σ|Q - Q*|")


def figures_3_and_4(output: Path) -> None:
    levels = problems.corridor_levels(16, 3)
    figure, axis = plt.subplots(figsize=(5, 3.4))
    plot(
        axis,
        errors(levels, wave(16, 2), 1000, 33, False, (0.5, 0, 200, 100)),
        color="C0",
        alpha=0.3,
        linewidth=0.7,
    )
    axis.set_title("33 runs, interpolated after 100 and 300 updates")
    save(figure, output, "anderson_3")

    figure, axis = plt.subplots(figsize=(5, 3.4))
    for periods in 1, 2, 4, 8:
        curve = errors(finest(levels), wave(16, periods, square=True), 1000, 330, False, (0.5, 0)).mean(
            axis=0
        )
        plot(axis, curve, label=f"{periods} period square wave")
    axis.set_title("Q-learning, by the initial error")
    axis.legend()
    save(figure, output, "anderson_4")


def reproduce(output: Path, quick: bool) -> str:
    figures_3_and_4(output)
    short, long, world = (
        problems.corridor_levels(16, 3),
        problems.corridor_levels(32, 4),
        problems.grid_world_levels(9, 3),
    )
    # The models, the initial error, the updates, the phase lengths to try, and the paper's reduction.
    tasks = {
        "16 states, 2 periods": (short, wave(16, 2), 1000, (10, 20, 40, 60, 100), 40),
        "16 states, bias": (short, wave(16, 0), 1000, (10, 20, 40, 60, 100), 15),
        "32 states, 4 periods": (long, wave(32, 4), 3000, (20, 40, 80, 160), 50),
        "9 × 9 grid world, from zero": (world, -optimal_table(world[0][0]), 4000, (200, 600), ""),
    }
    tasks = dict(list(tasks.items())[:1]) if quick else tasks
    figure, axes = plt.subplots(
        1, len(tasks), figsize=(3.3 * len(tasks), 3), squeeze=False, layout="constrained"
    )
    rows = []
    for axis, (name, (levels, error, num_steps, lengths, paper)) in zip(axes[0], tasks.items(), strict=True):
        job = error, num_steps, 8 if quick else 990
        curves = {
            "Q(λ)": tuned(finest(levels), *job, False, (0,)),
            "multigrid, as in the paper": tuned(levels, *job, False, lengths),
            "multigrid, gaps rescaled": tuned(levels, *job, True, lengths),
        }
        for label, curve in curves.items():
            plot(axis, curve, label=label)
        axis.set_title(name)
        plain, *areas = (curve.sum() for curve in curves.values())
        rows.append([name, paper, *(f"{100 * (1 - area / plain):.0f}" for area in areas)])
    axes[0, 0].legend(fontsize="small")
    save(figure, output, "anderson_5")
    return markdown_table(["reduction in area, %", "paper", "`rescale=False`", "default"], rows)
