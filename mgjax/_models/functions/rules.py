"""A function and its space, as the moves of one state and one action between numbered states."""

import math
from functools import cached_property, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from mgjax._jax.checking import unchecked
from mgjax._jax.pytree import Leaf, pytree, replaced, static
from mgjax._jax.tracing import Traced, as_arrays, shapes_of
from mgjax._models.checks import sum_tolerance
from mgjax._models.functions.outcomes import Function, Outcomes, checked, composed
from mgjax._models.functions.reachable import Reachable
from mgjax._models.functions.spaces import Space, show


class Moves(NamedTuple):
    """One row of a model. The chances and the ending add up to 1, and a target may be repeated."""

    targets: Leaf  # [W]
    chances: Leaf  # [W]
    ending: Leaf
    reward: Leaf  # expected; -inf if forbidden, and NaN if the function's result is invalid


@pytree
class Rules:
    space: Space
    params: Any
    step: Traced
    chance: "Rules | None"  # `then`, the random event after every action, as rules with one action
    function: Function = static()
    template: Any = static()  # the shapes of the state that `step` takes
    num_actions: int = static()
    num_outcomes: int = static()

    @classmethod
    def read(cls, outcomes: Any, space: Any, num_actions: int, params: Any, then: Any) -> "Rules":
        if not callable(outcomes) or not (then is None or callable(then)):
            raise TypeError("outcomes and then must be functions. For a matrix, call MDP(transition, ...).")
        if not isinstance(space, Space):
            raise TypeError(f"space must be a Lattice, a Grid or Reachable, not {type(space).__name__}.")
        params, function = as_arrays(params), checked(outcomes, "outcomes")
        after = then and checked(lambda state, _, params: then(state, params), "then")
        if isinstance(space, Reachable):
            # A state between `outcomes` and `then` need not be a state of the model, so the two are composed
            # and the search never sees it.
            function, after = composed(function, after) if after else function, None
            space = space.searched(function, num_actions, params)
        return cls._trace(
            function, space, num_actions, params, after and cls._trace(after, space, 1, params, None)
        )

    @classmethod
    def _trace(cls, function: Function, space: Space, num_actions: int, params: Any, chance: Any) -> "Rules":
        step, result = Traced.of(
            function, space.template, jax.ShapeDtypeStruct((), np.int32), shapes_of(params)
        )
        leaves, structure = jax.tree.flatten(space.template)
        template = structure, tuple(leaves)
        return cls(space, params, step, chance, function, template, num_actions, result.rewards.size)

    def with_params(self, params: Any) -> "Rules":
        params = as_arrays(params)
        chance = self.chance and self.chance.with_params(params)
        if shapes_of(params) == shapes_of(self.params):
            return replaced(self, params=params, chance=chance)
        return self._trace(self.function, self.space, self.num_actions, params, chance)

    @property
    def width(self) -> int:
        """The number of targets of one action, before `then` is applied."""
        return self.num_outcomes * self.space.num_corners

    @property
    def full_width(self) -> int:
        """The number of targets of one action, after `then` is applied."""
        return self.width * (self.chance.width if self.chance else 1)

    @cached_property
    def footprint(self) -> int:
        """About how many numbers it takes to work out one action's moves."""
        return self.width + self.num_outcomes * (sum(math.prod(leaf.shape) for leaf in self.template[1]) // 4)

    def outcomes(self, index: Any, action: Any) -> Outcomes:
        leaves = zip(jax.tree.leaves(self.space.state(index)), self.template[1], strict=True)
        return self.step([leaf.astype(like.dtype) for leaf, like in leaves], action, self.params)

    @unchecked()
    def moves(self, index: Any, action: Any, dtype: Any) -> Moves:
        """For one traced pair. The function keeps its own dtypes, and the rest is in `dtype`."""
        outcomes = self.outcomes(index, action)
        targets, weights, inside = self.space.corners(outcomes.successors, dtype)
        given, rewards, ends = outcomes.probabilities, outcomes.rewards.astype(dtype), outcomes.terminated
        least, tolerance = _limits(given.dtype)
        # An outcome of chance 0 stays in the row, since its derivative may not be 0.
        shares = jnp.where(given < 0, 0, given).astype(dtype)
        faults = (given < least) | outcomes.happens & ~(jnp.isfinite(rewards) & (ends | inside))
        total = jnp.where(faults, np.nan, shares).sum()
        valid, forbidden = abs(total - 1) <= tolerance, outcomes.forbidden
        shares = jnp.where(valid & ~forbidden, shares, 0) / jnp.where(valid, total, 1)
        reward = (shares * jnp.where(jnp.isfinite(rewards), rewards, 0)).sum()
        goes_on = (inside & ~ends)[:, None]
        return Moves(
            jnp.where(goes_on, targets, index).ravel(),
            jnp.where(goes_on, shares[:, None] * weights, 0).ravel(),
            jnp.where(valid & ~forbidden, jnp.where(ends, shares, 0).sum(), 1),
            jnp.where(forbidden, -np.inf, jnp.where(valid, reward, np.nan)),
        )

    def branches(self, index: Any, action: Any) -> tuple[jax.Array, jax.Array, jax.Array]:
        """The target, chance and own reward of each outcome at each corner, [W]. An ending's target is -1.

        If the action is forbidden or its result invalid, every reward is that of `moves`: -inf or NaN.
        """
        outcomes, dtype = self.outcomes(index, action), self.step.dtype
        targets, weights, _ = self.space.corners(outcomes.successors, dtype)
        ends = (outcomes.terminated | ~outcomes.happens)[:, None]
        shares = jnp.where(outcomes.happens, outcomes.probabilities, 0).astype(dtype)
        chances = (shares / shares.sum())[:, None] * jnp.where(ends, 1 / targets.shape[1], weights)
        mean = lax.stop_gradient(self.moves(index, action, dtype).reward)
        valid, rewards = jnp.isfinite(mean), jnp.where(outcomes.happens, outcomes.rewards, 0)
        return (
            jnp.where(ends | ~valid, -1, targets).ravel(),
            jnp.where(valid, chances, 1 / targets.size).ravel(),
            jnp.where(valid, rewards, mean).repeat(targets.shape[1]),
        )

    def whole_branches(self, index: Any, action: Any) -> tuple[jax.Array, jax.Array, jax.Array]:
        """`branches`, each followed by the branches of `then`."""
        targets, chances, rewards = self.branches(index, action)
        if self.chance is None:
            return targets, chances, rewards
        after = jax.vmap(self.chance.branches, (0, None))(jnp.maximum(targets, 0), np.int32(0))
        stops = ((targets < 0) | (chances == 0))[:, None]
        return (
            jnp.where(stops, -1, after[0]).ravel(),
            (chances[:, None] * jnp.where(stops, 1 / self.chance.width, after[1])).ravel(),
            (rewards[:, None] + jnp.where(stops, 0, after[2])).ravel(),
        )

    def unchecked_moves(self, index: Any, action: Any) -> tuple[jax.Array, jax.Array]:
        """The targets and chances of moves that are known to be valid, in float64 and not normalised."""
        outcomes = self.outcomes(index, action)
        targets, weights, _ = self.space.corners(outcomes.successors, np.float64)
        chances = jnp.where((outcomes.probabilities > 0) & ~outcomes.terminated, outcomes.probabilities, 0)
        return targets.ravel(), (chances.astype(np.float64)[:, None] * weights).ravel()

    @unchecked()
    def differentiable_moves(self, indices: jax.Array, actions: jax.Array) -> Moves:
        """The moves of these pairs, in the dtype of JAX's mode.

        A forbidden action often takes a root or a logarithm of a negative number, whose NaN would spread to
        the whole gradient. So a valid pair is differentiated in its place.
        """
        run = jax.vmap(partial(Rules.moves, dtype=self.step.dtype), (None, 0, 0))
        plain = run(lax.stop_gradient(self), indices, actions)
        valid = jnp.isfinite(plain.reward)
        moves = run(self, *(jnp.where(valid, part, part[valid.argmax()]) for part in (indices, actions)))
        return jax.tree.map(lambda new, old: jnp.where(valid, new.T, old.T).T, moves, plain)

    def describe(self, index: int) -> str:
        return f"state {index} = {show(self.space.state(np.asarray(index, np.int32)))}"

    def explain(self, index: int, action: int, name: str = "outcomes") -> str:
        """Why the moves of this pair are invalid, or those of `then` after them."""
        with jax.core.eval_context():
            outcomes = jax.tree.map(np.asarray, self.outcomes(np.asarray(index, np.int32), np.int32(action)))
        given, rewards = outcomes.probabilities.astype(float), outcomes.rewards
        least, tolerance = _limits(outcomes.probabilities.dtype)
        start = (
            f"At {self.describe(index)}{f', action {action}' if name == 'outcomes' else ''}, {name} returns"
        )
        with np.errstate(all="ignore"):
            inside = self.space.corners(outcomes.successors, np.float64)[2]
        if (wrong := ~(given >= least)).any():
            return f"{start} the probability {given[wrong][0]:g} for outcome {wrong.argmax()}."
        if not abs(given.sum() - 1) <= tolerance:
            return (
                f"{start} probabilities that sum to {given.sum():.7g}, not 1. A scalar counts for each of "
                f"the {given.size} outcomes. Mark an outcome that ends the episode as terminated."
            )
        if (wrong := (given > 0) & ~np.isfinite(rewards)).any():
            return f"{start} the reward {rewards[wrong][0]:g}. Only -inf may be infinite."
        wrong = (given > 0) & ~outcomes.terminated & ~inside
        successor = jax.tree.map(lambda leaf: leaf[wrong.argmax()], outcomes.successors)
        start = f"{start} the successor {show(successor)}"
        if any(not np.isfinite(leaf).all() for leaf in jax.tree.leaves(successor)):
            return f"{start}, which holds NaN or infinity."
        if isinstance(self.space, Reachable):
            return f"{start}, which is outside the states that were found. Build the model anew."
        return f"{start}, which is outside {self.space}. Clip it, or forbid the action by a reward of -inf."


def _limits(dtype: Any) -> tuple[float, float]:
    """The most negative probability that counts as 0 (`1 - sum` can round below 0), and a sum's tolerance."""
    eps = float(jnp.finfo(dtype).eps)
    return -min(16 * eps, sum_tolerance(eps)), sum_tolerance(eps)
