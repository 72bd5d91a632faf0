"""All that a solver asks of a model, apart from its reward."""

import enum
from typing import Any

import numpy as np

from mgjax._jax.forms import namespace
from mgjax._jax.precise import precisely
from mgjax._jax.pytree import pytree, replaced, static
from mgjax._models.tables import contents_of
from mgjax._sparse.operators import AnyMatrix, Operator, chosen

# Replaces the complement when a traced discount is too near 1 for its dtype, so that the solve fails.
TOO_COARSE = -1.0


class Horizon(enum.Enum):
    """An upper limit on 1 / (1 - discount) that is known at compile time."""

    SHORT = 2e5  # a rough solve can run in float32
    LONG = 2e7  # the discount alone gives a good error bound
    UNBOUNDED = np.inf  # the discount may be 1, or is traced

    @classmethod
    def of(cls, complement: float) -> "Horizon":
        return next(horizon for horizon in cls if complement * (1 + 1e-9) >= 1 / horizon.value)


@pytree
class Dynamics:
    """How a process moves and ends. `operator` needs `exact(dynamics)` or `working(dynamics)`.

    Numbers for each row are [S] for a chain, and [A, S] for a decision process.
    """

    table: Any  # the probabilities as given
    normaliser: Any  # makes a row and its chance of ending add up to 1
    termination: Any
    discount: Any
    complement: Any  # 1 - discount, to full relative precision
    horizon: Horizon = static()

    @property
    def num_states(self) -> int:
        return self.termination.shape[-1]

    def under(self, policy: Any) -> "Dynamics":
        """The stored chain of actions [S], or of `Precise` probabilities [S, A]. The policy must be valid."""
        contents, normaliser, termination = precisely(
            _mix_moves, self.table, self.normaliser, self.termination, policy
        )
        return replaced(
            self, table=self.table.chain_holding(contents), normaliser=normaliser, termination=termination
        )

    def operator(self, closed: Any = None) -> Operator:
        """I - γP. The rows of `closed` states, whose value is 0, are those of I."""
        factor, leak = self.discount * self.normaliser, self.complement + self.discount * self.termination
        xp = namespace(leak)
        leak = xp.where(self.complement < 0, np.nan, leak)
        if closed is not None:
            factor, leak = xp.where(closed, 0, factor), xp.where(closed, 1, leak)
        return Operator.from_weights(self.table.scale_rows(factor.ravel()).without_loops(), leak)


def by_action(policy: Any) -> Any:
    """Actions [S], or probabilities [A, S] that sum to 1.

    Dividing by the row sums makes the gradient hold advantages instead of action values. Near discount 1,
    action values would cancel in float32 in the derivative of the caller's softmax.
    """
    return policy if policy.ndim == 1 else policy.T / policy.sum(axis=1)[None]


def _mix_moves(table: AnyMatrix, normaliser: Any, termination: Any, policy: Any) -> tuple[Any, Any, Any]:
    policy = by_action(policy)
    if policy.ndim == 1:
        return contents_of(table.under(policy)), chosen(policy, normaliser), chosen(policy, termination)
    ending = chosen(policy, termination)
    return contents_of(table.under(policy * normaliser)), namespace(ending).ones_like(ending), ending
