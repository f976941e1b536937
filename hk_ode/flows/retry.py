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

from .._solution import Status
from .._tracing.lifting import lift
from .checks import as_carry

# Maps a mask of the active rows to the solve's values and status. It comes from `lift`, so it is a
# pytree.
Attempt = Callable[[jax.Array], tuple[Any, jax.Array]]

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
    count = rows.finite.sum(dtype=jnp.int32)
    # These zeros are batched as `count` is, so `vmap` need not trace the step again for each.
    zero, none = 0 * count, rows.finite & False
    search = _Search(Outcome(None, none, zero), none.astype(jnp.int32), none, zero, count, zero)
    attempt, with_shared = _without_shared(attempt, rows.finite)
    step = partial(_step, attempt, rows, count)
    result = jax.eval_shape(step, search)
    blank = jax.tree.map(jnp.zeros_like, result.outcome.values)
    search = as_carry(search._replace(outcome=search.outcome._replace(values=blank)), result)
    # If the condition read a single flag, XLA would take it for a counter, and copy the whole solve
    # many times to analyse it.
    end = lax.while_loop(lambda search: in_any_lane(search.start <= count), step, search).outcome
    return end._replace(values=with_shared(end.values))


def _without_shared(attempt: Attempt, example: jax.Array) -> tuple[Attempt, Callable[[Any], Any]]:
    """Leaves out the values that all attempts share, and returns a function that puts them back.

    Those of a linearized attempt include the parameters and the times. If they came out of the
    loop, XLA would have to copy them, and could not tell which are constants.
    """
    closed, (values, _) = jax.make_jaxpr(attempt, return_shape=True)(example)
    jaxpr = closed.jaxpr
    structure: Any = jax.tree.structure(values)
    varying, early = set(map(id, jaxpr.invars)), []
    for eqn in jaxpr.eqns:
        if eqn.effects or not varying.isdisjoint(map(id, eqn.invars)):
            varying.update(map(id, eqn.outvars))
        else:
            early.append(eqn)
    fixed = {i: atom for i, atom in enumerate(jaxpr.outvars[:-1]) if id(atom) not in varying}
    before = jaxpr.replace(eqns=early, outvars=list(fixed.values()), effects=set())
    shared = dict(zip(fixed, jax.core.eval_jaxpr(before, closed.consts, example), strict=True))

    def rest(active: jax.Array) -> tuple[Any, jax.Array]:
        *leaves, status = jax.core.eval_jaxpr(jaxpr, closed.consts, active)
        return [None if i in shared else x for i, x in enumerate(leaves)], status

    return rest, lambda leaves: structure.unflatten(shared.get(i, x) for i, x in enumerate(leaves))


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


@jax.custom_batching.custom_vmap
def in_any_lane(flag: jax.Array) -> jax.Array:
    """Returns whether `flag` is set in any lane of a `vmap`.

    The result is unbatched, so a loop conditioned on it does not batch the values that lanes share.
    """
    return flag


@in_any_lane.def_vmap
def _over_lanes(size: int, mapped: Any, flags: jax.Array) -> tuple[jax.Array, bool]:
    return in_any_lane(flags.any()), False
