"""The transition tables of Gymnasium's toy-text environments."""

from typing import Any

import numpy as np
import scipy.sparse as sp

from mgjax._models import checks
from mgjax._models.moves import MoveList


def read_table(env: Any) -> tuple[sp.coo_array, np.ndarray, np.ndarray, MoveList]:
    """The transitions that go on [S * A, S], the expected reward and chance of ending [S, A], and all moves.

    `P[state][action]` lists (probability, next state, reward, terminated). A successor can repeat.
    """
    if hasattr(env[0] if isinstance(env, tuple) else env, "step_env"):
        raise TypeError("env is one of gymnax's environments. For those, call MDP.from_gymnax.")
    env = env.unwrapped
    if not hasattr(env, "P"):
        raise ValueError(f"env has no transition table P: {env} is not a toy-text environment.")
    if getattr(env, "fickle_passenger", False):
        raise ValueError(
            "env's table P leaves out the fickle passenger. Make it with fickle_passenger=False."
        )
    shape = (len(env.P), len(env.P[0]))
    outcomes = [(s * shape[1] + a, *outcome) for s, a in np.ndindex(shape) for outcome in env.P[s][a]]
    rows, probability, successor, reward, terminated = map(np.array, zip(*outcomes, strict=True))

    def total(weights: np.ndarray) -> np.ndarray:
        return np.bincount(rows, weights, shape[0] * shape[1]).reshape(shape)

    sums = total(probability)
    checks.check_row_sums(sums, abs(sums - 1) <= checks.ROW_SUM_TOLERANCE)
    probability = probability / sums.ravel()[rows]
    on = ~terminated.astype(bool)
    transition = sp.coo_array((probability[on], (rows[on], successor[on])), (shape[0] * shape[1], shape[0]))
    indices = (part.astype(np.int32) for part in (*np.divmod(rows, shape[1]), np.where(on, successor, -1)))
    moves = MoveList._make((*indices, probability, reward.astype(float)))
    return transition, total(probability * reward), total(probability * ~on), moves
