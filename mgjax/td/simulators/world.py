"""Stepping a world by actions, which a fixed policy or the learner chooses."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from mgjax._jax.pytree import assemble, pytree, replaced, static
from mgjax.td._loops.random import Stream, random_words
from mgjax.td.simulators.base import Agent, Simulator
from mgjax.td.simulators.choices import pick
from mgjax.td.simulators.policies import KnownPolicy, SampledPolicy
from mgjax.td.transition import Transition


class World:
    """What actions do. Its state is a pair: the observation, and whatever else it needs.

    `level` says which of its models the learner is on. Only that of `MultigridQ` has more than one.
    """

    @property
    def sizes(self) -> dict[str, int]:
        """As `Simulator.sizes`."""
        return {}

    @property
    def may_end(self) -> bool:
        return True

    def draw(self, key: jax.Array, steps: jax.Array) -> tuple[Any, Any]:
        """The randomness of each step's reset, and of its move."""
        raise NotImplementedError

    def reset(self, drawn: Any, level: Any) -> tuple[Any, Any]:
        raise NotImplementedError

    def allowed(self, observation: Any, level: Any) -> jax.Array | None:
        """[A] booleans, or None if all actions always are."""
        return None

    def step(self, state: Any, action: Any, drawn: Any, level: Any) -> tuple[Any, dict[str, Any]]:
        """The hidden half of the next state, and the fields of a `Transition` that say what followed."""
        raise NotImplementedError


class _State(NamedTuple):
    world: Any
    age: jax.Array  # the episode's length so far
    level: jax.Array
    planned: jax.Array  # the action that the learner has committed to, or -1


@pytree
class WorldSimulator(Simulator):
    """Without a policy, the learner acts. A new level begins a new episode."""

    world: World
    policy: SampledPolicy | KnownPolicy | None
    max_episode_steps: int | None = static(default=None)
    looks_ahead: bool = static(default=False)

    @property
    def interleaved(self) -> bool:
        return self.policy is None

    @property
    def sizes(self) -> dict[str, int]:
        return {"models": 1} | self.world.sizes

    @property
    def may_end(self) -> bool:
        return self.world.may_end or self.max_episode_steps is not None

    def looking_ahead(self) -> Simulator:
        return replaced(self, looks_ahead=True)

    def init(self, key: jax.Array) -> _State:
        # Only shapes matter, since the first step resets. A reset often returns Python numbers, whose types a
        # loop would not keep, so the types are those that a step returns.
        def after_a_step() -> Any:
            for_reset, for_move, for_action, _ = jax.tree.map(
                lambda leaf: leaf[0], self.draw(key, jnp.zeros(1, jnp.int32))
            )
            state, action = self.world.reset(for_reset, 0), jnp.zeros((), jnp.int32)
            if self.policy is not None:
                action = self.policy.choose(for_action, state[0], None, None)[0]
            hidden, fields = self.world.step(state, action, for_move, 0)
            return fields["next_observation"], hidden

        zero = jnp.zeros((), jnp.int32)
        blank = jax.tree.map(lambda like: jnp.zeros(like.shape, like.dtype), jax.eval_shape(after_a_step))
        return _State(blank, zero, zero, zero - 1)

    def draw(self, key: jax.Array, steps: jax.Array) -> Any:
        draw = partial(random_words, stream=Stream.ACTIONS) if self.policy is None else self.policy.draw
        # A fixed policy's next action takes the next step's randomness, so it is the one then taken.
        ahead = None if not self.looks_ahead else draw(key, steps + 1)
        return *self.world.draw(key, steps), draw(key, steps), ahead

    def _choose(
        self, drawn: Any, observation: Any, allowed: Any, agent: Agent | None
    ) -> tuple[Any, Any, Any]:
        if self.policy is not None:
            return self.policy.choose(drawn, observation, allowed, self.sizes.get("actions"))
        assert agent is not None
        return pick(agent.learner._odds(agent.state, observation, allowed), drawn), None, True

    def step(self, state: _State, drawn: Any, agent: Agent | None) -> tuple[_State, Transition]:
        if self.policy is None and not hasattr(agent and agent.learner, "action_probabilities"):
            raise TypeError(
                "This simulator has no policy, so it needs a learner that acts, such as td.QLearning, in "
                "td.run. To sample it or to evaluate a policy, give it policy=."
            )
        for_reset, for_move, for_action, ahead = drawn
        level = state.level if agent is None else agent.learner._level(agent.state)
        begins = (state.age == 0) | (level != state.level)
        current = jax.tree.map(
            lambda first, later: jnp.where(begins, jnp.asarray(first, later.dtype), later),
            self.world.reset(for_reset, level),
            state.world,
        )
        allowed = self.world.allowed(current[0], level)
        action, ratio, valid = self._choose(for_action, current[0], allowed, agent)
        commits = self.looks_ahead and self.policy is None
        if commits:
            action = jnp.where(begins | (state.planned < 0), action, state.planned)

        hidden, fields = self.world.step(current, action, for_move, level)
        after, age = fields["next_observation"], jnp.where(begins, 1, state.age + 1)
        fields |= {"action": action, "ratio": ratio, "allowed": allowed}
        fields["next_allowed"] = self.world.allowed(after, level)
        if valid is not True:  # It cannot be refused here, so the run reports it.
            fields["reward"] = jnp.where(valid, fields["reward"], jnp.nan)
        if self.looks_ahead:
            fields["next_action"] = self._choose(ahead, after, fields["next_allowed"], agent)[0]
        if self.max_episode_steps is not None:
            fields["done"] |= age >= self.max_episode_steps
        planned = fields["next_action"] if commits else jnp.full_like(age, -1)
        state = _State((after, hidden), jnp.where(fields["done"], 0, age), level, planned)
        return state, assemble(Transition, observation=current[0], **fields)
