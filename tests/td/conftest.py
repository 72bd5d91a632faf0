"""Plain NumPy forms of the algorithms, written from their equations, and data to run them on."""

from types import SimpleNamespace

import jax.numpy as jnp
import numpy as np
import pytest

from mgjax import td
from mgjax._jax.pytree import replaced


def steps_of(transitions, phi):
    fields = "observation", "reward", "discount", "next_observation", "done"
    for here, reward, discount, after, done in zip(
        *(np.asarray(getattr(transitions, name)) for name in fields), strict=True
    ):
        yield phi[here], float(reward), float(discount), phi[after], done


def products(interpolators, size):
    result = [np.eye(size)]
    for interpolator in interpolators:
        result.append(result[-1] @ interpolator)
    return result


def plain_td(transitions, phi, step_size, decay, replacing=False):
    theta, trace, history = np.zeros(phi.shape[1]), 0, []
    for t, (x, r, g, y, done) in enumerate(steps_of(transitions, phi)):
        trace = np.where(x != 0, x, trace) if replacing else trace + x
        theta = theta + step_size(t) * trace * (r + g * y @ theta - x @ theta)
        trace = trace * decay * g * (not done)
        history.append(theta)
    return np.array(history)


class LeastSquares:
    """Equations (3.4.38) to (3.4.42): LSPE if it has a step size, and otherwise LSTD."""

    def __init__(self, size, decay, delta, step_size=None):
        self.decay, self.delta, self.step_size = decay, delta, step_size
        self.a, self.gram = np.zeros((size, size)), delta * np.eye(size)
        self.b, self.trace, self.theta = np.zeros((3, size))

    def update(self, x, r, g, y, done):
        self.trace = self.trace + x
        self.a += np.outer(self.trace, x - g * y)
        self.b += self.trace * r
        self.gram += np.outer(x, x)
        self.trace = self.trace * self.decay * g * (not done)
        if self.step_size is None:
            self.theta = np.linalg.solve(self.a + self.delta * np.eye(len(x)), self.b)
        else:
            self.theta = self.theta + self.step_size * np.linalg.solve(
                self.gram, self.b - self.a @ self.theta
            )
        return self.theta


def plain_least_squares(transitions, phi, *options):
    solver = LeastSquares(phi.shape[1], *options)
    return np.array([solver.update(*step) for step in steps_of(transitions, phi)])


def plain_simultaneous(transitions, phi, interpolators, step_sizes, decay):
    """Algorithm 5.2."""
    blocks = products(interpolators, phi.shape[1])
    stack, sizes = np.hstack(blocks), [block.shape[1] for block in blocks]
    return plain_td(transitions, phi @ stack, lambda t: np.repeat(step_sizes(t), sizes), decay) @ stack.T


def plain_adaptive(transitions, phi, interpolators, decay, window=np.inf):
    blocks = products(interpolators, phi.shape[1])
    stack, sizes = np.hstack(blocks), [block.shape[1] for block in blocks]
    omega, trace, dutch, diagonal = np.zeros((4, stack.shape[1]))
    history, before, fade = [], omega, 0
    for t, (x, r, g, y, done) in enumerate(steps_of(transitions, phi @ stack)):
        trace = fade * trace + x
        leak = np.repeat([1, *[2] * (len(sizes) - 2), 1.5], sizes) * (1 - g)
        diagonal = diagonal + leak * abs(trace * x) + g / 2 * (1 + decay) * ((1 - decay * g) * trace - y) ** 2
        alpha = 1 / (0.1 + diagonal * min(1, window / (t + 1)))
        alpha = alpha / max(1, alpha @ x**2 / (1 - decay / 2))
        kept = fade * dutch / max(1, 2 * abs(fade * dutch @ x))
        dutch = kept + alpha * x * (1 - kept @ x)
        change = (r + g * y @ omega - x @ omega) * dutch + (omega - before) @ x * (dutch - alpha * x)
        before, omega, fade = omega, omega + change, decay * g * (not done)
        history.append(stack @ omega)
    return np.array(history)


def plain_v_cycles(transitions, phi, interpolators, step_size, decay, phase_steps, coarsest=None):
    """Algorithm 5.1 as printed: a recursion that interpolates each correction on the way up."""
    blocks, stream, history = products(interpolators, phi.shape[1]), steps_of(transitions, phi), []

    def iterate(level, theta, frozen):
        solver = (
            LeastSquares(len(theta), decay, *coarsest) if coarsest and level == len(interpolators) else None
        )
        trace = 0
        for _ in range(phase_steps):
            x, r, g, y, done = next(stream)
            residual, x, y = r - (x - g * y) @ frozen, x @ blocks[level], y @ blocks[level]
            trace = trace + x
            theta = theta + step_size * trace * (residual - (x - g * y) @ theta)
            theta = theta if solver is None else solver.update(x, residual, g, y, done)
            trace = trace * decay * g * (not done)
            history.append(frozen + blocks[level] @ theta)
        return theta

    def cycle(level, theta, frozen):
        theta = iterate(level, theta, frozen)
        if level == len(interpolators):
            return theta
        correction = cycle(level + 1, np.zeros(blocks[level + 1].shape[1]), frozen + blocks[level] @ theta)
        theta = theta + interpolators[level] @ correction
        return (
            iterate(level, theta, frozen) if level else theta
        )  # The next cycle's first phase serves level 0.

    theta = np.zeros(phi.shape[1])
    with pytest.raises(StopIteration):
        while True:
            theta = cycle(0, theta, np.zeros_like(theta))
    return np.array(history)


@pytest.fixture
def plain():
    return SimpleNamespace(
        td=plain_td,
        least_squares=plain_least_squares,
        simultaneous=plain_simultaneous,
        adaptive=plain_adaptive,
        v_cycles=plain_v_cycles,
        steps=steps_of,
        products=products,
    )


@pytest.fixture
def case(x64):
    """Random transitions that sometimes end, overlapping sparse features, and two coarse levels."""
    rng = np.random.default_rng(0)
    states, count = rng.integers(12, size=241), 240
    discounts = rng.uniform(0.5, 1, count) * (rng.random(count) > 0.05)
    transitions = td.Transition(
        states[:-1], rng.normal(size=count), discounts, states[1:], rng.random(count) < 0.05
    )
    actions = np.random.default_rng(1).integers(3, size=241)
    transitions = replaced(
        transitions, action=jnp.asarray(actions[:-1]), next_action=jnp.asarray(actions[1:])
    )
    phi = np.zeros((12, 8))
    for state, features in enumerate(phi):
        features[[state % 8, (3 * state + 1) % 8][: 1 + state % 3]] = rng.uniform(0.3, 1)
    first = np.kron(np.eye(4), [[1], [0.6]]) + np.kron(np.eye(4, k=1), [[0], [0.4]])
    return SimpleNamespace(transitions=transitions, phi=phi, interpolators=[first, rng.random((4, 2))])
