"""TD with gradient correction."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from mgjax._jax.pytree import assign, pytree, replaced
from mgjax.td._vectors import Sum, Vector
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

    def _initial(self, weights: jax.Array) -> State:
        """θ and w lie side by side in one table. XLA would copy two tables that each step reads crosswise."""
        state = LinearLearner._initial(self, weights)
        both = jnp.stack([state.weights.total, jnp.zeros_like(state.weights.total)], axis=1)
        return replaced(state, weights=Sum.of(both.ravel()))

    @jax.jit
    def update(self, state: State, transition: Transition) -> State:
        here, after = self.basis.pair(transition)
        direction, trace = follow_trace(state.trace, self.trace_decay, here, transition)
        (value, mean_error), (next_value, _), (_, along_trace) = (
            state.weights.mix_rows(vector, 2) for vector in (here, after, direction)
        )
        error = transition.temporal_difference(value, next_value)
        correction = (transition.discount - (0 if trace is None else trace.decay)) * along_trace

        def rows(vector: Vector, first: Any, second: Any) -> Vector:
            steps = self._steps(state, vector), self._steps(state, vector, self.correction_step_size)
            pairs = jnp.stack([vector.values * steps[0] * first, vector.values * steps[1] * second], axis=1)
            return replaced(vector, values=pairs)

        weights = state.weights
        if trace is None:
            weighted_error = error * (1 if transition.ratio is None else transition.ratio)
            change = rows(here, weighted_error, weighted_error - mean_error) + rows(after, -correction, 0)
        else:
            weights = weights.add_rows(direction, rows(direction, error, error).values)
            change = rows(here, 0, -mean_error) + rows(after, -correction, 0)
        return State(weights.add_rows(change, change.values), trace, state.step + 1)

    def estimate(self, state: State) -> jax.Array:
        return self._on_finest(state.weights.total[::2])
