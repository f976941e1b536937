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
    return from_right(vectors, matrix.mT)


def from_right(vectors: jax.Array, matrix: jax.Array) -> jax.Array:
    """Computes `vectors @ matrix`. It reads whole rows, so in a loop it is faster than `times`."""
    if matrix.shape[-2] > _SMALL:
        return jnp.matmul(vectors, matrix, precision="highest")
    # Unlike a reduction, these sums fuse with the operations around them.
    pairs = zip(
        jnp.unstack(matrix, axis=-2), jnp.unstack(computed_once(vectors), axis=-1), strict=True
    )
    first, *others = (row[:, None] * entry[..., None] for row, entry in pairs)
    return computed_once(sum(others, first))


def identity_like(matrix: jax.Array) -> jax.Array:
    return jnp.eye(matrix.shape[-1], dtype=matrix.dtype)[None]


@jax.custom_jvp
def inverse(matrix: jax.Array) -> jax.Array:
    """Inverts with scaled partial pivoting. The result is not finite for a singular matrix."""
    if matrix.shape[-1] <= _SMALL:
        # With the lanes last, XLA vectorises every operation over them.
        return jnp.moveaxis(_gauss_jordan(computed_once(jnp.moveaxis(matrix, 0, -1))), -1, 0)
    scales = jnp.abs(matrix).max(-1)
    return jnp.linalg.inv(matrix / scales[:, :, None]) / scales[:, None]


@inverse.defjvp
def _inverse_jvp(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    result = inverse(*primals)
    return result, -times(result.mT, times(tangents[0].mT, result))


def _gauss_jordan(matrix: jax.Array) -> jax.Array:
    """Inverts an array of shape `(rows, columns, lanes)`.

    It eliminates in place and swaps no rows, so the result needs a permutation at the end.
    """
    indices = jnp.arange(len(matrix), dtype=jnp.int32)[:, None]
    take = partial(jnp.take_along_axis, mode="promise_in_bounds")
    # XLA's reductions are slow over a short axis.
    scales = reduce(jnp.maximum, jnp.unstack(jnp.abs(matrix), axis=1))

    def eliminate(i: jax.Array, carry: Any) -> Any:
        a, row_of_column, column_of_row = carry  # `column_of_row` is -1 until that row is a pivot.
        column, is_own = computed_once(read(a, i)), indices == i
        best = lax.argmax(jnp.where(column_of_row < 0, jnp.abs(column), -1), 0, jnp.int32)[None]
        is_best = indices == best
        pivot = computed_once(jnp.where(is_own, 1, _row(a, is_best)) / _row(column, is_best)[None])
        others = jnp.where(is_own[None], 0, a) - column[:, None] * pivot[None]
        return (
            jnp.where(is_best[:, None], pivot[None], others),
            jnp.where(is_own, best, row_of_column),
            jnp.where(is_best, i, column_of_row),
        )

    unset = jnp.full(matrix.shape[1:], -1, jnp.int32)
    a, rows, columns = repeat(len(matrix), eliminate, (matrix / scales[:, None], unset, unset))
    # With NaN in a column, a row can be chosen twice and another never.
    return take(take(a, rows[:, None], 0), jnp.maximum(columns, 0)[None], 1) / scales[None]


def _row(a: jax.Array, is_chosen: jax.Array) -> jax.Array:
    """Returns each lane's chosen row of `a`. Selecting it is faster than gathering it."""
    row, *others = jnp.unstack(a)
    for flags, other in zip(jnp.unstack(is_chosen)[1:], others, strict=True):
        row = jnp.where(flags, other, row)
    return row
