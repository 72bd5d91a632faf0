"""When control may stop, and the proof of its result.

Let δ ≥ 0 satisfy max_a (e_a + γP_a δ) ≤ δ, where e is the advantage at v with its rounding added, and the
chosen action's counts as positive. Then T(v + δ) ≤ v + δ, so no policy earns more than v + δ, and the chosen
policy earns at least v - δ. With a leak in every row, the constant max(e) / leak is such a δ. Otherwise, or
where that is too coarse for a small state, δ is found by solving this error problem with the same driver.
"""

from typing import Any

import numpy as np

from mgjax._control.bellman import Backup, Bellman, highest
from mgjax._jax.forms import largest, namespace, when
from mgjax._jax.pytree import Leaf, pytree, replaced, static
from mgjax._linear.bounds import raise_scale
from mgjax._linear.residual import ROUNDINGS
from mgjax._linear.tolerance import MARGIN, NEGLIGIBLE, Proof, Tolerance
from mgjax._sparse.operators import chosen
from mgjax._sparse.sums import UNIT_ROUNDOFF, Pair

# Value iteration in float64 settles at a residual of about this share of the value.
RESOLUTION = 16 * UNIT_ROUNDOFF
PAIR_RESOLUTION = 2.0**-100
# Plain residuals are used only if their constant bound can meet `state_rtol` in states this many times
# smaller than the largest. Otherwise the residual must be the careful one.
_STATE_MARGIN = 1e3


@pytree
class Aim:
    """How small each state's residual must be before the driver stops.

    For the optimum, it must prove the tolerance and the choice of every action, or else be down to rounding.
    For the error problem, it must be under the bonus that was added to the rewards.
    """

    tolerance: Tolerance
    unit: Leaf
    leak: Leaf  # the least of any row; 0 if it is too small to prove anything
    careful: Leaf
    bonus: Leaf = None
    enough: Leaf | None = None  # an error bound that would meet the tolerance
    of_errors: Leaf = np.False_
    keeps_policy: bool = static(default=False)  # whether the last policy is returned, and not the greedy one

    def inspect(self, bellman: Bellman, value: Pair, policy: Any) -> tuple[Backup, Any, Any]:
        xp, size = namespace(value), abs(value[0])
        careful = self.careful
        if self.bonus is not None:
            careful = xp.where(
                self.of_errors, (self._plain_rounding(bellman) * size > 0.1 * self.bonus).any(), careful
            )
        backup = bellman.back_up(value, careful)
        excess = abs(backup.residual)
        if self.keeps_policy and policy is not None:
            excess = xp.maximum(excess, abs(bellman.paid_under(policy, backup.advantages)))

        def for_errors(_: Any) -> Any:
            # Aiming a little high keeps the residual's own rounding from spoiling the proof.
            pushed = backup.residual + 4 * backup.slack
            unproved = ~((backup.residual + backup.slack <= self.bonus) & (size <= self.enough)).all()
            allowed = self.bonus / 2 + backup.slack
            return (
                backup.advantages + 4 * backup.slack,
                pushed,
                allowed,
                xp.where(unproved, largest(xp.where(abs(pushed) <= allowed, 0, abs(pushed))), 0),
            )

        allowed = self._allowed(bellman, backup, size)
        result = backup.advantages, backup.residual, allowed, largest(xp.where(excess <= allowed, 0, excess))
        if self.bonus is not None:
            result = when(self.of_errors, for_errors, result)
        return backup._replace(advantages=result[0], residual=result[1]), *result[2:]

    @staticmethod
    def _plain_rounding(bellman: Bellman) -> float:
        """The rounding of a plain residual, relative to the value."""
        return 2 * (ROUNDINGS + bellman.operator.weights.longest_row) * UNIT_ROUNDOFF

    @classmethod
    def of_optimum(cls, bellman: Bellman, tolerance: Tolerance, unit: Any, leak: Any) -> "Aim":
        wanted = tolerance.rtol.astype(np.float64)
        if tolerance.state_rtol is not None:
            wanted = namespace(wanted).minimum(
                wanted, tolerance.state_rtol.astype(np.float64) / _STATE_MARGIN
            )
        return cls(tolerance, unit, leak, (leak > 0) & (cls._plain_rounding(bellman) > 0.1 * wanted * leak))

    def _allowed(self, bellman: Bellman, backup: Backup, size: Any) -> Any:
        xp, tolerance, top = namespace(size), self.tolerance, size.max()
        in_norm = 0.5 * self.leak * tolerance.before_rounding(tolerance.rtol) * top
        # Policies must be right as far down as float64 reaches, whatever the dtype of the answer.
        reach = xp.maximum(2.0**-1022 / self.unit * 2.0**-60, NEGLIGIBLE)
        own = top if tolerance.state_rtol is None else size
        resolved = xp.minimum(RESOLUTION * own, in_norm / _STATE_MARGIN * (own / (top + reach)))
        floor = xp.maximum(backup.slack / 4, resolved) + PAIR_RESOLUTION * size + reach

        def tightened(wanted: Any) -> Any:
            if tolerance.state_rtol is not None:
                scale = xp.maximum(size, abs(bellman.paid_under(backup.policy, bellman.reward))).min()
                least = xp.maximum(scale, tolerance.least_scale(self.unit))
                wanted = xp.minimum(
                    wanted, 0.25 * self.leak * tolerance.before_rounding(tolerance.state_rtol) * least
                )
            if bellman.temperature is not None:
                return wanted
            others = xp.where(
                xp.arange(len(bellman.reward))[:, None] == backup.policy[None], -np.inf, backup.advantages
            )
            return xp.minimum(wanted, 0.2 * self.leak * (backup.residual - highest(others, None)).min())

        return xp.maximum(floor, when(largest(abs(backup.residual)) <= 1e3 * in_norm, tightened, in_norm))


def error_problem(bellman: Bellman, aim: Aim, backup: Backup, policy: Any) -> tuple[Bellman, Aim]:
    xp, own = namespace(backup.residual), backup.residual
    if bellman.temperature is None:
        own = chosen(policy, backup.advantages)
    bonus = abs(own) + backup.slack + PAIR_RESOLUTION * abs(backup.value[0])
    bonus = xp.where(bonus > 0, bonus + NEGLIGIBLE, 0)
    size, tolerance = abs(backup.value[0]), aim.tolerance
    enough = xp.full_like(size, tolerance.before_rounding(tolerance.rtol) * size.max() / 2)
    if tolerance.state_rtol is not None:
        scale = xp.maximum(size, tolerance.least_scale(aim.unit))
        enough = xp.minimum(enough, tolerance.before_rounding(tolerance.state_rtol) * scale / 2)
    extra = 2 * xp.maximum(-own, 0) + 2 * backup.slack + bonus
    reward = backup.advantages + MARGIN * (backup.rounding + extra[None])
    return replaced(bellman, reward=reward), replaced(
        aim, bonus=bonus, enough=enough, of_errors=xp.asarray(True)
    )


def error_bounds(aim: Aim, backup: Backup) -> Any:
    """The value in a backup of the error problem if it is proved large enough, and otherwise infinity."""
    xp = namespace(backup.residual)
    # The backup's residual has 4·slack added, as `inspect` aims high.
    proved = (backup.residual - 3 * backup.slack <= aim.bonus).all()
    return xp.where(proved, MARGIN * abs(backup.value[0]), np.inf)


def proof_of(
    bellman: Bellman, aim: Aim, backup: Backup, policy: Any, bounds: Any, count: Any, status: Any
) -> Proof:
    """The proof of a backup's value, with these bounds.

    The scale is that of the policy's chain, or of the chain of a policy that ties with it.
    """
    xp, tolerance, paid = namespace(bounds), aim.tolerance, bellman.paid_under(policy, bellman.reward)
    scale = xp.maximum(abs(backup.value[0]) - bounds, abs(paid) / MARGIN)

    def raised(scale: Any) -> Any:
        if bellman.temperature is not None:
            return raise_scale(bellman.operator.under(policy), abs(paid), scale, enough, scale.size)
        tied = backup.advantages + 2 * backup.rounding >= chosen(policy, backup.advantages)[None]
        return raise_scale(
            bellman.operator, xp.where(tied, abs(bellman.reward), -np.inf), scale, enough, scale.size
        )

    if tolerance.state_rtol is not None:
        enough = bounds / tolerance.before_rounding(tolerance.state_rtol)
        enough = xp.where(enough > tolerance.least_scale(aim.unit), enough, 0)
        gains = (bellman.reward.max() > 0) | (bellman.temperature is not None)
        cancels = gains & (bellman.allowed & (bellman.reward < 0)).any()
        scale = when(cancels & xp.isfinite(enough.sum()) & (scale < enough).any(), raised, scale)
    return Proof(backup.value, largest(bounds), bounds, scale, count, status)


def is_proved(proof: Proof, aim: Aim) -> Any:
    tolerance = aim.tolerance
    in_norm = proof.bound <= tolerance.before_rounding(tolerance.rtol) * largest(abs(proof.value[0]))
    return in_norm & tolerance.holds_in_each_state(proof.bounds, proof.scale, aim.unit)
