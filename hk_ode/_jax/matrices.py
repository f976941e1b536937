"""One square matrix per lane, in an array of shape `(lanes, rows, columns)`."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from .arrays import read
from .cpu import computed_once
from .manual_axes import repeat

# Up to this size, elimination in all lanes at once is faster than a library call for each.
_SMALL = 12


def times(matrix: jax.Array, vectors: jax.Array) -> jax.Array:
    """The products with `vectors`, of shape `(lanes, count, columns)`, in full precision."""
    if matrix.shape[-1] > _SMALL:
        return jnp.einsum("lij,lkj->lki", matrix, vectors, precision="highest")
    # Unlike a reduction, these sums fuse with the operations around them.
    pairs = zip(
        jnp.unstack(matrix, axis=-1), jnp.unstack(computed_once(vectors), axis=-1), strict=True
    )
    first, *others = (column[:, None] * entry[..., None] for column, entry in pairs)
    return computed_once(sum(others, first))


def identity_like(matrix: jax.Array) -> jax.Array:
    return jnp.eye(matrix.shape[-1], dtype=matrix.dtype)[None]


@jax.custom_jvp
def inverse(matrix: jax.Array) -> jax.Array:
    """The inverse, which is not finite for a singular matrix. Pivots ignore the scales of rows."""
    scales = jnp.abs(matrix).max(-1, keepdims=True)
    invert = jnp.linalg.inv if matrix.shape[-1] > _SMALL else _gauss_jordan
    return invert(matrix / scales) / scales.mT


@inverse.defjvp
def _inverse_jvp(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    result = inverse(*primals)
    return result, -times(result.mT, times(tangents[0].mT, result))


def _gauss_jordan(matrix: jax.Array) -> jax.Array:
    rows = jnp.arange(matrix.shape[-1], dtype=jnp.int32)[None, :, None]

    def eliminate(i: jax.Array, both: jax.Array) -> jax.Array:
        column = lax.dynamic_index_in_dim(both, i, 2, allow_negative_indices=False)
        best = lax.argmax(jnp.where(rows >= i, jnp.abs(column), -1), 1, jnp.int32)[:, None]
        pivot = jnp.take_along_axis(both, best, 1, mode="promise_in_bounds")
        pivot /= lax.dynamic_index_in_dim(pivot, i, 2, allow_negative_indices=False)
        both = jnp.where(rows == best, read(both, i)[:, None], both)
        column = jnp.where(rows == best, read(column, i)[:, None], column)
        return jnp.where(rows == i, pivot, both - column * pivot)

    both = jnp.concatenate([matrix, jnp.broadcast_to(identity_like(matrix), matrix.shape)], 2)
    return jnp.split(repeat(rows.size, eliminate, both), 2, 2)[1]
