"""The learning results of Ziv (2004): Figure 5.2, Table 5.1 and Figures 6.16 to 6.20."""

from functools import partial
from itertools import accumulate
from pathlib import Path

import jax
import matplotlib.pyplot as plt
import numpy as np

from experiments.common import markdown_table, save
from experiments.papers import learning_untuned
from mgjax import problems, td

STEP_SIZE = 0.1
COARSEST = {"TD": None, "LSPE": partial(td.LSPE, step_size=0.1, regularization=10), "LSTD": td.LSTD}


class Walk:
    """The set-up of section 6.5: the walk, strict pairs, and the bias of many seeds' weights."""

    def __init__(self, quick: bool):
        self.size, self.num_seeds, self.scale = (32, 8, 50) if quick else (256, 200, 1)
        self.mrp, self.features = problems.random_walk(self.size), td.tabular(self.size)
        self.interpolators = td.grid_interpolators(self.size, 6, aggregation=True)
        self.target = td.fixed_point(self.mrp, self.features)

    def level_based(self, schedule: str, coarsest: str = "TD") -> td.Learner:
        options = {"schedule": schedule, "phase_steps": 5000 // self.scale, "coarsest": COARSEST[coarsest]}
        return td.LevelBasedMultigridTD(self.features, self.interpolators, STEP_SIZE, **options)

    def bias(self, learner, num_steps, iid=True, num_seeds=None, to_finest=None):
        """Thousands of steps, and the bias then, beginning before the first step."""
        num_steps //= self.scale
        simulator, every = td.simulator(self.mrp, iid), num_steps // 250
        _, history = td.run(
            jax.random.key(0), learner, simulator, num_steps, num_seeds or self.num_seeds, every
        )
        history = history if to_finest is None else history @ to_finest.T
        bias = np.r_[np.linalg.norm(self.target), td.bias(history, self.target)]
        return np.arange(len(bias)) * every / 1000, bias


def smoothing(output: Path, quick: bool) -> str:
    """TD(0)'s mean error from eigenvectors of A. With no reward, the weights are the error."""
    size, num_steps, num_seeds = 64, 10_000, 50 if quick else 2000
    mrp = problems.random_walk(size, edge_reward=0, step_reward=0)
    shares = np.asarray(td.stationary_distribution(mrp))
    matrix = shares[:, None] * (np.eye(size) - float(mrp.discount) * mrp.to_scipy().toarray())
    eigenvalues, eigenvectors = (part[..., [0, 10, 16]] for part in np.linalg.eigh(matrix))
    starts = np.c_[eigenvectors, eigenvectors.sum(axis=1) / 3**0.5].T
    names = ["v₁", "v₁₁", "v₁₇", "their mean"]

    learner, simulator = td.TD(td.tabular(size), STEP_SIZE), td.simulator(mrp, iid=True)
    figure, axes = plt.subplots(4, 2, figsize=(8, 7), sharex="col", layout="constrained")
    steps, rows = np.arange(1, 51) * num_steps // 50, []
    for index, (name, start) in enumerate(zip(names, starts, strict=True)):
        job = jax.random.key(0), learner, simulator, num_steps, num_seeds, steps[0]
        errors = np.asarray(td.run(*job, state=learner.init(start))[1].mean(axis=0))
        predicted = (1 - STEP_SIZE * eigenvalues) ** steps[:, None] * eigenvalues * (start @ eigenvectors)
        axes[index, 0].plot(start)
        axes[index, 0].set_ylabel(name)
        axes[index, 1].semilogy(steps, np.linalg.norm(errors @ matrix, axis=1), label="TD(0)")
        axes[index, 1].semilogy(steps, np.linalg.norm(predicted, axis=1), "k:", label="equation (5.1.13)")
        final = errors[-1] @ eigenvectors / np.linalg.norm(errors[-1])
        rows.append(
            [name, *(", ".join(f"{abs(x):.2f}" for x in part) for part in (start @ eigenvectors, final))]
        )
    axes[0, 0].set_title("initial error")
    axes[0, 1].set_title("residual of the mean weights")
    axes[0, 1].legend()
    axes[-1, 0].set_xlabel("state")
    axes[-1, 1].set_xlabel("steps")
    save(figure, output, "ziv_5_2")
    thesis = ["1, 0, 0", "0.00, 1, 0.00", "0.00, 0.00, 0.92", "1, 0, 0"]
    header = ["initial error", "initial correlations", "final correlations", "final, thesis"]
    return markdown_table(header, [[*row, printed] for row, printed in zip(rows, thesis, strict=True)])


def draw(output: Path, name: str, curves: dict, title: str) -> None:
    figure, axes = plt.subplots(figsize=(6, 3.6))
    for label, curve in curves.items():
        axes.semilogy(*curve, label=label)
    axes.set(xlabel="thousands of steps", ylabel="norm of the bias", title=title)
    axes.legend(fontsize="small")
    save(figure, output, name)


def single_levels(walk: Walk, output: Path) -> None:
    matrices = (np.asarray(matrix.todense()) for matrix in walk.interpolators)
    curves = {
        f"{matrix.shape[1]} features": walk.bias(
            td.TD(matrix, STEP_SIZE), 2_000_000, num_seeds=5, to_finest=matrix
        )
        for matrix in accumulate(matrices, np.matmul, initial=np.eye(walk.size))
    }
    draw(output, "ziv_6_16", curves, "TD(0) on one level")

    figure, axes = plt.subplots(2, figsize=(6, 3), sharex=True, layout="constrained")
    phases = np.arange(31)
    for axis, name, levels in zip(
        axes, ["refinement", "V-cycle"], [np.maximum(5 - phases, 0), 5 - abs(5 - phases % 10)], strict=True
    ):
        axis.step(5 * phases, levels, where="post")
        axis.set(ylabel=f"level, {name}", ylim=(5.5, -0.5))
    axes[1].set_xlabel("thousands of steps")
    save(figure, output, "ziv_6_17")


def time_to_halve(steps: np.ndarray, bias: np.ndarray) -> str:
    after = np.argmax(bias <= bias[0] / 2)
    return (
        f"{np.interp(bias[0] / 2, bias[[after, after - 1]], steps[[after, after - 1]]):.3g}"
        if after
        else "not reached"
    )


def halving(walk: Walk, output: Path) -> list[list]:
    simultaneous = partial(td.SimultaneousMultigridTD, walk.features, walk.interpolators)
    learners = {
        "TD": (td.TD(walk.features, STEP_SIZE), 654, 750_000),
        "LB-MGTD, grid refinement": (walk.level_based("refinement"), 370, 750_000),
        "LB-MGTD, V-cycle": (walk.level_based("v_cycle"), 76, 250_000),
        "S-MGTD, α/6 a level": (simultaneous(STEP_SIZE / 6), 62, 250_000),
        "S-MGTD, α a level": (simultaneous(STEP_SIZE), "", 50_000),
    }
    curves, rows = {}, []
    for name, (learner, thesis, num_steps) in learners.items():
        curves[name] = walk.bias(learner, num_steps)
        counts = time_to_halve(*curves[name]), time_to_halve(*walk.bias(learner, num_steps, iid=False))
        rows.append([f"thousands of steps to halve the bias: {name}", thesis, *counts])
    draw(output, "ziv_6_18", curves, "Multigrid TD, independent samples")
    return rows


def coarsest_solvers(walk: Walk, output: Path) -> list[list]:
    for name, schedule, title in (
        ("ziv_6_19", "refinement", "Grid refinement"),
        ("ziv_6_20", "v_cycle", "V-cycle"),
    ):
        curves = {
            solver: walk.bias(walk.level_based(schedule, solver), 500_000, num_seeds=5) for solver in COARSEST
        }
        draw(output, name, curves, f"{title}, by the coarsest level's solver")
    rows = []
    for solver, thesis in zip(COARSEST, (4097, 1408, 387), strict=True):
        ends = [
            walk.bias(walk.level_based("refinement", solver), 25_000, iid)[1][-1] for iid in (True, False)
        ]
        rows.append(
            [
                f"bias after 25,000 steps of refinement: {solver} coarsest",
                thesis,
                *(f"{end:.0f}" for end in ends),
            ]
        )
    return rows


def thesis_table(output: Path, quick: bool) -> str:
    walk = Walk(quick)
    single_levels(walk, output)
    rows = halving(walk, output) + coarsest_solvers(walk, output)
    return markdown_table(["figure", "thesis", "independent samples", "trajectories"], rows)


def reproduce(output: Path, quick: bool) -> str:
    """The quick form shrinks every problem, so its figures are not the thesis's."""
    return "\n\n".join(
        [smoothing(output, quick), thesis_table(output, quick), learning_untuned.reproduce(output, quick)]
    )
