"""The primitives of a solve, and what each computes. `rules.py` says how one leads to the next.

    solve         (args)                          -> solution
    forward       (args)                          -> solution, record
    tangent       (args, record, tangents)        -> the tangents of the outputs
    backward      (args, record, outputs_bar)     -> the cotangents of args
    tangent_jvp   (args, tangents, direction)     -> the derivative of `tangent`
    backward_jvp  (args, outputs_bar, direction)  -> those of `backward` and of the outputs

They are primitives because of `vmap`: a batched `custom_vjp` would keep a copy of every parameter's
cotangent in every lane.
"""

from collections.abc import Callable
from typing import Any

import jax

from .._adjoints import checkpointed
from .._adjoints.cotangents import Outputs
from .._dense import Pieces
from .._jax.manual_axes import vary, varying_axes
from .._jax.trees import merge, only, present
from .._loop.loop import integrate
from .._loop.problem import Arguments, Problem
from .._solution import Result
from .._tracing.functions import Arrays
from .lane_order import over_lanes
from .primitive import Direction, Operands, Primitive
from .tiles import backward_in_tiles, forward_in_tiles, tile_size, with_stragglers


def _forward_pass(
    fn: Callable[..., tuple[Result, Any]], problem: Problem, args: Arguments
) -> tuple[Result, Any]:
    def run(problem: Problem, args: Arguments, consts: Arrays) -> tuple[Any, Arrays]:
        args, size = args._replace(consts=consts), tile_size(problem)
        if size:
            results = forward_in_tiles(fn, problem, size, args)
        else:
            results = fn(with_stragglers(problem), args)
        return vary(results, varying_axes(args.y0)), (None,) * len(consts)

    results, _ = over_lanes(run, problem, args._replace(consts=()), args.consts)
    return results


def _solve(problem: Problem, operands: Operands) -> Result:
    return _forward_pass(integrate, problem, operands.args)[0]


def _forward(problem: Problem, operands: Operands) -> tuple[Result, Any]:
    return _forward_pass(checkpointed.forward, problem, operands.args)


def _tangent(problem: Problem, operands: Operands) -> Outputs:
    """Forward mode solves again. The record is an operand only so that the transpose has it."""

    def outputs(args: Arguments) -> Outputs:
        return Outputs.of(problem, _forward_pass(integrate, problem, args)[0])

    return _derivative(outputs, operands.args, operands.tangents)


def _backward(problem: Problem, operands: Operands) -> Arguments:
    def run(problem: Problem, operands: Operands, consts: Arrays) -> tuple[Arguments, Arrays]:
        given = operands.args._replace(consts=consts), operands.record, operands.outputs_bar
        if size := tile_size(problem):
            bars = backward_in_tiles(checkpointed.backward, problem, size, *given)
        else:
            bars = checkpointed.backward(with_stragglers(problem), *given)
        return bars._replace(consts=()), bars.consts

    per_lane = operands._replace(args=operands.args._replace(consts=()))
    bars, consts_bar = over_lanes(run, problem, per_lane, operands.args.consts, backward=True)
    return only(problem.perturbed, bars._replace(consts=consts_bar))


def _tangent_jvp(problem: Problem, operands: Operands) -> Outputs:
    def tangents(args: Arguments) -> Outputs:
        return _tangent(problem, operands._replace(args=args))

    return _derivative(tangents, operands.args, operands.direction.args)


def _backward_jvp(problem: Problem, operands: Operands) -> Direction:
    """Multiplies the direction by the Hessian of `outputs_bar . outputs(args)`.

    The Hessian is taken with respect to both `args` and `outputs_bar`.

    A Hessian is symmetric, so this is its own transpose, and reverse mode over reverse mode needs
    no more memory than forward mode does.
    """

    def gradient(at: Direction) -> Direction:
        result, record = _forward(problem, Operands(at.args))
        bars = _backward(problem, Operands(at.args, record, outputs_bar=at.outputs))
        return Direction(bars, Outputs.of(problem, result))

    return _derivative(gradient, Direction(operands.args, operands.outputs_bar), operands.direction)


def _derivative(fn: Callable[[Any], Any], at: Any, tangents: Any) -> Any:
    """Returns the derivative of `fn` along `tangents`, in which `None` stands for 0."""
    chosen = only(present(tangents, at), at)
    return jax.jvp(lambda chosen: fn(merge(chosen, at)), [chosen], [tangents])[1]


# The structure of each primitive's results. The values of the leaves are arbitrary.


def _result(problem: Problem) -> Result:
    leaves: Any = {name: name for name in Result._fields} | {
        "event_counts": problem.num_events or None,
        "event_times": problem.num_event_times or None,
        "pieces": Pieces._make(Pieces._fields) if problem.options.dense else None,
    }
    return Result(**leaves)


def _outputs(problem: Problem) -> Outputs:
    return Outputs.of(problem, _result(problem))


def _cotangents(problem: Problem) -> Arguments | None:
    return only(problem.perturbed, problem.perturbed)


solve = Primitive("hk_ode_solve", _solve, _result, is_forward=True)
forward = Primitive(
    "hk_ode_forward",
    _forward,
    lambda problem: (_result(problem), checkpointed.blank_record(problem)),
    is_forward=True,
)
tangent = Primitive("hk_ode_tangent", _tangent, _outputs)
backward = Primitive("hk_ode_backward", _backward, _cotangents)
tangent_jvp = Primitive("hk_ode_tangent_jvp", _tangent_jvp, _outputs)
backward_jvp = Primitive(
    "hk_ode_backward_jvp",
    _backward_jvp,
    lambda problem: Direction(_cotangents(problem), _outputs(problem)),
)
