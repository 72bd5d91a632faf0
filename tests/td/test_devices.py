"""The same curves on one, two and eight devices, and across two processes."""

import jax
import numpy as np
from numpy.testing import assert_array_equal

from mgjax import problems, td
from tests import processes


def curves(devices):
    """Five seeds, which divide evenly among none of the devices, in two runs."""
    learner = td.TD(td.tabular(16), 0.1)
    job = jax.random.key(0), learner, td.simulator(problems.random_walk(16)), 200, 5, 100, devices
    state, first = td.run(*job)
    assert devices is None or first.sharding.device_set == set(devices)
    if devices is not None and len(devices) != 2:  # Continuing costs a compilation, and two devices cover it.
        return np.asarray(first)
    return np.concatenate([first, td.run(*job, state=state)[1]], axis=1)


def test_curves_do_not_depend_on_devices_or_processes(tmp_path):
    with processes.launched(__file__, tmp_path):
        expected = curves(None)
    for name in "devices1", "devices2", "devices8", "process0", "process1":
        history = np.load(tmp_path / f"{name}.npy")
        assert_array_equal(history, expected[:, : history.shape[1]])


if __name__ == "__main__":
    folder, number = processes.start()
    if number is None:
        for count in 1, 2, 8:
            np.save(f"{folder}/devices{count}.npy", curves(jax.devices()[:count]))
    else:
        np.save(f"{folder}/process{number}.npy", curves(jax.devices()))
