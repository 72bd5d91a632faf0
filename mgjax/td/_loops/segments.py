"""A long run as a series of continued runs. Between them it can show progress, and hear Ctrl-C."""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import jax
import jax.numpy as jnp

from mgjax._jax.native import count_work
from mgjax._progress import progress_bar
from mgjax.td._loops.advance import Plan, begin, simulate_and_learn
from mgjax.td._loops.random import seed_key
from mgjax.td.learners.base import Learner, RunState
from mgjax.td.simulators.base import Simulator

# A compiled program cannot be interrupted. It works through this many numbers in about a second.
_SEGMENT_WORK = 2e9
# Fewer transitions than this are never worth splitting.
_FEW_TRANSITIONS = 200_000
_FEW_EPISODES, _EPISODE_SEGMENTS = 2000, 20
_PROGRESS_UPDATES = 50


@jax.jit
def _begin(key: jax.Array, learner: Learner, simulator: Simulator) -> RunState:
    return begin(key, learner.init(), simulator)


@jax.jit
def _one_step(key: jax.Array, learner: Learner, simulator: Simulator, state: RunState) -> Any:
    drawn = jax.tree.map(lambda leaf: leaf[0], simulator.draw(key, jnp.zeros(1, jnp.int32)))
    return simulate_and_learn(learner, simulator, state, drawn)


_count_work = lru_cache(maxsize=32)(count_work)


def segment_steps(
    key: jax.Array, learner: Learner, simulator: Simulator, plan: Plan, num_seeds: int, progress: bool
) -> int:
    """The most steps that one compiled program should take."""
    longest = -(-plan.num_steps // _PROGRESS_UPDATES) if progress else plan.num_steps
    if plan.longest_episode is not None:  # Nothing is known of an episode's length.
        return min(longest, max(1, plan.num_steps // _EPISODE_SEGMENTS, _FEW_EPISODES // num_seeds))
    if longest * num_seeds <= _FEW_TRANSITIONS:
        return longest
    state = _begin.eval_shape(key, learner, simulator)
    work = 100 + _count_work(_one_step.trace(key, learner, simulator, state).jaxpr)
    return max(1, min(longest, int(_SEGMENT_WORK / work / num_seeds)))


@partial(jax.jit, static_argnames="num_seeds")
def first_state(
    key: jax.Array, learner: Learner, simulator: Simulator, start: Any, num_seeds: int
) -> RunState:
    """So that the first segment is a continued run like the others, and shares their program."""
    start = learner.init() if start is None else start
    return jax.vmap(lambda seed: begin(seed_key(key, seed), start, simulator))(
        jnp.arange(num_seeds, dtype=jnp.int32)
    )


def _even_part(total: int, most: int) -> int:
    """At most `most`, and if possible a divisor of `total`, which leaves no shorter last part to compile."""
    fewest = -(-total // most)
    return next(
        (total // count for count in range(fewest, min(4 * fewest, fewest + 10**4)) if total % count == 0),
        most,
    )


def in_segments(
    advance: Callable[[Any, Plan], Any], state: Any, plan: Plan, steps: int, progress: bool
) -> tuple[RunState, Any]:
    every, done, histories = plan.record_every, 0, []
    stride = (
        every * _even_part(plan.num_steps // every, steps // every)
        if steps >= every
        else _even_part(every, steps)
    )
    unit = "step" if plan.longest_episode is None else "episode"
    with progress_bar(progress, total=plan.num_steps, unit=unit, unit_scale=True) as bar:
        while (left := plan.num_steps - done) > 0:
            length = min(left, stride if stride >= every else min(stride, every - done % every))
            state, history = jax.block_until_ready(
                advance(state, plan._replace(num_steps=length, record_every=min(every, length)))
            )
            if (done + length) // every > done // every:
                histories.append(history)
            done += length
            if bar is not None:
                bar.update(length)
    return state, jax.tree.map(lambda *parts: jnp.concatenate(parts, axis=1), *histories)
