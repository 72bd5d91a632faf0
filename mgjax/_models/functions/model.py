"""A decision process that keeps its function, and makes matrices only of what is asked for."""

import numbers
import weakref
from contextlib import nullcontext
from functools import cached_property
from typing import Any

import jax
import numpy as np

from mgjax._jax.precise import Precise
from mgjax._jax.programs import compiled, detached, float_dtype
from mgjax._jax.pytree import assemble, assign, is_traced, register, replaced
from mgjax._limits import check_memory
from mgjax._models import checks, transitions
from mgjax._models.dynamics import Dynamics, Horizon
from mgjax._models.functions.backups import all_actions, summarise_advantages
from mgjax._models.functions.rows import all_rows, check_entries, rows_of, typical_entries
from mgjax._models.functions.rules import Rules
from mgjax._models.functions.spaces import Space
from mgjax._models.functions.traced import traced_table
from mgjax._models.mdp import MDP
from mgjax._models.moves import MoveList
from mgjax._models.mrp import MRP
from mgjax._models.process import describe_discount
from mgjax._sparse.convert import numpy_if_concrete

# A model with at most this many entries, before repeated ones are merged, is simply stored.
SMALL_MODEL = 2**22
# A model up to MERGING times that size is stored too, if it has at most FEW_ACTIONS actions, or if merging
# repeated targets shrinks it MERGING times to that size. Its matrix is then not much larger than one
# policy's, and sweeps over it are faster.
MERGING, FEW_ACTIONS = 4, 8

_LEAVES, _FIXED = ("rules", "_discount", "_complement", "actions"), ("_horizon", "estimated")
_NEVER_STORED = (
    "Control with one discount under 1, mdp.under(actions) and jax.grad of those outside jit need no matrix "
    "of all actions"
)
_SMALLER = "Use fewer states or outcomes"

# Models that differ only in their discount share one stored matrix.
_tables: "weakref.WeakKeyDictionary[Rules, MDP]" = weakref.WeakKeyDictionary()


def _from_stored(name: str) -> Any:
    return property(lambda model: getattr(model.stored, name))


def _all_branches(rules: Rules, states: jax.Array, actions: jax.Array) -> Any:
    return jax.tree.map(jax.numpy.ravel, jax.vmap(rules.whole_branches)(states, actions))


class FunctionMDP(MDP):
    """What `MDP.from_function` returns. Its leaves are its params and its discount.

    Attributes:
        space: the numbered states.
        params: as given, as JAX arrays.
        actions: from gymnax, [A, ...]: what each action is in the environment.
        estimated: whether its probabilities come from samples. Error bounds are then about the estimate.
    """

    rules: Rules
    actions: Any
    estimated: bool
    _discount: Precise
    _complement: Precise
    _horizon: Horizon
    # The nearest concrete model that this one was made from. A traced graph is coarsened as that one's is.
    _origin: "FunctionMDP | None" = None

    dynamics, rewards = _from_stored("dynamics"), _from_stored("rewards")
    substochastic, ends_outright = False, True

    @classmethod
    def read(
        cls,
        outcomes: Any,
        space: Any,
        num_actions: Any,
        discount: Any,
        params: Any,
        then: Any,
        complement: Any,
    ) -> "FunctionMDP":
        if not isinstance(num_actions, numbers.Integral) or num_actions < 1:
            raise ValueError(f"num_actions must be a positive whole number, not {num_actions!r}.")
        rules = Rules.read(outcomes, space, int(num_actions), params, then)
        check_memory(400.0 * rules.space.size, f"A model of {rules.space.size:,} states", "Use fewer states")
        model = assemble(cls, rules=rules, actions=None, estimated=False)
        return model._changed(**model._read_discount(discount, complement))._checked()

    def _changed(self, **fields: Any) -> "FunctionMDP":
        kept = {name: value for name, value in vars(self).items() if name in (*_LEAVES, *_FIXED)}
        model = assemble(FunctionMDP, **(kept | fields))
        origin = self._origin if is_traced(self.rules) else self
        return assign(model, _origin=origin) if is_traced(model.rules) else model

    def _checked(self) -> "FunctionMDP":
        """A small model is stored now, which finds its faults. A large one's are found when it is used."""
        if not self.is_large and not is_traced(
            rules := detached(self.rules) if is_traced(self.rules) else self.rules
        ):
            self._changed(rules=rules)._table()
        return self

    def _read_discount(self, discount: Any, complement: Any) -> dict[str, Any]:
        fields = checks.read_discount(discount, complement, self.num_states)
        return {f"_{name}": value for name, value in fields.items()}

    @property
    def space(self) -> Space:
        return self.rules.space

    @property
    def params(self) -> Any:
        return self.rules.params

    @property
    def num_states(self) -> int:
        return self.space.size

    @property
    def num_actions(self) -> int:
        return self.rules.num_actions

    @property
    def discount(self) -> jax.Array:
        return self._discount.working()

    @property
    def complement(self) -> jax.Array:
        return self._complement.working()

    @property
    def discounts(self) -> tuple[Precise, Precise]:
        """The discount and its complement."""
        return self._discount, self._complement

    @property
    def can_list_moves(self) -> bool:
        return self.num_states * self.num_actions * self.rules.full_width <= SMALL_MODEL

    def list_moves(self) -> MoveList:
        pairs = np.indices((self.num_states, self.num_actions), np.int32).reshape(2, -1)
        with nullcontext() if is_traced(self.rules) else jax.core.eval_context():
            branches = compiled(_all_branches, self.rules, *pairs)
        return MoveList(*pairs.repeat(self.rules.full_width, axis=1), *map(numpy_if_concrete, branches))

    @cached_property
    def is_large(self) -> bool:
        """Whether to run the function again and again, in place of storing its matrix."""
        rules, rows = self.rules, self.num_states * self.num_actions
        if self.can_list_moves:
            return False
        if is_traced(rules) or rows > SMALL_MODEL:
            return True
        if self.num_actions <= FEW_ACTIONS and rows * rules.full_width <= MERGING * SMALL_MODEL:
            return False
        if rules.width < MERGING**2:
            return True
        entries = typical_entries(rules)
        return entries * MERGING > rules.width or entries * rows > MERGING * SMALL_MODEL

    @property
    def reward(self) -> jax.Array:
        if not self.is_large or is_traced(self.rules):
            return self.rewards.working()
        return Precise(
            summarise_advantages(self.rules, (0, 1), np.zeros(self.num_states), all_actions)[0].T
        ).working()

    @cached_property
    def stored(self) -> MDP:
        """The same model as a matrix."""
        table = self._table()
        return replaced(table, dynamics=replaced(table.dynamics, **self._discount_fields()))

    def _discount_fields(self) -> dict[str, Any]:
        return {"discount": self._discount, "complement": self._complement, "horizon": self._horizon}

    def _table(self) -> MDP:
        rules, shape = self.rules, (self.num_states, self.num_actions)
        if is_traced(rules):
            check_entries(np.prod(shape, dtype=float) * rules.full_width, _NEVER_STORED)
            actions = np.arange(shape[1], dtype=np.int32).repeat(shape[0]).reshape(shape[::-1])
            table, ending, reward = traced_table(rules, actions)
            if origin := self._origin:
                table.similar = lambda: origin.dynamics.table.pattern
            rounding = float(np.finfo(float_dtype()).eps)
            return assemble(MDP)._read(table, rounding, reward, None, False, ending, self._discount_fields())
        if rules not in _tables:
            rows = all_rows(rules, np.arange(shape[0], dtype=np.int32), _NEVER_STORED)
            _tables[rules] = MDP(rows.matrix, rows.reward, 0, termination=rows.ending.reshape(shape))
        return _tables[rules]

    def under(self, policy: Any) -> MRP:
        """The chain of actions [S], or of probabilities [S, A]. A large model makes only that chain."""
        if not self.is_large or (np.ndim(policy) == 2 and is_traced((self.rules, policy))):
            chain = self.stored.under(policy)
            return assign(chain, _source=(self, chain._source[1]))
        shape = self.num_states, self.num_actions
        if is_traced((self.rules, policy)):
            return self._traced_chain(checks.read_vector(policy, "policy", shape[0]))
        policy = checks.read_policy(policy, np.broadcast_to(True, shape))
        if policy.ndim == 1:
            rows = rows_of(self.rules, np.arange(shape[0], dtype=np.int32), policy, _SMALLER)
        else:
            states, actions = (part.astype(np.int32) for part in np.nonzero(policy))
            weights = policy[states, actions] / policy.sum(axis=1)[states]
            rows = rows_of(self.rules, states, actions, _SMALLER, weights)
        checks.require(rows.reward > -np.inf, lambda i: checks.FORBIDDEN.format(checks.at(i)))
        chain = MRP(rows.matrix, rows.reward, 0, termination=rows.ending)
        return replaced(chain, dynamics=replaced(chain.dynamics, **self._discount_fields()))

    def _traced_chain(self, policy: Any) -> MRP:
        check_entries(float(self.num_states) * self.rules.full_width, _SMALLER)
        table, ending, reward = traced_table(self.rules, policy.astype(np.int32))
        if origin := self._origin if is_traced(self.rules) else self:
            table.similar = lambda: (
                origin.dynamics.table.pattern.merged
                if is_traced(policy)
                else origin.under(policy).dynamics.table.pattern
            )
        valid = (policy == policy.astype(np.int32)) & (policy >= 0) & (policy < self.num_actions)
        rounding = float(np.finfo(float_dtype()).eps)
        fields = transitions.read_transition(table, (self.num_states,), rounding, False, ending)[0]
        return assemble(
            MRP,
            dynamics=Dynamics(**fields, **self._discount_fields()),
            rewards=Precise.of(jax.numpy.where(valid, reward, np.nan)),
            entry_rewards=None,
            substochastic=False,
            ends_outright=True,
        )

    def replace(
        self, *, params: Any = None, discount: Any = None, complement: Any = None, **parts: Any
    ) -> MDP:
        """A copy with new params or a new discount, which may be traced. Its space stays as it is.

        With `transition`, `reward` or `termination`, the copy is a plain matrix.
        """
        model = self
        if discount is not None or complement is not None:
            model = model._changed(**self._read_discount(discount, complement))
        if params is not None:
            model = model._changed(rules=self.rules.with_params(params))._checked()
        return model.stored.replace(**parts) if any(part is not None for part in parts.values()) else model

    def _for_jax(self) -> "FunctionMDP":
        return self

    def __repr__(self) -> str:
        origin = "estimated from samples" if self.estimated else "from a function"
        return f"MDP({self.space}, {self.num_actions} actions, {describe_discount(self._discount)}, {origin})"


register(FunctionMDP, _LEAVES, _FIXED)
