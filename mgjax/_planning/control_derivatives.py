"""Derivatives of an optimum, by the implicit function theorem on the Bellman equation."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mgjax._core.convert import float_dtype
from mgjax._core.errors import is_traced
from mgjax._core.pytree import replaced
from mgjax._models.mdp import MDP, follow
from mgjax._models.mrp import MRP
from mgjax._planning import control_steps as steps
from mgjax._planning.bellman import pair_advantages, soft_maximum
from mgjax._planning.building import build_hierarchy
from mgjax._planning.derivatives import with_derivatives
from mgjax._planning.evaluation import takes_dense_solve
from mgjax._planning.goal import Goal
from mgjax._planning.recurrence import closed_states
from mgjax._planning.residual import Pair
from mgjax._planning.solve import Answer, Problem

MAX_CYCLES = 200


def _bellman_equation(parameters: Any, value: Pair, problem: Problem) -> tuple[jax.Array, MRP]:
    """Tv - v. By the envelope theorem the best policy's own change does not count, to first order."""
    mdp, temperature, policy = parameters
    gains = pair_advantages(mdp, value)
    if temperature is None:
        residual = jnp.where(policy > 0, gains, 0).sum(axis=1)
    else:
        residual, policy = soft_maximum(gains, temperature)
    return residual if problem.closed is None else jnp.where(problem.closed, 0, residual), follow(mdp, policy)


def differentiable(
    mdp: MDP, temperature: Any, fixed: Any, policy: jax.Array, answer: Answer, goal: Goal, throw: bool
) -> tuple[jax.Array, jax.Array]:
    """The value and policy with derivatives. `fixed` is the model, temperature and hierarchy without."""
    goal = replaced(goal, max_cycles=np.int32(MAX_CYCLES))
    chances = steps.probabilities(policy.T, mdp.num_actions).T.astype(float_dtype())
    chain, hierarchy = follow(fixed[0], chances), fixed[2]
    if hierarchy is None and not is_traced(chain) and not takes_dense_solve(chain):
        hierarchy = build_hierarchy(chain)
    problem = Problem(chain, closed_states(chain), hierarchy, goal)
    value = with_derivatives(_bellman_equation, throw, (mdp, temperature, chances), problem, answer)
    if temperature is not None:
        policy = soft_maximum(pair_advantages(mdp, (value, answer.rounding)), temperature)[1]
    return value, policy
