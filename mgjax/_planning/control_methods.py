"""How each control method moves the value, and the loop that they share. Needs x64 enabled."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from mgjax._core.errors import is_traced
from mgjax._core.pytree import pytree, static
from mgjax._models.mdp import MDP
from mgjax._models.mrp import MRP
from mgjax._models.process import Horizon
from mgjax._multigrid.hierarchy import Hierarchy
from mgjax._planning import control_steps as steps
from mgjax._planning.building import build_hierarchy
from mgjax._planning.control_steps import Point, Table
from mgjax._planning.evaluation import takes_dense_solve
from mgjax._planning.goal import Goal

# About the cost of one evaluation.
LOOK_AHEAD = 100
# Each evaluation cuts the residual by this much. After `PATIENCE` iterations the factor halves each
# time, so that a model on which inexact steps wander gets exact policy iteration, which cannot.
FORCING, PATIENCE = 0.01, 10
CYCLES_PER_POLICY = 50
MAX_REBUILDS = 3
# Extrapolated sweeps are tried first, for as long as this many shrink the residual by this factor.
TRIAL_SWEEPS, TRIAL_CONTRACTION = 12, 0.35


class Progress(NamedTuple):
    point: Point
    iterations: Any
    hierarchy: Hierarchy | None


# (table, progress, the residual aimed for, the iterations left) -> the progress after some iterations.
Method = Callable[[Table, Progress, Any, Any], Progress]


def iterate(
    method: Method,
    table: Table,
    progress: Progress,
    tolerance: Callable[[Point], Any],
    max_iterations: Any,
    watch: Callable[[Progress], None] | None = None,
    stride: int = 2**30,
) -> Progress:
    """Run a method until the residual is proved small. `watch` sees at least every `stride`-th iterate."""

    def unfinished(progress: Progress) -> Any:
        point = progress.point
        return (
            (point.excess > tolerance(point))
            & (point.excess > 1.5 * point.floor)
            & (progress.iterations < max_iterations)
        )

    if is_traced((table, progress)):
        return lax.while_loop(
            unfinished,
            lambda old: method(table, old, tolerance(old.point), max_iterations - old.iterations),
            progress,
        )
    while unfinished(progress := _scalars_on_host(progress)):
        budget = np.int32(min(stride, max_iterations - progress.iterations))
        progress = method(table, progress, tolerance(progress.point), budget)
        if watch:
            watch(progress)
    return progress


def _scalars_on_host(progress: Progress) -> Progress:
    """Arithmetic on device scalars would compile a program for each operation."""
    point = progress.point
    point = point._replace(
        excess=np.float64(point.excess), floor=np.float64(point.floor), size=np.float64(point.size)
    )
    return progress._replace(point=point, iterations=np.int32(progress.iterations))


def start(table: Table, hierarchy: Hierarchy | None) -> Progress:
    zeros = np.zeros(table.mdp.num_states)
    return Progress(steps.inspect(table, (zeros, zeros), zeros), np.int32(0), hierarchy)


def advance(table: Table, progress: Progress, correction: Any, count: Any = 1) -> Progress:
    point = steps.inspect(table, progress.point.value, correction)
    count = count if is_traced(count) else np.int32(count)
    return progress._replace(point=point, iterations=progress.iterations + count)


@pytree
class Sweeps:
    """Value iteration: synchronous, or state by state."""

    gauss_seidel: bool = static()

    def __call__(self, table: Table, progress: Progress, tolerance: Any, budget: Any) -> Progress:
        # The tolerance is relative to a value that is still growing, so come back to renew it.
        tolerance = 0.9 * tolerance
        budget = _least(budget, progress.iterations // 2 + 10)
        if not self.gauss_seidel:
            return advance(table, progress, *steps.sweep(table, progress.point, budget, tolerance))
        return advance(table, progress, *steps.gauss_seidel(table, progress.point, budget, tolerance))


@pytree
class Modified:
    """A greedy update, then a fixed number of sweeps under the greedy policy."""

    count: int = static()

    def __call__(self, table: Table, progress: Progress, tolerance: Any, budget: Any) -> Progress:
        return advance(table, progress, steps.relax_policy(table, progress.point, self.count))


@dataclass
class OneCycle:
    """Algorithm 4.3 of Ziv (2004): a new hierarchy for each greedy policy, and one cycle of it."""

    build: Callable[[MRP], Hierarchy]

    def __call__(self, table: Table, progress: Progress, tolerance: Any, budget: Any) -> Progress:
        hierarchy = self.build(table.mdp.under(np.asarray(progress.point.policy).T))
        return advance(table, progress, hierarchy.cycle(progress.point.residual))


@pytree
class Newton:
    """Policy iteration, which is Newton's method on the Bellman equation. Unless `exact`, it looks
    ahead before it picks a policy, and evaluates that only roughly."""

    exact: bool = static()

    def __call__(self, table: Table, progress: Progress, tolerance: Any, budget: Any) -> Progress:
        return self.evaluate(table, progress, tolerance, *self.propose(table, progress.point))[0]

    def propose(self, table: Table, point: Point) -> tuple[Any, Any]:
        """A guess at the correction, and the policy to evaluate."""
        return (point.residual, point.policy) if self.exact else steps.look_ahead(table, point, LOOK_AHEAD)

    def evaluate(
        self, table: Table, progress: Progress, tolerance: Any, guess: Any, policy: Any
    ) -> tuple[Progress, Any]:
        """Also whether the cycles ran out."""
        forcing = 0.0 if self.exact else FORCING * 0.5 ** -_least(0, PATIENCE - progress.iterations)
        atol = -_least(-tolerance / 4, -progress.point.excess * (forcing + 1e-12))
        goal = Goal(
            0.0, CYCLES_PER_POLICY, atol, refreshes=1, single_precision=table.mdp.horizon == Horizon.SHORT
        )
        correction, hierarchy, exhausted = steps.evaluate_policy(
            table, progress.point, policy, guess, progress.hierarchy, goal
        )
        return advance(table, progress._replace(hierarchy=hierarchy), correction), exhausted


@dataclass
class Adaptive:
    """`Newton` on a concrete model. It builds a hierarchy only once it must, and again if that fails."""

    newton: Newton
    trying: bool = False
    rebuilds: int = 0

    def __call__(self, table: Table, progress: Progress, tolerance: Any, budget: Any) -> Progress:
        if self.trying:
            trial = advance(table, progress, steps.extrapolate(table, progress.point, TRIAL_SWEEPS))
            self.trying = float(trial.point.excess) <= TRIAL_CONTRACTION * progress.point.excess
            if self.trying:
                return trial
        guess, policy = self.newton.propose(table, progress.point)
        if not self.newton.exact:
            trial = advance(table, progress, guess)
            if float(trial.point.excess) <= FORCING * progress.point.excess:  # the sweeps were enough
                return trial
        return self.evaluate(table, progress, tolerance, guess, policy)

    def evaluate(self, table: Table, progress: Progress, tolerance: Any, guess: Any, policy: Any) -> Progress:
        if progress.hierarchy is None and not takes_dense_solve(table.mdp):
            progress = progress._replace(hierarchy=uniform_hierarchy(table.mdp))
        result, exhausted = self.newton.evaluate(table, progress, tolerance, guess, policy)
        if exhausted and self.rebuilds < MAX_REBUILDS:
            self.rebuilds += 1
            progress = progress._replace(hierarchy=build_hierarchy(table.mdp.under(np.asarray(policy).T)))
            result, _ = self.newton.evaluate(table, progress, tolerance, guess, policy)
        return result


def uniform_policy(mdp: MDP) -> np.ndarray:
    allowed = np.asarray(mdp.reward) > -np.inf
    return allowed / allowed.sum(axis=1, keepdims=True)


def uniform_hierarchy(mdp: MDP) -> Hierarchy:
    with jax.core.eval_context():
        return build_hierarchy(mdp.under(uniform_policy(mdp)))


def _least(first: Any, second: Any) -> Any:
    return (jnp if is_traced((first, second)) else np).minimum(first, second)
