"""Boltzmann exploration of whichever level's model a Q-learner is on."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse as sp

from mgjax._graphs.components import closed_components
from mgjax._jax.pytree import assemble, pytree
from mgjax._models.mdp import MDP
from mgjax._sparse.host import HostMatrix
from mgjax._sparse.layouts import row
from mgjax.td._arguments import put
from mgjax.td._loops.random import random_words
from mgjax.td.simulators.base import Simulator
from mgjax.td.simulators.choices import Choices
from mgjax.td.simulators.moves import list_moves, outcomes_of
from mgjax.td.transition import Transition


def _explore(model: MDP) -> tuple[np.ndarray, np.ndarray, np.ndarray, dict[str, Any]]:
    """The state, action, chance and outcome of each move.

    A set of states that no action leaves would hold the learner for ever. If it pays nothing, the episode
    ends there. Otherwise it is cut, after as many steps on average as the set has states.
    """
    rows, targets, chances = list_moves(model)
    action, state = np.divmod(rows, model.num_states)
    rewards = np.asarray(model.reward)[state, action]
    possible = (chances > 0) & np.isfinite(rewards)
    inner = possible & (targets >= 0)
    graph = HostMatrix(
        sp.csr_array((chances[inner], (state[inner], targets[inner])), shape=(model.num_states,) * 2)
    )
    component, closed = graph.components, closed_components(graph, state[possible & ~inner])
    own, pays = component[state], np.bincount(component[state], possible & (rewards != 0)) > 0
    targets = np.where((closed & ~pays)[own], -1, targets)
    cutting = np.where(closed & pays & (len(closed) > 1), 1 / np.bincount(component), 0)[own]

    state, action, targets, rewards = (np.tile(part, 2) for part in (state, action, targets, rewards))
    chances = (possible * chances * np.array([1 - cutting, cutting])).ravel()
    cut = np.repeat([False, True], len(rows))
    return state, action, chances, outcomes_of(model, state, targets, rewards, cut)


@pytree
class BoltzmannSimulator(Simulator):
    """States are named by the fine states that stand for them. A new level begins a new episode.

    Its state is the current state, and the level that it belongs to; -1 between episodes.
    """

    moves: Choices  # row (level * S + s) * A + a
    states: jax.Array  # [levels, S]: each level's own come first
    sizes: jax.Array  # [levels]
    allowed: jax.Array  # [levels, S, A]
    temperature: jax.Array

    @staticmethod
    def of(
        models: Sequence[MDP], states: Sequence[np.ndarray], temperature: jax.Array
    ) -> "BoltzmannSimulator":
        num_states, num_actions = models[0].reward.shape
        allowed = np.repeat(np.isfinite(np.asarray(models[0].reward))[None], len(models), axis=0)
        moves = []
        for level, (model, names) in enumerate(zip(models, states, strict=True)):
            allowed[level, names] = np.isfinite(np.asarray(model.reward))
            state, action, chances, outcomes = _explore(model)
            outcomes["next_observation"] = names[outcomes["next_observation"]].astype(np.int32)
            moves.append(((level * num_states + names[state]) * num_actions + action, chances, outcomes))

        rows, chances, outcomes = jax.tree.map(lambda *columns: np.concatenate(columns), *moves)
        return BoltzmannSimulator(
            Choices.of(rows, chances, outcomes, allowed.size),
            put([np.resize(names, num_states) for names in states], np.int32),
            put([len(names) for names in states], np.uint32),
            put(allowed, bool),
            temperature,
        )

    @property
    def num_actions(self) -> int:
        return self.allowed.shape[2]

    def action_values(self, learner_state: Any, state: jax.Array) -> jax.Array:
        """The learner's row for a state, with -inf for actions that its level forbids."""
        parts, first = learner_state.weights.parts, state * self.num_actions
        values = jax.lax.dynamic_slice_in_dim(parts, first, self.num_actions, axis=1).sum(axis=0)
        index = learner_state.memory.level * self.allowed.shape[1] + state
        return jnp.where(row(self.allowed.reshape(-1, self.num_actions), index), values, -np.inf)

    def init(self, key: jax.Array) -> Any:
        return jnp.zeros((), jnp.int32), jnp.full((), -1, jnp.int32)

    def draw(self, key: jax.Array, steps: jax.Array) -> Any:
        return [random_words(key, steps, stream) for stream in range(3)]

    def step(self, state: Any, drawn: Any, learner_state: Any) -> tuple[Any, Transition]:
        if learner_state is None:
            raise TypeError("This simulator acts on a Q-learner's table, so it works in td.run only.")
        level = learner_state.memory.level
        start = level * self.states.shape[1] + jax.lax.rem(drawn[0], row(self.sizes, level)).astype(jnp.int32)
        here = jnp.where(state[1] == level, state[0], row(self.states.ravel(), start))

        values = self.action_values(learner_state, here)
        odds = jnp.exp((values - values.max()) / self.temperature)
        cumulative = jnp.where(np.tri(self.num_actions, dtype=bool), odds, 0).sum(axis=1)
        uniform = (drawn[1] >> 8).astype(odds.dtype) * 2.0**-24
        action = (cumulative[:-1] <= uniform * cumulative[-1]).sum(dtype=jnp.int32)

        move = self.moves.choose((level * self.allowed.shape[1] + here) * self.num_actions + action, drawn[2])
        transition = assemble(Transition, observation=(here, action), **self.moves.outcome(move))
        return (transition.next_observation, jnp.where(transition.done, -1, level)), transition
