"""Marks a loop over small arrays, so that XLA compiles it as a single kernel for the CPU.

Otherwise each of the hundreds of kernels in a step is dispatched separately, and the dispatch takes
longer than the arithmetic. XLA does this itself, but only for loops that touch less than a
kilobyte. It marks such loops with an attribute, which this module also sets on larger loops. The
attribute is not public, so it is set only for tested versions of JAX, and only on loops whose
operations need no library call. That excludes scatters and products of two matrices.
"""

import math
from functools import partial
from typing import Any

import jax
from jax import lax
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend import core

from .graph import Graph, equations, types
from .shapes import known_or_large

_FIRST_UNTESTED_VERSION = 0, 13

# The maximum sizes of an array that is computed, and of one that is only indexed or passed on.
_SMALL, _SMALL_BUFFER = 1024, 2**16

_PASSING = "cond dynamic_slice dynamic_update_slice jit scan while"
_COMPUTING = """
    abs acos add add_any and argmax argmin asin atan atan2 broadcast_in_dim ceil clamp closed_call
    complex concatenate conj convert_element_type copy cos cosh custom_jvp_call div dot_general eq
    erf erfc exp exp2 expm1 floor gather ge gt imag integer_pow iota is_finite le log log1p logistic
    lt lt_to max min mul ne neg nextafter not one_minus_square optimization_barrier or pad pow real
    reduce reduce_and reduce_max reduce_min reduce_or reduce_prod reduce_sum rem reshape rev round
    rsqrt select_n shift_left shift_right_logical sign sin sinh slice split sqrt square squeeze
    stack stop_gradient sub tan tanh tile transpose unstack xor
"""
_LIMITS = dict.fromkeys(_COMPUTING.split(), _SMALL) | dict.fromkeys(_PASSING.split(), _SMALL_BUFFER)


def call_with_single_kernels(graph: Graph, *args: Any) -> list[Any]:
    """Calls `graph` on one CPU device, with each small loop as one kernel."""
    if jax.__version_info__[:2] >= _FIRST_UNTESTED_VERSION:
        return graph(*args)
    return graph.call_inlined(*args, rewrite=_single_kernel)


def _single_kernel(eqn: core.JaxprEqn, operands: list[Any]) -> list[Any] | None:
    if eqn.primitive.name not in ("while", "scan") or eqn.effects:
        return None
    bodies = [Graph.of(body) for body in core.jaxprs_in_params(eqn.params)]
    if not all(_is_small(inner) for body in bodies for inner in equations(body)):
        return _with_inner_kernels(eqn, operands) if eqn.primitive.name == "while" else None

    # XLA aborts if such a kernel has an unused operand, so the loop also returns all its operands.
    # The barriers keep XLA from folding a constant operand or dropping a result.
    loop = jax.jit(lambda *operands: (eqn.primitive.bind(*operands, **eqn.params), operands))
    results, returned = loop(*lax.optimization_barrier(operands))
    results = set_xla_metadata(results, xla_cpu_small_call="true", inlineable="false")
    return lax.optimization_barrier((results, returned))[0]


def _with_inner_kernels(eqn: core.JaxprEqn, operands: list[Any]) -> list[Any]:
    """Calls a `while` whose body may contain small loops, such as the loop over a step's stages."""
    body = eqn.params["body_jaxpr"]
    call = partial(call_with_single_kernels, Graph.of(body.jaxpr), *body.consts)
    params = eqn.params | {"body_jaxpr": jax.make_jaxpr(call)(*body.in_avals)}
    return eqn.primitive.bind(*operands, **params)


def _is_small(eqn: core.JaxprEqn) -> bool:
    sizes = [known_or_large(x.size) for x in types([*eqn.invars, *eqn.outvars])]
    if eqn.primitive.name == "dot_general":
        (_, (batch, _)), shape = eqn.params["dimension_numbers"], types(eqn.invars)[0].shape
        # The sizes are m k, k n and m n, so the two sides are equal only if m, k or n is 1.
        if math.prod(sizes) != max(sizes) ** 2 or any(shape[axis] != 1 for axis in batch):
            return False
    return max(sizes, default=0) <= _LIMITS.get(eqn.primitive.name, -1)
