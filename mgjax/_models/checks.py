"""Input checks. Concrete input is checked in float64 on the host, and a fault raises.

Traced input cannot raise here, so a fault turns into NaN, which every solver refuses.
"""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from mgjax._core.convert import as_numpy, float_dtype, is_sparse
from mgjax._core.errors import is_traced
from mgjax._core.limits import check_memory
from mgjax._models.process import Horizon

# A row sum this close to 1 is rounding, and counts as exactly 1.
ROW_SUM_TOLERANCE = 1e-5


def as_floats(array: Any, name: str) -> Any:
    """float64 NumPy if concrete; a JAX array of the current float dtype if traced."""
    if is_sparse(array):
        check_memory(
            8.0 * np.prod(array.shape, dtype=float), f"{name}, which is held dense,", "Check its shape"
        )
        array = array.todense()
    return jnp.asarray(array, float_dtype()) if is_traced(array) else as_numpy(array, name)


def require(valid: np.ndarray, describe: Callable[[tuple[int, ...]], str]) -> None:
    """Raise with the description of the first place where `valid` is false."""
    if not np.all(valid):
        raise ValueError(describe(tuple(map(int, np.unravel_index(np.argmin(valid), np.shape(valid))))))


def place(index: tuple[int, ...]) -> str:
    return ", ".join(f"{axis} {value}" for axis, value in zip(("state", "action"), index, strict=False))


def at(index: tuple[int, ...]) -> str:
    return f" at {place(index)}" if index else ""


def read_discount(discount: Any, num_states: int) -> dict[str, Any]:
    """The discount's fields of a model.

    float32 cannot tell 0.999999 from 0.99999899, yet their values differ by 1%. So what rounding
    takes from the discount is kept beside it.
    """
    discount = as_floats(discount, "discount")
    if discount.shape not in ((), (num_states,)):
        raise ValueError(f"discount must be a scalar or have shape ({num_states},), not {discount.shape}.")
    valid = (discount >= 0) & (discount <= 1)
    if is_traced(discount):
        rounded, rounding = jnp.where(valid, discount, np.nan), jnp.zeros_like(discount)
        return {"discount": rounded, "discount_rounding": rounding, "horizon": Horizon.UNBOUNDED}
    require(valid, lambda i: f"discount must lie in [0, 1], but is {discount[i]:.17g}{at(i)}.")
    rounded = discount.astype(float_dtype())
    return {
        "discount": rounded,
        "discount_rounding": np.asarray(discount - rounded, rounded.dtype),
        "horizon": Horizon.of(np.max(discount)),
    }


def round_reward(reward: Any, allowed: Any = None) -> Any:
    """Check and round a reward. With `allowed`, it may be -inf, and anything where forbidden."""
    if allowed is not None:
        reward = (jnp if is_traced((reward, allowed)) else np).where(allowed, reward, -np.inf)
    if is_traced(reward):
        return reward
    finite = np.isfinite(reward)
    valid = finite if allowed is None else finite | (reward == -np.inf)
    require(valid, lambda i: f"reward must be finite, but is {reward[i]}{at(i)}.")
    largest, limits = np.max(abs(reward), where=finite, initial=0), np.finfo(float_dtype())
    if largest > float(limits.max) or 0 < largest < float(limits.tiny):
        raise ValueError(
            f"The largest reward, {largest:g}, is out of the range of {limits.dtype}. "
            "Rescale the reward, or enable float64 with jax.config.update('jax_enable_x64', True)."
        )
    return reward.astype(limits.dtype)


def check_row_sums(sums: np.ndarray, matters: Any, substochastic: bool, transposed: bool) -> None:
    """`sums` is [S] or [S, A]; `transposed` says that the columns sum to 1."""

    def describe(index: tuple[int, ...]) -> str:
        row = f"row {np.ravel_multi_index(index, sums.shape)} ({place(index)})"
        message = f"transition {row} sums to {sums[index]:.7g}, not 1. "
        if transposed:
            return message + "The columns sum to 1, so it looks transposed: pass transition.T."
        if sums[index] < 1:
            return message + "If the missing mass ends the episode, pass substochastic=True."
        return message + "Divide each row by its sum."

    require(valid_sums(sums, substochastic) | ~np.asarray(matters), describe)


def valid_sums(sums: Any, substochastic: bool) -> Any:
    return sums <= 1 + ROW_SUM_TOLERANCE if substochastic else abs(sums - 1) <= ROW_SUM_TOLERANCE


def normalise(sums: Any) -> tuple[Any, Any]:
    """The divisor of each row, and its chance of ending the episode.

    Under differentiation the chance of ending remains 1 - sum, so the derivative in a transition
    probability is that of (I - γP)⁻¹r.
    """
    whole = abs(sums - 1) <= ROW_SUM_TOLERANCE
    if not is_traced(sums):
        return np.where(whole, sums, 1), np.where(whole, 0, 1 - sums)
    divisor = lax.stop_gradient(jnp.where(whole, sums, 1))
    return divisor, (divisor - sums) / divisor


def read_policy(policy: Any, allowed: Any) -> Any:
    """The policy as [S, A] probabilities whose rows sum to 1."""
    num_states, num_actions = allowed.shape
    policy = as_floats(policy, "policy")
    if policy.shape not in ((num_states,), allowed.shape):
        raise ValueError(
            f"policy must be actions of shape ({num_states},) or probabilities of shape "
            f"{allowed.shape}, not {policy.shape}."
        )
    given = policy
    if policy.ndim == 1:
        policy = (policy[:, None] == np.arange(num_actions)).astype(policy.dtype)
    sums = policy.sum(axis=1)
    whole, legal = abs(sums - 1) <= ROW_SUM_TOLERANCE, (policy == 0) | allowed
    if is_traced((policy, allowed)):
        valid = whole & (legal & (policy >= 0)).all(axis=1)
        # Differentiating the division leaves advantages, not action values, in the gradient.
        # Near discount 1 those would cancel, in float32, in the caller's softmax.
        return jnp.where(valid[:, None], jnp.asarray(policy / sums[:, None], float_dtype()), np.nan)
    if given.ndim == 1:
        require(
            whole, lambda i: f"policy must be an action in 0..{num_actions - 1}, not {given[i]:g}{at(i)}."
        )
    require(policy >= 0, lambda i: f"policy must be a probability, but is {policy[i]:g}{at(i)}.")
    require(whole, lambda i: f"policy row {i[0]} sums to {sums[i]:.7g}, not 1. Apply softmax to logits.")
    require(legal, lambda i: f"policy takes a forbidden action{at(i)}. Mask it with mdp.allowed.")
    return (policy / sums[:, None]).astype(float_dtype())
