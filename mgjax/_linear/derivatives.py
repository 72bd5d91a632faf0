"""Derivatives by the implicit function theorem.

If F(θ, v) = 0 and ∂F/∂v = -A, then A·dv = (∂F/∂θ)·dθ. That linear solve, and its transpose in
reverse mode, are certified solves like the first. The rule calls itself for v, so it holds to any order.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from mgjax._jax.forms import namespace
from mgjax._jax.linear_solve import linear_solve
from mgjax._jax.precise import Precise
from mgjax._jax.programs import compiled, put
from mgjax._jax.pytree import Leaf, is_traced, pytree, replaced, static
from mgjax._linear.failures import DERIVATIVE, check_converged
from mgjax._linear.solve import System
from mgjax._linear.tolerance import Tolerance
from mgjax._sparse.operators import Operator
from mgjax._sparse.sums import Pair


@pytree
class Linearisation:
    """What the solves inside a derivative need. None of it is differentiated."""

    system: Any  # gives the `System`. It is a `Partial`, so nothing is set up unless it is needed.
    tolerance: Tolerance
    converged: Leaf  # whether the solve for the value itself converged
    transposed: bool = static()
    throw: bool = static()


# (θ, v, the closed states) -> F(θ, v), and the operator A.
Equation = Callable[[Any, Pair, Any], tuple[jax.Array, Operator]]


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def with_derivatives(
    equation: Equation, parameters: Any, value: Pair, linearisation: Linearisation
) -> jax.Array:
    """`value[0]`, as the differentiable solution of `equation` at `parameters`."""
    return value[0]


@with_derivatives.defjvp
def _(equation: Equation, primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    parameters, (_, remainder), linearisation = primals
    value, system = with_derivatives(equation, *primals), linearisation.system()
    _, change, operator = jax.jvp(
        lambda varied: compiled(equation, varied, (value, remainder), system.closed),
        (parameters,),
        (tangents[0],),
        has_aux=True,
    )
    own = replaced(linearisation, system=None)
    return value, solve_linearised(operator, system, own, change.astype(value.dtype), own.transposed)


def solve_linearised(
    operator: Operator, system: System, own: Linearisation, rhs: jax.Array, transposed: bool
) -> jax.Array:
    """A⁻¹·rhs or A⁻ᵀ·rhs, which JAX can transpose and differentiate. `system` must solve with `operator`."""
    return linear_solve(_multiply, _solve, (operator, system, own), rhs, transposed)


def _multiply(
    parameters: tuple[Operator, System, Linearisation], vector: jax.Array, transposed: bool
) -> jax.Array:
    return parameters[0].T @ vector if transposed else parameters[0].by_differences(vector)


def _solve(parameters: tuple[Operator, System, Linearisation], rhs: jax.Array, transposed: bool) -> jax.Array:
    _, system, own = parameters
    answer, _ = system.solve(Precise.of(rhs), None, own.tolerance, transposed, strict=False)
    # Convergence is checked here, because a transposed solve can return only its solution.
    solution = namespace(answer).where(answer.converged & own.converged, answer.value, jnp.nan)
    solution = solution if is_traced(solution) else put(solution, rhs)
    return check_converged(solution, answer, own.tolerance, DERIVATIVE) if own.throw else solution
