"""The discounted criterion: every row leaks, so every policy can be evaluated."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from mgjax._control.aims import Aim, error_bounds, error_problem, is_proved, proof_of
from mgjax._control.bellman import Backup, Bellman
from mgjax._control.driver import Progress, Stepper, begin, run
from mgjax._jax.forms import Stage, in_stages, largest, namespace, ratio
from mgjax._jax.pytree import Leaf, replaced
from mgjax._linear.bounds import concave_barrier
from mgjax._linear.status import Method, Status
from mgjax._linear.tolerance import MARGIN, Proof


class Outcome(NamedTuple):
    proof: Proof
    policy: Leaf  # actions [S], or probabilities [A, S]
    advantages: Leaf
    method: Leaf


def unsolved(bellman: Bellman, status: Any) -> Outcome:
    """Values of 0 with an infinite bound, on the host."""
    zeros = np.zeros(bellman.operator.size)
    backup, proof = (
        bellman.back_up((zeros, zeros), False),
        Proof((zeros, zeros), np.inf, zeros + np.inf, zeros, 0, status),
    )
    return Outcome(proof, backup.policy, backup.advantages, Method.SWEEPS)


class _State(NamedTuple):
    outcome: Outcome
    backup: Backup
    memory: Any
    started: Leaf


def solve_discounted(
    bellman: Bellman,
    stepper: Stepper,
    memory: Any,
    aim: Aim,
    watch: Callable[[Progress], None] | None = None,
    stride: int = 2**30,
) -> Outcome:
    """The optimum, and then the error problem if a constant bound is too coarse for the small states."""
    xp, limit = namespace(bellman.reward), aim.tolerance.limit
    zeros = xp.zeros(bellman.operator.size)
    of_optimum = aim if xp is np else replaced(aim, bonus=zeros, enough=zeros, of_errors=xp.asarray(False))

    def work(state: _State, task: tuple[Any, Aim, Any]) -> tuple[Progress, Any]:
        problem, own = replaced(bellman, reward=task[0]), task[1]
        start = begin(problem, own, (task[2], zeros), None, state.memory)
        return run(problem, stepper, own, start, limit, watch if own is of_optimum else None, stride)

    def record_optimum(state: _State, _: Any, result: tuple[Progress, Any]) -> _State:
        (progress, status), backup = result, result[0].backup
        bounds = zeros + MARGIN * largest(abs(backup.residual) + backup.slack) / aim.leak
        status = xp.where(status == Status.CONVERGED, Status.ROUNDING, status)
        proof = proof_of(bellman, aim, backup, backup.policy, bounds, progress.iterations, status)
        return _State(
            Outcome(proof, backup.policy, backup.advantages, progress.method),
            backup,
            progress.memory,
            xp.asarray(True),
        )

    def errors_task(state: _State) -> tuple[Any, Aim, Any]:
        problem, own = error_problem(bellman, of_optimum, state.backup, state.backup.policy)
        # If the values have one sign, a multiple of the concave barrier usually solves it at once.
        value = state.backup.value[0]
        scale, signed = abs(value), (value.min() >= 0) | (value.max() <= 0)
        multiple = 8 * largest(ratio(own.bonus, scale)) / aim.leak
        return problem.reward, own, xp.where(signed & (multiple < 1), multiple * concave_barrier(scale), 0)

    def record_errors(state: _State, task: Any, result: tuple[Progress, Any]) -> _State:
        (progress, status), old = result, state.outcome.proof
        bounds = xp.minimum(old.bounds, error_bounds(task[1], progress.backup))
        status = xp.where(status == Status.CONVERGED, old.status, status)
        proof = proof_of(bellman, aim, state.backup, state.backup.policy, bounds, old.count, status)
        return state._replace(outcome=state.outcome._replace(proof=proof))

    def is_unproved(state: _State) -> Any:
        return (state.outcome.proof.status != Status.CAPPED) & ~is_proved(state.outcome.proof, aim)

    stages = [
        Stage(lambda state: ~state.started, lambda _: (bellman.reward, of_optimum, zeros), record_optimum),
        Stage(is_unproved, errors_task, record_errors),
    ]
    table = xp.zeros_like(bellman.reward)
    policy = xp.zeros(zeros.size, np.int32) if bellman.temperature is None else table
    proof = Proof((zeros, zeros), xp.float64(0), zeros, zeros, xp.int32(0), xp.asarray(Status.CAPPED))
    blank = (
        Outcome(proof, policy, table, xp.int32(Method.SWEEPS)),
        Backup((zeros, zeros), table, table, policy, zeros, zeros),
    )
    return in_stages(stages, work, _State(*blank, memory, xp.asarray(False))).outcome
