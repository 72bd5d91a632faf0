"""A model as a list of all that can happen, which is what a simulator draws from."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from mgjax._jax.precise import Precise
from mgjax._jax.pytree import Leaf, is_traced


class MoveList(NamedTuple):
    """One entry for each outcome. Two outcomes can have the same target and pay different rewards."""

    states: Leaf
    actions: Leaf  # 0 in a chain
    targets: Leaf  # -1 where the episode ends
    chances: Leaf
    rewards: Leaf  # -inf if the action is forbidden

    def action_chances(self, policy: Any) -> Leaf:
        """For each move, the chance of its action under actions [S] or probabilities [S, A]."""
        xp: Any = jnp if is_traced((policy, self.states, self.actions)) else np
        policy = xp.asarray(policy.working() if isinstance(policy, Precise) else policy)
        if policy.ndim == 1:
            return 1.0 * (policy[self.states] == self.actions)
        return (policy / policy.sum(axis=1, keepdims=True))[self.states, self.actions]
