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
    may_have_non_finite_rows,
    promoting,
    read_fractions,
    wide_dtype,
)
from .manifolds import Manifold


def read_times(times: Any, rows: tuple[int, ...], dtype: Any) -> jax.Array:
    """Returns fractions of `T`, of shape `(times, *rows)`. A count gives a stratified sample."""
    ndim = jnp.ndim(jnp.asarray(times))
    if ndim == 1 or (ndim and rows):
        return read_fractions(times, dtype, "lie between 0 and 1", rows)
    count = check_count("times, unless it is a 1-D array,", times, 1)
    offsets = jax.random.uniform(hk.next_rng_key(), (count, *rows), dtype)
    return (align_left(jnp.arange(count, dtype=dtype), offsets) + offsets) / count


def read_noise(noise: Any, count: int, x: jax.Array) -> jax.Array:
    """Validates `noise`, and broadcasts it to have a leading axis for `count` times."""
    noise, shape = as_floats(noise), (count, *x.shape)
    if noise.shape not in (x.shape, shape):
        raise ValueError(f"noise must have shape {x.shape} or {shape}, not {noise.shape}.")
    return jnp.broadcast_to(noise, shape)


def invalid_rows(
    velocity: Callable[[jax.Array, jax.Array], jax.Array],
    x: jax.Array,
    context: Any,
    event_ndims: int,
) -> jax.Array:
    """Finds the rows that are not finite, or whose context gives a non-finite velocity.

    A field may handle NaN in its context on purpose, so a non-finite context is tested by
    evaluating the field.
    """
    invalid = in_row(~jnp.isfinite(x), event_ndims)
    leaves = [
        leaf for leaf in jax.tree.leaves(context) if may_have_non_finite_rows(leaf, invalid.shape)
    ]
    if not leaves or hk.running_init():
        return invalid

    def spoiled() -> jax.Array:
        return in_row(~jnp.isfinite(velocity(x, jnp.asarray(0.5, wide_dtype(x)))), event_ndims)

    with hk.with_rng(jax.random.key(0)):
        check = lift(spoiled, state_updates="discard")
    finite = jnp.stack([jnp.isfinite(leaf).all() for leaf in leaves]).all()
    return invalid | jax.lax.cond(finite, lambda: jnp.zeros_like(jax.eval_shape(check)), check)


def loss(
    velocity: Callable[[jax.Array, jax.Array], jax.Array],
    x: jax.Array,
    noise: jax.Array,
    fractions: jax.Array,
    event_ndims: int,
    state_updates: StateUpdates,
    manifold: Manifold,
) -> jax.Array:
    """Returns each row's mean squared error of `velocity` along the path from `x` to `noise`."""
    fractions = align_left(fractions, noise) if fractions.ndim > 1 else fractions

    def error(z: jax.Array, fraction: jax.Array) -> jax.Array:
        with promoting():
            y, target = manifold.path(x, z, fraction)
        field = velocity(y.astype(x.dtype), fraction)
        with promoting():
            return field - target

    # As in a solve, the field is traced once, so it has the module names, random keys and state
    # updates of a single call.
    if hk.running_init():
        errors = error(noise[0], fractions[0])[None]
    else:
        lifted = lift(error, noise[0], fractions[0], state_updates=state_updates)
        errors = jax.vmap(lifted)(noise, fractions)
    return jnp.square(errors).mean((0, *range(errors.ndim - event_ndims, errors.ndim)))
