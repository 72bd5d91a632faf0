"""The states that a function can reach from its starts. A state is held as a row of 32-bit words."""

import math
from collections.abc import Callable
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from mgjax._jax.forms import bits_as, from_halves, namespace, repeat, to_halves
from mgjax._jax.programs import compiled, detached, put
from mgjax._jax.pytree import Leaf, assign, is_traced, pytree, replaced, static
from mgjax._jax.tracing import Traced, as_arrays
from mgjax._limits import check_memory
from mgjax._models.functions.outcomes import Function, Outcomes
from mgjax._models.functions.spaces import Space, show

MAX_STATES = 1_000_000
# How many 32-bit words one compiled call of the search may return.
SEARCH_BLOCK = 2**15
# A long, thin space would take a call for each state. So after this many calls in a row that are mostly
# padding, the search also follows each outcome again and again, for RAY_LENGTH steps in one call.
THIN_CALLS, RAY_LENGTH, MAX_RAYS = 200, 2048, 16


@pytree
class Reachable(Space):
    """The states that can be reached from one or more starts, which are numbered first.

    `MDP.from_function` does the search, and its result is `mdp.space`. Two states are the same if all their
    numbers are equal, so put continuous ones on a `Grid`.

    Args:
        start: any pytree of arrays. Give several as further arguments or as a list. A leading axis lists
            several too, unless the function can take the whole for one state.
        max_states: a search that finds more is an error.

    Examples:
        >>> def double(state, action, params):
        ...     return 2 * state % 7, 1.0, 0.0, False
        >>> print(mg.MDP.from_function(double, mg.Reachable(1), 1, 0.9).space.states)
        [1 2 4]
    """

    words: Leaf  # [S, W]
    order: Leaf  # the permutation that sorts the rows of `words`
    structure: Any = static()
    shapes: tuple[jax.ShapeDtypeStruct, ...] = static()

    def __init__(self, start: Any, *others: Any, max_states: int = MAX_STATES) -> None:
        if is_traced((start, others)):
            raise ValueError("Reachable needs concrete starts. Build the model outside jit and vmap.")
        assign(self, words=None, order=None, structure=None, shapes=(), reader=None)
        assign(self, _starts=[start, *others], _max_states=max_states)

    @property
    def size(self) -> int:
        if self.words is None:
            raise ValueError(
                "This space has not been searched. Pass it to MDP.from_function, and use mdp.space."
            )
        return len(self.words)

    @property
    def template(self) -> Any:
        return self.structure.unflatten(self.shapes)

    @cached_property
    def _on_host(self) -> tuple[np.ndarray, np.ndarray]:
        return np.asarray(self.words), np.asarray(self.order)

    def state(self, index: Any) -> Any:
        words = jnp.asarray(self.words) if is_traced((index, self)) else self._on_host[0]
        return _decode(words[index], self.template)

    def _as_arrays(self, state: Any, xp: Any) -> Any:
        assert self.size
        return self.structure.unflatten(map(xp.asarray, self.structure.flatten_up_to(state)))

    def corners(self, state: Any, dtype: Any) -> tuple[Any, Any, Any]:
        """By binary search, in the order of the words."""
        wanted = _encode(state, self.template)
        xp = namespace(wanted)
        words, order = self._on_host if xp is np else (jnp.asarray(self.words), jnp.asarray(self.order))
        rounds = (self.size - 1).bit_length()

        def halve(step: Any, place: Any) -> Any:
            trial = xp.minimum(place + (1 << rounds - 1 - step).astype(np.int32), self.size - 1)
            own = words[order[trial]]
            first = (own != wanted).argmax(axis=-1)[..., None]
            return xp.where(xp.take_along_axis(own <= wanted, first, axis=-1)[..., 0], trial, place)

        start = xp.zeros(wanted.shape[:-1], np.int32)
        index = order[repeat(rounds, lambda step, place: halve(xp.int32(step), place), start)]
        return index[..., None], xp.ones((*index.shape, 1), dtype), (words[index] == wanted).all(axis=-1)

    def searched(self, function: Function, num_actions: int, params: Any) -> "Reachable":
        """With its states found. `function` returns `Outcomes`."""
        if self.words is not None:
            return self
        starts, template, step = _fit_starts(vars(self)["_starts"], function, params)
        leaves, structure = jax.tree.flatten(template)
        search = detached(_Search(step, params, structure, tuple(leaves), num_actions))
        if is_traced(search):
            raise ValueError(
                "Reachable needs a concrete function and params for its search. Build the model outside jit "
                "and vmap, and call mdp.replace(params=params) inside."
            )
        with jax.core.eval_context():
            words = search.run(_encode(starts, template), vars(self)["_max_states"])
        order = np.lexsort(words.T[::-1]).astype(np.int32)
        return replaced(self, words=put(words), order=put(order), structure=structure, shapes=tuple(leaves))

    def __repr__(self) -> str:
        return "Reachable(not yet searched)" if self.words is None else f"Reachable({self.size:,} states)"


def _fit_starts(given: list[Any], function: Function, params: Any) -> tuple[Any, Any, Traced]:
    """The starts along a leading axis, the shapes of one state, and the function traced for those.

    Only the function can tell a vector from several scalars, so the first reading that it accepts is taken.
    """

    def stacked(states: list[Any]) -> Any:
        return jax.tree.map(lambda *leaves: np.stack(leaves), *states)

    readings: list[Callable[[], Any]] = [lambda: stacked(given)]
    if len(given) == 1 and isinstance(start := given[0], list):
        readings = [lambda: stacked(start), lambda: np.asarray(start)[None], *readings]
    elif len(given) == 1 and min(map(np.ndim, jax.tree.leaves(start))):
        readings.append(lambda: start)
    errors = []
    for reading in readings:
        try:
            starts = jax.tree.map(np.asarray, as_arrays(reading()))
            return starts, *_trace_for(starts, function, params)
        except (TypeError, ValueError, IndexError) as error:
            errors.append(error)
    raise errors[0]


def _trace_for(starts: Any, function: Function, params: Any) -> tuple[Any, Traced]:
    """A start often holds whole numbers where later states hold fractions, so dtypes widen until they fit."""

    def widened(own: Any, later: Any) -> Any:
        return jax.ShapeDtypeStruct(
            own.shape, jax.dtypes.canonicalize_dtype(jnp.promote_types(own.dtype, later.dtype))
        )

    old, template = None, jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape[1:], leaf.dtype), starts)
    while template != old:
        step, result = Traced.of(function, template, jax.ShapeDtypeStruct((), np.int32), params)
        old, template = template, jax.tree.map(widened, template, result.successors)
    return template, step


def _storage(dtype: Any) -> Any:
    """The dtype whose bits stand for a number."""
    if np.dtype(dtype).itemsize >= 4:
        return dtype
    return np.float32 if jnp.issubdtype(dtype, jnp.floating) else np.int32


def _encode(state: Any, template: Any) -> Any:
    """The state as 32-bit words, [..., W]. Leading axes broadcast."""
    xp = namespace(*jax.tree.leaves(state))
    parts: list[Any] = []
    for leaf, like in zip(jax.tree.leaves(state), jax.tree.leaves(template), strict=True):
        flat = leaf.reshape(*leaf.shape[: leaf.ndim - len(like.shape)], math.prod(like.shape))
        flat = flat.astype(like.dtype).astype(_storage(like.dtype))
        flat = xp.where(flat == 0, xp.zeros_like(flat), flat)  # -0.0 is 0.0
        parts += to_halves(flat) if flat.dtype.itemsize == 8 else [bits_as(flat, np.uint32)]
    leading = np.broadcast_shapes(*(part.shape[:-1] for part in parts))
    return xp.concatenate([xp.broadcast_to(part, (*leading, part.shape[-1])) for part in parts], axis=-1)


def _decode(words: Any, template: Any) -> Any:
    leaves, start = [], 0
    for like in jax.tree.leaves(template):
        size, dtype = math.prod(like.shape), _storage(like.dtype)
        parts = [
            words[..., start + k * size : start + (k + 1) * size]
            for k in range(np.dtype(dtype).itemsize // 4)
        ]
        flat = bits_as(parts[0], dtype) if len(parts) == 1 else from_halves((parts[0], parts[1]), dtype)
        leaves.append(flat.astype(like.dtype).reshape((*words.shape[:-1], *like.shape)))
        start += size * len(parts)
    return jax.tree.unflatten(jax.tree.structure(template), leaves)


@pytree
class _Search:
    step: Traced
    params: Any
    structure: Any = static()
    shapes: tuple[jax.ShapeDtypeStruct, ...] = static()
    num_actions: int = static()

    def successors(self, words: jax.Array, action: Any) -> tuple[jax.Array, jax.Array]:
        """The successors [K, W], and which of them to search from. Invalid results are reported later."""
        template = self.structure.unflatten(self.shapes)
        outcomes: Outcomes = self.step(_decode(words, template), action, self.params)
        follows = outcomes.happens & ~outcomes.terminated & ~outcomes.forbidden
        for leaf in jax.tree.leaves(outcomes.successors):
            follows &= ~jnp.isnan(leaf).reshape(len(leaf), -1).any(axis=1)
        return _encode(outcomes.successors, template), follows

    def expand(self, block: jax.Array) -> tuple[jax.Array, jax.Array]:
        """`successors` for each state of the block and each action: [B, A, K, W] and [B, A, K]."""
        actions = jnp.arange(self.num_actions, dtype=np.int32)
        return jax.vmap(jax.vmap(self.successors, (None, 0)), (0, None))(block, actions)

    def rays(self, origins: jax.Array, actions: jax.Array, choices: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The states met by repeating one action and one of its outcomes, and which of them are moves."""

        def advance(here: jax.Array, action: jax.Array, choice: jax.Array) -> Any:
            there, follows = (part[choice] for part in self.successors(here, action))
            return jnp.where(follows, there, here), (there, follows & (there != here).any())

        return lax.scan(lambda now, _: jax.vmap(advance)(now, actions, choices), origins, length=RAY_LENGTH)[
            1
        ]

    def run(self, starts: np.ndarray, max_states: int) -> np.ndarray:
        """The words of all states, in the order in which they were found."""
        width, done, thin = starts.shape[1], 0, 0
        shape = jax.eval_shape(self.expand, starts[:1])[0].shape
        size, row = max(SEARCH_BLOCK // math.prod(shape), 1), np.dtype((np.void, 4 * width))
        found: list[bytes] = []
        seen: set[bytes] = set()

        def add(words: np.ndarray) -> list[bytes]:
            keys: Any = np.ascontiguousarray(words).view(row).ravel().tolist()
            fresh = [key for key in dict.fromkeys(keys) if key not in seen]
            found.extend(fresh)
            seen.update(fresh)
            return fresh

        def as_words(keys: list[bytes]) -> np.ndarray:
            return np.frombuffer(b"".join(keys), np.uint32).reshape(-1, width)

        add(starts)
        while keys := found[done : done + size]:
            block = as_words(keys).take(np.arange(size), axis=0, mode="clip")
            words, follows = (np.asarray(part)[: len(keys)] for part in compiled(_Search.expand, self, block))
            fresh, done = add(words[follows]), done + len(keys)
            thin = thin + 1 if len(keys) < MAX_RAYS else min(thin, THIN_CALLS - 1)
            if fresh and (thin >= THIN_CALLS or len(found) > max_states):
                # The moves that found something new.
                origins, actions, choices = np.nonzero(
                    follows & np.isin(words.view(row)[..., 0], np.array(fresh, row))
                )
                if len(found) > max_states:
                    raise ValueError(
                        self._too_many(
                            max_states,
                            block[origins[-1]],
                            actions[-1],
                            words[origins[-1], actions[-1], choices[-1]],
                        )
                    )
                picked = np.linspace(0, origins.size - 1, MAX_RAYS).astype(int)
                ends = words[origins, actions, choices][picked]
                rays = compiled(_Search.rays, self, ends, *np.array([actions, choices], np.int32)[:, picked])
                thin = thin if len(add(np.asarray(rays[0])[np.asarray(rays[1])])) > THIN_CALLS else 0
            check_memory(
                len(found) * (150.0 + 12 * width), "The search for states", "Leave out what never changes"
            )
        return as_words(found)

    def _too_many(self, max_states: int, origin: np.ndarray, action: Any, successor: np.ndarray) -> str:
        before, after = (
            show(_decode(words, self.structure.unflatten(self.shapes))) for words in (origin, successor)
        )
        return (
            f"The search passed its limit of {max_states:,} states when action {action} led from the state "
            f"{before} to {after}. Bound any counter, put continuous numbers on a Grid, or raise max_states."
        )
