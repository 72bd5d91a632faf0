"""Many discrete distributions in one table, sampled with one random word each."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mgjax._core.errors import is_traced
from mgjax._core.limits import check_index_range
from mgjax._core.pytree import pytree, static
from mgjax._models.process import Process
from mgjax.td._arguments import put
from mgjax.td._vectors import row

# Unrolled, a bisection is one kernel, whose compilation takes exponentially long in its depth.
_UNROLLED_DEPTH = 4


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
        check_index_range(2 * len(rows), "This simulator")
        traced = is_traced((rows, chances))
        xp: Any = jnp if traced else np
        rows, chances = xp.asarray(rows), xp.asarray(chances)
        # A row's likeliest outcome comes last and takes whatever rounding leaves over.
        order = xp.lexsort((chances, rows))
        order = order if traced else order[chances[order] > 0]
        starts = xp.searchsorted(rows[order], xp.arange(num_rows + 1))
        widths = xp.round(xp.minimum(chances[order], 0.75) * 2.0**32).astype(np.uint32)
        before = xp.cumsum(widths, dtype=np.uint32) - widths  # Wrapping around cancels on the next line.
        thresholds = before - before[starts[rows[order]]]
        longest = len(rows) if traced else int(np.diff(starts).max())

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


def on_host(array: Any) -> Any:
    """A concrete array in NumPy, where `jit` does not trace what is done with it."""
    return array if is_traced(array) else np.asarray(array)


def list_moves(model: Process) -> tuple[Any, Any, Any]:
    """The row, target and chance of each stored entry, then of each row's end, whose target is -1.

    Row `a * S + s` belongs to state s and action a.
    """
    with jax.ensure_compile_time_eval():
        rows, targets = on_host(model.layout.rows()), on_host(model.layout.columns())
    chances, termination = on_host(model.probabilities), on_host(model.termination).T.ravel()
    every_row = np.arange(model.layout.shape[0], dtype=np.int32)
    parts = (rows, every_row), (targets, np.full_like(every_row, -1)), (chances, termination)
    rows, targets, chances = ((jnp if is_traced(part) else np).concatenate(part) for part in parts)
    return rows, targets, chances


def discounts(model: Process) -> tuple[Any, Any]:
    """Each state's discount, and its complement."""
    with jax.ensure_compile_time_eval():
        both = on_host(model.discount), on_host(model.complement)
    return both[0] + np.zeros(model.num_states, both[0].dtype), both[1] + np.zeros(
        model.num_states, both[1].dtype
    )


def outcomes_of(
    model: Process, states: Any, targets: Any, rewards: Any, absorbing: np.ndarray
) -> dict[str, Any]:
    """The fields of a `Transition` for each move. An episode is cut after a step in an absorbing state."""
    xp: Any = jnp if is_traced((model, rewards)) else np
    discount, complement = (xp.asarray(part)[states] for part in discounts(model))
    ends = targets < 0
    return {
        "next_observation": xp.where(ends, states, targets),
        "reward": rewards,
        "discount": xp.where(ends, 0, discount),
        "complement": xp.where(ends, 1, complement),
        "done": ends | xp.asarray(absorbing)[states],
    }
