"""Optimal control: policy iteration and value iteration."""

import contextlib
import numbers
from collections.abc import Callable, Iterator
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from mgjax._core.compiling import jit_by_size
from mgjax._core.convert import float_dtype
from mgjax._core.errors import error_if, is_traced
from mgjax._core.operators import sup_norm
from mgjax._core.precision import in_float64
from mgjax._core.pytree import pytree, replaced
from mgjax._models.mdp import MDP, follow
from mgjax._models.mrp import MRP
from mgjax._models.process import Horizon
from mgjax._multigrid.hierarchy import Hierarchy
from mgjax._planning import control_methods as methods
from mgjax._planning import control_steps as steps
from mgjax._planning.bellman import pair_advantages, require_mdp, soft_maximum
from mgjax._planning.building import build_hierarchy
from mgjax._planning.control_methods import Method, Progress
from mgjax._planning.derivatives import with_derivatives
from mgjax._planning.end_components import EndlessError
from mgjax._planning.evaluation import check_dense_limit, check_hierarchy, takes_dense_solve
from mgjax._planning.goal import MARGIN, Goal, make_goal, working_tolerance
from mgjax._planning.recurrence import closed_states
from mgjax._planning.residual import Pair
from mgjax._planning.solve import Answer, Problem, round_answer
from mgjax._planning.system import INVALID_MODEL
from mgjax._planning.undiscounted import solve_undiscounted

Callback = Callable[[np.ndarray, np.ndarray], Any]
DERIVATIVE_CYCLES = 200


@pytree
class Optimum:
    """An optimal policy and value, with their certificate.

    Attributes:
        policy: actions [S]; with a temperature, probabilities [S, A].
        error_bound: a proved limit on the distance, in the largest state, from `value` to the optimal
            value and to the value of `policy`.
        converged: whether `error_bound` is at most rtol·max|value|.
    """

    policy: jax.Array
    value: jax.Array
    error_bound: jax.Array
    converged: jax.Array
    num_iterations: jax.Array


def policy_iteration(
    mdp: MDP,
    hierarchy: Hierarchy | None = None,
    *,
    rtol: float = 1e-6,
    temperature: Any = None,
    evaluation: Literal["auto", "exact"] | int | Callable[[MRP], Hierarchy] = "auto",
    max_iterations: int | None = None,
    throw: bool = True,
    progress: bool = False,
    callback: Callback | None = None,
) -> Optimum:
    """The optimal policy and value, with a proved bound.

    The value, and with a temperature the policy, are differentiable in the model and the temperature.

    Args:
        hierarchy: the default hierarchy of the uniform policy's chain. Under `jit` or `vmap`, a model
            of more than 4,096 states needs one, and the discount must be under 1.
        temperature: τ for the entropy-regularised problem, v = τ·log Σ_a exp(Q / τ).
        evaluation: how each policy is evaluated. "auto" looks ahead by sweeps and then solves roughly
            by multigrid. "exact" is Howard's policy iteration. A number of sweeps gives modified policy
            iteration. A function from an MRP to its hierarchy gives Algorithm 4.3 of Ziv (2004).
        max_iterations: 1,000 by default, and a million for modified policy iteration.
        throw: whether failure raises. If not, `converged` is false.
        progress: show a progress bar, which needs tqdm.
        callback: called with the value and its greedy policy after each iteration.
    """
    method: Method
    if isinstance(evaluation, numbers.Integral) and evaluation >= 0:
        method = methods.Modified(int(evaluation))
    elif callable(evaluation):
        method = methods.OneCycle(evaluation)
    elif evaluation in ("auto", "exact"):
        method = methods.Newton(evaluation == "exact")
    else:
        raise ValueError(
            f"evaluation must be 'auto', 'exact', a number of sweeps or a function, not {evaluation!r}."
        )
    if max_iterations is None:
        max_iterations = 10**6 if isinstance(method, methods.Modified) else 1000
    return _optimise(mdp, method, hierarchy, temperature, rtol, max_iterations, throw, progress, callback)


def value_iteration(
    mdp: MDP,
    hierarchy: Hierarchy | None = None,
    *,
    rtol: float = 1e-6,
    temperature: Any = None,
    order: Literal["synchronous", "gauss-seidel"] = "synchronous",
    max_iterations: int = 10**6,
    throw: bool = True,
    progress: bool = False,
    callback: Callback | None = None,
) -> Optimum:
    """Repeat v ← max_a (r + γPv) from v = 0, until the error is proved small.

    It takes about 14 / (1 - γ) sweeps, so prefer `policy_iteration`, whose arguments it shares. With
    discount 1 sweeps prove nothing, and policy iteration finishes and certifies their result.

    Args:
        hierarchy: used only for derivatives, and for that finish.
        order: "gauss-seidel" updates the states one by one, in index order. It suits the CPU.
    """
    if order not in ("synchronous", "gauss-seidel"):
        raise ValueError(f"order must be 'synchronous' or 'gauss-seidel', not {order!r}.")
    if order == "gauss-seidel" and temperature is not None:
        raise ValueError("order='gauss-seidel' takes no temperature. Use the synchronous order.")
    method = methods.Sweeps(order == "gauss-seidel")
    return _optimise(mdp, method, hierarchy, temperature, rtol, max_iterations, throw, progress, callback)


def _optimise(
    mdp: MDP,
    method: Method,
    hierarchy: Hierarchy | None,
    temperature: Any,
    rtol: Any,
    max_iterations: Any,
    throw: bool,
    progress: bool,
    callback: Callback | None,
) -> Optimum:
    require_mdp(mdp, temperature)
    if hierarchy is not None:
        check_hierarchy(hierarchy, mdp.num_states)
    goal = make_goal(mdp, rtol, max_iterations)
    if temperature is not None and not is_traced(temperature):
        temperature = float_dtype().type(temperature)
    differentiable = is_traced((mdp, temperature))
    # Under `grad` alone this leaves concrete arrays, and then all that follows is open to them.
    fixed = jax.tree.map(
        lambda leaf: lax.stop_gradient(leaf) if is_traced(leaf) else leaf, (mdp, temperature, hierarchy)
    )

    if is_traced((fixed, goal)):
        if progress or callback or isinstance(method, methods.OneCycle):
            raise ValueError(
                "progress, callback and a function as evaluation need the host. Call it outside jit and vmap."
            )
        if hierarchy is None and isinstance(method, methods.Newton):
            check_dense_limit(mdp.num_states)
        answer, policy, iterations, leak = in_float64(_solve_traced, method, *fixed, goal)
    else:
        with jax.enable_x64(True), jax.core.eval_context(), _watching(mdp, progress, callback) as watch:
            stride = 1 if callback else 1000 if progress else 2**30
            answer, policy, iterations, leak = _solve_concrete(method, *fixed, goal, watch, stride, throw)

    value = answer.value
    if differentiable:
        derivative_goal = replaced(goal, max_cycles=np.int32(DERIVATIVE_CYCLES))
        value, policy = _differentiable(mdp, temperature, fixed, policy, answer, derivative_goal, throw)
    optimum = Optimum(policy, value, answer.error_bound, answer.converged, iterations)
    details = leak, answer.relative_bound, iterations, goal.rtol, goal.max_cycles
    return error_if(optimum, answer.failed, _describe_failure, *details) if throw else optimum


def _tolerance(table: steps.Table, rtol: Any) -> Callable[[steps.Point], Any]:
    """With a leak of at least 1 - γ in every row, the error is at most the residual over that."""
    leak = table.least_leak if is_traced(table) else np.float64(table.least_leak)
    return lambda point: rtol * leak * point.size


@jit_by_size
def _conclude(value: Pair, policy: jax.Array, bound: jax.Array, rtol: jax.Array) -> tuple[Answer, jax.Array]:
    bound = jnp.where(bound >= 0, MARGIN * bound, jnp.inf)
    answer = round_answer(value, bound, sup_norm, rtol)
    return answer, policy.T.astype(jnp.int32 if policy.ndim == 1 else rtol.dtype)


def _solve_traced(method: Method, mdp: MDP, temperature: Any, hierarchy: Hierarchy | None, goal: Goal) -> Any:
    table = steps.tabulate(mdp, temperature)
    progress = methods.start(table, methods.usable(hierarchy))
    limit = jnp.where(table.least_leak > 0, goal.max_cycles, 0)
    point, iterations, _ = methods.iterate(
        method, table, progress, _tolerance(table, working_tolerance(goal.rtol)), limit
    )
    answer, policy = _conclude(point.value, point.policy, point.excess / table.least_leak, goal.rtol)
    return answer, policy, iterations, table.least_leak.astype(goal.rtol.dtype)


def _solve_concrete(
    method: Method,
    mdp: MDP,
    temperature: Any,
    hierarchy: Hierarchy | None,
    goal: Goal,
    watch: Callable[[Progress], None] | None,
    stride: int,
    throw: bool,
) -> Any:
    table, rtol, hierarchy = (
        steps.tabulate(mdp, temperature),
        working_tolerance(goal.rtol),
        methods.usable(hierarchy),
    )
    leak, newton = np.float64(table.least_leak), isinstance(method, methods.Newton)
    if not leak >= 0:
        raise ValueError(INVALID_MODEL)
    if leak >= 0.5 / Horizon.LONG.value:
        if isinstance(method, methods.Newton):
            method = methods.Adaptive(method, trying=not (method.exact or takes_dense_solve(mdp)))
        progress = methods.start(table, hierarchy)
        point, iterations, _ = methods.iterate(
            method, table, progress, _tolerance(table, rtol), goal.max_cycles, watch, stride
        )
        value, policy, bound = point.value, point.policy, point.excess / leak
    else:
        try:
            value, policy, bound, iterations = solve_undiscounted(
                table.mdp,
                temperature,
                None if newton else method,
                hierarchy,
                rtol,
                int(goal.max_cycles),
                watch,
            )
        except EndlessError as error:
            if throw:
                raise RuntimeError(str(error)) from None
            point = methods.start(table, None).point
            value, policy, bound, iterations = point.value, point.policy, np.inf, 0
    answer, policy = _conclude(value, policy, np.float64(bound), goal.rtol)
    return answer, policy, jax.device_put(np.int32(iterations)), 1.0


@contextlib.contextmanager
def _watching(
    mdp: MDP, progress: bool, callback: Callback | None
) -> Iterator[Callable[[Progress], None] | None]:
    bar = None
    if progress:
        from tqdm.auto import tqdm

        bar = tqdm(unit="iteration")

    def watch(progress: Progress) -> None:
        if bar is not None:
            bar.set_postfix(residual=float(progress.point.excess), refresh=False)
            bar.update(int(progress.iterations) - bar.n)
        if callback:
            callback(np.asarray(progress.point.value[0]), np.asarray(progress.point.policy).T)

    with contextlib.nullcontext() if bar is None else bar:
        yield watch if progress or callback else None


def _describe_failure(leak: Any, relative: Any, iterations: Any, rtol: Any, max_iterations: Any) -> str:
    if not leak >= 0:
        return INVALID_MODEL
    if leak == 0:
        return (
            "With discount 1, control needs a concrete model. Find the policy outside jit and vmap; "
            "evaluate(mdp.under(policy)) then has the optimal value's derivatives, under jit too."
        )
    remedy = "Rounding limits the proof: raise rtol, lower the discount, rescale the reward or enable jax_enable_x64."
    return (
        f"Control did not converge: after {iterations} iterations the error bound is {relative:.3g} of the value, "
        f"and rtol is {rtol:.3g}. {'Raise max_iterations.' if iterations >= max_iterations else remedy} "
        "With throw=False the best value is returned with its bound."
    )


def _bellman_equation(parameters: Any, value: Pair, problem: Problem) -> tuple[jax.Array, MRP]:
    """Tv - v. By the envelope theorem the best policy's own change does not count, to first order."""
    mdp, temperature, policy = parameters
    gains = pair_advantages(mdp, value)
    if temperature is None:
        residual = jnp.where(policy > 0, gains, 0).sum(axis=1)
    else:
        residual, policy = soft_maximum(gains, temperature)
    return residual if problem.closed is None else jnp.where(problem.closed, 0, residual), follow(mdp, policy)


def _differentiable(
    mdp: MDP, temperature: Any, fixed: Any, policy: jax.Array, answer: Answer, goal: Goal, throw: bool
) -> tuple[jax.Array, jax.Array]:
    chances = steps.probabilities(policy.T, mdp.num_actions).T.astype(float_dtype())
    chain, hierarchy = follow(fixed[0], chances), fixed[2]
    if hierarchy is None and not is_traced(chain) and not takes_dense_solve(chain):
        hierarchy = build_hierarchy(chain)
    problem = Problem(chain, closed_states(chain), hierarchy, goal)
    value = with_derivatives(_bellman_equation, throw, (mdp, temperature, chances), problem, answer)
    if temperature is not None:
        policy = soft_maximum(pair_advantages(mdp, (value, answer.rounding)), temperature)[1]
    return value, policy
