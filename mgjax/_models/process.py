"""What reward and decision processes share."""

from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse as sp
from jax.experimental.sparse import BCOO

from mgjax._jax.precise import Precise, exact, precisely, working
from mgjax._jax.pytree import is_traced, pytree, replaced, static
from mgjax._models import checks, readers
from mgjax._models.dynamics import Dynamics
from mgjax._models.moves import MoveList
from mgjax._models.tables import Table, contents_of
from mgjax._sparse.convert import numpy_if_concrete
from mgjax._sparse.layouts import Dense


@pytree
class Process:
    """A stored model. It keeps the numbers that it was given to float64 precision, in float32 mode too."""

    dynamics: Dynamics
    rewards: Precise  # expected: [S] or [S, A]
    entry_rewards: Table | None  # if they were given per transition
    substochastic: bool = static()
    ends_outright: bool = static()  # whether `termination` was given, so that `replace` must keep it

    def _for_jax(self) -> Self:
        """A model has the same leaves whether it was made from traced arrays or from concrete ones."""
        table = self.dynamics.table
        if not isinstance(table, Table) or not is_traced(table):
            return self
        return replaced(self, dynamics=replaced(self.dynamics, table=table.filled()))

    @property
    def num_states(self) -> int:
        return self.dynamics.num_states

    @property
    def reward(self) -> jax.Array:
        return self.rewards.working()

    @property
    def discount(self) -> jax.Array:
        return self.dynamics.discount.working()

    @property
    def complement(self) -> jax.Array:
        """1 - discount, to full relative precision."""
        return self.dynamics.complement.working()

    @property
    def termination(self) -> jax.Array:
        """The chance of ending the episode."""
        chances = self.dynamics.termination
        return chances.working().T if is_traced(chances) else Precise(chances.exact().T).working()

    def normalised_table(self) -> Table:
        """The probabilities, with each row and its chance of ending adding up to 1."""
        table = self.dynamics.table
        return table.holding(precisely(_normalised, table, self.dynamics.normaliser))

    def to_scipy(self) -> sp.csr_array:
        """The transition matrix on the host, in float64: [S, S], or [S * A, S] with row `s * A + a`."""
        matrix = _normalised(*exact((self.dynamics.table, self.dynamics.normaliser))).csr
        matrix = readers.regrouped(matrix, self.num_states).copy()
        matrix.eliminate_zeros()
        matrix.sum_duplicates()
        return matrix

    def list_moves(self) -> MoveList:
        """Each stored entry, and each row's ending. On the host, as far as the model is concrete."""

        def joined(*parts: Any) -> Any:
            return (jnp if is_traced(parts) else np).concatenate(parts)

        matrix = self.normalised_table().working()
        rows, targets = matrix.layout.coordinates(jnp if is_traced(matrix.layout) else np)
        endings = np.arange(matrix.shape[0], dtype=np.int32)
        rows = joined(rows, endings)
        chances = joined(numpy_if_concrete(matrix.values), numpy_if_concrete(self.termination).T.ravel())
        xp: Any = jnp if is_traced((self.rewards, rows)) else np
        rewards = xp.asarray(self.rewards.working()).T.ravel()[rows]
        if self.entry_rewards is not None:  # With rewards per transition, ending the episode pays 0.
            entries = numpy_if_concrete(self.entry_rewards.values.working())
            entries = joined(entries, np.zeros(len(endings), entries.dtype))
            rewards = xp.where(xp.isfinite(rewards), xp.where(xp.isfinite(entries), entries, 0), rewards)
        targets = joined(targets, np.full_like(endings, -1))
        return MoveList(rows % self.num_states, rows // self.num_states, targets, chances, rewards)

    def _as_jax(self, table: Table) -> jax.Array | BCOO:
        """A table as users hold it: dense, or BCOO with row `s * A + a`."""
        matrix, size = working(table), self.num_states
        if isinstance(matrix.layout, Dense):
            return matrix.values.reshape(*self.rewards.shape, size)
        rows, columns = matrix.layout.coordinates(jnp if is_traced(matrix.layout) else np)
        rows = rows % size * (matrix.shape[0] // size) + rows // size
        return readers.as_traced_bcoo(rows, columns, matrix.values, matrix.shape)

    def _with_discount(self, discount: Any, complement: Any) -> Self:
        if discount is None and complement is None:
            return self
        fields = checks.read_discount(discount, complement, self.num_states)
        return replaced(self, dynamics=replaced(self.dynamics, **fields))

    def _moves_for(self, transition: Any, termination: Any) -> tuple[Any, Any]:
        """The arguments that `replace` reads anew when either of them is given."""
        if transition is None:
            table = self.dynamics.table
            transition = self._as_jax(self.normalised_table()) if is_traced(table) else self.to_scipy()
            transition = transition.toarray() if table.is_dense and sp.issparse(transition) else transition
        if termination is None and self.ends_outright:
            chances = self.dynamics.termination
            termination = self.termination if is_traced(chances) else chances.exact().T
        return transition, termination

    def _describe(self, size: str) -> str:
        storage = "dense" if self.dynamics.table.is_dense else "sparse"
        return f"{type(self).__name__}({size}, {describe_discount(self.dynamics.discount)}, {storage})"


def describe_discount(discount: Precise) -> str:
    if is_traced(discount):
        return "discount traced"
    number = discount.exact()
    return f"discount {number.min():.12g}" + (f" to {number.max():.12g}" if number.ndim else "")


def _normalised(table: Any, normaliser: Any) -> Any:
    return contents_of(table.scale_rows(normaliser.ravel()))
