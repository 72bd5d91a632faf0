"""The discounted or total reward of a chain, and its occupancy."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.tree_util import Partial

from mgjax._jax.precise import Precise, working
from mgjax._jax.programs import detached, float_dtype, put
from mgjax._jax.pytree import is_traced, pytree, replaced
from mgjax._linear.derivatives import Linearisation, with_derivatives
from mgjax._linear.failures import check_converged
from mgjax._linear.solve import System, set_up
from mgjax._linear.status import method_name
from mgjax._linear.tolerance import UNLIMITED, Answer, Tolerance, read_tolerance
from mgjax._models.checks import read_vector
from mgjax._models.dynamics import Dynamics
from mgjax._models.mrp import MRP, require_mrp
from mgjax._multigrid.hierarchy import Hierarchy, check_hierarchy
from mgjax._sparse.operators import Operator
from mgjax._sparse.sums import Pair


@pytree
class Solution:
    """A value, an occupancy or a distribution, with its certificate.

    Attributes:
        error_bound: a proved limit on max|value - truth|; for the other two, on Σ|value - truth|.
        state_bounds: [S], a proved limit on each state's error.
        converged: whether `error_bound` is at most rtol times the same norm of `value`, and each state's
            bound at most state_rtol times its own scale.
        num_cycles: the multigrid cycles or Krylov steps used; 0 for a direct solve.

    Examples:
        >>> solution = mg.evaluate(mg.MRP([[1]], [1], 0.5))
        >>> print(solution.value, solution.error_bound < 1e-6)
        [2.] True
    """

    value: jax.Array
    error_bound: jax.Array
    state_bounds: jax.Array
    converged: jax.Array
    num_cycles: jax.Array
    method_code: jax.Array

    @classmethod
    def of(cls, answer: Answer) -> "Solution":
        return cls(
            answer.value,
            answer.error_bound,
            answer.state_bounds,
            answer.converged,
            answer.count,
            answer.method,
        )

    @property
    def method(self) -> Any:
        """The name of the method that gave the answer, such as "multigrid". Read it outside `jit`."""
        return method_name(self.method_code)


def evaluate(
    mrp: MRP,
    hierarchy: Hierarchy | None = None,
    *,
    rtol: float = 1e-6,
    state_rtol: float | None = 1e-3,
    guess: Any = None,
    max_cycles: int | None = None,
    throw: bool = True,
) -> Solution:
    """The value v = r + γPv, with a proved error bound.

    It works under `jit`, `vmap` and any derivative, in the model's rewards, probabilities and discount.

    Args:
        hierarchy: from `build_hierarchy`. It only accelerates, and never changes the answer. A model of
            more than 4,096 states needs one if it is itself an argument of a jitted function.
        rtol: the largest error, relative to max|value|. Derivatives are solved to it too.
        state_rtol: the largest error in each state, relative to that state's scale: its value when every
            reward is replaced by its absolute value. None asks for `rtol` alone.
        guess: a value to start from.
        max_cycles: by default, it goes on for as long as it gains.
        throw: whether a failed solve raises, here or in a derivative. If not, `converged` is false
            and a failed derivative is NaN.

    Examples:
        >>> solution = evaluate(MRP([[0.6, 0.4], [0.4, 0.6]], [1, 0], 0.99))
        >>> print(f"{solution.value[0]:.3f}", solution.converged, solution.method)
        50.623 True dense LU
    """
    require_mrp(mrp)
    tolerance = read_tolerance(rtol, state_rtol, UNLIMITED if max_cycles is None else max_cycles)
    return _certified(mrp.dynamics, mrp.rewards, hierarchy, guess, tolerance, throw, transposed=False)


def occupancy(
    mrp: MRP,
    start: Any,
    hierarchy: Hierarchy | None = None,
    *,
    rtol: float = 1e-6,
    state_rtol: float | None = 1e-3,
    guess: Any = None,
    max_cycles: int | None = None,
    throw: bool = True,
) -> Solution:
    """Expected discounted visits from the distribution `start`: q = start + (γP)ᵀq, not normalised.

    The other arguments are those of `evaluate`, with `rtol` measured in the 1-norm.

    Args:
        mrp: a chain with S states.
        start: [S], the chance of starting in each state.

    Returns:
        A `Solution` whose value is q, [S].

    Examples:
        >>> print(mg.occupancy(mg.MRP([[0, 1], [0, 1]], [0, 0], 0.75), [1, 0]).value)
        [1. 3.]
    """
    require_mrp(mrp)
    start = Precise.of(read_vector(start, "start", mrp.num_states, finite=True))
    tolerance = read_tolerance(rtol, state_rtol, UNLIMITED if max_cycles is None else max_cycles)
    return _certified(mrp.dynamics, start, hierarchy, guess, tolerance, throw, transposed=True)


def _certified(
    dynamics: Dynamics,
    rhs: Precise,
    hierarchy: Hierarchy | None,
    guess: Any,
    tolerance: Tolerance,
    throw: bool,
    transposed: bool,
) -> Solution:
    if hierarchy is not None:
        check_hierarchy(hierarchy, dynamics.num_states)
    if guess is not None:
        guess = read_vector(guess, "guess", dynamics.num_states).astype(float_dtype())
    parameters = dynamics, rhs
    traced = is_traced((parameters, hierarchy, guess))
    if traced:
        dynamics, rhs, hierarchy, guess = detached((dynamics, rhs, hierarchy, guess))
    system = set_up(dynamics, hierarchy, tolerance.limit, throw, rhs, guess, tolerance)
    answer, culprit = system.solve(rhs, guess, tolerance, transposed)

    solution = put(Solution.of(answer), (dynamics, rhs))
    if traced:
        linearisation = Linearisation(
            Partial(_same, system),
            replaced(tolerance, state_rtol=None),
            solution.converged,
            transposed,
            throw,
        )
        equation = _occupancy_equation if transposed else _value_equation
        value = with_derivatives(
            equation, working(parameters), (solution.value, answer.remainder), linearisation
        )
        solution = replaced(solution, value=value)
    job = "occupancy" if transposed else "evaluate"
    return check_converged(solution, answer, tolerance, job, culprit) if throw else solution


def _same(system: System) -> System:
    return system


def _value_equation(
    parameters: tuple[Dynamics, jax.Array], value: Pair, closed: Any
) -> tuple[jax.Array, Operator]:
    operator, reward = parameters[0].operator(closed), parameters[1]
    return (reward if closed is None else jnp.where(closed, 0, reward)) - operator.by_differences(
        *value
    ), operator


def _occupancy_equation(
    parameters: tuple[Dynamics, jax.Array], visits: Pair, closed: Any
) -> tuple[jax.Array, Operator]:
    operator = parameters[0].operator(closed)
    return parameters[1] - operator.T @ visits[0], operator
