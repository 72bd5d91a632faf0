"""The Markov decision process."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.sparse import BCOO

from mgjax._jax.forms import namespace
from mgjax._jax.precise import Precise, precisely
from mgjax._jax.pytree import Leaf, assemble, assign, is_traced, pytree, replaced
from mgjax._models import checks, readers, transitions
from mgjax._models.dynamics import Dynamics, by_action
from mgjax._models.gymnasium import read_table
from mgjax._models.moves import MoveList
from mgjax._models.mrp import MRP
from mgjax._models.pairs import Pairs
from mgjax._models.process import Process
from mgjax._models.rewards import read_transition_rewards
from mgjax._sparse.convert import as_csr, is_sparse, numpy_if_concrete
from mgjax._sparse.operators import chosen

if TYPE_CHECKING:
    from mgjax._models.functions.model import FunctionMDP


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
        termination: [S, A], the chance of ending the episode, however small. Its row sums to the rest.
        complement: 1 - discount, in place of the discount. float32 holds it well when the discount is near 1.

    Attributes:
        reward: [S, A], the expected reward; -inf where the action is forbidden.
        termination: [S, A], the chance of ending the episode.

    Examples:
        >>> mg.MDP([[[1], [1]]], reward=[[1, 2]], discount=0.5)
        MDP(1 states, 2 actions, discount 0.5, dense)
    """

    permitted: Leaf  # `allowed` as given
    emptied: Leaf  # the rows of forbidden actions that were invalid
    outcomes: MoveList | None  # from Gymnasium, where moves to one successor can pay different rewards

    def __init__(
        self,
        transition: Any,
        reward: Any,
        discount: Any = None,
        allowed: Any = None,
        substochastic: bool = False,
        *,
        termination: Any = None,
        complement: Any = None,
    ) -> None:
        table = readers.as_table(transition, "transition")
        discounts = checks.read_discount(discount, complement, table.shape[-1] if table.shape else 0)
        self._read(
            table, checks.rounding_of(transition), reward, allowed, substochastic, termination, discounts
        )

    def _read(
        self,
        table: Any,
        rounding: float,
        reward: Any,
        allowed: Any,
        substochastic: bool,
        termination: Any,
        discounts: Any,
    ) -> "MDP":
        num_actions = readers.count_actions(table.shape)
        shape = table.shape[-1], num_actions
        allowed = np.ones(shape, bool) if allowed is None else checks.as_floats(allowed, "allowed") != 0
        if allowed.shape != shape:
            raise ValueError(f"allowed must have shape {shape}, not {allowed.shape}.")
        reward = reward if isinstance(reward, Precise) else readers.as_table(reward, "reward")
        possible = allowed & ~_forbidden(reward, shape)
        fields, valid = transitions.read_transition(
            table, shape, rounding, substochastic, termination, possible
        )
        assign(self, dynamics=Dynamics(**fields, **discounts), permitted=allowed, emptied=~valid)
        assign(
            self,
            substochastic=bool(substochastic),
            ends_outright=termination is not None and not substochastic,
        )
        return assign(self, **self._read_reward(reward, possible))

    def _read_reward(self, table: Any, allowed: Any) -> dict[str, Any]:
        shape, entries = (self.num_states, self.num_actions), None
        if isinstance(table, Precise):
            rewards = table
        elif _is_per_action(table, shape):
            rewards = Precise.of(_per_action(table, shape))
        else:
            entries, rewards = read_transition_rewards(table, self.dynamics)
        emptied = numpy_if_concrete(self.emptied)
        if not is_traced((rewards, allowed, emptied)):
            reward = np.where(allowed, rewards.exact(), -np.inf)
            checks.check_reward(reward, may_forbid=True)
            checks.require(
                ~emptied | (reward == -np.inf),
                lambda i: f"reward allows an action whose row is invalid{checks.at(i)}. Keep it -inf.",
            )
            checks.require(
                np.isfinite(reward.T, order="C").any(axis=0),
                lambda i: (
                    f"allowed leaves no action{checks.at(i)}. Give it one that pays 0 and stays or ends."
                ),
            )
            rewards = Precise(reward)
        else:
            rewards = precisely(_masked, rewards, allowed, emptied)
        return {"rewards": rewards, "entry_rewards": entries, "outcomes": None}

    @classmethod
    def from_pairs(
        cls,
        states: Any,
        actions: Any,
        transition: Any,
        reward: Any,
        discount: Any = None,
        substochastic: bool = False,
        *,
        termination: Any = None,
        complement: Any = None,
    ) -> "MDP":
        """A model with one row for each legal pair of a state and an action. The others are forbidden.

        Args:
            states, actions: [pairs] whole numbers, in any order. No pair may be repeated.
            transition: [pairs, S], dense or sparse.
            reward: [pairs], or per transition [pairs, S].
            termination: [pairs].

        Examples:
            >>> MDP.from_pairs([0, 0, 1], [0, 1, 0], [[1, 0], [0, 1], [0, 1]], [1, 5, 0], 0.9)
            MDP(2 states, 2 actions, discount 0.9, sparse)
        """
        table = transition if is_sparse(transition) else checks.as_floats(transition, "transition")
        pairs = Pairs(states, actions, table.shape)
        return assemble(cls)._read(
            pairs.spread(table, "transition", True),
            checks.rounding_of(transition),
            pairs.spread_reward(reward),
            pairs.allowed,
            substochastic,
            None if termination is None else pairs.spread(termination, "termination", False),
            checks.read_discount(discount, complement, pairs.shape[0]),
        )

    @classmethod
    def from_gymnasium(cls, env: Any, discount: Any = None, *, complement: Any = None) -> "MDP":
        """The model of a toy-text environment, from its table `P`.

        A transition marked `terminated` pays its reward and ends the episode. Wrappers, the time
        limit among them, are not part of the model.
        """
        transition, reward, termination, outcomes = read_table(env)
        model = cls(
            transition, reward, discount, substochastic=True, termination=termination, complement=complement
        )
        return assign(model, outcomes=outcomes)

    @classmethod
    def from_function(
        cls,
        outcomes: Callable[[Any, Any, Any], Any],
        space: Any,
        num_actions: int,
        discount: Any = None,
        params: Any = None,
        then: Callable[[Any, Any], Any] | None = None,
        *,
        complement: Any = None,
    ) -> "FunctionMDP":
        """The model of a pure JAX function of one state and one action. A large one is never stored.

        Args:
            outcomes: `(state, action, params) -> (next_states, probabilities, rewards, terminated)`, each
                with K outcomes along axis 0, or with one that stands for all. A reward of -inf forbids the
                action. An outcome that is terminated pays its reward, and its next state is ignored.
            space: a `Lattice`, a `Grid` or `Reachable`.
            params: any pytree of arrays. `replace(params=)` changes them, and is differentiable.
            then: `(state, params) -> ` the same four, for what chance does after any action. The two make
                one step: their rewards add up, and the discount applies once.

        Examples:
            >>> from mgjax import Lattice
            >>> def walk(state, action, params):
            ...     return state + action, 1.0, -1.0, state[0] + action == 10
            >>> MDP.from_function(walk, Lattice(10), num_actions=2, discount=0.9)
            MDP(Lattice((10,)), 2 actions, discount 0.9, from a function)
        """
        from mgjax._models.functions.model import FunctionMDP  # a subclass, so it cannot be imported above

        return FunctionMDP.read(outcomes, space, num_actions, discount, params, then, complement)

    @classmethod
    def from_gymnax(
        cls,
        env: Any,
        discount: Any = None,
        params: Any = None,
        space: Any = None,
        num_samples: int | None = None,
        *,
        actions: Any = None,
        complement: Any = None,
    ) -> "FunctionMDP":
        """The model of a gymnax environment, without its time limit. `mdp.space` takes its states.

        Args:
            params: the environment's, if not its default ones.
            space: for continuous states, a `Grid` over the fields of the state in their order, without
                `time`. By default, the states that can be reached from a reset.
            num_samples: for a random step, how many to draw for each state and action. The model is then
                an estimate.
            actions: the environment's actions to choose among. By default all, or nine evenly spaced ones
                along each continuous axis. They become `mdp.actions`.
        """
        from mgjax._models.functions.gymnax import read_environment

        return read_environment(env, discount, params, space, num_samples, actions, complement)

    @property
    def num_actions(self) -> int:
        return self.dynamics.termination.shape[-2]

    @property
    def allowed(self) -> jax.Array:
        """[S, A] booleans."""
        return self.reward != -np.inf

    @property
    def transition(self) -> jax.Array | BCOO:
        """Dense [S, A, S] if it was given dense, and otherwise BCOO [S * A, S], which may hold zeros."""
        return self._as_jax(self.normalised_table())

    def under(self, policy: Any) -> MRP:
        """The chain that follows `policy`: actions [S], or probabilities [S, A]. It may be traced.

        Every policy's chain has the same layout, so one compiled program and one hierarchy serve all.
        """
        allowed = self.allowed if is_traced(self.rewards) else self.rewards.exact() != -np.inf
        policy = checks.read_policy(policy, allowed)
        policy = policy if policy.ndim == 1 else Precise.of(policy)
        # These are mixed separately, so that a traced reward leaves the probabilities concrete.
        dynamics, rewards = self.dynamics.under(policy), precisely(_mix_rewards, self.rewards, policy)
        fields = {"substochastic": self.substochastic, "ends_outright": self.ends_outright}
        chain = assemble(MRP, dynamics=dynamics, rewards=rewards, entry_rewards=None, **fields)
        return assign(chain, _source=(self, policy))

    @property
    def can_list_moves(self) -> bool:
        return True

    def list_moves(self) -> MoveList:
        return self.outcomes or Process.list_moves(self)

    def replace(
        self,
        *,
        transition: Any = None,
        reward: Any = None,
        discount: Any = None,
        termination: Any = None,
        complement: Any = None,
    ) -> "MDP":
        """A copy with new parts, which may be traced."""
        model = self
        if transition is not None or termination is not None:
            if reward is None and self.entry_rewards is not None:
                raise ValueError("The reward is per transition, so pass reward together with transition.")
            transition, termination = self._moves_for(transition, termination)
            table = readers.as_table(transition, "transition")
            if (table.shape[-1], readers.count_actions(table.shape)) != self.rewards.shape:
                raise ValueError(f"transition has shape {table.shape}, which does not fit {self}.")
            discounts = {name: getattr(self.dynamics, name) for name in ("discount", "complement", "horizon")}
            reward, rounding = self.rewards if reward is None else reward, checks.rounding_of(transition)
            model = assemble(MDP)._read(
                table, rounding, reward, self.permitted, self.substochastic, termination, discounts
            )
        elif reward is not None:
            reward = readers.as_table(reward, "reward")
            allowed = numpy_if_concrete(self.permitted) & ~_forbidden(reward, self.rewards.shape)
            model = replaced(model, **self._read_reward(reward, allowed))
        return model._with_discount(discount, complement)

    def __repr__(self) -> str:
        return self._describe(f"{self.num_states:,} states, {self.num_actions} actions")


def require_mdp(mdp: Any) -> None:
    if not isinstance(mdp, MDP):
        raise TypeError(f"Expected an MDP, not {type(mdp).__name__}. For an MRP, call evaluate.")


def _mix_rewards(reward: Any, policy: Any) -> Any:
    return chosen(by_action(policy), reward.T)


def _masked(reward: jax.Array, allowed: jax.Array, emptied: jax.Array) -> jax.Array:
    """-inf for a forbidden action, and NaN for one that is allowed although its row is invalid."""
    return jnp.where(allowed, jnp.where(emptied & (reward != -np.inf), np.nan, reward), -np.inf)


def _is_per_action(reward: Any, shape: tuple[int, ...]) -> bool:
    return reward.shape in (shape, shape[:1], (shape[0] * shape[1],))


def _per_action(reward: Any, shape: tuple[int, ...]) -> Any:
    reward = checks.as_floats(reward, "reward").reshape(shape[0], -1)
    return namespace(reward).broadcast_to(reward, shape)


def _forbidden(reward: Any, shape: tuple[int, ...]) -> Any:
    """The actions whose reward is -inf; per transition, in every entry that is given."""
    if isinstance(reward, Precise):
        return (reward.working() if is_traced(reward) else reward.exact()) == -np.inf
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
