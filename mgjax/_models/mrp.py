"""The Markov reward process."""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.sparse import BCOO

from mgjax._jax.precise import Precise
from mgjax._jax.pytree import assign, is_traced, pytree, replaced
from mgjax._models import checks, readers, transitions
from mgjax._models.dynamics import Dynamics
from mgjax._models.moves import MoveList
from mgjax._models.process import Process
from mgjax._models.rewards import read_transition_rewards
from mgjax._sparse.convert import is_sparse


@pytree
class MRP(Process):
    """A Markov chain with rewards. Its value solves v = r + γPv.

    Args:
        transition: [S, S] with the current state in its rows: NumPy, JAX, nested lists, any SciPy
            sparse format, BCOO or BCSR. Repeated entries add up.
        reward: one per state [S], or per transition [S, S].
        discount: in [0, 1]; a scalar, or one per current state.
        substochastic: whether the mass missing from a row ends the episode.
        termination: each state's chance of ending the episode, however small. Its row sums to the rest.
        complement: 1 - discount, in place of the discount. float32 holds it well when the discount is near 1.

    Attributes:
        reward: the expected reward of each state.
        termination: each state's chance of ending the episode.

    Examples:
        >>> MRP([[0.6, 0.4], [0.4, 0.6]], [1, 0], 0.99)
        MRP(2 states, discount 0.99, dense)
    """

    # The MDP and the policy that this chain came from, so that a simulator can pay each action's reward and
    # not the mean. They are not pytree leaves, so a chain that is passed to `jit` loses them.
    _source: ClassVar[Any] = None

    def __init__(
        self,
        transition: Any,
        reward: Any,
        discount: Any = None,
        substochastic: bool = False,
        *,
        termination: Any = None,
        complement: Any = None,
    ) -> None:
        assign(
            self,
            substochastic=bool(substochastic),
            ends_outright=termination is not None and not substochastic,
        )
        fields = self._read_transition(transition, termination)
        fields |= checks.read_discount(discount, complement, fields["termination"].shape[0])
        assign(self, dynamics=Dynamics(**fields))
        assign(self, **self._read_reward(reward))

    def _read_transition(self, transition: Any, termination: Any) -> dict[str, Any]:
        table, rounding = readers.as_table(transition, "transition"), checks.rounding_of(transition)
        if len(table.shape) != 2 or not table.shape[0] == table.shape[1] > 0:
            raise ValueError(f"transition must be [S, S], but has shape {table.shape}. For actions, use MDP.")
        return transitions.read_transition(table, table.shape[:1], rounding, self.substochastic, termination)[
            0
        ]

    def _read_reward(self, reward: Any) -> dict[str, Any]:
        size, entries = self.num_states, None
        reward = reward if is_sparse(reward) else checks.as_floats(reward, "reward")
        if reward.shape == (size, size):
            entries, rewards = read_transition_rewards(reward, self.dynamics)
        elif reward.shape == (size,):
            rewards = Precise.of(checks.as_floats(reward, "reward"))
        else:
            raise ValueError(f"reward must have shape {(size,)} or {(size, size)}, not {reward.shape}.")
        if not is_traced(rewards):
            checks.check_reward(rewards.exact())
        return {"rewards": rewards, "entry_rewards": entries}

    @property
    def transition(self) -> jax.Array | BCOO:
        """[S, S]: dense if it was given dense, and otherwise BCOO, which may hold zeros."""
        return self._as_jax(self.normalised_table())

    @property
    def transition_reward(self) -> jax.Array | BCOO | None:
        """The reward of each entry of `transition`, if rewards were given per transition."""
        if self.entry_rewards is None:
            return None
        finite = jnp.nan_to_num(self.entry_rewards.values.working(), posinf=0, neginf=0)
        return self._as_jax(self.entry_rewards.holding(Precise.of(finite)))

    def replace(
        self,
        *,
        transition: Any = None,
        reward: Any = None,
        discount: Any = None,
        termination: Any = None,
        complement: Any = None,
    ) -> "MRP":
        """A copy with new parts, which may be traced."""
        model = self
        if transition is not None or termination is not None:
            if reward is None and self.entry_rewards is not None:
                raise ValueError("The reward is per transition, so pass reward together with transition.")
            fields = self._read_transition(*self._moves_for(transition, termination))
            outright = self.ends_outright or (termination is not None and not self.substochastic)
            model = replaced(model, dynamics=replaced(self.dynamics, **fields), ends_outright=outright)
            if model.num_states != self.num_states:
                raise ValueError(
                    f"transition must have shape {(self.num_states,) * 2}, not {np.shape(transition)}."
                )
        if reward is not None:
            model = replaced(model, **model._read_reward(reward))
        return assign(model._with_discount(discount, complement), _source=model._source)

    def list_moves(self) -> MoveList:
        if self._source is None or not self._source[0].can_list_moves:
            return Process.list_moves(self)
        mdp, policy = self._source
        moves = mdp.list_moves()
        return moves._replace(chances=moves.chances * moves.action_chances(policy))

    def __repr__(self) -> str:
        return self._describe(f"{self.num_states:,} states")


def require_mrp(mrp: Any) -> None:
    if not isinstance(mrp, MRP):
        raise TypeError(f"Expected an MRP, not {type(mrp).__name__}. For an MDP, pass mdp.under(policy).")
