"""The one loop that every control method runs in, on the host or compiled.

A method is a pure step from one value to the next. An aim says how small each state's residual must be.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import chex
import numpy as np

from mgjax._control.bellman import Backup, Bellman
from mgjax._jax.forms import largest, namespace, while_loop
from mgjax._jax.pytree import Leaf
from mgjax._linear.status import Method, Status
from mgjax._sparse.sums import Pair

# The driver gives up after this many steps in a row that gain nothing.
PATIENCE = 8
# Below this share of the value, a residual that does not fall is taken to be rounding. A larger one may only
# mean that a change is still spreading between states.
NEAR_ROUNDING = 1e-13


class Progress(NamedTuple):
    backup: Backup
    allowed: Leaf  # the residual that each state may keep
    unsettled: Leaf  # the largest residual that exceeds `allowed`
    policy: Leaf  # the policy that was evaluated last
    iterations: Leaf
    method: Leaf  # the method that evaluated that policy
    memory: Any  # what the step hands to the next


class Step(NamedTuple):
    """What a method did."""

    value: Pair
    policy: Leaf
    count: Leaf  # of iterations
    method: Leaf
    memory: Any
    failed: Leaf = np.False_


class Stepper(Protocol):
    def step(self, bellman: Bellman, progress: Progress, budget: Any) -> Step:
        """Take at least one iteration, and at most `budget`."""


class Aim(Protocol):
    def inspect(self, bellman: Bellman, value: Pair, policy: Any) -> tuple[Backup, Any, Any]:
        """A value's backup, the residual that each state may keep, and the largest residual above that."""


def begin(bellman: Bellman, aim: Aim, value: Pair, policy: Any, memory: Any) -> Progress:
    chex.assert_rank(list(value), 1)
    xp = namespace(value)
    backup, allowed, unsettled = aim.inspect(bellman, value, policy)
    policy = backup.policy if policy is None else policy
    return Progress(backup, allowed, unsettled, policy, xp.int32(0), xp.int32(Method.SWEEPS), memory)


def run(
    bellman: Bellman,
    stepper: Stepper,
    aim: Aim,
    start: Progress,
    limit: Any,
    watch: Callable[[Progress], None] | None = None,
    stride: int = 2**30,
) -> tuple[Progress, Any]:
    """Step until the aim is met, and say why it stopped. `watch` sees at least every `stride`-th iterate."""
    xp = namespace(start.backup.value)

    def unfinished(state: Any) -> Any:
        progress, _, idle = state
        return (progress.unsettled > 0) & (progress.iterations < limit) & (idle < PATIENCE)

    def advance(state: Any) -> Any:
        old, least, idle = state
        step = stepper.step(bellman, old, xp.minimum(limit - old.iterations, stride))
        inspected = aim.inspect(bellman, step.value, step.policy)
        new = Progress(
            *inspected, step.policy, old.iterations + step.count, xp.int32(step.method), step.memory
        )
        if watch:
            watch(new)
        gained = new.unsettled < 0.9 * least
        stuck = (
            step.failed
            | ~(new.unsettled > NEAR_ROUNDING * largest(abs(step.value[0])))
            | xp.isinf(new.unsettled)
        )
        return new, xp.where(gained, new.unsettled, least), xp.where(gained, 0, idle + stuck).astype(np.int32)

    end = while_loop(unfinished, advance, (start, start.unsettled, xp.int32(0)))[0]
    failure = xp.where(end.iterations < limit, Status.STALLED, Status.CAPPED)
    return end, xp.where(end.unsettled > 0, failure, Status.CONVERGED)
