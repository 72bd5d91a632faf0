"""The one question that code may ask of the platform: is it a CPU, or a parallel device such as a GPU?

A CPU wants loops that skip needless work, and data that stay in the cache. A GPU wants few kernels, no
question to the host inside a loop, and no atomic additions to one address.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
from jax import lax

from mgjax._jax.pytree import present_leaves

T = TypeVar("T")
# The platform that takes the serial forms. Tests change it, to run the parallel forms on a CPU.
SERIAL = "cpu"


def by_platform(serial: Callable[..., T], parallel: Callable[..., T], *arguments: Any) -> T:
    """One function in two forms. Both are traced, and the compiler gets the one for its platform."""
    return lax.platform_dependent(*arguments, default=parallel, **{SERIAL: serial})


def default_platform() -> str:
    device = jax.config.jax_default_device  # type: ignore[attr-defined]
    return jax.default_backend() if device is None else getattr(device, "platform", device)


def is_parallel(tree: Any = None) -> bool:
    """Whether the tree's concrete arrays are on a parallel device, or if it has none, new ones would be."""
    arrays = (leaf for leaf in present_leaves(tree) if isinstance(leaf, jax.Array))
    devices = (min(array.devices(), key=str) for array in arrays if not isinstance(array, jax.core.Tracer))
    return next((device.platform for device in devices), default_platform()) != SERIAL
