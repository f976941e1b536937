"""Ranks the rows of a failed solve by difficulty, which tells the retries where to look."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from .checks import align_left, as_carry, row_sum, wide_dtype

Field = Callable[[jax.Array, jax.Array], jax.Array]

_EULER_STEPS = 64
_LARGE_LANE = 2**14  # Entries in the field's largest array.


def rank_rows(
    field: Field, x: jax.Array, t: jax.Array, finite: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Ranks the rows by difficulty, and counts the rows that stay finite.

    Args:
        field: a lifted function of the state and the time.
    """
    # Like a solve, this takes large lanes one at a time on a CPU, which saves memory. An effect,
    # such as a collective over the lanes, needs them all at once.
    traced = jax.make_jaxpr(field)(x, t[0])
    shapes = (getattr(var.aval, "shape", ()) for eqn in traced.eqns for var in eqn.outvars)
    sizes = (math.prod(shape) for shape in shapes if shape[: finite.ndim] == finite.shape)
    is_large = any(jax.export.is_symbolic_dim(size) or size >= _LARGE_LANE for size in sizes)
    in_turn = is_large and jax.default_backend() == "cpu" and not traced.effects
    return (_rank_in_turn if in_turn else _rank)(field, x, t, finite)


@jax.jit
def _rank(
    field: Field, x: jax.Array, t: jax.Array, finite: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Takes fixed steps of Euler's method, under which rows do not interact.

    Rows that stay finite are ordered by how much their speed varies, and the others by how long
    they last.
    """
    h, ndims, dtype = (t[-1] - t[0]) / _EULER_STEPS, x.ndim - finite.ndim, wide_dtype(x)

    def advance(state: Any, _: None = None) -> tuple[Any, None]:
        """A row that diverges is frozen, and counts the remaining steps."""
        time, y, old_speed, variation, frozen = state
        move = h.astype(x.dtype) * field(y, time)
        overflow = 0 * (y + move)
        speed = row_sum((jnp.abs(move) / (1 + jnp.abs(y)) + overflow).astype(dtype), ndims)
        variation += jnp.abs(speed - old_speed)
        diverged = ~jnp.isfinite(variation)
        y = jnp.where(align_left(diverged, y), y, y + move)
        return (time + h, y, speed, variation, frozen + diverged.astype(dtype)), None

    zeros = jnp.zeros_like(finite, dtype)
    start = t[0], jnp.where(align_left(finite, x), x, 0), zeros, zeros, zeros
    start = as_carry(start, jax.eval_shape(advance, start)[0])
    (*_, variation, frozen), _ = lax.scan(advance, start, length=_EULER_STEPS)
    difficulty = jnp.where(frozen > 0, 1 + frozen, variation / (1 + variation))
    difficulty = jnp.where(finite, difficulty, jnp.inf)
    if any(jax.typeof(difficulty).sharding.spec):  # A sort cannot cross a sharded axis.
        difficulty = jax.sharding.reshard(difficulty, jax.P())
    rank = jnp.argsort(jnp.argsort(difficulty.ravel())).astype(jnp.int32)
    rank = jnp.zeros_like(finite, jnp.int32) + rank.reshape(finite.shape)
    return rank, (difficulty <= 1).sum(dtype=jnp.int32)


_rank_in_turn = jax.custom_batching.custom_vmap(_rank)


@_rank_in_turn.def_vmap
def _over_lanes(size: int, mapped: Any, *args: Any) -> tuple[Any, tuple[bool, bool]]:
    leaves, structure = jax.tree.flatten(args)
    own = {i: leaves[i] for i, flag in enumerate(jax.tree.leaves(mapped)) if flag}

    def lane(rank: Callable[..., Any], own: dict[int, jax.Array]) -> Any:
        return rank(*structure.unflatten(own.get(i, x) for i, x in enumerate(leaves)))

    if any(jax.typeof(x).sharding.spec[0] for x in own.values()):  # A loop cannot cross that axis.
        return jax.vmap(partial(lane, _rank))(own), (True, True)
    return lax.map(partial(lane, _rank_in_turn), own), (True, True)
