"""Sarsa(λ)."""

import jax

from mgjax._jax.pytree import pytree
from mgjax._sparse.layouts import row
from mgjax.td.features import read_index
from mgjax.td.learners.action_values import ActionValueLearner
from mgjax.td.transition import Transition, require_actions


@pytree
class Sarsa(ActionValueLearner):
    """Sarsa(λ) (Rummery and Niranjan, 1994). It learns the values of the policy that acts, exploring and all.

        d = r + γ·Q(s', a') - Q(s, a),    z ← λγz + φ(s)·e_aᵀ,    W ← W + α·d·z

    When it acts, it chooses a' before this update, and then takes it. The arguments, the weights, the levels
    and the steps are those of `QLearning`.

    Examples:
        >>> step = td.Transition(0, reward=1, discount=0.5, next_observation=1, action=1, next_action=0)
        >>> learner = td.Sarsa(td.tabular(2), num_actions=2, step_size=0.5)
        >>> print(learner.weights(learner.update(learner.init(), step)))
        [0.  0.5 0.  0. ]
    """

    @property
    def _looks_ahead(self) -> bool:
        return True

    def _accept(self, transition: Transition) -> None:
        require_actions(transition)
        if transition.ratio is not None:
            raise ValueError(
                "Sarsa cannot learn from off-policy transitions, which have a ratio. Leave out target=, or "
                "use td.QLearning."
            )
        if transition.next_action is None:
            raise ValueError("Sarsa needs each step's next action: td.Transition(..., next_action=).")

    def _next_value(self, values: jax.Array, transition: Transition) -> jax.Array:
        action, one = read_index(transition.next_action, self.num_actions)
        return one * row(values, action)
