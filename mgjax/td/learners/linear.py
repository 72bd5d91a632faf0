"""What learners with a step size share: weights on one level of features, or on all levels at once."""

from collections.abc import Sequence
from typing import Any, ClassVar

import jax

from mgjax._jax.pytree import assign, pytree
from mgjax.td._arguments import read_step_size, step_size_at
from mgjax.td._levels import Levels, to_finest
from mgjax.td._vectors import Vector
from mgjax.td.features import Features, as_features
from mgjax.td.learners.base import Learner, State, read_trace_decay


@pytree
class LinearLearner(Learner):
    """A subclass writes its rule for the features `basis`, and so gets levels for nothing.

    With interpolators, `basis` holds every level's features side by side, and each level has its own step.
    The rule is then the plain one with a matrix as its step size, and has the same fixed point.
    """

    off_policy: ClassVar[bool] = True

    levels: Levels | None
    step_size: Any
    trace_decay: jax.Array | None

    def __init__(
        self,
        features: Any,
        step_size: Any,
        trace_decay: Any = 0.0,
        *,
        interpolators: Sequence[Any] | None = None,
    ) -> None:
        self._read(features, step_size, trace_decay, interpolators)

    def _read(
        self, features: Any, step_size: Any, trace_decay: Any, interpolators: Sequence[Any] | None
    ) -> None:
        features, levels = as_features(features), None
        if interpolators is not None:
            levels = Levels.of(features, to_finest(interpolators, features.num_features))
        assign(self, features=features, levels=levels, trace_decay=read_trace_decay(trace_decay))
        assign(self, step_size=self._read_step_size(step_size))

    def _read_step_size(self, step_size: Any) -> Any:
        if step_size is None:
            raise TypeError(
                f"{type(self).__name__} needs a step_size. SimultaneousMultigridTD finds its own."
            )
        return read_step_size(step_size, len(self.levels.sizes) if self.levels else None)

    @property
    def basis(self) -> Features:
        return self.levels or self.features

    def _steps(self, state: State, vector: Vector, step_size: Any = None) -> jax.Array:
        """The present step size, as a factor for the slots of `vector`."""
        steps = step_size_at(self.step_size if step_size is None else step_size, state.step)
        return steps if self.levels is None else self.levels.spread(steps, vector)

    def _memory(self, weights: jax.Array) -> Any:
        """What the rule keeps beside these initial weights and their trace."""
        return None

    def _initial(self, weights: jax.Array) -> State:
        weights = weights if self.levels is None else self.levels.embed(weights)
        return State.initial(weights.ravel(), self.trace_decay, self._memory(weights))

    def init(self, weights: Any = None) -> State:
        return self._initial(self._read_weights(weights))

    def estimate(self, state: State) -> jax.Array:
        return self._on_finest(state.weights.total)

    def _on_finest(self, weights: jax.Array) -> jax.Array:
        return weights if self.levels is None else self.levels.interpolate(weights)
