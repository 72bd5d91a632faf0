"""The compiled part of a run: what one seed does."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from mgjax._jax import native
from mgjax._jax.programs import float_dtype
from mgjax._jax.pytree import replaced
from mgjax.td.learners.base import Learner, RunState
from mgjax.td.simulators.base import Simulator

# Randomness is drawn a chunk of steps ahead. For all seeds together it should stay in the cache.
_CHUNK_BYTES = 2**23
_CHUNK_STEPS = 4096
# No horizon makes a value this many times its rewards. Waiting for an overflow would take long in float64.
_MAX_GROWTH = 1e15


class Plan(NamedTuple):
    num_steps: int
    record_every: int


def num_bytes(tree: Any) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def begin(key: jax.Array, learner_state: Any, simulator: Simulator) -> RunState:
    scale = jnp.zeros((), float_dtype())
    for leaf in jax.tree.leaves(lax.stop_gradient(learner_state)):
        if jnp.issubdtype(leaf.dtype, jnp.floating):
            scale = jnp.maximum(scale, abs(leaf).max())
    return RunState(learner_state, simulator.init(key), jnp.zeros((), jnp.int32), scale, jnp.zeros((), bool))


def simulate(key: jax.Array, simulator: Simulator, state: RunState, length: int) -> tuple[Any, Any]:
    """The simulator's state after `length` steps, and their transitions."""
    drawn = simulator.draw(key, state.step + lax.iota(jnp.int32, length))
    return native.scan(lambda inner, drawn: simulator.step(inner, drawn, None), state.simulator, drawn)


def _learn_chunk(
    key: jax.Array, learner: Learner, simulator: Simulator, state: RunState, length: int
) -> RunState:
    def learn(state: RunState, transition: Any) -> tuple[RunState, None]:
        scale = jnp.maximum(state.scale, abs(lax.stop_gradient(transition.reward)))
        return replaced(state, learner=learner.update(state.learner, transition), scale=scale), None

    def simulate_and_learn(state: RunState, drawn: Any) -> tuple[RunState, None]:
        simulated, transition = simulator.step(state.simulator, drawn, state.learner)
        return learn(replaced(state, simulator=simulated), transition)

    if learner._takes_chunks:
        simulated, transitions = simulate(key, simulator, state, length)
        scale = jnp.maximum(state.scale, abs(lax.stop_gradient(transitions.reward)).max())
        learned = learner._update_chunk(state.learner, transitions)
        state = replaced(state, learner=learned, simulator=simulated, scale=scale)
    elif simulator.interleaved:
        drawn = simulator.draw(key, state.step + lax.iota(jnp.int32, length))
        state, _ = native.scan(simulate_and_learn, state, drawn)
    else:
        simulated, transitions = simulate(key, simulator, state, length)
        state = replaced(
            native.scan(learn, replaced(state, simulator=None), transitions)[0], simulator=simulated
        )
    return replaced(state, step=state.step + length)


def _chunk_length(
    key: jax.Array, learner: Learner, simulator: Simulator, state: RunState, num_seeds: int, length: int
) -> int:
    step_bytes = num_bytes(jax.eval_shape(simulator.draw, key, jnp.zeros(1, jnp.int32)))
    if learner._takes_chunks or not simulator.interleaved:
        one = jax.eval_shape(lambda: simulate(key, simulator, state, 1)[1])
        step_bytes += num_bytes(one)
        if learner._takes_chunks:
            step_bytes += 3 * num_bytes(jax.eval_shape(jax.vmap(learner.features.pair), one))
    longest = min(_CHUNK_STEPS, max(2 * native.MIN_LENGTH, _CHUNK_BYTES // (num_seeds * step_bytes)))
    # A seed's state is copied once a chunk, so a large state needs long chunks.
    longest = max(longest, num_bytes(state) // step_bytes)
    fewest = -(-length // longest)
    # A divisor leaves no shorter last chunk, which would be compiled apart.
    return next((length // count for count in range(fewest, 2 * fewest) if length % count == 0), longest)


def _advance_seed(
    key: jax.Array,
    state: RunState,
    learner: Learner,
    simulator: Simulator,
    record: Any,
    plan: Plan,
    num_seeds: int,
) -> tuple[RunState, Any]:
    def learn(state: RunState, length: int) -> RunState:
        if not length:
            return state
        chunk = _chunk_length(key, learner, simulator, state, num_seeds, length)
        step = partial(_learn_chunk, key, learner, simulator)
        state = lax.scan(lambda state, _: (step(state, chunk), None), state, length=length // chunk)[0]
        return step(state, length % chunk) if length % chunk else state

    def inspect(state: RunState) -> tuple[RunState, jax.Array]:
        weights = learner.estimate(state.learner)
        # A Q-learner gives -inf to forbidden actions.
        bounded = (abs(weights) <= _MAX_GROWTH * state.scale) | jnp.isneginf(weights)
        return replaced(state, diverged=~bounded.all()), weights

    def learn_and_record(state: RunState, _: None) -> tuple[RunState, Any]:
        state, weights = inspect(learn(state, plan.record_every))
        return state, weights if record is None else record(weights)

    num_records, rest = divmod(plan.num_steps, plan.record_every)
    state, history = lax.scan(learn_and_record, state, length=num_records)
    if rest:
        earlier, (state, _) = state.diverged, inspect(learn(state, rest))
        state = replaced(state, diverged=state.diverged | earlier)
    finite = jnp.stack([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(state.learner)]).all()
    return replaced(state, diverged=state.diverged | ~finite), history


@partial(jax.jit, static_argnames="plan")
def advance(
    seeds: jax.Array,
    key: jax.Array,
    learner: Learner,
    simulator: Simulator,
    start: Any,
    record: Any,
    plan: Plan,
) -> tuple[RunState, Any]:
    """Run these seeds from `start`: a run's state with a seed axis, a learner's without, or None."""

    def one(seed: jax.Array) -> tuple[RunState, Any]:
        own_key = jax.random.fold_in(key, seed)
        if isinstance(start, RunState):
            state = jax.tree.map(lambda leaf: leaf[seed], start)
        else:
            state = begin(own_key, learner.init() if start is None else start, simulator)
        return _advance_seed(own_key, state, learner, simulator, record, plan, len(seeds))

    return jax.vmap(one)(seeds)
