"""Redraw the figures of both papers, and write their numbers beside ours."""

from experiments.common import parse_arguments
from experiments.papers import control, evaluation, grids, learning, multigrid_q, q_untuned

PARTS = {
    module.__name__.split(".")[-1]: module
    for module in (evaluation, grids, control, learning, multigrid_q, q_untuned)
}


def main() -> None:
    arguments = parse_arguments(
        __doc__, lambda parser: parser.add_argument("--only", nargs="+", choices=PARTS)
    )
    tables = []
    for name in arguments.only or PARTS:
        tables.append(PARTS[name].reproduce(arguments.output, arguments.quick))
        print(tables[-1], end="\n\n", flush=True)
    (arguments.output / "papers.md").write_text("\n\n".join(tables) + "\n", encoding="utf-8")


if __name__ == "__main__":
    main()
