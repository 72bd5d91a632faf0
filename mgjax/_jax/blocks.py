"""A compiled function over more items than would fit at once, a block at a time, on one device or many."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from mgjax._jax.programs import compiled, put
from mgjax._jax.pytree import pytree, static

# The numbers in a block. They then stay in the cache, and Python's time for each call does not count.
BLOCK = 2**18


@pytree
class _Spread:
    function: Callable[..., Any] = static()
    mesh: Mesh | None = static()


def over_blocks(
    function: Callable[[Any, Any], Any],
    shared: Any,
    items: Any,
    width: int,
    devices: Sequence[Any] | None = None,
    least: int = 1,
) -> Iterator[Any]:
    """`function(shared, block)` in NumPy, for each block of the items in turn. It runs with x64 enabled.

    Items and results lie along their first axis, and one item takes about `width` numbers. Each device takes
    a part of each block, of at least `least` items, and every process gets the whole result.
    """
    count, parts = len(jax.tree.leaves(items)[0]), len(devices or [None])
    # Powers of two, so that similar counts share a program.
    size = parts * max(least, min(BLOCK // width, 2 ** (-(-count // parts) - 1).bit_length()))
    spread = _Spread(function, None if devices is None else Mesh(np.array(devices), ("items",)))
    shared = _placed(shared, spread.mesh)

    def start(first: int) -> Any:
        places = np.arange(first, first + size)
        block = jax.tree.map(lambda leaf: leaf.take(places, axis=0, mode="clip"), items)
        with jax.enable_x64(True), jax.core.eval_context():
            return compiled(_run, spread, shared, block if devices is None else _placed(block, spread.mesh))

    running = start(0)
    for first in range(0, count, size):
        # The device works on the next block while the caller uses this one.
        done, running = running, start(first + size) if first + size < count else None
        yield jax.tree.map(lambda leaf: np.asarray(leaf)[: count - first], done)  # noqa: B023


def check_devices(devices: Sequence[Any] | None) -> None:
    if devices is not None and not len(devices):
        raise ValueError("devices is empty. Pass jax.devices(), or None for the default device.")


def joined(blocks: Iterator[Any]) -> Any:
    return jax.tree.map(lambda *parts: np.concatenate(parts), *blocks)


def _placed(tree: Any, mesh: Mesh | None) -> Any:
    with jax.enable_x64(True), jax.core.eval_context():
        if mesh is None:
            return put(tree)
        everywhere = NamedSharding(mesh, PartitionSpec())
        return jax.tree.map(
            lambda leaf: jax.make_array_from_callback(
                np.shape(leaf), everywhere, np.asarray(leaf).__getitem__
            ),
            tree,
        )


def _run(spread: _Spread, shared: Any, block: Any) -> Any:
    if spread.mesh is None:
        return spread.function(shared, block)
    whole = PartitionSpec()
    return jax.shard_map(
        lambda *given: jax.lax.all_gather(spread.function(*given), "items", tiled=True),
        mesh=spread.mesh,
        in_specs=(whole, PartitionSpec("items")),
        out_specs=whole,
        check_vma=False,
    )(shared, block)
