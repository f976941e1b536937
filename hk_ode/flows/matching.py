"""Flow matching along shortest paths from data to noise."""

from collections.abc import Callable
from typing import Any

import haiku as hk
import jax
import jax.numpy as jnp

from .._tracing.lifting import StateUpdates, lift
from .checks import (
    align_left,
    as_floats,
    check_count,
    in_row,
    may_spoil_rows,
    promoting,
    read_fractions,
    wide_dtype,
)
from .manifolds import Manifold


def read_times(times: Any, rows: tuple[int, ...], dtype: Any) -> jax.Array:
    """Fractions of `T`, `(times, *rows)`: those given, or one drawn in each of so many parts."""
    ndim = jnp.ndim(jnp.asarray(times))
    if ndim == 1 or (ndim and rows):
        return read_fractions(times, dtype, "lie between 0 and 1", rows)
    count = check_count("times, unless it is a 1-D array,", times, 1)
    offsets = jax.random.uniform(hk.next_rng_key(), (count, *rows), dtype)
    return (align_left(jnp.arange(count, dtype=dtype), offsets) + offsets) / count


def read_noise(noise: Any, count: int, x: jax.Array) -> jax.Array:
    """`noise`, with a leading axis for `count` times."""
    noise, shape = as_floats(noise), (count, *x.shape)
    if noise.shape not in (x.shape, shape):
        raise ValueError(f"noise must have shape {x.shape} or {shape}, not {noise.shape}.")
    return jnp.broadcast_to(noise, shape)


def lost_rows(
    velocity: Callable[[jax.Array, jax.Array], jax.Array],
    x: jax.Array,
    context: Any,
    event_ndims: int,
) -> jax.Array:
    """The rows that are not finite, or whose context is not and so spoils their velocity.

    A field may give NaN in its context a meaning, so it is evaluated where there is one.
    """
    lost = in_row(~jnp.isfinite(x), event_ndims)
    leaves = [leaf for leaf in jax.tree.leaves(context) if may_spoil_rows(leaf, lost.shape)]
    if not leaves or hk.running_init():
        return lost

    def spoiled() -> jax.Array:
        return in_row(~jnp.isfinite(velocity(x, jnp.asarray(0.5, wide_dtype(x)))), event_ndims)

    with hk.with_rng(jax.random.key(0)):
        check = lift(spoiled, state_updates="discard")
    finite = jnp.stack([jnp.isfinite(leaf).all() for leaf in leaves]).all()
    return lost | jax.lax.cond(finite, lambda: jnp.zeros_like(jax.eval_shape(check)), check)


def loss(
    velocity: Callable[[jax.Array, jax.Array], jax.Array],
    x: jax.Array,
    noise: jax.Array,
    shares: jax.Array,
    event_ndims: int,
    state_updates: StateUpdates,
    manifold: Manifold,
) -> jax.Array:
    """The mean square of `velocity` less that of the path from `x` to `noise`, for each row."""
    shares = align_left(shares, noise) if shares.ndim > 1 else shares

    def error(z: jax.Array, share: jax.Array) -> jax.Array:
        with promoting():
            y, target = manifold.path(x, z, share)
        field = velocity(y.astype(x.dtype), share)
        with promoting():
            return field - target

    # As in a solve, the field runs once: its names, keys and writes are those of one call.
    if hk.running_init():
        errors = error(noise[0], shares[0])[None]
    else:
        lifted = lift(error, noise[0], shares[0], state_updates=state_updates)
        errors = jax.vmap(lifted)(noise, shares)
    return jnp.square(errors).mean((0, *range(errors.ndim - event_ndims, errors.ndim)))
