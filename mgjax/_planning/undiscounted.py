"""Control with discount 1, where a small residual alone proves nothing.

Solve the problem twice, with every step paying ε less and ε more, each to a residual under ε. The
first solution L has TL > L, so its greedy policy ends and earns at least L. The second, U, has
TU < U, so no policy earns more than U. The optimal value lies between them.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
import numpy as np

from mgjax._core.pytree import Leaf, replaced
from mgjax._models.mdp import MDP
from mgjax._multigrid.hierarchy import Hierarchy
from mgjax._planning import control_methods as methods
from mgjax._planning import control_steps as steps
from mgjax._planning.control_methods import Adaptive, Method, Newton, Progress
from mgjax._planning.control_steps import Point, Table
from mgjax._planning.end_components import EndlessError, Graph, Reduction
from mgjax._planning.residual import ROUNDINGS, UNIT_ROUNDOFF, Pair

ATTEMPTS = 4
# The iterations allowed for a change of ε alone.
NEARBY = 50
# ε starts this far under the tolerance, which suits episodes of up to a few thousand steps.
FIRST_BONUS = 1e-4
# ε stays this far above the rounding of a residual.
CLEARANCE = 8


class Bracket(NamedTuple):
    value: Pair
    policy: Leaf  # actions [S], or probabilities [A, S]
    bound: float
    iterations: int = 0


@dataclass
class _Proper:
    """Policy iteration that moves only to policies under which every episode ends."""

    graph: Graph
    policy: Leaf
    solver: Adaptive
    fresh: bool = True

    def __call__(self, table: Table, progress: Progress, tolerance: Any, budget: Any) -> Progress:
        guess = np.zeros(table.mdp.num_states)
        if not self.fresh:
            guess, self.policy = self._improved(table, progress.point, tolerance, guess)
        self.fresh = False
        return self.solver.evaluate(table, progress, tolerance / 2, guess, self.policy)

    def _improved(self, table: Table, point: Point, tolerance: float, zeros: np.ndarray) -> tuple[Leaf, Leaf]:
        if table.temperature is not None:
            return zeros, point.policy
        ahead, policy = steps.look_ahead(table, point, methods.LOOK_AHEAD)
        if not self.graph.closed(policy).any():
            return ahead, policy
        if not (closed := self.graph.closed(point.policy)).any():
            return zeros, point.policy
        own_residual = abs(np.asarray(point.advantages).ravel()[self.graph.rows_of(self.policy)]).max()
        if own_residual > max(tolerance, 2 * point.floor):
            return zeros, self.policy
        # The value is exact for a policy that ends, and a loop still does as well.
        raise EndlessError(int(closed.argmax()), "a policy can loop through it forever without losing reward")


@dataclass
class Undiscounted:
    """The optimum of a concrete model. A `method` runs first, and policy iteration finishes its work."""

    temperature: Any
    method: Method | None
    rtol: float
    max_iterations: int
    watch: Callable[[Progress], None] | None
    stride: int
    solver: Adaptive = field(default_factory=lambda: Adaptive(Newton(exact=True)))

    def solve(self, mdp: MDP, hierarchy: Hierarchy | None) -> Bracket:
        graph = Graph(mdp)
        labels, inside = graph.free_components()
        if not inside.any():
            return self._bracket(graph, hierarchy)
        if self.temperature is not None:
            return self._bracket(_end_free_loops(graph, inside), hierarchy)
        reduction = Reduction(graph, labels, inside)

        def restored(result: Any) -> Any:
            value = tuple(np.asarray(part).take(reduction.root) for part in result.value)
            return result._replace(value=value, policy=reduction.restore(np.asarray(result.policy)))

        watch = self.watch
        search = (
            replace(self, watch=lambda seen: watch(seen._replace(point=restored(seen.point))))
            if watch
            else self
        )
        return restored(search._bracket(Graph(reduction.mdp), None))

    def _with_bonus(
        self, graph: Graph, bonus: float, progress: Progress, allowance: int
    ) -> tuple[Progress, bool]:
        """Solve with `bonus` added to every reward, from a policy that ends. Also whether that succeeded."""
        proper, enough = _Proper(graph, progress.point.policy, self.solver), abs(bonus) / 2
        table = steps.tabulate(graph.mdp, self.temperature)
        table = replaced(table, reward=jax.device_put(np.asarray(table.reward) + bonus))
        progress = methods.advance(table, progress, np.zeros(graph.mdp.num_states), 0)
        limit = min(self.max_iterations, int(progress.iterations) + allowance)
        progress = methods.iterate(proper, table, progress, lambda _: enough, limit, self.watch)
        proved = bool(progress.point.excess <= enough)
        return (progress if proved else _with_policy(progress, proper.policy)), proved

    def _bracket(self, graph: Graph, hierarchy: Hierarchy | None) -> Bracket:
        hard, rtol, table = self.temperature is None, self.rtol, steps.tabulate(graph.mdp, self.temperature)
        policy, progress = graph.proper_policy(), methods.start(table, hierarchy)
        scale = float(progress.point.excess) / 2  # the optimal value is at least this large somewhere
        if scale == 0:
            return Bracket(progress.point.value, progress.point.policy, 0.0)
        if self.method is not None:
            limit = min(self.max_iterations // 2, 10 * graph.mdp.num_states + 1000)
            progress = methods.iterate(
                self.method, table, progress, lambda at: rtol * at.size, limit, self.watch, self.stride
            )
        if not hard or self.method is None or graph.closed(progress.point.policy).any():
            progress = _with_policy(progress, policy if hard else methods.uniform_policy(graph.mdp).T)

        bonus, best = FIRST_BONUS * rtol * scale, None
        for attempt in range(ATTEMPTS):
            bonus = max(bonus, CLEARANCE * float(progress.point.floor))
            progress, proved = self._with_bonus(
                graph, -bonus, progress, self.max_iterations if hard and not attempt else NEARBY
            )
            if not proved:
                continue
            lower = progress.point
            # Where all actions tie, the bonus would reward dawdling for longer than float64 can count. Such
            # plateaus mostly lie at a plain upper limit, and U may stop there. Stopping pays the whole value
            # at once, and so rounds more: it is tried first, and later only if ε is large enough for it.
            plateau = hard & (np.asarray(lower.value[0]) >= graph.ceiling - rtol * lower.size / 2)
            needed = CLEARANCE * 2 * ROUNDINGS * UNIT_ROUNDOFF * np.max(graph.ceiling[plateau], initial=0)
            if attempt > 1 and bonus < needed:
                plateau, needed = np.zeros_like(plateau), 0
            last = attempt == ATTEMPTS - 1 or needed <= bonus <= 2 * CLEARANCE * lower.floor
            try:
                upper, proved = self._with_bonus(
                    graph.stopped(plateau, graph.ceiling), max(bonus, needed), progress, NEARBY
                )
            except EndlessError:
                if last:
                    raise
                bonus /= 1e4  # the loop may lose less than ε a step
                continue
            progress = upper._replace(point=lower)
            found = _midpoint(lower, upper.point) if proved else None
            if found and (best is None or found.bound < best.bound):
                best = found
            if last or (found and found.bound <= rtol * (lower.size - 2 * found.bound)):
                break
            bonus *= max(1e-4, rtol * float(lower.size) / (4 * found.bound)) if found else 1e-4
        if best is None and not hard and progress.iterations < self.max_iterations:
            growing = int(np.argmax(np.nan_to_num(progress.point.value[0], nan=np.inf)))
            raise EndlessError(
                growing, "it kept growing, as it does when a loop gains more entropy than it costs"
            )
        best = best or Bracket(progress.point.value, progress.point.policy, np.inf)
        return best._replace(iterations=int(progress.iterations))


def _with_policy(progress: Progress, policy: Leaf) -> Progress:
    return progress._replace(point=progress.point._replace(policy=policy))


def _midpoint(lower: Point, upper: Point) -> Bracket:
    (high, low), (upper_high, upper_low) = jax.device_get((lower.value, upper.value))
    half = ((upper_high - high) + (upper_low - low)) / 2
    return Bracket((high + (low + half), 0 * half), lower.policy, float(abs(half).max()))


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
