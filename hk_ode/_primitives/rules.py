"""The rules by which transformations go from one primitive of a solve to another.

Differentiation turns `solve` into `forward` and `tangent`; reverse mode then transposes `tangent`
into `backward`. Differentiating those again introduces `tangent_jvp` and `backward_jvp`. A record
has no derivative, so these two solve the problem again. `vmap` adds an axis to the problem's lanes,
at any depth and through `jit`.
"""

from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import ad, batching

from .._adjoints.cotangents import Outputs
from .._jax.explicit_axes import vmap_gathered
from .._jax.trees import merge, only, present
from .._loop.problem import Arguments
from .._solution import Result
from .._tracing.effects import effects_of
from . import checks
from .passes import backward, backward_jvp, forward, solve, tangent, tangent_jvp
from .primitive import Direction, Operands, Params, Primitive, zero_tangent

__all__ = ["solve"]


def _named(params: Params, primals: Any, tangents: Any) -> tuple[Operands, Operands]:
    """Returns the operands and their tangents, with `None` for those that are 0."""
    nonzero = [None if isinstance(x, ad.Zero) else x for x in tangents]
    return params.structure.unflatten(primals), params.structure.unflatten(nonzero)


def _zero_tangents(tree: Any) -> Any:
    return jax.tree.map(zero_tangent, tree)


def _flat(primals: Any, tangents: Any) -> tuple[list[Any], list[Any]]:
    structure: Any
    leaves, structure = jax.tree.flatten(primals)
    return leaves, structure.flatten_up_to(tangents)


def _with_tangents(result: Result, dots: Outputs) -> Result:
    zeros = _zero_tangents(result)
    end = zeros.end if dots.end is None else dots.end
    return zeros._replace(ys=dots.ys, end=end, event_times=dots.event_times)


def _linearize(params: Params, args: Arguments, dots: Arguments) -> tuple[Result, Any, Outputs]:
    """Returns a solve with steps suited to the derivative along `dots`, its record, and the JVP."""
    problem = params.problem.differentiated(present(dots, args))
    result, record = forward(problem, Operands(args))
    return result, record, tangent(problem, Operands(args, record, dots))


def _solve_jvp(primals: Any, tangents: Any, *, params: Params) -> tuple[Any, Any]:
    operands, dots = _named(params, primals, tangents)
    result, _, outputs_dot = _linearize(params, operands.args, dots.args)
    return _flat(result, _with_tangents(result, outputs_dot))


def _forward_jvp(primals: Any, tangents: Any, *, params: Params) -> tuple[Any, Any]:
    operands, dots = _named(params, primals, tangents)
    result, record, outputs_dot = _linearize(params, operands.args, dots.args)
    if present(dots.args, operands.args) != params.problem.perturbed:
        result, record = forward(params.problem, operands)
    return _flat((result, record), (_with_tangents(result, outputs_dot), _zero_tangents(record)))


def _tangent_jvp(primals: Any, tangents: Any, *, params: Params) -> tuple[Any, Any]:
    problem = params.problem
    operands, dots = _named(params, primals, tangents)
    outputs, terms = tangent(problem, operands), []
    if jax.tree.leaves(dots.tangents):
        filled = _or_zeros(dots.tangents, operands.tangents)
        terms.append(tangent(problem, operands._replace(tangents=filled)))
    if jax.tree.leaves(dots.args):
        moved = operands._replace(record=None, direction=Direction(dots.args, None))
        terms.append(tangent_jvp(problem, moved))
    return _flat(outputs, jax.tree.map(lambda first, *more: sum(more, first), *terms))


def _backward_jvp(primals: Any, tangents: Any, *, params: Params) -> tuple[Any, Any]:
    if params.in_axes:  # Move one `vmap` at a time outside the derivative.
        dims, inner = params.in_axes[0], replace(params, in_axes=params.in_axes[1:])

        def one(primals: Any, nonzero: Any) -> tuple[Any, Any]:
            return _backward_jvp(
                primals, merge(nonzero, list(map(zero_tangent, primals))), params=inner
            )

        nonzero = [None if isinstance(x, ad.Zero) else x for x in tangents]
        return jax.vmap(one, (list(dims), list(dims)))(list(primals), nonzero)
    problem = params.problem
    operands, dots = _named(params, primals, tangents)
    direction = Direction(dots.args, _or_zeros(dots.outputs_bar, operands.outputs_bar))
    moved = operands._replace(record=None, direction=direction)
    return _flat(backward(problem, operands), backward_jvp(problem, moved).args)


def _or_zeros(chosen: Any, like: Any) -> Any:
    return merge(chosen, jax.tree.map(jnp.zeros_like, like))


def _transpose(primitive: Primitive, cotangents: Any, *leaves: Any, params: Params) -> list[Any]:
    """Transposes one of the three primitives that are linear in `tangents` or `direction`."""
    problem, named = params.problem, params.structure.unflatten
    operands, nothing = named(leaves), named([None] * len(leaves))
    wanted = named([ad.is_undefined_primal(x) for x in leaves])
    bar = primitive.structure(problem).unflatten(map(ad.instantiate_zeros, cotangents))
    if primitive is tangent:
        bars = backward(problem, operands._replace(tangents=None, outputs_bar=bar))
        return params.structure.flatten_up_to(
            nothing._replace(tangents=only(wanted.tangents, bars))
        )

    if primitive is tangent_jvp:
        direction = Direction(operands.tangents, jax.tree.map(jnp.zeros_like, bar))
        transposed = Operands(operands.args, outputs_bar=bar, direction=direction)
    else:
        transposed = operands._replace(direction=bar)
    problem = replace(problem, perturbed=present(wanted.direction.args, operands.args))
    bars = backward_jvp(problem, transposed)
    bars = bars._replace(outputs=None) if primitive is tangent_jvp else bars
    return params.structure.flatten_up_to(nothing._replace(direction=only(wanted.direction, bars)))


def _linear_type(primitive: Primitive, *avals: Any, params: Params) -> tuple[Any, Any]:
    """Returns the result types without tracing: linear primitives are usually only transposed."""
    args, problem = params.structure.unflatten(avals).args, params.problem

    def unsplit(like: Any, *shape: int) -> Any:
        return like.update(shape=shape, sharding=like.sharding.update(spec=jax.P()))

    ys = unsplit(args.y0, *args.times.shape, args.y0.shape[-1])
    end = unsplit(args.times, *args.times.shape[:-1])
    event_times = unsplit(args.times, *end.shape, problem.num_event_times)
    outputs = only(
        Outputs(True, problem.has_terminal_event, problem.num_event_times > 0),
        Outputs(ys, end, event_times),
    )
    bars = only(problem.perturbed, args) if primitive is backward_jvp else None
    types = [x.update(weak_type=False) for x in jax.tree.leaves((bars, outputs))]
    return types, effects_of(problem.functions)


def _vmap(primitive: Primitive, axis: Any, leaves: Any, dims: Any, *, params: Params) -> Any:
    bind = partial(primitive.flat.bind, params=params)
    if all(dim is None for dim in dims):
        results = bind(*leaves)
        return results, [None] * len(results)
    if axis.explicit_mesh_axis:
        results = vmap_gathered(bind, leaves, dims)
    elif primitive is backward:
        # As in `vmap(grad(f))`, each new lane needs its own gradient, so no cotangent is shared.
        results = bind(*leaves, params=replace(params, in_axes=(tuple(dims), *params.in_axes)))
    else:
        results = _add_lane_axis(primitive, axis.size, leaves, dims, params)
    return results, [0] * len(results)


def _add_lane_axis(primitive: Primitive, size: int, leaves: Any, dims: Any, params: Params) -> Any:
    """Gives all operands a leading axis, except constants that the new lanes share."""
    problem, named = params.problem, params.structure.unflatten
    has_axis: Operands = named([dim is not None for dim in dims])
    # A constant must have the same axes as its tangents, and as any per-lane cotangent of it.
    alike = [has_axis.args, has_axis.tangents, has_axis.direction and has_axis.direction.args]
    alike += [problem.perturbed] if primitive is backward_jvp else []
    mapped = tuple(map(any, zip(*(args.consts for args in alike if args), strict=True)))

    def needs_axis(x: Any) -> Any:
        if isinstance(x, Arguments):
            return only(present(x, has_axis.args), Arguments(True, True, mapped))
        return True

    needed = jax.tree.map(needs_axis, has_axis, is_leaf=lambda x: isinstance(x, Arguments))
    leaves = [
        batching.bdim_at_front(x, dim, size) if flag else x
        for x, dim, flag in zip(leaves, dims, jax.tree.leaves(needed), strict=True)
    ]
    problem = replace(problem, lanes=problem.lanes.with_outer(size, mapped))
    return primitive.flat.bind(*leaves, params=replace(params, problem=problem))


ad.primitive_jvps[solve.flat] = _solve_jvp
ad.primitive_jvps[forward.flat] = _forward_jvp
ad.primitive_jvps[tangent.flat] = _tangent_jvp
ad.primitive_jvps[backward.flat] = _backward_jvp
for _primitive in tangent, tangent_jvp, backward_jvp:
    _primitive.flat.def_effectful_abstract_eval(partial(_linear_type, _primitive))
    ad.primitive_transposes[_primitive.flat] = partial(_transpose, _primitive)
for _primitive in solve, forward, tangent, backward, tangent_jvp, backward_jvp:
    batching.fancy_primitive_batchers[_primitive.flat] = partial(_vmap, _primitive)
checks.register()
