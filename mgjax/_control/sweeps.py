"""Value iteration and modified policy iteration.

Both sweep a correction δ to the value, whose rewards are the advantages.
"""

from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from mgjax._control.bellman import LEAST_DIAGONAL, Bellman, highest, maximum
from mgjax._control.driver import Progress, Step
from mgjax._jax.forms import namespace, repeat, while_loop, while_loop_in_strides
from mgjax._jax.precise import exact
from mgjax._jax.programs import in_float64
from mgjax._jax.pytree import pytree, replaced, static
from mgjax._linear.status import Method
from mgjax._models.tables import Pattern, Table
from mgjax._sparse.layouts import take
from mgjax._sparse.operators import Operator
from mgjax._sparse.sums import add_to_pair

# With fewer than SMALL_MODEL entries, a sweep in NumPy is mostly Python's overhead. Compiling then pays after
# HOST_SWEEPS sweeps.
SMALL_MODEL, HOST_SWEEPS = 50_000, 5000
# The entries that one compiled call may read, so that Ctrl-C is heard within a second.
WORK_PER_CALL = 1e8


@pytree
class Sweeps:
    """Each iteration is a greedy update, and then `policy_sweeps` more under that greedy policy."""

    policy_sweeps: int = static()
    gauss_seidel: bool = static(default=False)

    def under_policy(self, chain: Operator, change: Any) -> Any:
        """The whole change of one iteration, from that of its greedy update."""
        return repeat(self.policy_sweeps, lambda _, old: old + change - chain @ old, change)

    def step(self, bellman: Bellman, progress: Progress, budget: Any) -> Step:
        xp, backup, weights = namespace(budget), progress.backup, bellman.operator.weights
        # The tolerance is relative to a value that is still growing, so the budget is capped to let the
        # driver recompute the allowed residual.
        budget = xp.minimum(budget, progress.iterations // 2 + 10)
        problem, table = replaced(bellman, reward=backup.advantages), progress.memory
        if xp is not np:
            correction, count = _iterate(self, problem, 0.9 * progress.allowed, budget)
            return Step(add_to_pair(backup.value, correction), backup.policy, count, Method.SWEEPS, None)
        work = (
            (1 + self.policy_sweeps)
            * (1 + 30 * self.gauss_seidel)
            * (weights.size + backup.advantages.size + 100)
        )
        budget = np.int32(max(1, min(budget, WORK_PER_CALL // work)))
        pays = (
            weights.size < SMALL_MODEL
            and budget > 1
            and progress.iterations * (1 + self.policy_sweeps) > HOST_SWEEPS
        )
        if self.gauss_seidel or pays:
            table = table or Table.on_pattern(Pattern(weights.to_scipy), weights, has_actions=True)
            problem = replaced(problem, operator=replaced(problem.operator, weights=table))
            correction, count = map(
                np.asarray, in_float64(_iterate, self, problem, 0.9 * progress.allowed, budget)
            )
        else:
            correction, count = _iterate(self, problem, 0.9 * progress.allowed, budget)
        return Step(add_to_pair(backup.value, correction), backup.policy, count, Method.SWEEPS, table)


def _iterate(method: Sweeps, problem: Bellman, allowed: Any, budget: Any) -> tuple[Any, Any]:
    """Up to `budget` iterations from δ = 0, and how many it took to bring each change within `allowed`."""
    problem, xp = exact(problem), namespace(allowed)
    operator, temperature = problem.operator, problem.temperature

    def synchronous(correction: Any) -> tuple[Any, Any]:
        gains = problem.reward - operator @ correction
        if not method.policy_sweeps:
            change = highest(gains, temperature)
            return correction + change, change
        change, policy = maximum(gains, temperature)
        return correction + method.under_policy(operator.under(policy), change), change

    sweep = _gauss_seidel(problem) if method.gauss_seidel else synchronous

    def iterate(state: Any) -> Any:
        correction, change = sweep(state[0])
        return correction, state[1] + 1, (abs(change) > allowed).any()

    start = xp.zeros_like(allowed), xp.int32(0), xp.asarray(True)
    loop = while_loop if method.gauss_seidel else while_loop_in_strides
    return loop(lambda state: state[2] & (state[1] < budget), iterate, start)[:2]


def _gauss_seidel(problem: Bellman) -> Any:
    """A sweep in which each state uses the newest values of the others, and solves its own self-loop.

    It is one stream of entries, state by state and action by action, since so small a loop body compiles to
    native code. A row's last entry is its reward, in a column S that holds 1.
    """
    weights = problem.operator.weights
    (num_rows, size), (rows, columns) = weights.shape, weights.coordinates()
    rows = jnp.concatenate([rows, jnp.arange(num_rows, dtype=jnp.int32)])
    columns = jnp.concatenate([columns, jnp.full(num_rows, size, jnp.int32)])
    factors = jnp.concatenate([weights.values, problem.reward.ravel()])
    factors /= take(jnp.maximum(problem.operator.diagonal, LEAST_DIAGONAL).ravel(), rows)
    writes = jnp.where((columns == size) & (rows >= num_rows - size), rows % size, size + 1)
    order = jnp.lexsort((rows, rows % size))
    # A step first stores the result of the one before it. If it read first, XLA would copy all the values.
    stream = factors[order], columns[order], jnp.roll(writes[order], 1).at[0].set(size + 1)
    read = partial(lax.dynamic_slice, slice_sizes=(1,), allow_negative_indices=False)

    def entry(state: Any, item: Any) -> Any:
        (values, total, best), (factor, column, write) = state, item
        values = lax.dynamic_update_slice(values, best, (write,), allow_negative_indices=False)
        total, best = total + factor * read(values, (column,)), jnp.where(write < size, -jnp.inf, best)
        ends_row = column == size
        return (
            values,
            jnp.where(ends_row, 0, total),
            jnp.where(ends_row, jnp.maximum(best, total), best),
        ), None

    def sweep(old: Any) -> tuple[Any, Any]:
        start = jnp.concatenate([old, jnp.array([1.0, 0.0])]), jnp.zeros(1), jnp.full(1, -jnp.inf, float)
        values, _, last = lax.scan(entry, start, stream)[0]
        new = jnp.concatenate([values[: size - 1], last])
        return new, new - old

    return sweep
