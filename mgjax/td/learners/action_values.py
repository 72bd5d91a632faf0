"""The update that Q-learning and Sarsa share, on one level or on many, with given steps or their own."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from mgjax._jax.checking import unchecked
from mgjax._jax.pytree import assign, pytree, replaced, static
from mgjax._limits import check_index_range
from mgjax.td._arguments import put, read_count, read_step_size, step_size_at
from mgjax.td._slots import computed_once, max_short, sum_short
from mgjax.td._vectors import Vector
from mgjax.td.features import Tabular, read_index
from mgjax.td.learners.acting import ActingLearner, masked
from mgjax.td.learners.base import State, follow_trace
from mgjax.td.learners.linear import LinearLearner
from mgjax.td.transition import Transition

# The share of an error that the finest level corrects, and that each coarser one corrects for all actions.
_FINEST, _SHARED = 0.3, 0.1
# The same for the action taken, to be divided by the root of the states that a coarse feature stands for.
_OWN = 0.2
# After this many visits a step has fallen by √2. Falling as a root, it still follows a changing policy.
_VISITS = 40.0
_LONGEST_HORIZON = 1e15


class _Memory(NamedTuple):
    visits: jax.Array | None  # [features * A], with no step size
    bounds: Any  # the least and the most that any policy can be worth, likewise
    forbidden: jax.Array | None  # [S, A], as seen so far, with tabular features


@pytree
class ActionValueLearner(ActingLearner, LinearLearner):
    """A subclass says what follows a step, and which steps a trace may cross. See `QLearning`."""

    replacing: bool = static()
    # For each level: the share for the action taken, the share for all, and the count of a visit.
    rates: jax.Array

    def __init__(
        self,
        features: Any,
        num_actions: int,
        step_size: Any = None,
        interpolators: Sequence[Any] | None = None,
        trace_decay: Any = 0.0,
        *,
        epsilon: Any = None,
        temperature: Any = None,
        replacing: bool = False,
    ) -> None:
        self._read(features, step_size, trace_decay, interpolators)
        self._read_exploration(epsilon, temperature)
        assign(self, num_actions=read_count(num_actions, "num_actions"), replacing=bool(replacing))
        check_index_range(self.basis.num_features * self.num_actions, "This table of action values")
        rates = np.array([[_FINEST, 0, 1]])
        if self.levels is not None:
            spans = np.maximum(
                1, self.features.num_features / self.features.num_slots / np.array(self.levels.sizes)
            )
            sums = self.levels.row_sums()
            coarse = np.c_[_OWN / np.sqrt(spans) / sums**2, _SHARED / sums**2, 1 / sums]
            rates = np.r_[rates, coarse[1:]]
        assign(self, rates=put(rates.T))

    def _read_step_size(self, step_size: Any) -> Any:
        return None if step_size is None else read_step_size(step_size)

    def _next_value(self, values: jax.Array, transition: Transition) -> jax.Array:
        """What to bootstrap from, given Q(s', ·)."""
        raise NotImplementedError

    def _decay(self, decay: jax.Array, greedy: jax.Array) -> jax.Array:
        """What the trace keeps of the steps before an action that is greedy or not."""
        return decay

    def init(self, weights: Any = None) -> State:
        """The state before any transition, with the table [features, A], flat or not, or zeros."""
        table, forbidden = self._read_table(weights)
        state, visits, bounds = self._initial(table), None, None
        if self.step_size is None:
            visits = jnp.zeros(self.basis.num_features * self.num_actions, table.dtype)
            bounds = jnp.minimum(table.min(), 0), jnp.maximum(table.max(), 0)
        forbidden = jnp.asarray(forbidden) if isinstance(self.features, Tabular) else None
        return replaced(state, memory=_Memory(visits, bounds, forbidden))

    def _known_allowed(self, state: State, observation: Any) -> Any:
        forbidden = state.memory.forbidden
        return None if forbidden is None else ~forbidden[read_index(observation, len(forbidden))[0]]

    def _values(self, state: State, observation: Any) -> jax.Array:
        return state.weights.mix_rows(self.basis(observation), self.num_actions)

    @jax.jit
    @unchecked()
    def update(self, state: State, transition: Transition) -> State:
        self._accept(transition)
        here, (visits, bounds, forbidden) = self.basis(transition.observation), state.memory
        action, one = read_index(transition.action, self.num_actions)
        taken = lax.iota(jnp.int32, self.num_actions) == action
        values = self._values(state, transition.observation)
        value = sum_short(jnp.where(taken, values, 0))
        greedy = max_short(masked(values, transition.allowed)) <= value
        after = masked(self._values(state, transition.next_observation), transition.next_allowed)
        next_value = jnp.where(transition.discount > 0, self._next_value(after, transition), 0)

        entries = self._entries(here, here.values[:, None], action)
        fine = self.features(transition.observation).values
        own, shared, arrivals = self._shares(here, fine, greedy)
        if visits is not None:
            visits = replaced(entries, values=arrivals).add_to(visits)
            falling = lax.rsqrt(1 + entries.pick(visits) * (1 / _VISITS))
            own, shared = own * falling, shared * falling
            bounds = _widened(bounds, jnp.where(state.step == 0, abs(fine).sum(), 1), transition)
            next_value = jnp.clip(next_value, *bounds)
        error = one * transition.temporal_difference(value, next_value)

        rows = jnp.where(taken, own[:, None], 0) + shared[:, None]
        error = computed_once(error)
        change = replaced(entries, values=own) if self.levels is None else self._entries(here, rows, 0)
        trace = state.trace and replaced(state.trace, decay=self._decay(state.trace.decay, greedy))
        on_policy = replaced(transition, ratio=None)
        direction, trace = follow_trace(trace, self.trace_decay, change, on_policy, self.replacing)
        if self.step_size is not None:
            error *= step_size_at(self.step_size, state.step)
        elif trace is not None:
            error /= jnp.maximum(1, entries.dot(direction.values))
        elif self.levels is not None:
            error /= jnp.maximum(1, ((own + shared) * self.levels.entries_at(here, here)).sum())

        if forbidden is not None and transition.allowed is not None:
            index = read_index(transition.observation, len(forbidden))[0]
            forbidden = lax.dynamic_update_index_in_dim(forbidden, transition.allowed == 0, index, 0)
        if trace is None and self.levels is not None:
            weights = state.weights.add_rows(here, rows * error)
        else:
            weights = state.weights.add(direction * error, change)
        return State(weights, trace, state.step + 1, _Memory(visits, bounds, forbidden))

    def _entries(self, here: Vector, rows: jax.Array, first: Any) -> Vector:
        """A vector over the flat table that holds a row for each slot of φ(s), from action `first` on."""
        features = lax.iota(jnp.int32, here.size) if here.indices is None else here.indices
        places = features[:, None] * self.num_actions + first + lax.broadcasted_iota(jnp.int32, rows.shape, 1)
        return Vector(places.ravel(), rows.ravel(), here.size * self.num_actions, here.distinct)

    def _shares(self, here: Vector, fine: jax.Array, greedy: jax.Array) -> tuple[jax.Array, ...]:
        """For each slot: its change for a unit error, in the action taken and in all, and its visit.

        Dividing by the features' norms makes these the same at any scale, and for any number of tilings.
        """
        total, square = (jnp.where(norm > 0, norm, 1) for norm in (abs(fine).sum(), (fine**2).sum()))
        scale = 1 if self.step_size is None else square / _FINEST
        if self.levels is None:
            own = here.values if self.step_size is not None else here.values * (_FINEST / square)
            return own, jnp.zeros_like(own), abs(here.values) * (total / square)
        own, shared, visit = (self.levels.spread(rates, here) for rates in self.rates)
        unit = jnp.where(self.levels.level_of(here) > 0, greedy / total**2, 1 / square) * here.values
        return scale * own * unit, scale * shared * unit, abs(unit) * visit * total

    def estimate(self, state: State) -> jax.Array:
        table, forbidden = (
            self._on_finest(state.weights.total.reshape(-1, self.num_actions)),
            state.memory.forbidden,
        )
        return masked(table, None if forbidden is None else ~forbidden).ravel()


def _widened(bounds: Any, scale: jax.Array, transition: Transition) -> Any:
    """A return is a weighted mean of r / (1 - γ) over its steps, so it lies within their range."""
    forever = transition.reward / jnp.maximum(transition.complement, 1 / _LONGEST_HORIZON)
    return jnp.minimum(scale * bounds[0], forever), jnp.maximum(scale * bounds[1], forever)
