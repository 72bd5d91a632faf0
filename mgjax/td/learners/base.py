"""The interface of all learners, and the state that they share."""

from typing import Any, ClassVar

import chex
import jax
import jax.numpy as jnp
import numpy as np

from mgjax._jax.checking import unchecked
from mgjax._jax.programs import float_dtype
from mgjax._jax.pytree import is_traced, pytree
from mgjax.td._arguments import read_floats, read_scalar
from mgjax.td._slots import computed_once
from mgjax.td._vectors import Sum, Vector, dense
from mgjax.td.features import Features
from mgjax.td.transition import Transition, check_states


@pytree
class RunState:
    """Where a run stands. With seeds, every array has their axis first.

    Attributes:
        learner: the learner's state.
        simulator: the simulator's state.
        step: how many transitions have been drawn.
        scale: the largest reward so far, or initial weight.
        diverged: whether the weights have outgrown that scale 10¹⁵ times, or are no longer finite.
    """

    learner: Any
    simulator: Any
    step: jax.Array
    scale: jax.Array
    diverged: jax.Array


@pytree
class Learner:
    """A pytree with three pure methods. A subclass writes `init`, `update` and `estimate`.

    One that weights its updates by `transition.ratio` sets `off_policy`. The others are refused such data.

    Examples:
        >>> learner = td.TD(td.tabular(2), step_size=0.5)
        >>> print(isinstance(learner, td.Learner), learner.weights(learner.init([1, 2])))
        True [1. 2.]
    """

    off_policy: ClassVar[bool] = False

    features: Features

    def init(self, weights: Any = None) -> Any:
        """The state before any transition, with these weights of the finest features, or zeros."""
        raise NotImplementedError

    def update(self, state: Any, transition: Transition) -> Any:
        """The state after one more transition."""
        raise NotImplementedError

    def estimate(self, state: Any) -> jax.Array:
        """The weights of the finest features, from one state."""
        raise NotImplementedError

    def weights(self, state: Any) -> jax.Array:
        """The weights of the finest features, from a learner's state or a run's, with any seed axes."""
        return _weights(self, state.learner if isinstance(state, RunState) else state)

    @property
    def _takes_chunks(self) -> bool:
        """Whether a run should hand it many transitions at once, through `_update_chunk`."""
        return False

    def _steady(self, state: Any, num_steps: int) -> tuple[Any, "Learner"] | None:
        """If its update has a branch: whether these steps will never take it, and a learner without it."""
        return None

    def _update_chunk(self, state: Any, transitions: Transition) -> Any:
        raise NotImplementedError

    @property
    def _looks_ahead(self) -> bool:
        """Whether it needs `next_action`."""
        return False

    @property
    def _sizes(self) -> dict[str, int | None]:
        """What `Simulator.sizes` has to agree with."""
        return {"states": self.features.num_states, "models": 1}

    def _odds(self, state: Any, observation: Any, allowed: Any) -> jax.Array:
        """`action_probabilities`, which a learner that acts defines, times any positive number."""
        return self.action_probabilities(state, observation, allowed)  # type: ignore[attr-defined]

    def _level(self, state: Any) -> jax.Array:
        """Which of a simulator's models it is learning from."""
        return jnp.zeros((), jnp.int32)

    def _accept(self, transition: Transition) -> None:
        """Raise if it cannot learn from transitions of this kind. Their numbers may be traced."""
        if transition.ratio is not None and not self.off_policy:
            raise ValueError(
                f"{type(self).__name__} cannot learn from off-policy transitions, which have a ratio. Use "
                "td.EmphaticTD, td.TDC or td.LSTD, or for action values td.QLearning."
            )

    def _check(self, transitions: Transition) -> None:
        """Raise if these recorded transitions hold an index that is out of range."""
        check_states(transitions, self.features.num_states)

    def _read_weights(self, weights: Any, size: int | None = None) -> jax.Array:
        size = size or self.features.num_features
        if weights is None:
            return jnp.zeros(size, float_dtype())
        weights = read_floats(weights, "weights")
        if weights.shape != (size,):
            raise ValueError(f"weights must have shape ({size},), not {weights.shape}.")
        return weights


@jax.jit
@unchecked()
def _weights(learner: Learner, state: Any) -> jax.Array:
    estimate = learner.estimate
    for _ in range(jax.tree.leaves(state)[0].ndim - jax.tree.leaves(jax.eval_shape(learner.init))[0].ndim):
        estimate = jax.vmap(estimate)
    return estimate(state)


@pytree
class Trace:
    """The eligibility trace z, and the factor λγ that it is yet to be decayed by."""

    values: jax.Array
    decay: jax.Array


@pytree
class State:
    """What a linear learner knows. `trace` is None when λ = 0; `memory` is the learner's own."""

    weights: Sum
    trace: Trace | None
    step: jax.Array
    memory: Any = None

    @staticmethod
    def initial(weights: jax.Array, trace_decay: jax.Array | None, memory: Any = None) -> "State":
        trace = None if trace_decay is None else Trace(jnp.zeros_like(weights), jnp.zeros((), weights.dtype))
        return State(Sum.of(weights), trace, jnp.zeros((), jnp.int32), memory)

    def temporal_difference(self, here: Vector, after: Vector, transition: Transition) -> jax.Array:
        error = transition.temporal_difference(self.weights.dot(here), self.weights.dot(after))
        return error if self.trace is None else computed_once(error)


def read_trace_decay(trace_decay: Any) -> jax.Array | None:
    """λ, or None if it is known to be 0: then no trace is kept, and a step stays sparse."""
    trace_decay = read_scalar(trace_decay, "trace_decay", 0, 1)
    return None if not is_traced(trace_decay) and np.asarray(trace_decay) == 0 else trace_decay


def follow_trace(
    trace: Trace | None, trace_decay: Any, here: Vector, transition: Transition, replacing: bool = False
) -> tuple[Vector, Trace | None]:
    """z ← ρ(λγz + φ(s)), with the last step's γ. Returns z, and the trace for the next step."""
    chex.assert_rank([here.values, transition.discount], [1, 0])
    if trace is None:
        return weighted(here, transition), None
    values = trace.decay * trace.values
    if replacing:
        active = here.to_dense()
        values = jnp.where(active != 0, active, values)
    else:
        values = here.add_to(values)
    direction = weighted(dense(values), transition)
    return direction, Trace(direction.values, next_decay(trace_decay, transition))


def weighted(vector: Vector, transition: Transition) -> Vector:
    """Times the importance ratio ρ."""
    return vector if transition.ratio is None else vector * transition.ratio


def next_decay(trace_decay: Any, transition: Transition) -> jax.Array:
    return jnp.where(transition.done, 0, trace_decay * transition.discount)
