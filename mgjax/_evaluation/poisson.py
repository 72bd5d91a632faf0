"""Poisson's equation g = Pg, g + h = r + Ph, solved by refinement on a pinned chain, and its proof.

With the residual e = r - g + Ph - h, a class's true gain is g + πᵀe, since πᵀ(Ph - h) = 0. The bias is then
off by at most the time to reach a pin, times the errors in e and g.
"""

from typing import Any, NamedTuple

import numpy as np

from mgjax._evaluation.recurrence import Pinned, Shares
from mgjax._jax.forms import Stage, in_stages, largest, namespace, ratio, repeat, select, when, while_loop
from mgjax._jax.precise import exact
from mgjax._jax.pytree import Leaf, replaced
from mgjax._linear.residual import ROUNDINGS, residual
from mgjax._linear.status import Status
from mgjax._linear.tolerance import MARGIN, Proof, Tolerance, unit_for
from mgjax._sparse.sums import UNIT_ROUNDOFF, Pair, add_to_pair

# Refinement gives up after this many rounds. Two or three are usually enough.
MAX_ROUNDS = 12
# A gain under this share of the largest reward comes from rare states, whose shares must each be proved.
RARE = 1e-5


class _State(NamedTuple):
    gain: Leaf
    bias: Pair
    excess: Leaf  # r - g + Ph - h
    drift: Leaf  # Pg - g
    rounds: Leaf
    # The rest are upper limits.
    time_to_pin: Leaf
    time_to_class: Leaf
    class_error: Leaf  # of a class's gain
    gain_error: Leaf
    bias_error: Leaf
    first_error: Leaf  # of the first solve for the bias, until there is a second


def solve_average(pinned: Pinned, reward: Any, tolerance: Tolerance) -> tuple[Proof, Any, Shares]:
    """The proof for the gain and the bias joined in one vector, its unit, and the stationary distribution.

    Call it inside `Pinned.run`.
    """
    unit = unit_for(largest(abs(reward := exact(reward))))
    equation = _Equation(pinned, reward / unit, tolerance)
    return equation.proof(equation.solve()), unit, equation.shares


class _Equation:
    def __init__(self, pinned: Pinned, reward: Any, tolerance: Tolerance) -> None:
        self.pinned, self.classes, self.reward, self.tolerance = pinned, pinned.classes, reward, tolerance
        self.xp, self.operator = namespace(reward), exact(pinned.dynamics).operator()
        self.zeros, self.shares = self.xp.zeros_like(reward), self._find_shares()
        self.status = self.xp.where(self.xp.isfinite(reward.sum()), self.shares.status, Status.INVALID)
        self.rtol = 0.95 * tolerance.before_rounding(tolerance.rtol)
        # A class's gain is also its mean reward. Computing it that way keeps the digits of a tiny gain.
        self.mean_reward = self.mean(reward)
        self.mean_error = self.classes.total(self.shares.bounds * abs(reward))

    def mean(self, numbers: Any) -> Any:
        return self.classes.total(self.shares.value * numbers)

    def _scale(self, shares: Shares) -> Any:
        """A lower limit on each class's mean absolute reward."""
        return self.classes.total(self.xp.maximum(shares.value - shares.bounds, 0) * abs(self.reward))

    def _find_shares(self) -> Shares:
        """The stationary distribution, proved in each state only if the gain needs that."""
        xp, classes, asked = self.xp, self.classes, self.tolerance.share(0.4, 0.5)
        if asked.state_rtol is None:
            return self.pinned.shares(self.operator, asked)
        paying = classes.total(xp.where(classes.recurrent, abs(self.reward), 0)) > 0

        def attempt(index: Any, old: Shares) -> Shares:
            own = replaced(asked, state_rtol=xp.where(index == 0, 1e30, asked.state_rtol))
            rare = paying & (self._scale(old) < RARE * abs(self.reward).max())
            return when((index == 0) | rare.any(), lambda _: self.pinned.shares(self.operator, own), old)

        zeros, zero = xp.zeros_like(self.reward), xp.int32(0)
        return repeat(2, attempt, Shares(zeros, zeros, zeros, zero, zero, zero))

    def shortfall(self, state: _State) -> Any:
        """How many times too large the bounds are, apart from what the distribution adds to them."""
        xp, size = self.xp, self.xp.maximum(abs(state.bias[0]).max(), abs(state.gain).max())
        of_bias = xp.where(state.bias_error > 0, state.bias_error / (0.5 * self.rtol * size), 0)
        if self.tolerance.state_rtol is None:
            return of_bias
        allowed = 0.9 * self.tolerance.before_rounding(self.tolerance.state_rtol) * self._scale(self.shares)
        return xp.maximum(
            of_bias, xp.where(self.mean_error > allowed, ratio(state.class_error, allowed), 0).max()
        )

    def solve(self) -> _State:
        xp, zeros, zero = self.xp, self.zeros, self.xp.float64(0)

        def unfinished(state: _State) -> Any:
            unproved = (
                (self.shortfall(state) > 1) & (state.rounds < MAX_ROUNDS) & xp.isfinite(state.bias_error)
            )
            return ~Status.is_fault(self.status) & ((state.rounds == 0) | unproved)

        def work(_: _State, task: tuple[Any, Any]) -> tuple[Any, Any]:
            rough = self.tolerance.of_rough_solve(task[1])
            proof, unit = self.pinned.system.prove(task[0], None, rough, False)[:2]
            return unit * proof.value[0], unit * proof.bound

        def one_round(old: _State) -> _State:
            new = self.measured(in_stages(self._stages(), work, old))
            # Once rounding is all that is left, a correction only does harm.
            gained = (old.rounds == 0) | (new.bias_error < old.bias_error)
            return select(gained, new, old._replace(rounds=xp.int32(MAX_ROUNDS)))

        blank = _State(zeros, (zeros, zeros), zeros, zeros, xp.int32(0), zero, zero, zero, zero, zero, zero)
        return while_loop(
            unfinished,
            one_round,
            self.measured(blank),
        )

    def _stages(self) -> list[Stage]:
        """One round's solves, which correct the gain and then the bias.

        The first round also solves for the times to reach a pin and a class.
        """
        xp, classes = self.xp, self.classes

        def timing(name: str, counted: Any) -> Stage:
            return Stage(
                lambda state: (state.rounds == 0) & counted.any(),
                lambda _: (counted + self.zeros, xp.float64(0.2)),
                lambda state, _, result: state._replace(**{name: result[0].max() + result[1]}),
            )

        def reduction(state: _State) -> Any:
            return xp.where(state.rounds == 0, 0.1 * self.rtol, xp.fmin(0.1 / self.shortfall(state), 0.01))

        def with_gain(state: _State, _: Any, result: Any) -> _State:
            step = xp.where(classes.members, 0, result[0])
            return state._replace(gain=state.gain + step, excess=state.excess - step)

        def with_bias(state: _State, _: Any, result: Any) -> _State:
            first = xp.where(state.rounds == 0, result[1], np.inf)
            return state._replace(
                bias=add_to_pair(state.bias, result[0]), first_error=first, rounds=state.rounds + 1
            )

        return [
            timing("time_to_pin", ~classes.pins),
            timing("time_to_class", ~classes.members),
            Stage(
                lambda state: (state.drift != 0).any(),
                lambda state: (state.drift, 1e-3 * reduction(state)),
                with_gain,
            ),
            Stage(
                lambda state: state.rounds >= 0,
                lambda state: (xp.where(classes.pins, 0, state.excess), reduction(state)),
                with_bias,
            ),
        ]

    def _residual(self, reward: Any, value: Pair) -> tuple[Any, Any]:
        return residual(self.operator, reward, value, False, lambda _: True)

    def measured(self, state: _State) -> _State:
        """The state with each class's bias centred and its gain corrected, and new residuals and bounds."""
        xp, classes, zeros, centre = self.xp, self.classes, self.zeros, self.mean(state.bias[0])
        bias = add_to_pair(state.bias, -centre)
        excess, rounding = self._residual(self.reward - state.gain, bias)

        def defect(gain: Any) -> Any:
            """A limit on the size of the excess with this gain."""
            step = gain - state.gain
            return abs(excess - step) + rounding + 4 * UNIT_ROUNDOFF * abs(step)

        gain = state.gain + self.mean(excess)
        # A pin's residual stays large, but it counts only by the pin's share.
        weights = xp.where(classes.pins, self.shares.value + self.shares.bounds, classes.recurrent)
        class_error = 2 * largest(weights * defect(gain))
        by_mean = (state.rounds == 0) | (self.mean_error.max() < class_error)
        gain = xp.where(by_mean & classes.members, self.mean_reward, gain)
        class_error = xp.where(by_mean, self.mean_error.max(), class_error)
        drift = when(classes.several, lambda _: self._residual(zeros, (gain, zeros)), (zeros, zeros))
        passing = state.time_to_class * largest(abs(drift[0]) + drift[1])

        of_solve = state.time_to_pin * largest(xp.where(classes.pins, 0, defect(gain)))
        # Where pins take very long to reach, no residual proves anything, but the first solve has a bound of
        # its own from elimination. That bound holds only while the gain is the one that solve was given, and
        # centring has moved all states alike. It allows for one rounding of r - g, so a term is added for the
        # further roundings of a state between classes.
        first = state.first_error + state.time_to_class * ROUNDINGS * UNIT_ROUNDOFF * abs(self.reward).max()
        holds = by_mean & (classes.members.all() | (centre == 0).all())
        of_solve = xp.where(holds, xp.fmin(of_solve, first), of_solve)
        uncentred = of_solve + state.time_to_pin * class_error + state.time_to_class * passing
        centring = largest(abs(self.mean(bias[0]))) + zeros.size * UNIT_ROUNDOFF * abs(bias[0]).max()
        return state._replace(
            gain=gain,
            bias=bias,
            excess=excess - (gain - state.gain),
            drift=drift[0],
            class_error=class_error,
            gain_error=class_error + passing,
            bias_error=2 * uncentred + centring + class_error + passing,
        )

    def proof(self, end: _State) -> Proof:
        xp, members, zeros, status = self.xp, self.classes.members, self.zeros, self.status
        errors = xp.where(members, end.class_error, end.gain_error)
        by_mean = members & (self.mean_error < errors)
        gain = xp.clip(xp.where(by_mean, self.mean_reward, end.gain), self.reward.min(), self.reward.max())
        bias_error = end.bias_error + self.shares.class_bounds.max() * abs(end.bias[0]).max()
        bounds = MARGIN * xp.concatenate([xp.where(by_mean, self.mean_error, errors), zeros + bias_error])
        bounds = xp.where(Status.is_fault(status), np.inf, bounds)
        status = xp.where((status == Status.CONVERGED) & ~(self.shortfall(end) <= 1), Status.ROUNDING, status)
        value = xp.concatenate([gain, end.bias[0]]), xp.concatenate([zeros, end.bias[1]])
        # Only a class's gain has a scale of its own to be proved against.
        scales = xp.concatenate([xp.where(members, self._scale(self.shares), np.inf), zeros + np.inf])
        return Proof(value, largest(bounds), bounds, scales, self.shares.count, status)
