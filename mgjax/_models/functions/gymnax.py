"""A gymnax environment as a function with outcomes. Nothing here imports gymnax."""

import dataclasses
import itertools
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from mgjax._jax.blocks import joined, over_blocks
from mgjax._jax.programs import detached, float_dtype
from mgjax._jax.pytree import assign, is_traced, replaced
from mgjax._jax.tracing import Traced, as_arrays, shapes_of
from mgjax._models.functions.model import FunctionMDP
from mgjax._models.functions.reachable import Reachable
from mgjax._models.functions.spaces import Space, Vectors, show

NUM_RESETS = 4096
# Whether a step depends on its key is found by trial: Catch and DeepSea draw numbers that they do not use.
NUM_TRIALS = 2**16
# Along each axis of a continuous action.
DEFAULT_ACTIONS = 9
KEY, COUNTER, REST = range(3)  # what a step may depend on


@dataclasses.dataclass(frozen=True)
class _Adapter:
    env: Any
    actions: jax.Array
    like: Any  # a state of the environment
    length: int | None  # of the vectors that stand for its states, if the space holds vectors
    keeps_counter: bool = False

    def own_state(self, state: Any) -> Any:
        """The space's form of an environment's state."""
        if not isinstance(state, type(self.like)):
            return state
        if self.length is None:
            return (
                state if self.keeps_counter else state.replace(time=np.zeros(np.shape(state.time), np.int32))
            )
        xp: Any = jnp if is_traced(state) else np
        pairs = zip(*(jax.tree.leaves(each.replace(time=None)) for each in (state, self.like)), strict=True)
        parts = [
            xp.reshape(leaf, (*np.shape(leaf)[: np.ndim(leaf) - like.ndim], like.size))
            for leaf, like in pairs
        ]
        ends = np.cumsum([0] + [part.shape[-1] for part in parts])
        return xp.concatenate(parts[: np.searchsorted(ends, self.length)], axis=-1)[..., : self.length]

    def step(self, key: Any, state: Any, action: Any, params: Any, time: Any = 0, rest: Any = 0) -> Any:
        """The next state in the space's form, the reward, and whether it ends."""
        if self.length is not None:
            numbers, rebuild = ravel_pytree(self.like.replace(time=None))
            state = rebuild(
                jnp.concatenate(
                    [state.astype(numbers.dtype), (numbers[self.length :] + rest).astype(numbers.dtype)]
                )
            )
        if not self.keeps_counter:
            state = state.replace(time=jnp.asarray(time, np.int32))
        _, after, reward, ends, _ = self.env.step_env(key, state, self.actions[action], params)
        if self.keeps_counter:  # The time limit is then what keeps the states finite.
            ends = ends | (after.time >= params.max_steps_in_episode)
        return self.own_state(after), jnp.reshape(reward, ()).astype(float_dtype()), jnp.reshape(ends, ())

    def outcomes(self, num_samples: int | None, state: Any, action: Any, params: Any) -> Any:
        # Each state has its own samples, so that their errors average out. Its actions share them.
        key = jax.random.key(0)
        if num_samples is not None:
            words = jax.lax.bitcast_convert_type(ravel_pytree(state)[0].astype(np.float32), np.uint32)
            mixed = jax.vmap(jax.random.fold_in)(jax.random.split(key, words.size), words)
            key = jax.random.wrap_key_data(jax.random.key_data(mixed).sum(axis=0, dtype=np.uint32))
        if num_samples is not None or not getattr(self.env, "transition_gradients_enabled", False):
            params = _without_derivatives(params)
        keys = jax.random.split(key, num_samples or 1)
        after, rewards, ends = jax.vmap(self.step, (0, None, None, None))(keys, state, action, params)
        return after, 1 / len(keys), rewards, ends

    def trial(self, params: Any, state: Any, number: jax.Array) -> jax.Array:
        """Whether another key, another count of steps, or other numbers outside the space change a step."""
        first, second, timing = jax.random.split(jax.random.fold_in(jax.random.key(1), number), 3)
        time = jax.random.randint(timing, (), 0, jnp.maximum(params.max_steps_in_episode - 1, 1), np.int32)
        after, rewards, ends = jax.vmap(self.step, (0, None, None, None, 0, 0))(
            jnp.stack([first, second, first, first]),
            state,
            number % len(self.actions),
            params,
            time * jnp.array([0, 0, 1, 0]),
            jnp.array([0, 0, 0, 1]),
        )

        def differs(leaf: jax.Array) -> jax.Array:
            leaf = leaf.reshape(4, -1)
            return ((leaf[1:] != leaf[:1]) & (leaf[:1] == leaf[:1])).any(axis=1)

        moved = jnp.stack([differs(leaf) for leaf in jax.tree.leaves(after)]).any(axis=0)
        return differs(rewards) | differs(ends) | moved & ~ends[0]

    def prober(self, params: Any) -> Callable[[Any], list[str | None]]:
        """A function that tests states, and says where the step depends on `KEY`, `COUNTER` and `REST`."""
        programs: dict[Any, Traced] = {}

        def probe(states: Any) -> list[str | None]:
            states = jax.tree.map(np.asarray, states)
            one = jax.tree.map(lambda leaf: leaf[0], states)
            shapes, count = shapes_of(one), len(jax.tree.leaves(states)[0])
            if (name := str(shapes)) not in programs:
                programs[name] = Traced.of(self.trial, params, shapes, jax.ShapeDtypeStruct((), np.int32))[0]
            numbers = np.arange(
                int(np.clip(count * len(self.actions), NUM_TRIALS, 16 * NUM_TRIALS)), dtype=np.int32
            )
            # A large prime spreads the trials evenly, if there are too few for every state.
            places = (numbers // len(self.actions)).astype(np.int64) * 2_147_483_647 % count
            items = jax.tree.map(lambda leaf: leaf[places], states), numbers
            width = 32 * sum(leaf.size for leaf in jax.tree.leaves(one))
            found = joined(over_blocks(_trials, (programs[name], params), items, width))

            def where(trial: int) -> str:
                state = show(jax.tree.map(lambda leaf: leaf[trial], items[0]))
                return f"at the state {state}, action {trial % len(self.actions)}"

            return [where(column.argmax()) if column.any() else None for column in found.T]

        return probe


def _trials(shared: tuple[Traced, Any], items: Any) -> jax.Array:
    return jax.vmap(partial(shared[0], shared[1]))(*items)


@jax.custom_jvp
def _without_derivatives(params: Any) -> Any:
    return params


@_without_derivatives.defjvp
def _(primals: Any, tangents: Any) -> Any:
    raise ValueError(
        "This model has no derivative in params: samples have none, and gymnax stops the gradient of a step "
        "unless it is given env.with_transition_gradients(). Write the step for MDP.from_function."
    )


def _read_actions(env: Any, params: Any, actions: Any) -> np.ndarray:
    space = env.action_space(params)
    if hasattr(space, "n"):
        return np.arange(space.n) if actions is None else np.asarray(actions)
    if actions is not None:
        return np.reshape(np.asarray(actions, float), (-1, *space.shape))
    low, high = (
        np.broadcast_to(np.asarray(limit, float), space.shape).ravel() for limit in (space.low, space.high)
    )
    if not np.isfinite(high - low).all() or low.size > 3:
        raise ValueError(
            "env's actions are continuous, and too many to choose for you. List some as actions=."
        )
    return np.reshape(list(itertools.product(*np.linspace(low, high, DEFAULT_ACTIONS).T)), (-1, *space.shape))


def _starts(env: Any, params: Any, count: int) -> Any:
    with jax.core.eval_context():
        reset = jax.jit(
            lambda: jax.vmap(lambda key: env.reset_env(key, params)[1])(
                jax.random.split(jax.random.key(0), count)
            )
        )
        return jax.tree.map(np.asarray, reset())


def read_environment(
    env: Any,
    discount: Any,
    params: Any,
    space: Space | None,
    num_samples: int | None,
    actions: Any,
    complement: Any,
) -> FunctionMDP:
    if not hasattr(env, "step_env"):
        raise TypeError(
            f"env must be a gymnax environment, not {type(env).__name__}. gymnax.make returns (env, params). "
            "For one of Gymnasium's, call MDP.from_gymnasium."
        )
    if num_samples is not None and not (isinstance(num_samples, int | np.integer) and num_samples > 0):
        raise ValueError(f"num_samples must be a positive whole number, not {num_samples!r}.")
    given = as_arrays(env.default_params if params is None else params)
    if is_traced(params := detached(given)):
        raise ValueError(
            "from_gymnax needs concrete params. Call it outside jit, and mdp.replace(params=) inside."
        )
    starts = _starts(env, params, NUM_RESETS if space is None else 1)
    like = jax.tree.map(lambda leaf: leaf[0], starts)
    length = len(space.shape) if isinstance(space, Vectors) else None
    adapter = _Adapter(env, as_arrays(_read_actions(env, params, actions)), like, length)
    _check_space(adapter, starts, space)

    def build(adapter: _Adapter) -> FunctionMDP:
        own = Reachable(*_distinct(adapter.own_state(starts))) if space is None else space
        model = FunctionMDP.read(
            partial(adapter.outcomes, num_samples),
            own,
            len(adapter.actions),
            discount,
            given,
            None,
            complement,
        )
        assign(model.rules, space=replaced(model.space, reader=adapter.own_state))
        return assign(model, actions=adapter.actions, estimated=num_samples is not None)

    probe = adapter.prober(params)

    def needs_counter(states: Any) -> bool:
        where = probe(states)
        if where[KEY] and num_samples is None:
            raise ValueError(
                f"env's step is random {where[KEY]}. Pass num_samples= to estimate its model, or write its "
                "outcomes for MDP.from_function."
            )
        if length is not None and (where[COUNTER] or where[REST]):
            raise ValueError(
                f"env's step depends on {'its step counter' if where[COUNTER] else 'more of its state'} "
                f"{where[COUNTER] or where[REST]}, which {space} does not hold. Its axes are the first "
                f"numbers of {_fields(like)}."
            )
        return where[COUNTER] is not None

    # The starts are tried first, so that a random step is found before a search that may never end.
    if space is None and needs_counter(adapter.own_state(starts)):
        adapter = dataclasses.replace(adapter, keeps_counter=True)
    model = build(adapter)
    if needs_counter(model.space.states) and not adapter.keeps_counter:
        model = build(dataclasses.replace(adapter, keeps_counter=True))
    return model


def _fields(state: Any) -> str:
    return ", ".join(field.name for field in dataclasses.fields(state) if field.name != "time")


def _distinct(states: Any) -> list[Any]:
    rows = np.column_stack([leaf.reshape(len(leaf), -1) for leaf in jax.tree.leaves(states)])
    first = {row.tobytes(): k for k, row in reversed(list(enumerate(rows)))}
    return [jax.tree.map(lambda leaf, k=k: leaf[k], states) for k in sorted(first.values())]


def _check_space(adapter: _Adapter, starts: Any, space: Space | None) -> None:
    numbers = sum(leaf.size for leaf in jax.tree.leaves(adapter.like.replace(time=None)))
    if adapter.length is not None and adapter.length > numbers:
        raise ValueError(
            f"{space} has {adapter.length} axes, but env's state has only {_fields(adapter.like)}."
        )
    if space is None and any(
        leaf.dtype.kind == "f" and np.unique(leaf).size > NUM_RESETS / 2 for leaf in jax.tree.leaves(starts)
    ):
        raise ValueError(
            f"env's states are continuous. Pass space=Grid(low, high, shape), with an axis for each of "
            f"{_fields(adapter.like)} that its step depends on, in that order."
        )
