"""Watkins's Q(λ), and its form on algebraic levels."""

import jax
import jax.numpy as jnp

from mgjax._jax.pytree import pytree
from mgjax.td._slots import max_short
from mgjax.td.learners.action_values import ActionValueLearner
from mgjax.td.transition import Transition


@pytree
class QLearning(ActionValueLearner):
    """Watkins's Q(λ) (1989) with linear features. It learns the optimal values from any behaviour.

        d = r + γ·max Q(s', ·) - Q(s, a),    z ← λγz + φ(s)·e_aᵀ,    W ← W + α·d·z

    The trace is cleared before an action that is not greedy. The weights are W, flat, with entry
    `feature * A + action`. With tabular features, an action that it has seen forbidden has -inf.

    With interpolators, Q(s, ·) = Σ_l φ_l(s)ᵀW_l. The finest level takes 0.3 of d. After a greedy action
    only, each coarser level takes 0.1 of d for all actions, and 0.2 / √m more for the one taken, where each
    of its features stands for m states. So one sample moves a whole region's value, and its preference.

    With no `step_size`, each share falls as 1 / √(1 + n / 40) with its weight's visits n. Together they
    never move Q(s, a) past its target, and the next value is kept within the range of the returns that the
    rewards so far allow. With a `step_size`, that replaces the 0.3, the others are in proportion, and
    nothing falls or is limited.

    Args:
        features: `Features` of an observation, or a matrix [states, features].
        step_size: α: a scalar or a schedule.
        interpolators: matrices [fine, coarse] of the features, finest first.
        trace_decay: λ.
        epsilon: the chance of a uniform action when it acts, 0.1 by default. A scalar or a schedule.
        temperature: for Boltzmann exploration in its place. Likewise.
        replacing: whether an active weight's trace is set rather than raised.

    Examples:
        >>> step = td.Transition(0, reward=1, discount=0.5, next_observation=1, action=1)
        >>> learner = td.QLearning(td.tabular(2), num_actions=2, step_size=0.5)
        >>> print(learner.weights(learner.update(learner.init(), step)))
        [0.  0.5 0.  0. ]
    """

    def _next_value(self, values: jax.Array, transition: Transition) -> jax.Array:
        return max_short(values)

    def _decay(self, decay: jax.Array, greedy: jax.Array) -> jax.Array:
        return jnp.where(greedy, decay, 0)
