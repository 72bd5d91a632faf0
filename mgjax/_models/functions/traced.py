"""The rows of a model whose params are traced: as a stored table, or as an operator that stores nothing."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from mgjax._jax.blocks import BLOCK
from mgjax._jax.checking import unchecked
from mgjax._jax.precise import Precise
from mgjax._jax.programs import compiled
from mgjax._jax.pytree import Leaf, assemble, pytree, replaced, static
from mgjax._models.functions.rules import Moves, Rules
from mgjax._models.tables import Table
from mgjax._sparse.layouts import Padded
from mgjax._sparse.matrices import Merging
from mgjax._sparse.operators import chosen


def _chance_moves(chance: Rules) -> Moves:
    states = jnp.arange(chance.space.size, dtype=np.int32)
    return chance.differentiable_moves(states, 0 * states)


def _expected(moves: Moves, rewards: jax.Array) -> jax.Array:
    """The reward plus the expected reward of `then`. A non-finite one counts only if it can be reached."""
    later = rewards[moves.targets]
    finite = jnp.isfinite(later)
    terms = jnp.where(~finite & (moves.chances > 0), later, moves.chances * jnp.where(finite, later, 0))
    return moves.reward + terms.sum(axis=-1)


def _slots(rules: Rules, actions: jax.Array) -> Moves:
    """For actions [A, S]: targets and chances [W, A * S], and the rest [S, A]."""
    states = jnp.broadcast_to(jnp.arange(actions.shape[1], dtype=np.int32), actions.shape)
    moves = rules.differentiable_moves(states.ravel(), actions.ravel())
    if rules.chance is not None:
        after = _chance_moves(rules.chance)
        moves = Moves(
            after.targets[moves.targets],
            moves.chances[:, :, None] * after.chances[moves.targets],
            moves.ending + (moves.chances * after.ending[moves.targets]).sum(axis=1),
            _expected(moves, after.reward),
        )
    wide = (part.reshape(actions.size, -1).T for part in moves[:2])
    return Moves(*wide, *(part.reshape(actions.shape).T for part in moves[2:]))


@unchecked()
def traced_table(rules: Rules, actions: Any) -> tuple[Table, jax.Array, jax.Array]:
    """The table, the chance of ending and the reward: of a policy [S], or of all actions [A, S]."""
    moves, size = compiled(_slots, rules, actions.reshape(-1, rules.space.size)), rules.space.size
    none = np.zeros(0, np.int32)
    merging = Merging(Padded(moves.targets.reshape(-1, size), none, none, (size, size)), None)
    table = assemble(
        Table,
        layout=Padded(moves.targets, none, none, (actions.size, size)),
        values=Precise.of(moves.chances.ravel()),
        merging=merging if actions.ndim == 2 else None,
    )
    return table, moves.ending.reshape(actions.shape[::-1]), moves.reward.reshape(actions.shape[::-1])


@pytree
class MatrixFree:
    """I - γP for derivatives, with the methods of `Dynamics` and `Operator` that those use.

    Reverse mode runs each block again, so it keeps only a few numbers for each state and action.
    """

    rules: Rules
    discount: Leaf
    complement: Leaf
    actions: Leaf | None  # [S], if only these count
    policy: Leaf | None = None  # mixes the actions into a chain
    transposed: bool = static(default=False)
    varies: bool = static(default=True)  # if not, the function is asked for no derivatives

    @property
    def _rules(self) -> Rules:
        return self.rules if self.varies else lax.stop_gradient(self.rules)

    def operator(self, closed: Any = None) -> "MatrixFree":
        return self

    def under(self, policy: jax.Array) -> "MatrixFree":
        return replaced(self, policy=policy)

    @property
    def T(self) -> "MatrixFree":
        return replaced(self, transposed=not self.transposed)

    def _over_pairs(self, function: Any) -> jax.Array:
        """`function(state, moves)` as [A, S]."""
        rules, states = self._rules, jnp.arange(self.rules.space.size, dtype=np.int32)

        def of_state(state: jax.Array) -> jax.Array:
            actions = (
                jnp.arange(rules.num_actions, dtype=np.int32)
                if self.actions is None
                else self.actions[state, None]
            )
            return function(state, rules.differentiable_moves(jnp.full_like(actions, state), actions))

        size = max(BLOCK // (rules.footprint * (rules.num_actions if self.actions is None else 1)), 1)
        count = -(-states.size // size)
        blocks = jnp.resize(states, (count, -(-states.size // count)))
        return lax.collapse(lax.map(jax.checkpoint(jax.vmap(of_state)), blocks), 0, 2)[: states.size].T

    def rewards(self) -> jax.Array:
        """[S, A]."""
        later: Any = (chance := self._rules.chance) and _chance_moves(chance).reward
        return self._over_pairs(lambda _, moves: moves.reward if later is None else _expected(moves, later)).T

    def by_differences(self, *parts: jax.Array) -> jax.Array:
        def fall(state: Any, moves: Moves, later: Any) -> jax.Array:
            """v - Pv, where `later` is the same for the step of `then`."""
            steps = sum(part[state, None] - part[moves.targets] for part in parts)
            steps = steps if later is None else steps + later[moves.targets]
            return moves.ending * parts[0][state] + (moves.chances * steps).sum(axis=-1)

        chance = self._rules.chance
        later = chance and fall(jnp.arange(parts[0].size), _chance_moves(chance), None)
        image = self.complement * parts[0][None] + self.discount * self._over_pairs(
            lambda state, moves: fall(state, moves, later)
        )
        return image if self.policy is None else chosen(self.policy, image)

    def __matmul__(self, vector: jax.Array) -> jax.Array:
        if not self.transposed:
            return self.by_differences(vector)
        return jax.vjp(self.by_differences, jnp.zeros_like(vector))[1](vector)[0]
