"""Solves a large batch one tile of lanes at a time, so that its slowest lane does not set the cost.

All lanes of a tile compute until the last one has finished. So a tile stops once half of its work
has been spent on idle lanes. The lanes that are still running, at most half of the tile, go to the
end of a queue. They start again in a later tile, among other slow lanes. No lane's steps depend on
the other lanes.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from .._controllers.base import RUNNING
from .._jax import cpu
from .._jax.arrays import zero_unless
from .._jax.graph import Graph, types
from .._jax.manual_axes import vary, varying_axes, while_loop
from .._jax.precision import widest
from .._jax.trees import merge, only, put, take
from .._loop.problem import Arguments, Problem
from .._solution import Result
from .._tracing.effects import effects_of
from .._tracing.functions import Arrays

# Smaller tiles multiply matrices inefficiently, and larger ones gain nothing even on a cheap field.
_SIZES = 128, 512
_MIN_TILES = 4
_COSTLY = 2**15  # Entries in the field's largest array, over all lanes.


def tile_size(problem: Problem) -> int | None:
    """Returns the lanes per tile, or `None` if the batch is not tiled, as on an accelerator."""
    if not _is_divisible(problem):
        return None
    size = min(max(cpu.LARGE_LANE // max(problem.functions.largest_array, 1), _SIZES[0]), _SIZES[1])
    return size if problem.lanes.shape[0] >= _MIN_TILES * size else None


def with_stragglers(problem: Problem) -> Problem:
    """Makes a batch that is too small for tiles finish its slowest quarter as a smaller batch.

    That compiles each loop twice, so it is used only for a costly field without resets.
    """
    if not _is_divisible(problem) or problem.resets:
        return problem
    (count,) = problem.lanes.shape
    # The smaller batch could take implicit steps, which the whole batch could not reverse.
    if count // 4 <= problem.method(None).traits.max_implicit_lanes < count:
        return problem
    is_costly = count >= _SIZES[0] and count * problem.functions.largest_array >= _COSTLY
    return replace(problem, stragglers=count // 4) if is_costly else problem


def _is_divisible(problem: Problem) -> bool:
    # Fixed steps are the same in all lanes, and a lane that starts again would repeat its effects.
    if not problem.max_attempts or effects_of(problem.functions):
        return False
    return problem.lanes.checks is None and len(problem.lanes.shape) == 1 and cpu.is_target()


class _Queue(NamedTuple):
    lanes: jax.Array  # A ring buffer.
    head: Any
    tail: Any
    results: Any


def forward_in_tiles(
    run: Callable[[Problem, Arguments, jax.Array], tuple[Result, Any]],
    problem: Problem,
    size: int,
    args: Arguments,
) -> tuple[Result, Any]:
    """Calls `run(problem, args, may_defer)`, which leaves deferred lanes `RUNNING`, per tile."""
    (count,), places = problem.lanes.shape, jnp.arange(size, dtype=jnp.int32)
    tile, axes = problem.with_lanes(size), varying_axes(args)

    def solve(lanes: jax.Array, may_defer: jax.Array) -> tuple[Result, Any]:
        return run(tile, _arguments_of(problem, args, lanes), may_defer)

    graph, captured, structure = Graph.trace_tree(solve, *vary((places, jnp.bool_(False)), axes))

    def next_tile(queue: _Queue) -> _Queue:
        waiting = queue.tail - queue.head
        used = places < waiting  # The last tile is padded with copies of its first lane.
        lanes = queue.lanes[(queue.head + zero_unless(used, places)) % count]
        results = structure.unflatten(graph(*captured, lanes, waiting > size))
        deferred = results[0].status == RUNNING
        ends = queue.tail + jnp.cumsum(deferred, dtype=jnp.int32)
        return _Queue(
            _put(queue.lanes, (ends - 1) % count, deferred, lanes),
            queue.head + size,
            ends[-1],
            _put(queue.results, lanes, used & ~deferred, results),
        )

    blank = [jnp.zeros((count, *x.shape[1:]), x.dtype) for x in types(graph.outputs)]
    lanes = jnp.arange(count, dtype=jnp.int32)
    first = _Queue(lanes, jnp.int32(0), jnp.int32(count), structure.unflatten(blank))
    return while_loop(lambda q: q.head < q.tail, next_tile, vary(first, axes)).results


def backward_in_tiles(
    run: Callable[[Problem, Arguments, Any, Any], Arguments],
    problem: Problem,
    size: int,
    args: Arguments,
    record: Any,
    outputs_bar: Any,
) -> Arguments:
    """Calls `run(problem, args, record, outputs_bar)` for all lanes.

    The tapes of all lanes in a tile must have counted the same number of steps. That holds for
    lanes that finished in the same forward tile.
    """
    assert problem.perturbed is not None
    (count,), (mapped,) = problem.lanes.shape, problem.lanes.mapped
    shared, places = tuple(not flag for flag in mapped), jnp.arange(size, dtype=jnp.int32)
    tile, order = problem.with_lanes(size), jnp.argsort(record.written).astype(jnp.int32)

    def next_tile(carry: tuple[Any, Arguments, Arrays]) -> tuple[Any, Arguments, Arrays]:
        done, own_bars, shared_bars = carry
        lanes = order.at[done + places].get(mode="clip")
        used = (done + places < count) & (record.written[lanes] == record.written[lanes[0]])
        lanes = jnp.where(used, lanes, lanes[0])
        given = jax.tree.map(lambda x: zero_unless(used, x[lanes]), outputs_bar)
        bars = run(tile, _arguments_of(problem, args, lanes), take(record, lanes), given)
        return (
            done + used.sum(dtype=jnp.int32),
            _put(own_bars, lanes, used, bars._replace(consts=only(mapped, bars.consts))),
            jax.tree.map(
                lambda a, b: a + b.astype(a.dtype), shared_bars, only(shared, bars.consts)
            ),
        )

    consts = only(problem.perturbed.consts, args.consts)
    own = jax.tree.map(jnp.zeros_like, args._replace(consts=only(mapped, consts)))
    sums = jax.tree.map(lambda x: jnp.zeros_like(x, widest(x.dtype)), only(shared, consts))
    _, own, sums = while_loop(lambda carry: carry[0] < count, next_tile, (jnp.int32(0), own, sums))
    sums = jax.tree.map(lambda total, x: total.astype(x.dtype), sums, only(shared, consts))
    return own._replace(consts=merge(own.consts, sums))


def _arguments_of(problem: Problem, args: Arguments, lanes: jax.Array) -> Arguments:
    own = take(args._replace(consts=only(problem.lanes.mapped[0], args.consts)), lanes)
    return own._replace(consts=merge(own.consts, args.consts))


def _put(tree: Any, lanes: jax.Array, wanted: jax.Array, rows: Any) -> Any:
    return put(tree, jnp.where(wanted, lanes, jnp.iinfo(lanes.dtype).max), rows)
