"""The divergence of a field that treats rows independently, from Jacobian-vector products."""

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

# The largest event whose divergence is exact by default. It costs one product per entry.
_LARGEST_EXACT_EVENT = 256
# Limits on the number and the total size of the probes that are in memory at once.
_MAX_PRODUCTS, _MAX_ENTRIES = 16, 2**18


def is_estimated(call_choice: str | None, func_choice: str | None) -> bool:
    """Returns whether Hutchinson's estimate was chosen, or is the enclosing call's default."""
    chosen = _chosen(call_choice, func_choice)
    return chosen == "hutchinson" if chosen else not overrides.current().get("exact_by_default")


def _chosen(call_choice: str | None, func_choice: str | None) -> str | None:
    chosen = overrides.current().get("divergence") or call_choice or func_choice
    check_choice("divergence", chosen or None, (None, *DIVERGENCES))
    return chosen


def choose(call_choice: str | None, func_choice: str | None, event_size: int) -> str:
    """Returns the divergence that the user chose, or else the enclosing call's default."""
    if is_estimated(call_choice, func_choice):
        return "hutchinson"
    if event_size > _LARGEST_EXACT_EVENT and not _chosen(call_choice, func_choice):
        raise ValueError(
            f"The exact density of an event of {event_size} entries costs {event_size} Jacobian "
            f"products per evaluation, so it is the default only up to {_LARGEST_EXACT_EVENT} "
            'entries. Pass divergence="exact" to compute it anyway, or divergence="hutchinson" for '
            "an unbiased estimate of the log-density, which is_training=True also gives."
        )
    return "exact"


def linearize(field: Product, y: jax.Array) -> tuple[jax.Array, Product]:
    """Calls `field` once, and returns its value and its Jacobian-vector product function.

    Forward mode is preferred because it is cheaper to differentiate again. A field with a
    `custom_vjp` has no forward mode, so it uses the transposed Jacobian, which has the same trace
    and norm.
    """
    dy, product = jax.linearize(field, y)
    if not _has_custom_vjp(jax.make_jaxpr(product)(y).jaxpr):
        return dy, product
    transposed = jax.linear_transpose(product, y)
    return dy, lambda v: transposed(v)[0]


def _has_custom_vjp(jaxpr: core.Jaxpr) -> bool:
    """Looks for `custom_lin`, which JAX puts in place of a `custom_vjp` when it linearizes."""
    here = any(eqn.primitive is core.primitives.custom_lin_p for eqn in jaxpr.eqns)
    return here or any(map(_has_custom_vjp, core.subjaxprs(jaxpr)))


def hutchinson(
    product: Product, y: jax.Array, event_ndims: int, noise: str, num_probes: int
) -> tuple[jax.Array, jax.Array]:
    """Estimates each row's Jacobian trace and squared Frobenius norm as `e.Je` and `|Je|^2`.

    Both estimates are unbiased.
    """
    draw = jax.random.rademacher if noise == "rademacher" else jax.random.normal
    probes = draw(hk.next_rng_key(), (num_probes, *y.shape), y.dtype)
    trace, norm = _sum_over(lambda probe: _measure(product, probe, y, event_ndims), probes, y)
    return trace / num_probes, norm / num_probes


def exact(product: Product, y: jax.Array, event_ndims: int) -> tuple[jax.Array, jax.Array]:
    """Computes each row's trace and squared Frobenius norm, with one product per dimension."""
    event = y.shape[y.ndim - event_ndims :]
    size = math.prod(event)

    def measure(i: jax.Array) -> tuple[jax.Array, jax.Array]:
        unit = jax.nn.one_hot(i, size, dtype=y.dtype).reshape(event)
        return _measure(product, unit, y, event_ndims)

    return _sum_over(measure, jnp.arange(size), y)


def _measure(
    product: Product, probe: jax.Array, y: jax.Array, event_ndims: int
) -> tuple[jax.Array, jax.Array]:
    # Adding zeros gives the probe the same type as y, including its shape and sharding.
    probe = jnp.broadcast_to(probe, y.shape) + jnp.zeros_like(y)
    image = product(probe).astype(wide_dtype(y))
    return row_sum(probe.astype(image.dtype) * image, event_ndims), row_sum(image**2, event_ndims)


def _sum_over(measure: Callable, items: jax.Array, y: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Sums `measure` over `items` in batches.

    The working memory of the sum and of its gradient does not grow with the number of items.
    """
    if len(items) == 1:
        return measure(items[0])
    fitting = 1 if jax.export.is_symbolic_dim(y.size) else _MAX_ENTRIES // max(y.size, 1)
    at_once = min(max(fitting, 1), _MAX_PRODUCTS)
    if len(items) > _MAX_PRODUCTS:
        measure = jax.checkpoint(measure, prevent_cse=False)
    traces, norms = lax.map(measure, items, batch_size=at_once)
    return traces.sum(0), norms.sum(0)
