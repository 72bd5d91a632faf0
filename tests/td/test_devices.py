"""The same curves on one, two and eight devices, and across two processes."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
from numpy.testing import assert_array_equal

from mgjax import problems, td


def curves(devices):
    """Five seeds, which divide evenly among none of the devices, in two runs."""
    learner = td.TD(td.tabular(16), 0.1)
    job = jax.random.key(0), learner, td.simulator(problems.random_walk(16)), 200, 5, 100, devices
    state, first = td.run(*job)
    assert devices is None or first.sharding.device_set == set(devices)
    if devices is not None and len(devices) != 2:  # Continuing costs a compilation, and two devices cover it.
        return np.asarray(first)
    return np.concatenate([first, td.run(*job, state=state)[1]], axis=1)


def launch(*arguments):
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "PYTHONPATH": str(Path(__file__).parents[2])}
    return subprocess.Popen([sys.executable, __file__, *map(str, arguments)], env=environment)


def test_curves_do_not_depend_on_devices_or_processes(tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    processes = [launch(tmp_path), launch(tmp_path, port, 0), launch(tmp_path, port, 1)]
    try:
        with jax.default_device(jax.devices("cpu")[0]):
            expected = curves(None)
        assert [process.wait(timeout=120) for process in processes] == [0, 0, 0]
    finally:
        for process in processes:
            process.kill()
    for name in "devices1", "devices2", "devices8", "process0", "process1":
        history = np.load(tmp_path / f"{name}.npy")
        assert_array_equal(history, expected[:, : history.shape[1]])


if __name__ == "__main__":
    folder, *address = sys.argv[1:]
    jax.config.update("jax_disable_most_optimizations", True)
    if address:
        jax.config.update("jax_cpu_collectives_implementation", "gloo")
        local = f"127.0.0.1:{address[0]}"
        jax.distributed.initialize(
            local, 2, int(address[1]), coordinator_bind_address=local, cluster_detection_method="deactivate"
        )
        np.save(f"{folder}/process{address[1]}.npy", curves(jax.devices()))
    else:
        jax.config.update("jax_num_cpu_devices", 8)
        for count in 1, 2, 8:
            np.save(f"{folder}/devices{count}.npy", curves(jax.devices()[:count]))
