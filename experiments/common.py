"""The command line, pictures and tables that all experiments share."""

import argparse
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import jax


def parse_arguments(
    description: str | None, configure: Callable[[argparse.ArgumentParser], Any] | None = None
) -> argparse.Namespace:
    """Read `--device`, `--quick` and `--output`, and make that device JAX's default."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--device", default=None, help="cpu or gpu; JAX's choice if left out")
    parser.add_argument("--quick", action="store_true", help="a small run")
    parser.add_argument("--output", type=Path, default=Path("results"), help="the folder for pictures")
    if configure:
        configure(parser)
    arguments = parser.parse_args()
    jax.config.update("jax_default_device", jax.devices(arguments.device)[0])
    return arguments


def save(figure: Any, output: Path, name: str) -> None:
    """Write a matplotlib figure to `output/name.png`, and close it."""
    import matplotlib.pyplot as plt

    output.mkdir(parents=True, exist_ok=True)
    figure.savefig((output / name).with_suffix(".png"), dpi=90, bbox_inches="tight")
    plt.close(figure)


def markdown_table(header: Sequence[Any], rows: Iterable[Sequence[Any]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)
