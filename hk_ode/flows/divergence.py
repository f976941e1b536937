"""The divergence of a field that treats rows independently, from products with its Jacobian."""

import math
import warnings
from collections.abc import Callable

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

from .checks import row_sum, wide_dtype

Product = Callable[[jax.Array], jax.Array]

_AT_ONCE = 16  # Most products held in memory together.


def linearize(field: Product, y: jax.Array) -> tuple[jax.Array, Product]:
    """Calls `field` once. Returns its value and the product with its Jacobian.

    Forward mode is the cheaper one to differentiate again. A field with a `custom_vjp` lacks it
    and gets the transposed Jacobian, which has the same trace and norm.
    """
    dy, product = jax.linearize(field, y)
    if not _has_custom_vjp(jax.make_jaxpr(product)(y).jaxpr):
        return dy, product
    transposed = jax.linear_transpose(product, y)
    return dy, lambda v: transposed(v)[0]


def _has_custom_vjp(jaxpr: core.Jaxpr) -> bool:
    """In a linearized function, JAX stands `custom_lin` in for such a rule's missing JVP."""
    here = any(eqn.primitive is core.primitives.custom_lin_p for eqn in jaxpr.eqns)
    return here or any(map(_has_custom_vjp, core.subjaxprs(jaxpr)))


def warn_of_coupled_rows(product: Product, dy: jax.Array, event_ndims: int) -> None:
    """Moves the first row and then the last, and warns if another follows. It needs values."""
    rows = dy.shape[: dy.ndim - event_ndims]
    count = math.prod(rows)
    if count < 2 or dy.size == 0 or isinstance(dy, jax.core.Tracer):
        return
    for row in 0, count - 1:
        probe = np.zeros((count, dy.size // count))
        probe[row] = np.random.default_rng(0).normal(size=probe.shape[1])
        image = product(jnp.asarray(probe.reshape(dy.shape), dy.dtype) + jnp.zeros_like(dy))
        if (np.abs(np.delete(np.reshape(image, probe.shape), row, 0)) > 0).any():
            warnings.warn(
                f"hk_ode: the field couples the rows of y, {rows} of shape {dy.shape}, so the "
                "divergence and log-densities are wrong. Make all coupled axes part of the event, "
                "as event_ndims=3 does for a convolution, and use no statistics of the batch.",
                stacklevel=2,
            )
            return


def hutchinson(
    product: Product, y: jax.Array, event_ndims: int, noise: str, num_probes: int
) -> tuple[jax.Array, jax.Array]:
    """Unbiased estimates of each row's trace and squared Frobenius norm: `e.Je` and `|Je|^2`."""
    draw = jax.random.rademacher if noise == "rademacher" else jax.random.normal
    probes = draw(hk.next_rng_key(), (num_probes, *y.shape), y.dtype)
    trace, norm = _sum_over(lambda probe: _measure(product, probe, y, event_ndims), probes)
    return trace / num_probes, norm / num_probes


def exact(product: Product, y: jax.Array, event_ndims: int) -> tuple[jax.Array, jax.Array]:
    """Each row's trace and squared Frobenius norm, with one product for each dimension."""
    event = y.shape[y.ndim - event_ndims :]
    size = math.prod(event)

    def measure(i: jax.Array) -> tuple[jax.Array, jax.Array]:
        unit = jax.nn.one_hot(i, size, dtype=y.dtype).reshape(event)
        return _measure(product, unit, y, event_ndims)

    return _sum_over(measure, jnp.arange(size))


def _measure(
    product: Product, probe: jax.Array, y: jax.Array, event_ndims: int
) -> tuple[jax.Array, jax.Array]:
    # Adding zeros gives the probe the type of y: its shape, and how it lies on devices.
    probe = jnp.broadcast_to(probe, y.shape) + jnp.zeros_like(y)
    image = product(probe).astype(wide_dtype(y))
    return row_sum(probe.astype(image.dtype) * image, event_ndims), row_sum(image**2, event_ndims)


def _sum_over(measure: Callable, items: jax.Array) -> tuple[jax.Array, jax.Array]:
    if len(items) == 1:
        return measure(items[0])
    traces, norms = lax.map(measure, items, batch_size=_AT_ONCE)
    return traces.sum(0), norms.sum(0)
