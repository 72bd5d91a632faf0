"""The simulator of a known model, in whichever form suits the model and who acts."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from mgjax._jax.checking import unchecked
from mgjax._jax.pytree import is_traced
from mgjax._models import checks
from mgjax._models.functions.model import FunctionMDP
from mgjax._models.mdp import MDP
from mgjax._models.mrp import MRP
from mgjax._sparse.convert import numpy_if_concrete
from mgjax.td._arguments import put, read_count
from mgjax.td.simulators.base import Simulator
from mgjax.td.simulators.chain import chain_simulator, policy_simulator
from mgjax.td.simulators.choices import state_choices
from mgjax.td.simulators.moves import discounts
from mgjax.td.simulators.policies import UNCOVERED, KnownPolicy, require_no_target
from mgjax.td.simulators.rules_world import RulesWorld
from mgjax.td.simulators.table_world import TableWorld
from mgjax.td.simulators.visits import read_start
from mgjax.td.simulators.world import WorldSimulator


@unchecked()
def simulator(
    model: MRP | MDP,
    iid: bool = False,
    start: Any = None,
    max_episode_steps: int | None = None,
    *,
    policy: Any = None,
    target: Any = None,
) -> Simulator:
    """Transitions of a known chain or decision process. A step costs O(log of the longest row).

    An episode ends by termination, or after one step in an absorbing state, and the next one begins.
    Rewards are those of the outcome that was drawn, and not their mean.

    Args:
        model: an `MRP` or an `MDP`. `start` is needed if its transitions are traced, or if its reward is
            and some states trap a trajectory.
        iid: whether every step begins afresh from `start`. Traces then have nothing to follow.
        start: a state or a distribution. By default the stationary distribution; but episodes begin
            uniformly, and so does a learner that acts.
        max_episode_steps: truncate each episode after this many steps.
        policy: for an MDP, the behaviour: actions [S] or probabilities [S, A]. Without it the learner acts.
        target: the policy to learn about, if it is another. Transitions then carry a `ratio`.

    Examples:
        >>> coin = MDP([[[1], [1]]], [[0, 1]], 0.9)
        >>> off_policy = simulator(coin, policy=[[0.5, 0.5]], target=[1])
        >>> drawn = td.sample(jax.random.key(0), off_policy, 100)
        >>> bool((drawn.ratio == 2 * drawn.action).all())
        True
    """
    if not isinstance(model, MRP | MDP):
        raise TypeError(f"model must be an MRP or an MDP, not {type(model).__name__}.")
    if np.ndim(iid):
        raise TypeError("The second argument is iid. Pass a policy by name: policy=.")
    if max_episode_steps is not None:
        max_episode_steps = read_count(max_episode_steps, "max_episode_steps")
    size = model.num_states
    start = None if start is None else numpy_if_concrete(read_start(start, size))
    if isinstance(model, MRP):
        if policy is not None or target is not None:
            raise TypeError("A chain has no actions. For policy= or target=, pass the MDP.")
        return chain_simulator(model, model.list_moves(), iid, start, max_episode_steps)

    longest = 1 if iid else max_episode_steps
    if policy is None:
        require_no_target(target)
    else:
        policy, target = read_table_policies(model, policy, target)
    if isinstance(model, FunctionMDP) and not model.can_list_moves:
        starts = state_choices(np.full(size, 1 / size) if start is None else start)
        world = RulesWorld(model.rules, starts, *map(put, discounts(model)))
        as_function = partial(_as_function, model.num_actions)
        fixed = None if policy is None else KnownPolicy(as_function(policy), as_function(target))
        return WorldSimulator(world, fixed, longest)
    if policy is not None:
        return policy_simulator(model, policy, target, iid, start, max_episode_steps)
    return WorldSimulator(
        TableWorld.of([model], [np.arange(size)], start, longest is not None), None, longest
    )


def read_table_policies(mdp: MDP, policy: Any, target: Any) -> tuple[Any, Any]:
    """Each as actions [S] or probabilities [S, A]. The behaviour must take all the target's actions."""
    allowed = np.broadcast_to(True, (mdp.num_states, mdp.num_actions))
    if mdp.can_list_moves:
        allowed = numpy_if_concrete(mdp.reward) != -np.inf
    policy = checks.read_policy(policy, allowed)
    if target is None:
        return policy, None
    target = checks.read_policy(target, allowed)
    taken, wanted = (
        table > 0 if table.ndim == 2 else table[:, None] == np.arange(mdp.num_actions)
        for table in (policy, target)
    )
    if is_traced((policy, target)):
        covered = (taken | ~wanted).all(axis=1, keepdims=True)
        return policy, jnp.where(covered, target if target.ndim == 2 else wanted, np.nan)
    checks.require(taken | ~wanted, lambda i: UNCOVERED.format(checks.at(i)))
    return policy, target


def _as_function(num_actions: int, table: Any) -> Any:
    if table is None:
        return None
    if table.ndim == 2:
        return Partial(_row_of, put(table))
    return Partial(_certain, put(table, np.int32), np.arange(num_actions, dtype=np.int32))


def _row_of(table: jax.Array, state: jax.Array) -> jax.Array:
    return table[state]


def _certain(chosen: jax.Array, actions: jax.Array, state: jax.Array) -> jax.Array:
    return jnp.asarray(actions) == chosen[state]
