"""One small world on each kind of space: as a JAX function, and as matrices from plain NumPy loops."""

import itertools
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

import mgjax as mg


class World(NamedTuple):
    build: object  # (params, discount) -> MDP
    matrices: object  # (params, mdp) -> P [S, A, S], reward [S, A]
    params: np.ndarray


def shop(params, discount):
    """Order stock and meet a demand. Then the price may move, or the shop close."""

    def order(state, action, params):
        stock, sold = state[0] + action, jnp.minimum(jnp.arange(3), state[0] + action)
        # The root is NaN where the action is forbidden.
        reward = sold * (1 + state[1]) - action + jnp.sqrt((5.5 - stock) * params[1])
        chances = jnp.array([params[0], 0.7 - params[0], 0.3])
        return (
            jnp.stack([stock - sold, jnp.full(3, state[1])], axis=1),
            chances,
            jnp.where(stock < 6, reward, -np.inf),
            False,
        )

    def market(state, params):
        successors = jnp.stack([state, state.at[1].set((state[1] + 1) % 3), state + 100])
        return (
            successors,
            jnp.array([0.9 - params[2], params[2], 0.1]),
            jnp.array([0, params[1], -1]),
            jnp.arange(3) == 2,
        )

    return mg.MDP.from_function(order, mg.Lattice((6, 3)), 3, discount, params, then=market)


def shop_matrices(params, mdp):
    transition, reward = np.zeros((18, 3, 18)), np.zeros((18, 3))
    for stock, price, action, demand in itertools.product(range(6), range(3), range(3), range(3)):
        state, chance, sold = (
            3 * stock + price,
            [params[0], 0.7 - params[0], 0.3][demand],
            min(demand, stock + action),
        )
        if stock + action > 5:
            reward[state, action] = -np.inf
            continue
        paid = sold * (1 + price) - action + ((5.5 - stock - action) * params[1]) ** 0.5
        reward[state, action] += chance * (paid + params[2] * params[1] - 0.1)
        transition[state, action, 3 * (stock + action - sold) + price] += chance * (0.9 - params[2])
        transition[state, action, 3 * (stock + action - sold) + (price + 1) % 3] += chance * params[2]
    return transition, reward


def _swing(angle, speed, action, params, xp):
    speed = speed + params[0] * xp.sin(angle) + params[1] * (action - 0.8)
    return angle + 0.4 * speed + 0.05, speed


def pendulum(params, discount):
    def step(state, action, params):
        return (
            jnp.stack(_swing(*state, action, params, jnp)),
            1.0,
            jnp.cos(state[0] + 0.1) - params[2] * action,
            False,
        )

    return mg.MDP.from_function(
        step, mg.Grid([-np.pi, -2], [np.pi, 2], (7, 5), periodic=[0]), 2, discount, params
    )


def pendulum_matrices(params, mdp):
    """Each node's weight is its hat function."""
    angles, speeds = np.linspace(-np.pi, np.pi, 7), np.linspace(-2, 2, 5)
    transition, reward = np.zeros((35, 2, 35)), np.zeros((35, 2))
    for state, (angle, speed) in enumerate(itertools.product(angles, speeds)):
        for action in range(2):
            new = _swing(angle, speed, action, params, np)
            across = [np.interp((new[0] + np.pi) % (2 * np.pi) - np.pi, angles, hat) for hat in np.eye(7)]
            transition[state, action] = np.outer(
                across, [np.interp(new[1], speeds, hat) for hat in np.eye(5)]
            ).ravel()
            reward[state, action] = np.cos(angle + 0.1) - params[2] * action
    return transition, reward


def errand(params, discount):
    """Fetch a key from cell 0 and leave at cell 5. A step may slip, and afterwards the key may be lost."""

    def walk(state, action, params):
        cells = jnp.clip(state["cell"] + jnp.array([2 * action - 1, 0]) * 0.5, 0, 2.5)
        keys = state["key"] | (cells == 0)
        leaves = keys & (cells == 2.5)
        return (
            {"cell": cells, "key": keys},
            jnp.array([1 - params[0], params[0]]),
            leaves * params[1] - 0.1,
            leaves,
        )

    def drop(state, params):
        return (
            state | {"key": state["key"] & jnp.array([True, False])},
            jnp.array([1 - params[2], params[2]]),
            0.0,
            False,
        )

    return mg.MDP.from_function(walk, mg.Reachable({"cell": 1, "key": False}), 2, discount, params, drop)


def errand_matrices(params, mdp):
    pairs = zip(*(np.asarray(mdp.space.states[name]).tolist() for name in ("cell", "key")), strict=True)
    states = [(round(2 * cell), key) for cell, key in pairs]
    assert states[0] == (2, False) and set(states) == set(itertools.product(range(6), (False, True))) - {
        (5, True)
    }
    transition, reward = np.zeros((11, 2, 11)), np.full((11, 2), -0.1)
    for (state, (cell, key)), action, slips in itertools.product(enumerate(states), range(2), range(2)):
        new, chance = (
            min(max(cell + (2 * action - 1) * (1 - slips), 0), 5),
            params[0] if slips else 1 - params[0],
        )
        if key and new == 5:
            reward[state, action] += chance * params[1]
        else:
            transition[state, action, states.index((new, key or new == 0))] += chance * (1 - params[2])
            transition[state, action, states.index((new, False))] += chance * params[2]
    return transition, reward


WORLDS = {
    "lattice": World(shop, shop_matrices, np.array([0.25, 0.5, 0.375])),
    "grid": World(pendulum, pendulum_matrices, np.array([0.7, 0.45, 0.1])),
    "reachable": World(errand, errand_matrices, np.array([0.25, 5, 0.0625])),
}


def optimum(transition, reward, discount, temperature=None):
    """Value iteration in NumPy: the value, and the action values."""
    value = np.zeros(len(reward))
    for _ in range(600):
        quality = reward + discount * transition @ value
        value = (
            quality.max(axis=1)
            if temperature is None
            else temperature * np.logaddexp.reduce(quality / temperature, axis=1)
        )
    return value, quality
