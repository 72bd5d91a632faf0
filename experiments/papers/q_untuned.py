"""Q-learning on algebraic levels with no tuning, against Watkins's Q(λ) at its best setting.

Both explore with ε = 0.1. The measure is the number of samples until the greedy policy's mean value, averaged
over seeds, is within 25% of the optimum. Episodes begin uniformly and are cut at 500 steps.
"""

from collections.abc import Callable
from importlib.util import find_spec
from itertools import product
from pathlib import Path
from typing import NamedTuple

import gymnasium
import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
from gymnasium.envs.toy_text.frozen_lake import generate_random_map

import mgjax as mg
from experiments.common import markdown_table, save
from mgjax import plot, problems, td

TARGET = 0.25
NUM_RECORDS = 40
STEP_SIZES, DECAYS = (0.1, 0.3, 0.6), (0.5, 0.8, 0.95)


class World(NamedTuple):
    features: td.Features
    num_actions: int
    interpolators: tuple
    simulator: object
    loss: Callable  # of a learner and its weights: the share of the optimum that its greedy policy misses
    num_active: int = 1


def tabular(mdp: mg.MDP) -> World:
    size, count = mdp.num_states, mdp.num_actions
    optimum = float(mg.policy_iteration(mdp).value.mean())

    def loss(learner, weights):
        policy = np.reshape(weights, (size, count)).argmax(axis=1)
        return (optimum - np.mean(np.asarray(mg.evaluate(mdp.under(policy), state_rtol=None).value))) / abs(
            optimum
        )

    levels = td.build_interpolators(mdp.under(np.full((size, count), 1 / count)))
    return World(td.tabular(size), count, levels, td.simulator(mdp, max_episode_steps=500), loss)


def toy_text(name: str, **options) -> World:
    return tabular(mg.MDP.from_gymnasium(gymnasium.make(name, **options), 0.99))


def mountain_car() -> World:
    """Here episodes begin in the valley, and the loss is in the number of steps to the goal."""
    import gymnax

    env, params = gymnax.make("MountainCar-v0")
    params, box = params.replace(max_steps_in_episode=500), ([-1.2, -0.07], [0.6, 0.07])
    tiles, keys = td.tile_coding(*box), jax.random.split(jax.random.key(1), 16)
    model = mg.MDP.from_gymnax(env, 0.9999, space=mg.Grid(*box, (301, 301)))
    starts = jax.vmap(env.reset)(keys)[0]
    optimum = -float(model.space.interpolate(mg.policy_iteration(model).value, starts).mean())

    @jax.jit
    def loss(learner, weights):
        def greedy(key, observation):
            return learner.action_values(weights, observation).argmax()

        drawn = td.sample(keys[0], td.gymnax_simulator(env, greedy, 1, params), 500, len(keys))
        return jnp.mean(drawn.done.argmax(axis=1) + 1) / optimum - 1

    return World(
        tiles, 3, td.grid_interpolators(tiles), td.gymnax_simulator(env, None, 0.999, params), loss, 8
    )


# Each world, and the samples that the untuned learner and Q(λ) are given. The first three shaped the rule.
WORLDS = {
    "open grid, 32 × 32": (lambda: tabular(problems.slippery_rooms(32, walls=False)), 80_000, 480_000),
    "four rooms, 33 × 33": (lambda: tabular(problems.slippery_rooms(33)), 80_000, 480_000),
    "four rooms, 65 × 65": (lambda: tabular(problems.slippery_rooms(65)), 320_000, 2_560_000),
    "FrozenLake, 20 × 20": (
        lambda: toy_text("FrozenLake-v1", desc=generate_random_map(20, 0.93, seed=0)),
        2_000_000,
        2_000_000,
    ),
    "maze with three rewards": (lambda: tabular(problems.slippery_maze(24, 0.99)), 1_200_000, 1_200_000),
    "Taxi": (lambda: toy_text("Taxi-v4"), 200_000, 200_000),
    "MountainCar, tiles": (mountain_car, 100_000, 100_000),
}


def losses(world: World, learner: td.Learner, num_steps: int, num_seeds: int) -> np.ndarray:
    """[seeds, records]. A seed that has diverged has an infinite loss."""
    job = jax.random.key(0), learner, world.simulator, num_steps, num_seeds, num_steps // NUM_RECORDS
    history = np.asarray(td.run(*job, throw=False)[1])
    return np.array(
        [[world.loss(learner, own) if np.isfinite(own).all() else np.inf for own in seed] for seed in history]
    )


def records_needed(curves: np.ndarray) -> int:
    """One more than there are, if the target is never met."""
    return int(np.argmax(np.r_[curves.mean(axis=0), 0] <= TARGET)) + 1


def compare(name: str, num_seeds: int = 8, settings=None) -> tuple[list[str], dict]:
    """One row of the table, and each learner's samples and losses. Q(λ) is tuned on two of the seeds."""
    make, own_steps, tuned_steps = WORLDS[name]
    world = make()

    def traced(step_size, decay):
        options = {"trace_decay": decay, "replacing": True}
        return td.QLearning(world.features, world.num_actions, step_size / world.num_active, **options)

    def score(setting):
        curves = losses(world, traced(*setting), tuned_steps, 2)
        return records_needed(curves), curves[:, -NUM_RECORDS // 4 :].mean()

    settings = settings or list(product(STEP_SIZES, DECAYS))
    best = settings[0] if len(settings) == 1 else min(settings, key=score)
    untuned = td.QLearning(world.features, world.num_actions, interpolators=world.interpolators)
    row, results = [name], {}
    for label, learner, steps in (
        ("levels, untuned", untuned, own_steps),
        ("Q(λ), tuned", traced(*best), tuned_steps),
    ):
        curves = losses(world, learner, steps, num_seeds)
        results[label] = np.arange(1, NUM_RECORDS + 1) * steps / NUM_RECORDS, curves
        count = records_needed(curves)
        row.append(
            f"{count * steps / NUM_RECORDS / 1000:g}" if count <= NUM_RECORDS else f"over {steps / 1000:g}"
        )
        row.append(f"{curves[:, -1].mean():.0%}")
    return [*row, "{}, {}".format(*best)], results


def draw(axis, name: str, results: dict) -> None:
    for label, (samples, curves) in results.items():
        plot.curves(samples, curves, axis, label=label)
    axis.axhline(TARGET, color="black", linestyle=":")
    axis.set(title=name, xlabel="samples", ylabel="loss of the greedy policy", xscale="log", yscale="log")
    axis.set_ylim(bottom=0.01)


def summarise(results: list, output: Path) -> str:
    figure, axes = plt.subplots(2, 4, figsize=(13, 6), layout="constrained")
    for axis, (row, curves) in zip(axes.flat, results, strict=False):
        draw(axis, row[0], curves)
    for axis in axes.flat[len(results) :]:
        axis.axis("off")
    axes[-1, -1].legend(*axes[0, 0].get_legend_handles_labels(), loc="center")
    save(figure, output, "untuned_q_learning")
    header = ["thousands of samples", "levels", "last loss", "Q(λ), tuned", "last loss", "its α, λ"]
    return markdown_table(header, [row for row, _ in results])


def reproduce(output: Path, quick: bool) -> str:
    if quick:
        return summarise([compare("Taxi", 2, [(0.6, 0.5)])], output)
    return summarise([compare(name) for name in WORLDS if "Car" not in name or find_spec("gymnax")], output)
