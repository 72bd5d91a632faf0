"""An endless chain, made solvable: each closed class is cut at one likely state, its pin.

I - P is singular. With the pins' rows replaced by those of I it is the matrix of a chain that ends, which
the shared solver proves results for. Its transpose counts the visits between two returns to a pin, and those
are in proportion to the stationary distribution.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from mgjax._graphs.reachability import closed_classes
from mgjax._jax.forms import largest_in_groups, namespace, ratio, sum_in_groups
from mgjax._jax.precise import Precise, exact
from mgjax._jax.programs import in_float64, on_host
from mgjax._jax.pytree import Leaf, is_traced, pytree, replaced
from mgjax._linear.derivatives import Linearisation, solve_linearised
from mgjax._linear.residual import ROUNDINGS
from mgjax._linear.solve import HostSystem, System, runs_on_host, set_up
from mgjax._linear.status import Status
from mgjax._linear.tolerance import MARGIN, UNLIMITED, Tolerance
from mgjax._models import checks
from mgjax._models.dynamics import Dynamics, Horizon
from mgjax._multigrid.hierarchy import Hierarchy
from mgjax._sparse.operators import Operator
from mgjax._sparse.sums import UNIT_ROUNDOFF

# The pins are the states most visited in about this many moves, by a solve of at most this many cycles.
SEARCH_MOVES, SEARCH_CYCLES = 1e7, 20
# On the host, pins found by SEARCH_SWEEPS sweeps are kept if the chain reaches them within LATE·S moves.
SEARCH_SWEEPS, LATE = 8, 300


def endless(dynamics: Dynamics, allowed: Any = True) -> Dynamics:
    """The same moves with no discount. It raises if a concrete model can end."""
    if not is_traced((dynamics.termination, allowed)):
        checks.require_endless((dynamics.termination.exact().T == 0) | ~np.asarray(allowed))
    return replaced(dynamics, **checks.read_discount(1, None, dynamics.num_states))


@pytree
class Classes:
    """The closed classes. If there is only one, the transient states count as its members too."""

    pins: Leaf  # [S] Booleans
    members: Leaf  # [S] Booleans
    recurrent: Leaf
    home: Leaf  # each member's pin; for the others, the state itself
    estimate: Leaf  # of each state's share of its class

    @property
    def several(self) -> Any:
        return self.pins.sum() > 1

    def total(self, numbers: Any) -> Any:
        """For each state, the sum over its class."""
        xp = namespace(numbers, self.home)
        if xp is np and not self.several:
            return np.full(numbers.size, numbers.sum())
        # A plain sum is the more accurate, so the first class gets one.
        first = self.home == self.pins.argmax()
        return xp.where(first, xp.where(first, numbers, 0).sum(), sum_in_groups(numbers, self.home))


class Shares(NamedTuple):
    """The stationary distribution of each class."""

    value: Leaf
    bounds: Leaf  # on each state's error
    class_bounds: Leaf  # for each state, on the sum of the errors in its class
    count: Leaf
    status: Leaf
    method: Leaf


@pytree
class Pinned:
    dynamics: Dynamics  # the original chain, not cut at the pins
    classes: Classes
    system: System

    @classmethod
    def of(
        cls, dynamics: Dynamics, hierarchy: Hierarchy | None, rescued: bool, *others: Any, late: float = LATE
    ) -> "Pinned":
        """Pin the chain, on the host or compiled, as suits it and the `others` it will be solved with."""
        if runs_on_host(hierarchy, dynamics, others):
            return on_host(cls.on_host, dynamics, hierarchy, late)
        arguments: Any = hierarchy, np.int32(UNLIMITED), rescued, *others
        rough = set_up(_leaking(dynamics, is_traced(dynamics)), *arguments)
        classes = in_float64(_solved_classes, dynamics, rough)
        return cls(dynamics, classes, set_up(_cut(dynamics, classes), *arguments))

    @classmethod
    def on_host(cls, dynamics: Dynamics, hierarchy: Hierarchy | None = None, late: float = LATE) -> "Pinned":
        """Pin the chain on the host. A few sweeps usually find good pins, which saves the rough solve."""
        operator = exact(dynamics).operator()
        moving, visits = np.where(operator.diagonal > 0, operator.diagonal, np.inf), np.ones(operator.size)
        for _ in range(SEARCH_SWEEPS):
            visits = 0.3 * visits + 0.7 * (operator.weights.T @ visits) / moving
        classes = _find_classes(operator, visits)
        system = HostSystem(_cut(dynamics, classes), hierarchy, UNLIMITED, True, reused=True)
        if system.status == Status.CONVERGED and not system.solver.ends_within(late * operator.size):
            better = _solved_classes(
                dynamics, HostSystem(_leaking(dynamics, False), hierarchy, UNLIMITED, True)
            )
            if not np.array_equal(better.pins, classes.pins):
                classes, system = (
                    better,
                    HostSystem(_cut(dynamics, better), hierarchy, UNLIMITED, True, reused=True),
                )
        return cls(dynamics, classes, system)

    def run(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """`function(self, *arguments)` in float64, in the form that the system was set up in."""
        return _run(not isinstance(self.system, HostSystem), function, self, *arguments)

    def shares(self, operator: Operator, tolerance: Tolerance) -> Shares:
        """Each class's stationary distribution, proved to the tolerance. Call it inside `run`."""
        classes, xp = self.classes, namespace(operator.diagonal)
        pins, estimate = classes.pins, classes.estimate.astype(np.float64)
        # The pins' visits are scaled so that all classes have about the same total of visits, and no pin has
        # fewer than 1.
        estimate = estimate / xp.where(pins, estimate, 1).min()
        leaving, count = xp.where(pins, estimate, 0), xp.maximum((pins & (operator.diagonal > 0)).sum(), 1)
        own = replaced(tolerance.share(0.4 / count, 0.4), as_stored=True)
        proof, unit, method, _ = self.system.prove(operator.weights.T @ leaving, estimate, own, True)
        visits = xp.where(pins, leaving, xp.where(classes.recurrent, unit * proof.value[0], 0))
        errors = xp.where(classes.recurrent & ~pins, unit * proof.bounds, 0)
        total, error = classes.total(visits), xp.minimum(classes.total(errors), unit * proof.bound)
        least = xp.where(total > error, (total - error) / MARGIN, 0)
        # Rounding each row of the model by ε moves a share by at most 2Sε (O'Cinneide, 1993).
        shares, rounding = ratio(visits, total), 2.0 * ROUNDINGS * (visits.size + 1) * UNIT_ROUNDOFF
        status = xp.where(operator.leak.max() > 0, Status.ENDS, proof.status)
        return Shares(
            shares,
            xp.where(classes.recurrent, (errors + shares * error) / least + rounding * shares, 0),
            xp.where(classes.members, 2 * error / least + rounding, 0),
            proof.count,
            status,
            xp.int32(method),
        )


def _run(compiles: bool, function: Callable[..., Any], *arguments: Any) -> Any:
    return in_float64(function, *arguments) if compiles else on_host(function, *arguments)


def _cut(dynamics: Dynamics, classes: Classes) -> Dynamics:
    """The chain that ends at the pins."""
    discount, complement = (Precise.of(part.astype(np.float32)) for part in (~classes.pins, classes.pins))
    return replaced(dynamics, discount=discount, complement=complement)


def _leaking(dynamics: Dynamics, compiles: bool) -> Dynamics:
    """The chain that ends after about `SEARCH_MOVES` moves."""
    return replaced(
        dynamics, complement=Precise.of(_run(compiles, _slight_leak, dynamics)), horizon=Horizon.LONG
    )


def _slight_leak(dynamics: Dynamics) -> Any:
    rate = exact(dynamics).operator().diagonal.mean()
    return (namespace(rate).where(rate > 1e-25, rate, 1) / SEARCH_MOVES).astype(np.float32)


def _solved_classes(dynamics: Dynamics, leaking: System) -> Classes:
    operator = exact(dynamics).operator()
    loose = Tolerance(np.float32(0.1), None, np.int32(SEARCH_CYCLES), np.dtype(np.float32))
    visits = leaking.prove(namespace(operator.diagonal).ones(operator.size), None, loose, True)[0].value[0]
    return _find_classes(operator, visits)


def _find_classes(operator: Operator, visits: Any) -> Classes:
    """The closed classes, each with a pin at its most visited state.

    A rarely visited pin would make the solves hard, or make them overflow.
    """
    xp, size = namespace(visits), operator.size
    visits = xp.where(visits < 1e200, xp.maximum(visits, 1e-100), 1e-100)
    recurrent, labels = closed_classes(replaced(operator, leak=xp.zeros(size)))
    states = xp.arange(size, dtype=np.int32)
    labels, visits = xp.where(recurrent, labels, size), xp.where(recurrent, visits, 0)
    likeliest = visits >= largest_in_groups(visits, labels)
    home = -largest_in_groups(xp.where(likeliest, -states, -size), labels)
    pins = recurrent & (home == states)
    single = pins.sum() == 1
    home = xp.where(single, pins.argmax(), xp.where(recurrent, home, states)).astype(np.int32)
    classes = Classes(pins, recurrent | single, recurrent, home, None)
    return replaced(classes, estimate=ratio(visits, classes.total(visits)).astype(np.float32))


@pytree
class Tangents:
    """The linear maps that derivatives are made of, in the dtype of JAX's mode."""

    classes: Classes
    system: System
    linearisation: Linearisation

    def solve(self, dynamics: Dynamics, rhs: jax.Array, transposed: bool = False) -> jax.Array:
        operator = dynamics.operator(self.classes.pins)
        return solve_linearised(operator, self.system, self.linearisation, rhs, transposed)

    def extend(self, dynamics: Dynamics, known: jax.Array, source: Any = 0.0) -> jax.Array:
        """The x that is `known` on the members, and solves x = source + Px on the other states."""
        members, several = self.classes.members, self.classes.several

        def solved() -> jax.Array:
            rhs = jnp.where(self.classes.pins, known, jnp.where(members, 0, source))
            return jnp.where(members, known, self.solve(dynamics, rhs))

        if is_traced(several):
            return jax.lax.cond(several, solved, lambda: known)
        return solved() if several else known

    def of_shares(self, dynamics: Dynamics, change: Dynamics, shares: jax.Array) -> jax.Array:
        """dπ, from dπᵀ(I - P) = πᵀdP and Σ dπ = 0."""
        inflow = jax.jvp(lambda moved: -(moved.operator().T @ shares), (dynamics,), (change,))[1]
        kept = self.classes.members & ~self.classes.pins
        visits = jnp.where(kept, self.solve(dynamics, jnp.where(kept, inflow, 0), True), 0)
        return visits - shares * self.classes.total(visits)


def tangents_of(pinned: Pinned, tolerance: Tolerance, converged: Any, throw: bool) -> Tangents:
    own = Linearisation(None, replaced(tolerance, state_rtol=None), converged, False, throw)
    return Tangents(pinned.classes, pinned.system, own)
