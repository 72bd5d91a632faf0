"""Sampling a known chain."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mgjax._graphs.reachability import closed_states
from mgjax._jax.precise import working
from mgjax._jax.pytree import assemble, is_traced, pytree, replaced, static
from mgjax._models.dynamics import Horizon
from mgjax._models.mrp import MRP
from mgjax._sparse.convert import numpy_if_concrete
from mgjax.td._arguments import read_count
from mgjax.td._loops.random import random_words
from mgjax.td.simulators.base import Simulator
from mgjax.td.simulators.choices import Choices
from mgjax.td.simulators.moves import list_moves, outcomes_of
from mgjax.td.simulators.visits import Structure, find_structure, long_run_shares, read_start, traced_stops
from mgjax.td.transition import Transition

_MOVES, _STARTS = range(2)  # streams of random words


@pytree
class ChainSimulator(Simulator):
    """Its state is the chain's state, the move already chosen from it, and the episode's length so far.

    Choosing one step ahead lets the processor overlap that choice with the learner's work.
    """

    moves: Choices
    start: Choices
    num_states: int = static()
    episodic: bool = static()
    max_episode_steps: int | None = static()

    def _start_states(self, key: jax.Array, steps: jax.Array) -> jax.Array:
        words = random_words(key, steps, _STARTS)
        return jax.vmap(lambda word: self.start.outcome(self.start.choose(0, word)))(words)

    def init(self, key: jax.Array) -> Any:
        before = jnp.full(1, -1, jnp.int32)
        here = self._start_states(key, before)[0]
        return here, self.moves.choose(here, random_words(key, before, _MOVES)[0]), jnp.zeros((), jnp.int32)

    def draw(self, key: jax.Array, steps: jax.Array) -> Any:
        return random_words(key, steps, _MOVES), self._start_states(key, steps) if self.episodic else None

    def step(self, state: Any, drawn: Any, learner_state: Any) -> tuple[Any, Transition]:
        (here, move, age), (word, restart) = state, drawn
        transition = assemble(Transition, observation=here, **self.moves.outcome(move))
        after = transition.next_observation
        if self.max_episode_steps is not None:
            transition = replaced(transition, done=transition.done | (age + 1 >= self.max_episode_steps))
            age = jnp.where(transition.done, 0, age + 1)
        if self.episodic:
            after = restart if self.max_episode_steps == 1 else jnp.where(transition.done, restart, after)
        return (after, self.moves.choose(after, word), age), transition


def simulator(
    mrp: MRP, iid: bool = False, start: Any = None, max_episode_steps: int | None = None
) -> ChainSimulator:
    """Transitions of a known chain. A step costs O(log of the longest row).

    An episode ends by termination, or after one step in an absorbing state, and the next one begins.

    Args:
        mrp: the chain. `start` is needed if its transitions are traced, or if its reward is and
            some states trap a trajectory.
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
    structure = None if is_traced(mrp.dynamics.table) else find_structure(mrp)
    # Where episodes end depends on which closed classes pay, so on the reward too.
    known = structure is not None and (structure.irreducible or not is_traced(mrp.reward))
    if start is not None:
        start = numpy_if_concrete(read_start(start, size))
    elif structure is not None and (known or not len(structure.traps)):
        start = _default_start(mrp, structure, iid, max_episode_steps is not None)
    else:
        raise TypeError("Where this chain's trajectories go depends on traced numbers, so pass start=.")
    states = np.arange(size, dtype=np.int32)
    starts = Choices.of(np.zeros_like(states), start, states, 1)
    max_episode_steps = 1 if iid else max_episode_steps
    if structure is not None and known:
        moves, episodic = _moves(mrp, structure.settled, structure.absorbing), structure.episodic
    else:
        moves, episodic = _moves(mrp, *traced_stops(mrp)), True
    return ChainSimulator(moves, starts, size, episodic or max_episode_steps is not None, max_episode_steps)


def _default_start(mrp: MRP, structure: Structure, iid: bool, truncated: bool) -> np.ndarray:
    if not (structure.explorable or iid or truncated):
        raise ValueError(
            f"A trajectory that reaches state {structure.traps[0]} never again sees the rest of the chain. "
            "Pass max_episode_steps= or iid=True to learn all states, or start= to learn those it reaches."
        )
    restarts = structure.episodic or (truncated and not structure.irreducible)
    if structure.explorable and (iid or not restarts):
        return long_run_shares(mrp, structure, throw=False)
    return np.full(mrp.num_states, 1 / mrp.num_states)


def _moves(mrp: MRP, settled: Any, absorbing: Any) -> Choices:
    rows, targets, chances = list_moves(mrp)
    xp: Any = jnp if is_traced(mrp) else np
    rewards = xp.asarray(mrp.reward)[rows]
    if mrp.entry_rewards is not None:  # Rewards per transition leave none for the end of an episode.
        rewards = xp.concatenate(
            [
                xp.nan_to_num(xp.asarray(mrp.entry_rewards.working().values), posinf=0, neginf=0),
                xp.zeros_like(mrp.reward),
            ]
        )
    if is_traced(mrp) and mrp.dynamics.horizon == Horizon.UNBOUNDED:
        closed = closed_states(jax.lax.stop_gradient(working(mrp.dynamics)).operator())
        # An infinite value could not be refused here, so the run reports it.
        rewards = jnp.where((closed & (mrp.reward != 0))[rows], np.nan, rewards)
    targets = xp.where(xp.asarray(settled)[rows], -1, targets)
    outcomes = outcomes_of(mrp, rows, targets, rewards, xp.asarray(absorbing)[rows])
    return Choices.of(rows, chances, outcomes, mrp.num_states)
