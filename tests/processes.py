"""Running a test file as a script: once on eight devices, and as two processes that share their devices."""

import contextlib
import os
import socket
import subprocess
import sys
from pathlib import Path

import jax


@contextlib.contextmanager
def launched(script, folder):
    """The three processes run during the block, and must have succeeded after it."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "PYTHONPATH": str(Path(__file__).parents[1])}
    processes = [
        subprocess.Popen([sys.executable, script, *map(str, (folder, *address))], env=environment)
        for address in ((), (port, 0), (port, 1))
    ]
    try:
        with jax.default_device(jax.devices("cpu")[0]):
            yield
        assert [process.wait(timeout=120) for process in processes] == [0, 0, 0]
    finally:
        for process in processes:
            process.kill()


def start():
    """In the script: the folder, and the process's number, which is None for the one on eight devices."""
    folder, *address = sys.argv[1:]
    jax.config.update("jax_disable_most_optimizations", True)
    if not address:
        jax.config.update("jax_num_cpu_devices", 8)
        return folder, None
    jax.config.update("jax_cpu_collectives_implementation", "gloo")
    local = f"127.0.0.1:{address[0]}"
    jax.distributed.initialize(
        local, 2, int(address[1]), coordinator_bind_address=local, cluster_detection_method="deactivate"
    )
    return folder, int(address[1])
