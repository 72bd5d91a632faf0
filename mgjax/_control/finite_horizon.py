"""The finite-horizon criterion: backward induction (Bellman, 1957), for chains and decision processes."""

import numbers
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from mgjax._control.action_values import read_temperature
from mgjax._control.bellman import maximum
from mgjax._jax.errors import error_if
from mgjax._jax.forms import namespace, scan_backwards
from mgjax._jax.precise import Precise, exact, working
from mgjax._jax.programs import compiled, float_dtype, on_host, put, suits_host
from mgjax._jax.pytree import is_traced, pytree, static
from mgjax._limits import check_memory
from mgjax._models import checks
from mgjax._models.dynamics import Dynamics
from mgjax._models.functions.backups import all_actions, best_actions, summarise_advantages
from mgjax._models.functions.model import FunctionMDP
from mgjax._models.functions.traced import MatrixFree
from mgjax._models.mdp import MDP
from mgjax._models.mrp import MRP


@pytree
class Schedule:
    """Values and actions for each step of a finite horizon.

    Attributes:
        value: [T + 1, S]. Row t is the value with T - t steps to go, so the last is `final_value`.
        policy: [T, S], the action at step t; with a temperature, probabilities [T, S, A]. None for a chain.
        log_policy: with a temperature, log `policy`, which stays finite where a probability underflows.

    Examples:
        >>> mdp = mg.MDP([[[1], [1]]], reward=[[1, 2]], discount=0.5)
        >>> print(mg.backward_induction(mdp, 3).policy.shape)
        (3, 1)
    """

    value: jax.Array
    policy: jax.Array | None
    log_policy: jax.Array | None


@pytree
class _Steps:
    count: int = static()
    dtype: np.dtype = static()  # of the result


def backward_induction(
    model: MRP | MDP, num_steps: int, final_value: Any = None, temperature: Any = None, *, reward: Any = None
) -> Schedule:
    """v_t = max_a (r_t + γPv_{t+1}), from v_T = `final_value`, with the model's own discount.

    It works under `jit`, `vmap` and any derivative, as one `lax.scan`.

    Args:
        final_value: [S]; 0 by default. An episode that has ended does not get it.
        temperature: τ, for the soft maximum τ·log Σ_a exp(Q / τ).
        reward: one for each step, in place of the model's: [T, S], or for a decision process [T, S, A].
            The actions that the model forbids stay forbidden.

    Examples:
        >>> print(backward_induction(MRP([[1]], [1], 0.5), 2).value.ravel())
        [1.5 1.  0. ]
    """
    if not isinstance(model, MRP | MDP):
        raise TypeError(f"Expected an MRP or an MDP, not {type(model).__name__}.")
    if not isinstance(num_steps, numbers.Integral) or num_steps < 0:
        raise ValueError(f"num_steps must be a whole number of at least 0, and not traced, not {num_steps}.")
    if isinstance(model, MRP) and temperature is not None:
        raise ValueError("A chain has no actions to choose among, so it takes no temperature.")
    size, steps = model.num_states, _Steps(int(num_steps), float_dtype())
    shape = (size, model.num_actions) if isinstance(model, MDP) else (size,)
    numbers_per_step = 2.0 * size + (0 if temperature is None else 2.0 * np.prod(shape, dtype=float))
    job = f"The result of {num_steps:,} steps on {size:,} states"
    check_memory(
        steps.dtype.itemsize * numbers_per_step * (steps.count + 1),
        job,
        "Take fewer steps in each call, and pass value[0] on as the next final_value",
    )
    final = Precise.of(
        checks.read_vector(np.zeros(size) if final_value is None else final_value, "final_value", size, True)
    )
    arguments = final, _read_rewards(reward, steps.count, shape), read_temperature(temperature)

    in_blocks = isinstance(model, FunctionMDP) and model.is_large and not model.discounts[0].shape
    parts: Any = model if in_blocks else (model.dynamics, model.rewards)
    if suits_host((parts, arguments)) or (in_blocks and not is_traced((parts, arguments))):
        given = parts if in_blocks else exact(parts)
        result = put(on_host(_in_blocks if in_blocks else _stored, given, *exact(arguments), steps), parts)
        failed = not np.isfinite(np.asarray(result.value)).all()
    else:
        result = compiled(
            _matrix_free if in_blocks else _stored,
            parts if in_blocks else working(parts),
            *working(arguments),
            steps,
        )
        failed = ~jax.numpy.isfinite(result.value).all()
    return error_if(result, failed, _not_finite)


def _not_finite() -> str:
    return (
        "backward_induction gave a value that is not finite. If the values are too large for their dtype, "
        f"rescale the reward. Otherwise: {checks.INVALID_MODEL}"
    )


def _read_rewards(reward: Any, count: int, shape: tuple[int, ...]) -> Precise | None:
    """The rewards of each step, checked and arranged as [T, A, S] or [T, 1, S]."""
    if reward is None:
        return None
    reward = checks.as_floats(reward, "reward")
    if reward.shape not in ((count, *shape), (count, shape[0])):
        raise ValueError(
            f"reward must have one row for each step, shape {(count, *shape)}, not {reward.shape}."
        )
    if not is_traced(reward):
        valid = np.isfinite(reward) | (reward == -np.inf) & (reward.ndim == 3)
        checks.require(
            valid, lambda i: f"reward must be finite, but is {reward[i]} in step {i[0]}{checks.at(i[1:])}."
        )
    return Precise.of(reward[:, None] if reward.ndim == 2 else reward.swapaxes(1, 2))


def _induce(
    later: Callable[[Any], Any],
    own: Any,
    final: Any,
    rewards: Any,
    temperature: Any,
    steps: _Steps,
    has_actions: bool = True,
) -> Schedule:
    """`later` gives γPv, and `own` is the model's reward, both [A, S]."""
    xp = namespace(final, own)

    def step(value: Any, reward: Any) -> Any:
        gains = later(value)
        gains += own if reward is None else xp.where(own == -np.inf, own, reward)
        if not has_actions:
            return gains[0], (gains[0].astype(steps.dtype), None)
        value, policy = maximum(gains, temperature)
        if temperature is not None:
            excess = xp.where(gains == -np.inf, 0, gains - value[None]) / temperature
            policy = xp.where(gains == -np.inf, -np.inf, excess).T.astype(steps.dtype)
        return value, (value.astype(steps.dtype), policy)

    return _schedule(step, final, rewards, steps, temperature is not None)


def _schedule(step: Any, final: Any, rewards: Any, steps: _Steps, soft: bool) -> Schedule:
    xp = namespace(final)
    if steps.count:
        values, policy = scan_backwards(step, final, rewards, steps.count)
    else:
        values, policy = jax.tree.map(lambda part: part[None][:0], step(final, None)[1])
    values = xp.concatenate([values, final[None].astype(steps.dtype)])
    return Schedule(values, xp.exp(policy), policy) if soft else Schedule(values, policy, None)


def _stored(
    model: tuple[Dynamics, Any], final: Any, rewards: Any, temperature: Any, steps: _Steps
) -> Schedule:
    dynamics, reward = model
    moves = dynamics.table.scale_rows((dynamics.discount * dynamics.normaliser).ravel())
    # An invalid traced chain has NaN as its chance of ending.
    own = (reward.T + 0 * dynamics.termination).reshape(-1, final.size)
    own = np.ascontiguousarray(own) if isinstance(own, np.ndarray) else own
    return _induce(
        lambda value: (moves @ value).reshape(own.shape),
        own,
        final,
        rewards,
        temperature,
        steps,
        reward.ndim == 2,
    )


def _matrix_free(model: FunctionMDP, *arguments: Any) -> Schedule:
    operator = MatrixFree(model.rules, model.discount, model.complement, None)
    return _induce(
        lambda value: value[None] - operator.by_differences(value), operator.rewards().T, *arguments
    )


def _in_blocks(model: FunctionMDP, final: Any, rewards: Any, temperature: Any, steps: _Steps) -> Schedule:
    def summarised(value: np.ndarray, summary: Any) -> Any:
        return summarise_advantages(model.rules, exact(model.discounts), value, summary)

    if rewards is not None or temperature is not None:
        own = summarised(0 * final, all_actions)[0]
        paid = np.where(own == -np.inf, 0, own)
        return _induce(
            lambda value: summarised(value, all_actions)[0] - paid + value,
            own,
            final,
            rewards,
            temperature,
            steps,
        )

    def step(value: np.ndarray, _: Any) -> Any:
        change, policy, _ = summarised(value, best_actions)
        return value + change, ((value + change).astype(steps.dtype), policy)

    return _schedule(step, final, None, steps, False)
