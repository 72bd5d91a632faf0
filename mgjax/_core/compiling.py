"""Compiling for small models, where the compiler takes far longer than the program."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from mgjax._core.errors import is_traced

SMALL_ARRAY = 4096


def jit_by_size(function: Callable[..., Any]) -> Callable[..., Any]:
    """`jax.jit`, but a direct call on small arrays skips code optimisation, which halves compilation."""
    optimised = jax.jit(function)
    plain = jax.jit(function, compiler_options={"xla_backend_optimization_level": 0})

    @functools.wraps(function)
    def call(*arguments: Any) -> Any:
        if is_traced(arguments):
            return optimised(*arguments)
        small = max(map(np.size, jax.tree.leaves(arguments))) <= SMALL_ARRAY
        with jax.core.eval_context():  # concrete in, concrete out, even while something else is traced
            return (plain if small else optimised)(*arguments)

    return call
