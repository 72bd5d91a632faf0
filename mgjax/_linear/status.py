"""Which method ran, and why it stopped. Both travel through compiled code as integers."""

import enum
from typing import Any

import numpy as np


class Method(enum.IntEnum):
    DENSE_LU = 0
    BANDED_LU = 1
    COMPONENTS = 2
    SPARSE_LU = 3
    KRYLOV = 4
    MULTIGRID = 5
    ELIMINATION = 6
    SWEEPS = 7


_NAMES = np.array(
    ["dense LU", "banded LU", "components", "sparse LU", "Krylov", "multigrid", "elimination", "sweeps"]
)


def method_name(code: Any) -> Any:
    """A string, or an array of them for a batch."""
    names = _NAMES[np.asarray(code)]
    return names if names.ndim else str(names)


class Status:
    """Plain integers, because NumPy and JAX would each convert an enum's members."""

    CONVERGED = np.int32(0)
    CAPPED = np.int32(1)  # the cycles or iterations ran out
    STALLED = np.int32(2)  # the method stopped gaining
    ROUNDING = np.int32(3)  # the residual is down to its own rounding, and that is too much
    PRECISION = np.int32(4)  # the answer's dtype cannot hold it to the tolerance
    RANGE = np.int32(5)  # the answer's dtype cannot hold it at all
    INVALID = np.int32(6)  # the model is not valid
    COARSE_DISCOUNT = np.int32(7)
    NOT_FINITE = np.int32(8)  # the right-hand side holds a NaN or an infinity
    ENDLESS = np.int32(9)  # an undiscounted loop makes the answer infinite or undefined
    ENDS = np.int32(10)  # the chain can end, but the criterion needs one that goes on for ever
    SEVERAL = np.int32(11)  # there are several closed classes, and no start to choose among them

    @staticmethod
    def is_fault(status: Any) -> Any:
        """Whether it is the input that is at fault, so that no bound holds."""
        return status >= Status.INVALID
