"""Optimal control: policy iteration and value iteration."""

import contextlib
import numbers
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, NamedTuple

import jax
import numpy as np

from mgjax._control.action_values import read_temperature
from mgjax._control.blocks import UNIT, BlockBellman, solve_in_blocks
from mgjax._control.derivatives import with_block_derivatives, with_control_derivatives
from mgjax._control.driver import Progress, Stepper
from mgjax._control.one_cycle import OneCycle
from mgjax._control.reduction import EndlessError
from mgjax._control.solve import LEAST_LEAK, Problem, Result, solve_compiled, solve_on_host, suits_blocks
from mgjax._control.sweeps import Sweeps
from mgjax._jax.blocks import check_devices
from mgjax._jax.precise import Precise, exact
from mgjax._jax.programs import detached, in_float64, on_host, put
from mgjax._jax.pytree import is_traced, pytree
from mgjax._linear.device import Recipe
from mgjax._linear.failures import CONTROL, check_converged
from mgjax._linear.solve import runs_on_host
from mgjax._linear.status import method_name
from mgjax._linear.tolerance import Answer, Tolerance, read_tolerance
from mgjax._models.mdp import MDP, require_mdp
from mgjax._models.mrp import MRP
from mgjax._multigrid.hierarchy import Hierarchy, check_hierarchy
from mgjax._progress import progress_bar

Callback = Callable[[np.ndarray, np.ndarray], Any]


@pytree
class Optimum:
    """An optimal policy and value, with their certificate.

    Attributes:
        policy: actions [S]; with a temperature, probabilities [S, A].
        error_bound: a proved limit on the distance, in the largest state, from `value` to the optimal
            value and to the value of `policy`.
        state_bounds: [S], the same limit for each state.
        converged: whether `error_bound` is at most rtol·max|value|, and each state's bound at most
            state_rtol times its own scale.
        log_policy: with a temperature, log `policy`, which stays finite where a probability underflows.

    Examples:
        >>> mdp = mg.MDP([[[1], [1]]], reward=[[1, 2]], discount=0.5)
        >>> soft = mg.policy_iteration(mdp, temperature=1)
        >>> print(soft.policy.shape, soft.converged)
        (1, 2) True
    """

    policy: jax.Array
    value: jax.Array
    error_bound: jax.Array
    state_bounds: jax.Array
    converged: jax.Array
    num_iterations: jax.Array
    log_policy: jax.Array | None
    method_code: jax.Array

    @property
    def method(self) -> Any:
        """The method that evaluated the last policy, such as "multigrid". Read it outside `jit`."""
        return method_name(self.method_code)


def policy_iteration(
    mdp: MDP,
    hierarchy: Hierarchy | None = None,
    *,
    rtol: float = 1e-6,
    state_rtol: float | None = 1e-3,
    temperature: Any = None,
    evaluation: Literal["auto", "exact"] | int | Callable[[MRP], Hierarchy] = "auto",
    max_iterations: int | None = None,
    throw: bool = True,
    progress: bool = False,
    callback: Callback | None = None,
    devices: Sequence[Any] | None = None,
) -> Optimum:
    """The optimal policy and value, with a proved bound.

    The value, and with a temperature the policy, are differentiable in the model and the temperature.
    Under `jit` or `vmap` the discount must be under 1.

    Args:
        hierarchy: the default hierarchy of the uniform policy's chain. A model of more than 4,096 states
            needs one if it is itself an argument of a jitted function.
        rtol, state_rtol: as in `evaluate`. A state's scale is that of the optimal policy's chain.
        temperature: τ for the entropy-regularised problem, v = τ·log Σ_a exp(Q / τ).
        evaluation: how each policy is evaluated. "auto" looks ahead by sweeps and then solves
            roughly. "exact" is Howard's policy iteration. A number of sweeps gives modified policy
            iteration. A function from an MRP to its hierarchy gives Algorithm 4.3 of Ziv (2004).
        max_iterations: 1,000 more than the states by default; a million for modified policy iteration.
        throw: whether failure raises. If not, `converged` is false.
        progress: show a progress bar, which needs tqdm.
        callback: called with the value and its greedy policy after each iteration.
        devices: to share the greedy step of a model from a function, in one process or several.

    Returns:
        An `Optimum`, whose value solves v = max_a (r + γPv).

    Examples:
        >>> mdp = mg.MDP([[[1], [1]]], reward=[[1, 2]], discount=0.5)
        >>> best = mg.policy_iteration(mdp)
        >>> print(best.policy, best.value)
        [1] [4.]
    """
    require_mdp(mdp)
    stepper: Stepper | None = None
    if isinstance(evaluation, numbers.Integral) and evaluation >= 0:
        stepper = Sweeps(int(evaluation))
    elif callable(evaluation):
        stepper = OneCycle(evaluation, mdp.under)
    elif evaluation not in ("auto", "exact"):
        raise ValueError(
            f"evaluation must be 'auto', 'exact', a number of sweeps or a function, not {evaluation!r}."
        )
    if max_iterations is None:
        max_iterations = 10**6 if isinstance(stepper, Sweeps) else 1000 + mdp.num_states
    aims = read_temperature(temperature), read_tolerance(rtol, state_rtol, max_iterations)
    return _optimise(
        mdp, hierarchy, devices, _Settings(*aims, evaluation == "exact", stepper, throw, progress, callback)
    )


def value_iteration(
    mdp: MDP,
    hierarchy: Hierarchy | None = None,
    *,
    rtol: float = 1e-6,
    state_rtol: float | None = 1e-3,
    temperature: Any = None,
    order: Literal["synchronous", "gauss-seidel"] = "synchronous",
    max_iterations: int = 10**6,
    throw: bool = True,
    progress: bool = False,
    callback: Callback | None = None,
    devices: Sequence[Any] | None = None,
) -> Optimum:
    """Repeat v ← max_a (r + γPv) from v = 0, until the error is proved small.

    It takes about 14 / (1 - γ) sweeps, so prefer `policy_iteration`, whose arguments it shares. With
    discount 1 sweeps prove nothing, and policy iteration finishes and certifies their result.

    Args:
        hierarchy: used only for derivatives, and for that finish.
        order: "gauss-seidel" updates the states one by one, in index order. It suits the CPU.

    Returns:
        An `Optimum`.

    Examples:
        >>> mdp = mg.MDP([[[1], [1]]], reward=[[1, 2]], discount=0.5)
        >>> print(f"{mg.value_iteration(mdp).value[0]:.4f}")
        4.0000
    """
    if order not in ("synchronous", "gauss-seidel"):
        raise ValueError(f"order must be 'synchronous' or 'gauss-seidel', not {order!r}.")
    if order == "gauss-seidel" and temperature is not None:
        raise ValueError("order='gauss-seidel' takes no temperature. Use the synchronous order.")
    require_mdp(mdp)
    aims = read_temperature(temperature), read_tolerance(rtol, state_rtol, max_iterations)
    stepper = Sweeps(0, order == "gauss-seidel")
    return _optimise(mdp, hierarchy, devices, _Settings(*aims, False, stepper, throw, progress, callback))


class _Settings(NamedTuple):
    temperature: Precise | None
    tolerance: Tolerance
    exact: bool
    stepper: Stepper | None  # None for policy iteration
    throw: bool
    progress: bool
    callback: Callback | None


def _optimise(
    mdp: MDP, hierarchy: Hierarchy | None, devices: Sequence[Any] | None, settings: _Settings
) -> Optimum:
    if hierarchy is not None:
        check_hierarchy(hierarchy, mdp.num_states)
    check_devices(devices)
    stepper = settings.stepper
    in_any_order = stepper is None or (isinstance(stepper, Sweeps) and not stepper.gauss_seidel)
    if in_any_order and suits_blocks(mdp, devices is not None, settings.temperature, settings.tolerance):
        result, verdict = _solve_in_blocks(mdp, devices, settings)
    else:
        result, verdict = _solve_stored(mdp, hierarchy, settings)
    answer = result.answer
    certificate = answer.error_bound, answer.state_bounds, answer.converged, answer.count
    optimum = Optimum(result.policy, answer.value, *certificate, result.log_policy, answer.method)
    optimum = put(optimum, None if is_traced(mdp) else mdp)
    return check_converged(optimum, verdict, settings.tolerance, CONTROL) if settings.throw else optimum


def _solve_in_blocks(given: Any, devices: Sequence[Any] | None, settings: _Settings) -> tuple[Result, Answer]:
    """The result, and its answer without derivatives."""
    traced, temperature = is_traced((given, settings.temperature)), detached(settings.temperature)
    mdp = detached(given) if is_traced(given) else given
    bellman = BlockBellman(
        mdp.rules, exact(mdp.discounts), temperature and exact(temperature) / UNIT, devices
    )
    with _watching(settings.progress, settings.callback) as watch:
        result = on_host(
            solve_in_blocks, bellman, settings.tolerance, settings.exact, settings.stepper, watch
        )
    if not traced:
        return result, result.answer
    arguments = settings.temperature, settings.tolerance, put(result), settings.throw
    return with_block_derivatives(given, *arguments), result.answer


def _solve_stored(mdp: MDP, hierarchy: Hierarchy | None, settings: _Settings) -> tuple[Result, Answer]:
    """The result, and its answer without derivatives."""
    given = Problem(mdp.dynamics, mdp.rewards, settings.temperature, settings.tolerance, settings.exact)
    stepper, throw, progress, callback = settings[3:]
    traced = is_traced((given, hierarchy))
    problem, hierarchy = detached((given, hierarchy)) if traced else (given, hierarchy)
    needs_host = progress or callback is not None or isinstance(stepper, OneCycle)
    if not is_traced((problem, hierarchy)):
        # The total-reward criterion searches the graph, so it runs on the host whatever the device.
        needs_host |= bool(problem.dynamics.complement.exact().min() < LEAST_LEAK) or runs_on_host(
            hierarchy, problem
        )
    elif needs_host:
        raise ValueError(
            "progress, callback and a function as evaluation need the host. Call it outside jit and vmap."
        )

    if needs_host:
        with _watching(progress, callback) as watch, jax.core.eval_context():
            arguments = (
                stepper,
                hierarchy if runs_on_host(hierarchy) else None,
                watch,
                1 if callback else 1000 if progress else 2**30,
            )
            try:
                result = on_host(solve_on_host, problem, *arguments, () if throw else (EndlessError,))
            except EndlessError as error:
                raise RuntimeError(str(error)) from None
    else:
        # Sweeps need a solver only for their derivatives.
        can_solve = stepper is None or (traced and problem.dynamics.table.graph_to_coarsen() is not None)
        recipe = Recipe.choose(problem.dynamics, hierarchy, throw) if can_solve else None
        result = in_float64(
            solve_compiled, problem, stepper, recipe if stepper is None else None, in_parts=True
        )
        hierarchy = recipe.hierarchy if recipe else hierarchy

    if not traced:
        return result, result.answer
    return with_control_derivatives(given, problem, hierarchy, put(result, problem), throw), result.answer


@contextlib.contextmanager
def _watching(progress: bool, callback: Callback | None) -> Iterator[Callable[[Any, Progress], None] | None]:
    settings = np.geterr()

    def watch(unit: Any, now: Progress) -> None:
        if bar is not None:
            bar.set_postfix(residual=float(abs(now.backup.residual).max() * unit), refresh=False)
            bar.update(max(int(now.iterations) - bar.n, 0))
        if callback:
            with np.errstate(**settings):
                callback(now.backup.value[0] * unit, now.backup.policy.T.copy())

    with progress_bar(progress, unit="iteration") as bar:
        yield watch if progress or callback else None
