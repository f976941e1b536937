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
import jax.numpy as jnp
from jax import lax
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend import core

from .graph import Graph, equations, rewritten, types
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
    """Calls `graph` on one CPU device, as one kernel or else with one kernel per small loop."""
    if jax.__version_info__[:2] >= _FIRST_UNTESTED_VERSION:
        return graph(*args)
    if all(map(_is_small, equations(graph))):
        return _single_kernel(graph.rewritten(_product_rule), *args)
    return graph.rewritten(_loop_rule)(*args)


def _loop_rule(eqn: core.JaxprEqn) -> Callable[..., list[Any]] | None:
    if eqn.primitive.name not in ("while", "scan") or eqn.effects:
        return None
    bodies = [Graph.of(body) for body in core.jaxprs_in_params(eqn.params)]
    if not all(_is_small(inner) for body in bodies for inner in equations(body)):
        return None
    params = rewritten(_product_rule, eqn).params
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
    (_, (batch, _)), operands = eqn.params["dimension_numbers"], types(eqn.invars)
    is_batched = any(operands[0].shape[axis] != 1 for axis in batch)
    is_sharded = any(any(x.sharding.spec) for x in operands)  # A loop cannot cross a sharded axis.
    return not (is_batched or is_sharded) and 0 < math.prod(_product_shape(eqn)) <= _SMALL_PRODUCT


def _product_shape(eqn: core.JaxprEqn) -> tuple[int, ...]:
    """Returns `(m, k, n)`, for a product of an `m` by `k` matrix and a `k` by `n` matrix."""
    ((summed, _), _), (a, b) = eqn.params["dimension_numbers"], types(eqn.invars)
    k = math.prod(a.shape[axis] for axis in summed)
    return a.size // max(k, 1), k, b.size // max(k, 1)


def _product_rule(eqn: core.JaxprEqn) -> Callable[..., list[Any]] | None:
    if eqn.primitive.name != "dot_general" or min(_product_shape(eqn)) <= 1:
        return None
    (m, k, n), (summed, _) = _product_shape(eqn), eqn.params["dimension_numbers"]
    (result,) = types(eqn.outvars)
    params = eqn.params | {"dimension_numbers": (((0,), (0,)), ((), ())), "out_sharding": None}

    def by_rows(a: jax.Array, b: jax.Array) -> list[jax.Array]:
        a = jnp.moveaxis(a, summed[0], range(-len(summed[0]), 0)).reshape(m, k)
        b = jnp.moveaxis(b, summed[1], range(len(summed[1]))).reshape(k, n)
        rows = lax.map(lambda row: eqn.primitive.bind(row, b, **params), a)
        return [rows.reshape(result.shape)]

    return by_rows
