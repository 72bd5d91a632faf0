"""Multigrid Q-learning."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse as sp
from jax import lax

from mgjax._jax.checking import unchecked
from mgjax._jax.pytree import assign, is_traced, pytree, replaced, static
from mgjax._models.mdp import MDP
from mgjax._sparse.layouts import row
from mgjax.td._arguments import put, read_count, read_floats, read_step_size, step_size_at
from mgjax.td._levels import read_interpolators
from mgjax.td._slots import computed_once, max_short, rows
from mgjax.td._vectors import Sum, Vector
from mgjax.td.features import padded_rows, read_index, tabular
from mgjax.td.learners.acting import ActingLearner, masked
from mgjax.td.learners.base import State, follow_trace, read_trace_decay
from mgjax.td.simulators.moves import discounts
from mgjax.td.simulators.table_world import TableWorld
from mgjax.td.simulators.world import WorldSimulator
from mgjax.td.transition import Transition

_VISITS = 3  # the default length of a coarse phase, for each of its states and actions


class _Phase(NamedTuple):
    level: jax.Array
    end: jax.Array  # the step at which the next finer level takes over


def _fine_states(interpolators: Sequence[sp.csr_array], num_states: int) -> list[np.ndarray]:
    """For each level, the fine states that stand for its own: those that most nearly copy them."""
    states = [np.arange(num_states)]
    for level, interpolator in enumerate(interpolators):
        entries = interpolator.tocoo()
        order = np.lexsort((abs(entries.data - 1), entries.col))
        chosen = entries.row[order][np.unique(entries.col[order], return_index=True)[1]]
        if len(np.unique(chosen)) < interpolator.shape[1]:
            raise ValueError(f"interpolators[{level}] must give each coarse state a fine state of its own.")
        states.append(states[-1][chosen])
    return states


def _transfers(interpolators: Sequence[sp.csr_array], states: list[np.ndarray]) -> tuple[jax.Array, ...]:
    """Each interpolator as padded rows [levels, states, width] that act on the fine table."""
    size = len(states[0])
    identity = sp.eye_array(size, format="csr")
    matrices = [identity]
    for interpolator, finer, coarser in zip(interpolators, states, states[1:], strict=False):
        untouched = sp.diags_array(1.0 - np.isin(states[0], finer))
        matrices.append(identity[finer].T @ interpolator @ identity[coarser] + untouched)
    indices, entries = padded_rows(sp.vstack(matrices, format="csr"), "An interpolator")
    shape = len(matrices), size, -1
    return put(indices.reshape(shape), np.int32), put(entries.reshape(shape))


def _gap_scales(models: Sequence[MDP], states: list[np.ndarray], rescale: bool) -> np.ndarray:
    """[levels, states]: how many fine steps a step takes, judged by 1 - γ, or else doubling on each level."""
    scales, fine = np.ones((len(models), len(states[0]))), discounts(models[0])[1]
    for level, (model, own) in enumerate(zip(models, states, strict=True) if rescale else ()):
        coarse = discounts(model)[1]
        known = (coarse > 0) & (fine[own] > 0)
        scales[level, own] = np.where(known, coarse / np.where(known, fine[own], 1), 2.0**level)
    return scales


@pytree
class MultigridQ(ActingLearner):
    """Multigrid Q-learning (Anderson and Crawford-Hines, 1994): Q(λ) on ever finer models.

        z ← λγz + e(s, a),    Q ← Q + α·z·(r + γ·max Q(s', ·) - Q(s, a))

    There is one table. A level learns the rows of the fine states that stand for its own, and then
    interpolates them to the next. The weights are that table, flat, with entry `s * A + a`. Its
    `simulator` is `td.simulator` of whichever model it is on: `run(key, learner, learner.simulator, ...)`.

    Args:
        models: MDPs with the same actions, finest first. One, with no interpolators, is plain Q(λ).
        interpolators: matrices [fine states, coarse states], finest first.
        step_size: α: a scalar or a schedule.
        trace_decay: λ, for accumulating traces.
        phase_steps: the updates on each coarse level, in the order of `models[1:]`, or one number for
            all. By default, three for each of a level's states and actions.
        temperature: of the Boltzmann exploration. Episodes begin uniformly.
        rescale: whether the gap between an action's value and the best shrinks with the time step,
            as it should. The paper interpolates the gaps unchanged, which learns more slowly.

    Examples:
        >>> learner = td.MultigridQ(*problems.corridor_levels(16, 3), step_size=0.5)
        >>> learner.simulator.sizes["models"]
        3
    """

    world: TableWorld
    step_size: Any
    trace_decay: jax.Array | None
    phase_steps: jax.Array  # [levels]
    transfers: tuple[jax.Array, ...]
    gap_scales: jax.Array
    refines: bool = static(default=True)

    def __init__(
        self,
        models: Sequence[MDP],
        interpolators: Sequence[Any],
        step_size: Any,
        trace_decay: Any = 0.0,
        phase_steps: Any = None,
        temperature: Any = 1.0,
        rescale: bool = True,
    ) -> None:
        models = [models] if isinstance(models, MDP) else list(models)
        if not models or not all(isinstance(model, MDP) for model in models) or is_traced(models):
            raise TypeError(
                "models must be one or more MDPs. They are read on the host, so cannot be traced."
            )
        num_states, num_actions = models[0].reward.shape
        self._read_exploration(None, temperature)
        matrices = read_interpolators(interpolators, num_states)
        states = _fine_states(matrices, num_states)
        shapes, needed = [model.reward.shape for model in models], [(len(own), num_actions) for own in states]
        if shapes != needed:
            raise ValueError(
                f"The models have (states, actions) {shapes}, but the interpolators need {needed}."
            )
        assign(
            self,
            features=tabular(num_states),
            num_actions=num_actions,
            world=TableWorld.of(models, states),
            step_size=read_step_size(step_size),
            trace_decay=read_trace_decay(trace_decay),
            phase_steps=_read_phase_steps(phase_steps, [_VISITS * model.reward.size for model in models[1:]]),
            transfers=_transfers(matrices, states),
            gap_scales=put(_gap_scales(models, states, rescale)),
        )

    @property
    def simulator(self) -> WorldSimulator:
        return WorldSimulator(self.world, None)

    @property
    def _sizes(self) -> dict[str, int | None]:
        return {
            "states": self.features.num_states,
            "actions": self.num_actions,
            "models": len(self.gap_scales),
        }

    def _level(self, state: State) -> jax.Array:
        return state.memory.level

    def _allowed(self, level: Any) -> Any:
        """[S, A] booleans, or True."""
        permitted = self.world.permitted
        return permitted is None or row(permitted.reshape(*self.gap_scales.shape, -1), level)

    def _values(self, state: State, observation: Any) -> jax.Array:
        index = read_index(observation, self.features.num_states)[0]
        parts = lax.dynamic_slice_in_dim(state.weights.parts, index * self.num_actions, self.num_actions, 1)
        return masked(parts[0] + parts[1], self.world.allowed(index, state.memory.level))

    def _scale_gaps(self, table: jax.Array, level: Any, power: int) -> jax.Array:
        """The table [S, A], with its gaps taken from the fine time step to a level's (1), or back (-1)."""
        allowed, scales = self._allowed(level), row(self.gap_scales, level)[:, None]
        best = jnp.where(allowed, table, -np.inf).max(axis=1, keepdims=True)
        return jnp.where(allowed, jnp.where(scales == 1, table, best + scales**power * (table - best)), best)

    def _table(self, state: State) -> jax.Array:
        return self._scale_gaps(state.weights.total.reshape(-1, self.num_actions), state.memory.level, -1)

    def _enter(self, state: State, table: jax.Array, level: jax.Array) -> State:
        weights = Sum.of(self._scale_gaps(table, level, 1).ravel())
        trace = state.trace and replaced(state.trace, decay=jnp.zeros_like(state.trace.decay))
        return State(weights, trace, state.step, _Phase(level, state.step + row(self.phase_steps, level)))

    def _refine_if_due(self, state: State) -> State:
        def refine(state: State) -> State:
            indices, entries = (row(table, state.memory.level) for table in self.transfers)
            table = (rows(self._table(state), indices) * entries[..., None]).sum(axis=1)
            return self._enter(state, table, state.memory.level - 1)

        if len(self.phase_steps) == 1:
            return state
        return lax.while_loop(
            lambda state: (state.memory.level > 0) & (state.step >= state.memory.end), refine, state
        )

    @unchecked()
    def init(self, weights: Any = None) -> State:
        """The state before any transition, with the table [S, A], flat or not, or zeros."""
        table, coarsest = self._read_table(weights)[0], jnp.asarray(len(self.gap_scales) - 1, jnp.int32)
        return self._refine_if_due(
            self._enter(State.initial(table.ravel(), self.trace_decay), table, coarsest)
        )

    @jax.jit
    @unchecked()
    def update(self, state: State, transition: Transition) -> State:
        self._accept(transition)
        index, one = read_index(transition.observation, self.features.num_states)
        action, also_one = read_index(transition.action, self.num_actions)
        size = state.weights.parts.shape[1]
        here = Vector((index * self.num_actions + action)[None], (one * also_one)[None], size, distinct=True)
        best = max_short(self._values(state, transition.next_observation))
        error = transition.temporal_difference(state.weights.dot(here), best)
        error = error if state.trace is None else computed_once(error)
        direction, trace = follow_trace(state.trace, self.trace_decay, here, replaced(transition, ratio=None))
        weights = state.weights.add(direction * (step_size_at(self.step_size, state.step) * error), here)
        state = State(weights, trace, state.step + 1, state.memory)
        return self._refine_if_due(state) if self.refines and len(self.gap_scales) > 1 else state

    def _steady(self, state: State, num_steps: int) -> tuple[Any, "MultigridQ"] | None:
        stays = (state.memory.level == 0) | (state.step + num_steps < state.memory.end)
        return (stays, replaced(self, refines=False)) if len(self.gap_scales) > 1 else None

    def estimate(self, state: State) -> jax.Array:
        return masked(self._table(state), self._allowed(0)).ravel()


def _read_phase_steps(phase_steps: Any, default: list[int]) -> jax.Array:
    """The length of each level's phase. The finest level's is not used."""
    if is_traced(phase_steps):
        steps = read_floats(jnp.asarray(phase_steps), "phase_steps", 0).astype(jnp.int32)
    else:
        given = np.ravel(default if phase_steps is None else phase_steps)
        steps = put([read_count(count, "phase_steps", 0) for count in given], np.int32)
    if steps.size not in (1, len(default)):
        raise ValueError(f"phase_steps has {steps.size} entries, but there are {len(default)} coarse levels.")
    return jnp.pad(jnp.broadcast_to(steps.ravel(), len(default)), (1, 0))
