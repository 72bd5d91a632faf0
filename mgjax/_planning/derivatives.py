"""Derivatives by the implicit function theorem.

If F(θ, v) = 0 and ∂F/∂v = -A, then A·dv = (∂F/∂θ)·dθ. That linear solve, and its transpose in
reverse mode, are certified multigrid solves like the first. The rule calls itself for v, so it holds
to any order.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from mgjax._core.pytree import replaced
from mgjax._models.mrp import MRP
from mgjax._planning.residual import Pair, differences
from mgjax._planning.solve import Answer, Problem, check_converged, solve
from mgjax._planning.system import operator_of

# (θ, v, problem) -> F(θ, v), and the chain whose I - γP is -∂F/∂v.
Equation = Callable[[Any, Pair, Problem], tuple[jax.Array, MRP]]


@jax.jit
def apply(mrp: MRP, value: Pair, problem: Problem) -> jax.Array:
    """A·value or Aᵀ·value, differentiably."""
    operator = operator_of(mrp, problem.closed)
    if problem.goal.transposed:
        return operator.transposed_product(value[0])
    return operator.leak * value[0] + operator.layout.sum_rows(differences(value, value), operator.weights)


def linear_equation(
    parameters: tuple[MRP, jax.Array], value: Pair, problem: Problem
) -> tuple[jax.Array, MRP]:
    mrp, rhs = parameters
    if problem.closed is not None and not problem.goal.transposed:
        rhs = jnp.where(problem.closed, 0, rhs)
    return rhs - apply(mrp, value, problem), mrp


@partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def with_derivatives(
    equation: Equation, throw: bool, parameters: Any, problem: Problem, answer: Answer
) -> jax.Array:
    """`answer.value`, as the differentiable solution of `equation` at `parameters`."""
    return answer.value


@with_derivatives.defjvp
def _(equation: Equation, throw: bool, primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    parameters, problem, answer = primals
    value = with_derivatives(equation, throw, *primals)
    _, change, mrp = jax.jvp(
        lambda varied: equation(varied, (value, answer.rounding), problem),
        (parameters,),
        (tangents[0],),
        has_aux=True,
    )
    problem = replaced(problem, mrp=lax.stop_gradient(mrp))

    def solver(transposed: bool) -> Callable[[Any, jax.Array], jax.Array]:
        def certified(_: Any, rhs: jax.Array) -> jax.Array:
            goal = replaced(problem.goal, transposed=transposed)
            result = solve(replaced(problem, goal=goal), rhs, None)
            # Checked here, because nothing but the solution leaves a transposed solve.
            solution = jnp.where(result.answer.converged & answer.converged, result.answer.value, jnp.nan)
            return (
                check_converged(solution, result, goal, "The solve inside a derivative")
                if throw
                else solution
            )

        return certified

    def product(vector: jax.Array) -> jax.Array:
        # JAX can transpose the tangent of a row sum, but not the fused sum itself.
        zeros = jnp.zeros_like(vector)
        return jax.jvp(lambda high: apply(mrp, (high, zeros), problem), (zeros,), (vector,))[1]

    transposed = problem.goal.transposed
    return value, lax.custom_linear_solve(
        product,
        change.astype(value.dtype),
        solver(transposed),
        solver(not transposed),
    )
