"""Time mgjax beside its peers, at rtol 1e-6, and check every answer. Needs the `benchmarks` extra."""

import argparse
import itertools
import math
import platform
from collections.abc import Callable, Iterable
from pathlib import Path

import jax
import numpy as np

from experiments.benchmarks import batches, composing, continuing, functions, planning
from experiments.benchmarks.models import (
    CHAINS,
    DECISION_PROCESSES,
    HARD_CHAINS,
    HARD_DECISION_PROCESSES,
    OTHER_CHAINS,
)
from experiments.benchmarks.timing import Row
from experiments.benchmarks.unseen_models import UNSEEN_CHAINS
from experiments.common import markdown_table, parse_arguments, save

SLOW_MIXING = ["car", "slippery_maze", "two_queues"]
CONTROL = DECISION_PROCESSES | HARD_DECISION_PROCESSES


def _learning(quick: bool) -> Iterable[Row]:
    from experiments.benchmarks import learning

    return learning.measure(quick)


def _evaluation(*sizes: int) -> Iterable[Row]:
    for size in sizes:
        yield from planning.evaluation(CHAINS | HARD_CHAINS, size)
        yield from planning.evaluation(UNSEEN_CHAINS, size, "evaluate, unseen kinds")


FULL: dict[str, Callable[[], Iterable[Row]]] = {
    "evaluate": lambda: _evaluation(2500, 25_000, 250_000),
    "million": lambda: _evaluation(1_000_000),
    "other": lambda: planning.evaluation(OTHER_CHAINS, 250_000, "evaluate, other models"),
    "control": lambda: (row for size in (10_000, 90_000) for row in planning.control(CONTROL, size)),
    "gradient": lambda: composing.gradient(SLOW_MIXING, 90_000, 3000),
    "solve": lambda: composing.solve_only(["walk", "grid2", "grid3", "tandem"], 250_000),
    "vmap": lambda: composing.many_rewards(["grid2", "swirl", "maze"], 90_000),
    "small": lambda: (*batches.measure(1000, 20), *batches.measure(200, 200)),
    "many": lambda: planning.many_models(500),
    "taxi": planning.taxi,
    "growth": lambda: planning.growth(1_000_000),
    "savings": lambda: functions.measure_savings(100_000),
    "average": lambda: continuing.average_control(300),
    "stationary": lambda: continuing.stationary(CHAINS | HARD_CHAINS, 250_000),
    "horizon": lambda: (row for size in (10_000, 90_000) for row in continuing.finite_horizon(CONTROL, size)),
    "huge": functions.measure_huge,
    "learning": lambda: _learning(False),
}
QUICK: dict[str, Callable[[], Iterable[Row]]] = {
    "evaluate": lambda: planning.evaluation(CHAINS, 25_000),
    "control": lambda: planning.control(DECISION_PROCESSES, 10_000),
    "gradient": lambda: composing.gradient(["slippery_maze"], 10_000, 1000),
    "solve": lambda: composing.solve_only(["grid2"], 40_000),
    "vmap": lambda: composing.many_rewards(["grid2"], 10_000),
    "small": lambda: batches.measure(1000, 20),
    "taxi": planning.taxi,
    "savings": lambda: functions.measure_savings(100_000, (0.98,)),
    "learning": lambda: _learning(True),
}


def _number(value: float) -> str:
    return f"{value:.3g}" if value > 0 else ""


def report(rows: list[Row]) -> str:
    header = "case", "peer", "peer, s", "mgjax, s", "compilation apart", "speed-up", "note"
    parts = []
    for job in dict.fromkeys(row.job for row in rows):
        group = [row for row in rows if row.job == job]
        ratios = [row.peer_seconds / row.seconds for row in group]
        lines = [
            [
                row.case,
                row.peer,
                *map(_number, (row.peer_seconds, row.seconds, row.compile_seconds, ratio)),
                row.note,
            ]
            for row, ratio in zip(group, ratios, strict=True)
        ]
        if len(known := [ratio for ratio in ratios if ratio > 0]) > 1:
            lines.append(["geometric mean", *[""] * 4, _number(math.exp(np.log(known).mean())), ""])
        parts.append(f"### {job}\n\n{markdown_table(header, lines)}")
    return "\n\n".join(parts)


def draw(rows: list[Row], output: Path) -> None:
    import matplotlib.pyplot as plt

    rows = [row for row in rows if row.peer_seconds > 0]
    jobs = list(dict.fromkeys(row.job for row in rows))
    figure, axes = plt.subplots(figsize=(7, 1.2 + 0.4 * len(jobs)))
    for height, job in enumerate(jobs):
        ratios = np.array([row.peer_seconds / row.seconds for row in rows if row.job == job])
        axes.plot(ratios, np.full(ratios.size, height), "o", color="tab:blue", alpha=0.5)
        axes.plot(np.exp(np.log(ratios).mean()), height, "|", color="black", markersize=18)
    axes.axvline(1, color="tab:red")
    axes.set_yticks(range(len(jobs)), jobs)
    axes.set(
        xscale="log",
        xlabel="peer's time / mgjax's time: each case, and the geometric mean",
        ylim=(max(len(jobs), 1) - 0.5, -0.5),
    )
    axes.xaxis.set_major_formatter("{x:g}×")
    axes.grid(axis="x", which="both", alpha=0.3)
    save(figure, output, "benchmarks")


def main() -> None:
    def configure(parser: argparse.ArgumentParser) -> None:
        parser.add_argument("--only", nargs="+", choices=[*FULL, "published", "mdpax"])
        parser.add_argument("--published", type=Path, metavar="FOLDER", help="also time these .npz models")

    arguments = parse_arguments(__doc__, configure)
    jobs = QUICK if arguments.quick else FULL
    if arguments.published:
        jobs = jobs | {"published": lambda: planning.published(arguments.published)}
    if "mdpax" in (arguments.only or ()):  # It needs an extra of its own.
        jobs = jobs | {"mdpax": functions.measure_inventories}
    rows = []
    for row in itertools.chain.from_iterable(
        job() for name, job in jobs.items() if name in (arguments.only or jobs)
    ):
        print(
            f"{row.job}: {row.case} {row.seconds:.3g} s, {row.peer} {_number(row.peer_seconds)} {row.note}",
            flush=True,
        )
        rows.append(row)
    device = jax.numpy.zeros(()).device.device_kind
    text = f"jax {jax.__version__}, Python {platform.python_version()}, {device}\n\n{report(rows)}\n"
    print(f"\n{text}")
    draw(rows, arguments.output)
    (arguments.output / "benchmarks.md").write_text(text, encoding="utf-8")


if __name__ == "__main__":
    main()
