"""Chains that were written after the solver was tuned. Nothing in it may be tuned to them."""

import itertools

import numpy as np
from scipy.spatial import KDTree

from experiments.benchmarks.hard_models import Arrays, from_moves


def epidemic(size: int) -> Arrays:
    """The susceptible and the infected in a town where immunity wanes. Each infected person costs 1."""
    side = round(size**0.5)
    state = np.arange(side**2)
    susceptible, infected = np.divmod(state, side)
    events = [
        (-side + 1, 0.9 * susceptible * (infected + 0.1) / side**2 * (infected < side - 1)),
        (-1, 0.25 * infected / side),
        (side, 0.05 * (1 - susceptible / (side - 1))),
    ]
    moves = [(np.where(rate > 0, state + jump, state), rate / 1.3) for jump, rate in events]
    return from_moves([*moves, (state, 1 - sum(chance for _, chance in moves))]), -1.0 * infected, 0.9999


def spins(size: int) -> Arrays:
    """Glauber dynamics of a cold ring of spins: a hypercube with two deep wells."""
    count = round(np.log2(size))
    state = np.arange(2**count)
    spin = 2 * (state[:, None] >> np.arange(count) & 1) - 1
    agreement = spin * (np.roll(spin, 1, axis=1) + np.roll(spin, -1, axis=1))
    flips = [(state ^ 1 << k, 1 / (1 + np.exp(2 * agreement[:, k])) / count) for k in range(count)]
    return from_moves([*flips, (state, 1 - sum(chance for _, chance in flips))]), spin.mean(axis=1), 0.9999


def small_world(size: int) -> Arrays:
    """A ring with steps of one or two either way, on which one link in fifty leads anywhere."""
    rng, state = np.random.default_rng(0), np.arange(size)
    targets = [
        np.where(rng.random(size) < 0.02, rng.integers(size, size=size), (state + step) % size)
        for step in (-2, -1, 1, 2)
    ]
    return from_moves((target, 0.25) for target in targets), rng.normal(size=size), 0.999


def roadmap(size: int) -> Arrays:
    """Random points in a square, in no order. Each moves to one of its six nearest, with a wind behind it."""
    points = np.random.default_rng(0).random((size, 2))
    nearest = KDTree(points).query(points, 7)[1][:, 1:].T
    odds = np.exp(0.3 * size**0.5 * (points[nearest, 0] - points[:, 0]))
    return from_moves(zip(nearest, odds / odds.sum(axis=0), strict=True)), np.cos(6 * points[:, 1]), 0.999


def snakes_and_ladders(size: int) -> Arrays:
    """The expected throws of a die to finish a long board, on which one square in ten leads elsewhere."""
    rng, square = np.random.default_rng(0), np.arange(size + 6)
    leads = np.where(
        rng.random(size + 6) < 0.1, square + rng.integers(-size // 50, size // 40, size + 6), square
    ).clip(0)
    landings = [
        np.where(square[:size] + throw < size, leads[square[:size] + throw], size) for throw in range(1, 7)
    ]
    return from_moves((landing % size, (landing < size) / 6) for landing in landings), -np.ones(size), 1.0


def machines(size: int) -> Arrays:
    """Four machines that wear, and fail more often as they do. A failed one is replaced at a cost."""
    levels = round(size**0.25)
    state = np.arange(levels**4)
    moves, cost = [], np.zeros(state.size)
    for machine, wear in enumerate(np.unravel_index(state, (levels,) * 4)):
        stride, failure = levels ** (3 - machine), ((wear + 1) / levels) ** 6
        moves += [
            (state - wear * stride, failure / 4),
            (state + stride * (wear < levels - 1), (1 - failure) / 4),
        ]
        cost += (machine + 1) * failure
    return from_moves(moves), -cost, 0.9999


def steering(size: int) -> Arrays:
    """A car with a position and a heading, which turns at random and is lost if it leaves the square."""
    side = round(size ** (1 / 3))
    x, y, heading = np.unravel_index(np.arange(side**3), (side,) * 3)
    new_x, new_y = x + 0.7 * np.cos(2 * np.pi * heading / side), y + 0.7 * np.sin(2 * np.pi * heading / side)
    moves = []
    for dx, dy, turn in itertools.product((0, 1), (0, 1), (-1, 1)):
        i, j = np.floor(new_x).astype(int) + dx, np.floor(new_y).astype(int) + dy
        inside = (np.minimum(i, j) >= 0) & (np.maximum(i, j) < side)
        chance = inside * (1 - abs(new_x - i)) * (1 - abs(new_y - j)) / 2
        moves.append((inside * ((i * side + j) * side + (heading + turn) % side), chance))
    return from_moves(moves), 1.0 * (np.hypot(x - side / 2, y - side / 2) < side / 8), 0.9999


UNSEEN_CHAINS = {
    make.__name__.replace("_", " "): make
    for make in (epidemic, spins, small_world, roadmap, snakes_and_ladders, machines, steering)
}
