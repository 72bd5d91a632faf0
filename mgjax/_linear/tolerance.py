"""The accuracy that a caller asks for, and the answer rounded to the caller's dtype."""

from typing import Any, NamedTuple

import numpy as np
from jax import lax

from mgjax._jax.forms import bits_as, largest, namespace, ratio
from mgjax._jax.programs import float_dtype
from mgjax._jax.pytree import Leaf, is_traced, pytree, static
from mgjax._linear.refinement import norm
from mgjax._linear.status import Status
from mgjax._sparse.sums import Pair, power_of_two_above

# Covers the rounding in evaluating a bound itself.
MARGIN = 1 + 1e-6
# Solves work in units in which the largest reward is about this, so that tiny values do not underflow.
HEADROOM = 2.0**300
# In a solve's units, anything smaller than this counts as zero.
NEGLIGIBLE = 2.0**-900
# A solve that stops gaining ends long before this many cycles.
UNLIMITED = 2**30


@pytree
class Tolerance:
    rtol: Leaf
    state_rtol: Leaf | None
    limit: Leaf  # on cycles or iterations
    dtype: np.dtype = static()  # of the answer
    as_stored: bool = static(default=False)  # see `residual`

    def before_rounding(self, relative: Any) -> Any:
        """What is left of a relative tolerance once rounding the answer to its dtype is paid for."""
        eps = float(np.finfo(self.dtype).eps)
        return namespace(relative).maximum(relative.astype(np.float64) / MARGIN**5 - 0.51 * eps, 0.01 * eps)

    def share(self, of_rtol: Any, of_state_rtol: float) -> "Tolerance":
        """A share of this tolerance, for a part of a job whose own result is not rounded."""

        def part(relative: Any, share: Any) -> Any:
            return share * self.before_rounding(relative) + 0.51 * float(np.finfo(self.dtype).eps)

        own = None if self.state_rtol is None else part(self.state_rtol, of_state_rtol)
        return Tolerance(part(self.rtol, of_rtol), own, self.limit, self.dtype)

    def for_each_state(self, share: float) -> "Tolerance":
        """A share of `rtol`, asked of each state. A few small states are then as accurate as the norm."""
        own = self.share(share, share).rtol
        return Tolerance(own, own, self.limit, self.dtype)

    def of_rough_solve(self, rtol: Any) -> "Tolerance":
        """The tolerance for a correction in float64, which is judged by the residual that it leaves."""
        return Tolerance(namespace(rtol).maximum(rtol, 1e-9), None, self.limit, np.dtype(np.float64))

    def least_scale(self, unit: Any) -> Any:
        """The dtype's least normal number in a solve's units. Smaller states count as this large."""
        return namespace(unit).maximum(float(np.finfo(self.dtype).tiny) / unit, NEGLIGIBLE)

    def holds_in_each_state(self, bounds: Any, scale: Any, unit: Any) -> Any:
        if self.state_rtol is None:
            return np.True_
        least = namespace(scale).maximum(scale, self.least_scale(unit))
        return (bounds <= self.before_rounding(self.state_rtol) * least).all()


def read_tolerance(rtol: Any, state_rtol: Any, limit: Any) -> Tolerance:
    dtype = float_dtype()

    def read(number: Any, name: str) -> Any:
        if is_traced(number):
            return lax.stop_gradient(number).astype(dtype)
        if not number > 0:
            raise ValueError(f"{name} must be positive, not {number}.")
        return dtype.type(number)

    if not is_traced(limit):
        if not 0 <= limit < 2**31:
            raise ValueError(f"The limit on cycles or iterations must lie in [0, 2**31), not {limit}.")
        limit = np.int32(limit)
    return Tolerance(
        read(rtol, "rtol"), None if state_rtol is None else read(state_rtol, "state_rtol"), limit, dtype
    )


def unit_for(largest_reward: Any) -> Any:
    """A power of two to divide the rewards by."""
    return namespace(largest_reward).maximum(power_of_two_above(largest_reward) / HEADROOM, 2.0**-1000)


class Proof(NamedTuple):
    """A solution in a solve's own units."""

    value: Pair
    bound: Leaf  # on the error in norm
    bounds: Leaf  # on each state's error
    scale: Leaf  # a lower limit on each state's value when every reward is replaced by its absolute value
    count: Leaf  # of cycles or iterations
    status: Leaf


class Answer(NamedTuple):
    """A solution in the caller's dtype, and its certificate."""

    value: Leaf
    remainder: Leaf  # what rounding took from `value`
    error_bound: Leaf
    state_bounds: Leaf
    converged: Leaf
    count: Leaf
    method: Leaf
    status: Leaf
    shortfall: Leaf  # how many times too large the bound is, in norm and in the worst state


def round_answer(
    proof: Proof, unit: Any, tolerance: Tolerance, method: Any, transposed: bool = False
) -> Answer:
    """The value in the caller's dtype, with bounds that count that rounding and are themselves rounded up."""
    (high, low), dtype, xp = proof.value, tolerance.dtype, namespace(proof.value)
    value, stored = _rounded(high, unit, dtype)
    remainder = high - value + low
    # A state that is worth -inf has no error, and sets no scale.
    finite = high != -np.inf
    size, lost = norm(xp.where(finite, value, 0), transposed), xp.where(finite, abs(remainder), 0)
    bounds = MARGIN * (proof.bounds + lost)
    bound = xp.minimum(MARGIN * (proof.bound + norm(lost, transposed)), norm(bounds, transposed))
    bound = xp.where(bound >= 0, bound, np.inf)
    bounds = xp.where(bounds <= bound, bounds, bound)

    in_norm = xp.where(bound > 0, MARGIN * bound / (tolerance.rtol.astype(np.float64) * size), 0)
    in_states = 0 * in_norm
    if tolerance.state_rtol is not None:
        least = xp.maximum(proof.scale, tolerance.least_scale(unit))
        in_states = largest(MARGIN * bounds / least) / tolerance.state_rtol.astype(np.float64)
    converged = (in_norm <= 1) & (in_states <= 1)
    in_range = (norm(xp.where(finite, high, 0), False) * unit <= float(np.finfo(dtype).max)) & (
        (size > 0) | (bound == 0)
    )
    status = xp.where(
        proof.status != Status.CONVERGED, proof.status, xp.where(in_range, Status.PRECISION, Status.RANGE)
    )
    return Answer(
        stored,
        xp.where(finite, remainder * unit, 0).astype(dtype),
        _rounded(bound, unit, dtype, up=True)[1],
        _rounded(bounds, unit, dtype, up=True)[1],
        converged,
        xp.asarray(proof.count, np.int32),
        xp.asarray(method, np.int32),
        xp.where(converged, Status.CONVERGED, status),
        xp.stack([in_norm, in_states]).astype(dtype),
    )


def _rounded(number: Any, unit: Any, dtype: np.dtype, up: bool = False) -> tuple[Any, Any]:
    """number·unit rounded to `dtype`, returned both in the solve's units and in that dtype.

    With `up` it is rounded upwards, and `number` must not be negative.
    """
    xp, limits = namespace(number), np.finfo(dtype)
    number = number * (1 + 2 * float(limits.eps)) if up else number
    if xp is np:
        stored = (number * unit).astype(dtype)
        if up and (short := stored / unit < number).any():
            stored = np.where(short, np.nextafter(stored, dtype.type(np.inf)), stored)
        return stored / unit, stored
    # XLA flushes subnormal results to zero, so those are built from their bits.
    least, integers = float(limits.tiny) / unit, np.dtype(f"int{limits.bits}")
    steps = (xp.ceil if up else xp.rint)(xp.minimum(ratio(abs(number), least), 1) * 2.0**limits.nmant)
    bits = xp.maximum(steps, 1.0 * up * (number > 0)).astype(integers) | xp.where(
        number < 0, np.iinfo(integers).min, 0
    ).astype(integers)
    normal = lax.reduce_precision(number * unit, limits.nexp, limits.nmant)
    small = abs(number) < least
    stored = bits_as(xp.where(small, bits, bits_as(normal.astype(dtype), integers)), dtype)
    return xp.where(small, xp.sign(number) * steps * 2.0**-limits.nmant * least, normal / unit), stored
