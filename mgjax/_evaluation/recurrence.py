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
from mgjax._linear.solve import HostSystem, System
from mgjax._linear.status import Status
from mgjax._linear.tolerance import MARGIN, UNLIMITED, Tolerance
from mgjax._models import checks
from mgjax._models.dynamics import Dynamics, Horizon
from mgjax._sparse.operators import Operator
from mgjax._sparse.sums import UNIT_ROUNDOFF

# The pins are the states most visited in about this many moves.
SEARCH_MOVES = 1e7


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
    dynamics: Dynamics  # with no pin
    classes: Classes
    system: System

    @classmethod
    def of(cls, dynamics: Dynamics, set_up: Callable[[Dynamics], System]) -> "Pinned":
        """A rough solve chooses the pins, since a rare one would make the others hard or overflow."""
        complement = Precise.of(_run(is_traced(dynamics), _slight_leak, dynamics))
        rough = set_up(replaced(dynamics, complement=complement, horizon=Horizon.LONG))
        compiles = not isinstance(rough, HostSystem)
        classes = _run(compiles, _find_classes, dynamics, rough)
        pins = Precise.of(classes.pins.astype(np.float32))
        unpinned = Precise.of((~classes.pins).astype(np.float32))
        return cls(dynamics, classes, set_up(replaced(dynamics, discount=unpinned, complement=pins)))

    def run(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """`function(self, *arguments)` in float64, in the form that the system was set up in."""
        return _run(not isinstance(self.system, HostSystem), function, self, *arguments)

    def shares(self, operator: Operator, tolerance: Tolerance) -> Shares:
        """Inside `run`. Each class's error is proved under the tolerance."""
        classes, xp = self.classes, namespace(operator.diagonal)
        pins, estimate = classes.pins, classes.estimate.astype(np.float64)
        # Each pin is left as often as its share suggests, so that all classes' visits add up to about 1.
        leaving, count = xp.where(pins, estimate, 0), xp.maximum((pins & (operator.diagonal > 0)).sum(), 1)
        own = tolerance.share(0.4 / count, 0.4)
        proof, unit, method, _ = self.system.prove(operator.weights.T @ leaving, estimate, own, True)
        visits = xp.where(pins, leaving, xp.where(classes.recurrent, unit * proof.value[0], 0))
        errors = xp.where(classes.recurrent & ~pins, unit * proof.bounds, 0)
        total, error = classes.total(visits), xp.minimum(classes.total(errors), unit * proof.bound)
        least = xp.where(total > error, (total - error) / MARGIN, 0)
        shares, rounding = ratio(visits, total), (2 * ROUNDINGS + visits.size) * UNIT_ROUNDOFF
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


def _slight_leak(dynamics: Dynamics) -> Any:
    rate = exact(dynamics).operator().diagonal.mean()
    return (namespace(rate).where(rate > 1e-25, rate, 1) / SEARCH_MOVES).astype(np.float32)


def _find_classes(dynamics: Dynamics, rough: System) -> Classes:
    operator = exact(dynamics).operator()
    xp, size = namespace(operator.diagonal), operator.size
    loose = Tolerance(np.float32(0.1), None, np.int32(UNLIMITED), np.dtype(np.float32))
    visits = xp.fmax(rough.prove(xp.ones(size), None, loose, True)[0].value[0], 1e-300)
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
