"""Independent answers that the tests compare with, and small models to try them on."""

import contextlib
from fractions import Fraction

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


def stored_rows(model):
    """The model as stored, in exact arithmetic: each row's leak and its discounted successors."""
    matrix, size = model.to_scipy(), model.num_states
    high, low = (
        np.broadcast_to(np.asarray(part, float), size) for part in (model.discount, model.discount_rounding)
    )
    rows = []
    for row, ending in enumerate(np.asarray(model.termination, float).ravel()):
        state = row // (matrix.shape[0] // size)
        discount = Fraction(high[state]) + Fraction(low[state])
        span = slice(matrix.indptr[row], matrix.indptr[row + 1])
        pairs = zip(matrix.indices[span].tolist(), matrix.data[span], strict=True)
        moves = {
            target: discount * Fraction(chance) for target, chance in pairs if target != state and discount
        }
        rows.append((1 - discount + discount * Fraction(ending), moves))
    return rows


def exact_value(rows, reward, number=Fraction):
    """Eliminate state by state with no subtraction in the matrix. None if some value is not finite."""
    size = len(rows)
    leak, reward = [number(row[0]) for row in rows], [number(float(entry)) for entry in reward]
    moves = [{target: number(weight) for target, weight in row[1].items()} for row in rows]
    incoming = [set() for _ in range(size)]
    for state in range(size):
        for target in moves[state]:
            incoming[target].add(state)
    pays, pivots = [entry != 0 for entry in reward], []
    for state in range(size):
        pivot = leak[state] + sum(moves[state].values())
        if pivot == 0:  # the last state of a closed class
            if pays[state]:
                return None
            pivot = leak[state] = number(1)
        pivots.append(pivot)
        for source in (other for other in incoming[state] if other > state):
            share = moves[source].pop(state) / pivot
            leak[source] += share * leak[state]
            reward[source] += share * reward[state]
            pays[source] |= pays[state]
            for target, weight in moves[state].items():
                if target != source:
                    moves[source][target] = moves[source].get(target, 0) + share * weight
                    incoming[target].add(source)
    value = [0] * size
    for state in reversed(range(size)):
        value[state] = (
            reward[state] + sum(w * value[target] for target, w in moves[state].items())
        ) / pivots[state]
    return value


def optimal_value(transition, reward, discount, temperature=None):
    """Howard's policy iteration, or its soft form, on [S * A, S] with direct solves."""
    transition, (num_states, num_actions) = sp.csr_array(transition), reward.shape
    value, discount = np.zeros(num_states), np.broadcast_to(discount, num_states)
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
