"""TD(λ)."""

from typing import Any

import jax

from mgjax._jax.pytree import assign, pytree, static
from mgjax.td._arguments import read_step_size, step_size_at
from mgjax.td._vectors import Vector
from mgjax.td.features import as_features
from mgjax.td.learners.base import Learner, State, follow_trace, read_trace_decay
from mgjax.td.transition import Transition


@pytree
class TD(Learner):
    """TD(λ) with linear features (Sutton, 1988). Equations (3.4.27) and (3.4.28) of Ziv (2004).

        z ← λγz + φ(s),    θ ← θ + α·z·(r + γφ(s')ᵀθ - φ(s)ᵀθ)

    A step costs O(active features) with λ = 0, and otherwise O(features).

    Args:
        features: `Features`, or a matrix [states, features].
        step_size: α: a scalar, or a function of the number of updates so far, such as optax's schedules.
        trace_decay: λ.
        replacing: whether an active feature's trace is set to φ(s) rather than raised by it.
    """

    step_size: Any
    trace_decay: jax.Array | None
    replacing: bool = static()

    def __init__(
        self, features: Any, step_size: Any, trace_decay: Any = 0.0, replacing: bool = False
    ) -> None:
        assign(self, features=as_features(features), step_size=read_step_size(step_size))
        assign(self, trace_decay=read_trace_decay(trace_decay), replacing=bool(replacing))

    def init(self, weights: Any = None) -> State:
        return State.initial(self._read_weights(weights), self.trace_decay)

    @jax.jit
    def update(self, state: State, transition: Transition) -> State:
        here, after = self.features.pair(transition)
        error = state.temporal_difference(here, after, transition)
        direction, trace = follow_trace(state.trace, self.trace_decay, here, transition, self.replacing)
        change = self._change(direction, step_size_at(self.step_size, state.step) * error)
        return State(state.weights.add(change, here), trace, state.step + 1)

    def _change(self, direction: Vector, amount: jax.Array) -> Vector:
        return direction * amount

    def estimate(self, state: State) -> jax.Array:
        return state.weights.total
