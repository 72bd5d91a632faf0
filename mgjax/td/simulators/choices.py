"""Many discrete distributions in one table, sampled with one random word each."""

from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np

from mgjax._jax.pytree import is_traced, pytree, static
from mgjax._limits import check_index_range
from mgjax._sparse.convert import numpy_if_concrete
from mgjax._sparse.layouts import row
from mgjax.td._arguments import put
from mgjax.td._loops.random import Stream, random_words
from mgjax.td._slots import max_short, sum_short

# Unrolled, a bisection is one kernel, whose compilation takes exponentially long in its depth.
_UNROLLED_DEPTH = 4
_FEW_ODDS = 32


@pytree
class Choices:
    """Each outcome owns an interval of the uint32 words, so chances are resolved to 2⁻³².

    Memory is in proportion to the outcomes, and a draw is a bisection of one row.
    """

    starts: jax.Array  # [rows + 1]
    thresholds: jax.Array  # the first word of each outcome's interval
    outcomes: Any  # a tree of arrays with one entry for each outcome
    depth: int = static()

    @staticmethod
    def of(rows: Any, chances: Any, outcomes: Any, num_rows: int) -> "Choices":
        """From a list of outcomes, each with its row and its chance, which may be traced."""
        chex.assert_equal_shape([rows, chances, *jax.tree.leaves(outcomes)])
        check_index_range(2 * len(rows), "This simulator")
        traced = is_traced((rows, chances))
        xp: Any = jnp if traced else np
        longest = len(rows) if is_traced(rows) else int(np.bincount(rows).max())
        rows, chances = xp.asarray(rows), xp.asarray(chances)
        # A row's likeliest outcome comes last and takes whatever rounding leaves over.
        order = xp.lexsort((chances, rows))
        order = order if traced else order[chances[order] > 0]
        starts = xp.searchsorted(rows[order], xp.arange(num_rows + 1))
        widths = xp.round(xp.minimum(chances[order], 0.75) * 2.0**32).astype(np.uint32)
        before = xp.cumsum(widths, dtype=np.uint32) - widths  # Wrapping around cancels on the next line.
        thresholds = before - before[starts[rows[order]]]
        if not traced:
            longest = int(np.diff(starts).max())

        def arrange(column: Any) -> jax.Array:
            return put((jnp.asarray(column) if traced else column)[order], jax.dtypes.result_type(column))

        tables = put(starts, np.int32), put(thresholds, np.uint32), jax.tree.map(arrange, outcomes)
        return Choices(*tables, (longest - 1).bit_length())

    def choose(self, index: Any, word: jax.Array) -> jax.Array:
        """The place of the outcome of row `index` whose interval holds `word`."""
        end = row(self.starts, index + 1)

        def halve(chosen: jax.Array, stride: Any) -> tuple[jax.Array, None]:
            candidate = chosen + stride
            # Arithmetic, because a selection would become a branch that no processor can predict.
            return chosen + stride * ((candidate < end) & (row(self.thresholds, candidate) <= word)), None

        chosen, strides = row(self.starts, index), 2 ** np.arange(self.depth, dtype=np.int32)[::-1]
        if self.depth > _UNROLLED_DEPTH:
            return jax.lax.scan(halve, chosen, strides)[0]
        for stride in strides:
            chosen, _ = halve(chosen, stride)
        return chosen

    def outcome(self, place: jax.Array) -> Any:
        return jax.tree.map(lambda column: row(column, place), self.outcomes)


def draw_states(key: jax.Array, steps: jax.Array, start: Choices) -> jax.Array:
    """For each step, the state where an episode would begin."""
    words = random_words(key, steps, Stream.STARTS)
    return jax.vmap(lambda word: start.outcome(start.choose(0, word)))(words)


def state_choices(distribution: Any) -> Choices:
    states = np.arange(len(distribution), dtype=np.int32)
    return Choices.of(np.zeros_like(states), numpy_if_concrete(distribution), states, 1)


def pick(odds: jax.Array, word: jax.Array) -> jax.Array:
    """An index in proportion to `odds`, to within 2⁻²⁴. It is never one whose odds are 0."""
    chex.assert_rank([odds, word], [1, 0])
    if len(odds) <= _FEW_ODDS:  # A native loop cannot hold `cumsum`.
        cumulative = sum_short(jnp.where(np.tri(len(odds), dtype=bool).T, odds[:, None], 0))
    else:
        cumulative = jnp.cumsum(odds)
    uniform = (word >> 8).astype(odds.dtype) * 2.0**-24
    passed = (odds > 0) & (cumulative - odds <= uniform * cumulative[-1])
    return max_short(jnp.where(passed, jax.lax.iota(jnp.int32, len(odds)), 0))
