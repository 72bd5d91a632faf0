"""Compiled solves with a given hierarchy, beside AMJax and lineax. Both sides run in float64."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse as sp
from jax.experimental.sparse import BCOO

import mgjax as mg
from experiments.benchmarks import models
from experiments.benchmarks.host_peers import is_accurate
from experiments.benchmarks.planning import check_agreement
from experiments.benchmarks.timing import RTOL, Row, once, warm

MAX_AMJAX_CYCLES = 64


def _amjax(
    transition: sp.csr_array, reward: np.ndarray, discount: float, value: Any
) -> tuple[str, float] | None:
    """The best of AMJax's Ruge-Stüben cycles alone and inside BiCGStab, each run for just long enough."""
    import pyamg
    from amjax import MultilevelSolver

    matrix = sp.csr_matrix(sp.eye_array(reward.size) - discount * transition)
    smoother = ("jacobi", {"iterations": 1, "omega": 0.8})
    solver = MultilevelSolver.from_pyamg(pyamg.ruge_stuben_solver(matrix), smoother, smoother)
    operator = BCOO.from_scipy_sparse(matrix)
    forms = {
        "AMJax": jax.jit(
            lambda solver, _, rhs, count: solver.solve(rhs, tol=0, maxiter=count), static_argnums=3
        ),
        "AMJax + BiCGStab": jax.jit(
            lambda solver, operator, rhs, count: jax.scipy.sparse.linalg.bicgstab(
                operator, rhs, M=solver.aspreconditioner(), tol=0, maxiter=count // 2
            )[0]
        ),
    }
    times = {}
    for name, form in forms.items():
        if name == "AMJax":  # one compiled cycle finds the count
            step, guess = (
                jax.jit(lambda solver, guess: solver.solve(reward, x0=guess, tol=0, maxiter=1)),
                jnp.zeros(reward.size),
            )
            iterates = ((count, guess := step(solver, guess)) for count in range(1, MAX_AMJAX_CYCLES))
        else:
            iterates = (
                (count, form(solver, operator, reward, count))
                for count in (2, 4, 6, 8, 10, 12, 14, 16, 20, 24, 32)
            )
        for count, result in iterates:
            if is_accurate(matrix, reward, 1 / (1 - discount), np.asarray(result)) and check_agreement(
                name, value, np.asarray(result)
            ):
                times[name] = warm(lambda form=form, count=count: form(solver, operator, reward, count))[0]
                break
    return min(times.items(), key=lambda item: item[1], default=None)


def solve_only(names: list[str], size: int) -> Iterator[Row]:
    for name in names:
        with jax.enable_x64(True):
            arrays = models.CHAINS[name](size)
            mrp = mg.MRP(*arrays)
            hierarchy, solve = mg.build_hierarchy(mrp), jax.jit(mg.evaluate)
            seconds, compiling, solution = warm(lambda: solve(mrp, hierarchy))  # noqa: B023
            peer = _amjax(*arrays, solution.value) or ("AMJax does not converge", np.nan)
        yield Row(
            f"solve only, {size:,} states",
            name,
            *peer,
            seconds,
            compiling,
            f"{solution.num_cycles} cycles",
        )


def _lineax_gradient(
    solvers: Any, discount: float, logits: jax.Array, reward: jax.Array, stacked: BCOO
) -> Any:
    """The mean value, its gradient, and how the two solves ended.

    The adjoint is solved by hand, to give it a tolerance and a start of its own. From zero, BiCGStab
    breaks down on one of the two solves of each model.
    """
    import lineax

    def product(policy: jax.Array, value: jax.Array) -> jax.Array:
        return value - discount * (policy * (stacked @ value).reshape(policy.shape)).sum(axis=1)

    def expected(policy: jax.Array) -> jax.Array:
        return (policy * reward).sum(axis=1)

    policy, pull_back = jax.vjp(jax.nn.softmax, logits)
    noise = jax.random.uniform(jax.random.key(1), (len(logits),))
    operator = lineax.FunctionLinearOperator(partial(product, policy), noise)
    forward, adjoint = (
        lineax.linear_solve(matrix, rhs, method, throw=False, options={"y0": noise * abs(rhs).max()})
        for matrix, rhs, method in zip(
            (operator, operator.T),
            (expected(policy), jnp.full_like(noise, 1 / noise.size)),
            solvers,
            strict=True,
        )
    )
    change = jax.grad(lambda policy: adjoint.value @ (expected(policy) - product(policy, forward.value)))(
        policy
    )
    capped = [solve.result == lineax.RESULTS.max_steps_reached for solve in (forward, adjoint)]
    return forward.value.mean(), pull_back(change)[0], capped[0] | capped[1]


def _gradient(name: str, size: int, max_steps: int) -> Row:
    import lineax

    transition, reward, discount = models.DECISION_PROCESSES[name](size)
    mdp, stacked = (
        mg.MDP(transition, reward, discount, substochastic=True),
        BCOO.from_scipy_sparse(transition),
    )
    logits = jax.random.normal(jax.random.key(0), reward.shape)
    hierarchy = mg.build_hierarchy(mdp.under(np.full(reward.shape, 1 / mdp.num_actions)))

    @jax.jit
    @jax.value_and_grad
    def ours(logits: jax.Array, mdp: mg.MDP, hierarchy: mg.Hierarchy) -> jax.Array:
        return mg.evaluate(mdp.under(jax.nn.softmax(logits)), hierarchy).value.mean()

    seconds, compiling, (value, gradient) = warm(lambda: ours(logits, mdp, hierarchy))
    # The residuals that prove rtol, for the value and for the adjoint.
    scale = float(abs(mg.evaluate(mdp.under(jax.nn.softmax(logits)), hierarchy).value).max())
    residual = RTOL * (1 - discount) * scale
    tolerances = (residual / max(abs(reward).max(), residual / RTOL), residual), (RTOL, 0)
    runs = []
    # One step of GMRES is a whole restart.
    for kind, steps in (lineax.BiCGStab, max_steps), (lineax.GMRES, max_steps // 30):
        solvers = [kind(*pair, max_steps=steps) for pair in tolerances]
        program = (
            jax.jit(partial(_lineax_gradient, solvers, discount)).lower(logits, reward, stacked).compile()
        )
        taken, (other, other_gradient, capped) = once(partial(program, logits, reward, stacked))
        error = abs(other_gradient - gradient).sum() / abs(gradient).sum()
        if abs(other - value) <= 5 * RTOL * scale and error <= 1e-3:
            runs.append((taken, f"lineax {kind.__name__}"))
        elif capped:  # a lower limit on the time that it needs
            runs.append((taken, f"lineax {kind.__name__}, stopped unconverged"))
    taken, peer = min(runs, default=(np.nan, "lineax does not converge"))
    return Row(f"value and policy gradient, {size:,} states", name, peer, taken, seconds, compiling)


def gradient(names: list[str], size: int, max_steps: int) -> Iterator[Row]:
    for name in names:
        with jax.enable_x64(True):
            row = _gradient(name, size, max_steps)
        yield row


def many_rewards(names: list[str], size: int) -> Iterator[Row]:
    for name in names:
        mrp = mg.MRP(*models.CHAINS[name](size))
        hierarchy = mg.build_hierarchy(mrp)
        rewards = jax.random.normal(jax.random.key(0), (64, mrp.num_states))

        def solve(reward: jax.Array, mrp: mg.MRP, hierarchy: mg.Hierarchy) -> jax.Array:
            return mg.evaluate(mrp.replace(reward=reward), hierarchy).value

        single, batched = jax.jit(solve), jax.jit(jax.vmap(solve, (0, None, None)))
        apart, _, expected = warm(lambda: [single(reward, mrp, hierarchy) for reward in rewards], 1)  # noqa: B023
        seconds, compiling, values = warm(lambda: batched(rewards, mrp, hierarchy), 1)  # noqa: B023
        assert all(
            check_agreement(name, value, np.asarray(other))
            for value, other in zip(values, expected, strict=True)
        )
        yield Row(f"64 rewards under vmap, {size:,} states", name, "64 calls", apart, seconds, compiling)
