"""Flow matching along straight lines from data to noise."""

from collections.abc import Callable
from typing import Any

import haiku as hk
import jax
import jax.numpy as jnp

from .._tracing.lifting import StateUpdates, lift
from .base import check_count, promoting, read_shares, wide_dtype


def loss(
    velocity: Callable[[jax.Array, jax.Array], jax.Array],
    x: jax.Array,
    noise: Any,
    times: Any,
    event_ndims: int,
    state_updates: StateUpdates,
) -> jax.Array:
    """The mean of `(velocity(x + s (z - x), s) - (z - x))^2` over times `s` and row entries."""
    dtype = wide_dtype(x)
    if jnp.ndim(jnp.asarray(times)) == 1:
        shares = read_shares(times, dtype, whole_way=False)
    else:
        count = check_count("times, unless it is a 1-D array,", times, 1)
        offsets = jax.random.uniform(hk.next_rng_key(), (count,), dtype)
        shares = (jnp.arange(count, dtype=dtype) + offsets) / count
    shape = (len(shares), *x.shape)
    if noise is None:
        noise = jax.random.normal(hk.next_rng_key(), shape, x.dtype)
    noise = jnp.asarray(noise)
    if noise.shape not in (x.shape, shape):
        raise ValueError(f"noise must have shape {x.shape} or {shape}, not {noise.shape}.")
    noise = jnp.broadcast_to(noise, shape)

    def error(z: jax.Array, share: jax.Array) -> jax.Array:
        with promoting():
            y, target = (x + share * (z - x)).astype(x.dtype), z - x
        field = velocity(y, share)
        with promoting():
            return field - target

    # As in a solve, the field runs once: its names, keys and writes are those of one call.
    if hk.running_init():
        errors = error(noise[0], shares[0])[None]
    else:
        lifted = lift(error, noise[0], shares[0], state_updates=state_updates)
        errors = jax.vmap(lifted)(noise, shares)
    return jnp.square(errors).mean((0, *range(errors.ndim - event_ndims, errors.ndim)))
