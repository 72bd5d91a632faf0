"""Average reward, stationary distributions and finite horizons, beside their peers, with all compilation."""

import time
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse as sp
from jax.scipy.stats import binom, poisson
from scipy.sparse.csgraph import connected_components
from scipy.sparse.linalg import eigs, splu

import mgjax as mg
from experiments.benchmarks.models import Family
from experiments.benchmarks.planning import first_answer
from experiments.benchmarks.timing import RTOL, Row, in_process, once
from mgjax import problems

BALANCERS = ("splu", "power iteration", "eigs")


def access_control(servers: int = 10) -> mg.MDP:
    """Example 10.2 of Sutton & Barto (2018). Accept a customer, or keep a server for a better one."""

    def decide(state: Any, accepts: Any, _: Any) -> Any:
        pays = jnp.where(state[0] >= accepts, accepts * 2.0 ** state[1], -np.inf)
        return state.at[0].add(-accepts), 1.0, pays, False

    def wait(state: Any, _: Any) -> Any:
        freed, priority = np.divmod(np.arange(4 * (servers + 1)), 4)
        chances = jnp.where(freed + state[0] <= servers, binom.pmf(freed, servers - state[0], 0.06) / 4, 0)
        return jnp.stack([state[0] + freed, priority], axis=1), chances, 0.0, False

    return mg.MDP.from_function(decide, mg.Lattice((servers + 1, 4)), 2, 1, then=wait)


def stock(capacity: int = 20) -> mg.MDP:
    """Order at a fixed and a unit cost. Demand is Poisson, and what cannot be met is lost."""

    def order(state: Any, amount: Any, _: Any) -> Any:
        return (
            state + amount,
            1.0,
            jnp.where(state + amount > capacity, -np.inf, -4.0 * (amount > 0) - amount),
            False,
        )

    def sell(state: Any, _: Any) -> Any:
        chances, sold = poisson.pmf(np.arange(capacity), 3.0), jnp.minimum(np.arange(capacity), state)
        return state - sold, chances / chances.sum(), 3.0 * sold - 0.2 * (state - sold), False

    return mg.MDP.from_function(order, mg.Lattice(capacity + 1), capacity + 1, 1, then=sell)


def _relative_value_iteration(side: int, bound: float, arrival: float = 0.245) -> Iterator[Any]:
    """`two_queues` by its stencil, until the span of Th - h proves the gain within `bound`."""
    jax.config.update("jax_enable_x64", True)
    lengths = np.arange(side)
    cost = (lengths[:, None] / side) ** 2 + 2 * (lengths / side) ** 2

    def sweep(state: Any) -> Any:
        bias = jnp.pad(state[0], 1, mode="edge")
        served = jnp.maximum(bias[:-2, 1:-1], bias[1:-1, :-2])
        new = arrival * (bias[2:, 1:-1] + bias[1:-1, 2:]) + (1 - 2 * arrival) * served - cost
        return new - new[0, 0], (new - state[0]).min(), (new - state[0]).max()

    def unproved(state: Any) -> Any:
        return state[2] - state[1] > 2 * bound

    jax.devices()
    yield
    seconds, (_, low, high) = once(lambda: jax.lax.while_loop(unproved, sweep, (0 * cost, -np.inf, np.inf)))
    yield seconds, float(low), float(high)


def average_control(side: int) -> Iterator[Row]:
    mdp = problems.two_queues(side)
    arrays = mdp.to_scipy(), np.asarray(mdp.reward), 1
    seconds, best = once(lambda: mg.optimise_average(mg.MDP(*arrays)))
    peer = "relative value iteration, stopped", 30 * seconds
    for peer_seconds, low, high in in_process(
        _relative_value_iteration, side, float(best.gain_bound), limit=peer[1]
    ):
        assert low - best.gain_bound <= best.gain[0] <= high + best.gain_bound
        peer = "relative value iteration", peer_seconds
    yield Row("optimise_average", f"two_queues, {side**2:,} states", *peer, seconds, note=str(best.method))


def _balance(peer: str, transition: sp.csr_array, expected: np.ndarray) -> Iterator[Any]:
    """Power iteration is told when it is right, at no cost. The others are checked afterwards."""
    yield
    start, size, checking = time.perf_counter(), expected.size, 0.0
    if peer == "splu":
        # The likeliest state is given to it, since a rare one would make the system overflow.
        others, pin = np.arange(size) != expected.argmax(), expected.argmax()
        matrix = sp.csc_array((sp.eye_array(size) - transition).tocsr()[others][:, others].T)
        factors = splu(matrix, "MMD_AT_PLUS_A", 0, options={"SymmetricMode": True})
        shares = np.insert(factors.solve(transition[[pin]].toarray()[0, others]), pin, 1)
    elif peer == "eigs":
        shares = eigs(transition.T, 1, which="LR", v0=np.ones(size), tol=1e-10)[1][:, 0].real
    else:
        shares, reverse, error = np.full(size, 1 / size), transition.T.tocsr(), np.inf
        while error > RTOL:
            for _ in range(5):
                shares = 0.1 * shares + 0.9 * (reverse @ shares)  # lazy, since the chain may be periodic
            before = time.perf_counter()
            error = abs(shares - expected).sum()
            checking += time.perf_counter() - before
    seconds = time.perf_counter() - start - checking
    if abs(shares / shares.sum() - expected).sum() <= 3 * RTOL:
        yield seconds


def stationary(families: dict[str, Family], size: int) -> Iterator[Row]:
    """Of those chains that are irreducible and never end."""
    for name, family in families.items():
        transition, reward, _ = family(size)
        if (
            abs(transition.sum(axis=1) - 1).max() > 1e-9
            or connected_components(transition, connection="strong")[0] > 1
        ):
            continue
        seconds, solution = first_answer(
            lambda arrays=(transition, reward, 1): mg.stationary_distribution(mg.MRP(*arrays))
        )
        best = f"none within {4 * seconds:.3g} s", 4 * seconds
        for peer in BALANCERS:
            for own in in_process(
                _balance, peer, transition, np.asarray(solution.value, float), limit=1.2 * best[1]
            ):
                best = min(best, (peer, own), key=lambda entry: entry[1])
        yield Row(f"stationary_distribution, {size:,} states", name, *best, seconds, note=solution.method)


def _induce_by_quantecon(
    transition: sp.csr_array, reward: np.ndarray, discount: float, num_steps: int
) -> Iterator[Any]:
    from quantecon.markov import DiscreteDP, backward_induction

    def solve(count: int) -> np.ndarray:
        pairs = np.divmod(np.arange(reward.size), reward.shape[1])
        return backward_induction(
            DiscreteDP(reward.ravel(), sp.csr_matrix(transition), discount, *pairs), count
        )[0][0]

    solve(1)  # Its compilation is not timed.
    yield
    yield first_answer(lambda: solve(num_steps))


def finite_horizon(families: dict[str, Family], size: int, num_steps: int = 100) -> Iterator[Row]:
    for name, family in families.items():
        arrays = family(size)
        seconds, result = first_answer(
            lambda arrays=arrays: mg.backward_induction(mg.MDP(*arrays, substochastic=True), num_steps)
        )
        ((peer, expected),) = in_process(_induce_by_quantecon, *arrays, num_steps)
        np.testing.assert_allclose(result.value[0], expected, atol=RTOL * abs(expected).max())
        yield Row(f"backward_induction, {num_steps} steps, {size:,} states", name, "quantecon", peer, seconds)
