"""What to tell the caller when a solve fails: the cause, and a remedy."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from mgjax._jax.errors import error_if
from mgjax._linear.status import Status
from mgjax._linear.tolerance import Answer, Tolerance
from mgjax._models.checks import COARSE_DISCOUNT, ENDS, INVALID_MODEL

DERIVATIVE = "The solve inside a derivative"
CONTROL = "Control"

ENDLESS = {
    "evaluate": (
        "The value of state {} is infinite or undefined: with discount 1 the chain returns to it forever, "
        "and it pays a reward. Lower the discount, or let the episode end. For the reward a step, call "
        "evaluate_average, and for a fixed number of steps backward_induction."
    ),
    "occupancy": (
        "The occupancy of state {} is infinite: with discount 1 the chain returns to it forever. Lower the "
        "discount, or end the episode there with an empty row and substochastic=True. For the share of time "
        "in each state, call stationary_distribution."
    ),
    CONTROL: (
        "With discount 1, control needs a concrete model. Find the policy outside jit and vmap; "
        "evaluate(mdp.under(policy)) then has the optimal value's derivatives, under jit too."
    ),
}
_NOT_FINITE = (
    "What it was given to differentiate is NaN or infinite, so the fault lies in your function of the "
    "result. If that takes the logarithm of a soft policy, use log_policy in its place."
)


def check_converged(result: Any, answer: Answer, tolerance: Tolerance, job: str, culprit: Any = 0) -> Any:
    """`result`, or an error that says why the solve failed and what to do."""
    details = answer.status, answer.shortfall, answer.count, tolerance.rtol, culprit
    return error_if(result, ~answer.converged, _describer(job, tolerance.dtype), *details)


@functools.cache
def _describer(job: str, dtype: np.dtype) -> Callable[..., str]:
    steps = "iterations" if job == CONTROL else "cycles"

    def describe(status: Any, shortfall: Any, count: Any, rtol: Any, culprit: Any) -> str:
        if status == Status.ENDLESS:
            return ENDLESS[job].format(culprit)
        if status == Status.ENDS:
            return ENDS.format("")
        if status == Status.SEVERAL:
            return (
                f"The chain has no single stationary distribution: states {culprit[0]} and {culprit[1]} "
                "never reach each other. Pass start=."
            )
        if status in (Status.INVALID, Status.COARSE_DISCOUNT, Status.NOT_FINITE):
            cause = _NOT_FINITE if status == Status.NOT_FINITE and job == DERIVATIVE else INVALID_MODEL
            return f"{job} failed. {COARSE_DISCOUNT if status == Status.COARSE_DISCOUNT else cause}"
        name, gap = (
            "rtol",
            f"the error bound is {shortfall[0] * rtol:.3g} of the answer, and rtol is {rtol:.3g}",
        )
        if shortfall[0] <= 1:
            name, gap = (
                "state_rtol",
                f"rtol is met, but a state's bound is {shortfall[1]:.3g} times what state_rtol allows",
            )
        looser = "raise rtol" if name == "rtol" else "raise state_rtol, or pass state_rtol=None"
        wider = ", or enable jax_enable_x64" if dtype == np.float32 else ""
        shorter = "" if job in ("evaluate_average", "stationary_distribution") else ", or lower the discount"
        remedy = {
            Status.CAPPED: f"Raise max_{steps}.",
            Status.STALLED: f"Every method that fits this model stalled: {looser}{shorter}.",
            Status.ROUNDING: (
                "The rounding of float64 limits the proof, because episodes are very long or rewards nearly "
                f"cancel: {looser}{shorter}. If every value is nearly 0, add a constant to "
                "the reward."
            ),
            Status.PRECISION: f"{dtype} cannot hold the answer so precisely: {looser}{wider}.",
            Status.RANGE: f"The answer is out of the range of {dtype}: rescale the reward{wider}.",
        }[np.int32(status)]
        return (
            f"{job} did not converge: after {count} {steps} {gap}. {remedy} With throw=False the best value "
            "is returned."
        )

    return describe
