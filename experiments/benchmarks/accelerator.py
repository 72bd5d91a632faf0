"""mgjax on one device, beside plain JAX code on the same device. It needs only JAX, NumPy and SciPy.

Every answer is checked against mgjax's on the CPU, where a plain call runs in NumPy and SciPy.
"""

from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import mgjax as mg
from experiments.benchmarks.timing import RTOL, Row, warm
from mgjax import problems, td

DISCOUNT = 0.999


def on_cpu(function: Callable) -> np.ndarray:
    with jax.default_device(jax.devices("cpu")[0]):
        return np.asarray(function())


def check(name: str, found, expected, rtol: float) -> None:
    np.testing.assert_allclose(found, expected, rtol=0, atol=rtol * abs(expected).max(), err_msg=name)


def padded(model: mg.MRP | mg.MDP) -> tuple[jax.Array, jax.Array]:
    """The successors and their chances, [width, S, A]."""
    matrix = model.to_scipy()
    lengths = np.diff(matrix.indptr)
    stored = np.arange(lengths.max()) < lengths[:, None]
    targets, chances = np.zeros(stored.shape, np.int32), np.zeros(stored.shape)
    targets[stored], chances[stored] = matrix.indices, matrix.data
    return tuple(
        jnp.asarray(part.T.reshape(len(part.T), model.num_states, -1)) for part in (targets, chances)
    )


def iterate(backup: Callable, start: jax.Array) -> jax.Array:
    """Value iteration to a proved `RTOL`, with a test after every 64 sweeps. It needs float64."""

    def sweeps(state):
        old = lax.fori_loop(0, 63, lambda _, value: backup(value), state[0])
        new = backup(old)
        return new, abs(new - old).max() / (1 - DISCOUNT) > RTOL * abs(new).max()

    return lax.while_loop(lambda state: state[1], sweeps, (start, True))[0]


@jax.jit
def plain_optimum(targets, chances, reward):
    """Of a chain too, which has one action."""
    return iterate(
        lambda v: (reward + DISCOUNT * (chances * v[targets]).sum(0)).max(1), jnp.zeros(len(reward))
    )


@jax.jit
def plain_gradient(targets, chances, reward, logits):
    """Of the mean value, by the policy gradient theorem: one iteration for values, one for visits."""
    policy, size = jax.nn.softmax(logits), len(reward)

    def action_values(value):
        return reward + DISCOUNT * (chances * value[targets]).sum(0)

    value = iterate(lambda value: (policy * action_values(value)).sum(1), jnp.zeros(size))
    flows = DISCOUNT * policy * chances
    visits = iterate(
        lambda old: jnp.full(size, 1 / size).at[targets].add(flows * old[:, None]), jnp.zeros(size)
    )
    return visits[:, None] * policy * (action_values(value) - value[:, None])


def compare(job: str, model, ours: Callable, expected: np.ndarray, theirs: Callable, rtol: float) -> Row:
    seconds, compiling, found = warm(ours)
    with jax.enable_x64(True):
        arrays = *padded(model), jnp.asarray(model.reward, float).reshape(model.num_states, -1)
        peer_seconds, _, peer_found = warm(lambda: theirs(*arrays), 1)
    for answer in found, peer_found:
        check(job, np.asarray(answer), expected, rtol)
    return Row(job, f"{model.num_states:,} states", "sweeps in JAX", peer_seconds, seconds, compiling)


def evaluation(side: int) -> Row:
    chain = problems.maze_walk(side, DISCOUNT)
    hierarchy, solve = mg.build_hierarchy(chain), jax.jit(lambda *both: mg.evaluate(*both).value)
    expected = on_cpu(lambda: mg.evaluate(problems.maze_walk(side, DISCOUNT)).value)
    return compare("evaluate", chain, lambda: solve(chain, hierarchy), expected, plain_optimum, 1e-5)


def gradient_and_control(side: int) -> Iterator[Row]:
    def make():
        return problems.slippery_maze(side, DISCOUNT)

    def objective(logits, mdp, hierarchy=None):
        return mg.evaluate(mdp.under(jax.nn.softmax(logits)), hierarchy).value.mean()

    mdp, logits = make(), np.zeros((side**2, 4), np.float32)
    hierarchy = mg.build_hierarchy(mdp.under(logits + 0.25))
    slope, expected = jax.jit(jax.grad(objective)), on_cpu(lambda: jax.grad(objective)(logits, make()))
    yield compare(
        "policy gradient",
        mdp,
        lambda: slope(logits, mdp, hierarchy),
        expected,
        lambda *arrays: plain_gradient(*arrays, logits),
        1e-3,
    )
    solve = jax.jit(lambda mdp, hierarchy: mg.policy_iteration(mdp, hierarchy=hierarchy).value)
    expected = on_cpu(lambda: mg.policy_iteration(make()).value)
    yield compare("control", mdp, lambda: solve(mdp, hierarchy), expected, plain_optimum, 1e-5)


def learning(num_seeds: int, num_steps: int) -> Row:
    """TD(0) on a walk of 64 states."""
    key, size = jax.random.key(0), 64

    def ours(num_seeds):
        learner, simulator = (
            td.TD(td.tabular(size), 0.1),
            td.simulator(problems.random_walk(size, 0.9), start=0),
        )
        return lambda: td.run(key, learner, simulator, num_steps, num_seeds)[1]

    reward = problems.random_walk(size, 0.9).reward

    def step(carry, uniform):
        weights, here = carry
        after = size - 1 - abs(size - 1 - abs(here + jnp.where(uniform < 0.5, -1, 1)))
        return (
            weights.at[here].add(0.1 * (reward[here] + 0.9 * weights[after] - weights[here])),
            after,
        ), None

    def one(key):
        return lax.scan(step, (jnp.zeros(size), 0), jax.random.uniform(key, (num_steps,)))[0][0]

    plain, keys = jax.jit(jax.vmap(one)), jax.random.split(key, num_seeds)
    (seconds, compiling, found), (peer_seconds, _, peer_found) = (
        warm(ours(num_seeds)),
        warm(lambda: plain(keys)),
    )
    check("TD", np.asarray(found)[:8], on_cpu(lambda: ours(8)()), 1e-4)
    check("plain TD", np.asarray(peer_found).mean(axis=0), np.asarray(found).mean(axis=(0, 1)), 0.15)
    note = f"{num_seeds * num_steps / seconds:.2g} transitions a second"
    return Row("TD(0)", f"{num_seeds:,} seeds", "vmap of scan", peer_seconds, seconds, compiling, note)


def measure(quick: bool) -> Iterator[Row]:
    """A CPU rehearses it on smaller models."""
    rehearsal = jnp.zeros(()).device.platform == "cpu"
    for side in (100,) if rehearsal else (300, 1000):
        yield evaluation(side)
    for side in (60,) if rehearsal else (300,) if quick else (300, 1000):
        yield from gradient_and_control(side)
    for num_seeds in 512, 8192, 100_000:
        yield learning(num_seeds, 256 if rehearsal else 4096)
