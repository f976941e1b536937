"""The divergence of a field that treats rows independently, from products with its Jacobian."""

import math
from collections.abc import Callable

import haiku as hk
import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core

from . import overrides
from .checks import check_choice, row_sum, wide_dtype

Product = Callable[[jax.Array], jax.Array]

DIVERGENCES = ("hutchinson", "exact")

_LARGEST_EXACT_EVENT = 256  # By default. The exact divergence takes a product for each entry.
_MOST_PRODUCTS, _MOST_ENTRIES = 16, 2**18  # Of the probes that are held in memory together.


def is_estimated(of_call: str | None, of_func: str | None) -> bool:
    """Whether the user chose Hutchinson's estimate, or else the enclosing call accepts it."""
    chosen = _chosen(of_call, of_func)
    return chosen == "hutchinson" if chosen else not overrides.current().get("exact_by_default")


def _chosen(of_call: str | None, of_func: str | None) -> str | None:
    chosen = overrides.current().get("divergence") or of_call or of_func
    check_choice("divergence", chosen or None, (None, *DIVERGENCES))
    return chosen


def choose(of_call: str | None, of_func: str | None, event_size: int) -> str:
    """The divergence that the user chose, or else the one that the enclosing call needs."""
    if is_estimated(of_call, of_func):
        return "hutchinson"
    if event_size > _LARGEST_EXACT_EVENT and not _chosen(of_call, of_func):
        raise ValueError(
            f"The exact density of an event of {event_size} entries costs {event_size} Jacobian "
            f"products per evaluation, so above {_LARGEST_EXACT_EVENT} you must choose. Pass "
            'divergence="exact" for the density, or divergence="hutchinson" for an unbiased '
            "estimate of its logarithm, which is_training=True also gives."
        )
    return "exact"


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


def hutchinson(
    product: Product, y: jax.Array, event_ndims: int, noise: str, num_probes: int
) -> tuple[jax.Array, jax.Array]:
    """Unbiased estimates of each row's trace and squared Frobenius norm: `e.Je` and `|Je|^2`."""
    draw = jax.random.rademacher if noise == "rademacher" else jax.random.normal
    probes = draw(hk.next_rng_key(), (num_probes, *y.shape), y.dtype)
    trace, norm = _sum_over(lambda probe: _measure(product, probe, y, event_ndims), probes, y)
    return trace / num_probes, norm / num_probes


def exact(product: Product, y: jax.Array, event_ndims: int) -> tuple[jax.Array, jax.Array]:
    """Each row's trace and squared Frobenius norm, with one product for each dimension."""
    event = y.shape[y.ndim - event_ndims :]
    size = math.prod(event)

    def measure(i: jax.Array) -> tuple[jax.Array, jax.Array]:
        unit = jax.nn.one_hot(i, size, dtype=y.dtype).reshape(event)
        return _measure(product, unit, y, event_ndims)

    return _sum_over(measure, jnp.arange(size), y)


def _measure(
    product: Product, probe: jax.Array, y: jax.Array, event_ndims: int
) -> tuple[jax.Array, jax.Array]:
    # Adding zeros gives the probe the type of y: its shape, and how it lies on devices.
    probe = jnp.broadcast_to(probe, y.shape) + jnp.zeros_like(y)
    image = product(probe).astype(wide_dtype(y))
    return row_sum(probe.astype(image.dtype) * image, event_ndims), row_sum(image**2, event_ndims)


def _sum_over(measure: Callable, items: jax.Array, y: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The memory that this needs does not grow with the number of items, nor does a gradient's."""
    if len(items) == 1:
        return measure(items[0])
    fitting = 1 if jax.export.is_symbolic_dim(y.size) else _MOST_ENTRIES // max(y.size, 1)
    at_once = min(max(fitting, 1), _MOST_PRODUCTS)
    if len(items) > _MOST_PRODUCTS:
        measure = jax.checkpoint(measure, prevent_cse=False)
    traces, norms = lax.map(measure, items, batch_size=at_once)
    return traces.sum(0), norms.sum(0)
