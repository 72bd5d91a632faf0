"""The compiled part of a run: what one seed does."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from mgjax._jax import native
from mgjax._jax.batching import batch_any
from mgjax._jax.platforms import by_platform
from mgjax._jax.programs import float_dtype
from mgjax._jax.pytree import replaced
from mgjax._sparse.layouts import row
from mgjax.td._loops.random import seed_key
from mgjax.td.learners.base import Learner, RunState
from mgjax.td.simulators.base import Agent, Simulator

# Randomness is drawn a chunk of steps ahead. For all seeds together it should stay in the cache.
_CHUNK_BYTES = 2**23
_CHUNK_STEPS = 4096
# An episode leaves the rest of its last chunk unused, so its chunks are short.
_EPISODE_CHUNK = 64
# No horizon makes a value this many times its rewards. Waiting for an overflow would take long in float64.
_MAX_GROWTH = 1e15


class Plan(NamedTuple):
    num_steps: int
    record_every: int
    # If given, the other two count episodes, and one that lasts this many steps stops its seed.
    longest_episode: int | None = None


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


def _learn(learner: Learner, state: RunState, transition: Any) -> RunState:
    learner._accept(transition)
    scale = jnp.maximum(state.scale, abs(lax.stop_gradient(transition.reward)))
    return replaced(state, learner=learner.update(state.learner, transition), scale=scale)


def simulate_and_learn(
    learner: Learner, simulator: Simulator, state: RunState, drawn: Any
) -> tuple[RunState, Any]:
    """One step, and its transition."""
    simulated, transition = simulator.step(state.simulator, drawn, Agent(learner, state.learner))
    return _learn(learner, replaced(state, simulator=simulated), transition), transition


def _learn_episode(
    key: jax.Array, learner: Learner, simulator: Simulator, state: RunState, longest: int
) -> tuple[RunState, jax.Array, jax.Array]:
    """Also the sum of the rewards, and the length, which is negative if the episode did not end."""
    first = state.step

    def chunk(carry: Any) -> Any:
        begun = carry[0].step
        drawn = simulator.draw(key, begun + lax.iota(jnp.int32, _EPISODE_CHUNK))

        def step(carry: Any) -> Any:
            state, earned, _ = carry
            own = jax.tree.map(lambda column: row(column, state.step - begun), drawn)
            state, transition = simulate_and_learn(learner, simulator, state, own)
            return replaced(state, step=state.step + 1), earned + transition.reward, transition.done

        end = begun + jnp.minimum(_EPISODE_CHUNK, longest - (begun - first))
        # Each chunk has its own sum, so that a long episode's return loses few digits.
        start = carry[0], jnp.zeros_like(carry[1]), carry[2]
        state, earned, done = native.while_loop(lambda carry: ~carry[2] & (carry[0].step < end), step, start)
        return state, carry[1] + earned, done

    # A seed that has diverged or got stuck takes no more steps.
    start = state, jnp.zeros((), float_dtype()), state.diverged
    state, earned, done = lax.while_loop(
        lambda carry: ~carry[2] & (carry[0].step - first < longest), chunk, start
    )
    return state, earned, jnp.where(done, 1, -1) * (state.step - first)


def _learn_chunk(
    key: jax.Array, learner: Learner, simulator: Simulator, state: RunState, length: int
) -> RunState:
    if learner._takes_chunks:
        simulated, transitions = simulate(key, simulator, state, length)
        scale = jnp.maximum(state.scale, abs(lax.stop_gradient(transitions.reward)).max())
        learned = learner._update_chunk(state.learner, transitions)
        state = replaced(state, learner=learned, simulator=simulated, scale=scale)
    elif simulator.interleaved:
        drawn = simulator.draw(key, state.step + lax.iota(jnp.int32, length))

        def steps(learner: Learner, state: RunState) -> RunState:
            return native.scan(
                lambda *both: (simulate_and_learn(learner, simulator, *both)[0], None), state, drawn
            )[0]

        if steady := learner._steady(state.learner, length):
            # A GPU asks the host at each branch. So it asks once whether the chunk can do without.
            forms = partial(steps, learner), partial(steps, steady[1])
            state = by_platform(forms[0], lambda state: lax.cond(batch_any(~steady[0]), *forms, state), state)
        else:
            state = steps(learner, state)
    else:
        simulated, transitions = simulate(key, simulator, state, length)
        state = replaced(state, simulator=None)
        state, _ = native.scan(lambda *both: (_learn(learner, *both), None), state, transitions)
        state = replaced(state, simulator=simulated)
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
        if plan.longest_episode is None:
            state, weights = inspect(learn(state, plan.record_every))
            return state, weights if record is None else record(weights)
        failed = state.diverged
        state, earned, length = _learn_episode(key, learner, simulator, state, plan.longest_episode)
        state, weights = inspect(state)
        state = replaced(state, diverged=state.diverged | failed | (length < 0))
        recorded = weights if record is None else record(weights)
        return state, (recorded, jnp.where(length > 0, earned, np.nan), abs(length))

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
        own_key = seed_key(key, seed)
        if isinstance(start, RunState):
            state = jax.tree.map(lambda leaf: leaf[seed], start)
        else:
            state = begin(own_key, learner.init() if start is None else start, simulator)
        return _advance_seed(own_key, state, learner, simulator, record, plan, len(seeds))

    return jax.vmap(one)(seeds)
