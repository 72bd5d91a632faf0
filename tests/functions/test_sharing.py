"""The same optimum on one device, on three, and across two processes."""

import jax
import numpy as np
from numpy.testing import assert_allclose, assert_array_equal

import mgjax as mg
from tests import processes
from tests.functions.worlds import WORLDS


def solve(devices):
    mdp = WORLDS["lattice"].build(WORLDS["lattice"].params, 0.99)
    hard, soft = (mg.policy_iteration(mdp, temperature=each, devices=devices) for each in (None, 0.5))
    return np.column_stack([hard.value, hard.policy, soft.value, soft.policy])


def test_the_optimum_does_not_depend_on_devices_or_processes(tmp_path):
    with processes.launched(__file__, tmp_path):
        expected = solve(None)
    results = [np.load(tmp_path / f"{name}.npy") for name in (None, 0, 1)]
    assert_array_equal(results[1], results[2])
    for result in results:
        assert_allclose(result, expected, rtol=1e-6, atol=1e-6)


if __name__ == "__main__":
    folder, number = processes.start()
    np.save(f"{folder}/{number}.npy", solve(jax.devices()[:3]))
