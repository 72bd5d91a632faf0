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

from mgjax._jax import platforms
from mgjax._jax.batching import in_turn
from mgjax._jax.isolation import body_of

# XLA hands larger operations to a library or to its thread pool, and a native loop can call neither.
MAX_OPERAND = 4095
MAX_WORK = 16384
# Entering a native loop costs about as much as this many dispatched steps save.
MIN_LENGTH = 32
# On a GPU a loop's counter and its copies are kernels too, so this many steps share them.
UNROLLED = 8

_NESTING = {
    "jit",
    "closed_call",
    "custom_jvp_call",
    "custom_vmap_call",
    "isolated",
    "cond",
    "scan",
    "while",
}
_READING = {
    "broadcast_in_dim",
    "dynamic_slice",
    "gather",
    "slice",
    "squeeze",
    "stop_gradient",
    "platform_index",
}
_COMPUTING = {
    *("abs", "add", "clamp", "div", "max", "min", "mul", "neg", "rem", "sign", "sub"),
    *("integer_pow", "reduce_precision", "square"),
    *("ceil", "cos", "exp", "floor", "log", "logistic", "pow", "round", "rsqrt", "sin", "sqrt", "tanh"),
    *("and", "eq", "ge", "gt", "is_finite", "le", "lt", "ne", "not", "or", "select_n"),
    *("shift_left", "shift_right_logical"),
    *("concatenate", "convert_element_type", "iota", "pad", "stack", "transpose", "unstack"),
    *("reduce", "reduce_and", "reduce_max", "reduce_min", "reduce_or", "reduce_sum"),
}


def equations(jaxpr: Any) -> Iterator[Any]:
    """Every operation of a program on the CPU, those inside its loops and calls included."""
    for equation in jaxpr.eqns:
        yield equation
        inners = [*jax.extend.core.jaxprs_in_params(equation.params), *body_of(equation)]
        if branches := equation.params.get("branches_platforms"):
            on_cpu = [names is None or "cpu" in names for names in branches]
            inners = [inners[on_cpu.index(True)]]
        for inner in inners:
            yield from equations(inner)


def _is_vector_times_matrix(equation: Any) -> bool:
    """The one product that XLA writes out itself."""
    if equation.primitive.name != "dot_general":
        return False
    kinds = [(variable.aval.ndim, variable.aval.dtype) for variable in (*equation.invars, *equation.outvars)]
    return any(kinds == [(ndim, dtype) for ndim in (1, 2, 1)] for dtype in (jnp.float32, jnp.float64))


def _touched(equation: Any) -> int:
    """The size of the largest array that an operation works through."""
    name = equation.primitive.name
    if name in _NESTING or name == "reshape":
        return 0
    if name in _READING:
        variables = equation.outvars
    elif name == "dynamic_update_slice" or name.startswith("scatter"):
        variables = equation.invars[1:]
    else:
        variables = [*equation.invars, *equation.outvars]
    return max((math.prod(variable.aval.shape) for variable in variables), default=0)


def count_work(jaxpr: Any) -> int:
    """About how many numbers a program works through, with each loop's body counted once."""
    return sum(map(_touched, equations(jaxpr)))


def _is_small(jaxpr: Any) -> bool:
    work, known = 0, _NESTING | _READING | _COMPUTING | {"reshape", "dynamic_update_slice"}
    for equation in equations(jaxpr):
        name, size = equation.primitive.name, _touched(equation)
        if size > MAX_OPERAND or not (name in known or _is_vector_times_matrix(equation)):
            return False
        work += size * (name in _COMPUTING)
    return work <= MAX_WORK


def _loop(loop: Callable[..., Any], worthwhile: bool, *arguments: Any) -> Any:
    """`loop(*arguments)`, as one native function for each member of a batch where the CPU can do that."""
    # Tracing first turns whatever the loop closes over into arguments, which may then be batched.
    traced, shapes = jax.make_jaxpr(loop, return_shape=True)(*arguments)
    jaxpr, num_constants = traced.jaxpr, len(traced.consts)
    operands = [*traced.consts, *jax.tree.leaves(arguments)]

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

    def unrolled(*operands: Any) -> list[Any]:
        equations = [
            each.replace(params=each.params | {"unroll": UNROLLED}) if each.primitive is lax.scan_p else each
            for each in jaxpr.eqns
        ]
        return jax.core.eval_jaxpr(
            jaxpr.replace(eqns=equations), operands[:num_constants], *operands[num_constants:]
        )

    serial = in_turn(plain, marked) if worthwhile and _is_small(jaxpr) else plain
    results = platforms.by_platform(serial, unrolled, *operands)
    return jax.tree.unflatten(jax.tree.structure(shapes), results)


def scan(step: Callable[[Any, Any], tuple[Any, Any]], carry: Any, inputs: Any) -> tuple[Any, Any]:
    """`lax.scan`, natively if it can be."""
    worthwhile = len(jax.tree.leaves(inputs)[0]) >= MIN_LENGTH
    return _loop(lambda *both: lax.scan(step, *both), worthwhile, carry, inputs)


def while_loop(goes_on: Callable[[Any], Any], step: Callable[[Any], Any], carry: Any) -> Any:
    """`lax.while_loop`, likewise."""
    return _loop(lambda carry: lax.while_loop(goes_on, step, carry), True, carry)
