"""Simultaneous multigrid TD, with given steps or adaptive ones."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mgjax._jax.pytree import assign, pytree
from mgjax.td._arguments import read_step_size, step_size_at
from mgjax.td._levels import Levels, to_finest
from mgjax.td._vectors import Sum, Vector, dense
from mgjax.td.features import as_features
from mgjax.td.learners.base import Learner, State, follow_trace, read_trace_decay
from mgjax.td.transition import Transition

# What the initial weights count for, against the samples.
_PRIOR = 0.1
# Every level coarser than the discount's reach corrects the same smooth error, and together they overshoot.
# Counting their 1 - γ more than once damps them. On the coarsest level, which may have to correct the
# constant alone, the count must stay below 2 for the error to fall as fast as the noise does.
_COARSE_LEAKS, _COARSEST_LEAKS = 2.0, 1.5


@pytree
class SimultaneousMultigridTD(Learner):
    """S-MGTD(λ), Algorithm 5.2 of Ziv (2004): one temporal difference d updates every level.

        v(s) = Σ_l φ_l(s)ᵀω_l,    z_l ← λγz_l + φ_l(s),    ω_l ← ω_l + α_l·z_l·d

    With no `step_size`, each feature i of each level finds its own step from a running estimate D_i
    of its diagonal entry in the Galerkin operator. That is a stochastic Jacobi sweep on all levels:

        D_i ← D_i + κ(1 - γ)·φ_i(s)² + (γ/2)·(φ_i(s) - φ_i(s'))²,    α_i = 1 / (0.1 + D_i)
        ω_i ← ω_i + α_i·φ_i(s)·d / max(1, Σ_j α_j·φ_j(s)²)

    κ is 1 on the finest level, 1.5 on the coarsest and 2 between. The rule wants smooth interpolation
    down to one feature, as `build_interpolators` gives. On a chain with a strong drift it gains from
    traces. With y = (1 - λγ)z it then reads

        D_i ← D_i + κ(1 - γ)·|z_i·φ_i(s)| + (γ/2)(1 + λ)·(y_i - φ_i(s'))²
        ω_i ← ω_i + α_i·z_i·d / max(1, Σ_j α_j·y_j·z_j)

    Args:
        features: `Features`, or a matrix [states, features].
        interpolators: dense or sparse matrices [fine, coarse], finest first.
        step_size: a scalar or a schedule for every level, or a sequence with one for each.
        trace_decay: λ.
    """

    levels: Levels
    step_size: Any
    trace_decay: jax.Array | None

    def __init__(
        self, features: Any, interpolators: Sequence[Any], step_size: Any = None, trace_decay: Any = 0.0
    ) -> None:
        features = as_features(features)
        levels = Levels.of(features, to_finest(interpolators, features.num_features))
        step_size = None if step_size is None else read_step_size(step_size, len(levels.sizes))
        assign(self, features=features, levels=levels, step_size=step_size)
        assign(self, trace_decay=read_trace_decay(trace_decay))

    def init(self, weights: Any = None) -> State:
        weights = self.levels.embed(self._read_weights(weights))
        diagonal = Sum.of(jnp.zeros_like(weights)) if self.step_size is None else None
        return State.initial(weights, self.trace_decay, diagonal)

    @jax.jit
    def update(self, state: State, transition: Transition) -> State:
        here, after = self.levels.pair(transition)
        error = state.temporal_difference(here, after, transition)
        direction, trace = follow_trace(state.trace, self.trace_decay, here, transition)
        if self.step_size is not None:
            steps, diagonal = self.levels.spread(step_size_at(self.step_size, state.step), direction), None
        else:
            growth, squares = self._curvature(here, after, direction, transition)
            diagonal = state.memory.add(growth)
            steps = 1 / (_PRIOR + diagonal.at(direction))
            steps /= jnp.maximum(1, (steps * squares).sum())
        return State(state.weights.add(direction * (steps * error), here), trace, state.step + 1, diagonal)

    def _curvature(
        self, here: Vector, after: Vector, direction: Vector, transition: Transition
    ) -> tuple[Vector, jax.Array]:
        """What this step adds to D, and (1 - λγ)·z² in the slots of z."""
        half, level = transition.discount / 2, self.levels.level_of(direction)
        repeats = np.select([level == 0, level == level[-1]], [1, _COARSEST_LEAKS], _COARSE_LEAKS)
        leak = transition.complement * repeats.astype(half.dtype)
        if self.trace_decay is not None:
            trace, fading = direction.values, 1 - self.trace_decay * transition.discount
            change = (after * -1).add_to(fading * trace)
            growth = leak * abs(trace * here.to_dense()) + half * (1 + self.trace_decay) * change**2
            return dense(growth), fading * trace**2
        # A feature can fill several slots, so each square is written as a slot's value times the whole entry.
        own = self.levels.entries_at(here, here)
        fall = own - self.levels.entries_at(after, here)
        rise = self.levels.entries_at(after, after) - self.levels.entries_at(here, after)
        return here * (leak * own + half * fall) + after * (half * rise), here.values * own

    def estimate(self, state: State) -> jax.Array:
        return self.levels.interpolate(state.weights.total)
