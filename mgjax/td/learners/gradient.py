"""TD with gradient correction."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from mgjax._jax.pytree import assign, pytree
from mgjax.td._vectors import Sum
from mgjax.td.learners.base import State, follow_trace
from mgjax.td.learners.linear import LinearLearner
from mgjax.td.transition import Transition


@pytree
class TDC(LinearLearner):
    """TDC (Sutton et al., 2009), and with traces GTD(λ) (Maei, 2011). It is stable off-policy.

    It descends the projected Bellman error to TD(λ)'s fixed point. Second weights w estimate the mean of
    the temporal difference d in each state:

        z ← ρ(λγz + φ(s)),    θ ← θ + α(d·z - γ(1 - λ)·zᵀw·φ(s')),    w ← w + β(d·z - φ(s)ᵀw·φ(s))

    Where an episode is truncated the trace ends, so λ counts as 0 there.

    Args:
        features, step_size, trace_decay, interpolators: as in `TD`.
        correction_step_size: β, in any form that α can take. By default it is α.
    """

    correction_step_size: Any

    def __init__(
        self,
        features: Any,
        step_size: Any,
        trace_decay: Any = 0.0,
        *,
        correction_step_size: Any = None,
        interpolators: Sequence[Any] | None = None,
    ) -> None:
        self._read(features, step_size, trace_decay, interpolators)
        second = None if correction_step_size is None else self._read_step_size(correction_step_size)
        assign(self, correction_step_size=second)

    def _memory(self, weights: jax.Array) -> Sum:
        return Sum.of(jnp.zeros_like(weights))

    @jax.jit
    def update(self, state: State, transition: Transition) -> State:
        here, after = self.basis.pair(transition)
        error, second = state.temporal_difference(here, after, transition), state.memory
        direction, trace = follow_trace(state.trace, self.trace_decay, here, transition)
        correction = (transition.discount - (0 if trace is None else trace.decay)) * second.dot(direction)

        def stepped(vector: Any, step_size: Any = None) -> Any:
            return vector * self._steps(state, vector, step_size)

        weights = state.weights.add(stepped(direction) * error, stepped(after), -correction)
        rate = self.correction_step_size
        second = second.add(stepped(direction, rate) * error, stepped(here, rate), -second.dot(here))
        return State(weights, trace, state.step + 1, second)
