"""Known decision processes as a world, with all their moves in one table."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mgjax._jax.pytree import is_traced, pytree, static
from mgjax._models.mdp import MDP
from mgjax._models.moves import MoveList
from mgjax._sparse.convert import numpy_if_concrete
from mgjax._sparse.layouts import row
from mgjax.td._arguments import put
from mgjax.td._loops.random import Stream, random_words
from mgjax.td.simulators.choices import Choices, draw_states, state_choices
from mgjax.td.simulators.moves import allowed_actions, outcomes_of
from mgjax.td.simulators.visits import acting_chain, find_structure, traced_stops
from mgjax.td.simulators.world import World


def _explore(mdp: MDP, escapes: bool) -> tuple[MoveList, dict[str, Any], bool]:
    """The moves, their outcomes, and whether an episode may end.

    A set of states that no action leaves would hold the learner for ever. If it pays nothing, the episode
    ends there. If it pays and is one state, the episode is cut. With `escapes` a larger one is cut too,
    after as many steps on average as it has states.
    """
    moves, chain = mdp.list_moves(), acting_chain(mdp).replace(discount=0)
    if is_traced(chain):
        if escapes:
            raise TypeError("Where this model's trajectories go depends on traced numbers, so pass start=.")
        settled, absorbing = traced_stops(chain)
        return moves, outcomes_of(mdp, moves, settled, absorbing[moves.states]), True
    structure = find_structure(chain)
    cut, sizes = structure.absorbing[moves.states], structure.trap_sizes[moves.states]
    trapped = np.flatnonzero(sizes * (escapes and not structure.irreducible))
    if trapped.size:
        # Each move in a trap gets a twin that is cut.
        twins, chances = MoveList._make(column[trapped] for column in moves), np.array(moves.chances)
        chances[trapped] *= 1 - 1 / sizes[trapped]
        both = moves._replace(chances=chances), twins._replace(chances=twins.chances / sizes[trapped])
        moves = MoveList._make(map(np.concatenate, zip(*both, strict=True)))
        cut = np.r_[cut, np.ones(trapped.size, bool)]
    return moves, outcomes_of(mdp, moves, structure.settled, cut), structure.episodic or trapped.size > 0


@pytree
class TableWorld(World):
    """A coarser model's states are named by the fine states that stand for them."""

    moves: Choices  # row (level * S + s) * A + a
    start: Choices | None  # if not uniform
    states: jax.Array  # [levels, S]: each level's own come first
    counts: jax.Array  # [levels]: how many those are
    permitted: jax.Array | None  # [levels * S, A]
    num_actions: int = static()
    episodic: bool = static()

    @staticmethod
    def of(
        models: Sequence[MDP], names: Sequence[np.ndarray], start: Any = None, truncated: bool = False
    ) -> "TableWorld":
        size, num_actions = models[0].num_states, models[0].num_actions
        xp: Any = jnp if is_traced(models) else np
        lists, masks, episodic = [], list(map(allowed_actions, models)), False
        for level, (model, own) in enumerate(zip(models, names, strict=True)):
            moves, outcomes, ends = _explore(model, start is None and not truncated)
            states, episodic = moves.states, episodic or ends
            if level:
                states, outcomes["next_observation"] = own[states], own[outcomes["next_observation"]]
            lists.append(((level * size + states) * num_actions + moves.actions, moves.chances, outcomes))
        rows, chances, outcomes = jax.tree.map(
            lambda *parts: (jnp if is_traced(parts) else np).concatenate(parts), *lists
        )
        permitted = None
        if any(mask is not None for mask in masks):
            levels = [numpy_if_concrete(models[0].reward) != -np.inf]
            for mask, own in zip(masks[1:], names[1:], strict=True):
                levels.append(levels[0].copy())
                levels[-1][own] = True if mask is None else mask
            permitted = put(xp.concatenate(levels), bool)
        return TableWorld(
            Choices.of(rows, chances, outcomes, len(models) * size * num_actions),
            None if start is None else state_choices(start),
            put([np.resize(own, size) for own in names], np.int32),
            put([len(own) for own in names], np.uint32),
            permitted,
            num_actions,
            episodic,
        )

    @property
    def sizes(self) -> dict[str, int]:
        return {"states": self.states.shape[1], "actions": self.num_actions, "models": len(self.states)}

    @property
    def may_end(self) -> bool:
        return self.episodic

    def draw(self, key: jax.Array, steps: jax.Array) -> tuple[Any, Any]:
        moves = random_words(key, steps, Stream.MOVES)
        if self.start is not None:
            return draw_states(key, steps, self.start), moves
        # With several levels, the state is chosen once it is known which the learner is on.
        words, count = random_words(key, steps, Stream.STARTS), self.states.shape[1]
        return words if len(self.states) > 1 else (words % np.uint32(count)).astype(jnp.int32), moves

    def reset(self, drawn: Any, level: Any) -> tuple[Any, Any]:
        if len(self.states) == 1:
            return drawn, None
        place = jax.lax.rem(drawn, row(self.counts, level)).astype(jnp.int32)
        return row(self.states.ravel(), self._row(place, level)), None

    def _row(self, state: Any, level: Any) -> Any:
        return state if len(self.states) == 1 else level * self.states.shape[1] + state

    def allowed(self, observation: Any, level: Any) -> jax.Array | None:
        return None if self.permitted is None else row(self.permitted, self._row(observation, level))

    def step(self, state: Any, action: Any, drawn: Any, level: Any) -> tuple[Any, dict[str, Any]]:
        move = self.moves.choose(self._row(state[0], level) * self.num_actions + action, drawn)
        return None, self.moves.outcome(move)
