"""Retries a failed solve without the rows that caused the failure.

All rows share the steps and the status of a solve. The field and its context are opaque, so rows
cannot be solved separately, but they can be frozen. After a failure, a cheap pass ranks the rows by
difficulty, and a bisection in that order finds the rows that can be solved. Every attempt is an
iteration of the same loop, so the solve is compiled only once, and runs only once if it succeeds.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero, zero_from_primal

from .._odeint import solve
from .._solution import Status
from .._solvers import Euler
from .._tracing.lifting import lift
from .checks import align_left, in_row, row_sum, wide_dtype

# Maps a mask of the active rows to the solve's values and status. It comes from `lift`, so it is a
# pytree.
Attempt = Callable[[jax.Array], tuple[Any, jax.Array]]

_EULER_STEPS = 64
# After this many consecutive rows have failed, all harder rows are assumed to fail too. Otherwise a
# field that is NaN everywhere would need one attempt per row.
_MAX_CONSECUTIVE_FAILURES = 16


class Rows(NamedTuple):
    """The parts of a solve that the search needs."""

    finite: jax.Array  # Whether each row is finite.
    ranking: Callable[[], tuple[jax.Array, jax.Array]]  # `rank_rows`, lifted with its arguments.


class Outcome(NamedTuple):
    values: Any  # The values from the last attempt.
    active: jax.Array  # The rows in that attempt. If no row can be solved, all are included.
    status: jax.Array  # The status of the first attempt that failed, or OK.


class _Search(NamedTuple):
    outcome: Outcome
    rank: jax.Array  # The rank of each row, from the easiest to the hardest.
    solved: jax.Array  # The rows that are known to succeed.
    # The next attempt adds the rows of ranks `start` to `start + size` to the solved rows. The
    # search has ended once `start` exceeds the number of finite rows.
    start: jax.Array
    size: jax.Array
    failures: jax.Array


@jax.custom_jvp
def without_failing_rows(attempt: Attempt, rows: Rows) -> Outcome:
    """Runs `attempt` on all finite rows or, if that fails, on the rows that can be solved."""
    count, zero = rows.finite.sum(dtype=jnp.int32), jnp.int32(0)
    none = jnp.zeros_like(rows.finite)
    rank = jnp.zeros_like(none, jnp.int32)
    search = _Search(Outcome(None, none, zero), rank, none, zero, count, zero)
    step = partial(_step, attempt, rows, count)
    blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(step, search))
    search = search._replace(outcome=search.outcome._replace(values=blank.outcome.values))
    # Inside `shard_map`, the carry must vary over the same mesh axes as the result of a step.
    search = jax.tree.map(lambda x, y: x if x is y else jnp.where(True, x, y), search, blank)
    # If the condition read a single flag, XLA would take it for a counter, and copy the whole solve
    # many times to analyse it.
    return lax.while_loop(lambda search: in_any_lane(search.start <= count), step, search).outcome


@partial(without_failing_rows.defjvp, symbolic_zeros=True)
def _jvp(primals: tuple[Attempt, Rows], tangents: tuple[Any, Any]) -> tuple[Outcome, Outcome]:
    """Linearizes every attempt, so that differentiating the last one needs no further solve."""
    attempt, rows = primals
    structure: Any
    leaves, structure = jax.tree.flatten(attempt)
    dots = dict(enumerate(jax.tree.leaves(tangents[0])))
    dots = {i: dot for i, dot in dots.items() if not isinstance(dot, SymbolicZero)}
    perturbed = {i: leaves[i] for i in dots}

    def linearized(active: jax.Array) -> tuple[Any, jax.Array]:
        def at(perturbed: dict[int, Any]) -> tuple[Any, jax.Array]:
            return structure.unflatten([perturbed.get(i, x) for i, x in enumerate(leaves)])(active)

        values, derivative, status = jax.linearize(at, perturbed, has_aux=True)
        return (values, lift(derivative, perturbed)), status

    (values, derivative), *others = without_failing_rows(lift(linearized, rows.finite), rows)
    zeros = zero_from_primal(others, symbolic_zeros=True)
    return Outcome(values, *others), Outcome(derivative(dots), *zeros)


def _step(attempt: Attempt, rows: Rows, count: jax.Array, search: _Search) -> _Search:
    """Makes one attempt. A lane whose search has ended repeats its last attempt."""
    outcome, rank, solved, start, size, failures = search
    active = rows.finite & (solved | (rank >= start) & (rank < start + size) & (start < count))
    active |= ~active.any()
    values, status = attempt(active)
    ok, was_ok = status == Status.OK.value, outcome.status == Status.OK.value
    is_last = (start >= count) | ok & (start + size >= count)

    row_failed = ~ok & (size <= 1)
    failures = jnp.where(ok, 0, failures + row_failed.astype(failures.dtype))
    start = jnp.where(ok | row_failed, start + size, start)
    start = jnp.where(failures >= _MAX_CONSECUTIVE_FAILURES, count, start)
    start = jnp.where(is_last, count + 1, start)
    size = jnp.clip(jnp.where(ok, 2 * size, size // 2), 1, count - start)

    first_failure = was_ok & ~ok
    blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(lambda: rows.ranking()))
    ranked, regular = lax.cond(in_any_lane(first_failure), lambda: rows.ranking(), lambda: blank)
    rank = jnp.where(first_failure, ranked, rank)
    size = jnp.where(first_failure & (regular > 0) & (regular < count), regular, size)
    outcome = Outcome(values, active, jnp.where(was_ok, status, outcome.status))
    return _Search(outcome, rank, jnp.where(ok, active, solved), start, size, failures)


def rank_rows(
    field: Callable[[jax.Array, jax.Array], jax.Array],
    x: jax.Array,
    t: jax.Array,
    finite: jax.Array,
) -> tuple[jax.Array, jax.Array]:
    """Ranks the rows by difficulty, and counts the rows that stay finite.

    The ranking uses Euler's method with fixed steps, under which rows do not interact. Rows that
    stay finite are ordered by how much their speed varies, and the others by how long they last.
    """
    h, ndims, dtype = (t[-1] - t[0]) / _EULER_STEPS, x.ndim - finite.ndim, wide_dtype(x)

    def advance(state: Any, i: jax.Array) -> Any:
        """The change in step `i`. A row that diverges is frozen, and counts the remaining steps."""
        y, speed, variation, frozen = state
        move = h.astype(x.dtype) * field(y, t[0] + i.astype(h.dtype) * h)
        change = row_sum((jnp.abs(move) / (1 + jnp.abs(y))).astype(dtype), ndims) - speed
        overflows = ~jnp.isfinite(variation + change) | in_row(jnp.isinf(y + move), ndims)
        diverged = (frozen > 0) | overflows
        changes = (jnp.where(align_left(diverged, d), 0, d) for d in (move, change, abs(change)))
        return *changes, diverged.astype(dtype)

    # Unlike a plain loop, a solve takes large lanes one at a time on a CPU, which saves memory.
    zeros = jnp.zeros_like(finite, dtype)
    start = jnp.where(align_left(finite, x), x, 0), zeros, zeros, zeros
    paths = solve(advance, start, [0, _EULER_STEPS], solver=Euler(_EULER_STEPS)).ys
    variation, frozen = paths[2][-1], paths[3][-1]
    difficulty = jnp.where(frozen > 0, 1 + frozen, variation / (1 + variation))
    difficulty = jnp.where(finite, difficulty, jnp.inf)
    if any(jax.typeof(difficulty).sharding.spec):  # A sort cannot cross a sharded axis.
        difficulty = jax.sharding.reshard(difficulty, jax.P())
    rank = jnp.argsort(jnp.argsort(difficulty.ravel())).astype(jnp.int32)
    rank = jnp.zeros_like(finite, jnp.int32) + rank.reshape(finite.shape)
    return rank, (difficulty <= 1).sum(dtype=jnp.int32)


@jax.custom_batching.custom_vmap
def in_any_lane(flag: jax.Array) -> jax.Array:
    """Returns whether `flag` is set in any lane of a `vmap`.

    The result is unbatched, so a loop conditioned on it does not batch the values that lanes share.
    """
    return flag


@in_any_lane.def_vmap
def _over_lanes(size: int, mapped: Any, flags: jax.Array) -> tuple[jax.Array, bool]:
    return in_any_lane(flags.any()), False
