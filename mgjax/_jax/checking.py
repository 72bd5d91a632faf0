"""JAX's checking modes are for users' own code. mgjax broadcasts, mixes dtypes, and marks faults by NaN."""

import contextlib
from collections.abc import Iterator

import jax


@contextlib.contextmanager
def unchecked() -> Iterator[None]:
    """A block, or a function that it decorates, without those modes."""
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"), jax.debug_nans(False):
        yield
