"""The rows of a concrete model as SciPy matrices, made a block at a time with repeated targets merged."""

import itertools
import weakref
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import numpy as np
import scipy.sparse as sp

from mgjax._jax.blocks import BLOCK, over_blocks
from mgjax._limits import check_index_range, check_memory
from mgjax._models.functions.rules import Moves, Rules
from mgjax._sparse.csr import selection

# The memory that one entry takes, including the solver's copies of it.
BYTES_PER_ENTRY = 48
# A block holds at least this many states. They share the work that depends on the action alone.
MIN_STATES = 8
# Rows wider than this are made an action at a time, for the same reason.
WIDE = 4096

_chance_rows: "weakref.WeakKeyDictionary[Rules, Rows]" = weakref.WeakKeyDictionary()


class Rows(NamedTuple):
    """`Moves` for many pairs of a state and an action."""

    matrix: sp.csr_array
    ending: np.ndarray
    reward: np.ndarray


def _moves(rules: Rules, pairs: tuple[jax.Array, jax.Array]) -> Moves:
    return jax.vmap(lambda state, action: rules.moves(state, action, np.float64))(*pairs)


def _moves_of_action(shared: tuple[Rules, jax.Array], states: jax.Array) -> Moves:
    return jax.vmap(lambda state: shared[0].moves(state, shared[1], np.float64))(states)


def _own_rows(rules: Rules, states: np.ndarray, actions: np.ndarray, remedy: str) -> Rows:
    parts, size, entries, done, order = [], rules.space.size, 0, 0, None
    blocks: Iterable[Moves] = over_blocks(_moves, rules, (states, actions), 2 * rules.footprint)
    if rules.footprint > WIDE:
        order = np.argsort(actions, kind="stable")
        blocks = itertools.chain.from_iterable(
            over_blocks(
                _moves_of_action,
                (rules, action),
                states[actions == action],
                rules.footprint,
                least=MIN_STATES,
            )
            for action in np.unique(actions)
        )
    for moves in blocks:
        count, kept = len(moves.reward), np.flatnonzero(moves.chances != 0)
        starts = np.searchsorted(kept, np.arange(count + 1) * rules.width).astype(np.int32)
        matrix = sp.csr_array(
            (moves.chances.take(kept), moves.targets.take(kept), starts), shape=(count, size)
        )
        matrix.sum_duplicates()
        parts.append((matrix, moves.ending, moves.reward))
        entries, done = entries + matrix.nnz, done + count
        check_entries(entries * states.size / done, remedy)
    matrices, endings, rewards = zip(*parts, strict=True)
    rows = Rows(sp.vstack(matrices, format="csr"), np.concatenate(endings), np.concatenate(rewards))
    return rows if order is None else Rows(*(part[np.argsort(order)] for part in rows))


def typical_entries(rules: Rules) -> float:
    """The entries in a row once its repeated targets are merged, from a sample."""
    # Sample a whole block, so that later calls reuse the compiled program.
    count = max(MIN_STATES, BLOCK // (8 * rules.footprint) + 1)
    states = np.random.default_rng(0).integers(rules.space.size, size=4 * count, dtype=np.int32)
    actions = np.linspace(0, rules.num_actions - 1, 4).astype(np.int32).repeat(count)
    return rows_of(rules, states, actions, "Give it fewer outcomes").matrix.nnz / states.size


def check_entries(count: float, remedy: str) -> None:
    check_memory(BYTES_PER_ENTRY * count, f"A matrix of about {count:,.0f} entries", remedy)
    check_index_range(int(count), "The model's matrix")


def chance_rows(chance: Rules) -> Rows:
    """The row of `then` for each state. An invalid row matters only if an action leads to its state."""
    if chance not in _chance_rows:
        states = np.arange(chance.space.size, dtype=np.int32)
        _chance_rows[chance] = _own_rows(chance, states, 0 * states, "Give then fewer outcomes")
    return _chance_rows[chance]


def rows_of(rules: Rules, states: np.ndarray, actions: np.ndarray, remedy: str, weights: Any = None) -> Rows:
    """The rows of these pairs, followed by `then`. With `weights`, each state's rows are mixed into one."""
    rows = _own_rows(rules, states, actions, remedy)
    after = rules.chance and chance_rows(rules.chance)
    reward = rows.reward + rows.matrix @ after.reward if after else rows.reward
    if np.isnan(reward).any():
        first = np.isnan(reward).argmax()
        raise ValueError(_explain(rules, int(states[first]), int(actions[first]), rows.matrix[[first]]))
    matrix, ending = rows.matrix, rows.ending
    if weights is not None:
        mixing = selection(states, weights, rules.space.size).T.tocsr()
        matrix, ending, reward = mixing @ matrix, mixing @ ending, mixing @ reward
    if after:
        check_entries(matrix.nnz * after.matrix.nnz / rules.space.size, remedy)
        matrix, ending = matrix @ after.matrix, ending + matrix @ after.ending
    return Rows(matrix, ending, reward)


def _explain(rules: Rules, state: int, action: int, row: sp.csr_array) -> str:
    if not row.nnz or rules.chance is None:
        return rules.explain(state, action)
    between = row.indices[np.isnan(chance_rows(rules.chance).reward[row.indices])][0]
    fault = rules.chance.explain(between, 0, "then")
    return f"{fault} Action {action} leads there from {rules.describe(state)}."


def all_rows(rules: Rules, states: np.ndarray, remedy: str) -> Rows:
    """Every action's row for each of these states in turn, which must each allow an action."""
    actions = np.arange(rules.num_actions, dtype=np.int32)
    check_entries(states.size * actions.size, remedy)
    rows = rows_of(rules, states.repeat(actions.size), np.tile(actions, states.size), remedy)
    stuck = (rows.reward == -np.inf).reshape(states.size, -1).all(axis=1)
    if stuck.any():
        raise ValueError(
            f"At {rules.describe(states[stuck.argmax()])}, every action has a reward of -inf. "
            "Give it one that stays or ends."
        )
    return rows
