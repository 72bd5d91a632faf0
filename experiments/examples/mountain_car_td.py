"""Multigrid TD with tile coding on gymnax's MountainCar, checked against Monte-Carlo returns.

The policy pushes along the velocity, and acts at random one time in five. No step size is chosen.
"""

from pathlib import Path

import gymnax
import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np

from experiments.common import parse_arguments, save
from mgjax import plot, td

DISCOUNT = 0.99


def policy(key, observation):
    explore, choice = jax.random.split(key)
    push = jnp.where(observation[1] >= 0, 2, 0)
    return jnp.where(jax.random.uniform(explore) < 0.2, jax.random.randint(choice, (), 0, 3), push)


def monte_carlo(key, env, params, observation, num_rollouts, horizon=600):
    """The mean discounted return from one observation, with no time limit."""
    params = params.replace(max_steps_in_episode=2 * horizon)

    def step(carry, key):
        observation, state, weight = carry
        action = policy(jax.random.fold_in(key, 1), observation)
        observation, state, reward, terminated, *_ = env.step(key, state, action, params)
        return (observation, state, weight * DISCOUNT * ~terminated), weight * reward

    state = env.reset(key, params)[1].replace(position=observation[0], velocity=observation[1])
    keys = jax.random.split(key, (num_rollouts, horizon))
    return jax.vmap(lambda keys: jax.lax.scan(step, (observation, state, 1.0), keys)[1].sum())(keys).mean()


def main(output: Path, quick: bool) -> float:
    """Returns multigrid TD's last RMS error against the returns, relative to their size."""
    num_seeds, num_steps, num_probes = (2, 60_000, 50) if quick else (1000, 20_000, 200)
    env, params = gymnax.make("MountainCar-v0")
    simulator = td.gymnax_simulator(env, policy, DISCOUNT, params)
    features = td.tile_coding([-1.2, -0.07], [0.6, 0.07], tiles=8, num_tilings=8)
    learners = {
        "multigrid TD, untuned": td.SimultaneousMultigridTD(features, td.grid_interpolators(features))
    }
    learners |= {f"TD(0), step {step}/8": td.TD(features, step / 8) for step in (() if quick else (0.1, 0.5))}

    probes = td.sample(jax.random.key(1), simulator, 37 * num_probes).observation[::37]
    returns = jax.jit(jax.vmap(lambda key, probe: monte_carlo(key, env, params, probe, 100)))(
        jax.random.split(jax.random.key(2), num_probes), probes
    )

    figure, (left, right) = plt.subplots(1, 2, figsize=(9, 3.6), layout="constrained")
    steps, finals = np.arange(1, 21) * num_steps // 20, []
    for name, learner in learners.items():
        _, values = td.run(
            jax.random.key(0),
            learner,
            simulator,
            num_steps,
            num_seeds,
            steps[0],
            record=lambda weights: features.values(weights, probes),
        )
        errors = td.rms_error(values, returns)
        plot.curves(steps, errors, left, label=name)
        mean = errors.mean(axis=0)
        print(f"{name}: RMS error {mean[-1]:.2f} after {num_steps:,} steps, over {num_seeds:,} seeds")
        finals.append((mean[-1], values[:, -1].mean(axis=0)))
    left.set(xlabel="steps", ylabel="RMS error against the returns", yscale="log")
    left.legend()
    right.plot(returns, finals[0][1], ".")
    right.axline((-30, -30), slope=1, color="black", linewidth=0.7)
    right.set(xlabel="Monte-Carlo return", ylabel="multigrid TD, mean over seeds")
    save(figure, output, "mountain_car_td")
    return float(finals[0][0] / td.rms_error(0 * returns, returns))


if __name__ == "__main__":
    arguments = parse_arguments(__doc__)
    main(arguments.output, arguments.quick)
