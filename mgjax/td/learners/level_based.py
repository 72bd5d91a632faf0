"""Level-based multigrid TD."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from mgjax._jax.forms import when
from mgjax._jax.pytree import assign, pytree, replaced
from mgjax._limits import MAX_INDEX
from mgjax._sparse.layouts import row
from mgjax.td._arguments import put, read_count, read_step_size, step_size_at
from mgjax.td._levels import Levels, to_finest
from mgjax.td._vectors import Sum, dense
from mgjax.td.features import as_features
from mgjax.td.learners.base import Learner, State, follow_trace, read_trace_decay
from mgjax.td.transition import Transition


def _read_phases(schedule: Any, phase_steps: int, num_levels: int) -> np.ndarray:
    """[phases, 2]: each phase's level and length."""
    if isinstance(schedule, str):
        down = [(level, phase_steps) for level in range(num_levels)]
        named: dict[str, list[Any]] = {
            "v_cycle": down + down[-2:0:-1],
            "refinement": [*down[:0:-1], (0, None)],
        }
        if schedule not in named:
            raise ValueError(
                f"schedule must be 'v_cycle', 'refinement' or (level, steps) pairs, not {schedule!r}."
            )
        schedule = named[schedule]
    phases = [
        (
            read_count(level, "A phase's level", 0),
            MAX_INDEX if steps is None else read_count(steps, "A phase's length"),
        )
        for level, steps in schedule
    ]
    if not phases or max(phases)[0] >= num_levels:
        raise ValueError(f"schedule must have phases on levels 0 to {num_levels - 1}, but is {schedule}.")
    return np.array(phases)


@pytree
class _Phase:
    index: jax.Array
    steps_left: jax.Array
    coarsest: Any  # the coarsest learner's state, if there is one


@pytree
class LevelBasedMultigridTD(Learner):
    """LB-MGTD(λ), Algorithm 5.1 of Ziv (2004): TD(λ) on one level at a time.

    The active level learns a correction, with the temporal difference of all that is already known as
    its reward. Its trace is cleared at each switch. Corrections stay on their own level rather than
    being interpolated, which by Lemma 5.5 gives the same values.

    Args:
        features: `Features`, or a matrix [states, features].
        interpolators: dense or sparse matrices [fine, coarse], finest first.
        step_size: a scalar or a schedule for every level, or a sequence with one for each.
        trace_decay: λ.
        schedule: "v_cycle" (0, 1, ..., coarsest, ..., 1, and again), "refinement" (coarsest, ..., 1,
            then 0 for ever), or (level, steps) pairs, which repeat. `steps=None` lasts for ever.
        phase_steps: the length of each phase of a named schedule.
        coarsest: the learner of the coarsest level, such as `LSTD` or `partial(LSPE, step_size=0.1)`.
            It is given the features and `trace_decay`, and starts afresh on each visit. By default, TD.

    Examples:
        >>> step = td.Transition(0, reward=1, discount=0.5, next_observation=1)
        >>> learner = td.LevelBasedMultigridTD(td.tabular(2), [np.ones((2, 1))], 0.25, schedule="refinement")
        >>> print(learner.weights(learner.update(learner.init(), step)))
        [0.25 0.25]
    """

    off_policy: ClassVar[bool] = True

    levels: Levels
    step_size: Any
    trace_decay: jax.Array | None
    phases: jax.Array
    coarsest: Learner | None

    def __init__(
        self,
        features: Any,
        interpolators: Sequence[Any],
        step_size: Any,
        trace_decay: Any = 0.0,
        schedule: str | Sequence[tuple[int, int | None]] = "v_cycle",
        phase_steps: int = 5000,
        coarsest: Callable[..., Learner] | None = None,
    ) -> None:
        features = as_features(features)
        matrices = to_finest(interpolators, features.num_features)
        assign(
            self,
            features=features,
            levels=Levels.of(features, matrices),
            step_size=read_step_size(step_size, len(matrices)),
            trace_decay=read_trace_decay(trace_decay),
            phases=put(_read_phases(schedule, phase_steps, len(matrices)), np.int32),
            coarsest=coarsest and coarsest(Levels.of(features, matrices[-1:]), trace_decay=trace_decay),
        )

    def _accept(self, transition: Transition) -> None:
        if self.coarsest is not None:
            self.coarsest._accept(transition)

    def init(self, weights: Any = None) -> State:
        phase = _Phase(jnp.zeros((), jnp.int32), self.phases[0, 1], self.coarsest and self.coarsest.init())
        return State.initial(self.levels.embed(self._read_weights(weights)), self.trace_decay, phase)

    def update(self, state: State, transition: Transition) -> State:
        phase, coarsest = state.memory, self.coarsest
        level, ends = row(self.phases, phase.index)[0], phase.steps_left == 1
        transition = replaced(transition, done=transition.done | ends)
        here, after = self.levels.pair(transition)
        error = state.temporal_difference(here, after, transition)
        direction, trace = follow_trace(state.trace, self.trace_decay, here, transition)

        delegated = (level == len(self.levels.sizes) - 1) & (coarsest is not None)
        steps = self.levels.spread(step_size_at(self.step_size, state.step), direction)
        active = (self.levels.level_of(direction) == level) & ~delegated
        weights = state.weights.add(direction * jnp.where(active, steps * error, 0))

        inner = phase.coarsest
        if coarsest is not None:
            inner = when(
                delegated, lambda inner: coarsest.update(inner, replaced(transition, reward=error)), inner
            )
            weights, inner = when(
                delegated & ends, lambda both: (self._corrected(*both), coarsest.init()), (weights, inner)
            )

        index = jnp.where(
            ends, jnp.where(phase.index + 1 < len(self.phases), phase.index + 1, 0), phase.index
        )
        steps_left = jnp.where(ends, row(self.phases, index)[1], phase.steps_left - 1)
        return State(weights, trace, state.step + 1, _Phase(index, steps_left, inner))

    def _corrected(self, weights: Sum, inner: Any) -> Sum:
        """The weights of all levels, with what the coarsest learner has found on this visit."""
        if self.coarsest is None:
            return weights
        return weights.add(dense(jnp.pad(self.coarsest.estimate(inner), (sum(self.levels.sizes[:-1]), 0))))

    def estimate(self, state: State) -> jax.Array:
        return self.levels.interpolate(self._corrected(state.weights, state.memory.coarsest).total)
