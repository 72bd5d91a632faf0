"""Exact softmax policy gradient with Adam on a large maze. The whole run is one compiled `lax.scan`."""

import time
from pathlib import Path

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax

import mgjax as mg
from experiments.common import parse_arguments, save
from mgjax import plot, problems


def main(output: Path, quick: bool) -> dict[str, np.ndarray]:
    side, num_steps = (20, 40) if quick else (300, 200)
    maze = problems.slippery_maze(side)
    logits = jnp.zeros(maze.reward.shape)
    hierarchy = mg.build_hierarchy(maze.under(jax.nn.softmax(logits)))
    # Far from a goal the gradient is tiny, and Adam's default epsilon would swamp it.
    optimiser = optax.adam(0.1, eps=1e-12)

    def loss(logits: jax.Array, maze: mg.MDP, hierarchy: mg.Hierarchy) -> tuple[jax.Array, mg.Solution]:
        solution = mg.evaluate(maze.under(jax.nn.softmax(logits)), hierarchy)
        return -solution.value.mean(), solution

    @jax.jit
    def train(logits: jax.Array, maze: mg.MDP, hierarchy: mg.Hierarchy):
        def step(carry, _):
            logits, state = carry
            gradient, solution = jax.grad(loss, has_aux=True)(logits, maze, hierarchy)
            updates, state = optimiser.update(gradient, state)
            return (optax.apply_updates(logits, updates), state), (solution.value.mean(), solution.num_cycles)

        (logits, _), history = jax.lax.scan(step, (logits, optimiser.init(logits)), length=num_steps)
        return logits, *history

    start = time.perf_counter()
    logits, returns, cycles = jax.block_until_ready(train(logits, maze, hierarchy))
    print(f"{num_steps} steps, {side**2:,} states: {time.perf_counter() - start:.0f} s with compilation")
    chain = maze.under(jax.nn.softmax(logits))
    fresh, best = mg.evaluate(chain), mg.policy_iteration(maze).value.mean()
    print(f"mean value: {returns[0]:.3f} at first, {fresh.value.mean():.3f} at last, {best:.3f} at best")
    print(f"cycles: {cycles.max()} at most, {cycles[-1]} at last, {fresh.num_cycles} with a fresh hierarchy")

    figure, (left, middle, right) = plt.subplots(1, 3, figsize=(12, 3.4), layout="constrained")
    left.plot(returns, label="policy gradient")
    left.axhline(best, color="gray", linestyle="--", label="optimal")
    left.set(xlabel="Adam step", ylabel="mean value")
    left.legend()
    middle.plot(cycles)
    middle.set(xlabel="Adam step", ylabel="cycles with the first hierarchy", ylim=0)
    plot.values(mg.Lattice((side, side)), fresh.value, right, label="final value")
    save(figure, output, "policy_gradient")
    return {"returns": returns, "best": best}


if __name__ == "__main__":
    arguments = parse_arguments(__doc__)
    main(arguments.output, arguments.quick)
