"""Time mgjax beside its peers, at rtol 1e-6, and check every answer.

It needs the `benchmarks` extra. With `--device` it needs nothing more than mgjax does, and times that device
beside plain JAX code.
"""

import argparse
import itertools
import math
import platform
from collections.abc import Callable, Iterable
from pathlib import Path

import jax
import numpy as np

from experiments.benchmarks import accelerator
from experiments.benchmarks.timing import Row
from experiments.common import markdown_table, parse_arguments, save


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


def against_peers(arguments: argparse.Namespace) -> dict[str, Callable[[], Iterable[Row]]]:
    from experiments.benchmarks import functions, jobs, planning

    chosen = jobs.QUICK if arguments.quick else jobs.FULL
    if arguments.published:
        chosen = chosen | {"published": lambda: planning.published(arguments.published)}
    if "mdpax" in (arguments.only or ()):  # It needs an extra of its own.
        chosen = chosen | {"mdpax": functions.measure_inventories}
    if unknown := set(arguments.only or ()) - set(chosen):
        raise SystemExit(f"There is no job {', '.join(unknown)}. Choose from {', '.join(chosen)} and mdpax.")
    return {name: job for name, job in chosen.items() if name in (arguments.only or chosen)}


def main() -> None:
    def configure(parser: argparse.ArgumentParser) -> None:
        parser.add_argument("--only", nargs="+", metavar="JOB", help="some of the jobs in jobs.py")
        parser.add_argument("--published", type=Path, metavar="FOLDER", help="also time these .npz models")

    arguments = parse_arguments(__doc__, configure)
    on_device = arguments.device and not arguments.only
    jobs = [lambda: accelerator.measure(arguments.quick)] if on_device else against_peers(arguments).values()
    rows = []
    for row in itertools.chain.from_iterable(job() for job in jobs):
        print(
            f"{row.job}: {row.case} {row.seconds:.3g} s, {row.peer} {_number(row.peer_seconds)} {row.note}",
            flush=True,
        )
        rows.append(row)
    device = jax.numpy.zeros(()).device.device_kind
    text = f"jax {jax.__version__}, Python {platform.python_version()}, {device}\n\n{report(rows)}\n"
    print(f"\n{text}")
    arguments.output.mkdir(parents=True, exist_ok=True)
    if not on_device:
        draw(rows, arguments.output)
    (arguments.output / "benchmarks.md").write_text(text, encoding="utf-8")


if __name__ == "__main__":
    main()
