"""Models from functions, each timed in a new process, from the function to the answer."""

import math
import resource
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import mgjax as mg
from experiments.benchmarks.timing import RTOL, Row, in_process, once

INCOMES, CHOICES = 10, 51
# The options of each of mdpax's problems, and its discount: 1 stands for average reward.
# Mirjalili's is smaller than its default, so that mdpax finishes it.
INVENTORIES = {
    "De Moor": ({"max_useful_life": 4}, 0.99),
    "Mirjalili": ({"max_order_quantity": 8, "max_demand": 8}, 0.95),
    "Hendrix": ({}, 1),
}


def _incomes(count: int = INCOMES) -> tuple[np.ndarray, np.ndarray]:
    """Levels of income, and the chance of each after each."""
    logarithms = np.linspace(-0.7, 0.7, count)
    odds = np.exp(-0.5 * ((logarithms - 0.9 * logarithms[:, None]) / 0.15) ** 2)
    return np.exp(logarithms), odds / odds.sum(axis=1, keepdims=True)


def _utility(wealth: Any, income: Any, saved: Any, size: int) -> Any:
    """Wealth is counted in cells, of which the largest choice saves or spends half a mean income."""
    consumed = income + (1.01 * wealth - saved) * (1 / CHOICES) * min(1, 10_000 / size)
    return jnp.where((consumed > 0) & (saved >= 0) & (saved < size), -1 / consumed, -np.inf)


def savings(num_states: int, discount: float, incomes: int = INCOMES) -> mg.MDP:
    """Choose next period's wealth, within 25 cells of today's. Then income changes."""
    size = num_states // incomes

    def choose(state: Any, action: Any, params: Any) -> Any:
        saved = state[0] + action - CHOICES // 2
        return jnp.stack([saved, state[1]]), 1.0, _utility(state[0], params[0][state[1]], saved, size), False

    def shock(state: Any, params: Any) -> Any:
        return (
            jnp.stack([jnp.full(incomes, state[0]), jnp.arange(incomes)], axis=1),
            params[1][state[1]],
            0.0,
            False,
        )

    return mg.MDP.from_function(
        choose, mg.Lattice((size, incomes)), CHOICES, discount, _incomes(incomes), shock
    )


def savings_by_hand(num_states: int, discount: float) -> jax.Array:
    """Optimistic policy iteration with 50 sweeps, until the residual proves `RTOL`. That needs float64."""
    size, (income, chances) = num_states // INCOMES, _incomes()
    wealth, level = np.arange(size)[:, None, None], np.arange(INCOMES)[:, None]

    @jax.jit
    def improve(value: jax.Array) -> tuple[jax.Array, jax.Array]:
        saved = jnp.asarray(wealth) + jnp.arange(CHOICES) - CHOICES // 2
        quality = (
            _utility(wealth, income[:, None], saved, size) + discount * (value @ chances.T)[saved, level]
        )
        best = jnp.take_along_axis(saved, quality.argmax(axis=2, keepdims=True), axis=2)
        paid = _utility(wealth, income[:, None], best, size)

        def sweep(_: Any, old: jax.Array) -> jax.Array:
            return (paid + discount * (old @ chances.T)[best, level])[..., 0]

        new = sweep(0, value)
        return jax.lax.fori_loop(0, 49, sweep, new), abs(new - value).max() > RTOL * (1 - discount) * abs(
            new
        ).max()

    value, unproved = np.zeros((size, INCOMES)), True
    while unproved:
        value, unproved = improve(value)
    return value.ravel()


def inventory(name: str) -> tuple[Any, float]:
    from mdpax.problems.perishable_inventory import (
        de_moor_single_product,
        hendrix_two_product,
        mirjalili_platelet,
    )

    problems = {
        "De Moor": de_moor_single_product.DeMoorSingleProductPerishable,
        "Hendrix": hendrix_two_product.HendrixTwoProductPerishable,
        "Mirjalili": mirjalili_platelet.MirjaliliPlateletPerishable,
    }
    return problems[name](**INVENTORIES[name][0]), INVENTORIES[name][1]


def wrapped(problem: Any, discount: float) -> mg.MDP:
    def outcomes(state: Any, action: Any, _: Any) -> Any:
        arguments = state, problem.action_space[action], problem.random_event_space
        successors, rewards = jax.vmap(problem.transition, (None, None, 0))(*arguments)
        return (
            successors,
            jax.vmap(problem.random_event_probability, (None, None, 0))(*arguments),
            rewards,
            False,
        )

    space = mg.Lattice(np.max(problem.state_space, axis=0) + 1)
    return mg.MDP.from_function(outcomes, space, len(problem.action_space), discount)


def _solve(job: str, *arguments: Any) -> Iterator[Any]:
    """The seconds, the peak memory in GiB, and what the solver found."""
    jax.config.update("jax_enable_x64", job != "savings")
    if job in ("wrapped", "mdpax"):
        from mdpax.solvers.relative_value_iteration import RelativeValueIteration
        from mdpax.solvers.value_iteration import ValueIteration

        problem, discount = inventory(*arguments)

    def solve() -> Any:
        if job == "by hand":
            return savings_by_hand(*arguments)
        if job == "savings":
            return mg.policy_iteration(savings(*arguments)).value
        if job == "wrapped":
            optimise = mg.policy_iteration if discount < 1 else mg.optimise_average
            return problem.action_space[optimise(wrapped(problem, discount)).policy]
        solver = ValueIteration if discount < 1 else RelativeValueIteration
        return (
            solver(problem, gamma=float(discount), epsilon=1e-4, max_batch_size=64, verbose=0).solve().policy
        )

    jax.devices()
    yield
    seconds, result = once(solve)
    yield seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20, np.asarray(result)


def measure_savings(num_states: int, discounts: tuple[float, ...] = (0.98, 0.999)) -> Iterator[Row]:
    for discount in discounts:
        ((seconds, memory, value),) = in_process(_solve, "savings", num_states, discount)
        ((peer, _, expected),) = in_process(_solve, "by hand", num_states, discount)
        np.testing.assert_allclose(value, expected, rtol=0, atol=3 * RTOL * abs(expected).max())
        case = f"savings, {num_states:,} states, discount {discount}"
        yield Row("from functions", case, "hand-written JAX", peer, seconds, note=f"peak {memory:.2f} GiB")


def measure_inventories() -> Iterator[Row]:
    for name in INVENTORIES:
        ((seconds, memory, policy),) = in_process(_solve, "wrapped", name)
        # It is stopped at a hundred times our time or five minutes, which can only understate our lead.
        finished = in_process(_solve, "mdpax", name, limit=min(100 * seconds, 300))
        peer, note = ("mdpax, stopped", min(100 * seconds, 300)), f"peak {memory:.2f} GiB"
        if finished:
            peer, note = (
                ("mdpax", finished[0][0]),
                f"{note}; {(policy != finished[0][2]).sum()} actions differ",
            )
        yield Row("from functions", name, *peer, seconds, note=note)


def measure_huge() -> Iterator[Row]:
    ((seconds, memory, _),) = in_process(_solve, "savings", 10**7, 0.95, 4)
    yield Row(
        "from functions",
        "savings, 10 million states, 2 billion entries",
        "",
        math.nan,
        seconds,
        note=f"peak {memory:.2f} GiB",
    )
