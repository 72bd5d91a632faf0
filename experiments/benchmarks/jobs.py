"""The jobs that compare mgjax with its peers on a CPU. They need the `benchmarks` extra."""

from collections.abc import Callable, Iterable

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
