"""The learners as a JAX user would write them: indexed features, one scan for each seed, under vmap.

A peer is (initial state, update, weights). `update(state, t, s, r, s')` sees one transition.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import rlax
from jax import lax


class Peer(NamedTuple):
    initial: Any
    update: Callable
    weights: Callable


def difference(value, reward, discount, next_value):
    return rlax.td_learning(value, reward, jnp.asarray(discount, value.dtype), next_value)


def indexed(matrix: np.ndarray):
    """The columns and the entries of each row's nonzeros, padded."""
    columns = np.argsort(matrix == 0, axis=1, kind="stable")[:, : (matrix != 0).sum(axis=1).max()]
    return jnp.asarray(columns), jnp.asarray(np.take_along_axis(matrix, columns, axis=1))


def linear_td(active, size, discount, step_size, decay=0.0, to_finest=None) -> Peer:
    """TD(λ) on binary features. With all levels' features that is S-MGTD, and with masked steps LB-MGTD."""

    def update(state, t, here, reward, after):
        weights, trace = state
        error = difference(weights[active(here)].sum(), reward, discount, weights[active(after)].sum())
        if not decay:
            return weights.at[active(here)].add(step_size(t) * error), None
        trace = (decay * discount * trace).at[active(here)].add(1)
        return weights + step_size(t) * error * trace, trace

    initial = jnp.zeros(size), jnp.zeros(size) if decay else None
    return Peer(initial, update, lambda state: state[0] if to_finest is None else to_finest @ state[0])


def adaptive(stack: np.ndarray, discount) -> Peer:
    columns, entries = indexed(stack)
    leaks = (1 - discount) * jnp.full(stack.shape[1], 2.0).at[: len(stack)].set(1).at[-1].set(1.5)

    def update(state, t, here, reward, after):
        weights, diagonal = state
        i, x, j, y = columns[here], entries[here], columns[after], entries[after]
        error = difference(weights[i] @ x, reward, discount, weights[j] @ y)
        shared = (i[:, None] == j) @ y
        growth = (leaks[i] + discount / 2) * x**2 - discount * x * shared
        diagonal = diagonal.at[i].add(growth).at[j].add(discount / 2 * y**2)
        steps = 1 / (0.1 + diagonal[i])
        return weights.at[i].add(steps * x * error / jnp.maximum(1, steps @ x**2)), diagonal

    return Peer((jnp.zeros(stack.shape[1]),) * 2, update, lambda state: stack @ state[0])


def preconditioned(stack: np.ndarray, discount, step_size) -> Peer:
    steps = jnp.asarray(step_size * stack @ stack.T)

    def update(weights, t, here, reward, after):
        return weights + steps[here] * difference(weights[here], reward, discount, weights[after])

    return Peer(jnp.zeros(len(stack)), update, lambda weights: weights)


def lstd(size, discount, regularization) -> Peer:
    def update(state, t, here, reward, after):
        return state[0].at[here, here].add(1).at[here, after].add(-discount), state[1].at[here].add(reward)

    return Peer(
        (regularization * jnp.eye(size), jnp.zeros(size)), update, lambda state: jnp.linalg.solve(*state)
    )


def recursive_lstd(size, discount, regularization) -> Peer:
    def update(state, t, here, reward, after):
        weights, inverse = state
        row = inverse[here] - discount * inverse[after]
        gain = inverse[:, here] / (1 + row[here])
        error = difference(weights[here], reward, discount, weights[after])
        return weights + gain * error, inverse - jnp.outer(gain, row)

    return Peer((jnp.zeros(size), jnp.eye(size) / regularization), update, lambda state: state[0])


def dense_recursive_lstd(features, discount, regularization) -> Peer:
    features, size = jnp.asarray(features, jnp.float32), features.shape[1]

    def update(state, t, here, reward, after):
        (weights, inverse), x, y = state, features[here], features[after]
        row = (x - discount * y) @ inverse
        gain = inverse @ x / (1 + row @ x)
        error = difference(weights @ x, reward, discount, weights @ y)
        return weights + gain * error, inverse - jnp.outer(gain, row)

    return Peer((jnp.zeros(size), jnp.eye(size) / regularization), update, lambda state: state[0])


def lspe(size, discount, regularization) -> Peer:
    sums = lstd(size, discount, 0)

    def update(state, t, here, reward, after):
        weights, inverse, (matrix, right) = state[0], state[1], sums.update(state[2], t, here, reward, after)
        inverse = inverse - jnp.outer(inverse[here], inverse[here]) / (1 + inverse[here, here])
        return weights + inverse @ (right - matrix @ weights), inverse, (matrix, right)

    return Peer(
        (jnp.zeros(size), jnp.eye(size) / regularization, sums.initial), update, lambda state: state[0]
    )


def true_online(size, discount, step_size, decay) -> Peer:
    def update(state, t, here, reward, after):
        weights, trace, old = state
        value, next_value = weights[here], weights[after]
        trace = decay * discount * trace
        trace = trace.at[here].add(step_size * (1 - trace[here]))
        weights += (difference(value, reward, discount, next_value) + value - old) * trace
        return weights.at[here].add(-step_size * (value - old)), trace, next_value

    return Peer((jnp.zeros(size), jnp.zeros(size), jnp.zeros(())), update, lambda state: state[0])


def gradient_td(size, discount, step_size) -> Peer:
    def update(state, t, here, reward, after):
        weights, second = state
        error = difference(weights[here], reward, discount, weights[after])
        weights = weights.at[here].add(step_size * error).at[after].add(-step_size * discount * second[here])
        return weights, second.at[here].add(step_size * (error - second[here]))

    return Peer((jnp.zeros(size),) * 2, update, lambda state: state[0])


def emphatic(size, discount, step_size) -> Peer:
    def update(state, t, here, reward, after):
        weights, follow_on = state[0], discount * state[1] + 1
        error = difference(weights[here], reward, discount, weights[after])
        return weights.at[here].add(step_size * follow_on * error), follow_on

    return Peer((jnp.zeros(size), jnp.zeros(())), update, lambda state: state[0])


def on_samples(peer: Peer, transitions) -> jax.Array:
    """The peer's last weights on recorded transitions."""
    steps = (
        jnp.arange(len(transitions.reward)),
        transitions.observation,
        transitions.reward,
        transitions.next_observation,
    )
    return jax.jit(
        lambda steps: peer.weights(
            lax.scan(lambda state, step: (peer.update(state, *step), None), peer.initial, steps)[0]
        )
    )(steps)


def over_seeds(peer: Peer, reset, move, num_steps: int, num_records: int, in_bulk: bool = False) -> Callable:
    """`keys -> history`. A step takes its own key, or a number from a record's worth drawn at once."""
    length = num_steps // num_records

    def step(carry, noise):
        state, t, here = carry
        reward, after = move(here, noise if in_bulk else jax.random.uniform(noise))
        return (peer.update(state, t, here, reward, after), t + 1, after), None

    def record(carry, key):
        carry, _ = lax.scan(
            step, carry, jax.random.uniform(key, (length,)) if in_bulk else jax.random.split(key, length)
        )
        return carry, peer.weights(carry[0])

    def one(key):
        first, rest = jax.random.split(key)
        return lax.scan(record, (peer.initial, 0, reset(first)), jax.random.split(rest, num_records))[1]

    return jax.jit(jax.vmap(one))


def multigrid_q(size, discount, interpolators, phase_steps, step_size, decay) -> Callable:
    """`keys -> tables`: the paper's form on its corridor, with one scan for each level."""

    def phase(table, key, spacing, length):
        count, factor = len(table), discount**spacing

        def step(carry, key):
            table, trace, here = carry
            act, restart = jax.random.uniform(key, (2,))
            action = (act >= jax.nn.softmax(table[here])[0]).astype(int)
            after = here + 2 * action - 1
            ends = (after < 0) | (after == count)
            reward = (after == count) * discount ** (spacing - 1)
            error = rlax.q_learning(table[here], action, reward, factor * ~ends, table[after])
            trace = trace.at[here, action].add(1)
            here = jnp.where(ends, (restart * count).astype(int), after)
            return (table + step_size * error * trace, trace * decay * factor * ~ends, here), None

        first, rest = jax.random.split(key)
        carry = table, jnp.zeros_like(table), jax.random.randint(first, (), 0, count)
        return lax.scan(step, carry, jax.random.split(rest, length))[0][0]

    def one(key):
        table = jnp.zeros((size >> len(interpolators), 2))
        for level in reversed(range(len(interpolators) + 1)):
            table = phase(table, jax.random.fold_in(key, level), 2**level, phase_steps[level])
            table = interpolators[level - 1] @ table if level else table
        return table.ravel()

    return jax.jit(jax.vmap(one))


def acting(mdp, num_steps, step_size, decay=0.0, sarsa=False, blocks=None) -> Callable:
    """`keys -> tables`: ε-greedy learning on a model's table. With `blocks`, the untuned rule on levels."""
    size, count = mdp.num_states, mdp.num_actions
    matrix = np.c_[mdp.to_scipy().toarray(), np.ravel(mdp.termination)]
    targets, chances = (part.reshape(size, count, -1) for part in indexed(matrix))
    thresholds, rewards, discount = chances.cumsum(axis=2)[..., :-1], mdp.reward, float(mdp.discount)
    if blocks:
        columns, entries = indexed(np.hstack(blocks))
        sizes = np.array([block.shape[1] for block in blocks])
        coarse = jnp.arange(sizes.sum()) >= size
        own = jnp.where(coarse, np.repeat(0.2 * np.sqrt(sizes / size), sizes), 0.3)

    def values(table, state):
        return entries[state] @ table[columns[state]] if blocks else table[state]

    def choose(values, uniform):
        best = values == values.max()
        return (jnp.cumsum(0.9 * best / best.sum() + 0.1 / count)[:-1] <= uniform).sum()

    def step(carry, key):
        table, memory, here, planned = carry
        act, move, restart, ahead = jax.random.uniform(key, (4,))
        present = values(table, here)
        action = jnp.where(planned >= 0, planned, choose(present, act)) if sarsa else choose(present, act)
        after = targets[here, action, (thresholds[here, action] <= move).sum()]
        ends, reward, later = after == size, rewards[here, action], values(table, after)
        factor, greedy = discount * ~ends, present[action] == present.max()
        if sarsa:
            planned = choose(later, ahead)
            error = rlax.sarsa(present, action, reward, factor, later, planned)
            planned = jnp.where(ends, -1, planned)
        else:
            later = jnp.clip(later, -1 / (1 - discount), 0) if blocks else later
            error = rlax.q_learning(present, action, reward, factor, later)
        if blocks:
            i = columns[here]
            x = entries[here] * (greedy | ~coarse[i])
            memory = memory.at[i, action].add(x)
            x = x / jnp.sqrt(1 + memory[i, action] / 40)
            change = x[:, None] * (0.1 * coarse[i, None] + own[i, None] * (jnp.arange(count) == action))
            table = table.at[i].add(change * error / jnp.maximum(1, entries[here] @ change[:, action]))
        elif decay:
            memory = (memory * (sarsa or greedy)).at[here, action].add(1)
            table, memory = table + step_size * error * memory, memory * decay * factor
        else:
            table = table.at[here, action].add(step_size * error)
        return (table, memory, jnp.where(ends, (restart * size).astype(int), after), planned), None

    def one(key):
        first, rest = jax.random.split(key)
        table = jnp.zeros((sizes.sum() if blocks else size, count))
        carry = table, table if blocks or decay else None, jax.random.randint(first, (), 0, size), -1
        table = lax.scan(step, carry, jax.random.split(rest, num_steps))[0][0]
        return (np.hstack(blocks) @ table if blocks else table).ravel()

    return jax.jit(jax.vmap(one))
