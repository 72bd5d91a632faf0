import numpy as np
import pytest

import mgjax as mg
from mgjax import problems


def test_random_walk(x64):
    mrp = problems.random_walk(4)
    np.testing.assert_array_equal(
        mrp.to_scipy().toarray() * 2, [[0, 2, 0, 0], [1, 0, 1, 0], [0, 1, 0, 1], [0, 0, 2, 0]]
    )
    np.testing.assert_array_equal(mrp.reward, [10, -1, -1, 10])
    assert mrp.discount**4 == pytest.approx(0.5)


def test_a_job_moves_down_the_tandem():
    row = (
        problems.tandem_queues(3, arrival_rate=1, service_rates=(2, 5))
        .to_scipy()
        .toarray()[np.ravel_multi_index((1, 1), (3, 3))]
    )
    np.testing.assert_allclose(row.reshape(3, 3) * 8, [[0, 0, 2], [5, 0, 0], [0, 1, 0]])


def test_the_ring_is_one_cycle():
    successor, state, seen = problems.shuffled_ring(50).to_scipy().indices, 0, set()
    for _ in range(50):
        seen.add(state := successor[state])
    assert len(seen) == 50


def test_the_cars_check_value():
    value = np.asarray(mg.policy_iteration(problems.mountain_car(100)).value).reshape(100, 100)
    assert value[25, 49:51].mean() == pytest.approx(0.312337, abs=2e-6)


def test_a_problem_past_int32_is_refused():
    with pytest.raises(ValueError, match="int32"):
        problems.grid_walk(50_000)
