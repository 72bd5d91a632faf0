"""Arrays that keep their float64 value while JAX is in float32 mode."""

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.tree_util import Partial

from mgjax._jax.forms import from_halves, on_device, to_halves
from mgjax._jax.platforms import default_platform
from mgjax._jax.programs import compiled, detached, float_dtype, in_float64, on_host, put
from mgjax._jax.pytree import Stored, assemble, is_stored, is_traced, register


def rounded_to(exact: Any, dtype: Any) -> Any:
    """The nearest numbers of a dtype, still in float64. Subnormal ones become 0, as XLA makes them."""
    limits = np.finfo(dtype)
    if on_device(exact):
        # A cast down and back may be optimised away; this may not.
        return lax.reduce_precision(exact, limits.nexp, limits.nmant)
    return np.where(abs(exact) < limits.tiny, 0, exact).astype(dtype).astype(np.float64)


class Placement:
    """JAX's dtype and default device when it was made, for arrays that cross to the device later."""

    def __init__(self) -> None:
        self.dtype, self.device = float_dtype(), jax.config.jax_default_device  # type: ignore[attr-defined]

    def put(self, tree: Any) -> Any:
        with jax.enable_x64(self.dtype == np.float64), jax.default_device(self.device):
            return put(tree)


class Precise(Stored):
    """A float64 array as leaves: `rounded`, and the bits of what rounding took from it.

    `jit` would narrow a float64 leaf, but it leaves integers alone. The remainder is None in float64 mode,
    and for a large array that was float32 to begin with.
    """

    def __init__(self, exact: np.ndarray, placement: Placement | None = None) -> None:
        self._exact, self._placement = np.asarray(exact), placement or Placement()
        if default_platform() != "cpu":
            _ = self.rounded  # Solvers choose their form by where the arrays are.

    @classmethod
    def of(cls, array: Any) -> "Precise":
        """From a concrete array, or from a traced array of the working dtype."""
        if not is_traced(array):
            return cls(np.asarray(array, np.float64))
        return assemble(cls, rounded=array, remainder=None).filled()

    @classmethod
    def split(cls, exact: jax.Array, dtype: Any) -> "Precise":
        """From traced float64."""
        if dtype == np.float64:
            return assemble(cls, rounded=exact, remainder=None)
        rounded = rounded_to(exact, dtype)
        return assemble(cls, rounded=rounded.astype(dtype), remainder=_remainder(exact, rounded, jnp))

    def filled(self) -> "Precise":
        """With the leaves that every other `Precise` of its dtype has."""
        if self.remainder is not None or getattr(self.rounded, "dtype", None) != np.float32:
            return self
        return assemble(Precise, rounded=self.rounded, remainder=(jnp.zeros(self.shape, np.uint32),) * 2)

    @cached_property
    def rounded(self) -> Any:
        dtype = self._placement.dtype
        return self._placement.put(on_host(rounded_to, self._exact, dtype).astype(dtype))

    @cached_property
    def remainder(self) -> Any:
        if self._placement.dtype == np.float64:
            return None
        return self._placement.put(on_host(_remainder, self._exact, np.asarray(self.rounded), np))

    @property
    def shape(self) -> tuple[int, ...]:
        return vars(self)["_exact" if "_exact" in vars(self) else "rounded"].shape

    @property
    def on_device(self) -> Any:
        return vars(self).get("rounded"), vars(self).get("remainder")

    def exact(self) -> Any:
        if "_exact" in vars(self):
            return self._exact
        xp: Any = jnp if is_traced(self) else np
        rounded = xp.asarray(self.rounded, np.float64)
        return (
            rounded
            if self.remainder is None
            else rounded + from_halves(tuple(map(xp.asarray, self.remainder)), np.float64)
        )

    def working(self) -> jax.Array:
        return self.rounded


register(Precise, ("rounded", "remainder"))


def _remainder(exact: Any, rounded: Any, xp: Any) -> Any:
    return to_halves(xp.where(xp.isfinite(rounded), exact - rounded, 0))


def exact(tree: Any) -> Any:
    """A tree with each stored array in float64. Its leaves must be all concrete or all traced."""
    return jax.tree.map(lambda node: node.exact() if is_stored(node) else node, tree, is_leaf=is_stored)


def working(tree: Any) -> Any:
    """A tree with each stored array on the device, in the dtype of JAX's mode."""
    return jax.tree.map(lambda node: node.working() if is_stored(node) else node, tree, is_leaf=is_stored)


def precisely(function: Callable[..., Any], *arguments: Any) -> Any:
    """`function(*exact(arguments))`, with each array of the result as a `Precise`.

    Its derivatives are those of the same function in the working dtype.
    """
    if not is_traced(arguments):
        result = on_host(function, *jax.tree.map(_in_numpy, arguments, is_leaf=is_stored))
        return jax.tree.map(lambda leaf: Precise(leaf) if isinstance(leaf, np.ndarray) else leaf, result)
    if float_dtype() == np.float64:
        return jax.tree.map(Precise.of, compiled(function, *working(arguments)))
    parts = in_float64(_split_results, Partial(function), detached(arguments))
    rounded = with_derivatives_of(function, working(arguments), working(parts))
    return jax.tree.map(
        lambda new, old: assemble(Precise, rounded=new, remainder=old.remainder), rounded, parts
    )


def _in_numpy(node: Any) -> Any:
    return node.exact() if is_stored(node) else np.asarray(node)


def _split_results(function: Callable[..., Any], arguments: Any) -> Any:
    return jax.tree.map(lambda leaf: Precise.split(leaf, np.float32), function(*exact(arguments)))


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def with_derivatives_of(function: Callable[..., Any], arguments: Any, result: Any) -> Any:
    """`result`, which is `function(*arguments)` found more accurately, with that function's derivatives."""
    return result


@with_derivatives_of.defjvp
def _(function: Callable[..., Any], primals: Any, tangents: Any) -> Any:
    change = jax.jvp(partial(compiled, function), primals[0], tangents[0])[1]
    return with_derivatives_of(function, *primals), change
