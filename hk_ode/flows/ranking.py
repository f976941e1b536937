"""Ranks the rows of a failed solve by difficulty, which tells the retries where to look."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from .checks import align_left, as_carry, row_sum, wide_dtype

Field = Callable[[jax.Array, jax.Array], jax.Array]  # It comes from `lift`, so it is a pytree.

_EULER_STEPS = 64
_LARGE_LANE = 2**14  # Entries in the field's largest array.


def rank_rows(
    field: Field, x: jax.Array, t: jax.Array, finite: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Ranks the rows by difficulty, and counts the rows that stay finite.

    Rows that stay finite are ordered by how much their speed varies, and the others by how long
    they last.
    """
    in_turn = jax.default_backend() == "cpu" and _is_large_and_pure(field, x, t[0], finite.shape)
    variation = (_variation_in_turn if in_turn else _variation)(field, x, t, finite)
    difficulty = jnp.where(variation < 0, 1 - variation, variation / (1 + variation))
    difficulty = jnp.where(finite, difficulty, jnp.inf)
    if any(jax.typeof(difficulty).sharding.spec):  # A sort cannot cross a sharded axis.
        difficulty = jax.sharding.reshard(difficulty, jax.P())
    rank = jnp.argsort(jnp.argsort(difficulty.ravel())).astype(jnp.int32)
    rank = jnp.zeros_like(finite, jnp.int32) + rank.reshape(finite.shape)
    return rank, (difficulty <= 1).sum(dtype=jnp.int32)


@jax.jit
def _variation(field: Field, x: jax.Array, t: jax.Array, finite: jax.Array) -> jax.Array:
    """Returns the total variation of each row's relative speed, along fixed Euler steps.

    Under such steps, rows do not interact. A row that diverges is frozen, and its result is minus
    the number of steps that it missed.
    """
    h, ndims, dtype = (t[-1] - t[0]) / _EULER_STEPS, x.ndim - finite.ndim, wide_dtype(x)

    def advance(state: Any, _: None = None) -> tuple[Any, None]:
        time, y, old_speed, variation = state
        move = h.astype(x.dtype) * field(y, time)
        overflow = 0 * (y + move)
        speed = row_sum((jnp.abs(move) / (1 + jnp.abs(y)) + overflow).astype(dtype), ndims)
        total = variation + jnp.abs(speed - old_speed)
        is_regular = (variation >= 0) & jnp.isfinite(total)
        variation = jnp.where(is_regular, total, jnp.minimum(variation, 0) - 1)
        y = jnp.where(align_left(variation < 0, y), y, y + move)
        return (time + h, y, speed, variation), None

    zeros = jnp.zeros_like(finite, dtype)
    start = t[0], jnp.where(align_left(finite, x), x, 0), zeros, zeros
    start = as_carry(start, jax.eval_shape(advance, start)[0])
    return lax.scan(advance, start, length=_EULER_STEPS)[0][-1]


def _is_large_and_pure(field: Field, x: jax.Array, t: jax.Array, rows: tuple[int, ...]) -> bool:
    """An effect, such as a collective over the lanes of a `vmap`, needs all lanes at once."""
    traced = jax.make_jaxpr(field)(x, t)
    shapes = (getattr(var.aval, "shape", ()) for eqn in traced.eqns for var in eqn.outvars)
    sizes = (math.prod(shape) for shape in shapes if shape[: len(rows)] == rows)
    is_large = any(jax.export.is_symbolic_dim(size) or size >= _LARGE_LANE for size in sizes)
    return is_large and not traced.effects


_variation_in_turn = jax.custom_batching.custom_vmap(_variation)


@_variation_in_turn.def_vmap
def _over_lanes(size: int, mapped: Any, *args: Any) -> tuple[jax.Array, bool]:
    """Takes one lane at a time, as a solve does with large lanes on a CPU. That saves memory."""
    structure: Any
    leaves, structure = jax.tree.flatten(args)
    own = {i: leaves[i] for i, flag in enumerate(jax.tree.leaves(mapped)) if flag}

    def lane(fn: Callable[..., jax.Array], own: dict[int, jax.Array]) -> jax.Array:
        return fn(*structure.unflatten(own.get(i, x) for i, x in enumerate(leaves)))

    if any(jax.typeof(x).sharding.spec[0] for x in own.values()):  # A loop cannot cross that axis.
        return jax.vmap(partial(lane, _variation))(own), True
    return lax.map(partial(lane, _variation_in_turn), own), True
