"""Recording transitions, and learning from recorded ones."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from mgjax._jax.checking import unchecked
from mgjax._jax.pytree import pytree
from mgjax._limits import check_memory
from mgjax.td._arguments import read_count
from mgjax.td._loops.advance import begin, num_bytes, simulate
from mgjax.td._loops.random import seed_key
from mgjax.td.driver import run
from mgjax.td.learners.base import Learner, RunState
from mgjax.td.simulators.base import Agent, Simulator
from mgjax.td.transition import Transition


@partial(jax.jit, static_argnames=("num_steps", "num_seeds"))
def _sample(key: jax.Array, simulator: Simulator, num_steps: int, num_seeds: int | None) -> Transition:
    def one(seed: Any) -> Transition:
        own_key = seed_key(key, seed)
        return simulate(own_key, simulator, begin(own_key, None, simulator), num_steps)[1]

    return one(0) if num_seeds is None else jax.vmap(one)(jnp.arange(num_seeds))


@unchecked()
def sample(key: jax.Array, simulator: Simulator, num_steps: int, num_seeds: int | None = None) -> Transition:
    """The transitions that `run` learns from with this key, along axes [seeds, steps].

    Args:
        simulator: one with a fixed policy, or with no actions.
        num_steps: how many transitions to draw for each seed.
        num_seeds: without it there is no seed axis.

    Returns:
        One `Transition` whose arrays have those leading axes.

    Examples:
        >>> key, walk = jax.random.key(0), td.simulator(problems.random_walk(8))
        >>> td.sample(key, walk, 10, num_seeds=2).reward.shape
        (2, 10)
    """
    if not isinstance(simulator, Simulator):
        raise TypeError(
            f"sample takes a simulator, not a {type(simulator).__name__}. Pass td.simulator(model)."
        )
    simulator = simulator.looking_ahead()
    num_steps = read_count(num_steps, "num_steps")
    num_seeds = None if num_seeds is None else read_count(num_seeds, "num_seeds")
    size = num_bytes(_sample.eval_shape(key, simulator, num_steps, num_seeds))
    check_memory(
        2.0 * size, "Keeping these transitions", "Take fewer, or learn with td.run, which keeps none"
    )
    return _sample(key, simulator, num_steps, num_seeds)


@pytree
class _Recording(Simulator):
    transitions: Transition

    def init(self, key: jax.Array) -> None:
        return None

    def draw(self, key: jax.Array, steps: jax.Array) -> Transition:
        return jax.tree.map(
            lambda column: jax.lax.dynamic_slice_in_dim(column, steps[0], len(steps)), self.transitions
        )

    def step(self, state: None, drawn: Transition, agent: Agent | None) -> tuple[None, Transition]:
        return None, drawn


def replay(
    learner: Learner,
    transitions: Transition,
    record_every: int | None = None,
    *,
    state: Any = None,
    record: Callable[[jax.Array], Any] | None = None,
    throw: bool = True,
) -> tuple[Any, Any]:
    """Learn from recorded transitions [steps], in order. For several recordings, use `jax.vmap`.

    The options are those of `run`. Returns the learner's state, and the history [records, features].

    Examples:
        >>> steps = td.Transition([0, 1], reward=[1, 0], discount=0.5, next_observation=[1, 0])
        >>> print(td.replay(td.TD(td.tabular(2), 1.0), steps)[1])
        [[1.  0.5]]
    """
    if transitions.reward.ndim != 1:
        raise ValueError(
            f"transitions must have one axis, not shape {transitions.reward.shape}. Use jax.vmap."
        )
    learner._check(transitions)
    state = state.learner if isinstance(state, RunState) else state
    job = jax.random.key(0), learner, _Recording(transitions), len(transitions.reward), None, record_every
    state, history = run(*job, state=state, record=record, throw=throw)
    return state.learner, history
