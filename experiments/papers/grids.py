"""What the coarsening chooses: Figures 6.10 to 6.13 of Ziv (2004)."""

from pathlib import Path

import jax
import matplotlib.pyplot as plt
import numpy as np
import scipy.sparse as sp

import mgjax as mg
from experiments.common import save
from experiments.papers.evaluation import optimal_car
from mgjax import plot, problems


def car_grid(side: int) -> mg.Grid:
    return mg.Grid([-1, -4], [1, 4], (side, side))


def coarsen(mrp: mg.MRP, levels: int) -> tuple[np.ndarray, list[np.ndarray]]:
    """The deepest level that keeps each state as a grid point, and each state's region on each level."""
    matrix = sp.csr_array(sp.eye_array(mrp.num_states) - float(mrp.discount) * mrp.to_scipy())
    points, depth, regions = (
        np.arange(mrp.num_states),
        np.zeros(mrp.num_states, int),
        [np.arange(mrp.num_states)],
    )
    for level in range(1, levels):
        interpolator, restrictor, coarse = mg.StrictAggregation()(matrix, level - 1)
        matrix, points = restrictor @ matrix @ interpolator, points[coarse]
        depth[points] = level
        regions.append(interpolator.indices[regions[-1]])
    return depth, regions


def shades(regions: np.ndarray) -> np.ndarray:
    return np.random.default_rng(0).random(regions.max() + 1)[regions]


def _walk(output: Path) -> None:
    depth, regions = coarsen(problems.random_walk(64), 5)
    figure, panel = plt.subplots(figsize=(9, 2.2))
    for level in range(5):
        panel.scatter(
            points := np.flatnonzero(depth >= level), np.full(points.size, level), s=8 + 12 * level, c="k"
        )
    panel.set(xlabel="state", ylabel="level", title="Grid points of the random walk")
    save(figure, output, "ziv-6-10")
    figure, panel = plt.subplots(figsize=(9, 2.2))
    panel.imshow(np.array(regions) % 2, aspect="auto", origin="lower", cmap="gray", vmin=-1, vmax=1.5)
    panel.set(xlabel="state", ylabel="level", title="Influence regions of the random walk")
    save(figure, output, "ziv-6-11")


def _car(output: Path, side: int) -> None:
    car, best = optimal_car(side)
    depth, optimal = coarsen(car.under(best.policy), 9)
    position, velocity = car_grid(side).states.T
    figure, panel = plt.subplots(figsize=(7, 6))
    dots = panel.scatter(position, velocity, s=0.3 + depth**2 / 2, c=depth, cmap="viridis_r")
    figure.colorbar(dots, label="deepest level")
    panel.set(xlabel="position", ylabel="velocity", title="Grid points under the optimal policy")
    save(figure, output, "ziv-6-12")

    _, random = coarsen(car.under(np.full((side**2, 2), 0.5)), 9)
    figure, panels = plt.subplots(2, 3, figsize=(10, 6), sharex=True, sharey=True, layout="constrained")
    for row, name, regions in zip(panels, ("optimal", "random"), (optimal, random), strict=True):
        for panel, level in zip(row, (3, 6, 8), strict=True):
            plot.values(car_grid(side), shades(regions[level]), panel, label=None, cmap="gray")
            panel.set_title(f"{name} policy, level {level}")
    figure.supxlabel("position")
    figure.supylabel("velocity")
    save(figure, output, "ziv-6-13")


def reproduce(output: Path, quick: bool) -> str:
    with jax.enable_x64(True):
        _walk(output)
        _car(output, 12 if quick else 100)
    return "Figures 6.10 to 6.13 are pictures only."
