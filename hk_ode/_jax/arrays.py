"""Masking and indexing for arrays whose leading axis indexes lanes, the elements of a `vmap`."""

from functools import partial
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from . import cpu

T = TypeVar("T")


def align_left(flags: jax.Array, x: jax.Array) -> jax.Array:
    """Reshapes `flags` to broadcast against the leading axes of `x`."""
    return flags.reshape(flags.shape + (1,) * (x.ndim - flags.ndim))


def column(time: jax.Array, y: jax.Array) -> jax.Array:
    """Adds an axis to `time` and casts it, so that it can multiply the states `y`."""
    return time[..., None].astype(y.dtype)


def before(count: jax.Array, length: int) -> jax.Array:
    """Returns a mask along a new last axis of `length`, whose first `count` entries are true."""
    index = lax.broadcasted_iota(count.dtype, (*count.shape, length), count.ndim)
    return index < count[..., None]


def count_up_to(rows: jax.Array, limit: jax.Array, inclusive: Any = True) -> jax.Array:
    """Counts the entries of each sorted row that are below its `limit`, or equal if `inclusive`."""
    if rows.shape[1] <= 1024:  # Up to this length, comparing every entry is faster than bisection.
        below, up_to = (op(rows, limit[:, None]).sum(1, dtype=jnp.int32) for op in (lax.lt, lax.le))
    else:
        search = (partial(jnp.searchsorted, side=side) for side in ("left", "right"))
        below, up_to = (jax.vmap(fn)(rows, limit) for fn in search)
    return up_to if inclusive is True else jnp.where(inclusive, up_to, below)


def chosen_first(flags: jax.Array, count: int) -> jax.Array:
    """Returns `count` distinct indices, starting with those at which `flags` is true."""
    return jnp.argsort(~flags)[:count]


def row_maxima(arrays: list[jax.Array]) -> list[jax.Array]:
    """Computes the maxima over the last axis of non-negative arrays, in a single kernel."""
    zeros = [jnp.zeros((), x.dtype) for x in arrays]
    return lax.reduce(arrays, zeros, lambda a, b: list(map(lax.max, a, b)), [arrays[0].ndim - 1])


def select(flags: jax.Array, a: T, b: T) -> T:
    """The pytree `a` in lanes where `flags` is set, and `b` in the others."""
    return jax.tree.map(lambda a, b: jnp.where(align_left(flags, a), a, b), a, b)


def zero_unless(wanted: jax.Array, x: jax.Array) -> jax.Array:
    """`x` where `wanted`, and 0 elsewhere, even where `x` is NaN."""
    return jnp.where(align_left(wanted, x), x, jnp.zeros((), x.dtype))


def nan_where(bad: jax.Array, x: jax.Array) -> jax.Array:
    """Sets `x` to NaN where `bad`. It multiplies, so that derivatives there are NaN and not 0."""
    return x * align_left(jnp.where(bad, jnp.nan, 1).astype(x.dtype), x)


def with_value(value: jax.Array, x: jax.Array) -> jax.Array:
    """`value`, with the derivative of `x`, which must be finite."""
    return lax.stop_gradient(value) + (x - lax.stop_gradient(x))


@jax.custom_jvp
def moving_as(value: jax.Array, x: jax.Array) -> jax.Array:
    """`value`, with the derivative of `x`. `x` is computed only under differentiation."""
    return value


moving_as.defjvp(lambda primals, tangents: (moving_as(*primals), tangents[1]))


def scatter(x: jax.Array, index: Any, new: jax.Array) -> jax.Array:
    """Returns `x` with `new` at `index`. Indices that are out of bounds are ignored.

    A GPU scatters elements wider than 64 bits serially, so the real and imaginary parts of
    complex128 are scattered separately.
    """
    if x.dtype == jnp.complex128 and not cpu.is_target():
        return lax.complex(scatter(x.real, index, new.real), scatter(x.imag, index, new.imag))
    return x.at[index].set(new, mode="drop")


def buffer_of(entry: T, length: int) -> T:
    """Zeros with room for `length` pytrees like `entry`, along a new second axis."""
    return jax.tree.map(lambda x: jnp.zeros((len(x), length, *x.shape[1:]), x.dtype), entry)


def read(buffer: T, index: jax.Array) -> T:
    """The entry at one `index` of the second axis, for all lanes."""

    def one(x: jax.Array) -> jax.Array:
        return lax.dynamic_index_in_dim(x, index, 1, keepdims=False, allow_negative_indices=False)

    return jax.tree.map(one, buffer)


def write(buffer: T, index: jax.Array, entry: T) -> T:
    """`buffer` with `entry` at one `index` of the second axis, for all lanes."""

    def one(x: jax.Array, new: jax.Array) -> jax.Array:
        return lax.dynamic_update_index_in_dim(x, new, index, 1, allow_negative_indices=False)

    return jax.tree.map(one, buffer, entry)
