"""Emphatic TD(λ)."""

import jax
import jax.numpy as jnp

from mgjax._jax.checking import unchecked
from mgjax._jax.pytree import pytree
from mgjax.td.learners.base import State, follow_trace, next_decay
from mgjax.td.learners.linear import LinearLearner
from mgjax.td.transition import Transition


@pytree
class EmphaticTD(LinearLearner):
    """Emphatic TD(λ) (Sutton, Mahmood and White, 2016), with the same interest in every state.

    It weights each state by how much the earlier ones bootstrap from it, which makes the mean update stable
    off-policy. The follow-on trace F takes the last step's ρ and γ, and begins again with each episode:

        F ← ργF + 1,    z ← ρ(λγz + (λ + (1 - λ)F)·φ(s)),    θ ← θ + α·z·d

    F is about as large as the horizon and can vary without bound, so steps must be much smaller than TD's.
    Its limit is `fixed_point(..., emphatic=True)`. The arguments are those of `TD`.

    Examples:
        >>> step = td.Transition(0, reward=1, discount=0.5, next_observation=1, ratio=2)
        >>> learner = td.EmphaticTD(td.tabular(2), step_size=0.25)
        >>> print(learner.weights(learner.update(learner.init(), step)))
        [0.5 0. ]
    """

    def _memory(self, weights: jax.Array) -> jax.Array:
        """ργF, which is F - 1 of the next step."""
        return jnp.zeros((), weights.dtype)

    @jax.jit
    @unchecked()
    def update(self, state: State, transition: Transition) -> State:
        here, after = self.basis.pair(transition)
        error = state.temporal_difference(here, after, transition)
        emphasis = 1 + state.memory * (1 if self.trace_decay is None else 1 - self.trace_decay)
        direction, trace = follow_trace(state.trace, self.trace_decay, here * emphasis, transition)
        weights = state.weights.add(direction * (self._steps(state, direction) * error), here)
        carried = next_decay(1 if transition.ratio is None else transition.ratio, transition)
        return State(weights, trace, state.step + 1, carried * (state.memory + 1))
