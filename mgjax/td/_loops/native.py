"""Loops of small steps, compiled to machine code on the CPU and left parallel elsewhere.

A learning step touches a handful of numbers. XLA's CPU runtime dispatches each operation of a loop
on each step, at about 100 ns apiece, unless the loop is marked to be emitted as one native function.
That is 5 to 30 times faster, but takes small operations of simple kinds only, and no scatter. So on
the CPU such a loop runs seed by seed; on a GPU, and under `grad`, all seeds advance together.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.extend
import jax.numpy as jnp
from jax import lax
from jax.experimental.xla_metadata import set_xla_metadata

from mgjax._core.convert import float_dtype

# XLA hands larger operations to a library or to its thread pool, and a native loop can call neither.
MAX_OPERAND = 4095
MAX_WORK = 16384
# Entering a native loop costs about as much as this many dispatched steps save.
MIN_LENGTH = 32

_NESTING = {"jit", "closed_call", "custom_jvp_call", "custom_vmap_call", "cond", "scan", "while"}
_READING = {"broadcast_in_dim", "dynamic_slice", "gather", "slice", "squeeze", "stop_gradient"}
_COMPUTING = {
    *("abs", "add", "clamp", "div", "max", "min", "mul", "neg", "rem", "sign", "sub"),
    *("integer_pow", "square"),
    *("ceil", "cos", "exp", "floor", "log", "logistic", "pow", "round", "rsqrt", "sin", "sqrt", "tanh"),
    *("and", "eq", "ge", "gt", "is_finite", "le", "lt", "ne", "not", "or", "select_n"),
    *("shift_left", "shift_right_logical"),
    *("concatenate", "convert_element_type", "iota", "stack", "transpose", "unstack"),
    *("reduce", "reduce_and", "reduce_max", "reduce_min", "reduce_or", "reduce_sum"),
}


def equations(jaxpr: Any) -> Iterator[Any]:
    """Every operation of a program on the CPU, those inside its loops and calls included."""
    for equation in jaxpr.eqns:
        yield equation
        inners = list(jax.extend.core.jaxprs_in_params(equation.params))
        if platforms := equation.params.get("branches_platforms"):
            inners = [
                next(
                    inner
                    for inner, names in zip(inners, platforms, strict=True)
                    if names is None or "cpu" in names
                )
            ]
        for inner in inners:
            yield from equations(inner)


def _is_vector_times_matrix(equation: Any) -> bool:
    """The one product that XLA writes out itself."""
    if equation.primitive.name != "dot_general":
        return False
    kinds = [(variable.aval.ndim, variable.aval.dtype) for variable in (*equation.invars, *equation.outvars)]
    return kinds == [(ndim, float_dtype()) for ndim in (1, 2, 1)]


def _is_small(jaxpr: Any) -> bool:
    work = 0
    for equation in equations(jaxpr):
        name = equation.primitive.name
        if name in _NESTING or name == "reshape":
            continue
        if name in _READING:
            touched = equation.outvars
        elif name == "dynamic_update_slice":
            touched = equation.invars[1:]
        elif name in _COMPUTING or _is_vector_times_matrix(equation):
            touched = [*equation.invars, *equation.outvars]
        else:
            return False
        size = max(math.prod(variable.aval.shape) for variable in touched)
        work += size * (name in _COMPUTING)
        if size > MAX_OPERAND:
            return False
    return work <= MAX_WORK


def unless_batched(serial: Callable[..., Any], parallel: Callable[..., Any]) -> Callable[..., Any]:
    """One function in two forms: `serial` as it stands, and `parallel` under `vmap` and `grad`."""
    function = jax.custom_batching.custom_vmap(serial)

    @function.def_vmap
    def _(size: int, batched: Any, *arguments: Any) -> Any:
        axes = jax.tree.map(lambda mapped: 0 if mapped else None, tuple(batched))
        return jax.vmap(parallel, axes, axis_size=size)(*arguments), True

    return _differentiated_as(parallel, function)


def _differentiated_as(plain: Callable[..., Any], function: Callable[..., Any]) -> Callable[..., Any]:
    wrapped = jax.custom_jvp(lambda *arguments: function(*arguments))
    wrapped.defjvp(lambda primals, tangents: jax.jvp(plain, primals, tangents))
    return wrapped


def in_turn(function: Callable[..., Any], on_cpu: Callable[..., Any] | None = None) -> Callable[..., Any]:
    """`function`, which on the CPU takes the members of a batch in turn, in the form `on_cpu` if given."""
    serial = _differentiated_as(function, jax.custom_batching.sequential_vmap(on_cpu or function))
    return lambda *arguments: lax.platform_dependent(*arguments, cpu=serial, default=function)


@jax.custom_batching.custom_vmap
def _in_any_member(flag: jax.Array) -> jax.Array:
    return flag


@_in_any_member.def_vmap
def _(size: int, batched: Any, flags: jax.Array) -> tuple[jax.Array, bool]:
    return _in_any_member(flags.any()), False


def when(condition: jax.Array, change: Callable[[Any], Any], value: Any) -> Any:
    """`change(value)` if the condition holds. Unlike `lax.cond`, a batch skips work that no member needs."""

    def apply(value: Any) -> Any:
        return jax.tree.map(lambda new, old: jnp.where(condition, new, old), change(value), value)

    return lax.cond(_in_any_member(condition), apply, lambda value: value, value)


def scan(step: Callable[[Any, Any], tuple[Any, Any]], carry: Any, inputs: Any) -> tuple[Any, Any]:
    """`lax.scan`, as one native loop for each member of a batch where the CPU can do that."""
    # Tracing first turns whatever `step` closes over into arguments, which may then be batched.
    traced, shapes = jax.make_jaxpr(lambda *both: lax.scan(step, *both), return_shape=True)(carry, inputs)
    jaxpr, num_constants = traced.jaxpr, len(traced.consts)
    operands = [*traced.consts, *jax.tree.leaves((carry, inputs))]

    def plain(*operands: Any) -> list[Any]:
        return jax.core.eval_jaxpr(jaxpr, operands[:num_constants], *operands[num_constants:])

    def marked(*operands: Any) -> list[Any]:
        # XLA aborts on a native function with an unused argument, so each one is also returned.
        # The barriers keep JAX from pruning those returns, and XLA from replacing a constant argument.
        operands = lax.optimization_barrier(operands)
        results = jax.jit(lambda *given: lax.optimization_barrier((plain(*given), given)))(*operands)
        return lax.optimization_barrier(
            set_xla_metadata(results, xla_cpu_small_call="true", inlineable="false")
        )[0]

    if len(jax.tree.leaves(inputs)[0]) >= MIN_LENGTH and _is_small(jaxpr):
        results = in_turn(plain, marked)(*operands)
    else:
        results = plain(*operands)
    return jax.tree.unflatten(jax.tree.structure(shapes), results)
