"""A user's function, traced once, so that it is the same in every program that it later joins."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from mgjax._jax.programs import float_dtype, put
from mgjax._jax.pytree import pytree, static


def as_arrays(tree: Any) -> Any:
    """The leaves as JAX arrays in the dtypes of JAX's mode. NumPy's are copied."""

    def convert(leaf: Any) -> Any:
        if isinstance(leaf, jax.Array):
            return leaf
        return put(np.array(leaf, jax.dtypes.canonicalize_dtype(np.asarray(leaf).dtype)))

    return jax.tree.map(convert, tree)


def shapes_of(tree: Any) -> Any:
    return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), tree)


@pytree
class Traced:
    """The arrays that the function closed over are leaves. So they may be large, or tracers themselves."""

    constants: list[Any]
    program: Any = static()
    structure: Any = static()  # of the result
    dtype: np.dtype = static()  # of JAX's mode when it was traced

    @classmethod
    def of(cls, function: Callable[..., Any], *shapes: Any) -> tuple["Traced", Any]:
        """Also the shapes of the result."""
        # A new function each time, or JAX would reuse a trace from before a global variable changed.
        closed, result = jax.make_jaxpr(lambda *given: function(*given), return_shape=True)(*shapes)
        return cls(as_arrays(closed.consts), closed.jaxpr, jax.tree.structure(result), float_dtype()), result

    def __call__(self, *arguments: Any) -> Any:
        with jax.enable_x64(self.dtype == np.float64):
            results = jax.core.eval_jaxpr(self.program, self.constants, *jax.tree.leaves(arguments))
        return jax.tree.unflatten(self.structure, results)
