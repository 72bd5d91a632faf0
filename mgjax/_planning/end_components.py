"""The graph analysis that control with discount 1 needs, on the host.

An end component (de Alfaro, 1997) is a set of states in which some policy can stay forever. If staying
pays nothing, the Bellman equation has many solutions and a greedy policy can loop. So each such
component is replaced by a single choice: leave by any of its members' actions, or stop.
Rows are in stored order here, `a * S + s`.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import numpy as np
import scipy.sparse as sp
from scipy.sparse.csgraph import connected_components

from mgjax._coarsening.chain import row_entries, row_indices
from mgjax._core.layout import host_coordinates, pack
from mgjax._core.pytree import replaced
from mgjax._models.mdp import MDP, merge_actions
from mgjax._planning.recurrence import closed_classes, distances
from mgjax._planning.system import host_discount_and_leak


class EndlessError(Exception):
    """A state has no finite optimal value."""

    def __init__(self, state: int, reason: str) -> None:
        super().__init__(
            f"The optimal value of state {state} is infinite or undefined: with discount 1, {reason}. "
            "Lower the discount, or let the episode end."
        )


@dataclass
class Graph:
    """Where each action can lead."""

    mdp: MDP

    @cached_property
    def successors(self) -> sp.csr_array:
        matrix = self.mdp.layout.to_scipy(self.mdp.probabilities)
        matrix.eliminate_zeros()
        return matrix

    @cached_property
    def reward(self) -> np.ndarray:
        return np.asarray(self.mdp.reward, np.float64).T.ravel()

    @cached_property
    def ends(self) -> np.ndarray:
        return (host_discount_and_leak(self.mdp)[1] > 0) & (self.reward > -np.inf)

    def rows_of(self, policy: np.ndarray) -> np.ndarray:
        return np.asarray(policy) * self.mdp.num_states + np.arange(self.mdp.num_states)

    def closed(self, policy: np.ndarray) -> np.ndarray:
        """The states that the policy returns to forever."""
        rows = self.rows_of(policy)
        return closed_classes(self.successors[rows], self.ends[rows])

    def approach(self, usable: np.ndarray, targets: Any) -> tuple[np.ndarray, np.ndarray]:
        """A policy of `usable` rows that heads for the `targets`, and which states can reach them.

        Of the actions that may come closer it takes the one that ends closest on average, so that it
        does not drift away.
        """
        size, rows = self.mdp.num_states, row_indices(self.successors)
        taken = usable.take(rows)
        edges = self.successors.indices[taken], rows[taken] % size
        distance = distances(sp.csr_array((np.ones(edges[0].size), edges), shape=(size, size)), targets)
        capped = np.minimum(distance, size)
        closer = (
            np.bincount(rows, capped.take(self.successors.indices) < capped.take(rows % size), usable.size)
            > 0
        )
        score = np.where(usable, self.successors @ capped + 2 * size * ~closer, np.inf)
        return score.reshape(-1, size).argmin(axis=0), np.isfinite(distance)

    def proper_policy(self) -> np.ndarray:
        """A policy under which every episode ends."""
        ends = self.ends.reshape(-1, self.mdp.num_states)
        policy, reaches = self.approach(self.reward > -np.inf, ends.any(axis=0))
        if not reaches.all():
            raise EndlessError(
                int(np.argmin(reaches)), "no policy ends the episode or stops collecting rewards there"
            )
        leak = host_discount_and_leak(self.mdp)[1].reshape(ends.shape)
        return np.where(ends.any(axis=0), (leak * ends).argmax(axis=0), policy).astype(np.int32)

    @cached_property
    def ceiling(self) -> np.ndarray:
        """A plain upper limit on each optimal value: 0 out of reach of any gain, else max(reward / leak)."""
        gains, leak = self.reward > 0, host_discount_and_leak(self.mdp)[1]
        _, can_gain = self.approach(self.reward > -np.inf, gains.reshape(-1, self.mdp.num_states).any(axis=0))
        highest = np.max(self.reward[gains] / leak[gains], initial=0) if self.ends[gains].all() else np.inf
        return np.where(can_gain, highest * (1 + 1e-14), 0)

    def stopped(self, states: Any, payment: np.ndarray) -> "Graph":
        """The process in which these states end the episode, with this reward."""
        mdp, stops = self.mdp, states[:, None] & (np.asarray(self.mdp.reward) > -np.inf)
        fields = {
            "probabilities": np.where(
                states.take(host_coordinates(mdp.layout)[0] % states.size), 0, mdp.probabilities
            ),
            "termination": np.where(stops, 1, mdp.termination),
            "reward": np.where(stops, payment[:, None], mdp.reward),
        }
        return Graph(replaced(mdp, **jax.device_put(fields)))

    def free_components(self) -> tuple[np.ndarray, np.ndarray]:
        """The maximal end components that pay nothing: a label for each state, and the rows inside them."""
        size, rows, targets = self.mdp.num_states, row_indices(self.successors), self.successors.indices
        sources, incoming = rows % size, self.successors.tocsc()
        inside = (self.reward == 0) & ~self.ends
        moves = np.bincount(rows, sources != targets, inside.size) > 0
        self_loops, inside = inside & ~moves, inside & moves
        while True:
            taken = inside.take(rows)
            graph = sp.csr_array((np.ones(taken.sum()), (sources[taken], targets[taken])), shape=(size, size))
            _, labels = connected_components(graph, connection="strong")
            leaving = np.unique(rows[taken & (labels.take(sources) != labels.take(targets))])
            if not leaving.size:
                return labels, inside | self_loops
            # Peel all that follows at once, or a corridor would take one search for each of its states.
            while leaving.size:
                inside[leaving] = False
                states = np.unique(leaving % size)
                stuck = states[~inside.reshape(-1, size)[:, states].any(axis=0)]
                leaving = incoming.indices[row_entries(incoming, stuck)[0]]
                leaving = leaving[inside[leaving]]


class Reduction:
    """The same states, with each free component turned into a binary tree of its members.

    Transitions into a component go to its root. Three new actions let a member stop, or hand the choice
    to either child. No loop is free any more, and the root's value is the component's.
    """

    def __init__(self, graph: Graph, labels: np.ndarray, inside: np.ndarray) -> None:
        self.graph, self.inside = graph, inside
        mdp, size = graph.mdp, graph.mdp.num_states
        self.member = inside.reshape(-1, size).any(axis=0)
        order, counts = np.argsort(labels, kind="stable"), np.bincount(labels)
        first = (np.cumsum(counts) - counts).take(labels)
        rank = np.argsort(order) - first
        self.root = order.take(first)
        has_child = np.stack([2 * rank + 1, 2 * rank + 2]) < counts.take(labels)
        self.children = order.take(np.where(has_child, first + 2 * rank + np.array([[1], [2]]), 0))

        # Entries that now share a target stay apart, since adding them up would round them.
        old = graph.successors
        data = np.concatenate([old.data, np.ones(2 * size)])
        indices = np.concatenate([self.root.take(old.indices), self.children.ravel()])
        starts = np.concatenate(
            [old.indptr, old.nnz + np.arange(1, 2 * size + 1), np.full(size, old.nnz + 2 * size)]
        )
        layout, probabilities = pack(
            sp.csr_array((data, indices, starts), shape=(old.shape[0] + 3 * size, size)), float
        )
        allowed = np.concatenate([~inside, has_child.ravel(), self.member]).reshape(-1, size).T
        reward = np.where(allowed, np.pad(np.asarray(mdp.reward, float), ((0, 0), (0, 3))), -np.inf)
        termination = np.hstack([np.asarray(mdp.termination, float), np.tile([0.0, 0.0, 1.0], (size, 1))])
        fields = {
            "reward": reward,
            "permitted": allowed,
            "emptied": ~allowed,
            "termination": termination,
            "layout": layout,
        }
        self.mdp = replaced(
            mdp, **jax.device_put(fields | {"probabilities": probabilities} | merge_actions(layout))
        )

    def restore(self, policy: np.ndarray) -> np.ndarray:
        """The original's policy: in each component, walk to the member that leaves, or stay forever."""
        size, num_actions = self.graph.mdp.num_states, self.graph.mdp.num_actions
        deciders = np.unique(self.root[self.member])
        while (handed := (policy[deciders] >= num_actions) & (policy[deciders] < num_actions + 2)).any():
            deciders[handed] = self.children[policy[deciders[handed]] - num_actions, deciders[handed]]
        leaves = np.zeros(size, bool)
        leaves[deciders] = policy[deciders] < num_actions
        walk, _ = self.graph.approach(self.inside, leaves)
        return np.where(self.member & ~leaves, walk, policy).astype(np.int32)
