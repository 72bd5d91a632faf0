"""Many small dense models under `vmap`, beside hand-written JAX in float32 that proves nothing."""

from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np

import mgjax as mg
from experiments.benchmarks.timing import Row, warm

DISCOUNT, NUM_ACTIONS = 0.99, 4


def _howard(table: jax.Array, reward: jax.Array) -> jax.Array:
    states = jnp.arange(len(reward))

    def improve(state: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        policy = state[0]
        value = jnp.linalg.solve(
            jnp.eye(states.size) - DISCOUNT * table[states, policy], reward[states, policy]
        )
        return (reward + DISCOUNT * table @ value).argmax(axis=1), policy, value

    start = reward.argmax(axis=1), -jnp.ones_like(states), jnp.zeros(states.size)
    return jax.lax.while_loop(lambda state: (state[0] != state[1]).any(), improve, start)[2]


def _plain_return(logits: jax.Array, table: jax.Array, reward: jax.Array) -> jax.Array:
    policy = jax.nn.softmax(logits)
    matrix = jnp.eye(len(reward)) - DISCOUNT * jnp.einsum("sa,sat->st", policy, table)
    return jnp.linalg.solve(matrix, (policy * reward).sum(axis=1)).mean()


def _our_optimum(table: jax.Array, reward: jax.Array) -> jax.Array:
    return mg.policy_iteration(mg.MDP(table, reward, DISCOUNT)).value


def _our_return(logits: jax.Array, table: jax.Array, reward: jax.Array) -> jax.Array:
    return mg.evaluate(mg.MDP(table, reward, DISCOUNT).under(jax.nn.softmax(logits))).value.mean()


def measure(count: int, size: int) -> Iterator[Row]:
    rng, shape = np.random.default_rng(0), (count, size, NUM_ACTIONS)
    logits, reward = jnp.asarray(rng.normal(size=(2, *shape)), float)
    table = jnp.asarray(rng.dirichlet(np.full(size, 2 / size), shape), float)
    jobs = {
        "control": (_howard, _our_optimum, (table, reward)),
        "gradient": (jax.grad(_plain_return), jax.grad(_our_return), (logits, table, reward)),
    }
    for name, (*functions, arguments) in jobs.items():
        programs = [jax.jit(jax.vmap(function)) for function in functions]
        (theirs, _, expected), (ours, compiling, result) = (
            warm(lambda p=program, given=arguments: p(*given), 5) for program in programs
        )
        assert abs(result - expected).max() <= 1e-3 * abs(expected).max()
        yield Row(
            "small models under vmap",
            f"{name}, {count:,} of {size} states",
            "hand-written JAX",
            theirs,
            ours,
            compiling,
        )
