"""Policy iteration at discount 1, on the host: it moves only to policies under which every episode ends."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from mgjax._control.bellman import Bellman
from mgjax._control.driver import Progress, Step
from mgjax._control.newton import Newton
from mgjax._control.reduction import EndlessError
from mgjax._graphs.reachability import closed_states
from mgjax._linear.elimination import Elimination, prove_by_elimination
from mgjax._linear.status import Method
from mgjax._sparse.operators import Operator, chosen

GROWING = "it kept growing, as it does when a loop gains more entropy than it costs"
# Exact policy iteration never lowers a value. A step that lowers one by more than this share was not exact.
SETBACK = 1e-6


class TooLongError(Exception):
    """A policy's episodes last too long for the solver that was used."""


@dataclass(frozen=True)
class Proper:
    """With `eliminates`, it evaluates each policy by elimination, which is slow but right at any horizon."""

    newton: Newton
    eliminates: bool = False

    def step(self, bellman: Bellman, progress: Progress, budget: Any) -> Step:
        backup, old, advantages = progress.backup, progress.policy, Newton.unsettled_advantages(progress)

        def evaluate(guess: Any, policy: Any, chain: Operator | None = None) -> Step:
            chain = chain or bellman.operator.under(policy)
            if self.eliminates:
                return Step(
                    eliminate_under(bellman, policy, chain).value, policy, 1, Method.ELIMINATION, None
                )
            return self.newton.evaluate(bellman, progress, advantages, guess, policy, chain)

        def improves(step: Step) -> bool:
            scale = max(abs(backup.value[0]).max(), progress.unsettled)
            return (backup.value[0] - step.value[0]).max() <= SETBACK * scale

        if progress.iterations == 0:
            return evaluate(None, old)
        if bellman.temperature is not None:
            if (closed := closed_states(chain := bellman.operator.under(backup.policy))).any():
                raise EndlessError(int(closed.argmax()), GROWING)
            return evaluate(None, backup.policy, chain)

        own = chosen(old, backup.advantages)
        greedy = np.where(backup.residual - own > progress.allowed, backup.policy, old)
        guess, ahead = self.newton.propose(bellman, progress, advantages, greedy)
        # Looking ahead is rough, so its policy is checked. That policy may loop for ever, or take so long
        # that a tiny risk in each step adds up to a real loss.
        if not closed_states(chain := bellman.operator.under(ahead)).any() and improves(
            step := evaluate(guess, ahead, chain)
        ):
            return step
        if not (closed := closed_states(chain := bellman.operator.under(greedy))).any():
            if improves(step := evaluate(None, greedy, chain)):
                return step
            raise TooLongError
        if (abs(own) > 4 * progress.allowed)[closed].any() or not (
            chosen(greedy, bellman.reward)[closed] > 0
        ).any():
            return evaluate(None, old)._replace(failed=True)
        # The value is exact for a policy that ends, and a loop still does better.
        raise EndlessError(int(closed.argmax()), "a policy can loop through it forever without losing reward")


def eliminate_under(bellman: Bellman, policy: Any, chain: Operator) -> Any:
    """The proof of a policy's own value."""
    if (factors := Elimination.of(chain)) is None:
        raise TooLongError
    return prove_by_elimination(chain, factors, bellman.paid_under(policy, bellman.reward))
