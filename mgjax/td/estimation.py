"""The chain or decision process that a set of transitions describes."""

from typing import Any

import numpy as np
import scipy.sparse as sp

from mgjax._limits import check_index_range, check_memory
from mgjax._models.mdp import MDP
from mgjax._models.mrp import MRP
from mgjax.td._arguments import read_count
from mgjax.td.transition import Transition, check_actions, check_states, flatten


def _estimate(
    transitions: Transition, actions: Any, weights: np.ndarray, num_states: int, num_actions: int
) -> tuple[dict[str, Any], np.ndarray]:
    """A model's arguments, with row `s * A + a`, and which rows have samples."""
    check_states(transitions, num_states)
    here, size = np.ravel(transitions.observation).astype(np.int32), num_states * num_actions
    rows, continues = here * num_actions + actions, np.asarray(transitions.discount) > 0
    visits = np.bincount(rows, weights, size)
    shares = weights / np.where(visits > 0, visits, 1)[rows]

    # A state takes the largest discount of its steps. Where a step's is smaller, the rest is an ending.
    own = np.asarray(transitions.complement, float)
    own = np.where(own < 0.5, own, 1 - np.asarray(transitions.discount, float))
    complement = np.ones(num_states)
    np.minimum.at(complement, here[continues], own[continues])
    ending = np.where(continues, (own - complement[here]) / np.where(continues, 1 - complement[here], 1), 1)
    after = np.ravel(transitions.next_observation)[continues].astype(np.int32)
    return {
        "transition": sp.csr_array(
            ((shares * (1 - ending))[continues], (rows[continues], after)), (size, num_states)
        ),
        "reward": np.bincount(rows, shares * transitions.reward, size),
        "termination": np.where(visits > 0, np.bincount(rows, shares * ending, size), 1),
        "complement": own[continues][0] if np.unique(own[continues]).size == 1 else complement,
    }, visits > 0


def estimate_mrp(transitions: Transition, num_states: int) -> MRP:
    """The maximum-likelihood chain of transitions of any shape. Its value is tabular LSTD(0)'s.

    Off-policy, each step counts by its ratio, so this is the target's chain. Memory is in proportion to
    the states and transitions. A state that was never left is worth 0.

    Examples:
        >>> steps = td.Transition([0, 1], reward=[1, 0], discount=0.5, next_observation=[1, 0])
        >>> print(td.estimate_mrp(steps, num_states=2).reward)
        [1. 0.]
    """
    num_states, transitions = read_count(num_states, "num_states"), flatten(transitions)
    weights = (
        np.ones(len(transitions.reward)) if transitions.ratio is None else transitions.ratio.astype(float)
    )
    return MRP(**_estimate(transitions, 0, weights, num_states, 1)[0])


def estimate_mdp(transitions: Transition, num_states: int, num_actions: int, allowed: Any = None) -> MDP:
    """The maximum-likelihood decision process of transitions of any shape, from any behaviour.

    Its optimum is the model-based yardstick for a learner of action values. An action that was never tried
    is forbidden, so that a policy cannot prefer it for nothing. A state that was never left is worth 0,
    and has the actions of `allowed`, [S, A] booleans, or by default all.

    Examples:
        >>> steps = Transition([0, 0], [1, 3], 0.5, [0, 0], action=[1, 1])
        >>> print(estimate_mdp(steps, num_states=1, num_actions=2).reward)
        [[-inf   2.]]
    """
    shape = read_count(num_states, "num_states"), read_count(num_actions, "num_actions")
    check_index_range(shape[0] * shape[1], "A row for every state and action")
    check_memory(64.0 * shape[0] * shape[1], "The estimated model", "Use fewer states or actions")
    transitions = flatten(transitions)
    check_actions(transitions, shape[1])
    actions = np.ravel(transitions.action).astype(np.int32)
    parts, tried = _estimate(transitions, actions, np.ones(len(actions)), *shape)
    tried = tried.reshape(shape)
    parts |= {name: parts[name].reshape(shape) for name in ("reward", "termination")}
    if allowed is not None and np.shape(allowed) != shape:
        raise ValueError(f"allowed must have shape {shape}, not {np.shape(allowed)}.")
    legal = True if allowed is None else np.asarray(allowed, bool)
    return MDP(**parts, allowed=np.where(tried.any(axis=1, keepdims=True), tried, legal))
