"""Simultaneous multigrid TD, with given steps or adaptive ones."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from mgjax._jax.checking import unchecked
from mgjax._jax.pytree import assign, pytree, replaced
from mgjax.td._arguments import read_scalar
from mgjax.td._levels import Levels
from mgjax.td._vectors import Sum, Vector, dense
from mgjax.td.learners.base import State
from mgjax.td.learners.temporal_difference import TD
from mgjax.td.learners.true_online import true_online_step
from mgjax.td.transition import Transition

# What the initial weights count for, against the samples.
_PRIOR = 0.1
# Every level coarser than the discount's reach corrects the same smooth error, and together they overshoot.
# Counting their 1 - γ more than once damps them. On the coarsest level, which may have to correct the
# constant alone, the count must stay below 2 for the error to fall as fast as the noise does.
_COARSE_LEAKS, _COARSEST_LEAKS = 2.0, 1.5
# Through coarse features, a trace changes the very value that its next error is taken from. If that loop
# passes on a share near 1, errors feed on themselves.
_MAX_FEEDBACK = 0.5


class _Memory(NamedTuple):
    diagonal: Sum
    visits: jax.Array | None  # the plain trace z, with λ > 0
    value: jax.Array | None  # what `true_online_step` remembers


@pytree
class SimultaneousMultigridTD(TD):
    """S-MGTD(λ), Algorithm 5.2 of Ziv (2004): one temporal difference d updates every level.

        v(s) = Σ_l φ_l(s)ᵀω_l,    z_l ← λγz_l + φ_l(s),    ω_l ← ω_l + α_l·z_l·d

    With no `step_size`, each feature i of each level finds its own step from a running estimate D_i
    of its diagonal entry in the Galerkin operator. That is a stochastic Jacobi sweep on all levels:

        D_i ← D_i + κ(1 - γ)·φ_i(s)² + (γ/2)·(φ_i(s) - φ_i(s'))²,    α_i = 1 / (0.1 + D_i)
        ω_i ← ω_i + α_i·φ_i(s)·d / max(1, Σ_j α_j·φ_j(s)²)

    κ is 1 on the finest level, 1.5 on the coarsest and 2 between. The rule is on-policy, and wants smooth
    interpolation down to one feature, as `build_interpolators` gives. On a chain with a strong drift it
    gains from traces. Then

        D_i ← D_i + κ(1 - γ)·|z_i·φ_i(s)| + (γ/2)(1 + λ)·((1 - λγ)z_i - φ_i(s'))²

    and the update is `TrueOnlineTD`'s, with the steps scaled down to Σ_j α_j·φ_j(s)² ≤ 1 - λ/2. At each step
    λ is lowered as far as needed for the decayed trace to move v(s) by at most half of d.

    Args:
        features: `Features`, or a matrix [states, features].
        interpolators: dense or sparse matrices [fine, coarse], finest first.
        step_size: a scalar or a schedule for every level, or a sequence with one for each.
        trace_decay: λ.
        window: to track a value that changes. The adaptive steps stop falling after this many updates, so
            about that many recent samples count. By default all do.

    Examples:
        >>> step = td.Transition(0, reward=1, discount=0.5, next_observation=1)
        >>> learner = td.SimultaneousMultigridTD(td.tabular(2), [np.ones((2, 1))], step_size=0.25)
        >>> print(learner.weights(learner.update(learner.init(), step)))
        [0.5  0.25]
    """

    window: jax.Array | None

    def __init__(
        self,
        features: Any,
        interpolators: Sequence[Any],
        step_size: Any = None,
        trace_decay: Any = 0.0,
        *,
        window: Any = None,
    ) -> None:
        if window is not None and step_size is not None:
            raise ValueError("window belongs to the adaptive steps, so leave out step_size or window.")
        if interpolators is None:
            raise TypeError("interpolators must be a sequence of matrices. For one level, pass [].")
        self._read(features, step_size, trace_decay, interpolators)
        assign(self, replacing=False, window=None if window is None else read_scalar(window, "window", 1))

    def _read_step_size(self, step_size: Any) -> Any:
        return None if step_size is None else TD._read_step_size(self, step_size)

    def _accept(self, transition: Transition) -> None:
        if self.step_size is None and transition.ratio is not None:
            raise ValueError(
                "SimultaneousMultigridTD's adaptive steps cannot learn from off-policy transitions, which "
                "have a ratio. Give it a step_size, or give td.TDC or td.EmphaticTD the interpolators."
            )

    def _memory(self, weights: jax.Array) -> _Memory | None:
        if self.step_size is not None:
            return None
        zeros = jnp.zeros_like(weights)
        return _Memory(Sum.of(zeros), *((None, None) if self.trace_decay is None else (zeros, zeros[0])))

    @jax.jit
    @unchecked()
    def update(self, state: State, transition: Transition) -> State:
        if self.step_size is not None:
            return TD.update(self, state, transition)
        self._accept(transition)
        levels, memory, decay = self.levels, state.memory, self.trace_decay
        assert levels is not None
        here, after = levels.pair(transition)
        own = levels.entries_at(here, here)
        visits = None if state.trace is None else here.add_to(state.trace.decay * memory.visits)
        diagonal, entries = self._grow(levels, memory.diagonal, here, after, own, visits, transition)

        share = 1 if self.window is None else jnp.minimum(1, self.window / (state.step + 1).astype(own.dtype))
        steps = 1 / (_PRIOR + share * entries)
        steps /= jnp.maximum(1, (steps * here.values * own).sum() / (1 if decay is None else 1 - decay / 2))
        state = true_online_step(
            replaced(state, memory=memory.value), decay, here, after, steps, transition, _MAX_FEEDBACK
        )
        return replaced(state, memory=_Memory(diagonal, visits, None if decay is None else state.memory))

    def _grow(
        self,
        levels: Levels,
        diagonal: Sum,
        here: Vector,
        after: Vector,
        own: jax.Array,
        visits: Any,
        transition: Transition,
    ) -> tuple[Sum, jax.Array]:
        """D after this step, and its entries at the slots of φ(s). `own` is φ(s)'s whole entry at each."""
        half, level = transition.discount / 2, levels.level_of(here if visits is None else dense(visits))
        repeats = np.select([level == 0, level == level[-1]], [1, _COARSEST_LEAKS], _COARSE_LEAKS)
        leak = transition.complement * repeats.astype(half.dtype)
        if self.trace_decay is not None:
            change = (after * -1).add_to((1 - self.trace_decay * transition.discount) * visits)
            growth = leak * abs(visits * here.to_dense()) + half * (1 + self.trace_decay) * change**2
            diagonal = diagonal.add(dense(growth))
            return diagonal, diagonal.at(here)
        # A feature can fill several slots, so each square is written as a slot's value times the whole entry.
        fall = own - levels.entries_at(after, here)
        rise = levels.entries_at(after, after) - levels.entries_at(here, after)
        entries = diagonal.at(here) + leak * own**2 + half * fall**2
        # The product with 0 makes the writes wait for that read, or XLA would copy D.
        diagonal = diagonal.add(here * (leak * own + half * fall + 0 * entries))
        return diagonal.add_uncarried(after * (half * rise)), entries
