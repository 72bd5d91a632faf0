"""Independent answers that the tests compare with, and small models to try them on."""

import contextlib
from decimal import Decimal

import jax
import numpy as np
import scipy.sparse as sp
from scipy.sparse.linalg import splu


def direct_value(transition, reward, discount, transposed=False):
    """A sparse LU solve in float64, with rows that were rounded summing to 1 again."""
    sums = (transition := sp.csr_array(transition)).sum(axis=1)
    transition = sp.diags_array(1 / np.where(abs(sums - 1) < 1e-5, sums, 1)) @ transition
    scaled = sp.diags_array(np.broadcast_to(discount, transition.shape[0]).astype(float)) @ transition
    matrix = sp.csc_array(sp.eye_array(transition.shape[0]) - scaled)
    return splu(matrix).solve(np.asarray(reward, float), "T" if transposed else "N")


def exact_rows(transition, discount):
    """The model as given, in decimals: each row's leak and its discounted moves to other states.

    A row that misses 1 by no more than float64's rounding is divided by its sum.
    """
    matrix, rows = sp.csr_array(transition), []
    size = matrix.shape[1]
    for row in range(matrix.shape[0]):
        state, span = row // (matrix.shape[0] // size), slice(*matrix.indptr[row : row + 2])
        own = Decimal(float(np.broadcast_to(discount, size)[state]))
        chances = dict(
            zip(matrix.indices[span].tolist(), map(Decimal, matrix.data[span].tolist()), strict=True)
        )
        total = sum(chances.values(), Decimal(0))
        divisor, ending = (total, 0) if abs(total - 1) < 1e-15 else (1, 1 - total)
        moves = {
            target: own * chance / divisor
            for target, chance in chances.items()
            if target != state and own * chance
        }
        rows.append((1 - own + own * ending, moves))
    return rows


def exact_value(rows, reward, transposed=False):
    """Eliminate state by state, with no subtraction in the matrix. None if some answer is not finite."""
    size, reward = len(rows), [Decimal(float(entry)) for entry in reward]
    leak, moves = [row[0] for row in rows], [dict(row[1]) for row in rows]
    incoming, inward, pivots = [set() for _ in rows], [{} for _ in rows], []
    for state in range(size):
        for target in moves[state]:
            incoming[target].add(state)
    pays, closed = [entry != 0 for entry in reward], []
    for state in range(size):
        pivot = leak[state] + sum(moves[state].values())
        if pivot == 0:  # the last state of a closed class
            if pays[state]:
                return None
            pivot = leak[state] = Decimal(1)
            closed.append(state)
        pivots.append(pivot)
        for source in (other for other in incoming[state] if other > state):
            inward[state][source] = moves[source].pop(state)
            share = inward[state][source] / pivot
            leak[source] += share * leak[state]
            for target, weight in moves[state].items():
                if target != source:
                    moves[source][target] = moves[source].get(target, 0) + share * weight
                    incoming[target].add(source)
        for other, weight in (moves if transposed else inward)[state].items():
            reward[other] += weight * reward[state] / pivot
            pays[other] |= pays[state]
    value = [0] * size
    for state in reversed(range(size)):
        later = (inward if transposed else moves)[state].items()
        value[state] = (reward[state] + sum(weight * value[other] for other, weight in later)) / pivots[state]
    return None if transposed and any(value[state] for state in closed) else value


def exact_optimum(rows, reward, policy, limit=1e50):
    """The optimal value and the actions that attain it, by Howard's iteration in decimals from this policy.

    A discount of 1 is lowered by 1e-90, so that a loop which gains or loses shows as a huge value. The result
    is None if one gains, and -inf where one must lose.
    """
    (size, num_actions), policy = reward.shape, list(policy)
    rows = [(leak + Decimal("1e-90"), moves) for leak, moves in rows]
    huge = Decimal(float(abs(reward[reward > -np.inf]).max()) or 1) * Decimal(limit)
    while True:
        tied = np.zeros(reward.shape, bool)
        chain = [rows[state * num_actions + action] for state, action in enumerate(policy)]
        value, old = exact_value(chain, reward[range(size), policy]), list(policy)
        for state in range(size):
            gains = [
                Decimal(float(own))
                - leak * value[state]
                - sum(w * (value[state] - value[target]) for target, w in moves.items())
                for own, (leak, moves) in zip(reward[state], rows[state * num_actions :], strict=False)
            ]
            margin = Decimal("1e-13") * (
                abs(value[state]) + Decimal(float(abs(reward[state][reward[state] > -np.inf]).max()))
            )
            tied[state] = [gain >= max(gains) - margin for gain in gains]
            if max(gains) - gains[policy[state]] > Decimal("1e-140") * abs(value[state]):
                policy[state] = gains.index(max(gains))
        if policy == old:
            break
    if limit < np.inf:
        # A loop that pays very seldom is not yet huge, but it grows as the discount rises further.
        later = exact_value(
            [(leak - Decimal("0.99999999999e-90"), moves) for leak, moves in chain],
            reward[range(size), policy],
        )
        value = [
            Decimal("inf").copy_sign(new) if abs(new) > 10**9 * abs(old) > 0 else old
            for old, new in zip(value, later, strict=True)
        ]
    if max(value) > huge:
        return None, None
    return [-np.inf if entry < -huge else entry for entry in value], tied


def optimal_value(transition, reward, discount, temperature=None, start=0):
    """Howard's policy iteration, or its soft form, on [S * A, S], from values that rise by `start`."""
    transition, (num_states, num_actions) = sp.csr_array(transition), reward.shape
    value, discount = start * np.arange(num_states, dtype=float), np.broadcast_to(discount, num_states)
    for _ in range(200):
        quality = reward + discount[:, None] * (transition @ value).reshape(reward.shape)
        if temperature is None:
            policy, bonus = np.eye(num_actions)[quality.argmax(axis=1)], 0
        else:
            policy = np.exp((quality - quality.max(axis=1, keepdims=True)) / temperature)
            policy /= policy.sum(axis=1, keepdims=True)
            bonus = -temperature * np.log(np.where(policy > 0, policy, 1))
        mix = sp.csr_array(
            (policy.ravel(), np.arange(policy.size), np.arange(0, policy.size + 1, num_actions))
        )
        paid = (policy * np.where(policy > 0, reward + bonus, 0)).sum(axis=1)
        previous, value = value, direct_value(mix @ transition, paid, discount)
        if abs(value - previous).max() <= 1e-11 * abs(value).max():
            return value
    raise AssertionError("the reference did not converge")


def random_transition(seed, *shape):
    return np.random.default_rng(seed).dirichlet(np.full(shape[0], 0.5), shape)


def assert_close(actual, expected, rtol=2e-6):
    """Relative to the largest entry, as mgjax measures it."""
    expected = np.asarray(expected, float)
    np.testing.assert_allclose(np.asarray(actual, float), expected, rtol=0, atol=rtol * abs(expected).max())


@contextlib.contextmanager
def compilations():
    """Yields a list that gains an entry for each program compiled."""
    events = []

    def listen(event, duration, **_):
        if event == "/jax/core/compile/backend_compile_duration":
            events.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield events
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


def dense(matrix):
    """A BCOO matrix in NumPy, with nothing to compile."""
    return sp.coo_array(
        (np.asarray(matrix.data), tuple(np.asarray(matrix.indices).T)), matrix.shape
    ).toarray()
