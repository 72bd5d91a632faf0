"""One certified linear solve, on the host or compiled: float64 inside, the caller's dtype outside."""

from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from mgjax._graphs.reachability import closed_states, leading_to
from mgjax._jax.forms import largest, namespace, select
from mgjax._jax.precise import Precise, exact
from mgjax._jax.programs import Bits, in_float64, on_host, redo_on_host, suits_host
from mgjax._jax.pytree import Leaf, is_traced, pytree, replaced, static
from mgjax._linear.bounds import Sensitivity, measure_sensitivity, prove
from mgjax._linear.choice import Experience, Structure, candidates
from mgjax._linear.device import Recipe
from mgjax._linear.elimination import prove_by_elimination
from mgjax._linear.solvers import Solver
from mgjax._linear.status import Method, Status
from mgjax._linear.tolerance import Answer, Proof, Tolerance, round_answer, unit_for
from mgjax._models.dynamics import TOO_COARSE, Dynamics, Horizon
from mgjax._multigrid.hierarchy import Hierarchy
from mgjax._multigrid.smoothers import FineRelaxation, Jacobi
from mgjax._sparse.host import HostMatrix
from mgjax._sparse.operators import Operator

# Elimination's own bound is at least this much for each state, so it cannot help a tighter tolerance.
_ELIMINATION_ERROR = 1e-14

# A proof, its unit, the method, and the first state with no finite answer.
Proved = tuple[Proof, Any, Any, Any]


def runs_on_host(hierarchy: Hierarchy | None, *arrays: Any) -> bool:
    """Whether to solve on the host.

    The hierarchies of Ziv (2004), and smoothers other than these two, have only a compiled form.
    """
    plain = hierarchy is None or (
        hierarchy.follows
        and all(isinstance(level.relax, Jacobi | FineRelaxation) for level in hierarchy.levels)
    )
    return plain and suits_host((hierarchy, arrays))


def set_up(
    dynamics: Dynamics, hierarchy: Hierarchy | None, limit: Any, rescued: bool, *others: Any
) -> "System":
    """The system of a chain, in the form that suits it and the `others` that it will be solved with.

    Nothing given may carry a derivative.
    """
    if runs_on_host(hierarchy, dynamics, limit, others):
        return HostSystem(dynamics, hierarchy, limit, rescued)
    recipe = Recipe.choose(dynamics, hierarchy, rescued)
    return CompiledSystem(dynamics, recipe, *in_float64(_set_up_compiled, dynamics, recipe, limit))


def check_model(dynamics: Dynamics, operator: Operator) -> Any:
    """A status: whether the numbers of a model that was traced are valid."""
    xp = namespace(operator.diagonal)
    fault = xp.where((dynamics.complement == TOO_COARSE).any(), Status.COARSE_DISCOUNT, Status.INVALID)
    return xp.where(operator.is_valid(), Status.CONVERGED, fault)


def _pose(
    operator: Operator, closed: Any, status: Any, rhs: Any, transposed: bool
) -> tuple[Any, Any, Any, Any]:
    """The right-hand side in a solve's units, the unit, a status, and a state with no finite answer."""
    xp, size = namespace(rhs), largest(abs(rhs))
    status = xp.where((status == Status.CONVERGED) & ~xp.isfinite(size), Status.NOT_FINITE, status)
    culprit = xp.int32(0)
    if closed is not None:
        endless = closed & (
            leading_to(operator.weights.T, (rhs != 0) & closed.any()) if transposed else rhs != 0
        )
        status, culprit = (
            xp.where((status == Status.CONVERGED) & endless.any(), Status.ENDLESS, status),
            endless.argmax(),
        )
    unit = unit_for(size)
    return rhs / unit, unit, status, xp.asarray(culprit, np.int32)


def _is_beyond_solver(status: Any) -> Any:
    return (status == Status.STALLED) | (status == Status.ROUNDING)


class HostSolver:
    """The solvers of one operator on the host. Each takes over where the one before it has stalled."""

    def __init__(
        self,
        operator: Operator,
        hierarchy: Hierarchy | None = None,
        like: Experience | None = None,
        reused: bool = False,
    ) -> None:
        self.operator, self._structure = operator, Structure(operator, reused)
        self._remaining, self._given = candidates(self._structure, hierarchy, like), hierarchy is not None
        self.current: Solver | None = None
        self._like = like
        self._sensitivity: Sensitivity | None = None  # of the last solve, if that succeeded

    def retire(self) -> Experience | None:
        """Free this solver's memory before the next chain's solver is made, and return its experience.

        Afterwards, only this method may be called.
        """
        experience = self._like if self.current is None else Experience.of(self.current)
        vars(self).clear()
        self.current, self._like = None, experience
        return experience

    def __iter__(self) -> Iterator[Solver]:
        """Yield the solver that was tried last, and then those not yet tried."""
        if self.current is not None:
            yield self.current
        for self.current in self._remaining:  # noqa: B020
            yield self.current

    def ends_within(self, moves: float) -> bool:
        """Whether the first solver shows, in a few cycles, that the chain ends within `moves` moves.

        The sensitivity that it measures is kept for later solves.
        """
        own = measure_sensitivity(self.operator, next(iter(self)), Horizon.UNBOUNDED, 60)
        self._sensitivity = own._replace(cycles=np.int32(0)) if own.status == Status.CONVERGED else None
        return bool(self._sensitivity and np.min(own.forward * self.operator.diagonal) <= moves)

    def prove(
        self, rhs: Any, guess: Any, unit: Any, tolerance: Tolerance, transposed: bool
    ) -> tuple[Proof, Method]:
        operator, best, spent = self.operator, None, np.int32(0)
        for solver in self:
            if solver.method == Method.ELIMINATION:
                factors = (solver.transpose() if transposed else solver).factors  # type: ignore[attr-defined]
                proof = prove_by_elimination(operator, factors, rhs)._replace(count=spent)
                answer = round_answer(proof, unit, tolerance, 0, transposed)
                if answer.status == Status.PRECISION and best is not None:
                    proof = proof._replace(status=Status.ROUNDING)
                return (
                    (proof, solver.method)
                    if best is None or answer.converged or proof.bound < best[0].bound
                    else best
                )
            sensitivity = self._sensitivity or measure_sensitivity(
                operator, solver, Horizon.UNBOUNDED, tolerance.limit - spent
            )
            sensitivity = sensitivity._replace(cycles=sensitivity.cycles + spent)
            hands_over = (
                self._structure.prefers_lu if solver.method == Method.MULTIGRID and not self._given else None
            )
            proof = prove(
                operator,
                solver.transpose() if transposed else solver,
                sensitivity,
                rhs,
                guess,
                unit,
                tolerance,
                hands_over,
            )
            best, spent = (proof, solver.method), proof.count
            self._sensitivity = (
                sensitivity._replace(cycles=np.int32(0)) if proof.status == Status.CONVERGED else None
            )
            hopeless = proof.status == Status.ROUNDING and tolerance.rtol < _ELIMINATION_ERROR * rhs.size
            if hopeless or not _is_beyond_solver(proof.status):
                break
            # A guess that is wrong by more than its size is worse than none.
            guess = proof.value[0] if proof.bound < abs(proof.value[0]).sum() else guess
        assert best is not None
        return best


@jax.tree_util.register_static
class HostSystem:
    """I - γP of a concrete chain on a CPU."""

    def __init__(
        self, dynamics: Dynamics, hierarchy: Hierarchy | None, limit: Any, rescued: bool, reused: bool = False
    ) -> None:
        self._arguments, self.dynamics = (dynamics, hierarchy, limit, rescued), dynamics
        numbers = exact(dynamics)
        operator = on_host(numbers.operator)
        self.status, self.closed = check_model(numbers, operator), None
        if dynamics.horizon == Horizon.UNBOUNDED and self.status == Status.CONVERGED:
            closed = closed_states(operator)
            if closed.any():
                operator, self.closed = numbers.operator(closed), closed
        self.solver = HostSolver(operator, hierarchy, reused=reused)

    def solve(
        self, rhs: Precise, guess: Any, tolerance: Tolerance, transposed: bool, strict: bool = True
    ) -> tuple[Answer, Any]:
        """The answer, and the first state with no finite answer.

        Unless `strict`, closed states count as ending.
        """
        if is_traced((rhs, guess, tolerance)):
            return set_up(*self._arguments, rhs).solve(rhs, guess, tolerance, transposed, strict)
        guess = None if guess is None else np.asarray(guess, np.float64)
        return on_host(
            self._solve, rhs.exact(), guess, jax.tree.map(np.asarray, tolerance), transposed, strict
        )

    def _solve(
        self, rhs: Any, guess: Any, tolerance: Tolerance, transposed: bool, strict: bool
    ) -> tuple[Answer, Any]:
        proof, unit, method, culprit = self.prove(rhs, guess, tolerance, transposed, strict)
        return round_answer(proof, unit, tolerance, method, transposed), culprit

    def prove(
        self, rhs: Any, guess: Any, tolerance: Tolerance, transposed: bool, strict: bool = False
    ) -> Proved:
        """`solve` without its rounding, for NumPy arrays in float64."""
        rhs, unit, status, culprit = _pose(
            self.solver.operator, self.closed if strict else None, self.status, rhs, transposed
        )
        if status != Status.CONVERGED:
            zeros = np.zeros(rhs.size)
            proof, method = Proof((zeros, zeros), np.inf, zeros + np.inf, zeros, 0, status), Method.DENSE_LU
        else:
            proof, method = self.solver.prove(
                rhs, None if guess is None else guess / unit, unit, tolerance, transposed
            )
        return proof, unit, method, culprit


@pytree
class _Options:
    transposed: bool = static()
    strict: bool = static()


@pytree
class CompiledSystem:
    """I - γP of any chain, with a solver that has been set up on the device."""

    dynamics: Dynamics
    recipe: Recipe
    closed: Leaf | None
    prepared: Bits  # the solver's numbers, and the sensitivity

    def solve(
        self, rhs: Precise, guess: Any, tolerance: Tolerance, transposed: bool, strict: bool = True
    ) -> tuple[Answer, Any]:
        options, iterative = _Options(transposed, strict), self.recipe.hierarchy is not None
        return in_float64(_solve_compiled, self, rhs, guess, tolerance, options, in_parts=iterative)

    def prove(
        self, rhs: Any, guess: Any, tolerance: Tolerance, transposed: bool, strict: bool = False
    ) -> Proved:
        """`solve` without its rounding, inside `in_float64`."""
        return _prove_compiled(self, rhs, guess, tolerance, _Options(transposed, strict))


System = HostSystem | CompiledSystem


def _set_up_compiled(dynamics: Dynamics, recipe: Recipe, limit: Any) -> tuple[Any, Bits]:
    dynamics = exact(dynamics)
    closed = closed_states(dynamics.operator()) if dynamics.horizon == Horizon.UNBOUNDED else None
    operator = dynamics.operator(closed)
    numbers, status = recipe.set_up(operator), check_model(dynamics, operator)
    limit = jax.numpy.where(status == Status.CONVERGED, limit, 0)
    sensitivity = measure_sensitivity(operator, recipe.solver(operator, numbers), dynamics.horizon, limit)
    return closed, Bits.of((numbers, sensitivity, status))


def _solve_compiled(
    system: CompiledSystem, rhs: Precise, guess: Any, tolerance: Tolerance, options: _Options
) -> Any:
    proof, unit, method, culprit = _prove_compiled(system, rhs.exact(), guess, tolerance, options)
    return round_answer(proof, unit, tolerance, method, options.transposed), culprit


def _prove_compiled(
    system: CompiledSystem, rhs: Any, guess: Any, tolerance: Tolerance, options: _Options
) -> Proved:
    operator, transposed = exact(system.dynamics).operator(system.closed), options.transposed
    numbers, sensitivity, status = system.prepared.restored()
    solver = system.recipe.solver(operator, numbers)
    rhs, unit, status, culprit = _pose(
        operator, system.closed if options.strict else None, status, rhs, transposed
    )
    sensitivity = sensitivity._replace(status=select(status == Status.CONVERGED, sensitivity.status, status))
    guess = None if guess is None else guess.astype(np.float64) / unit
    proof = prove(
        operator, solver.transpose() if transposed else solver, sensitivity, rhs, guess, unit, tolerance
    )
    outcome = proof, jax.numpy.int32(solver.method)
    if system.recipe.rescued:
        arguments = (
            operator,
            rhs,
            unit,
            replaced(tolerance, limit=tolerance.limit - proof.count),
            proof.count,
            options,
        )
        outcome = redo_on_host(_is_beyond_solver(proof.status), _rescue, arguments, outcome)
    return outcome[0], unit, outcome[1], culprit


def to_host(operator: Operator) -> Operator:
    return replaced(operator, weights=HostMatrix(operator.weights.to_scipy()))


def _rescue(
    operator: Operator, rhs: Any, unit: Any, tolerance: Tolerance, spent: Any, options: _Options
) -> Any:
    proof, method = HostSolver(to_host(operator)).prove(rhs, None, unit, tolerance, options.transposed)
    return proof._replace(count=proof.count + spent), method
