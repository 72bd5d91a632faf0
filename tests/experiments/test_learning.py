"""The learning examples, run small, and the published figures that are quick to reach."""

import matplotlib.pyplot as plt
import numpy as np
import pytest

from experiments.examples import learning_with_actions, step_size_sweep
from experiments.papers import learning, multigrid_q
from mgjax import problems, td


def test_step_size_sweep(tmp_path):
    best = step_size_sweep.main(tmp_path, quick=True)
    assert best["multigrid TD, untuned"] < best["TD(0)"]
    assert (tmp_path / "step_size_sweep.png").exists()


def test_the_19_state_walk_is_learned_best_with_a_middling_trace(optimised):
    """Figure 12.8 of Sutton and Barto (2018) has its least error, about 0.25, near λ = 0.8."""
    best = learning_with_actions.walk(plt.figure().gca(), 200)
    assert best[0.8] == pytest.approx(0.25, abs=0.02) and best[0.8] < min(best[0], best[1]) - 0.03


def test_mountain_car_matches_monte_carlo_returns(tmp_path):
    pytest.importorskip("gymnax")
    from experiments.examples import mountain_car_td

    assert mountain_car_td.main(tmp_path, quick=True) < 0.1


def test_the_thesiss_steps_to_halve_the_bias():
    walk = learning.Walk(quick=False)
    simultaneous = td.SimultaneousMultigridTD(walk.features, walk.interpolators, 0.1 / 6)
    for learner, thousands, num_seeds in (td.TD(walk.features, 0.1), 654, 16), (simultaneous, 62, 64):
        reached = learning.time_to_halve(*walk.bias(learner, 1250 * thousands, num_seeds=num_seeds))
        assert float(reached) == pytest.approx(thousands, rel=0.03)


def test_multigrid_q_cuts_the_area_by_the_papers_share():
    """With the settings that the experiment's tuning finds."""
    levels, error = problems.corridor_levels(16, 3), multigrid_q.wave(16, 2)
    plain = multigrid_q.errors(multigrid_q.finest(levels), error, 1000, 100, False, (1.0, 0.5))
    assert np.sum(multigrid_q.errors(levels, error, 1000, 100, True, (1.0, 0.25, 40, 20))) < 0.6 * np.sum(
        plain
    )
