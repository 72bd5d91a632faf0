"""TD with gradient correction."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from mgjax._jax.checking import unchecked
from mgjax._jax.pytree import assign, pytree, replaced
from mgjax.td._slots import computed_once
from mgjax.td._vectors import Sum, Vector, dense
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

    Examples:
        >>> step = td.Transition(0, reward=1, discount=0.5, next_observation=1, ratio=2)
        >>> learner = td.TDC(td.tabular(2), step_size=0.25)
        >>> print(learner.weights(learner.update(learner.init(), step)))
        [0.5 0. ]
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
        """w follows θ in one table. XLA would copy two tables that each step reads crosswise."""
        state = LinearLearner._initial(self, weights)
        return replaced(state, weights=Sum.of(jnp.pad(state.weights.total, (0, self.basis.num_features))))

    @jax.jit
    @unchecked()
    def update(self, state: State, transition: Transition) -> State:
        here, after = self.basis.pair(transition)
        direction, trace = follow_trace(state.trace, self.trace_decay, here, transition)
        weights, size = state.weights, here.size

        def dot(vector: Vector, half: int) -> jax.Array:
            if vector.indices is None:
                return Sum(weights.parts[:, half * size : (half + 1) * size]).dot(vector)
            return weights.dot(replaced(vector, indices=vector.indices + half * size))

        error = transition.temporal_difference(dot(here, 0), dot(after, 0))
        error = error if trace is None else computed_once(error)
        correction = (transition.discount - (0 if trace is None else trace.decay)) * dot(direction, 1)

        def move(vector: Vector, half: int, amount: Any) -> Vector:
            """A step along `vector` for θ (0) or w (1)."""
            return vector * (self._steps(state, vector, self.correction_step_size if half else None) * amount)

        def placed(vector: Vector, half: int) -> Vector:
            if vector.indices is None:
                return dense(jnp.pad(vector.values, (half * size, size - half * size)))
            return Vector(vector.indices + half * size, vector.values, 2 * size)

        if trace is None:
            error *= 1 if transition.ratio is None else transition.ratio
            first = move(here, 0, error) + move(after, 0, -correction)
            weights = weights.add(placed(first, 0) + placed(move(here, 1, error - dot(here, 1)), 1))
        else:
            # The product with 0 makes the first write wait for the error's reads.
            first = move(after, 0, 0 * error - correction)
            weights = weights.add(placed(first, 0) + placed(move(here, 1, -dot(here, 1)), 1))
            for half in 0, 1:
                weights = weights.add_uncarried(move(direction, half, error), half * size)
        return State(weights, trace, state.step + 1)

    def estimate(self, state: State) -> jax.Array:
        return self._on_finest(state.weights.total[: self.basis.num_features])
