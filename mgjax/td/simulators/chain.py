"""Sampling a known chain, or a known decision process under a fixed policy."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mgjax._graphs.reachability import closed_states
from mgjax._jax.precise import working
from mgjax._jax.pytree import assemble, is_traced, pytree, replaced, static
from mgjax._models.dynamics import Horizon
from mgjax._models.mdp import MDP
from mgjax._models.moves import MoveList
from mgjax._models.mrp import MRP
from mgjax._sparse.layouts import row
from mgjax.td._arguments import put
from mgjax.td._loops.random import Stream, random_words
from mgjax.td.simulators.base import Agent, Simulator
from mgjax.td.simulators.choices import Choices, draw_states, state_choices
from mgjax.td.simulators.moves import allowed_actions, discounts, outcomes_of
from mgjax.td.simulators.visits import Structure, acting_chain, find_structure, long_run_shares, traced_stops
from mgjax.td.transition import Transition


@pytree
class ChainSimulator(Simulator):
    """Its state is the chain's state, the move already chosen from it, and the episode's length so far.

    Choosing one step ahead lets the processor overlap that choice with the learner's work. Under a
    policy, a move is an action together with its outcome, so one random word chooses both.
    """

    moves: Choices
    start: Choices
    num_states: int = static()
    episodic: bool = static()
    max_episode_steps: int | None = static()
    allowed: jax.Array | None = None
    num_actions: int | None = static(default=None)
    looks_ahead: bool = static(default=False)

    @property
    def sizes(self) -> dict[str, int]:
        actions = {"actions": self.num_actions} if self.num_actions else {}
        return {"states": self.num_states, "models": 1, **actions}

    @property
    def may_end(self) -> bool:
        return self.episodic

    def looking_ahead(self) -> Simulator:
        return replaced(self, looks_ahead=self.num_actions is not None)

    def init(self, key: jax.Array) -> Any:
        before = jnp.full(1, -1, jnp.int32)
        here, word = draw_states(key, before, self.start)[0], random_words(key, before, Stream.MOVES)[0]
        return here, self.moves.choose(here, word), jnp.zeros((), jnp.int32)

    def draw(self, key: jax.Array, steps: jax.Array) -> Any:
        restarts = draw_states(key, steps, self.start) if self.episodic else None
        return random_words(key, steps, Stream.MOVES), restarts

    def step(self, state: Any, drawn: Any, agent: Agent | None) -> tuple[Any, Transition]:
        (here, move, age), (word, restart) = state, drawn
        fields = self.moves.outcome(move)
        after = fields["next_observation"]
        if self.allowed is not None:
            fields |= {"allowed": row(self.allowed, here), "next_allowed": row(self.allowed, after)}
        if self.looks_ahead:
            fields["next_action"] = self.moves.outcome(self.moves.choose(after, word))["action"]
        if self.max_episode_steps is not None:
            fields["done"] |= age + 1 >= self.max_episode_steps
            age = jnp.where(fields["done"], 0, age + 1)
        if self.episodic:
            after = restart if self.max_episode_steps == 1 else jnp.where(fields["done"], restart, after)
        return (after, self.moves.choose(after, word), age), assemble(Transition, observation=here, **fields)


def chain_simulator(
    mrp: MRP, moves: MoveList, iid: bool, start: Any, max_episode_steps: int | None, **columns: Any
) -> ChainSimulator:
    """`mrp` says where trajectories end or get stuck. `columns` are further fields for each move."""
    structure = None if is_traced(mrp.dynamics.table) else find_structure(mrp)
    # Where episodes end depends on which closed classes pay, so on the reward too.
    known = structure is not None and (structure.irreducible or not is_traced(mrp.reward))
    if start is None:
        if structure is None or (not known and len(structure.traps)):
            raise TypeError("Where this chain's trajectories go depends on traced numbers, so pass start=.")
        start = _default_start(mrp, structure, iid, max_episode_steps is not None)
    if structure is not None and known:
        settled, absorbing, episodic = structure.settled, structure.absorbing, structure.episodic
    else:
        (settled, absorbing), episodic = traced_stops(mrp), True
    if iid:
        # No trajectory can get stuck, so only a state that is never discounted has to end the episode.
        settled = settled & (discounts(mrp)[1] == 0)
    if is_traced(mrp) and mrp.dynamics.horizon == Horizon.UNBOUNDED:
        closed = closed_states(jax.lax.stop_gradient(working(mrp.dynamics)).operator())
        # An infinite value could not be refused here, so the run reports it.
        endless = (closed & (mrp.reward != 0))[moves.states]
        moves = moves._replace(rewards=jnp.where(endless, np.nan, moves.rewards))
    cut = (jnp if is_traced((absorbing, moves.states)) else np).asarray(absorbing)[moves.states]
    outcomes = outcomes_of(mrp, moves, settled, cut) | columns
    table, longest = Choices.of(moves.states, moves.chances, outcomes, mrp.num_states), max_episode_steps
    longest = 1 if iid else longest
    return ChainSimulator(table, state_choices(start), mrp.num_states, episodic or bool(longest), longest)


def policy_simulator(mdp: MDP, policy: Any, target: Any, *options: Any) -> ChainSimulator:
    """The policies are checked already. The options are `iid`, `start` and `max_episode_steps`."""
    moves = mdp.list_moves()
    chances, columns = moves.action_chances(policy), {"action": moves.actions}
    if target is not None:
        columns["ratio"] = moves.action_chances(target) / (chances + (chances == 0))
    moves = moves._replace(chances=moves.chances * chances)
    simulator = chain_simulator(acting_chain(mdp, policy), moves, *options, **columns)
    allowed = allowed_actions(mdp)
    return replaced(
        simulator, num_actions=mdp.num_actions, allowed=None if allowed is None else put(allowed, bool)
    )


def _default_start(mrp: MRP, structure: Structure, iid: bool, truncated: bool) -> np.ndarray:
    if not (structure.explorable or iid or truncated):
        raise ValueError(
            f"A trajectory that reaches state {structure.traps[0]} never again sees the rest of the chain. "
            "Pass max_episode_steps= or iid=True to learn all states, or start= to learn those it reaches."
        )
    restarts = structure.episodic or (truncated and not structure.irreducible)
    if structure.explorable and (not structure.settled.any() if iid else not restarts):
        return long_run_shares(mrp, structure, throw=False)
    return np.full(mrp.num_states, 1 / mrp.num_states)
