"""A linear solve that JAX can differentiate and transpose, whatever does the solving.

`lax.custom_linear_solve` does the same, but always compiles. This primitive hands concrete arrays to its
solver, so that `grad` outside `jit` need not wait for a compiler.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

# (the matrix's parameters, a vector, whether to transpose) -> a vector.
Action = Callable[[Any, Any, bool], jax.Array]

_primitive = Primitive("linear_solve")


def linear_solve(
    multiply: Action, solve: Action, parameters: Any, rhs: jax.Array, transposed: bool
) -> jax.Array:
    """`solve(parameters, rhs, transposed)`, which inverts `multiply`. Only `multiply` is differentiated."""
    leaves, tree = jax.tree.flatten(parameters)

    def flat(action: Action) -> Action:
        return lambda leaves, vector, transposed: action(jax.tree.unflatten(tree, leaves), vector, transposed)

    return _primitive.bind(rhs, *leaves, multiply=flat(multiply), solve=flat(solve), transposed=transposed)


@_primitive.def_impl
def _run(rhs: jax.Array, *leaves: jax.Array, multiply: Action, solve: Action, transposed: bool) -> jax.Array:
    return solve(leaves, rhs, transposed)


@_primitive.def_abstract_eval
def _type(rhs: Any, *_: Any, **options: Any) -> Any:
    return rhs


def _differentiate(primals: Sequence[Any], tangents: Sequence[Any], **options: Any) -> Any:
    """Ax = b gives A·dx = db - dA·x."""
    solution, leaves = _primitive.bind(*primals, **options), primals[1:]
    varied = [k for k, tangent in enumerate(tangents[1:]) if not isinstance(tangent, ad.Zero)]

    def image(*changed: jax.Array) -> jax.Array:
        given = dict(enumerate(leaves)) | dict(zip(varied, changed, strict=True))
        return options["multiply"](list(given.values()), solution, options["transposed"])

    change = ad.instantiate_zeros(tangents[0])
    if varied:
        change -= jax.jvp(image, [leaves[k] for k in varied], [tangents[k + 1] for k in varied])[1]
    return solution, _primitive.bind(change, *leaves, **options)


def _transpose(cotangent: Any, rhs: Any, *leaves: Any, transposed: bool, **options: Any) -> list[Any]:
    solution = _primitive.bind(ad.instantiate_zeros(cotangent), *leaves, transposed=not transposed, **options)
    return [solution, *[None] * len(leaves)]


def _batch(
    arrays: Sequence[Any], axes: Sequence[Any], *, multiply: Action, solve: Action, transposed: bool
) -> Any:
    size = next(array.shape[axis] for array, axis in zip(arrays, axes, strict=True) if axis is not None)
    rhs, *leaves = arrays
    rhs = jnp.broadcast_to(rhs, (size, *rhs.shape)) if axes[0] is None else jnp.moveaxis(rhs, axes[0], 0)

    def mapped(action: Action) -> Action:
        def batched(leaves: Any, vector: jax.Array, transposed: bool) -> jax.Array:
            return jax.vmap(lambda own, member: action(own, member, transposed), (list(axes[1:]), 0))(
                list(leaves), vector
            )

        return batched

    return _primitive.bind(
        rhs, *leaves, multiply=mapped(multiply), solve=mapped(solve), transposed=transposed
    ), 0


ad.primitive_jvps[_primitive] = _differentiate
ad.primitive_transposes[_primitive] = _transpose
batching.primitive_batchers[_primitive] = _batch
mlir.register_lowering(_primitive, mlir.lower_fun(_run, multiple_results=False))
