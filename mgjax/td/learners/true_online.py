"""True online TD(λ)."""

from typing import Any

import chex
import jax
import jax.numpy as jnp

from mgjax._jax.checking import unchecked
from mgjax._jax.pytree import pytree
from mgjax.td._slots import computed_once
from mgjax.td._vectors import Vector, dense
from mgjax.td.learners.base import State, Trace, next_decay, weighted
from mgjax.td.learners.linear import LinearLearner
from mgjax.td.transition import Transition


@pytree
class TrueOnlineTD(LinearLearner):
    """True online TD(λ) (van Seijen and Sutton, 2014; off-policy, van Hasselt, Mahmood and Sutton, 2014).

    Its weights are exactly those of moving each past state towards its λ-return so far, so it bears larger
    steps than TD(λ). With the temporal difference d, and the change c that the last step made in v(s):

        z ← ρ(λγz + α(1 - ρλγ·zᵀφ(s))·φ(s)),    θ ← θ + d·z + c·(z - αρ·φ(s))

    The arguments are those of `TD`.

    Examples:
        >>> step = td.Transition(0, reward=1, discount=0.5, next_observation=1)
        >>> learner = td.TrueOnlineTD(td.tabular(2), step_size=0.5, trace_decay=0.9)
        >>> print(learner.weights(learner.update(learner.init(), step)))
        [0.5 0. ]
    """

    def _memory(self, weights: jax.Array) -> jax.Array:
        return jnp.zeros((), weights.dtype)

    @jax.jit
    @unchecked()
    def update(self, state: State, transition: Transition) -> State:
        here, after = self.basis.pair(transition)
        return true_online_step(state, self.trace_decay, here, after, self._steps(state, here), transition)


def true_online_step(
    state: State,
    trace_decay: Any,
    here: Vector,
    after: Vector,
    steps: jax.Array,
    transition: Transition,
    max_feedback: float | None = None,
) -> State:
    """One update with these steps for the slots of φ(s). The memory is v(s) as the last step saw it.

    With `max_feedback`, λ is lowered for this step if |ρλγ·zᵀφ(s)| would be larger.
    """
    chex.assert_equal_shape([here.values, after.values])
    chex.assert_rank(steps, {0, 1})
    value, next_value = state.weights.dot(here), state.weights.dot(after)
    if state.trace is not None:
        value, next_value = computed_once(value), computed_once(next_value)
    error, move = transition.temporal_difference(value, next_value), weighted(here * steps, transition)
    if state.trace is None:
        return State(state.weights.add(move * error), None, state.step + 1, state.memory)
    decay = state.trace.decay * (1 if transition.ratio is None else transition.ratio)
    overlap = computed_once(here.dot(state.trace.values))
    if max_feedback is not None:
        decay /= jnp.maximum(1, abs(decay * overlap) / max_feedback)
    trace = (move * (1 - decay * overlap)).add_to(decay * state.trace.values)
    change = jnp.where(state.trace.decay != 0, value - state.memory, 0)
    weights = state.weights.add(dense(trace * (error + change)), move, -change)
    return State(weights, Trace(trace, next_decay(trace_decay, transition)), state.step + 1, next_value)
