"""Marks a solve or a loop over small arrays, so that XLA compiles it as a single CPU kernel.

Otherwise each of the hundreds of kernels in a step is dispatched separately, and the dispatch takes
longer than the arithmetic. XLA does this itself, but only for loops that touch less than a
kilobyte. It marks them with an attribute, which this module also sets on larger loops and on whole
passes of a solve. The attribute is not public, so it is set only for tested versions of JAX, and
only on code whose operations need no library call. Scatters need one, and so do products of two
matrices, so a small product is computed one row at a time.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
from jax import lax
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend import core

from .graph import Graph, equations, rewritten, types
from .products import by_rows, is_one_product, on_all_cores, product_shape
from .shapes import known_or_large

_FIRST_UNTESTED_VERSION = 0, 13

# The maximum sizes of an array in arithmetic, and of a buffer such as the tape. A buffer is only
# filled, indexed, rearranged, unpacked into flags or passed on.
_SMALL, _SMALL_BUFFER = 1024, 2**16
_SMALL_PRODUCT = 2**13  # The maximum number of multiplications in a product of two matrices.

_PASSING = """
    broadcast_in_dim cond convert_element_type dynamic_slice dynamic_update_slice gather jit ne pad
    reshape scan slice squeeze transpose unstack while
"""
_COMPUTING = """
    abs acos add add_any and argmax argmin asin atan atan2 ceil clamp closed_call complex
    concatenate conj copy cos cosh custom_jvp_call div dot_general eq erf erfc exp exp2 expm1 floor
    ge gt imag integer_pow iota is_finite le log log1p logistic lt lt_to max min mul neg nextafter
    not one_minus_square optimization_barrier or pow real reduce reduce_and reduce_max reduce_min
    reduce_or reduce_prod reduce_sum rem rev round rsqrt select_n shift_left shift_right_logical
    sign sin sinh split sqrt square stack stop_gradient sub tan tanh tile xor
"""
_LIMITS = dict.fromkeys(_COMPUTING.split(), _SMALL) | dict.fromkeys(_PASSING.split(), _SMALL_BUFFER)


def call_with_single_kernels(graph: Graph, *args: Any) -> list[Any]:
    """Calls `graph` on one CPU device, as one kernel or else with one kernel per small loop.

    The matrix products outside such kernels are spread over the cores.
    """
    if jax.__version_info__[:2] >= _FIRST_UNTESTED_VERSION:
        return graph(*args)
    if all(map(_is_small, equations(graph))):
        return _single_kernel(graph.rewritten(by_rows), *args)
    return graph.rewritten(_rule)(*args)


def _rule(eqn: core.JaxprEqn) -> Callable[..., list[Any]] | None:
    return _loop_rule(eqn) or on_all_cores(eqn)


def _loop_rule(eqn: core.JaxprEqn) -> Callable[..., list[Any]] | None:
    if eqn.primitive.name not in ("while", "scan") or eqn.effects:
        return None
    bodies = [Graph.of(body) for body in core.jaxprs_in_params(eqn.params)]
    if not all(_is_small(inner) for body in bodies for inner in equations(body)):
        return None
    params = rewritten(by_rows, eqn).params
    return partial(_single_kernel, partial(eqn.primitive.bind, **params))


def _single_kernel(fn: Callable[..., list[Any]], *operands: Any) -> list[Any]:
    # XLA aborts if such a kernel has an unused operand, so it also returns all its operands.
    # The barriers keep XLA from folding a constant operand or dropping a result.
    kernel = jax.jit(lambda *operands: (fn(*operands), operands))
    with jax.disable_jit(False):
        results, returned = kernel(*lax.optimization_barrier(operands))
    results = set_xla_metadata(results, xla_cpu_small_call="true", inlineable="false")
    return lax.optimization_barrier((results, returned))[0]


def _is_small(eqn: core.JaxprEqn) -> bool:
    sizes = [known_or_large(x.size) for x in types([*eqn.invars, *eqn.outvars])]
    if eqn.effects or max(sizes, default=0) > _LIMITS.get(eqn.primitive.name, -1):
        return False
    if eqn.primitive.name != "dot_general":
        return True
    return is_one_product(eqn) and 0 < math.prod(product_shape(eqn)) <= _SMALL_PRODUCT
