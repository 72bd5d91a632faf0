"""The adaptive steps of simultaneous multigrid TD stay bounded for every λ, and can track a change."""

import os

import jax
import numpy as np
from numpy.testing import assert_allclose

import mgjax as mg
from mgjax import problems, td


def random_chain(rng, size):
    """A corridor, a ring, a ring with shortcuts, a forward graph or a leaky ring, with drift."""
    kind, ahead, eye = rng.integers(5), rng.choice([0.5, 0.75, 0.95, 1]), np.eye(size)
    if kind == 0:
        moves = ahead * np.eye(size, k=1) + (1 - ahead) * eye[np.maximum(np.arange(size) - 1, 0)]
    elif kind == 1:
        moves = ahead * np.roll(eye, 1, 1) + (1 - ahead) * np.roll(eye, -1, 1)
    elif kind == 2:
        moves = 0.9 * ahead * np.roll(eye, 1, 1) + (1 - 0.9 * ahead) * eye[rng.integers(size, size=size)]
    elif kind == 3:
        moves = np.triu(rng.random(eye.shape) * (rng.random(eye.shape) < 3 / size), 1) + 3 * np.eye(size, k=1)
        moves[:-1] /= moves[:-1].sum(axis=1, keepdims=True)
    else:
        moves = ahead * np.roll(eye, 1, 1) + (1 - ahead) * np.roll(eye, rng.choice([2, 3, 7]), 1)
        moves *= 1 - 0.3 * (rng.random((size, 1)) < 0.03)
    discount = rng.choice([0.9, 0.99, 0.999, 0.9999] + [1] * (kind in (0, 3)))
    reward = [-np.ones(size), rng.normal(size=size), eye[-1]][rng.integers(3)]
    return mg.MRP(moves, reward, discount, substochastic=True)


def test_it_stays_bounded_on_random_chains(optimised):
    """A single return can be several times the mean, so an early estimate can be too."""
    for seed in range(int(os.environ.get("MGJAX_CHAINS", 6))):
        rng = np.random.default_rng(seed)
        mrp = random_chain(rng, rng.choice([5, 20, 60, 200]))
        decay = [1, 0.99, rng.random(), 0, 1, 0.9][seed % 6]
        learner = td.SimultaneousMultigridTD(
            td.tabular(mrp.num_states), td.build_interpolators(mrp), None, decay
        )
        simulator = td.simulator(mrp, start=0 if rng.random() < 0.5 else None)
        history = td.run(jax.random.key(seed), learner, simulator, 20_000, record_every=100)[1]
        growth = abs(history).max(axis=1) / mg.evaluate(mrp.replace(reward=abs(mrp.reward))).value.max()
        assert growth.max() < 10 and growth[-1] < 2, seed
        if seed % 50 == 49:
            jax.clear_caches()


def test_a_one_way_corridor_with_full_traces(key, optimised, mode):
    corridor = mg.MRP(np.eye(200, k=1), -np.ones(200), 0.99, substochastic=True)
    learner = td.SimultaneousMultigridTD(td.tabular(200), td.build_interpolators(corridor), trace_decay=1)
    history = td.run(key, learner, td.simulator(corridor), 200_000, 4, record_every=200)[1]
    assert abs(history).max() < 120
    assert_allclose(history[:, -1], np.tile(-100 * (1 - 0.99 ** np.arange(200, 0, -1)), (4, 1)), atol=0.9)


def test_a_window_tracks_a_value_that_changes(key, optimised):
    before = problems.random_walk(32)
    after = before.replace(reward=-before.reward)

    def error(window):
        learner = td.SimultaneousMultigridTD(td.tabular(32), td.build_interpolators(before), window=window)
        state, _ = td.run(key, learner, td.simulator(before), 200_000, 8)
        history = td.run(key, learner, td.simulator(after), 30_000, state=state)[1]
        return td.rms_error(history, mg.evaluate(after).value).mean()

    assert error(5000) < error(None) / 4
