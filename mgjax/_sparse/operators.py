"""I - γP, in a form that loses nothing when the discount is near 1."""

from typing import Any

import numpy as np
import scipy.sparse as sp

from mgjax._jax.forms import namespace
from mgjax._jax.pytree import Leaf, pytree
from mgjax._sparse.csr import selection
from mgjax._sparse.host import HostMatrix
from mgjax._sparse.matrices import Matrix

AnyMatrix = Matrix | HostMatrix


@pytree
class Operator:
    """(Av)_i = leak_i·v_i + Σ_j weights_ij·(v_i - v_j), with no self-loop among the weights.

    The leak is the row's sum. No number in this form is a difference of two others, so none is lost
    when it is tiny. For a decision process, the leak, the diagonal and Av are all [A, S].
    """

    weights: Any  # a `Matrix` or a `HostMatrix`
    leak: Leaf  # None for a transpose, whose row sums would cancel
    diagonal: Leaf

    @classmethod
    def from_weights(cls, weights: AnyMatrix, leak: Any) -> "Operator":
        return cls(weights, leak, leak + weights.row_sums().reshape(leak.shape))

    @property
    def size(self) -> int:
        """The number of states."""
        return self.weights.shape[1]

    @property
    def T(self) -> "Operator":
        return Operator(self.weights.T, None, self.diagonal)

    def by_action(self, rows: Any) -> Any:
        """One number for each row, in the shape of Av."""
        return rows.reshape(self.diagonal.shape) if rows.ndim == 1 else rows

    def spread(self, vector: Any) -> Any:
        """A vector with as many axes as Av has."""
        return vector[None] if vector.ndim < self.diagonal.ndim else vector

    def own(self, vector: Any) -> Any:
        """The entry of each row's own state."""
        num_actions = self.weights.shape[0] // self.size
        return vector if num_actions == 1 else namespace(vector).tile(vector, num_actions)

    def successors(self, vector: Any) -> Any:
        """Σ_j weights_ij·v_j."""
        return self.by_action(self.weights @ vector)

    def by_differences(self, *parts: Any) -> Any:
        """A times the sum of these vectors, from differences between neighbours, so that nothing cancels."""
        owns = [self.own(part) for part in parts]

        def term(weight: Any, at_row: Any, at_column: Any) -> Any:
            first, *rest = (at_row(own) - at_column(part) for own, part in zip(owns, parts, strict=True))
            return weight * sum(rest, first)

        return self.leak * self.spread(parts[0]) + self.by_action(self.weights.sum_rows(term))

    def __matmul__(self, vector: Any) -> Any:
        if self.leak is not None and self.weights.fuses:
            return self.by_differences(vector)
        return self.diagonal * self.spread(vector) - self.successors(vector)

    def residual(self, rhs: Any, vector: Any) -> Any:
        """rhs - A·vector, for a chain. On the host it works in place, since this is the innermost loop."""
        if not isinstance(vector, np.ndarray):
            return rhs - self @ vector
        result = self.weights @ vector
        result -= self.diagonal * vector
        result += rhs
        return result

    def under(self, policy: Any) -> "Operator":
        """The operator of a policy's chain: actions [S], or probabilities [A, S]."""
        shape = (-1, self.size)
        leak, diagonal = (chosen(policy, part.reshape(shape)) for part in (self.leak, self.diagonal))
        return Operator(self.weights.under(policy), leak, diagonal)

    def is_valid(self) -> Any:
        """Whether the signs that the bound rests on hold. A minimum may skip NaN, but a sum does not."""
        least = namespace(self.leak).minimum(self.weights.values.min(initial=0), self.leak.min())
        return (least >= 0) & (self.diagonal.sum() >= 0)

    def to_dense(self) -> Any:
        return namespace(self.diagonal).diag(self.diagonal) - self.weights.to_dense()

    def to_scipy(self) -> sp.csr_array:
        diagonal = selection(np.arange(self.size, dtype=np.int32), np.asarray(self.diagonal), self.size)
        return diagonal - self.weights.to_scipy()


def chosen(policy: Any, numbers: Any) -> Any:
    """Each state's expectation of numbers [A, S] under a policy. Those of other actions may be infinite."""
    xp = namespace(policy, numbers)
    if policy.ndim == 2:
        return (policy * xp.where(xp.isinf(numbers) & (policy == 0), 0, numbers)).sum(axis=0)
    if xp is np:
        return numbers.take(policy * policy.size + np.arange(policy.size))
    return xp.take_along_axis(numbers, policy[None], axis=0)[0]
