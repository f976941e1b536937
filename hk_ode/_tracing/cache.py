"""Compiles a solve that is called outside `jit` once, and knows it again by what it computes.

A cached program is traced again from the first call's graphs whenever JAX transforms it in a new
way. So those graphs must hold nothing that can change: they get copies of all NumPy arrays, and a
graph with a user's derivative rule, which is Python code, is not shared under a transformation.
"""

import copy
import dataclasses
import functools
import hashlib
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from .._jax.graph import Graph, Var, types
from .._jax.trees import is_traced
from .functions import Functions
from .inspection import equations

_CUSTOM_RULES = (core.primitives.custom_jvp_call_p, core.primitives.custom_vjp_call_p)
_JAX_RULES = ("relu", "relu6", "logaddexp", "logaddexp2", "_softmax", "log1mexp", "logit", "xlogy")


@dataclasses.dataclass(frozen=True)
class _Entry:
    key: Hashable
    fn: Callable[..., Any] = dataclasses.field(compare=False)


@functools.lru_cache(maxsize=32)
def _jitted(entry: _Entry) -> Callable[..., Any]:
    return jax.jit(entry.fn)


def _inside_jit() -> bool:
    return is_traced(jnp.zeros(()))


def compile_once(run: Callable[..., Any], functions: Functions, *static: Any) -> Callable[..., Any]:
    """`run` with its first arguments given, sharing compiled code with earlier equal calls."""
    fn = functools.partial(run, functions, *static)
    if _inside_jit():  # That will do the compiling.
        return fn

    def call(*args: Any) -> Any:
        transformed = is_traced(args)
        graphs = {name: function.graph for name, function in functions.items()}
        if transformed and any(map(_has_users_rule, graphs.values())):
            return jax.jit(fn)(*args)
        try:
            jitted = _jitted(_Entry((static, transformed, _describe(graphs)), fn))
        except (TypeError, ValueError):  # It cannot be compared with others.
            jitted = jax.jit(fn)
        return jitted(*args)

    return call


def make_shareable(graph: Graph, captured: list[Any]) -> tuple[Graph, list[Any]]:
    """Outside `jit`: the graph with copies of its arrays, and its floats as captured values.

    So a number that changes from call to call costs no compilation, yet the function saw it as the
    plain number that it is, and could branch on it.
    """
    if _inside_jit():
        return graph, captured
    floats: dict[Var, Any] = {}

    def as_input(atom: Any) -> Any:
        if isinstance(atom, Var) or not jnp.issubdtype(atom.aval.dtype, jnp.inexact):
            return atom
        var = Var(atom.aval)
        floats[var] = atom.val
        return var

    eqns = [eqn.replace(invars=list(map(as_input, eqn.invars))) for eqn in _copy(graph.eqns)]
    graph = dataclasses.replace(graph, inputs=[*floats, *graph.inputs], eqns=eqns)
    return graph, [*floats.values(), *captured]


def _copy(value: Any) -> Any:
    """Equations, or any part of them, with copies in place of NumPy arrays."""
    if isinstance(value, core.JaxprEqn):
        params = {name: _copy(param) for name, param in value.params.items()}
        return value.replace(invars=_copy(value.invars), params=params)
    if isinstance(value, core.ClosedJaxpr):
        return core.ClosedJaxpr(_copy_body(value.jaxpr), _copy(value.consts))
    if isinstance(value, core.Jaxpr):
        return _copy_body(value)
    if isinstance(value, core.Literal):
        return core.Literal(_copy(value.val), value.aval)
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return type(value)(*map(_copy, value))
    if type(value) in (tuple, list):
        return type(value)(map(_copy, value))
    return copy.deepcopy(value) if isinstance(value, np.ndarray) else value


def _copy_body(jaxpr: core.Jaxpr) -> core.Jaxpr:
    """Apart from `_copy`, since in newer JAX a closed jaxpr is its own `.jaxpr`."""
    return jaxpr.replace(eqns=_copy(jaxpr.eqns), outvars=_copy(jaxpr.outvars))


def _has_users_rule(graph: Graph) -> bool:
    """Whether any custom derivative rule is not one that JAX gave to a function of its own."""
    for eqn in equations(graph):
        if eqn.primitive in _CUSTOM_RULES:
            body = eqn.params["call_jaxpr"].jaxpr
            is_jaxs = (
                eqn.primitive is core.primitives.custom_jvp_call_p
                and body.debug_info.func_name in _JAX_RULES
                and Path(body.debug_info.func_filename or "").is_relative_to(jax.__path__[0])
                # A user's rule for such a function wraps it, and JAX's rule with it.
                and not any(inner.primitive in _CUSTOM_RULES for inner in equations(Graph.of(body)))
            )
            if not is_jaxs:
                return True
    return False


def _describe_graph(graph: Graph) -> Hashable:
    """A key that is equal only for graphs that compute the same."""
    numbers: dict[Var, Hashable] = {var: i for i, var in enumerate(graph.inputs)}

    def name(atom: Any) -> Hashable:
        return numbers[atom] if isinstance(atom, Var) else (atom.aval, _digest(atom.val))

    lines: list[Hashable] = [tuple(types(graph.inputs))]
    for eqn in graph.eqns:
        params: Any = eqn.params
        if eqn.primitive in _CUSTOM_RULES:
            params = params["call_jaxpr"].jaxpr.debug_info.func_name, params["call_jaxpr"]
        lines.append((eqn.primitive, eqn.ctx, _describe(params), *map(name, eqn.invars)))
        numbers.update({var: (len(lines), i) for i, var in enumerate(eqn.outvars)})
    return (*lines, *map(name, graph.outputs))


def _describe(value: Any) -> Any:
    if isinstance(value, Graph):
        return _describe_graph(value)
    if isinstance(value, core.ClosedJaxpr):
        return _describe_graph(Graph.of(value.jaxpr)), tuple(map(_digest, value.consts))
    if isinstance(value, core.Jaxpr):
        return _describe_graph(Graph.of(value))
    if isinstance(value, dict):
        return _describe(sorted(value.items()))
    if isinstance(value, tuple | list):
        return tuple(map(_describe, value))
    if isinstance(value, jax.Array | np.ndarray | float | complex):
        return _digest(value)
    return type(value), value


def _digest(value: Any) -> Hashable:
    if isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
        value = jax.random.key_data(value)
    array = np.asarray(value)
    return array.dtype, array.shape, hashlib.sha256(array.tobytes()).digest()
