"""Derivatives of an optimum, by the implicit function theorem on the Bellman equation."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.tree_util import Partial

from mgjax._control.bellman import soft_maximum
from mgjax._control.solve import Problem, Result
from mgjax._jax.precise import Precise, working
from mgjax._jax.programs import compiled, detached
from mgjax._jax.pytree import is_traced, replaced
from mgjax._linear.derivatives import Linearisation, with_derivatives
from mgjax._linear.solve import System, set_up
from mgjax._linear.tolerance import UNLIMITED, Tolerance
from mgjax._models.dynamics import Dynamics
from mgjax._models.functions.model import FunctionMDP
from mgjax._models.functions.traced import MatrixFree
from mgjax._multigrid.hierarchy import Hierarchy
from mgjax._sparse.operators import Operator, chosen
from mgjax._sparse.sums import Pair


def _advantages(
    operator: Operator, reward: jax.Array, value: Pair, log_policy: jax.Array | None
) -> jax.Array:
    """[A, S]. An action that the optimum rules out, because it risks a dead end, has -inf."""
    gains = reward.T - operator.by_differences(jnp.where(value[0] == -np.inf, 0, value[0]), value[1])
    return gains if log_policy is None else jnp.where(-np.inf == log_policy.T, -np.inf, gains)


def _bellman_equation(parameters: Any, value: Pair, closed: Any) -> tuple[jax.Array, Operator]:
    """Tv - v. By the envelope theorem the best policy's own change does not count, to first order."""
    dynamics, reward, temperature, policy, log_policy = parameters
    gains = _advantages(dynamics.operator(), reward, value, log_policy)
    residual, policy = (
        (chosen(policy, gains), policy) if temperature is None else soft_maximum(gains, temperature)
    )
    held = (value[0] == -np.inf) | (False if closed is None else closed)
    return jnp.where(held, 0, residual), dynamics.operator(closed).under(policy)


def _log_policy(parameters: Any, value: Pair) -> jax.Array:
    """The solver's log-policy, which is the more accurate, with the derivatives of log softmax(Q / τ)."""
    dynamics, reward, temperature, _, known = parameters
    gains = _advantages(dynamics.operator(), reward, value, known)
    logarithms = (
        jnp.where(gains == -np.inf, 0, gains) - soft_maximum(gains, temperature)[0][None]
    ).T / temperature
    return known + jnp.where(known == -np.inf, 0, logarithms - lax.stop_gradient(logarithms))


def _system_under(
    rescued: bool, dynamics: Dynamics, policy: jax.Array, hierarchy: Hierarchy | None
) -> System:
    chain = dynamics.under(policy if policy.ndim == 1 else Precise.of(policy))
    return set_up(chain, hierarchy, np.int32(UNLIMITED), rescued)


def with_control_derivatives(
    given: Problem, fixed: Problem, hierarchy: Hierarchy | None, result: Result, throw: bool
) -> Result:
    """The result of solving `fixed`, with the derivatives that `given` carries."""
    system = Partial(partial(_system_under, throw), fixed.dynamics, result.policy, hierarchy)
    model = working((given.dynamics, given.reward, given.temperature))
    return _attach((*model, result.policy), system, fixed.tolerance, result, throw)


def with_block_derivatives(
    given: FunctionMDP, temperature: Precise | None, tolerance: Tolerance, result: Result, throw: bool
) -> Result:
    """`with_control_derivatives` for a model that is not stored.

    Without a temperature, the model's function is run only on the best actions.
    """
    hard, fixed, policy = temperature is None, detached(given), np.asarray(result.policy)
    operator = MatrixFree(
        given.rules,
        given.discount,
        given.complement,
        result.policy if hard else None,
        varies=is_traced(given.rules),
    )
    system = Partial(lambda: set_up(fixed.under(policy).dynamics, None, np.int32(UNLIMITED), throw))
    model = operator, compiled(MatrixFree.rewards, operator), working(temperature)
    return _attach((*model, np.zeros_like(policy) if hard else policy), system, tolerance, result, throw)


def _attach(model: tuple[Any, ...], system: Any, tolerance: Tolerance, result: Result, throw: bool) -> Result:
    answer, parameters = result.answer, (*model, result.log_policy)
    tolerance = replaced(tolerance, state_rtol=None, limit=np.int32(UNLIMITED))
    linearisation = Linearisation(system, tolerance, answer.converged, False, throw)
    value = with_derivatives(_bellman_equation, parameters, (answer.value, answer.remainder), linearisation)
    result = result._replace(answer=answer._replace(value=value))
    if result.log_policy is None:
        return result
    log_policy = compiled(_log_policy, parameters, (value, answer.remainder))
    return result._replace(policy=jnp.exp(log_policy), log_policy=log_policy)
