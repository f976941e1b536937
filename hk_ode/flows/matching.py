"""Flow matching along straight lines from data to noise."""

from collections.abc import Callable
from typing import Any

import haiku as hk
import jax
import jax.numpy as jnp

from .base import check_count


def loss(
    velocity: Callable[[jax.Array, jax.Array], jax.Array],
    x: jax.Array,
    noise: Any,
    times: Any,
    event_ndims: int,
) -> jax.Array:
    """The mean of `(velocity((1 - s) x + s z, s) - (z - x))^2` over times `s` and a row's entries."""
    dtype = jnp.promote_types(x.dtype, jnp.float32)
    if jnp.ndim(jnp.asarray(times)) == 1:
        shares = jnp.asarray(times, dtype)
    else:
        count = check_count("times, unless it is a 1-D array,", times, 1)
        offsets = jax.random.uniform(hk.next_rng_key(), (count,), dtype)
        shares = (jnp.arange(count, dtype=dtype) + offsets) / count
    shape = (len(shares), *x.shape)
    if noise is None:
        noise = jax.random.normal(hk.next_rng_key(), shape, x.dtype)
    elif jnp.shape(noise) not in (x.shape, shape):
        raise ValueError(f"noise must have shape {x.shape} or {shape}, not {jnp.shape(noise)}.")

    def error(z: jax.Array, share: jax.Array) -> jax.Array:
        return velocity((x + share * (z - x)).astype(x.dtype), share) - (z - x)

    errors = hk.vmap(error, split_rng=False)(jnp.broadcast_to(noise, shape), shares)
    return jnp.square(errors).mean((0, *range(errors.ndim - event_ndims, errors.ndim)))
