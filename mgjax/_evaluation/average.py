"""The average reward of a chain: its gain g and its bias h, which solve g = Pg and g + h = r + Ph.

The proof is from the residual e = r - g + Ph - h. A class's true gain is g + πᵀe, since πᵀ(Ph - h) = 0. The
bias is then off by at most the time to reach a pin, times the errors in e and g (Puterman, 1994, chapter 8).
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from mgjax._evaluation.recurrence import Classes, Pinned, Shares, Tangents, endless, tangents_of
from mgjax._jax.forms import Stage, in_stages, largest, namespace, repeat, when, while_loop
from mgjax._jax.precise import Precise, exact, working
from mgjax._jax.programs import detached, put
from mgjax._jax.pytree import Leaf, is_traced, pytree, replaced
from mgjax._linear.failures import check_converged
from mgjax._linear.residual import ROUNDINGS, residual
from mgjax._linear.status import Status, method_name
from mgjax._linear.tolerance import (
    MARGIN,
    UNLIMITED,
    Answer,
    Proof,
    Tolerance,
    read_tolerance,
    round_answer,
    unit_for,
)
from mgjax._models.dynamics import Dynamics
from mgjax._models.mrp import MRP, require_mrp
from mgjax._multigrid.hierarchy import Hierarchy, check_hierarchy
from mgjax._sparse.operators import Operator
from mgjax._sparse.sums import UNIT_ROUNDOFF, Pair, add_to_pair

# Refinement gives up after this many rounds. Two or three usually do.
MAX_ROUNDS = 12
# A gain under this share of the largest reward comes from rare states, whose shares must each be proved.
RARE = 1e-5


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
    """The gain and the bias of a chain that never ends, with a proved bound.

    It takes no notice of the discount, and works under `jit`, `vmap` and any derivative. The chain may be
    periodic, and have transient states and several closed classes. The arguments are those of `evaluate`.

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
    """The answer for the gain and the bias end to end, and its parts."""
    proof, unit, shares = solve_average(pinned, reward, tolerance)
    answer, size = round_answer(proof, unit, tolerance, shares.method), shares.value.size
    parts = answer.value[:size], answer.value[size:], answer.state_bounds[:size].max()
    return answer, (shares.value.astype(tolerance.dtype), *parts)


class _State(NamedTuple):
    gain: Leaf
    bias: Pair
    excess: Leaf  # r - g + Ph - h
    drift: Leaf  # Pg - g
    times: Leaf  # limits on the steps to reach a pin, and to enter a class
    errors: Leaf  # limits on those of a class's gain, of any gain, and of the bias
    rounds: Leaf
    first_bound: Leaf  # of the first solve for the bias, until there is a second


def solve_average(pinned: Pinned, reward: Any, tolerance: Tolerance) -> tuple[Proof, Any, Shares]:
    """Inside `Pinned.run`: the proof for the gain and the bias end to end, its unit, and the distribution."""
    operator, classes, reward = exact(pinned.dynamics).operator(), pinned.classes, exact(reward)
    xp, unit = namespace(operator.diagonal), unit_for(largest(abs(reward)))
    reward, zeros = reward / unit, xp.zeros(operator.size)
    shares = _shares_for(pinned, operator, reward, tolerance)
    scale = classes.total(xp.maximum(shares.value - shares.bounds, 0) * abs(reward))
    status = xp.where(xp.isfinite(reward.sum()), shares.status, Status.INVALID)
    wanted = 0.95 * tolerance.before_rounding(tolerance.rtol)

    def shortfall(state: _State) -> Any:
        """How many times too large the bias's bound is, apart from what the distribution adds to it."""
        size = xp.maximum(abs(state.bias[0]).max(), abs(state.gain).max())
        return xp.where(state.errors[2] > 0, state.errors[2] / (0.5 * wanted * size), 0)

    def work(state: _State, task: Any) -> Any:
        proof, own_unit, *_ = pinned.system.prove(task[0], None, tolerance.of_rough_solve(task[1]), False)
        return own_unit * proof.value[0], own_unit * proof.bound

    def time_stage(place: int, needed: Any, counted: Any) -> Stage:
        def record(state: _State, _: Any, result: Any) -> _State:
            times = xp.where(xp.arange(2) == place, result[0].max() + result[1], state.times)
            return state._replace(times=times)

        return Stage(
            lambda state: (state.rounds == 0) & needed, lambda _: (1.0 * counted, xp.float64(0.2)), record
        )

    def rough(state: _State) -> Any:
        return xp.where(state.rounds == 0, 0.1 * wanted, xp.fmin(0.1 / shortfall(state), 0.01))

    stages = [
        time_stage(0, True, ~classes.pins + zeros),
        time_stage(1, ~classes.members.all(), ~classes.members + zeros),
        Stage(
            lambda state: (state.drift != 0).any(),
            lambda state: (state.drift, 1e-3 * rough(state)),
            lambda state, _, result: state._replace(
                gain=state.gain + (step := xp.where(classes.members, 0, result[0])),
                excess=state.excess - step,
            ),
        ),
        Stage(
            lambda state: state.rounds >= 0,
            lambda state: (xp.where(classes.pins, 0, state.excess), rough(state)),
            lambda state, _, result: state._replace(
                bias=add_to_pair(state.bias, result[0]),
                first_bound=xp.where(state.rounds == 0, result[1], np.inf),
                rounds=state.rounds + 1,
            ),
        ),
    ]
    # A class's gain is also its mean reward, and that keeps the digits of a tiny one.
    direct = classes.total(shares.value * reward), classes.total(shares.bounds * abs(reward))
    measured = partial(_measured, operator, classes, shares, reward, direct)
    blank = _State(
        zeros, (zeros, zeros), zeros, zeros, xp.zeros(2), xp.zeros(3), xp.int32(0), xp.float64(np.inf)
    )

    def unfinished(state: _State) -> Any:
        return ~Status.is_fault(status) & (
            (state.rounds == 0)
            | (shortfall(state) > 1) & (state.rounds < MAX_ROUNDS) & xp.isfinite(state.errors[2])
        )

    end = while_loop(unfinished, lambda state: measured(in_stages(stages, work, state)), measured(blank))

    own = xp.where(classes.members, end.errors[0], end.errors[1])
    gain, gain_bounds = (
        xp.where(classes.members & (direct[1] < own), *pair)
        for pair in zip(direct, (end.gain, own), strict=True)
    )
    gain = xp.clip(gain, reward.min(), reward.max())
    bias_bound = end.errors[2] + shares.class_bounds.max() * abs(end.bias[0]).max()
    bounds = xp.where(
        Status.is_fault(status), np.inf, MARGIN * xp.concatenate([gain_bounds, zeros + bias_bound])
    )
    status = xp.where(
        status != Status.CONVERGED, status, xp.where(shortfall(end) <= 1, Status.CONVERGED, Status.ROUNDING)
    )
    value = xp.concatenate([gain, end.bias[0]]), xp.concatenate([zeros, end.bias[1]])
    scales = xp.concatenate([xp.where(classes.members, scale, np.inf), zeros + np.inf])
    return Proof(value, largest(bounds), bounds, scales, shares.count, status), unit, shares


def _shares_for(pinned: Pinned, operator: Operator, reward: Any, tolerance: Tolerance) -> Shares:
    """The stationary distribution, proved in each state only if the gain needs that."""
    own, xp, classes = tolerance.share(0.4, 0.5), namespace(reward), pinned.classes
    if own.state_rtol is None:
        return pinned.shares(operator, own)

    def attempt(index: Any, old: Shares) -> Shares:
        paying = classes.total(xp.where(classes.recurrent, abs(reward), 0)) > 0
        rare = paying & (
            classes.total(xp.maximum(old.value - old.bounds, 0) * abs(reward)) < RARE * abs(reward).max()
        )
        asked = (
            replaced(own, state_rtol=xp.where(index == 0, 1e30, own.state_rtol))
            if xp is not np or index
            else replaced(own, state_rtol=None)
        )
        return when((index == 0) | rare.any(), lambda _: pinned.shares(operator, asked), old)

    zeros = xp.zeros(operator.size)
    return repeat(2, attempt, Shares(zeros, zeros, zeros, xp.int32(0), xp.int32(0), xp.int32(0)))


def _measured(
    operator: Operator, classes: Classes, shares: Shares, reward: Any, direct: Pair, state: _State
) -> _State:
    """With each class's bias centred and its gain corrected, and with new residuals and bounds."""
    xp, zeros = namespace(reward), namespace(reward).zeros_like(reward)

    def mean(numbers: Any) -> Any:
        return classes.total(shares.value * numbers)

    bias = add_to_pair(state.bias, -mean(state.bias[0]))
    excess, rounding = residual(operator, reward - state.gain, bias, False, lambda _: True)

    def shifted(gain: Any) -> tuple[Any, Any]:
        """The excess with this gain, and a limit on its true size."""
        step = gain - state.gain
        return excess - step, abs(excess - step) + rounding + 4 * UNIT_ROUNDOFF * abs(step)

    gain = state.gain + mean(excess)
    defect = shifted(gain)[1]
    # A pin's residual stays large, but it counts only by the pin's share.
    in_class = largest(xp.where(classes.recurrent & ~classes.pins, defect, 0))
    in_class += largest(xp.where(classes.pins, (shares.value + shares.bounds) * defect, 0))
    plain = (state.rounds == 0) | (direct[1].max() < in_class)
    gain, in_class = (
        xp.where(plain & classes.members, direct[0], gain),
        xp.where(plain, direct[1].max(), in_class),
    )
    new_excess, defect = shifted(gain)
    drift, drift_rounding = when(
        classes.several,
        lambda _: residual(operator, zeros, (gain, zeros), False, lambda _: True),
        (zeros, zeros),
    )
    passing = state.times[1] * largest(abs(drift) + drift_rounding)
    of_solve = state.times[0] * largest(xp.where(classes.pins, 0, defect))
    # Where pins take ages to reach, no residual proves anything. Elimination has a bound of its own.
    first = state.first_bound + state.times[0] * 2 * ROUNDINGS * UNIT_ROUNDOFF * abs(reward).max()
    of_solve = xp.where(plain, xp.fmin(of_solve, first), of_solve)
    of_bias = of_solve + state.times[0] * in_class + state.times[1] * passing
    centring = largest(abs(mean(bias[0]))) + reward.size * UNIT_ROUNDOFF * abs(bias[0]).max()
    errors = xp.stack([in_class, in_class + passing, 2 * of_bias + centring + in_class + passing])
    return state._replace(gain=gain, bias=bias, excess=new_excess, drift=drift, errors=errors)


@jax.custom_jvp
def _with_derivatives(
    model: tuple[Dynamics, jax.Array], known: Any, remainder: jax.Array, tangents: Tangents
) -> Any:
    """The distribution, the gain and the bias, as differentiable functions of the model."""
    return known


@_with_derivatives.defjvp
def _(primals: Any, changes: Any) -> Any:
    """dg and dh are the gain and the bias of the reward dr + dP·h. The gain's needs no solve."""
    (model, _, remainder, tangents), known = primals, _with_derivatives(*primals)
    (shares, gain, bias), classes, dynamics = known, tangents.classes, model[0]

    def residuals(model: Any) -> tuple[jax.Array, jax.Array]:
        operator = model[0].operator()
        operator = replaced(operator, leak=jnp.zeros_like(operator.leak))
        return model[1] - operator.by_differences(bias, remainder), -operator.by_differences(gain)

    paid, drift = jax.jvp(residuals, (model,), changes[:1])[1]
    of_gain = tangents.extend(dynamics, classes.total(shares * paid), drift)
    of_bias = tangents.solve(dynamics, jnp.where(classes.pins, 0, paid - of_gain))
    # The rounding of dg has been added up all the way to the pins. Their own equations show by how much.
    image = jax.jvp(dynamics.operator().by_differences, (bias,), (of_bias,))[1]  # in a form that transposes
    missed = jnp.where(classes.pins, shares * (paid - of_gain - image), 0)
    of_bias -= tangents.solve(dynamics, jnp.where(classes.pins, 0, missed[classes.home]))
    of_shares = tangents.of_shares(dynamics, changes[0][0], shares)
    of_bias -= tangents.extend(dynamics, classes.total(shares * of_bias + of_shares * bias))
    return known, (of_shares, of_gain, of_bias)
