"""Decides whether a continuous field could be so steep that it acts as a switch.

`tanh(v / 1e-9)` has no comparison to locate. A step over it gets the right state, but never sees
its derivative. How steep such a function is depends on values and units, so it can be checked only
while solving. This module selects the fields that need that check.
"""

import enum
import functools
import operator
from collections.abc import Iterable, Sequence
from typing import Any

from jax.extend import core

from .._inputs.options import Options
from .._jax.graph import Graph, Var, types
from .._jax.shapes import known_or_large
from .._jax.trees import Mask
from .._tracing.functions import Function
from .._tracing.inspection import LAYERS, is_inexact
from .inlining import COMPARISONS

_KINKS = ("max", "min", "clamp", *COMPARISONS)  # A ramp lies between two of them.
_SIGMOIDS = ("tanh", "logistic", "erf", "erfc", "atan", "atan2", "rsqrt")
# A product with narrower weights, such as a projection on a normal, is not taken for a layer.
_MIN_WIDTH = 8


class _Reads(enum.Flag):
    """What a value depends on."""

    NOTHING = 0
    STATE = enum.auto()
    TIME = enum.auto()
    PERTURBED = enum.auto()  # A constant that the solve is differentiated with respect to.
    LAYER = enum.auto()  # A layer of a network, applied to the state.


def max_jump(options: Options) -> float:
    """Returns the largest jump that a solve may pass over, as a fraction of the slope's size."""
    return max(options.rtol, 1e-6) ** 0.5


def may_be_steep(field: Function, options: Options, perturbed: Mask) -> bool:
    """Whether a jump in the slope of the solution would mean that its derivative is wrong.

    The activations of a neural network are assumed not to be that steep. A function of the time
    alone may jump without harm, as `interp` does at a repeated knot, unless a `perturbed` constant
    moves it. If the field has such a function, a jump proves nothing, and the answer is no.
    """
    if not options.checks_steepness:
        return False
    consts = perturbed[: len(field.before_loop.inputs)]
    inputs = [_Reads.PERTURBED if x else _Reads.NOTHING for x in consts]
    found: list[tuple[str, _Reads]] = []
    results = _follow(field.graph, [*inputs, _Reads.STATE, _Reads.TIME], found)
    if any(reads == _Reads.TIME and name not in _KINKS for name, reads in found):
        return False
    if any(_Reads.STATE in reads and _Reads.LAYER not in reads for _, reads in found):
        return True
    is_network = _Reads.LAYER in _union(results)  # Its gates are sigmoids of the time.
    return not is_network and any(reads == _Reads.TIME | _Reads.PERTURBED for _, reads in found)


def _follow(graph: Graph, inputs: Sequence[_Reads], found: list) -> list[_Reads]:
    """Returns what each result reads, and adds each operation that can be steep to `found`."""
    known = dict(zip(graph.inputs, inputs, strict=True))

    def read(atoms: Iterable[Any]) -> list[_Reads]:
        return [known[atom] if isinstance(atom, Var) else _Reads.NOTHING for atom in atoms]

    for eqn in graph.eqns:
        name, operands = eqn.primitive.name, read(eqn.invars)
        reads = _Reads.NOTHING if name == "stop_gradient" else _union(operands)
        if name in LAYERS and _Reads.STATE in reads and _is_layer(eqn, operands):
            reads |= _Reads.LAYER
        if positions := _steep_operands(eqn):
            found.append((name, _union(operands[positions])))
        results = [reads] * len(eqn.outvars)
        for body in map(Graph.of, core.jaxprs_in_params(eqn.params)):
            if name in ("jit", "custom_jvp_call") and len(body.inputs) == len(operands):
                results = _follow(body, operands, found)
            else:
                _follow(body, [reads] * len(body.inputs), found)
        known.update(zip(eqn.outvars, results, strict=True))
    return read(graph.outputs)


def _is_layer(product: core.JaxprEqn, operands: Sequence[_Reads]) -> bool:
    """Whether one operand of `product` is a wide array of weights."""
    return any(
        _Reads.STATE not in reads and x.ndim > 1 and max(map(known_or_large, x.shape)) >= _MIN_WIDTH
        for x, reads in zip(types(product.invars), operands, strict=True)
    )


def _steep_operands(eqn: core.JaxprEqn) -> slice | None:
    """Returns the operands through which `eqn` can level off on both sides of a transition."""
    name = eqn.primitive.name
    if not (eqn.invars and is_inexact(eqn.invars[0])):
        return None
    if name == "div":
        return slice(1, 2)
    is_power = name in ("pow", "cbrt") or (name == "integer_pow" and eqn.params["y"] < 0)
    return slice(None) if is_power or name in (*_KINKS, *_SIGMOIDS) else None


def _union(reads: Iterable[_Reads]) -> _Reads:
    return functools.reduce(operator.or_, reads, _Reads.NOTHING)
