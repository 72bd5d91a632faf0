"""Simultaneous multigrid TD, written on the finest level alone."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from mgjax._jax.pytree import assign, pytree
from mgjax._limits import check_memory
from mgjax.td._arguments import put, read_step_size, step_size_at
from mgjax.td._levels import to_finest
from mgjax.td._vectors import Vector, dense
from mgjax.td.features import as_features
from mgjax.td.learners.base import State, read_trace_decay
from mgjax.td.learners.temporal_difference import TD


@pytree
class PreconditionedTD(TD):
    """Algorithm 5.3 of Ziv (2004): TD(λ) whose step size is a matrix.

        θ ← θ + Λ·z·d,    Λ = Σ_l α_l·I_l·I_lᵀ

    I_l interpolates from level l to the finest. The weights are those of `SimultaneousMultigridTD`
    with the same arguments, which is cheaper; this form is the one to analyse.

    Examples:
        >>> step = td.Transition(0, reward=1, discount=0.5, next_observation=1)
        >>> learner = td.PreconditionedTD(td.tabular(2), [np.ones((2, 1))], step_size=0.25)
        >>> print(learner.weights(learner.update(learner.init(), step)))
        [0.5  0.25]
    """

    blocks: jax.Array  # [features, levels, features]: I_l·I_lᵀ, summed over levels if they share a step size

    def __init__(
        self, features: Any, interpolators: Sequence[Any], step_size: Any, trace_decay: Any = 0.0
    ) -> None:
        features = as_features(features)
        matrices = to_finest(interpolators, features.num_features)
        job = f"PreconditionedTD on {features.num_features:,} features"
        check_memory(24.0 * len(matrices) * features.num_features**2, job, "Use SimultaneousMultigridTD")
        step_size = read_step_size(step_size, len(matrices))
        blocks = [(matrix @ matrix.T).toarray() for matrix in matrices]
        shared = not jax.eval_shape(step_size_at, step_size, jnp.zeros((), jnp.int32)).shape
        assign(self, features=features, blocks=put([sum(blocks)] if shared else blocks).swapaxes(0, 1))
        assign(self, step_size=step_size, trace_decay=read_trace_decay(trace_decay), replacing=False)
        assign(self, levels=None)

    def _change(self, state: State, direction: Vector, error: jax.Array) -> Vector:
        amount = step_size_at(self.step_size, state.step) * error
        by_level = direction.dot(self.blocks.reshape(direction.size, -1)).reshape(-1, direction.size)
        return dense((amount.reshape(-1, 1) * by_level).sum(axis=0))
