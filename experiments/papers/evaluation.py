"""Policy evaluation with a known model: Figures 6.2 and 6.5 to 6.9 of Ziv (2004)."""

import math
from pathlib import Path
from typing import Any

import jax
import matplotlib.pyplot as plt
import numpy as np

import mgjax as mg
from experiments.common import markdown_table, save
from mgjax import problems

TARGET = 1e-10
SMOOTHERS = {"VI": mg.Richardson(), "GS": mg.GaussSeidel("index")}
COARSENINGS = {"aggregation": mg.StrictAggregation(), "Ruge-Stüben": mg.RugeStuben()}

# The residual's 2-norm at the start and after each iteration, and the computational units spent.
Curve = tuple[np.ndarray, np.ndarray]


def converge(mrp: mg.MRP, method: Any, limit: int) -> Curve:
    history = mg.iterate(mrp, method, limit)
    norms = np.asarray(history.residual_norms)
    end = np.argmax(norms <= TARGET) + 1 if norms.min() <= TARGET else norms.size
    return norms[:end], np.asarray(history.work)[:end]


def compare(
    mrp: mg.MRP, levels: int, sweeps: tuple[int, int] = (1, 1), smoothers: bool = True
) -> dict[str, Curve]:
    limit = math.ceil(32 / float(mrp.complement))
    curves = {name: converge(mrp, smoother, limit) for name, smoother in SMOOTHERS.items() if smoothers}
    for name, coarsening in COARSENINGS.items():
        hierarchy = mg.build_hierarchy(mrp, coarsening, max_levels=levels, cycle=mg.Cycle("V", *sweeps))
        curves[name] = converge(mrp, hierarchy, 600)
    return curves


def cost(curve: Curve) -> str:
    """Iterations/units to the target."""
    count, units = len(curve[0]) - 1, curve[1][-1]
    text = f"{count}" if units == count else f"{count}/{units:.{int(units < 20)}f}"
    return text if curve[0][-1] <= TARGET else f"over {text}"


def draw_curves(curves: dict[str, Curve], title: str, output: Path, name: str) -> None:
    figure, panels = plt.subplots(1, 2, figsize=(10, 3.5), sharey=True, layout="constrained")
    for panel, scale in zip(panels, ("linear", "log"), strict=True):
        for label, (norms, work) in curves.items():
            panel.plot(np.maximum(work, 1), norms, label=label)
        panel.set(xscale=scale, yscale="log", xlabel="computational units")
    panels[0].set_ylabel("residual norm")
    panels[0].legend()
    figure.suptitle(title)
    save(figure, output, name)


def draw_effort(runs: dict[int, dict[str, Curve]], label: str, scale: str, output: Path, name: str) -> None:
    figure, (left, right) = plt.subplots(1, 2, figsize=(10, 3.5), layout="constrained")
    for method in next(iter(runs.values())):
        left.plot(list(runs), [len(run[method][0]) - 1 for run in runs.values()], "o-", label=method)
        right.plot(list(runs), [run[method][1][-1] for run in runs.values()], "o-")
    left.set(xlabel=label, xscale=scale, yscale="log", ylabel="iterations to a residual of 1e-10")
    right.set(xlabel=label, xscale=scale, yscale="log", ylabel="computational units")
    for panel in (left, right):
        panel.set_xticks(list(runs), list(runs))
        panel.set_xticks([], minor=True)
    figure.legend(loc="outside right center")
    save(figure, output, name)


def optimal_car(side: int) -> tuple[mg.MDP, mg.Optimum]:
    car = problems.mountain_car(side)
    return car, mg.policy_iteration(car, rtol=1e-10)


def _walk(output: Path, quick: bool) -> list[tuple[str, str, str]]:
    figure, panel = plt.subplots(figsize=(5, 3))
    panel.plot(mg.evaluate(problems.random_walk(256)).value)
    panel.set(xlabel="state", ylabel="value", title="The random walk's value")
    save(figure, output, "ziv-6-02")

    walk, depth = (problems.random_walk(64), 3) if quick else (problems.random_walk(1000), 6)
    curves = compare(walk, depth)
    draw_curves(
        curves, f"Random walk, {walk.num_states} states, {depth} levels, 1 + 1 sweeps", output, "ziv-6-05"
    )
    flat = {name: curves[name] for name in SMOOTHERS}
    by_depth = {
        levels: curves if levels == depth else flat | compare(walk, levels, smoothers=False)
        for levels in ([depth] if quick else range(2, 9))
    }
    draw_effort(by_depth, "levels", "linear", output, "ziv-6-06")
    by_size = (
        {64: curves} if quick else {2**k: compare(problems.random_walk(2**k), k - 2) for k in range(7, 12)}
    )
    draw_effort(by_size, "states", "log", output, "ziv-6-07")
    small, large = min(by_size), max(by_size)
    growth = [large * by_size[large][name][1][-1] / (small * by_size[small][name][1][-1]) for name in curves]
    published = "38203", "19103", "130/1174", "3/23"
    return [
        *(
            (f"6.5, walk: {name}", theirs, cost(curves[name]))
            for name, theirs in zip(curves, published, strict=True)
        ),
        (
            f"6.7, growth from {small} to {large} states: {', '.join(curves)}",
            "271, 270, 66, 13",
            ", ".join(f"{factor:.0f}" for factor in growth),
        ),
    ]


def _car(output: Path, quick: bool) -> list[tuple[str, str, str]]:
    rows = []
    for name, side, levels, published in (
        ("6-08", 100, 9, ("2081", "952", "340 units", "566 units")),
        ("6-09", 30, 6, ("", "", "153 units", "369 units", "1360 units", "over 5000 units")),
    )[quick:]:
        side, levels = (12, 3) if quick else (side, levels)
        car, best = optimal_car(side)
        chain = car.under(best.policy)
        curves = compare(chain, levels, (3, 2))
        for form in ("least-squares", "kaczmarz") if name == "6-09" else ():
            hierarchy = mg.build_hierarchy(
                chain, mg.RugeStuben(), max_levels=levels, cycle=mg.Cycle("V", 3, 2), form=form
            )
            curves[form] = converge(chain, hierarchy, 600)
        draw_curves(
            curves, f"Mountain car, {side} × {side}, {levels} levels, 3 + 2 sweeps", output, f"ziv-{name}"
        )
        rows += [
            (f"6.{name[-1]}, car {side} × {side}: {method}", theirs, cost(curves[method]))
            for method, theirs in zip(curves, published, strict=True)
            if theirs
        ]
    return rows


def reproduce(output: Path, quick: bool) -> str:
    with jax.enable_x64(True):
        return markdown_table(("figure", "thesis", "mgjax"), _walk(output, quick) + _car(output, quick))
