"""The direct solve on the coarsest level."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mgjax._jax.pytree import Leaf, astype, pytree
from mgjax._limits import check_memory
from mgjax._sparse.factors import DenseFactors, SparseFactors
from mgjax._sparse.host import HostMatrix
from mgjax._sparse.operators import Operator


@pytree
class Inverse:
    """A dense inverse, which on the device is one kernel."""

    matrix: Leaf

    def __matmul__(self, vector: jax.Array) -> jax.Array:
        return jnp.matmul(self.matrix, vector, precision="highest")

    @property
    def T(self) -> "Inverse":
        return Inverse(self.matrix.T)


def invert(operator: Operator, is_chain: bool = True) -> Any:
    """An object whose `@` applies A⁻¹. The diagonal is summed again in float64 to keep a small leak."""
    wide = Operator.from_weights(*astype((operator.weights, operator.leak), np.float64))
    if isinstance(operator.weights, HostMatrix):
        return SparseFactors.of(wide)
    if not is_chain:
        return Inverse(jnp.linalg.inv(wide.to_dense()).astype(operator.diagonal.dtype))
    return Inverse(
        (DenseFactors.of(wide) @ jnp.eye(operator.size, dtype=np.float64)).astype(operator.diagonal.dtype)
    )


def invert_for_device(operator: Operator, dtype: Any) -> Inverse:
    """A dense inverse for the device, computed on the host. The operator need not be a chain."""
    check_memory(32 * operator.size**2, f"A coarsest level of {operator.size:,} states", "Allow more levels")
    matrix = operator.to_dense() / operator.diagonal[:, None]
    try:
        result = np.linalg.inv(matrix)
    except np.linalg.LinAlgError:  # the leak is below rounding, or interpolators repeat a column
        result = np.linalg.pinv(matrix)
    return Inverse((result / operator.diagonal).astype(dtype))
