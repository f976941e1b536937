"""Inspects a traced field for its precision, its smoothness and its differentiability."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import compress
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core

from .._jax.graph import Graph, Var, equations, types, variables
from .._jax.trees import merge, only

_P, _PRESET = core.primitives, lax.DotAlgorithmPreset

LAYERS = "dot_general", "conv_general_dilated"
NO_FORWARD_MODE = "custom_vjp_call", "pure_callback", "io_callback", "ffi_call"
_KINKS = _P.max_p, _P.min_p, _P.abs_p, _P.clamp_p
_SMOOTH_DESPITE_KINKS = "softplus", "logaddexp", "standardize"  # Functions of JAX, by name.

# The bits of mantissa to which a product rounds its float32 operands, where that is fewer than 23.
_BITS_ON_PLATFORM = {
    ("gpu", lax.Precision.DEFAULT): 10,
    ("gpu", lax.Precision.HIGH): 10,
    ("tpu", lax.Precision.DEFAULT): 7,
    ("tpu", lax.Precision.HIGH): 15,
}
# A TPU computes these in float32 with errors of up to thousands of units in the last place.
_COARSE_ON_TPU, _BITS_ON_TPU = ("tanh", "logistic", "log", "log1p"), 12
_BITS_OF_ALGORITHM = {
    _PRESET.BF16_BF16_BF16: 7,
    _PRESET.BF16_BF16_F32: 7,
    _PRESET.BF16_BF16_F32_X3: 15,
    _PRESET.F16_F16_F16: 10,
    _PRESET.F16_F16_F32: 10,
    _PRESET.TF32_TF32_F32: 10,
}


def _dependent(graph: Graph, sources: Iterable[Var]) -> Iterator[tuple[core.JaxprEqn, list[bool]]]:
    """Each equation that depends on `sources`, and which of its operands do."""
    reached = graph.downstream(sources)
    for eqn in graph.eqns:
        operands = [isinstance(atom, Var) and atom in reached for atom in eqn.invars]
        if not any(operands):
            continue
        yield eqn, operands
        for body in core.jaxprs_in_params(eqn.params):
            is_call = eqn.primitive is not _P.scan_p and len(body.invars) == len(operands)
            inputs = compress(body.invars, operands) if is_call else body.invars
            yield from _dependent(Graph.of(body), variables(inputs))


def mantissa_bits(graph: Graph, sources: Iterable[Var]) -> int:
    """Returns the fewest mantissa bits to which any value that depends on `sources` is rounded.

    Other values are rounded the same way in every evaluation, so they add no noise.
    """
    return min((_rounds_to(eqn) for eqn, _ in _dependent(graph, sources)), default=52)


def _rounds_to(eqn: core.JaxprEqn) -> int:
    if eqn.primitive is _P.reduce_precision_p:
        return eqn.params["mantissa_bits"]
    if eqn.primitive is _P.convert_element_type_p:
        if is_inexact(eqn.invars[0]) and is_inexact(eqn.outvars[0]):
            return jnp.finfo(eqn.params["new_dtype"]).nmant
    elif eqn.primitive in (_P.dot_general_p, _P.conv_general_dilated_p):
        precision = eqn.params["precision"] or (lax.Precision.DEFAULT,)
        if isinstance(precision, _PRESET):
            return _BITS_OF_ALGORITHM.get(precision, 52)
        if types(eqn.outvars)[0].dtype in (jnp.float32, jnp.complex64):
            return min(_BITS_ON_PLATFORM.get((jax.default_backend(), p), 52) for p in precision)
    elif eqn.primitive.name in _COARSE_ON_TPU and jax.default_backend() == "tpu":
        return _BITS_ON_TPU if types(eqn.outvars)[0].dtype in (jnp.float32, jnp.complex64) else 52
    return 52


def compares(graph: Graph, sources: Iterable[Var]) -> bool:
    """Whether anything that depends on `sources` is compared, so that the results may jump."""

    def is_comparison(eqn: core.JaxprEqn, operands: list[bool]) -> bool:
        # The derivative of a maximum tests which operand equals the result.
        picks = eqn.primitive is _P.eq_p and all(operands)
        orders = eqn.primitive in (_P.lt_p, _P.le_p, _P.gt_p, _P.ge_p)
        return (picks or orders or eqn.primitive is _P.sort_p) and is_inexact(eqn.invars[0])

    return any(is_comparison(*found) for found in _dependent(_differentiable_part(graph), sources))


def has_kinks(graph: Graph, sources: Iterable[Var]) -> bool:
    """Whether `max`, `min`, `abs` or `clamp` is applied to a value that depends on `sources`."""
    eqns = [eqn for eqn, _ in _dependent(_differentiable_part(graph), sources)]
    smooth = [eqn for eqn in eqns if eqn.params.get("name") in _SMOOTH_DESPITE_KINKS]
    inside = set(map(id, equations(replace(graph, eqns=smooth))))
    kinks = (eqn for eqn in eqns if eqn.primitive in _KINKS and id(eqn) not in inside)
    return any(is_inexact(eqn.invars[0]) for eqn in kinks)


def overrides_derivative(graph: Graph, sources: Iterable[Var]) -> bool:
    """Whether the derivative with respect to `sources` may differ from the true one by design."""

    def overrides(eqn: core.JaxprEqn) -> bool:
        if eqn.primitive.name == "custom_jvp_call":
            return not is_in_jax(eqn.params["call_jaxpr"].jaxpr)
        return eqn.primitive.name in ("stop_gradient", *NO_FORWARD_MODE)

    return any(overrides(eqn) for eqn, _ in _dependent(graph, sources))


def is_in_jax(body: core.Jaxpr) -> bool:
    """Whether `body` was traced from one of JAX's own functions."""
    return Path(body.debug_info.func_filename or "").is_relative_to(jax.__path__[0])


def forward_derivatives(graph: Graph) -> int:
    """Returns how many times, up to 2, the graph can be differentiated in forward mode."""
    avals = types(graph.inputs)
    inexact = tuple(map(is_inexact, graph.inputs))

    def differentiated(fn: Callable[..., Any]) -> Callable[..., Any]:
        def derivative(*args: Any) -> Any:
            chosen = only(inexact, args)
            return jax.jvp(lambda chosen: fn(*merge(chosen, args)), [chosen], [chosen])[1]

        return derivative

    fn: Any = graph
    for order in range(2):
        fn = differentiated(fn)
        try:
            traced, _ = Graph.trace(fn, *avals)
        except Exception:  # A primitive or a user's rule may raise any kind of error.
            return order
        # JAX emits `custom_lin` in place of the forward derivative that a `custom_vjp` lacks.
        if any(eqn.primitive is _P.custom_lin_p for eqn in equations(traced)):
            return order
    return 2


def _differentiable_part(graph: Graph) -> Graph:
    """Drops `stop_gradient` equations, so that held values such as switch levels are ignored."""
    used = graph.cut(graph.inputs, graph.outputs).eqns
    return replace(graph, eqns=[eqn for eqn in used if eqn.primitive.name != "stop_gradient"])


def is_inexact(atom: Any) -> bool:
    return jnp.issubdtype(atom.aval.dtype, jnp.inexact)
