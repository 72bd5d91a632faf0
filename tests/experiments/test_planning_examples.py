import math

import numpy as np
import pytest

from experiments.benchmarks.__main__ import draw, report
from experiments.benchmarks.timing import Row
from experiments.examples import inverse_rl, policy_gradient
from experiments.papers import grids
from mgjax import problems


def test_policy_gradient_climbs_towards_the_optimum(tmp_path):
    result = policy_gradient.main(tmp_path, quick=True)
    assert np.all(np.diff(result["returns"]) > 0)
    assert 0.9 * result["best"] < result["returns"][-1] <= result["best"]


def test_inverse_rl_matches_the_demonstrator(tmp_path):
    result = inverse_rl.main(tmp_path, quick=True)
    assert result["slope"] == pytest.approx(result["finite difference"], rel=1e-5)
    assert result["mismatch"] < 2e-3


def test_the_walk_is_coarsened_evenly():
    depth, _ = grids.coarsen(problems.random_walk(64), 3)
    assert np.median(np.diff(np.flatnonzero(depth == 2))) == 4


def test_the_benchmark_report_takes_geometric_means(tmp_path):
    rows = [Row("job", "a", "peer", 2, 1), Row("job", "b", "peer", 8, 1), Row("job", "c", "", math.nan, 1)]
    assert "| geometric mean |  |  |  |  | 4 |  |" in report(rows)
    draw(rows, tmp_path)
    assert (tmp_path / "benchmarks.png").exists()
