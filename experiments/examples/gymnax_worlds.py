"""Five of gymnax's environments, each solved from its own step function and then played for real."""

from functools import partial
from pathlib import Path

import gymnax
import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np

import mgjax as mg
from experiments.common import parse_arguments, save
from mgjax import plot

DISCOUNT, HORIZON = 0.98, 500


def worlds(side: int) -> dict[str, dict]:
    """What `from_gymnax` needs for each, beyond the environment and the discount."""
    return {
        "Catch-bsuite": {},
        "DeepSea-bsuite": {},
        "FourRooms-misc": {"num_samples": 1000},
        "MountainCar-v0": {"space": mg.Grid([-1.2, -0.07], [0.6, 0.07], (side, side))},
        "Pendulum-v1": {"space": mg.Grid([-np.pi, -8], [np.pi, 8], (side, side), periodic=[0])},
    }


def play(key, env, params, mdp, best):
    """The value computed for one episode's first state, and the discounted return that it then earns."""

    def step(carry, key):
        state, weight = carry
        action = mdp.actions[best.policy[mdp.space.index(state)]]
        _, state, reward, terminated, _ = env.step_env(key, state, action, params)
        return (state, weight * DISCOUNT * (1 - terminated)), weight * reward

    keys = jax.random.split(key, HORIZON + 1)
    start = env.reset(keys[0], params)[1]
    rewards = jax.lax.scan(step, (start, jnp.ones(())), keys[1:])[1]
    return mdp.space.interpolate(best.value, start), rewards.sum()


def main(output: Path, quick: bool) -> dict[str, tuple[float, float]]:
    """Returns each world's mean value and mean return."""
    figure, panels = plt.subplots(2, 3, figsize=(13, 7), layout="constrained")
    means, rows = {}, iter(panels)
    for name, options in worlds(151 if quick else 401).items():
        env, params = gymnax.make(name)
        mdp = mg.MDP.from_gymnax(env, DISCOUNT, params, **options)
        best = mg.policy_iteration(mdp)
        episodes = jax.jit(jax.vmap(partial(play, env=env, params=params, mdp=mdp, best=best)))
        values, returns = episodes(jax.random.split(jax.random.key(0), 1000))
        means[name] = float(values.mean()), float(returns.mean())
        print(f"{name}: {mdp.num_states:,} states, value {means[name][0]:.4g}, return {means[name][1]:.4g}")
        if "space" in options:
            left, middle, right = next(rows)
            across, up = (
                ("position", "velocity") if name.startswith("Mountain") else ("angle", "angular velocity")
            )
            plot.values(mdp.space, best.value, left).set(title=f"{name}: value", xlabel=across, ylabel=up)
            names = np.ravel(mdp.actions)
            plot.policy(mdp.space, best.policy, middle, names=names).set(title="policy", xlabel=across)
            right.plot(values, returns, ".", markersize=3)
            right.axline((float(values[0]),) * 2, slope=1, color="black", linewidth=0.7)
            right.set(title="1,000 real episodes", xlabel="value computed", ylabel="return earned")
    figure.supxlabel(
        "Value computed / mean return earned.   "
        + "   ".join(
            f"{name.split('-')[0]}: {value:.4g} / {earned:.4g}" for name, (value, earned) in means.items()
        ),
        fontsize="medium",
    )
    save(figure, output, "gymnax_worlds")
    return means


if __name__ == "__main__":
    arguments = parse_arguments(__doc__)
    main(arguments.output, arguments.quick)
