"""Learning curves from a history [seeds, records, features]."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.scipy.special import ndtri

from mgjax._jax.checking import unchecked
from mgjax.td._arguments import put, read_floats, read_scalar


def _errors(history: Any, target: Any) -> jax.Array:
    history, target = put(history), put(target)
    if target.shape != history.shape[-1:]:
        raise ValueError(f"target must have shape {history.shape[-1:]}, not {target.shape}.")
    return history - target


@unchecked()
def bias(history: Any, target: Any) -> jax.Array:
    """The 2-norm of the mean error over seeds, [records]. Equation (6.2.4) of Ziv (2004).

    Args:
        history: [seeds, records, features].
        target: [features].

    Examples:
        >>> print(td.bias([[[1]], [[3]]], target=[2]))
        [0.]
    """
    errors = _errors(history, target)
    if errors.ndim != 3:
        raise ValueError(f"history must have axes [seeds, records, features], not shape {errors.shape}.")
    return jnp.linalg.norm(errors.mean(axis=0), axis=-1)


@unchecked()
def rms_error(history: Any, target: Any, distribution: Any = None) -> jax.Array:
    """The root mean square error along the last axis, weighted by `distribution` if given.

    It serves as a run's `record` too. For the error in value, pass `features.values(history)`.

    Args:
        history: [..., n].
        target: [n].
        distribution: [n], or None for equal weights.

    Returns:
        √(Σ dᵢ·(historyᵢ - targetᵢ)² / Σ dᵢ), with the leading axes of `history`.

    Examples:
        >>> print(td.rms_error([[1, 3]], target=[2, 2]))
        [1.]
    """
    squares = _errors(history, target) ** 2
    if distribution is not None:
        distribution = read_floats(distribution, "distribution", 0)
    return jnp.sqrt(jnp.average(squares, axis=-1, weights=distribution))


def confidence_band(curves: Any, level: Any = 0.95) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The mean over seeds of curves [seeds, ...], and its lower and upper normal confidence limits.

    The limits are the mean ± z·σ/√seeds, where z is the normal quantile for `level`.

    Examples:
        >>> print("{:.1f} {:.1f} {:.1f}".format(*td.confidence_band([1, 3], level=0.95)))
        2.0 0.0 4.0
    """
    curves = put(curves)
    if not curves.ndim or len(curves) < 2:
        raise ValueError(f"A band needs two or more seeds along the first axis, not shape {curves.shape}.")
    return _band(curves, read_scalar(level, "level", 0, 1))


@jax.jit
@unchecked()
def _band(curves: jax.Array, level: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    mean = curves.mean(axis=0)
    margin = ndtri((1 + level) / 2) * curves.std(axis=0, ddof=1) / len(curves) ** 0.5
    return mean, mean - margin, mean + margin
