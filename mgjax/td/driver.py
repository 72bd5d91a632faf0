"""Running a learner on a simulator."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from mgjax._jax.blocks import check_devices
from mgjax._jax.checking import unchecked
from mgjax._jax.errors import error_if
from mgjax._jax.pytree import is_traced, replaced
from mgjax._limits import check_index_range, check_memory
from mgjax.td._arguments import as_partial, read_count
from mgjax.td._loops.advance import Plan, num_bytes
from mgjax.td._loops.segments import first_state, in_segments, segment_steps
from mgjax.td._loops.spread import over_cores, over_devices
from mgjax.td.learners.base import Learner, RunState
from mgjax.td.simulators.base import Simulator


def run(
    key: jax.Array,
    learner: Learner,
    simulator: Simulator,
    num_steps: int,
    num_seeds: int | None = None,
    record_every: int | None = None,
    devices: Sequence[Any] | None = None,
    *,
    state: Any = None,
    record: Callable[[jax.Array], Any] | None = None,
    progress: bool = False,
    throw: bool = True,
) -> tuple[RunState, Any]:
    """Learn from `num_steps` transitions on each of `num_seeds` independent seeds.

    Unless the learner acts, seed i's transitions depend on the key, i and the simulator alone, so learners
    compare on the same samples. Memory grows with the records, not with the steps.

    Args:
        num_seeds: without it there is no seed axis.
        record_every: record k is taken after `(k + 1) * record_every` steps. By default, only at the end.
        devices: devices to share the seeds among, such as `jax.devices()`.
        state: `learner.init(weights)` to start from, or an earlier run's state to continue. With the
            same key, a continued run equals one long run.
        record: a function of the weights, whose result is recorded in their place.
        progress: whether to show a progress bar, which needs tqdm.
        throw: whether to raise if a seed diverges. If not, see `state.diverged`.

    Returns:
        The run's state, and the history: weights [seeds, records, features].

    Examples:
        >>> key, walk = jax.random.key(0), td.simulator(problems.random_walk(8))
        >>> td.run(key, td.TD(td.tabular(8), 0.1), walk, 20, num_seeds=3, record_every=10)[1].shape
        (3, 2, 8)
    """
    num_steps = read_count(num_steps, "num_steps")
    plan = Plan(num_steps, num_steps if record_every is None else read_count(record_every, "record_every"))
    if plan.record_every > num_steps:
        raise ValueError(f"record_every is {record_every}, so {num_steps} steps would leave no record.")
    return _drive(key, learner, simulator, plan, num_seeds, devices, state, record, progress, throw)


class Episodes(NamedTuple):
    """What `run_episodes` returns."""

    weights: Any
    returns: jax.Array
    lengths: jax.Array


def run_episodes(
    key: jax.Array,
    learner: Learner,
    simulator: Simulator,
    num_episodes: int,
    num_seeds: int | None = None,
    devices: Sequence[Any] | None = None,
    *,
    state: Any = None,
    record: Callable[[jax.Array], Any] | None = None,
    max_steps: int = 1_000_000,
    progress: bool = False,
    throw: bool = True,
) -> Episodes:
    """`run`, on the same transitions, with a record at the end of each episode.

    An episode's length is not known in advance, so this has forward derivatives only.

    Args:
        max_steps: an episode that lasts this long is an error. To truncate episodes, give the simulator
            `max_episode_steps`.
        throw: if false, a seed that diverges or reaches `max_steps` stops, and its further returns are NaN.

    Returns:
        The named tuple (weights, returns, lengths), with axes [seeds, episodes, ...]. The weights are those
        at each episode's end, and a return is the plain sum of its rewards.

    Examples:
        >>> key, walk = jax.random.key(0), td.simulator(problems.random_walk(8), max_episode_steps=5)
        >>> print(td.run_episodes(key, td.TD(td.tabular(8), 0.1), walk, 3).lengths)
        [5 5 5]
    """
    plan = Plan(read_count(num_episodes, "num_episodes"), 1, read_count(max_steps, "max_steps"))
    if isinstance(simulator, Simulator) and not simulator.may_end:
        raise ValueError("This simulator's episodes never end. Give it max_episode_steps=, or call td.run.")
    return Episodes(
        *_drive(key, learner, simulator, plan, num_seeds, devices, state, record, progress, throw)[1]
    )


@unchecked()
def _drive(
    key: jax.Array,
    learner: Learner,
    simulator: Simulator,
    plan: Plan,
    num_seeds: int | None,
    devices: Sequence[Any] | None,
    state: Any,
    record: Any,
    progress: bool,
    throw: bool,
) -> tuple[RunState, Any]:
    if not isinstance(learner, Learner) or not isinstance(simulator, Simulator):
        raise TypeError(
            f"A run takes a key, a learner and a simulator, not a {type(learner).__name__} and a "
            f"{type(simulator).__name__}. For a model, pass td.simulator(model)."
        )
    num_steps, simulator = plan.num_steps, simulator.looking_ahead() if learner._looks_ahead else simulator
    num_seeds = None if num_seeds is None else read_count(num_seeds, "num_seeds")
    check_devices(devices)
    if isinstance(state, RunState):
        state, num_seeds = _continue(state, num_seeds, num_steps)
    record = None if record is None else as_partial(record)
    _check_job(learner, simulator, state, record, num_steps // plan.record_every, num_seeds or 1)

    def advance(state: Any, plan: Plan) -> tuple[RunState, Any]:
        arguments = key, learner, simulator, state, record
        if devices is None:
            return over_cores(arguments, plan, num_seeds or 1)
        return over_devices(arguments, plan, num_seeds or 1, devices)

    steps = num_steps
    if progress or not is_traced((key, learner, simulator, state, record, jnp.zeros(()))):
        steps = segment_steps(key, learner, simulator, plan, num_seeds or 1, progress)
    if progress or steps < num_steps:
        if not isinstance(state, RunState):
            state = first_state(key, learner, simulator, state, num_seeds or 1)
        state, history = in_segments(advance, state, plan, steps, progress)
    else:
        state, history = advance(state, plan)
    if throw:
        failed = state.diverged.any() if is_traced(state) else np.asarray(state.diverged).any()
        stuck = False if plan.longest_episode is None else history[2].max() >= plan.longest_episode
        learned, history = error_if(
            (state.learner, history), failed, _describe_failure, state.diverged, stuck
        )
        state = replaced(state, learner=learned)
    return (state, history) if num_seeds else _first_seed((state, history))


@jax.jit
def _first_seed(tree: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf[0], tree)


def _describe_failure(diverged: np.ndarray, stuck: np.ndarray) -> str:
    if stuck:
        return (
            "An episode reached max_steps without ending. Give the simulator max_episode_steps=, explore "
            "more, lower the step size, or raise max_steps."
        )
    return (
        f"The run diverged: {diverged.sum()} of {diverged.size} seeds, seed {diverged.argmax()} first, have "
        "huge or NaN weights. Lower the step size, or off-policy use td.TDC. Check that rewards and "
        "observations are finite, that the features cover every observation, and that policies give "
        "probabilities which cover the target's. With throw=False, state.diverged marks those seeds."
    )


def _continue(state: RunState, num_seeds: int | None, num_steps: int) -> tuple[RunState, int | None]:
    """The state with a seed axis, and the number of seeds that it came with."""
    shape = jnp.shape(state.step)
    if len(shape) > 1 or (num_seeds is not None and shape != (num_seeds,)):
        raise ValueError(f"state has seed axes {shape}, which do not match num_seeds={num_seeds}.")
    if not is_traced(state.step):
        check_index_range(int(np.max(np.asarray(state.step))) + num_steps, "Counting the steps of this run")
    return (state, shape[0]) if shape else (jax.tree.map(lambda leaf: leaf[None], state), None)


@jax.jit
def _blank(learner: Learner, record: Any) -> tuple[Any, Any]:
    state = learner.init()
    return state, learner.estimate(state) if record is None else record(learner.estimate(state))


@jax.jit
def _first_world(simulator: Any) -> Any:
    return simulator.init(jax.random.key(0))


def _check_job(
    learner: Learner, simulator: Any, state: Any, record: Any, num_records: int, num_seeds: int
) -> None:
    for name, count in simulator.sizes.items():
        if (own := learner._sizes.get(name)) not in (None, count):
            who = "the features are" if name == "states" else "the learner is"
            remedy = " Run MultigridQ on its own simulator." if name == "models" else ""
            raise ValueError(f"The simulator has {count} {name}, but {who} for {own}.{remedy}")
    blank, one_record = _blank.eval_shape(learner, record)
    structure: Any = jax.tree.structure
    if isinstance(state, RunState) and structure(state.simulator) != structure(
        _first_world.eval_shape(simulator)
    ):
        raise ValueError(
            "state comes from another kind of simulator. To go on from its weights, pass "
            "state=learner.init(learner.weights(state)), for one seed."
        )
    if state is not None:
        given, seed_axes = (state.learner, 1) if isinstance(state, RunState) else (state, 0)
        shapes = [jnp.shape(leaf)[seed_axes:] for leaf in jax.tree.leaves(given)]
        if shapes != [leaf.shape for leaf in jax.tree.leaves(blank)]:
            raise ValueError("state must be this learner's init(), or the whole state that its run returned.")
    # A state is held three times over: as a loop's input, as its output, and joined across threads.
    check_memory(
        3.0 * num_seeds * num_bytes(blank), f"Learning on {num_seeds:,} seeds", "Use fewer seeds or features"
    )
    check_memory(
        2.0 * num_seeds * num_records * num_bytes(one_record),
        f"A history of {num_records:,} records on {num_seeds:,} seeds",
        "Raise record_every, or record a summary with record=",
    )
