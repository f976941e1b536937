"""Solves again without the rows that fail a solve, since all rows share its steps and its status.

A field and its context are opaque, so rows cannot be solved apart. They can be held still, though.
After a failure, a cheap pass ranks the rows by difficulty, and a bisection in that order finds
those that can be solved. Every attempt is an iteration of one loop, so the solve is compiled once,
and it runs once if it succeeds.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero, zero_from_primal

from .._solution import Status
from .._tracing.lifting import lift
from .checks import row_sum, wide_dtype

# From the rows that move to the solve's values and its status. It is a pytree, as `lift` makes it.
Attempt = Callable[[jax.Array], tuple[Any, jax.Array]]

_EULER_STEPS = 64
# Once this many rows in succession have failed, all harder ones are taken to fail too. Otherwise a
# field that is NaN everywhere would take one attempt for each row.
_MOST_MISSES = 16


class Rows(NamedTuple):
    """What the search reads of a solve."""

    field: Callable[[jax.Array, jax.Array], jax.Array]  # Lifted, and without the divergence.
    x: jax.Array
    t: jax.Array
    finite: jax.Array  # Whether each row of `x` is.


class Outcome(NamedTuple):
    values: Any  # Those of the last attempt.
    moved: jax.Array  # The rows that took part in it. If none can be solved, all do.
    status: jax.Array  # That of the first attempt that failed, or OK.


class _Search(NamedTuple):
    outcome: Outcome
    rank: jax.Array  # Of each row, from the easiest.
    solved: jax.Array  # The rows that are known to succeed.
    start: jax.Array  # The next attempt adds the rows of ranks `start` to `start + size` to those.
    size: jax.Array
    misses: jax.Array
    running: jax.Array


@jax.custom_jvp
def without_failing_rows(attempt: Attempt, rows: Rows) -> Outcome:
    """The attempt on all finite rows or, if that fails, on those that can be solved."""
    count, zero = rows.finite.sum(dtype=jnp.int32), jnp.int32(0)
    none = jnp.zeros_like(rows.finite)
    rank = jnp.zeros_like(none, jnp.int32)
    search = _Search(Outcome(None, none, zero), rank, none, zero, count, zero, jnp.array(True))
    step = partial(_step, attempt, rows, count)
    blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(step, search))
    search = search._replace(outcome=search.outcome._replace(values=blank.outcome.values))
    # Inside `shard_map`, the carry must vary over the same mesh axes as the result of a step.
    search = jax.tree.map(lambda x, y: x if x is y else jnp.where(True, x, y), search, blank)
    return lax.while_loop(lambda search: in_any_lane(search.running), step, search).outcome


@partial(without_failing_rows.defjvp, symbolic_zeros=True)
def _jvp(primals: tuple[Attempt, Rows], tangents: tuple[Any, Any]) -> tuple[Outcome, Outcome]:
    """Each attempt is linearized, so the derivative of the last needs no further solve."""
    attempt, rows = primals
    structure: Any
    leaves, structure = jax.tree.flatten(attempt)
    dots = dict(enumerate(jax.tree.leaves(tangents[0])))
    dots = {i: dot for i, dot in dots.items() if not isinstance(dot, SymbolicZero)}
    perturbed = {i: leaves[i] for i in dots}

    def linearized(moved: jax.Array) -> tuple[Any, jax.Array]:
        def at(perturbed: dict[int, Any]) -> tuple[Any, jax.Array]:
            return structure.unflatten([perturbed.get(i, x) for i, x in enumerate(leaves)])(moved)

        values, derivative, status = jax.linearize(at, perturbed, has_aux=True)
        return (values, lift(derivative, perturbed)), status

    (values, derivative), *others = without_failing_rows(lift(linearized, rows.finite), rows)
    zeros = zero_from_primal(others, symbolic_zeros=True)
    return Outcome(values, *others), Outcome(derivative(dots), *zeros)


def _step(attempt: Attempt, rows: Rows, count: jax.Array, search: _Search) -> _Search:
    """One attempt. A lane whose search has ended repeats its last."""
    outcome, rank, solved, start, size, misses, _ = search
    moved = rows.finite & (solved | (rank >= start) & (rank < start + size) & (start < count))
    moved |= ~moved.any()
    values, status = attempt(moved)
    ok, was_ok = status == Status.OK.value, outcome.status == Status.OK.value
    is_last = (start >= count) | ok & (start + size >= count)

    is_miss = ~ok & (size <= 1)
    misses = jnp.where(ok, 0, misses + is_miss.astype(misses.dtype))
    start = jnp.where(ok | is_miss, start + size, start)
    start = jnp.where(is_last | (misses >= _MOST_MISSES), count, start)
    size = jnp.clip(jnp.where(ok, 2 * size, size // 2), 1, count - start)

    first_failure = was_ok & ~ok
    ranked, regular = _ranking(rows, jnp.where(in_any_lane(first_failure), _EULER_STEPS, 0))
    rank = jnp.where(first_failure, ranked, rank)
    size = jnp.where(first_failure & (regular > 0) & (regular < count), regular, size)
    outcome = Outcome(values, moved, jnp.where(was_ok, status, outcome.status))
    return _Search(outcome, rank, jnp.where(ok, moved, solved), start, size, misses, ~is_last)


def _ranking(rows: Rows, steps: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Each row's rank under Euler's method, whose rows do not interact, and how many stay finite.

    Rows that stay finite are ordered by their error, and the others by how long they last.
    """
    field, x, t, finite = rows
    h, ndims, dtype = (t[-1] - t[0]) / _EULER_STEPS, x.ndim - finite.ndim, wide_dtype(x)

    def advance(i: jax.Array, carry: Any) -> Any:
        y, before, error, difficulty = carry
        move = h.astype(x.dtype) * field(y, t[0] + i.astype(h.dtype) * h)
        error += row_sum((jnp.abs(move - before) / (1 + jnp.abs(y))).astype(dtype), ndims)
        lost = jnp.maximum(difficulty, 1) + 1
        return y + move, move, error, jnp.where(jnp.isfinite(error), error / (1 + error), lost)

    zeros = jnp.zeros_like(finite, dtype)
    carry = x, jnp.zeros_like(x), zeros, zeros
    blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(advance, steps, carry))
    *_, difficulty = lax.fori_loop(0, steps, advance, jax.tree.map(jnp.add, carry, blank))
    difficulty = jnp.where(finite, difficulty, jnp.inf)
    if any(jax.typeof(difficulty).sharding.spec):  # A sort cannot cross a sharded axis.
        difficulty = jax.sharding.reshard(difficulty, jax.P())
    difficulty = difficulty.ravel()
    order, places = jnp.argsort(difficulty), jnp.arange(finite.size, dtype=jnp.int32)
    rank = jnp.zeros_like(finite, jnp.int32) + places.at[order].set(places).reshape(finite.shape)
    return rank, (difficulty <= 1).sum(dtype=jnp.int32)


@jax.custom_batching.custom_vmap
def in_any_lane(flag: jax.Array) -> jax.Array:
    """Under `vmap` this is one flag, so a loop on it keeps what the lanes share unmapped."""
    return flag


@in_any_lane.def_vmap
def _over_lanes(size: int, mapped: Any, flags: jax.Array) -> tuple[jax.Array, bool]:
    return in_any_lane(flags.any()), False
