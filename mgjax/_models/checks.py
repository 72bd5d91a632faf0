"""Input checks. Concrete input is checked in float64 on the host, and a fault raises.

Traced input cannot raise here, so a fault turns into NaN, which every solver refuses.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np

from mgjax._jax.forms import namespace
from mgjax._jax.precise import Precise, precisely
from mgjax._jax.programs import float_dtype
from mgjax._jax.pytree import is_traced
from mgjax._limits import check_memory
from mgjax._models.dynamics import TOO_COARSE, Horizon
from mgjax._sparse.convert import as_numpy, is_sparse

# A sum of probabilities that should be 1 is taken for 1 when it is this close.
ROW_SUM_TOLERANCE = 1e-5
_FLOAT64_ROUNDING = 2.0**-52

COARSE_DISCOUNT = (
    "The discount is so near 1 that the rounding of its own dtype could move the value by over 0.1%. "
    "Pass complement=, which is 1 - discount, in its place."
)
FORBIDDEN = "policy takes a forbidden action{}. Mask it with mdp.allowed."
ENDS = (
    "The episode can end{}, so there is no long run. Send the ending back to a start, or to a state that "
    "stays for ever. For the total reward of an episode, call evaluate or policy_iteration."
)
INVALID_MODEL = (
    "The model is invalid, and was traced when it was made, so it could not be checked then. Look for "
    "NaN or infinity, a negative probability, a transition or policy row that does not sum to 1, a "
    "forbidden or out-of-range action, a successor outside its space, or a discount outside [0, 1]. Build it "
    "outside jit to find the place."
)


def as_floats(array: Any, name: str) -> Any:
    """float64 NumPy if concrete; a JAX array of the current float dtype if traced."""
    if is_sparse(array):
        check_memory(
            8.0 * np.prod(array.shape, dtype=float), f"{name}, which is held dense,", "Check its shape"
        )
        array = array.todense()
    return jnp.asarray(array, float_dtype()) if is_traced(array) else as_numpy(array, name)


def require(valid: Any, describe: Callable[[tuple[int, ...]], str]) -> None:
    """Raise with the description of the first place where `valid` is false."""
    if not np.asarray(valid).all():
        raise ValueError(describe(tuple(map(int, np.unravel_index(np.argmin(valid), np.shape(valid))))))


def place(index: tuple[int, ...]) -> str:
    return ", ".join(f"{axis} {value}" for axis, value in zip(("state", "action"), index, strict=False))


def at(index: tuple[int, ...]) -> str:
    return f" at {place(index)}" if index else ""


def rounding_of(given: Any) -> float:
    """The spacing of the numbers just above 1 in the dtype given, or in the coarsest of a list's."""
    if isinstance(given, list | tuple):
        parts = given if given and np.ndim(getattr(given[0], "shape", 0)) else given[:1]
        return max(map(rounding_of, parts), default=_FLOAT64_ROUNDING)
    dtype = getattr(given, "dtype", np.dtype(float))
    return max(float(jnp.finfo(dtype).eps), _FLOAT64_ROUNDING) if _is_float(dtype) else _FLOAT64_ROUNDING


@functools.cache
def _is_float(dtype: Any) -> bool:
    return bool(jnp.issubdtype(dtype, jnp.floating))


def sum_tolerance(rounding: float) -> float:
    """How far from 1 a sum of probabilities may be, and still be taken for 1."""
    return max(ROW_SUM_TOLERANCE, 2 * rounding)


def read_discount(discount: Any, complement: Any, num_states: int) -> dict[str, Any]:
    """The discount's fields of `Dynamics`, from the discount or from 1 - discount."""
    if (discount is None) == (complement is None):
        raise ValueError("Give either discount or complement, which is 1 - discount, and not both.")
    name, given = ("discount", discount) if complement is None else ("complement", complement)
    number = as_floats(given, name)
    if number.shape not in ((), (num_states,)):
        raise ValueError(f"{name} must be a scalar or have shape ({num_states},), not {number.shape}.")
    # If the complement is under `least`, rounding the discount to its dtype can move the value by over 0.1%.
    rounding = rounding_of(given)
    least = 250 * rounding if complement is None and rounding > _FLOAT64_ROUNDING else 0.0
    horizon = Horizon.UNBOUNDED
    if not is_traced(number):
        require(
            (number >= 0) & (number <= 1),
            lambda i: f"{name} must lie in [0, 1], but is {number[i]:.17g}{at(i)}.",
        )
        require(
            (number == 1) | (1 - number >= least),
            lambda i: f"discount is {number[i]:.9g}{at(i)}. {COARSE_DISCOUNT}",
        )
        horizon = Horizon.of(np.min(1 - number if complement is None else number))
    own, other = precisely(_with_complement, Precise.of(number), least)
    fields = (own, other) if complement is None else (other, own)
    return {"discount": fields[0], "complement": fields[1], "horizon": horizon}


def _with_complement(number: Any, least: Any) -> tuple[Any, Any]:
    xp = namespace(number)
    number = xp.where((number >= 0) & (number <= 1), number, np.nan)
    return number, xp.where((number < 1) & (1 - number < least), TOO_COARSE, 1 - number)


def check_reward(reward: Any, may_forbid: bool = False) -> None:
    """A concrete reward must be finite and in range. With `may_forbid`, it may also be -inf."""
    finite = np.isfinite(reward)
    valid = finite | (reward == -np.inf) if may_forbid else finite
    require(valid, lambda i: f"reward must be finite, but is {reward[i]}{at(i)}.")
    largest, limits = np.where(finite, abs(reward), 0).max(), np.finfo(float_dtype())
    if largest > float(limits.max) or 0 < largest < float(limits.tiny):
        raise ValueError(
            f"The largest reward, {largest:g}, is out of the range of {limits.dtype}. "
            "Rescale the reward, or enable float64 with jax.config.update('jax_enable_x64', True)."
        )


def read_vector(vector: Any, name: str, num_states: int, finite: bool = False) -> Any:
    """One number for each state, as `as_floats` gives it."""
    vector = as_floats(vector, name)
    if vector.shape != (num_states,):
        raise ValueError(f"{name} must have one entry per state, shape ({num_states},), not {vector.shape}.")
    if finite and not is_traced(vector):
        require(np.isfinite(vector), lambda i: f"{name} must be finite, not {vector[i]}{at(i)}.")
    return vector


def read_distribution(start: Any, name: str, num_states: int) -> Any:
    """A distribution over the states, given as such or as one state's number. Bad traced input gives NaN."""
    start = as_floats(start, name)
    if not start.ndim:
        if not is_traced(start) and not (0 <= start < num_states and start % 1 == 0):
            raise ValueError(f"{name} must be a state below {num_states}, not {start:g}.")
        start = (start == np.arange(num_states)).astype(start.dtype)
    if start.shape != (num_states,):
        raise ValueError(f"{name} must be a state, or have shape ({num_states},), not {start.shape}.")
    sums_to_one = abs(start.sum() - 1) <= ROW_SUM_TOLERANCE
    if is_traced(start):
        return jnp.where(sums_to_one & (start >= 0), start, np.nan)
    require(start >= 0, lambda i: f"{name} must be a probability, but is {start[i]:g}{at(i)}.")
    require(sums_to_one, lambda _: f"{name} must sum to 1, but sums to {start.sum():.9g}.")
    return start


def require_endless(endless: np.ndarray) -> None:
    require(endless, lambda i: ENDS.format(at(i)))


def check_row_sums(sums: Any, valid: np.ndarray, transposed: bool = False, name: str = "sums") -> None:
    """`sums` is [S] or [S, A]; `transposed` says that the columns sum to 1."""

    def describe(index: tuple[int, ...]) -> str:
        row = f"row {np.ravel_multi_index(index, sums.shape)} ({place(index)})"
        message = f"transition {row} {name} to {sums[index]:.7g}, not 1. "
        if transposed:
            return message + "The columns sum to 1, so it looks transposed: pass transition.T."
        if sums[index] < 1:
            return message + "If the missing mass ends the episode, pass substochastic=True."
        if name != "sums":
            return message + "Scale each row to sum to 1 - termination."
        return message + "Divide each row by its sum."

    require(valid, describe)


def read_policy(policy: Any, allowed: Any) -> Any:
    """Actions [S] as integers, or probabilities [S, A]. A traced policy is checked where it is used."""
    num_states, num_actions = allowed.shape
    tolerance, policy = sum_tolerance(rounding_of(policy)), as_floats(policy, "policy")
    if policy.shape not in ((num_states,), allowed.shape):
        raise ValueError(
            f"policy must be actions of shape ({num_states},) or probabilities of shape "
            f"{allowed.shape}, not {policy.shape}."
        )
    if is_traced((policy, allowed)):
        if policy.ndim == 1:
            policy = (policy[:, None] == np.arange(num_actions)[None]).astype(policy.dtype)
        valid = (abs(policy.sum(axis=1) - 1) <= tolerance) & (((policy == 0) | allowed) & (policy >= 0)).all(
            axis=1
        )
        return jnp.where(valid[:, None], policy, np.nan)
    if policy.ndim == 1:
        require(
            np.isin(policy, np.arange(num_actions)),
            lambda i: f"policy must be an action in 0..{num_actions - 1}, not {policy[i]:g}{at(i)}.",
        )
        actions = policy.astype(np.int32)
        require(allowed[np.arange(num_states), actions], lambda i: FORBIDDEN.format(at((*i, actions[i]))))
        return actions
    sums = policy.sum(axis=1)
    require(policy >= 0, lambda i: f"policy must be a probability, but is {policy[i]:g}{at(i)}.")
    require(
        abs(sums - 1) <= tolerance,
        lambda i: f"policy row {i[0]} sums to {sums[i]:.7g}, not 1. Apply softmax to logits.",
    )
    require((policy == 0) | allowed, lambda i: FORBIDDEN.format(at(i)))
    return policy
