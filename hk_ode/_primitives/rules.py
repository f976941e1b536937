"""The four primitives of a solve, and the rules by which transformations go from one to another.

    solve      (args)                    -> solution
    forward    (args)                    -> solution, record
    tangent    (args, record, tangents)  -> the tangent of ys
    backward   (args, record, ys_bar)    -> the cotangents of args

Differentiation turns `solve` into `forward` and `tangent`; reverse mode then transposes `tangent`
into `backward`. `vmap` only adds an axis to the problem's lanes, at any depth and through `jit`.
That is why these are primitives: a batched `custom_vjp` would keep a copy of every parameter's
cotangent in every lane.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import jax
from jax.interpreters import ad, batching

from .._adjoints.base import Adjoint
from .._jax.explicit_axes import vmap_gathered
from .._jax.manual_axes import vary, varying_axes
from .._jax.trees import merge, only
from .._loop.loop import integrate
from .._loop.problem import Arguments, Problem
from .._solution import Result
from .._tracing.functions import Arrays
from .lane_order import over_lanes
from .primitive import Operands, Params, Primitive, zero_tangent


def _forward_pass(
    fn: Callable[[Problem, Arguments], Any], problem: Problem, args: Arguments
) -> Any:
    def run(problem: Problem, args: Arguments, consts: Arrays) -> tuple[Any, Arrays]:
        results = fn(problem, args._replace(consts=consts))
        return vary(results, varying_axes(args.y0)), (None,) * len(consts)

    results, _ = over_lanes(run, problem, args._replace(consts=()), args.consts)
    return results


def _solve(problem: Problem, adjoint: Adjoint, operands: Operands) -> Result:
    return _forward_pass(integrate, problem, operands.args)


def _forward(problem: Problem, adjoint: Adjoint, operands: Operands) -> tuple[Result, Any]:
    return _forward_pass(adjoint.forward, problem, operands.args)


def _tangent(problem: Problem, adjoint: Adjoint, operands: Operands) -> jax.Array:
    """Forward mode solves again. The record is an operand only so that the transpose has it."""

    def ys(chosen: Arguments) -> jax.Array:
        return _forward_pass(integrate, problem, merge(chosen, operands.args)).ys

    _, ys_dot = jax.jvp(ys, [only(problem.perturbed, operands.args)], [operands.tangents])
    return ys_dot


def _backward(problem: Problem, adjoint: Adjoint, operands: Operands) -> Arguments:
    def run(problem: Problem, operands: Operands, consts: Arrays) -> tuple[Arguments, Arrays]:
        args = operands.args._replace(consts=consts)
        bars = adjoint.backward(problem, args, operands.record, operands.ys_bar)
        return bars._replace(consts=()), bars.consts

    per_lane = operands._replace(args=operands.args._replace(consts=()))
    bars, consts_bar = over_lanes(run, problem, per_lane, operands.args.consts, backward=True)
    return only(problem.perturbed, bars._replace(consts=consts_bar))


_RESULT = jax.tree.structure(Result._make(Result._fields))

solve = Primitive("hk_ode_solve", _solve, lambda *_: _RESULT)
forward = Primitive(
    "hk_ode_forward",
    _forward,
    lambda problem, adjoint: jax.tree_util.treedef_tuple(
        [_RESULT, adjoint.record_structure(problem)]
    ),
)
tangent = Primitive("hk_ode_tangent", _tangent, lambda *_: jax.tree.structure("ys"))
backward = Primitive(
    "hk_ode_backward",
    _backward,
    lambda problem, _: jax.tree.structure(only(problem.perturbed, problem.perturbed)),
)


def _solve_jvp(primals: Any, tangents: Any, *, params: Params) -> tuple[Any, Any]:
    named = params.structure.unflatten
    perturbed = named([not isinstance(x, ad.Zero) for x in tangents]).args
    problem, operands = replace(params.problem, perturbed=perturbed), named(primals)
    solution, record = forward(problem, params.adjoint, operands)
    operands = operands._replace(record=record, tangents=only(perturbed, named(tangents).args))
    dots = Result._make(map(zero_tangent, solution))
    return list(solution), list(dots._replace(ys=tangent(problem, params.adjoint, operands)))


def _tangent_type(*avals: Any, params: Params) -> tuple[Any, Any]:
    """`tangent` is usually transposed and never run, so its type is found without tracing it."""
    args = params.structure.unflatten(avals).args
    y0, shape = args.y0, (*args.times.shape, args.y0.shape[-1])
    return [y0.update(shape=shape, sharding=y0.sharding.update(spec=jax.P()))], set()


def _tangent_transpose(cotangents: Any, *leaves: Any, params: Params) -> list[Any]:
    named, (ys_bar,) = params.structure.unflatten, cotangents
    operands = named(leaves)._replace(tangents=None, ys_bar=ad.instantiate_zeros(ys_bar))
    bars = backward(params.problem, params.adjoint, operands)
    wanted = named([ad.is_undefined_primal(x) for x in leaves]).tangents
    nothing = named([None] * len(leaves))
    return params.structure.flatten_up_to(nothing._replace(tangents=only(wanted, bars)))


def _vmap(primitive: Primitive, axis: Any, leaves: Any, dims: Any, *, params: Params) -> Any:
    bind = partial(primitive.flat.bind, params=params)
    if all(dim is None for dim in dims):
        results = bind(*leaves)
        return results, [None] * len(results)
    if axis.explicit_mesh_axis:
        results = vmap_gathered(bind, leaves, dims)
    elif primitive is backward:
        # As in `vmap(grad(f))`, each new lane asks for a gradient of its own, so none is shared.
        results = jax.vmap(partial(primitive.inline, params=params), tuple(dims))(*leaves)
    else:
        results = _add_lane_axis(primitive, axis.size, leaves, dims, params)
    return results, [0] * len(results)


def _add_lane_axis(primitive: Primitive, size: int, leaves: Any, dims: Any, params: Params) -> Any:
    """Gives all operands a leading axis, except constants that the new lanes share."""
    problem = params.problem
    has_axis: Operands = params.structure.unflatten([dim is not None for dim in dims])
    mapped = has_axis.args.consts
    if has_axis.tangents is not None:  # A constant and its tangent must have the same axes.
        mapped = tuple(map(any, zip(mapped, has_axis.tangents.consts, strict=True)))
    args = Arguments(y0=True, times=True, consts=mapped)
    needs_axis = Operands(
        args=args,
        record=jax.tree.map(lambda _: True, has_axis.record),
        tangents=None if has_axis.tangents is None else only(problem.perturbed, args),
    )
    leaves = [
        batching.bdim_at_front(x, dim, size) if needed else x
        for x, dim, needed in zip(leaves, dims, jax.tree.leaves(needs_axis), strict=True)
    ]
    problem = replace(problem, lanes=problem.lanes.with_outer(size, mapped))
    return primitive.flat.bind(*leaves, params=replace(params, problem=problem))


ad.primitive_jvps[solve.flat] = _solve_jvp
tangent.flat.def_effectful_abstract_eval(_tangent_type)
ad.primitive_transposes[tangent.flat] = _tangent_transpose
for _primitive in solve, forward, tangent, backward:
    batching.fancy_primitive_batchers[_primitive.flat] = partial(_vmap, _primitive)
