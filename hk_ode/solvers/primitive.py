"""JAX primitives that lead `vmap`, `jvp` and `grad` to the lane-aware loop.

A batched `custom_vjp` would keep a copy of every parameter's cotangent in every lane. Here `vmap`
only adds a lane axis to the `Problem`, at any depth and through `jit`; the loop is built when the
program is lowered, which is also when the back end is known.

    solve(y0, times, *consts)                          -> ys, status, counts, *record
    tangent(y0, times, *consts, *record, *tangents)    -> the tangent of ys
    pullback(y0, times, *consts, *record, ys_bar)      -> the transpose of that
"""

import math
import weakref
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import compress
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from .backward import pull_back
from .cpu import LARGE_LANE
from .explicit import on_mesh_of, vmap_gathered
from .field import merge
from .problem import Problem
from .records import RECORD
from .solution import Solution
from .stepping import integrate


def solve(problem: Problem, y0: jax.Array, times: jax.Array, consts: Sequence[Any]) -> Solution:
    return Solution(*_solve_p.bind(y0, times, *consts, problem=problem))


def _over_lanes(
    fn: Callable[..., Any], problem: Problem, lane_args: tuple, consts: Sequence[Any]
) -> tuple[Any, list[Any]]:
    """Calls `integrate` or `pull_back` on all lanes together, or on the outermost ones in turn."""
    lane_args, consts = jax.tree.map(jnp.asarray, (lane_args, consts))  # Some are NumPy literals.
    work = problem.field.largest_array * math.prod(problem.lanes[1:])
    in_turn = problem.cpu and problem.lanes and work >= LARGE_LANE
    if not in_turn and 0 not in problem.lanes:  # With no lanes, the scan below just gives shapes.
        with on_mesh_of((lane_args, consts)):
            results, bars = fn(problem, jax.tree.map(problem.flatten, lane_args), consts)
        return jax.tree.map(problem.unflatten, results), bars

    mapped, inner = problem.mapped[0], problem.inner()
    moving = problem.moving[2:] if fn is pull_back else ()
    own = tuple(compress(mapped, moving))
    shared = tuple(not flag for flag in own)

    def one(totals: list[Any], lane: tuple) -> tuple[list[Any], Any]:
        results, bars = _over_lanes(fn, inner, lane[0], merge(mapped, lane[1], consts))
        totals = jax.tree.map(jnp.add, totals, list(compress(bars, shared)))
        return totals, (results, list(compress(bars, own)))

    totals = [jnp.zeros_like(x) for x in compress(compress(consts, moving), shared)]
    totals, (results, bars) = lax.scan(one, totals, (lane_args, list(compress(consts, mapped))))
    return results, merge(own, bars, merge(shared, totals, own))


def _split(args: Sequence[Any], problem: Problem) -> tuple[list[Any], list[Any], list[Any]]:
    """The primal arguments, the record and the linear arguments of a tangent or pullback."""
    a = len(problem.moving)
    b = a + RECORD.num_leaves
    return list(args[:a]), list(args[a:b]), list(args[b:])


def _solve(*args: Any, problem: Problem) -> list[Any]:
    return jax.tree.leaves(_over_lanes(integrate, problem, args[:2], args[2:])[0])


def _tangent(*args: Any, problem: Problem) -> list[Any]:
    primals, _, tangents = _split(args, problem)

    def ys(chosen: list[Any]) -> jax.Array:
        return _solve(*merge(problem.moving, chosen, primals), problem=problem)[0]

    return [jax.jvp(ys, [list(compress(primals, problem.moving))], [tangents])[1]]


def _pullback(*args: Any, problem: Problem) -> list[Any]:
    (y0, times, *consts), record, (ys_bar,) = _split(args, problem)
    lane_args = y0, times, RECORD.unflatten(record), ys_bar
    lane_bars, const_bars = _over_lanes(pull_back, problem, lane_args, consts)
    return [*compress(lane_bars, problem.moving), *const_bars]


def _here(body: Callable[..., list[Any]], problem: Problem) -> Callable[..., list[Any]]:
    return partial(body, problem=replace(problem, cpu=jax.default_backend() == "cpu"))


def _primitive(name: str, body: Callable[..., list[Any]]) -> Primitive:
    traces: weakref.WeakKeyDictionary[Problem, dict] = weakref.WeakKeyDictionary()

    def trace(avals: Sequence[Any], problem: Problem, cpu: bool) -> Any:
        known, key = traces.setdefault(problem, {}), (tuple(avals), cpu)
        if key not in known:
            known[key] = jax.make_jaxpr(partial(body, problem=replace(problem, cpu=cpu)))(*avals)
        return known[key]

    def abstract(*avals: Any, problem: Problem) -> tuple[Any, Any]:
        if body is _tangent:  # It is usually transposed and never run, so spare tracing it.
            (y0, times, *_), _, _ = _split(avals, problem)
            shape = (*times.shape, y0.shape[-1])
            return [y0.update(shape=shape, sharding=y0.sharding.update(spec=jax.P()))], set()
        closed = trace(avals, problem, jax.default_backend() == "cpu")
        return closed.out_avals, closed.effects

    def lower(ctx: Any, *operands: Any, problem: Problem, cpu: bool) -> Any:
        closed = trace(ctx.avals_in, problem, cpu)
        fn = partial(jax.core.eval_jaxpr, closed.jaxpr, closed.consts)
        return mlir.lower_fun(fn, multiple_results=True)(ctx, *operands)

    def jvp(primals: Any, tangents: Any, *, problem: Problem) -> tuple[Any, Any]:
        if body is _solve and not problem.moving:
            return _solve_jvp(primals, tangents, problem)
        moving = tuple(not isinstance(tangent, ad.Zero) for tangent in tangents)
        chosen = [list(compress(primals, moving))], [list(compress(tangents, moving))]
        outs, dots = jax.jvp(lambda xs: _here(body, problem)(*merge(moving, xs, primals)), *chosen)
        return outs, [
            _zero(x) if d.dtype == jax.float0 else d for x, d in zip(outs, dots, strict=True)
        ]

    primitive = Primitive(name)
    primitive.multiple_results = True
    primitive.def_impl(lambda *args, problem: _here(body, problem)(*args))
    primitive.def_effectful_abstract_eval(abstract)
    mlir.register_lowering(primitive, partial(lower, cpu=False))
    mlir.register_lowering(primitive, partial(lower, cpu=True), platform="cpu")
    ad.primitive_jvps[primitive] = jvp
    return primitive


_solve_p = _primitive("hk_ode_solve", _solve)
_tangent_p = _primitive("hk_ode_tangent", _tangent)
_pullback_p = _primitive("hk_ode_pullback", _pullback)


def _zero(x: Any) -> ad.Zero:
    return ad.Zero(jax.typeof(x).to_tangent_aval())


def _solve_jvp(primals: Any, tangents: Any, problem: Problem) -> tuple[Any, Any]:
    problem = replace(problem, moving=tuple(not isinstance(t, ad.Zero) for t in tangents))
    results = _solve_p.bind(*primals, problem=problem)
    solution, record = results[:4], results[4:]
    tangents = compress(tangents, problem.moving)
    ys_dot = _tangent_p.bind(*primals, *record, *tangents, problem=problem)
    return solution, [*ys_dot, *map(_zero, solution[1:])]


def _transpose(cotangents: Any, *args: Any, problem: Problem) -> list[Any]:
    primals, record, tangents = _split(args, problem)
    ys_bar = ad.instantiate_zeros(cotangents[0])
    bars = _pullback_p.bind(*primals, *record, ys_bar, problem=problem)
    wanted = [
        bar if ad.is_undefined_primal(t) else None for t, bar in zip(tangents, bars, strict=True)
    ]
    return [None] * (len(primals) + len(record)) + wanted


def _add_lanes(primitive: Primitive, axis: Any, args: Any, dims: Any, *, problem: Problem) -> Any:
    if all(dim is None for dim in dims):
        results = primitive.bind(*args, problem=problem)
        return results, [None] * len(results)
    if axis.explicit_mesh_axis:
        results = vmap_gathered(partial(primitive.bind, problem=problem), args, dims)
        return results, [0] * len(results)
    if primitive is _pullback_p:  # Every new lane wants a gradient of its own.
        results = jax.vmap(_here(_pullback, problem), tuple(dims))(*args)
        return results, [0] * len(results)

    count = len(problem.field.graph.inputs)  # As many as (y0, times, *consts).
    batched = [True, True, *(dim is not None for dim in dims[2:count])]
    if primitive is _tangent_p:  # A constant and its tangent have the same lanes.
        dots = merge(problem.moving, _split(dims, problem)[2], [None] * count)
        batched = [flag or dot is not None for flag, dot in zip(batched, dots, strict=True)]
        batched += [True] * RECORD.num_leaves + list(compress(batched, problem.moving))
    args = [
        batching.bdim_at_front(x, dim, axis.size) if flag else x
        for x, dim, flag in zip(args, dims, batched, strict=True)
    ]
    results = primitive.bind(
        *args, problem=problem.with_outer_lanes(axis.size, tuple(batched[2:count]))
    )
    return results, [0] * len(results)


ad.primitive_transposes[_tangent_p] = _transpose
for _p in _solve_p, _tangent_p, _pullback_p:
    batching.fancy_primitive_batchers[_p] = partial(_add_lanes, _p)
