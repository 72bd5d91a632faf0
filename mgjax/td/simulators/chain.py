"""Sampling a known chain."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mgjax._core.errors import is_traced
from mgjax._core.pytree import assemble, pytree, replaced, static
from mgjax._models.mrp import MRP
from mgjax.td._arguments import read_count
from mgjax.td._loops.random import random_words
from mgjax.td.simulators.base import Simulator
from mgjax.td.simulators.choices import Choices, discounts, list_moves, on_host
from mgjax.td.simulators.visits import Structure, find_structure, long_run_shares, read_start
from mgjax.td.transition import Transition

_MOVES, _STARTS, _FIRST = range(3)  # streams of random words


@pytree
class ChainSimulator(Simulator):
    """Its state is the chain's, and the number of steps that the episode has taken."""

    moves: Choices
    start: Choices
    num_states: int = static()
    episodic: bool = static()
    max_episode_steps: int | None = static()

    def _start_states(self, key: jax.Array, steps: jax.Array, stream: int) -> jax.Array:
        return jax.vmap(lambda word: self.start.choose(0, word))(random_words(key, steps, stream))

    def init(self, key: jax.Array) -> Any:
        return self._start_states(key, jnp.zeros(1, jnp.int32), _FIRST)[0], jnp.zeros((), jnp.int32)

    def draw(self, key: jax.Array, steps: jax.Array) -> Any:
        return random_words(key, steps, _MOVES), self._start_states(
            key, steps, _STARTS
        ) if self.episodic else None

    def step(self, state: Any, drawn: Any, learner_state: Any) -> tuple[Any, Transition]:
        (here, age), (word, restart) = state, drawn
        transition = assemble(Transition, observation=here, **self.moves.choose(here, word))
        if not self.episodic:
            return (transition.next_observation, age), transition
        if self.max_episode_steps is not None:
            transition = replaced(transition, done=transition.done | (age + 1 >= self.max_episode_steps))
        if self.max_episode_steps == 1:  # Saying so frees each step from waiting for the last.
            return (restart, age), transition
        done = transition.done
        return (
            jnp.where(done, restart, transition.next_observation),
            jnp.where(done, 0, age + 1),
        ), transition


def simulator(
    mrp: MRP, iid: bool = False, start: Any = None, max_episode_steps: int | None = None
) -> ChainSimulator:
    """Transitions of a known chain. A step costs O(log of the longest row).

    An episode ends by termination, or after one step in an absorbing state, and the next one begins.

    Args:
        mrp: the chain. If its transitions are traced, `start` is needed.
        iid: whether every step begins afresh from `start`. Traces then have nothing to follow.
        start: a state or a distribution. By default the stationary distribution; but episodes begin
            uniformly.
        max_episode_steps: truncate each episode after this many steps.
    """
    if not isinstance(mrp, MRP):
        raise TypeError(f"mrp must be an MRP, not {type(mrp).__name__}. For an MDP, pass mdp.under(policy).")
    if max_episode_steps is not None:
        max_episode_steps = read_count(max_episode_steps, "max_episode_steps")
    size = mrp.num_states
    if not is_traced((mrp.layout, mrp.probabilities)):
        structure = find_structure(mrp)
    elif start is None:
        raise TypeError("The stationary distribution of a traced chain is unknown, so pass start=.")
    else:
        nowhere = np.zeros(size, bool)
        structure = Structure(nowhere, nowhere, np.zeros(0, int), mrp.substochastic, False)

    if start is None:
        start = _default_start(mrp, structure, iid, max_episode_steps is not None)
    else:
        start = on_host(read_start(start, size))
    states = np.arange(size, dtype=np.int32)
    starts = Choices.of(np.zeros_like(states), start, states, 1)
    max_episode_steps = 1 if iid else max_episode_steps
    episodic = structure.episodic or max_episode_steps is not None
    return ChainSimulator(_moves(mrp, structure), starts, size, episodic, max_episode_steps)


def _default_start(mrp: MRP, structure: Structure, iid: bool, truncated: bool) -> np.ndarray:
    if not (structure.explorable or iid or truncated):
        raise ValueError(
            f"A trajectory that reaches state {structure.traps[0]} never again sees the rest of the chain. "
            "Pass max_episode_steps= or iid=True to learn all states, or start= to learn those it reaches."
        )
    restarts = structure.episodic or (truncated and not structure.irreducible)
    if structure.explorable and (iid or not restarts):
        return long_run_shares(mrp, structure)
    return np.full(mrp.num_states, 1 / mrp.num_states)


def _moves(mrp: MRP, structure: Structure) -> Choices:
    rows, targets, chances = list_moves(mrp)
    xp: Any = jnp if is_traced(mrp) else np
    discount, complement, reward = (xp.asarray(part)[rows] for part in (*discounts(mrp), mrp.reward))
    if mrp.entry_rewards is not None:
        reward = xp.concatenate([xp.asarray(mrp.entry_rewards), xp.zeros_like(mrp.reward)])
    ends = (targets < 0) | xp.asarray(structure.settled)[rows]
    outcomes = {
        "next_observation": xp.where(targets < 0, rows, targets),
        "reward": reward,
        "discount": xp.where(ends, 0, discount),
        "complement": xp.where(ends, 1, complement),
        "done": ends | xp.asarray(structure.absorbing)[rows],
    }
    return Choices.of(rows, chances, outcomes, mrp.num_states)
