"""A decision process at discount 1, rewritten so that no loop is free. On the host."""

import numpy as np
import scipy.sparse as sp

from mgjax._control.bellman import Bellman
from mgjax._graphs.end_components import approach, end_components
from mgjax._jax.pytree import replaced
from mgjax._sparse.host import HostMatrix
from mgjax._sparse.operators import Operator


class EndlessError(Exception):
    """A state has no optimal value, or one of +inf."""

    def __init__(self, state: int, reason: str) -> None:
        super().__init__(
            f"The optimal value of state {state} is infinite or undefined: with discount 1, {reason}. "
            "Lower the discount, or let the episode end. For the best reward a step, call optimise_average, "
            "and for a fixed number of steps backward_induction."
        )


def stopping(bellman: Bellman, stops: np.ndarray) -> Bellman:
    """The process in which these actions, [A, S], end the episode and pay nothing."""
    if not stops.any():
        return bellman
    operator = bellman.operator
    weights = operator.weights.scale_rows(1.0 - stops.ravel()).without_loops()
    operator = Operator(weights, np.where(stops, 1, operator.leak), np.where(stops, 1, operator.diagonal))
    return replaced(bellman, operator=operator, reward=np.where(stops, 0, bellman.reward))


def with_action(bellman: Bellman, targets: np.ndarray | None) -> Bellman:
    """The process with one more action, which pays nothing.

    The action moves each state to its target, or ends the episode if `targets` is None.
    It is forbidden where the target is the state itself.
    """
    operator, size = bellman.operator, bellman.operator.size
    moves = np.zeros(size, bool) if targets is None else targets != np.arange(size)
    old = operator.weights.csr
    indices = old.indices if targets is None else np.append(old.indices, targets[moves].astype(np.int32))
    starts = np.append(old.indptr, old.nnz + np.cumsum(moves, dtype=np.int32))
    weights = sp.csr_array(
        (np.append(old.data, np.ones(moves.sum())), indices, starts), shape=(old.shape[0] + size, size)
    )
    operator = Operator(
        HostMatrix(weights), np.vstack([operator.leak, ~moves]), np.vstack([operator.diagonal, np.ones(size)])
    )
    reward = np.vstack([bellman.reward, np.where(moves | (targets is None), 0, -np.inf)])
    return replaced(bellman, operator=operator, reward=reward)


class Reduction:
    """The same states, with each end component that pays nothing turned into a single choice.

    In such a component the Bellman equation has many solutions, and a greedy policy can loop. So its members
    become a binary tree, and moves into it go to the root. An action that stayed inside now stops, and two
    new actions hand the choice to either child. The root's value is then the component's.
    """

    def __init__(self, original: Bellman) -> None:
        operator, size = original.operator, original.operator.size
        self.graph = operator.weights
        labels, self.inside = end_components(self.graph, (original.reward == 0) & (operator.leak == 0))
        self.member, self.root = self.inside.any(axis=0), None
        if original.temperature is not None:
            # With a bonus for entropy a loop is free only if it offers no choice. It then counts as the end.
            choosing = self.member & (original.allowed.sum(axis=0) > 1)
            if choosing.any():
                raise EndlessError(
                    int(choosing.argmax()), "a policy can stay there for free and collect entropy forever"
                )
        self.bellman, counts = stopping(original, self.inside), np.bincount(labels)
        if original.temperature is not None or counts.max() == 1:
            return
        order, first = np.argsort(labels, kind="stable"), (np.cumsum(counts) - counts).take(labels)
        ranks, states = 2 * (np.argsort(order) - first) + np.array([[1], [2]]), np.arange(size)
        self.root = order.take(first).astype(np.int32)
        self.children = np.where(ranks < counts.take(labels), order.take(first + ranks, mode="clip"), states)

        # Entries that now share a target stay apart, since adding them up would round them.
        old = self.bellman.operator.weights.csr
        weights = HostMatrix(
            sp.csr_array((old.data, self.root.take(old.indices), old.indptr), shape=old.shape)
        )
        operator = Operator.from_weights(weights.without_loops(), self.bellman.operator.leak)
        self.bellman = with_action(
            with_action(replaced(self.bellman, operator=operator), self.children[0]), self.children[1]
        )

    def of_states(self, vector: np.ndarray) -> np.ndarray:
        """The values or bounds of the original process, from those of the reduced process."""
        return vector if self.root is None else vector.take(self.root)

    def restore(self, policy: np.ndarray) -> np.ndarray:
        """The original's policy: in each component, walk to the member that leaves, or stay forever."""
        if self.root is None:
            return policy
        num_actions, deciders = len(self.inside), np.unique(self.root[self.member])
        while (handed := policy[deciders] >= num_actions).any():
            deciders[handed] = self.children[policy[deciders[handed]] - num_actions, deciders[handed]]
        leaves = np.zeros(policy.size, bool)
        leaves[deciders] = ~self.inside[policy[deciders], deciders]
        return np.where(self.member & ~leaves, approach(self.graph, self.inside, leaves)[0], policy)
