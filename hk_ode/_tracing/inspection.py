"""What a traced field shows about itself: how precise it is, and whether it has kinks."""

from collections.abc import Iterable, Iterator
from itertools import compress
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core

from .._jax.graph import Graph, Var, types, variables

_P, _PRESET = core.primitives, lax.DotAlgorithmPreset

# The bits of mantissa to which a product rounds its float32 operands, where that is fewer than 23.
_BITS_ON_PLATFORM = {
    ("gpu", lax.Precision.DEFAULT): 10,
    ("gpu", lax.Precision.HIGH): 10,
    ("tpu", lax.Precision.DEFAULT): 7,
    ("tpu", lax.Precision.HIGH): 15,
}
_BITS_OF_ALGORITHM = {
    _PRESET.BF16_BF16_BF16: 7,
    _PRESET.BF16_BF16_F32: 7,
    _PRESET.BF16_BF16_F32_X3: 15,
    _PRESET.F16_F16_F16: 10,
    _PRESET.F16_F16_F32: 10,
    _PRESET.TF32_TF32_F32: 10,
}

# These functions of JAX are computed piecewise, but their pieces meet with equal slopes.
_SMOOTH = {
    "celu",
    "elu",
    "hypot",
    "logsumexp",
    "remainder",
    "soft_sign",
    "sparse_plus",
    "standardize",
}


def equations(graph: Graph) -> Iterator[core.JaxprEqn]:
    """All equations, those in the bodies of calls and loops too."""
    for eqn in graph.eqns:
        yield eqn
        for body in core.jaxprs_in_params(eqn.params):
            yield from equations(Graph.of(body))


def _dependent(
    graph: Graph, sources: Iterable[Var], within: tuple[core.JaxprEqn, ...] = ()
) -> Iterator[tuple[core.JaxprEqn, list[bool], tuple[core.JaxprEqn, ...]]]:
    """Each equation that depends on `sources`, which operands do, and the calls around it."""
    reached = graph.downstream(sources)
    for eqn in graph.eqns:
        operands = [isinstance(atom, Var) and atom in reached for atom in eqn.invars]
        if not any(operands):
            continue
        yield eqn, operands, within
        for body in core.jaxprs_in_params(eqn.params):
            is_call = eqn.primitive is not _P.scan_p and len(body.invars) == len(operands)
            inputs = compress(body.invars, operands) if is_call else body.invars
            yield from _dependent(Graph.of(body), variables(inputs), (*within, eqn))


def mantissa_bits(graph: Graph, sources: Iterable[Var]) -> int:
    """The coarsest rounding of anything that depends on `sources`. Other rounding is no noise."""
    return min((_rounds_to(eqn) for eqn, _, _ in _dependent(graph, sources)), default=52)


def _rounds_to(eqn: core.JaxprEqn) -> int:
    if eqn.primitive is _P.reduce_precision_p:
        return eqn.params["mantissa_bits"]
    if eqn.primitive is _P.convert_element_type_p:
        if _is_inexact(eqn.invars[0]) and _is_inexact(eqn.outvars[0]):
            return jnp.finfo(eqn.params["new_dtype"]).nmant
    elif eqn.primitive in (_P.dot_general_p, _P.conv_general_dilated_p):
        precision = eqn.params["precision"] or (lax.Precision.DEFAULT,)
        if isinstance(precision, _PRESET):
            return _BITS_OF_ALGORITHM.get(precision, 52)
        if types(eqn.outvars)[0].dtype in (jnp.float32, jnp.complex64):
            return min(_BITS_ON_PLATFORM.get((jax.default_backend(), p), 52) for p in precision)
    return 52


def differentiates_a_kink(graph: Graph, state: Var) -> bool:
    """Whether the graph takes a derivative that jumps as `state` changes, as that of ReLU does.

    Such a derivative needs a comparison, and JAX marks all that it traces while it differentiates.
    Pieces that meet with equal slopes, as in `relu(x)**2`, are taken for a kink too.
    """
    for eqn, operands, within in _dependent(graph, [state]):
        if eqn.primitive in (_P.lt_p, _P.le_p, _P.gt_p, _P.ge_p):
            switches = True
        else:  # The derivative of a maximum asks which operand equals the result.
            switches = eqn.primitive is _P.eq_p and all(operands)
        if switches and _is_inexact(eqn.invars[0]):
            scopes = [s.name for e in (*within, eqn) for s in e.source_info.name_stack.stack]
            if "jvp" in scopes and not _in_smooth_function(eqn, within):
                return True
    return False


def _in_smooth_function(eqn: core.JaxprEqn, within: tuple[core.JaxprEqn, ...]) -> bool:
    # JAX reuses the traces of calls, so only the outermost equation's traceback is surely its own.
    traceback: Any = (*within, eqn)[0].source_info.traceback
    names = {frame.function_name for frame in (traceback.frames if traceback else ())}
    names |= {call.params.get("name") for call in within}
    return "selu" not in names and not names.isdisjoint(_SMOOTH)


def _is_inexact(atom: Any) -> bool:
    return jnp.issubdtype(atom.aval.dtype, jnp.inexact)
