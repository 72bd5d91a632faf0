"""Maximum-entropy inverse RL: find a reward whose soft-optimal policy matches a demonstrator's."""

from pathlib import Path

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax

import mgjax as mg
from experiments.common import parse_arguments, save
from mgjax import plot, problems

TEMPERATURE = 1.0


def recover(output: Path, side: int, num_steps: int) -> dict[str, float]:
    maze = problems.slippery_maze(side, 0.95, wall_fraction=0.1)
    row, column = np.array(np.divmod(np.arange(side**2), side)) / side
    true_reward = np.exp(-30 * ((row - 0.25) ** 2 + (column - 0.7) ** 2)) - np.exp(
        -30 * ((row - 0.7) ** 2 + (column - 0.3) ** 2)
    )
    hierarchy = mg.build_hierarchy(maze.under(np.full(maze.reward.shape, 0.25)))

    def soft_policy(reward: jax.Array) -> jax.Array:
        return mg.policy_iteration(
            maze.replace(reward=reward), hierarchy, temperature=TEMPERATURE, rtol=1e-10
        ).policy

    demonstrator = soft_policy(true_reward)

    def loss(reward: jax.Array) -> jax.Array:
        """The divergence from the demonstrator, which is its negative log-likelihood up to a constant."""
        return (demonstrator * jnp.log(demonstrator / soft_policy(reward))).sum(axis=1).mean()

    optimiser, loss_and_gradient = (
        optax.adam(optax.cosine_decay_schedule(0.05, num_steps)),
        jax.jit(jax.value_and_grad(loss)),
    )
    reward = jnp.zeros(side**2)
    direction = np.random.default_rng(0).normal(size=side**2)
    exact = loss_and_gradient(reward)[1] @ direction
    estimate = (
        loss_and_gradient(reward + 1e-4 * direction)[0] - loss_and_gradient(reward - 1e-4 * direction)[0]
    ) / 2e-4
    print(f"slope along a random direction: {exact:.8f}, and by finite differences {estimate:.8f}")

    state, losses = optimiser.init(reward), []
    for _ in range(num_steps):
        value, gradient = loss_and_gradient(reward)
        updates, state = optimiser.update(gradient, state)
        reward = optax.apply_updates(reward, updates)
        losses.append(float(value))
    mismatch = float(abs(soft_policy(reward) - demonstrator).max())
    print(f"divergence {losses[0]:.1e}, then {losses[-1]:.1e}; largest error in a probability {mismatch:.1e}")

    figure, panels = plt.subplots(1, 3, figsize=(12, 3.4), layout="constrained")
    # A constant added to the reward does not change the policy.
    for panel, title, shown in zip(
        panels, ("true reward", "recovered reward"), (true_reward, reward), strict=False
    ):
        plot.values(
            mg.Lattice((side, side)), shown - shown.mean(), panel, label="", cmap="RdBu_r", vmin=-1, vmax=1
        )
        panel.set_title(title)
    panels[2].semilogy(losses)
    panels[2].set(xlabel="Adam step", ylabel="divergence from the demonstrator")
    save(figure, output, "inverse_rl")
    return {"slope": float(exact), "finite difference": float(estimate), "mismatch": mismatch}


def main(output: Path, quick: bool) -> dict[str, float]:
    with jax.enable_x64(True):  # for the finite differences
        return recover(output, 8 if quick else 32, 400 if quick else 1500)


if __name__ == "__main__":
    arguments = parse_arguments(__doc__)
    main(arguments.output, arguments.quick)
