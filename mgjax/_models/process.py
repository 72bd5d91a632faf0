"""What reward and decision processes share."""

import enum
from typing import Any

import jax
import numpy as np
import scipy.sparse as sp
from jax import lax

from mgjax._core.errors import is_traced
from mgjax._core.layout import Dense, Layout
from mgjax._core.pytree import pytree, static


class Horizon(enum.Enum):
    """An upper limit on 1 / (1 - discount) that is known at compile time."""

    SHORT = 2e5  # a multigrid cycle can run in float32
    LONG = 2e7  # the discount alone gives a good error bound
    UNBOUNDED = np.inf  # the discount may be 1, or is traced

    @classmethod
    def of(cls, discount: float) -> "Horizon":
        return next(horizon for horizon in cls if discount <= 1 - 1 / horizon.value)


@pytree
class Process:
    """The stored model. Row i of I - γP is kept as leak_i·v_i + Σ_j γ·p_ij·(v_i - v_j).

    The leak is (1 - γ) + γ·termination. No number in this form is a difference of two others, so
    rounding each to float32 moves the value by about 1e-7 however close to 1 the discount is.
    """

    reward: jax.Array
    discount: jax.Array
    termination: jax.Array
    layout: Layout
    probabilities: jax.Array
    discount_rounding: jax.Array
    substochastic: bool = static()
    horizon: Horizon = static()

    @property
    def num_states(self) -> int:
        return self.layout.shape[1]

    @property
    def complement(self) -> jax.Array:
        """1 - discount, to full relative precision."""
        return (1 - self.discount) - lax.stop_gradient(self.discount_rounding)

    def to_scipy(self) -> sp.csr_array:
        """The transition matrix on the host: [S, S], or [S * A, S] with row `s * A + a`."""
        matrix = self.layout.to_scipy(self.probabilities)
        matrix.eliminate_zeros()
        matrix.sum_duplicates()
        return matrix[np.arange(matrix.shape[0]).reshape(-1, self.num_states).T.ravel()]

    def _describe(self, size: str) -> str:
        discount = "traced"
        if not is_traced((self.discount, self.discount_rounding)):
            exact = np.asarray(self.discount, np.float64) + np.asarray(self.discount_rounding)
            discount = f"{exact:.12g}" if exact.ndim == 0 else f"{exact.min():.12g} to {exact.max():.12g}"
        storage = "dense" if isinstance(self.layout, Dense) else "sparse"
        return f"{type(self).__name__}({size}, discount {discount}, {storage})"


def on_device(fields: dict[str, Any]) -> dict[str, Any]:
    """Fields with their NumPy arrays moved to JAX's default device."""
    with jax.ensure_compile_time_eval():
        return jax.tree.map(
            lambda leaf: jax.device_put(leaf) if isinstance(leaf, np.ndarray) else leaf, fields
        )
