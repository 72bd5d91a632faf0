"""Four standard experiments, over many seeds: Baird's star, the 19-state walk, the cliff, and four rooms.

The first three are Figures 11.2 and 12.8, and Example 6.6, of Sutton and Barto (2018).
"""

from functools import partial
from pathlib import Path

import gymnasium
import jax
import matplotlib.pyplot as plt
import numpy as np

import mgjax as mg
from experiments.common import parse_arguments, save
from experiments.papers import q_untuned
from mgjax import plot, td

KEY = jax.random.key(0)


def baird(axis, num_seeds: int) -> dict[str, float]:
    """The target always moves to the last state, and the behaviour seldom does. Every value is 0."""
    moves = np.tile([[1 / 6] * 6 + [0], [0] * 6 + [1]], (7, 1, 1))
    star = td.simulator(mg.MDP(moves, np.zeros(7), 0.99), policy=[[6 / 7, 1 / 7]] * 7, target=[1] * 7)
    features, last = np.c_[np.diag([2] * 6 + [1]), [1] * 6 + [2]], {}
    for name, learner in {
        "TD": td.TD(features, 0.001),
        "TDC": td.TDC(features, 0.001, correction_step_size=0.01),
        "emphatic TD": td.EmphaticTD(features, 0.0001),
    }.items():
        start = learner.init([1, 1, 1, 1, 1, 1, 10, 1])
        history = td.run(KEY, learner, star, 20_000, num_seeds, 200, state=start, throw=False)[1]
        # Emphatic TD's updates have no finite variance here, so a few seeds would decide a mean.
        low, median, high = np.percentile(
            td.rms_error(history @ features.T, np.zeros(7)), [25, 50, 75], axis=0
        )
        axis.plot(steps := np.arange(1, 101) * 200, median, label=name)
        axis.fill_between(steps, low, high, alpha=0.25)
        last[name] = median[-1]
    axis.set(title="Baird's star", xlabel="steps", ylabel="RMS error: median and quartiles", yscale="log")
    return last


def walk(axis, num_seeds: int) -> dict[float, float]:
    """Leaving on the left pays -1, and on the right 1. The whole sweep is one program."""

    def outcomes(state, action, params):
        after = state + np.array([-1, 1])
        return after, 0.5, (after == 19) * 1.0 - (after < 0), (after < 0) | (after == 19)

    chain = mg.MDP.from_function(outcomes, mg.Lattice(19), 1, 1).under(np.zeros(19))
    simulator, error = td.simulator(chain, start=9), partial(td.rms_error, target=mg.evaluate(chain).value)

    def mean_error(step_size, decay):
        learner = td.TrueOnlineTD(td.tabular(19), step_size, decay)
        return td.run_episodes(KEY, learner, simulator, 10, num_seeds, record=error).weights.mean(axis=1)

    step_sizes, decays = np.linspace(0, 1, 21), np.array([0, 0.4, 0.8, 0.9, 0.95, 1])
    errors = jax.jit(jax.vmap(jax.vmap(mean_error, (0, None)), (None, 0)))(step_sizes, decays)
    for decay, curves in zip(decays, errors, strict=True):
        plot.curves(step_sizes, curves.T, axis, label=f"λ = {decay:g}")
    axis.set(title="True online TD(λ) on 19 states", xlabel="step size", ylabel="RMS error over 10 episodes")
    axis.set_ylim(0.22, 0.56)
    return dict(zip(decays.tolist(), errors.mean(axis=2).min(axis=1).tolist(), strict=True))


def cliff(axis, num_seeds: int) -> dict[str, float]:
    simulator = td.simulator(mg.MDP.from_gymnasium(gymnasium.make("CliffWalking-v1"), 1), start=36)
    last = {}
    for name, learner in {"Sarsa": td.Sarsa, "Q-learning": td.QLearning}.items():
        returns = td.run_episodes(KEY, learner(td.tabular(48), 4, 0.5), simulator, 500, num_seeds).returns
        plot.curves(np.arange(1, 501), returns, axis, label=name)
        last[name] = float(returns[:, -100:].mean())
    axis.set(title="The cliff", xlabel="episodes", ylabel="sum of rewards", ylim=(-100, -10))
    return last


def rooms(axis, num_seeds: int) -> list[str]:
    """Q(λ) has the best setting that `experiments.papers` finds."""
    row, curves = q_untuned.compare("four rooms, 33 × 33", num_seeds, [(0.3, 0.8)])
    q_untuned.draw(axis, "Q-learning in four rooms", curves)
    return row


def main(output: Path, quick: bool) -> None:
    figure, axes = plt.subplots(2, 2, figsize=(10, 7), layout="constrained")
    for axis, (draw, num_seeds) in zip(
        axes.flat, [(baird, 200), (walk, 200), (cliff, 500), (rooms, 16)], strict=True
    ):
        print(draw.__name__, draw(axis, max(2, num_seeds // 20) if quick else num_seeds))
        axis.legend()
    save(figure, output, "learning_with_actions")


if __name__ == "__main__":
    arguments = parse_arguments(__doc__)
    main(arguments.output, arguments.quick)
