"""The compiled steps that every control method is made of. They run with x64 enabled.

Each step after `inspect` works on a correction δ to the value, whose rewards are the advantages.
Arrays over actions are [A, S] here.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from mgjax._core.batching import batch_any
from mgjax._core.compiling import jit_by_size
from mgjax._core.layout import take
from mgjax._core.operators import Matrix, astype, sup_norm
from mgjax._core.pytree import Leaf, pytree
from mgjax._models.mdp import MDP, follow
from mgjax._models.process import Horizon
from mgjax._multigrid.hierarchy import Hierarchy
from mgjax._planning.bellman import soft_maximum, tiled
from mgjax._planning.goal import Goal
from mgjax._planning.refinement import refine
from mgjax._planning.residual import UNIT_ROUNDOFF, Pair, add_to_pair, row_residual
from mgjax._planning.system import operator_of, weights_and_leak

# The least diagonal that a look-ahead divides by; an undiscounted self-loop has none.
LEAST_DIAGONAL = 1e-6


@pytree
class Table:
    """A decision process in float64, with its self-loops moved to the diagonal."""

    mdp: MDP
    reward: jax.Array
    weights: jax.Array
    leak: jax.Array
    diagonal: jax.Array
    least_leak: jax.Array  # NaN if the model is invalid
    temperature: jax.Array | None


class Point(NamedTuple):
    """A value and what one Bellman backup T shows about it."""

    value: Pair
    advantages: Leaf
    policy: Leaf  # greedy: actions [S], or probabilities [A, S]
    residual: Leaf  # Tv - v
    excess: Leaf  # a proved limit on max|Tv - v|, and on the same for the policy's own backup
    floor: Leaf  # the part of `excess` that is rounding
    size: Leaf  # max|v|


@jit_by_size
def tabulate(mdp: MDP, temperature: Any) -> Table:
    mdp, shape = astype(mdp, jnp.float64), mdp.reward.shape[::-1]
    weights, leak = weights_and_leak(mdp)
    weights = jnp.where(mdp.layout.rows() % mdp.num_states == mdp.layout.columns(), 0, weights)
    diagonal = (leak + mdp.layout.sum_rows(lambda weight, *_: weight, weights)).reshape(shape)
    reward, leak = mdp.reward.T, leak.reshape(shape)
    temperature = None if temperature is None else jnp.float64(temperature)
    valid = (weights >= 0).all() & ((leak >= 0) & (reward < jnp.inf) & (reward > -jnp.inf).any(axis=0)).all()
    valid &= temperature is None or temperature > 0
    least = jnp.where(valid, jnp.where(reward > -jnp.inf, leak, 1).min(), jnp.nan)
    return Table(mdp, reward, weights, leak, diagonal, least, temperature)


def _backup(gains: jax.Array, temperature: jax.Array | None) -> tuple[jax.Array, jax.Array]:
    """The maximum over actions, hard or soft, and the policy that attains it."""
    if temperature is not None:
        return soft_maximum(gains, temperature, axis=0)

    # Action by action: XLA's own reductions over a short axis are ten times slower on the CPU.
    def compare(best: Any, candidate: Any) -> Any:
        return (
            jnp.maximum(best[0], candidate[0]),
            jnp.where(candidate[0] > best[0], candidate[1], best[1]),
        ), None

    start = jnp.full(gains.shape[1], -jnp.inf, gains.dtype), jnp.zeros(gains.shape[1], jnp.int32)
    return lax.scan(compare, start, (gains, jnp.arange(gains.shape[0], dtype=jnp.int32)), unroll=8)[0]


@jit_by_size
def inspect(table: Table, value: Pair, correction: jax.Array) -> Point:
    """The point at `value + correction`."""
    value, shape, temperature = add_to_pair(value, correction), table.reward.shape, table.temperature
    allowed = table.reward > -jnp.inf
    rewards, own = jnp.where(allowed, table.reward, 0).ravel(), tiled(value, shape[0])
    gains, rounding = row_residual(table.mdp.layout, table.weights, table.leak.ravel(), rewards, own, value)
    gains, rounding = jnp.where(allowed, gains.reshape(shape), -jnp.inf), rounding.reshape(shape)
    residual, policy = _backup(gains, temperature)
    slack = _backup(gains + rounding, temperature)[0] - residual
    if temperature is None:
        slack = jnp.maximum(slack, jnp.take_along_axis(rounding, policy[None], axis=0)[0])
    else:
        # The soft maximum is convex, so it falls by no more than it rises; the rest is its own rounding.
        slack += 8 * (2 * allowed.sum(axis=0) - 2) * UNIT_ROUNDOFF * (temperature + abs(residual))
    excess = jnp.where(table.least_leak >= 0, sup_norm(abs(residual) + slack), jnp.nan)
    return Point(value, gains, policy, residual, excess, slack.max(), sup_norm(value[0]))


def _gains(table: Table, advantages: jax.Array, correction: jax.Array) -> jax.Array:
    """The advantages at the corrected value."""
    successors = Matrix(table.mdp.layout, table.weights) @ correction
    return advantages + successors.reshape(advantages.shape) - table.diagonal * correction


@jax.jit
def sweep(table: Table, point: Point, count: Any, tolerance: Any) -> tuple[jax.Array, jax.Array]:
    """Up to `count` steps of value iteration. Returns the correction and the steps taken."""

    def step(state: Any) -> Any:
        correction, change, steps = state
        correction += change
        return (
            correction,
            _backup(_gains(table, point.advantages, correction), table.temperature)[0],
            steps + 1,
        )

    def unfinished(state: Any) -> jax.Array:
        return batch_any((state[2] < count) & (abs(state[1]).max() > tolerance))

    correction, change, steps = lax.while_loop(
        unfinished, step, (0 * point.residual, point.residual, jnp.int32(1))
    )
    return correction + change, steps


@jit_by_size
def look_ahead(table: Table, point: Point, count: Any) -> tuple[jax.Array, jax.Array]:
    """`count` fast sweeps, which carry news further than one greedy step. Returns δ and its policy.

    Each hard sweep solves its self-loops exactly, as Jacobi's method does.
    """
    dtype = jnp.float32 if table.mdp.horizon == Horizon.SHORT else jnp.float64
    scale = jnp.maximum(point.excess, 1e-300)
    step = (
        1 / jnp.maximum(table.diagonal, LEAST_DIAGONAL)
        if table.temperature is None
        else jnp.ones_like(table.leak)
    )
    weights = table.mdp.layout.map(lambda weight, at_row, _: weight * at_row(step.ravel()), table.weights)
    matrix, rewards = (
        Matrix(table.mdp.layout, weights.astype(dtype)),
        (point.advantages / scale * step).astype(dtype),
    )
    stay = (1 - table.diagonal * step).astype(dtype)
    temperature = None if table.temperature is None else (table.temperature / scale).astype(dtype)

    def backup(correction: jax.Array) -> tuple[jax.Array, jax.Array]:
        return _backup(
            rewards + (matrix @ correction).reshape(rewards.shape) + stay * correction, temperature
        )

    correction = lax.fori_loop(0, count, lambda _, old: backup(old)[0], jnp.zeros_like(rewards[0]))
    correction, policy = backup(correction)
    if table.temperature is not None:
        policy = policy.astype(float) / policy.astype(float).sum(axis=0)
    return scale * correction.astype(float), policy


def probabilities(policy: jax.Array, num_actions: int) -> jax.Array:
    """Either kind of policy as [A, S]."""
    return policy if policy.ndim == 2 else jax.nn.one_hot(policy, num_actions, axis=0)


def _policy_system(table: Table, point: Point, policy: jax.Array) -> tuple[Any, jax.Array]:
    """I - γP under the policy, and the residual of its Bellman equation at the point."""
    chances, gains = probabilities(policy, table.mdp.num_actions), point.advantages
    if table.temperature is not None:
        gains -= table.temperature * jnp.log(chances)
    return operator_of(follow(table.mdp, chances.T)), jnp.where(chances > 0, chances * gains, 0).sum(axis=0)


@jit_by_size
def evaluate_policy(
    table: Table, point: Point, policy: jax.Array, guess: jax.Array, hierarchy: Hierarchy | None, goal: Goal
) -> tuple[jax.Array, Hierarchy | None, jax.Array]:
    """The correction that gives the policy's value, to a residual of `goal.atol`.

    Also the refreshed hierarchy, and whether the cycles ran out first.
    """
    operator, rhs = _policy_system(table, point, policy)
    result = refine(operator, rhs, guess, jnp.float64(1), hierarchy, goal)
    # In the dtype that it came in, so that the next call runs the same program.
    hierarchy = hierarchy and astype(result.hierarchy, hierarchy.dtype)
    return result.value[0], hierarchy, (result.cycles >= goal.max_cycles) & (result.bound > goal.atol)


@jax.jit
def relax_policy(table: Table, point: Point, count: Any) -> jax.Array:
    """The correction from a greedy update and then `count` sweeps under that policy."""
    operator, rhs = _policy_system(table, point, point.policy)
    return lax.fori_loop(0, count, lambda _, old: old + rhs - operator @ old, rhs)


@jax.jit
def extrapolate(table: Table, point: Point, count: Any) -> jax.Array:
    """`count` sweeps, and the constant that best cancels what is left: all that a fast-mixing model needs."""
    correction, _ = sweep(table, point, count, 0.0)
    residual, policy = _backup(_gains(table, point.advantages, correction), table.temperature)
    leak = (probabilities(policy, table.mdp.num_actions) * table.leak).sum(axis=0)
    return correction + (residual @ leak) / (leak @ leak)


@jax.jit
def gauss_seidel(table: Table, point: Point, count: Any, tolerance: Any) -> tuple[jax.Array, jax.Array]:
    """`sweep`, with each state using the newest values of the others and solving its own self-loop.

    A sweep is one stream of entries, state by state and action by action, since so small a loop body
    compiles to native code. A row's last entry is its reward, in a column S that holds 1.
    """
    layout, (num_rows, num_states) = table.mdp.layout, table.mdp.layout.shape
    rows = jnp.concatenate([layout.rows(), jnp.arange(num_rows, dtype=jnp.int32)])
    columns = jnp.concatenate([layout.columns(), jnp.full(num_rows, num_states, jnp.int32)])
    factors = jnp.concatenate([table.weights, point.advantages.ravel()])
    factors /= take(jnp.maximum(table.diagonal, LEAST_DIAGONAL).ravel(), rows)
    writes = jnp.where(
        (columns == num_states) & (rows >= num_rows - num_states), rows % num_states, num_states + 1
    )
    order = jnp.lexsort((rows, rows % num_states))
    stream = factors[order], columns[order], writes[order]
    read = partial(lax.dynamic_slice, slice_sizes=(1,), allow_negative_indices=False)

    def entry(state: Any, item: Any) -> Any:
        (values, total, best), (factor, column, write) = state, item
        total += factor * read(values, (column,))
        best = jnp.where(column == num_states, jnp.maximum(best, total), best)
        values = lax.dynamic_update_slice(values, best, (write,), allow_negative_indices=False)
        return (
            values,
            jnp.where(column == num_states, 0, total),
            jnp.where(write < num_states, -jnp.inf, best),
        ), None

    def step(state: Any) -> Any:
        start = state[0], jnp.zeros(1), jnp.full(1, -jnp.inf, float)
        (values, _, _), _ = lax.scan(entry, start, stream)
        return values, abs(values - state[0])[:num_states].max(), state[2] + 1

    start = jnp.zeros(num_states + 2).at[num_states].set(1), jnp.float64(jnp.inf), jnp.int32(0)
    values, _, steps = lax.while_loop(lambda state: (state[2] < count) & (state[1] > tolerance), step, start)
    return values[:num_states], steps
