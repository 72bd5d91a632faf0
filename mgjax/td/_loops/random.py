"""Random words that depend on a key and a step number alone.

So a run is the same however it is cut into pieces. This is Threefry-2x32 (Salmon et al., 2011),
JAX's own generator, with the rounds written out: JAX keeps them in a loop on the CPU, which costs
as much as a whole TD step.
"""

import enum
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_PARITY = np.uint32(0x1BD11BDA)


class Stream(enum.IntEnum):
    """What a random number is for. Streams are independent."""

    MOVES, STARTS, ACTIONS, CHANCE = range(4)


def threefry(key: jax.Array, first: jax.Array, second: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Encrypt the pairs (first, second) under `key`, two uint32."""
    words = key[0], key[1], key[0] ^ key[1] ^ _PARITY
    first, second = first + words[0], second + words[1]
    for group in range(1, 6):
        for bits in _ROTATIONS[(group - 1) % 2]:
            first = first + second
            second = first ^ ((second << bits) | (second >> (32 - bits)))
        first, second = first + words[group % 3], second + (words[(group + 1) % 3] + np.uint32(group))
    return first, second


def _as_threefry(key: jax.Array) -> jax.Array:
    """Under `vmap`, a key of another kind gives numbers that depend on the rest of the batch."""
    key = key if jnp.issubdtype(key.dtype, jax.dtypes.prng_key) else jax.random.wrap_key_data(key)
    if jax.random.key_impl(key) == "threefry2x32":
        return key
    words = jax.random.key_data(key)
    return jax.random.wrap_key_data(jnp.stack(threefry(words[:2], words[2], words[3])), impl="threefry2x32")


def seed_key(key: jax.Array, seed: Any) -> jax.Array:
    return jax.random.fold_in(_as_threefry(key), seed)


def random_words(key: jax.Array, steps: jax.Array, stream: Stream) -> jax.Array:
    """One uniform uint32 for each step, independent between streams."""
    counters = steps.astype(jnp.uint32)
    return threefry(jax.random.bits(key, (2,), jnp.uint32), counters, jnp.full_like(counters, int(stream)))[0]


def random_keys(key: jax.Array, steps: jax.Array, stream: Stream) -> jax.Array:
    """One of JAX's keys for each step, for a user's function."""
    return jax.vmap(jax.random.fold_in, (None, 0))(jax.random.fold_in(key, int(stream)), steps)
