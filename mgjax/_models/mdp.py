"""The Markov decision process."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse as sp
from jax.experimental.sparse import BCOO

from mgjax._core.compiling import jit_by_size
from mgjax._core.convert import as_csr, is_sparse, on_host
from mgjax._core.errors import is_traced
from mgjax._core.layout import Dense, Layout, coordinates, host_coordinates, locate, pack, sum_into, sum_slots
from mgjax._core.pytree import assemble, assign, pytree, replaced, static
from mgjax._models import checks, transitions
from mgjax._models.gymnasium import read_table
from mgjax._models.mrp import MRP
from mgjax._models.process import Process, on_device


@pytree
class MDP(Process):
    """A Markov decision process. Rewards are maximised.

    Args:
        transition: dense [S, A, S], sparse [S * A, S] with row `s * A + a`, or a list of A matrices
            [S, S]. Nested lists of numbers are read as [S, A, S].
        reward: per state and action [S, A], per state [S], or per transition, in any form that
            `transition` can take. A reward of -inf forbids the action.
        discount: in [0, 1]; a scalar, or one per current state.
        allowed: [S, A] booleans. The row and the reward of a forbidden action are not checked.
        substochastic: whether the mass missing from a row ends the episode.

    Attributes:
        reward: [S, A], the expected reward; -inf where the action is forbidden.
        termination: [S, A], the chance of ending the episode.
    """

    permitted: jax.Array  # `allowed` as given
    emptied: jax.Array  # the rows of forbidden actions that were invalid
    chain_layout: Layout  # all actions' successors together: every policy's chain has this layout
    chain_places: jax.Array | None  # where each stored entry lands in it
    per_transition: bool = static()  # how the reward was given

    def __init__(
        self, transition: Any, reward: Any, discount: Any, allowed: Any = None, substochastic: bool = False
    ) -> None:
        table = transitions.as_table(transition, "transition")
        num_actions = transitions.count_actions(table.shape)
        shape = (table.shape[-1], num_actions)
        allowed = np.ones(shape, bool) if allowed is None else checks.as_floats(allowed, "allowed") != 0
        if allowed.shape != shape:
            raise ValueError(f"allowed must have shape {shape}, not {allowed.shape}.")
        reward = transitions.as_table(reward, "reward")
        fields, valid = transitions.read_transition(
            table, shape, substochastic, allowed & ~_forbidden(reward, shape)
        )
        fields |= merge_actions(fields["layout"]) | checks.read_discount(discount, shape[0])
        assign(self, substochastic=bool(substochastic), **fields, permitted=allowed, emptied=~valid)
        assign(self, **self._read_reward(reward))
        assign(self, **on_device(vars(self)))

    def _read_reward(self, table: Any) -> dict[str, Any]:
        shape = (self.num_states, self.num_actions)
        forbidden, per_transition = _forbidden(table, shape), not _is_per_action(table, shape)
        if per_transition:
            entries = transitions.entry_rewards(table, self.layout, self.num_actions)
            reward = transitions.expected_reward(entries, self.layout, self.probabilities, shape)
        else:
            reward = _per_action(table, shape)
        permitted, emptied = on_host(self.permitted), on_host(self.emptied)
        reward = checks.round_reward(reward, permitted & ~forbidden)
        revived = emptied & (reward != -np.inf)
        if is_traced((reward, revived)):
            return {"reward": jnp.where(revived, jnp.nan, reward), "per_transition": per_transition}
        checks.require(
            ~revived, lambda i: f"reward allows an action whose row is invalid{checks.at(i)}. Keep it -inf."
        )
        checks.require(
            np.isfinite(reward).any(axis=1),
            lambda i: f"allowed leaves no action{checks.at(i)}. Give it one that pays 0 and stays or ends.",
        )
        return {"reward": reward, "per_transition": per_transition}

    @classmethod
    def from_gymnasium(cls, env: Any, discount: Any) -> "MDP":
        """The model of a toy-text environment, from its table `P`.

        A transition marked `terminated` pays its reward and ends the episode. Wrappers, the time
        limit among them, are not part of the model.
        """
        transition, reward = read_table(env)
        return cls(transition, reward, discount, substochastic=True)

    @property
    def num_actions(self) -> int:
        return self.layout.shape[0] // self.num_states

    @property
    def allowed(self) -> jax.Array:
        """[S, A] booleans."""
        return self.reward != -np.inf

    @property
    def transition(self) -> jax.Array | BCOO:
        """Dense [S, A, S] if it was given dense, and otherwise BCOO [S * A, S], which may hold zeros."""
        num_states = self.num_states
        if isinstance(self.layout, Dense):
            return self.probabilities.reshape(-1, num_states, num_states).swapaxes(0, 1)
        action, state = jnp.divmod(self.layout.rows(), num_states)
        indices = jnp.stack([state * self.num_actions + action, self.layout.columns()], axis=1)
        return BCOO((self.probabilities, indices), shape=self.layout.shape)

    def under(self, policy: Any) -> MRP:
        """The chain that follows `policy`: actions [S], or probabilities [S, A]. It may be traced.

        Every policy's chain has the same layout, so one compiled program and one hierarchy serve all.
        """
        allowed = self.allowed if is_traced(self.reward) else np.asarray(self.reward) != -np.inf
        return follow(self, checks.read_policy(policy, allowed))

    def replace(self, *, transition: Any = None, reward: Any = None, discount: Any = None) -> "MDP":
        """A copy with new parts, which may be traced."""
        model = self
        if transition is not None:
            if reward is None and self.per_transition:
                raise ValueError("The reward is per transition, so pass reward together with transition.")
            transition = transitions.as_table(transition, "transition")
            if (transition.shape[-1], transitions.count_actions(transition.shape)) != self.reward.shape:
                raise ValueError(f"transition has shape {transition.shape}, which does not fit {self}.")
            new_reward = self.reward if reward is None else reward
            model = MDP(transition, new_reward, 0.0, self.permitted, self.substochastic)
            kept = ("discount", "discount_rounding", "horizon")
            model = replaced(model, **{name: getattr(self, name) for name in kept})
        elif reward is not None:
            reward = transitions.as_table(reward, "reward")
            model = replaced(model, **on_device(self._read_reward(reward)))
        if discount is not None:
            model = replaced(model, **on_device(checks.read_discount(discount, self.num_states)))
        return model

    def __repr__(self) -> str:
        return self._describe(f"{self.num_states:,} states, {self.num_actions} actions")


def follow(mdp: MDP, policy: jax.Array) -> MRP:
    """`mdp.under(policy)` for [S, A] probabilities that are known to be valid."""
    shared = ("discount", "discount_rounding", "substochastic", "horizon")
    fields = {name: getattr(mdp, name) for name in shared} | _mix(mdp, policy)
    return assemble(MRP, layout=mdp.chain_layout, entry_rewards=None, **fields)


@jit_by_size
def _mix(mdp: MDP, policy: jax.Array) -> dict[str, jax.Array]:
    weights = policy.T.ravel()
    weighted = mdp.layout.map(lambda p, at_row, _: p * at_row(weights), mdp.probabilities)
    if mdp.chain_places is not None:
        weighted = sum_into(mdp.chain_layout.size, mdp.chain_places, weighted)
    elif isinstance(mdp.layout, Dense):
        weighted = weighted.reshape(mdp.num_actions, -1).sum(axis=0)
    return {
        "probabilities": weighted,
        "reward": sum_slots((policy * jnp.where(mdp.allowed, mdp.reward, 0)).T),
        "termination": sum_slots((policy * mdp.termination).T),
    }


def _is_per_action(reward: Any, shape: tuple[int, int]) -> bool:
    return reward.shape in (shape, shape[:1], (shape[0] * shape[1],))


def _per_action(reward: Any, shape: tuple[int, int]) -> Any:
    reward = checks.as_floats(reward, "reward").reshape(shape[0], -1)
    return (jnp if is_traced(reward) else np).broadcast_to(reward, shape)


def _forbidden(reward: Any, shape: tuple[int, int]) -> Any:
    """The actions whose reward is -inf; per transition, in every entry that is given."""
    if _is_per_action(reward, shape):
        return _per_action(reward, shape) == -np.inf
    if reward.shape not in ((shape[0] * shape[1], shape[0]), (*shape, shape[0])):
        raise ValueError(
            f"reward must have shape {shape} (per state and action), {shape[:1]} (per state) or "
            f"{(*shape, shape[0])} (per transition), not {reward.shape}."
        )
    if not is_sparse(reward):
        return (reward == -np.inf).all(axis=-1).reshape(shape)
    if is_traced(reward):
        return np.zeros(shape, bool)
    matrix = as_csr(reward, "reward")
    count = (matrix == -np.inf).sum(axis=1)
    return ((count > 0) & (count == np.diff(matrix.indptr))).reshape(shape)


def merge_actions(layout: Layout) -> dict[str, Any]:
    shape = (layout.shape[1],) * 2
    if isinstance(layout, Dense):
        return {"chain_layout": Dense(shape), "chain_places": None}
    if is_traced(layout):
        return {
            "chain_layout": coordinates(layout.rows() % shape[0], layout.columns(), shape),
            "chain_places": None,
        }
    rows, columns = host_coordinates(layout)
    rows = rows % shape[0]
    union = sp.csr_array((np.ones(rows.size, bool), (rows, columns)), shape=shape)
    merged, _ = pack(union, bool)
    return {"chain_layout": merged, "chain_places": locate(union, merged, rows, columns)}
