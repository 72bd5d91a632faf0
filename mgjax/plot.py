"""Pictures of values, policies and learning curves. It needs matplotlib, which is the `plot` extra.

Each function draws on the axes that it is given, or on new ones, and returns them.
"""

from collections.abc import Sequence
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap

from mgjax._models.functions.spaces import Grid, Lattice, Space
from mgjax.td.curves import confidence_band

__all__ = ["curves", "policy", "values"]

# Up to this many actions each get a colour and a tick of their own.
_FEW_ACTIONS = 10


def _image(space: Space, numbers: Any, axes: Axes | None, **style: Any) -> Any:
    if not isinstance(space, Grid | Lattice) or len(space.shape) != 2:
        raise ValueError(f"space must be a Lattice or a Grid with two axes, not {space}.")
    if np.shape(numbers) != (space.size,):
        raise ValueError(f"Expected one number for each of {space.size:,} states, not {np.shape(numbers)}.")
    shape = np.array(space.shape)
    low, high = np.array([space.low, space.high] if isinstance(space, Grid) else [0 * shape, shape - 1])
    # Each node is the centre of its cell.
    margin = (high - low) / (shape - 1) / 2 if isinstance(space, Grid) else 0.5
    extent = np.column_stack([low - margin, high + margin]).ravel().tolist()
    defaults: Any = {"origin": "lower", "aspect": "auto", "interpolation": "nearest", "extent": extent}
    axes = axes or plt.subplots()[1]
    axes.locator_params(integer=isinstance(space, Lattice))
    return axes.imshow(np.reshape(numbers, space.shape).T, **defaults | style)


def values(
    space: Space, values: Any, axes: Axes | None = None, *, label: str | None = "value", **style: Any
) -> Axes:
    """One number for each state, with the space's first axis across and its second upwards.

    Args:
        label: of the colour bar. None leaves the bar out.
        style: for `imshow`.

    Examples:
        >>> len(plot.values(mg.Lattice((2, 2)), [0, 1, 2, 3]).images)
        1
    """
    image = _image(space, np.asarray(values), axes, **style)
    if label is not None:
        image.figure.colorbar(image, label=label)
    return image.axes


def policy(
    space: Space, policy: Any, axes: Axes | None = None, *, names: Sequence[Any] | None = None
) -> Axes:
    """Actions [S], or the likeliest action of probabilities [S, A]. `names` labels the actions.

    Examples:
        >>> len(plot.policy(mg.Lattice((2, 2)), [0, 1, 1, 0], names=["left", "right"]).images)
        1
    """
    policy = np.asarray(policy)
    count = (
        len(names) if names is not None else policy.shape[1] if policy.ndim == 2 else int(policy.max()) + 1
    )
    colours = ListedColormap(plt.get_cmap("coolwarm")(np.linspace(0, 1, count)))
    actions = policy.argmax(axis=1) if policy.ndim == 2 else policy
    image = _image(space, actions, axes, cmap=colours, vmin=-0.5, vmax=count - 0.5)
    ticks = range(0, count, -(-count // _FEW_ACTIONS))
    bar = image.figure.colorbar(image, label="action")
    bar.set_ticks(ticks, labels=[str(tick if names is None else names[tick]) for tick in ticks])
    return image.axes


def curves(steps: Any, curves: Any, axes: Axes | None = None, *, level: float = 0.95, **style: Any) -> Axes:
    """The mean over seeds of curves [seeds, steps], inside its confidence band. `style` is for `plot`.

    Examples:
        >>> len(plot.curves([1, 2], [[3, 2], [5, 1]], label="TD").lines)
        1
    """
    if np.ndim(curves) != 2 or np.shape(curves)[1:] != np.shape(steps):
        raise ValueError(f"curves must have shape [seeds, {np.size(steps)}], not {np.shape(curves)}.")
    axes = axes or plt.subplots()[1]
    mean, low, high = confidence_band(curves, level)
    (line,) = axes.plot(steps, mean, **style)
    axes.fill_between(steps, low, high, color=line.get_color(), alpha=0.25, linewidth=0)
    return axes
