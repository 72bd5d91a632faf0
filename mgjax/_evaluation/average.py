"""The average reward of a chain: its gain and its bias (Puterman, 1994, chapter 8)."""

from typing import Any

import jax
import jax.numpy as jnp

from mgjax._evaluation.poisson import solve_average
from mgjax._evaluation.recurrence import Pinned, Tangents, endless, tangents_of
from mgjax._jax.precise import Precise, working
from mgjax._jax.programs import detached, put
from mgjax._jax.pytree import is_traced, pytree, replaced
from mgjax._linear.failures import check_converged
from mgjax._linear.status import method_name
from mgjax._linear.tolerance import (
    UNLIMITED,
    Answer,
    Tolerance,
    read_tolerance,
    round_answer,
)
from mgjax._models.dynamics import Dynamics
from mgjax._models.mrp import MRP, require_mrp
from mgjax._multigrid.hierarchy import Hierarchy, check_hierarchy


@pytree
class AverageReward:
    """A gain and a bias with their certificate.

    Attributes:
        gain: [S], the long-run reward a step from each state.
        bias: [S], the total reward in excess of the gain. Its stationary mean in each closed class is 0.
        error_bound: a proved limit on the error in any entry of `gain` or `bias`.
        gain_bound: the same for `gain` alone, which is often far smaller.
        converged: whether `error_bound` is at most rtol times the largest entry of either, and each closed
            class's gain is within state_rtol of its mean absolute reward.

    Examples:
        >>> print(mg.evaluate_average(mg.MRP([[1]], [3], 1)).gain)
        [3.]
    """

    gain: jax.Array
    bias: jax.Array
    error_bound: jax.Array
    gain_bound: jax.Array
    converged: jax.Array
    method_code: jax.Array

    @property
    def method(self) -> Any:
        """The method that solved the chain, such as "multigrid". Read it outside `jit`."""
        return method_name(self.method_code)


def evaluate_average(
    mrp: MRP,
    hierarchy: Hierarchy | None = None,
    *,
    rtol: float = 1e-6,
    state_rtol: float | None = 1e-3,
    throw: bool = True,
) -> AverageReward:
    """The gain g = Pg and the bias h = r - g + Ph of a chain that never ends, with a proved bound.

    It takes no notice of the discount, and works under `jit`, `vmap` and any derivative. The chain may be
    periodic, and have transient states and several closed classes. The arguments are those of `evaluate`.

    Examples:
        >>> result = evaluate_average(MRP([[0, 1], [1, 0]], [3, 1], 1))
        >>> print(result.gain, result.bias)
        [2. 2.] [ 0.5 -0.5]
    """
    require_mrp(mrp)
    if hierarchy is not None:
        check_hierarchy(hierarchy, mrp.num_states)
    given, tolerance = (endless(mrp.dynamics), mrp.rewards), read_tolerance(rtol, state_rtol, UNLIMITED)
    dynamics, reward, hierarchy = detached((*given, hierarchy))
    pinned = Pinned.of(dynamics, hierarchy, throw, reward, tolerance)
    answer, parts = pinned.run(_rounded, reward, tolerance)
    shares, gain, bias, gain_bound = put(parts, (dynamics, reward))
    if is_traced(given):
        tangents = tangents_of(pinned, tolerance, answer.converged, throw)
        _, gain, bias = _with_derivatives(
            working(given), (shares, gain, bias), answer.remainder[mrp.num_states :], tangents
        )
    result = put(
        AverageReward(gain, bias, answer.error_bound, gain_bound, answer.converged, answer.method),
        (dynamics, reward),
    )
    return check_converged(result, answer, tolerance, "evaluate_average") if throw else result


def _rounded(pinned: Pinned, reward: Precise, tolerance: Tolerance) -> tuple[Answer, Any]:
    """The answer for the gain and the bias joined in one vector, and its separate parts."""
    proof, unit, shares = solve_average(pinned, reward, tolerance)
    answer, size = round_answer(proof, unit, tolerance, shares.method), shares.value.size
    parts = answer.value[:size], answer.value[size:], answer.state_bounds[:size].max()
    return answer, (shares.value.astype(tolerance.dtype), *parts)


@jax.custom_jvp
def _with_derivatives(
    model: tuple[Dynamics, jax.Array], known: Any, remainder: jax.Array, tangents: Tangents
) -> Any:
    """The distribution, the gain and the bias, as differentiable functions of the model."""
    return known


@_with_derivatives.defjvp
def _(primals: Any, changes: Any) -> Any:
    """dg and dh are the gain and the bias of the reward dr + dP·h. In a closed class, dg needs no solve."""
    (model, _, remainder, tangents), known = primals, _with_derivatives(*primals)
    (shares, gain, bias), classes, dynamics = known, tangents.classes, model[0]

    def residuals(model: Any) -> tuple[jax.Array, jax.Array]:
        operator = model[0].operator()
        operator = replaced(operator, leak=jnp.zeros_like(operator.leak))
        return model[1] - operator.by_differences(bias, remainder), -operator.by_differences(gain)

    paid, drift = jax.jvp(residuals, (model,), changes[:1])[1]
    of_gain = tangents.extend(dynamics, classes.total(shares * paid), drift)
    of_bias = tangents.solve(dynamics, jnp.where(classes.pins, 0, paid - of_gain))
    # The solve sums the rounding error of dg over every step to a pin. The pins' own equations, which the
    # solve left out, show how large that error is, so a second solve removes it.
    image = jax.jvp(dynamics.operator().by_differences, (bias,), (of_bias,))[1]  # in a form that transposes
    missed = jnp.where(classes.pins, shares * (paid - of_gain - image), 0)
    of_bias -= tangents.solve(dynamics, jnp.where(classes.pins, 0, missed[classes.home]))
    of_shares = tangents.of_shares(dynamics, changes[0][0], shares)
    of_bias -= tangents.extend(dynamics, classes.total(shares * of_bias + of_shares * bias))
    return known, (of_shares, of_gain, of_bias)
