"""Optimal control of the mountain car: Figures 6.4, 6.14 and 6.15 of Ziv (2004)."""

import functools
from pathlib import Path
from typing import Any

import jax
import matplotlib.pyplot as plt
import numpy as np

import mgjax as mg
from experiments.common import markdown_table, save
from experiments.papers.evaluation import COARSENINGS, TARGET, optimal_car
from experiments.papers.grids import car_grid
from mgjax import plot

PUBLISHED = {
    "VI": ("1247", "3675"),
    "modified PI": ("250/750", "735/2205"),
    "PI": ("21", "38"),
    "aggregation": ("18/140", "32/250"),
    "Ruge-Stüben": ("20/275", "22/308"),
}
# An action that loses less than this counts as optimal, since some states tie.
TIE = 1e-9


class _Reached(Exception):
    pass


def trace(car: mg.MDP, best: mg.Optimum, method: str, levels: int) -> np.ndarray:
    """After each iteration: the units spent, the share of states with a wrong action, and the residual."""
    transition, losses = car.to_scipy(), -np.asarray(mg.advantages(car, best.value))
    states, unit = np.arange(car.num_states), 2 * transition.nnz + 3 * car.num_states
    sweeps = {"VI": 0, "modified PI": 4, "PI": 100}
    # The cost of evaluating the current policy, in sweeps under it, and that policy.
    cost, policies, rows = (
        [sweeps.get(method, 0)],
        [np.asarray(car.reward).argmax(axis=1)],
        [(0.0, 1.0, np.nan)],
    )

    def build(chain: mg.MRP) -> mg.Hierarchy:
        hierarchy = mg.build_hierarchy(
            chain, COARSENINGS[method], max_levels=levels, cycle=mg.Cycle("V", 3, 2)
        )
        cost[0] = hierarchy.cycle_operations / (2 * chain.to_scipy().nnz + car.num_states)
        return hierarchy

    def record(value: np.ndarray, policy: np.ndarray) -> None:
        sweep = 2 * np.diff(transition.indptr)[2 * states + policies[-1]].sum() + car.num_states
        quality = np.asarray(car.reward) + float(car.discount) * (transition @ value).reshape(-1, 2)
        residual = np.linalg.norm(quality.max(axis=1) - value)
        rows.append(
            (rows[-1][0] + 1 + cost[0] * sweep / unit, np.mean(losses[states, policy] > TIE), residual)
        )
        policies[0] = policy
        if residual <= TARGET:
            raise _Reached

    solve: Any = functools.partial(mg.policy_iteration, evaluation=sweeps.get(method, build))
    try:
        solve(
            car, rtol=1e-14, callback=record, throw=False, max_iterations=10**4 if method in sweeps else 100
        )
    except _Reached:
        return np.array(rows[1:])
    raise RuntimeError(f"{method} did not reach the target")


def draw_optimum(car: mg.MDP, best: mg.Optimum, side: int, output: Path) -> None:
    figure, (left, right) = plt.subplots(1, 2, figsize=(10, 3.8), layout="constrained")
    grid = car_grid(side)
    plot.values(grid, best.value, left)
    plot.policy(grid, best.policy, right, names=["left", "right"])
    # The mean position and velocity of the cars that set out from rest and are still on the hill.
    chain, mass, path = (
        car.under(best.policy).to_scipy().T,
        np.eye(1, side**2, side // 4 * side + side // 2)[0],
        [],
    )
    nodes = np.asarray(grid.states).T
    while mass.sum() > 0.5 and len(path) < 100 * side:
        path.append(nodes @ mass / mass.sum())
        mass = chain @ mass
    right.plot(*np.transpose(path), color="white", label="mean path from rest")
    right.legend(loc="lower right", facecolor="gray")
    left.set(title="Optimal value", xlabel="position", ylabel="velocity")
    right.set(title="Optimal policy", xlabel="position")
    save(figure, output, "ziv-6-04")


def reproduce(output: Path, quick: bool) -> str:
    side = 12 if quick else 100
    with jax.enable_x64(True):
        car, best = optimal_car(side)
        draw_optimum(car, best, side, output)
        traces = {
            method: trace(car, best, method, 2 if quick else 9)
            for method in list(PUBLISHED)[: 4 if quick else 5]
        }
    for column, label, name in (
        (1, "share of states with a wrong action", "ziv-6-14"),
        (2, "residual norm", "ziv-6-15"),
    ):
        figure, (left, right) = plt.subplots(1, 2, figsize=(10, 3.5), sharey=True, layout="constrained")
        for method, rows in traces.items():
            left.loglog(np.arange(1, len(rows) + 1), rows[:, column], label=method)
            right.loglog(rows[:, 0], rows[:, column])
        left.set(xlabel="iterations", ylabel=label)
        right.set(xlabel="computational units")
        left.legend()
        save(figure, output, name)

    def cost(method: str, count: int) -> str:
        return f"{count}" if method in ("VI", "PI") else f"{count}/{traces[method][count - 1, 0]:.0f}"

    table = []
    for method, rows in traces.items():
        settled = min(len(rows), np.flatnonzero(rows[:, 1]).max(initial=-1) + 2)
        table.append(
            (
                method,
                PUBLISHED[method][0],
                cost(method, settled),
                PUBLISHED[method][1],
                cost(method, len(rows)),
            )
        )
    return markdown_table(
        ("car control", "6.14, optimal policy: thesis", "mgjax", "6.15, residual: thesis", "mgjax"), table
    )
