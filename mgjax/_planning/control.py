"""Optimal control: policy iteration and value iteration."""

import contextlib
import numbers
from collections.abc import Callable, Iterator
from typing import Any, Literal

import jax
import numpy as np
from jax import lax

from mgjax._core.convert import float_dtype
from mgjax._core.errors import error_if, is_traced
from mgjax._core.precision import in_float64
from mgjax._core.pytree import pytree
from mgjax._models.mdp import MDP
from mgjax._models.mrp import MRP
from mgjax._multigrid.hierarchy import Hierarchy
from mgjax._planning import control_methods as methods
from mgjax._planning.bellman import require_mdp
from mgjax._planning.control_derivatives import differentiable
from mgjax._planning.control_methods import Method, Progress
from mgjax._planning.control_runs import run_concrete, run_traced
from mgjax._planning.evaluation import check_dense_limit, check_hierarchy
from mgjax._planning.goal import make_goal
from mgjax._planning.system import INVALID_MODEL

Callback = Callable[[np.ndarray, np.ndarray], Any]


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
        max_iterations: 1,000 more than the states by default; a million for modified policy iteration.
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
        require_mdp(mdp)
        max_iterations = 10**6 if isinstance(method, methods.Modified) else 1000 + mdp.num_states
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
        answer, policy, iterations, leak = in_float64(run_traced, method, *fixed, goal)
    else:
        with jax.enable_x64(True), jax.core.eval_context(), _watching(mdp, progress, callback) as watch:
            stride = 1 if callback else 1000 if progress else 2**30
            answer, policy, iterations, leak = run_concrete(
                method, fixed[0], fixed[1], fixed[2], goal, watch, stride, throw
            )

    value = answer.value
    if is_traced((mdp, temperature)):
        value, policy = differentiable(mdp, temperature, fixed, policy, answer, goal, throw)
    optimum = Optimum(policy, value, answer.error_bound, answer.converged, iterations)
    details = leak, answer.relative_bound, iterations, goal.rtol, goal.max_cycles
    return error_if(optimum, answer.failed, _describe_failure, *details) if throw else optimum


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
    remedy = "Raise max_iterations."
    if iterations < max_iterations:
        remedy = (
            "Rounding limits the proof: raise rtol, lower the discount or enable jax_enable_x64. If every "
            "value is nearly 0, add a constant to the reward, since rtol is relative."
        )
    return (
        f"Control did not converge: after {iterations} iterations the error bound is {relative:.3g} of the "
        f"value, and rtol is {rtol:.3g}. {remedy} With throw=False the best value is returned with its bound."
    )
