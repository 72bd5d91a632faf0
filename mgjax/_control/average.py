"""The average-reward criterion: Howard's policy iteration for several closed classes (Puterman, 1994, §9.2).

The search for the policy runs on the host, from the optimum at a discount near 1. Its proof: no policy that
stays in an end component gains more there than the largest advantage r + Ph - h of the actions inside, for
any h. So the optimal gain is at most the best that can be had by choosing a component to stay in.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mgjax._control.aims import Aim
from mgjax._control.bellman import Bellman, maximum
from mgjax._control.blocks import UNIT, BlockBellman, solve_in_blocks
from mgjax._control.reduction import with_action
from mgjax._control.solve import solve_posed, suits_blocks
from mgjax._evaluation.average import AverageReward, evaluate_average
from mgjax._evaluation.poisson import solve_average
from mgjax._evaluation.recurrence import Pinned, endless
from mgjax._graphs.end_components import end_components
from mgjax._jax.blocks import check_devices
from mgjax._jax.errors import error_if
from mgjax._jax.forms import largest_in_groups
from mgjax._jax.precise import exact
from mgjax._jax.programs import detached, in_float64, on_host, put, redo_on_host
from mgjax._jax.pytree import is_traced, pytree, replaced
from mgjax._linear.solve import to_host
from mgjax._linear.tolerance import UNLIMITED, Tolerance, read_tolerance
from mgjax._models import checks
from mgjax._models.dynamics import Dynamics, Horizon
from mgjax._models.mdp import MDP, require_mdp
from mgjax._multigrid.hierarchy import Hierarchy
from mgjax._sparse.operators import Operator, chosen
from mgjax._sparse.sums import Pair

# The complement of the discount whose optimum is the first policy.
FIRST_COMPLEMENT = 1e-6


@pytree
class AverageOptimum(AverageReward):
    """An optimal policy [S], with its gain and bias. The bounds hold for the optimal gain too.

    Examples:
        >>> print(mg.optimise_average(mg.MDP([[[1], [1]]], [[1, 2]], 1)).policy)
        [1]
    """

    policy: jax.Array
    num_iterations: jax.Array


def optimise_average(
    mdp: MDP,
    hierarchy: Hierarchy | None = None,
    *,
    rtol: float = 1e-6,
    state_rtol: float | None = 1e-3,
    throw: bool = True,
    devices: Sequence[Any] | None = None,
) -> AverageOptimum:
    """A policy with the highest gain from every state, and its gain and bias, with a proved bound.

    It takes no notice of the discount, and no action may end the episode. The gain is proved within rtol
    times the policy's largest reward of the optimal one. The results are differentiable as those of
    `evaluate_average(mdp.under(policy))` are. Under `jit` and `vmap` the search for the policy calls the
    host.

    Examples:
        >>> best = optimise_average(MDP([[[1, 0], [0, 1]], [[0, 1], [1, 0]]], [[1, 0], [2, 3]], 1))
        >>> print(best.policy, best.gain)
        [1 0] [2. 2.]
    """
    require_mdp(mdp)
    tolerance, fixed = read_tolerance(rtol, state_rtol, UNLIMITED), detached(mdp) if is_traced(mdp) else mdp
    check_devices(devices)
    if suits_blocks(fixed.replace(discount=0), devices is not None, tolerance):
        found = on_host(_search, _InBlocks(fixed, devices), tolerance)
    elif is_traced((fixed, tolerance)):
        found = in_float64(_search_traced, endless(fixed.dynamics, fixed.allowed), fixed.rewards, tolerance)
    else:
        found = on_host(_search, _Stored.of(fixed), tolerance)
    policy, gap, allowed, count = found
    own = evaluate_average(mdp.under(policy), hierarchy, rtol=rtol, state_rtol=state_rtol, throw=throw)
    xp: Any = jnp if is_traced((own.converged, gap)) else np
    proved = gap <= allowed
    fields = {
        name: xp.nextafter(xp.asarray(vars(own)[name]) + gap, np.inf)
        for name in ("error_bound", "gain_bound")
    }
    fields |= {"converged": xp.asarray(own.converged) & proved, "policy": policy, "num_iterations": count}
    result = put(AverageOptimum(**vars(own) | fields))
    return error_if(result, ~proved, _unproved, gap, allowed) if throw else result


def _unproved(gap: Any, allowed: Any) -> str:
    if np.isnan(gap):
        return f"optimise_average failed. {checks.INVALID_MODEL} Nor may any action end the episode."
    return (
        f"optimise_average did not converge: a policy may gain {gap:.3g} more; rtol allows {allowed:.3g}. "
        "The rounding of a very large bias limits the proof: raise rtol, or pass throw=False for the best "
        "policy."
    )


@dataclass(frozen=True)
class _Stored:
    """What the search asks of a model. All numbers are in units of `UNIT`."""

    bellman: Bellman

    @classmethod
    def of(cls, mdp: MDP) -> "_Stored":
        reward = mdp.rewards.exact()
        return cls(Bellman(exact(endless(mdp.dynamics, reward > -np.inf)).operator(), reward.T / UNIT, None))

    def advantages(self, vector: Pair, paid: bool = True) -> tuple[Any, Any]:
        """r + Pv - v and its rounding, [A, S]; without the reward, unless `paid`."""
        own = (
            self.bellman
            if paid
            else replaced(self.bellman, reward=np.where(self.bellman.allowed, 0, -np.inf))
        )
        return own.back_up(vector, True)[1:3]

    def chain(self, policy: np.ndarray) -> tuple[Operator, np.ndarray]:
        return self.bellman.operator.under(policy), chosen(policy, self.bellman.reward)

    def first_policy(self, tolerance: Tolerance) -> np.ndarray:
        own = self.bellman.operator
        leaking = replaced(
            self.bellman,
            operator=Operator(own.weights, own.leak + FIRST_COMPLEMENT, own.diagonal + FIRST_COMPLEMENT),
        )
        return solve_posed(
            leaking, Aim.of_optimum(leaking, tolerance, UNIT, np.float64(FIRST_COMPLEMENT))
        ).policy

    def stored(self) -> Bellman:
        return self.bellman


@dataclass(frozen=True)
class _InBlocks:
    """What `_Stored` gives the search, for a model from a function."""

    mdp: Any
    devices: Sequence[Any] | None

    @property
    def bellman(self) -> BlockBellman:
        return BlockBellman(self.mdp.rules, (1.0, 0.0), None, self.devices)

    def advantages(self, vector: Pair, paid: bool = True) -> tuple[Any, Any]:
        # A constant changes no advantage, and a vector of one sign needs one sum less.
        return self.bellman.advantages(vector[0] - vector[0].min(), paid)

    def chain(self, policy: np.ndarray) -> tuple[Operator, np.ndarray]:
        return self.bellman.chain(policy)

    def first_policy(self, tolerance: Tolerance) -> np.ndarray:
        """The policy that the search starts from: the optimum at a discount near 1.

        If a pass over all actions costs more than an evaluation, finding that optimum does not pay, and the
        policy that is greedy for a constant value is used instead.
        """
        # For a constant value, an unpaid advantage is a tiny multiple of the reward, less the chance of
        # ending. So it shows which actions can end the episode.
        gains, rounding = self.bellman.advantages(np.ones(self.mdp.num_states), paid=False)
        checks.require_endless(((gains + rounding >= 0) | (gains == -np.inf)).T)
        if self.bellman.sweeps_per_evaluation(None) < 1:
            return maximum(gains, None)[1]
        leaking = replace(self.bellman, discounts=(1 - FIRST_COMPLEMENT, FIRST_COMPLEMENT))
        return solve_in_blocks(leaking, tolerance, False, None, None).policy

    def stored(self) -> Bellman:
        return _Stored.of(self.mdp).bellman


def _evaluate(chain: Operator, paid: np.ndarray, tolerance: Tolerance) -> tuple[np.ndarray, Pair, float]:
    """The gain, the bias, and a limit on the gain's error."""
    checks.require_endless(chain.leak == 0)
    size, one = chain.size, np.float64(1)
    dynamics = Dynamics(chain.weights, np.ones(size), np.zeros(size), one, 0 * one, Horizon.UNBOUNDED)
    proof, unit, _ = solve_average(Pinned.on_host(dynamics), paid, tolerance)
    high, low = (unit * part for part in proof.value)
    return high[:size], (high[size:], low[size:]), unit * proof.bounds[:size].max()


def _search(model: _Stored | _InBlocks, asked: Tolerance) -> tuple[Any, ...]:
    """The policy, how much more another may gain, how much more rtol allows, and the iterations."""
    rtol = asked.before_rounding(asked.rtol)
    tolerance = Tolerance(np.maximum(rtol / 100, 1e-13), None, asked.limit, np.dtype(np.float64))
    policy, seen = model.first_policy(replaced(tolerance, rtol=np.float64(1e-6))), set()
    while True:
        seen.add(hash(policy.tobytes()))
        chain, paid = model.chain(policy)
        gain, bias, error = _evaluate(chain, paid, tolerance)
        gains, rounding = model.advantages(bias)
        allowed, candidates, better = rtol * abs(paid).max(), gains, policy
        if np.ptp(gain) > 2 * error:
            # Reaching a better class comes first, and the bias decides among the actions that tie for that.
            drifts, doubt = model.advantages((gain, 0 * gain), paid=False)
            better = _improved(policy, drifts, doubt + 2 * error)
            candidates = np.where(drifts + doubt + 2 * error >= 0, gains, -np.inf)
        if np.array_equal(better, policy):
            better = _improved(policy, candidates, rounding + 0.1 * allowed)
        if hash(better.tobytes()) in seen:
            break
        policy = better
    gap = (gains + rounding).max() - gain.min() + error
    if gap > allowed / 2:
        gap = min(gap, (_highest_gain(model.stored(), gains + rounding, tolerance) - gain).max() + error)
    rounded = np.array([max(gap, 0) * (1 + 1e-6), allowed]) * UNIT
    return policy, *rounded.astype(asked.dtype), np.int32(len(seen))


def _improved(policy: np.ndarray, gains: np.ndarray, doubt: np.ndarray) -> np.ndarray:
    """An action gives way only to one that is surely better."""
    best, greedy = maximum(gains - doubt, None)
    return np.where(best > chosen(policy, gains + doubt), greedy, policy)


def _highest_gain(bellman: Bellman, gains: np.ndarray, tolerance: Tolerance) -> np.ndarray:
    """An upper limit on the optimal gain of each state.

    It is the optimal total reward when the only pay is for stopping in an end component, which pays the limit
    on that component's gain.
    """
    labels, inside = end_components(bellman.operator.weights, bellman.allowed)
    limits = largest_in_groups(np.where(inside, gains, -np.inf).max(axis=0), labels)
    # The limits are shifted above 0, so that stopping beats going on for ever.
    shift = 2 * abs(limits[limits > -np.inf]).max()
    stopping = with_action(bellman, None)
    stopping = replaced(stopping, reward=np.vstack([np.where(bellman.allowed, 0, -np.inf), limits + shift]))
    proof = solve_posed(stopping, Aim(tolerance, UNIT, np.float64(0), False)).proof
    return proof.value[0] - shift + proof.bounds + 1e-15 * shift


def _search_traced(dynamics: Dynamics, reward: Any, tolerance: Tolerance) -> Any:
    operator, reward = exact(dynamics).operator(), exact(reward).T / UNIT
    allowed = reward != -np.inf
    valid = operator.is_valid() & jnp.where(allowed, jnp.isfinite(reward) & (operator.leak == 0), True).all()
    failed = jnp.zeros(operator.size, np.int32), *jnp.full(2, np.nan, tolerance.dtype), jnp.int32(0)
    return redo_on_host(
        valid & allowed.any(axis=0).all(), _search_from_device, (operator, reward, tolerance), failed
    )


def _search_from_device(operator: Operator, reward: np.ndarray, tolerance: Tolerance) -> Any:
    return _search(_Stored(Bellman(to_host(operator), reward, None)), tolerance)
