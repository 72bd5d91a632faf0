import os
import subprocess
import sys
from pathlib import Path

SCRIPT = """
import jax, numpy as np, mgjax as mg
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from tests.references import assert_close, direct_value

mdp = mg.problems.two_queues(18, 0.99)
hierarchy = mg.build_hierarchy(mdp.under(np.full((324, 2), 0.5)))
policies = np.random.default_rng(0).dirichlet([1, 1], (8, 324)).astype(np.float32)
solve = jax.jit(jax.vmap(lambda policy: mg.evaluate(mdp.under(policy), hierarchy).value))
for count in (2, 8):
    sharding = NamedSharding(Mesh(jax.devices()[:count], ("batch",)), PartitionSpec("batch"))
    values = solve(jax.device_put(policies, sharding))
    assert values.sharding.shard_shape(values.shape) == (8 // count, 324)
    for policy, value in zip(policies, np.asarray(values)):
        chain = mdp.under(policy)
        assert_close(value, direct_value(chain.to_scipy(), chain.reward, 0.99), 1e-5)

loop, last = mg.MRP([[1]], [1], 0.9), jax.devices()[-1]
assert mg.evaluate(jax.device_put(loop, last)).value.devices() == {last}
with jax.default_device(last):
    assert mg.MRP([[1]], [1], 0.9).reward.devices() == {last}
"""


def test_a_batch_of_policies_spreads_over_devices():
    settings = os.environ | {"JAX_NUM_CPU_DEVICES": "8", "JAX_PLATFORMS": "cpu"}
    command = [sys.executable, "-c", f"import mgjax.problems\n{SCRIPT}"]
    result = subprocess.run(
        command, env=settings, cwd=Path(__file__).parents[2], capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
