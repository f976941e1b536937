"""One square matrix per lane, in an array of shape `(lanes, rows, columns)`."""

from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from .arrays import read
from .cpu import computed_once
from .manual_axes import repeat

# Up to this size, eliminating in all lanes at once is faster than one library call per lane.
_SMALL = 12


def times(matrix: jax.Array, vectors: jax.Array) -> jax.Array:
    """Multiplies `vectors`, of shape `(lanes, count, columns)`, by `matrix` in full precision."""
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
    """Inverts with scaled partial pivoting. The result is not finite for a singular matrix."""
    is_small, sizes = matrix.shape[-1] <= _SMALL, jnp.abs(matrix)
    # XLA's reductions are slow over a short axis.
    scales = reduce(jnp.maximum, jnp.unstack(sizes, axis=-1)) if is_small else sizes.max(-1)
    invert = _gauss_jordan if is_small else jnp.linalg.inv
    return invert(matrix / scales[:, :, None]) / scales[:, None]


@inverse.defjvp
def _inverse_jvp(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    result = inverse(*primals)
    return result, -times(result.mT, times(tangents[0].mT, result))


def _gauss_jordan(matrix: jax.Array) -> jax.Array:
    """Eliminates in place and swaps no rows, so the result needs a permutation at the end."""
    indices = jnp.arange(matrix.shape[-1], dtype=jnp.int32)[None]
    take = partial(jnp.take_along_axis, mode="promise_in_bounds")

    def eliminate(i: jax.Array, carry: Any) -> Any:
        a, row_of_column, column_of_row = carry  # `column_of_row` is -1 until that row is a pivot.
        column, is_own = read(a.mT, i), indices[:, None] == i
        best = lax.argmax(jnp.where(column_of_row < 0, jnp.abs(column), -1), 1, jnp.int32)[:, None]
        pivot = jnp.where(is_own, 1, take(a, best[:, None], 1)) / take(column, best, 1)[:, None]
        others = jnp.where(is_own, 0, a) - column[:, :, None] * pivot
        return (
            jnp.where((indices == best)[:, :, None], pivot, others),
            jnp.where(indices == i, best, row_of_column),
            jnp.where(indices == best, i, column_of_row),
        )

    unset = jnp.full(matrix.shape[:2], -1, jnp.int32)
    a, rows, columns = repeat(indices.size, eliminate, (matrix, unset, unset))
    # With NaN in a column, a row can be chosen twice and another never.
    return take(take(a, rows[:, :, None], 1), jnp.maximum(columns, 0)[:, None], 2)
