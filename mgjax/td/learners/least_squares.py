"""LSTD(λ), its recursive form, and λ-LSPE. Section 3.4.4 of Ziv (2004).

All three sample A = Σ z·(φ(s) - γφ(s'))ᵀ and b = Σ z·r, and keep matrices [features, features].
"""

import functools
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp

from mgjax._jax import native
from mgjax._jax.checking import unchecked
from mgjax._jax.programs import float_dtype
from mgjax._jax.pytree import assign, pytree, replaced
from mgjax._limits import check_memory
from mgjax.td._arguments import read_scalar, read_step_size, step_size_at
from mgjax.td._dense_solve import solve_refined
from mgjax.td._double import doubled
from mgjax.td._vectors import Sum, Vector, dense
from mgjax.td.features import Features, Tabular, as_features
from mgjax.td.learners.base import Learner, State, follow_trace, read_trace_decay
from mgjax.td.transition import Transition


@pytree
class _LeastSquares(Learner):
    off_policy: ClassVar[bool] = True

    trace_decay: jax.Array | None
    regularization: jax.Array

    def _read(self, features: Any, trace_decay: Any, regularization: Any, num_matrices: int) -> None:
        features = as_features(features)
        job = f"{type(self).__name__} on {features.num_features:,} features"
        remedy = "Use it on a coarse level, or for tabular features evaluate td.estimate_mrp(transitions)"
        num_matrices *= 3 if self._is_doubled(features) else 1
        check_memory(3.0 * num_matrices * float_dtype().itemsize * features.num_features**2, job, remedy)
        regularization = read_scalar(regularization, "regularization", 1e-30)
        assign(
            self, features=features, trace_decay=read_trace_decay(trace_decay), regularization=regularization
        )

    def _is_doubled(self, features: Features) -> bool:
        return False

    def _identity(self) -> jax.Array:
        return jnp.eye(self.features.num_features, dtype=float_dtype())


class _Matrix(NamedTuple):
    """Aᵀ in two parts. In one sum, the first would round the second away."""

    differences: Sum  # Σ (φ(s) - φ(s'))·zᵀ
    leaks: Sum  # Σ (1 - γ)·φ(s')·zᵀ

    @staticmethod
    def like(square: jax.Array) -> "_Matrix":
        return _Matrix(*[Sum.of(jnp.zeros_like(square))] * 2)

    def add(self, here: Vector, after: Vector, direction: Vector, transition: Transition) -> "_Matrix":
        differences = self.differences.add_outer(here + after * -1, direction)
        return _Matrix(differences, self.leaks.add_outer(after * transition.complement, direction))

    def times(self, vector: Vector) -> jax.Array:
        return self.differences.left_product(vector.values) + self.leaks.left_product(vector.values)


class _WideMatrix(NamedTuple):
    """Aᵀ as one plain sum, which is enough in float64."""

    total: jax.Array

    def add(self, here: Vector, after: Vector, direction: Vector, transition: Transition) -> "_WideMatrix":
        return _WideMatrix(
            self.total + _difference(here, after, transition).to_dense()[:, None] * direction.to_dense()
        )

    def times(self, vector: Vector) -> jax.Array:
        return vector.dot(self.total)


def _difference(here: Vector, after: Vector, transition: Transition) -> Vector:
    """φ(s) - γφ(s'), with 1 - γ to full precision."""
    return here + after * -1 + after * transition.complement


@pytree
class LSTD(_LeastSquares):
    """LSTD(λ) (Boyan, 2002): θ solves (A + δI)θ = b + δθ₀. Equations (3.4.38) and (3.4.39).

    A step only adds to the sums; the O(features³) solve is made when weights are asked for.

    Args:
        features: `Features`, or a matrix [states, features].
        trace_decay: λ.
        regularization: δ, which keeps the weights of unseen features at θ₀.

    Examples:
        >>> step = td.Transition(0, reward=1, discount=0.5, next_observation=1)
        >>> learner = td.LSTD(td.tabular(2), regularization=1)
        >>> print(learner.weights(learner.update(learner.init(), step)))
        [0.5 0. ]
    """

    def __init__(self, features: Any, trace_decay: Any = 0.0, regularization: Any = 1e-9) -> None:
        self._read(features, trace_decay, regularization, num_matrices=8)

    def init(self, weights: Any = None) -> State:
        right = self.regularization * self._read_weights(weights)  # The state's weights hold b + δθ₀.
        return State.initial(right, self.trace_decay, _Matrix.like(self._identity()))

    @jax.jit
    @unchecked()
    def update(self, state: State, transition: Transition) -> State:
        here, after = self.features.pair(transition)
        direction, trace = follow_trace(state.trace, self.trace_decay, here, transition)
        matrix = state.memory.add(here, after, direction, transition)
        return State(state.weights.add(direction * transition.reward), trace, state.step + 1, matrix)

    def estimate(self, state: State) -> jax.Array:
        terms = [part.T for matrix in state.memory for part in matrix.parts]
        return solve_refined([*terms, self.regularization * self._identity()], state.weights.total)


class _Inputs(NamedTuple):
    here: Vector
    after: Vector
    transition: Transition
    trace_decay: jax.Array | None
    step_size: Any


@functools.cache
def _repeated(step: Callable[[State, _Inputs], State]) -> Callable[[State, _Inputs], State]:
    return lambda state, inputs: native.scan(lambda *both: (step(*both), None), state, inputs)[0]


@pytree
class _Recursive(_LeastSquares):
    """A learner that updates an inverse matrix. Its state is a `State`, and what rounding took from that.

    Features that overlap, as tiles do, or differ in scale give the inverse more range than float32 has.
    So with all but tabular features, the step is worked in float64.
    """

    def _is_doubled(self, features: Features) -> bool:
        return not isinstance(features, Tabular) and float_dtype() == jnp.float32

    def _initial(self, state: State) -> tuple[State, State | None]:
        return state, jax.tree.map(jnp.zeros_like, state) if self._is_doubled(self.features) else None

    @property
    def _takes_chunks(self) -> bool:
        return self._is_doubled(self.features)

    @staticmethod
    def _step(state: State, inputs: _Inputs) -> State:
        raise NotImplementedError

    def _inputs(self, step: jax.Array, transition: Transition) -> _Inputs:
        unused = "observation", "action", "allowed", "next_observation", "next_action", "next_allowed"
        numbers = replaced(transition, **dict.fromkeys(unused))
        return _Inputs(*self.features.pair(transition), numbers, self.trace_decay, None)

    @jax.jit
    @unchecked()
    def update(self, state: Any, transition: Transition) -> Any:
        inputs = self._inputs(state[0].step, transition)
        return (
            (self._step(state[0], inputs), None) if state[1] is None else doubled(self._step)(*state, inputs)
        )

    def _update_chunk(self, state: Any, transitions: Transition) -> Any:
        """Widening the state costs many steps' work, so it is done once for all of these."""
        steps = state[0].step + jnp.arange(len(transitions.reward), dtype=jnp.int32)
        return doubled(_repeated(self._step))(*state, jax.vmap(self._inputs)(steps, transitions))

    def estimate(self, state: Any) -> jax.Array:
        return state[0].weights.total


@pytree
class RecursiveLSTD(_Recursive):
    """RLS-TD(λ) (Xu, He and Hu, 2002): `LSTD`'s weights for the same δ, for O(features²) a step.

    With P = (A + δI)⁻¹, u = φ(s) - γφ(s') and the temporal difference d:

        k = Pz / (1 + uᵀPz),    θ ← θ + k·d,    P ← P - k·uᵀP

    The arguments are those of `LSTD`. P begins at I/δ, so δ must be well above the rounding error.

    Examples:
        >>> step = td.Transition(0, reward=1, discount=0.5, next_observation=1)
        >>> learner = td.RecursiveLSTD(td.tabular(2), regularization=1)
        >>> print(learner.weights(learner.update(learner.init(), step)))
        [0.5 0. ]
    """

    def __init__(self, features: Any, trace_decay: Any = 0.0, regularization: Any = 1e-3) -> None:
        self._read(features, trace_decay, regularization, num_matrices=1)

    def init(self, weights: Any = None) -> Any:
        inverse = self._identity() / self.regularization
        return self._initial(State.initial(self._read_weights(weights), self.trace_decay, inverse))

    @staticmethod
    def _step(state: State, inputs: _Inputs) -> State:
        here, after, transition, decay, _ = inputs
        direction, trace = follow_trace(state.trace, decay, here, transition)
        difference, inverse = _difference(here, after, transition), state.memory
        gain = direction.mix_columns(inverse)
        gain /= 1 + difference.dot(gain)
        weights = state.weights.add(dense(gain * state.temporal_difference(here, after, transition)))
        return State(weights, trace, state.step + 1, inverse - gain[:, None] * difference.dot(inverse))


@pytree
class LSPE(_Recursive):
    """λ-LSPE (Nedić and Bertsekas, 2003), for O(features²) a step. Equations (3.4.40) to (3.4.42).

        θ ← θ + α·B⁻¹(b - Aθ),    B = δI + Σ φ(s)φ(s)ᵀ

    Args:
        features: `Features`, or a matrix [states, features].
        step_size: α: a scalar or a schedule. On a periodic chain, 1 is at the edge of stability.
        trace_decay: λ.
        regularization: δ.

    Examples:
        >>> step = td.Transition(0, reward=1, discount=0.5, next_observation=1)
        >>> learner = td.LSPE(td.tabular(2), step_size=1)
        >>> print(learner.weights(learner.update(learner.init(), step)))
        [0.5 0. ]
    """

    step_size: Any

    def __init__(
        self, features: Any, step_size: Any = 0.5, trace_decay: Any = 0.0, regularization: Any = 1.0
    ) -> None:
        self._read(features, trace_decay, regularization, num_matrices=5)
        assign(self, step_size=read_step_size(step_size))

    def init(self, weights: Any = None) -> Any:
        weights, identity = self._read_weights(weights), self._identity()
        wide = self._is_doubled(self.features)
        matrix = _WideMatrix(jnp.zeros_like(identity)) if wide else _Matrix.like(identity)
        memory = identity / self.regularization, matrix, jnp.zeros_like(weights)
        return self._initial(State.initial(weights, self.trace_decay, memory))

    def _inputs(self, step: jax.Array, transition: Transition) -> _Inputs:
        return _Recursive._inputs(self, step, transition)._replace(
            step_size=step_size_at(self.step_size, step)
        )

    @staticmethod
    def _step(state: State, inputs: _Inputs) -> State:
        here, after, transition, decay, step_size = inputs
        direction, trace = follow_trace(state.trace, decay, here, transition)
        # The residual b - Aθ is carried along. Formed afresh, it would be lost in rounding as γ nears 1.
        inverse, matrix, residual = state.memory
        residual = (direction * state.temporal_difference(here, after, transition)).add_to(residual)
        matrix = matrix.add(here, after, direction, transition)
        gain = here.dot(inverse)
        scaled = gain / (2 + 2 * here.dot(gain))
        inverse -= gain[:, None] * scaled + scaled[:, None] * gain  # in halves, which keeps it symmetric
        change = dense(step_size * dense(residual).dot(inverse))
        memory = inverse, matrix, residual - matrix.times(change)
        return State(state.weights.add(change), trace, state.step + 1, memory)
