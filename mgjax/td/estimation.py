"""The chain that a set of transitions describes."""

import numpy as np
import scipy.sparse as sp

from mgjax._models.mrp import MRP
from mgjax.td._arguments import read_count
from mgjax.td.transition import Transition, check_states, flatten


def estimate_mrp(transitions: Transition, num_states: int) -> MRP:
    """The maximum-likelihood chain of transitions of any shape. Its value is tabular LSTD(0)'s.

    Memory is in proportion to the states and transitions. A state that was never left is worth 0.
    """
    num_states, transitions = read_count(num_states, "num_states"), flatten(transitions)
    check_states(transitions, num_states)
    continues = np.asarray(transitions.discount) > 0
    here = np.ravel(transitions.observation).astype(np.int32)
    after = np.ravel(transitions.next_observation)[continues].astype(np.int32)

    def mean(states: np.ndarray, values: np.ndarray) -> np.ndarray:
        return np.bincount(states, values, num_states) / np.maximum(
            np.bincount(states, minlength=num_states), 1
        )

    # Each state's discount is the mean over its steps that continue, and a step counts in proportion.
    complement = np.asarray(transitions.complement, float)[continues]
    discounts = np.where(complement < 0.5, 1 - complement, np.asarray(transitions.discount)[continues])
    origins = here[continues]
    discount = mean(origins, discounts)
    visits, steps_on = (np.bincount(states, minlength=num_states) for states in (here, origins))
    chances = discounts / (discount * visits)[origins]
    transition = sp.csr_array((chances, (origins, after)), shape=(num_states, num_states))
    if discounts.size and np.ptp(discounts) == 0:
        discount = discounts[0]
    reward, termination = (
        mean(here, np.asarray(transitions.reward, float)),
        1 - steps_on / np.maximum(visits, 1),
    )
    return MRP(transition, reward, discount, termination=termination)
