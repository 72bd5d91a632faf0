"""Control with discount 1, where a small residual alone proves nothing.

Solve the problem twice, with every step paying ε less and ε more, each to a residual under ε. The
first solution L has TL > L, so its greedy policy ends and earns at least L. The second, U, has
TU < U, so no policy earns more than U. The optimal value lies between them.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np

from mgjax._core.pytree import replaced
from mgjax._models.mdp import MDP
from mgjax._multigrid.hierarchy import Hierarchy
from mgjax._planning import control_methods as methods
from mgjax._planning import control_steps as steps
from mgjax._planning.control_methods import Adaptive, Method, Newton, Progress
from mgjax._planning.control_steps import Table
from mgjax._planning.end_components import EndlessError, Graph, Reduction
from mgjax._planning.residual import Pair

ATTEMPTS = 4
# The iterations allowed for a change of ε alone.
NEARBY = 50
# ε starts this far under the tolerance, which suits episodes of up to a few thousand steps.
FIRST_BONUS = 1e-4
# ε stays this far above the rounding of a residual.
CLEARANCE = 8


class Bracket(NamedTuple):
    value: Pair
    policy: np.ndarray  # actions [S], or probabilities [A, S]
    bound: float
    iterations: int


@dataclass
class _Proper:
    """Policy iteration that moves only to policies under which every episode ends."""

    graph: Graph
    policy: np.ndarray
    solver: Adaptive
    fresh: bool = True

    def __call__(self, table: Table, progress: Progress, tolerance: Any, budget: Any) -> Progress:
        point, guess = progress.point, np.zeros(table.mdp.num_states)
        if table.temperature is not None and not self.fresh:
            self.policy = point.policy
        elif not self.fresh:
            ahead, policy = steps.look_ahead(table, point, methods.LOOK_AHEAD)
            if not self.graph.closed(policy).any():
                guess, self.policy = ahead, policy
            elif not (closed := self.graph.closed(point.policy)).any():
                self.policy = point.policy
            elif abs(np.asarray(point.advantages).ravel()[self.graph.rows_of(self.policy)]).max() <= max(
                tolerance, 2 * point.floor
            ):
                # The value is exact for a policy that ends, and a loop still does as well.
                raise EndlessError(
                    int(closed.argmax()), "a policy can loop through it forever without losing reward"
                )
        self.fresh = False
        return self.solver.evaluate(table, progress, tolerance / 2, guess, self.policy)


def solve_undiscounted(
    mdp: MDP,
    temperature: Any,
    method: Method | None,
    hierarchy: Hierarchy | None,
    rtol: float,
    max_iterations: int,
    watch: Callable[[Progress], None] | None,
) -> Bracket:
    """The optimum of a concrete model. A `method` runs first, and policy iteration finishes its work."""
    graph = Graph(mdp)
    labels, inside = graph.free_components()
    if temperature is not None:
        return _bracket(
            _end_free_loops(graph, inside), temperature, method, hierarchy, rtol, max_iterations, watch
        )
    if not inside.any():
        return _bracket(graph, None, method, hierarchy, rtol, max_iterations, watch)
    reduction = Reduction(graph, labels, inside)
    value, policy, bound, iterations = _bracket(
        Graph(reduction.mdp), None, method, None, rtol, max_iterations, watch
    )
    value = tuple(np.asarray(part).take(reduction.root) for part in value)
    return Bracket(value, reduction.restore(policy), bound, iterations)


def _end_free_loops(graph: Graph, inside: np.ndarray) -> Graph:
    """With an entropy bonus a loop is free only if it offers no choice, and is then as good as the end."""
    mdp = graph.mdp
    member = inside.reshape(-1, mdp.num_states).any(axis=0)
    choosing = member & ((np.asarray(mdp.reward) > -np.inf).sum(axis=1) > 1)
    if choosing.any():
        raise EndlessError(
            int(choosing.argmax()), "a policy can stay there for free and collect entropy forever"
        )
    return graph.stopped(member, np.zeros(member.size))


def _bracket(
    graph: Graph,
    temperature: Any,
    method: Method | None,
    hierarchy: Hierarchy | None,
    rtol: float,
    max_iterations: int,
    watch: Callable[[Progress], None] | None,
) -> Bracket:
    table = steps.tabulate(graph.mdp, temperature)
    policy = graph.proper_policy()
    policy = policy if temperature is None else methods.uniform_policy(graph.mdp).T
    solver, progress = Adaptive(Newton(exact=True)), methods.start(table, hierarchy)
    scale = float(progress.point.excess) / 2  # the optimal value is at least this large somewhere
    if temperature is None and scale == 0 and not graph.closed(progress.point.policy).any():
        return Bracket(progress.point.value, np.asarray(progress.point.policy), 0.0, 0)
    if method is not None:
        limit = min(max_iterations // 2, 10 * graph.mdp.num_states + 1000)
        progress = methods.iterate(method, table, progress, lambda point: rtol * point.size, limit, watch)
        if temperature is None and not graph.closed(progress.point.policy).any():
            policy = progress.point.policy

    def solve_with(
        graph: Graph, bonus: float, progress: Progress, policy: Any, allowance: int
    ) -> tuple[Progress, bool]:
        table = steps.tabulate(graph.mdp, temperature)
        shifted = replaced(table, reward=jax.device_put(np.asarray(table.reward) + bonus))
        progress = methods.advance(shifted, progress, np.zeros(graph.mdp.num_states), 0)
        proper, enough = _Proper(graph, policy, solver), abs(bonus) / 2
        limit = min(max_iterations, int(progress.iterations) + allowance)
        progress = methods.iterate(proper, shifted, progress, lambda _: enough, limit, watch)
        proved = progress.point.excess <= enough
        return progress._replace(
            point=progress.point._replace(policy=progress.point.policy if proved else proper.policy)
        ), proved

    bonus = FIRST_BONUS * rtol * scale
    best = Bracket(progress.point.value, np.asarray(policy), np.inf, 0)
    for attempt in range(ATTEMPTS):
        least = CLEARANCE * float(progress.point.floor)
        bonus = max(bonus, least)
        progress, proved = solve_with(
            graph, -bonus, progress, policy, NEARBY if attempt or temperature else max_iterations
        )
        lower, policy = progress.point, progress.point.policy
        if best.bound == np.inf:
            best = Bracket(lower.value, np.asarray(policy), np.inf, 0)
        if not proved:
            continue
        last = bonus <= 2 * CLEARANCE * lower.floor or attempt == ATTEMPTS - 1
        # Where all actions tie, the bonus would reward dawdling for longer than float64 can count. Such
        # plateaus mostly lie at a plain upper limit, and U may stop there.
        plateau = (np.asarray(lower.value[0]) >= graph.ceiling - rtol * lower.size / 2) & (
            temperature is None
        )
        try:
            upper, proved = solve_with(graph.stopped(plateau, graph.ceiling), bonus, progress, policy, NEARBY)
        except EndlessError:
            if last:
                raise
            bonus /= 1e4  # the loop may lose less than ε a step
            continue
        progress = progress._replace(iterations=upper.iterations, hierarchy=upper.hierarchy)
        gap = sum(
            np.asarray(high) - np.asarray(low)
            for high, low in zip(upper.point.value, lower.value, strict=True)
        )
        bound = float(abs(gap).max()) / 2 if proved else np.inf
        if bound < best.bound:
            best = Bracket(
                (lower.value[0] + (lower.value[1] + gap / 2), 0 * gap), np.asarray(policy), bound, 0
            )
        if last or bound <= rtol * (lower.size - 2 * bound):
            break
        bonus *= max(1e-4, rtol * lower.size / (4 * bound))
    if best.bound == np.inf and temperature is not None and progress.iterations < max_iterations:
        growing = int(np.argmax(np.nan_to_num(progress.point.value[0], nan=np.inf)))
        raise EndlessError(
            growing, "its value kept growing, as it does when a loop gains more entropy than it costs"
        )
    return best._replace(iterations=int(progress.iterations))
