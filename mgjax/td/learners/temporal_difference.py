"""TD(λ)."""

from collections.abc import Sequence
from typing import Any

import jax

from mgjax._jax.checking import unchecked
from mgjax._jax.pytree import assign, pytree, static
from mgjax.td._vectors import Vector
from mgjax.td.learners.base import State, follow_trace
from mgjax.td.learners.linear import LinearLearner
from mgjax.td.transition import Transition


@pytree
class TD(LinearLearner):
    """TD(λ) with linear features (Sutton, 1988). Equations (3.4.27) and (3.4.28) of Ziv (2004).

        z ← ρ(λγz + φ(s)),    θ ← θ + α·z·(r + γφ(s')ᵀθ - φ(s)ᵀθ)

    The importance ratio ρ is 1 on-policy. Off-policy it may diverge, unless it is tabular. A step costs
    O(active features) with λ = 0, and otherwise O(features).

    Args:
        features: `Features`, or a matrix [states, features].
        step_size: α: a scalar, or a function of the number of updates so far, such as optax's schedules.
            With interpolators, also a sequence with one of those for each level.
        trace_decay: λ.
        replacing: whether an active feature's trace is set to φ(s) rather than raised by it.
        interpolators: matrices [fine, coarse], finest first. Every level then learns at once.

    Examples:
        >>> step = td.Transition(0, reward=1, discount=0.5, next_observation=1)
        >>> learner = td.TD(td.tabular(2), step_size=0.5)
        >>> print(learner.weights(learner.update(learner.init(), step)))
        [0.5 0. ]
    """

    replacing: bool = static()

    def __init__(
        self,
        features: Any,
        step_size: Any,
        trace_decay: Any = 0.0,
        replacing: bool = False,
        *,
        interpolators: Sequence[Any] | None = None,
    ) -> None:
        self._read(features, step_size, trace_decay, interpolators)
        assign(self, replacing=bool(replacing))

    @jax.jit
    @unchecked()
    def update(self, state: State, transition: Transition) -> State:
        here, after = self.basis.pair(transition)
        error = state.temporal_difference(here, after, transition)
        direction, trace = follow_trace(state.trace, self.trace_decay, here, transition, self.replacing)
        return State(state.weights.add(self._change(state, direction, error), here), trace, state.step + 1)

    def _change(self, state: State, direction: Vector, error: jax.Array) -> Vector:
        return direction * (self._steps(state, direction) * error)
