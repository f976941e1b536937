"""Rewrites of matrix products, which choose how XLA computes them on a CPU."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core

from .graph import types

Product = Callable[[jax.Array, jax.Array], list[jax.Array]]

# The numbers of multiplications that Eigen spreads over threads, but YNNPACK does not.
_THREADED_BY_EIGEN = range(2**21, 2**24)
_MIN_SIDE = 64  # Eigen is slower on thinner matrices.
_ALGORITHMS = lax.DotAlgorithm, lax.DotAlgorithmPreset  # A convolution cannot take these.


def product_shape(eqn: core.JaxprEqn) -> tuple[int, ...]:
    """Returns `(m, k, n)`, for a product of an `m` by `k` matrix and a `k` by `n` matrix."""
    ((summed, _), _), (a, b) = eqn.params["dimension_numbers"], types(eqn.invars)
    k = math.prod(a.shape[axis] for axis in summed)
    return a.size // max(k, 1), k, b.size // max(k, 1)


def is_one_product(eqn: core.JaxprEqn) -> bool:
    """Whether `eqn` multiplies two unsharded matrices, once their axes are merged."""
    if eqn.primitive is not core.primitives.dot_general_p:
        return False
    (_, (batch, _)), operands = eqn.params["dimension_numbers"], types(eqn.invars)
    is_batched = any(operands[0].shape[axis] != 1 for axis in batch)
    return not (is_batched or any(any(x.sharding.spec) for x in operands))


def by_rows(eqn: core.JaxprEqn) -> Product | None:
    """Computes a product one row at a time, which needs no library call."""
    if not is_one_product(eqn) or min(product_shape(eqn)) <= 1:
        return None
    (m, k, n), (summed, _) = product_shape(eqn), eqn.params["dimension_numbers"]
    (result,) = types(eqn.outvars)
    params = eqn.params | {"dimension_numbers": (((0,), (0,)), ((), ())), "out_sharding": None}

    def product(a: jax.Array, b: jax.Array) -> list[jax.Array]:
        a = jnp.moveaxis(a, summed[0], range(-len(summed[0]), 0)).reshape(m, k)
        b = jnp.moveaxis(b, summed[1], range(len(summed[1]))).reshape(k, n)
        rows = lax.map(lambda row: eqn.primitive.bind(row, b, **params), a)
        return [rows.reshape(result.shape)]

    return product


def on_all_cores(eqn: core.JaxprEqn) -> Product | None:
    """Writes a product of medium size as a convolution with no spatial axis.

    XLA gives products to YNNPACK, which runs those of this size on one core. It turns this
    convolution into a product only after that choice, and then gives it to Eigen. That speeds up
    the benchmarks `lanes` and `small` by a quarter.
    """
    if not is_one_product(eqn) or isinstance(eqn.params["precision"], _ALGORITHMS):
        return None
    arrays, shape = types([*eqn.invars, *eqn.outvars]), product_shape(eqn)
    axes = [list(side) for pair in eqn.params["dimension_numbers"] for side in pair]
    is_plain = axes == [[arrays[0].ndim - 1], [0], [], []]  # A transposed operand would be copied.
    is_medium = min(shape) >= _MIN_SIDE and math.prod(shape) in _THREADED_BY_EIGEN
    is_single = all(x.dtype == jnp.float32 for x in arrays)
    return _convolution if is_plain and is_medium and is_single else None


def _convolution(a: jax.Array, b: jax.Array) -> list[jax.Array]:
    matrices, axes = (a.reshape(-1, len(b)), b.reshape(len(b), -1)), ("NC", "IO", "NC")
    product = lax.conv_general_dilated(
        *matrices, (), (), dimension_numbers=axes, precision="highest"
    )
    return [product.reshape(a.shape[:-1] + b.shape[1:])]
