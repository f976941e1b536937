"""Caches the program of a solve that is called outside `jit`, keyed by what it computes.

For each new transformation, JAX retraces a cached program from the graphs of the first call, so
those graphs hold copies of all NumPy arrays. A user's derivative rule is Python code that can be
neither copied nor compared, so a call that may run such a rule is not cached.
"""

import contextlib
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

from .._jax.graph import Graph, Var, equations, types
from .._jax.trees import is_traced
from .functions import Functions

_CUSTOM_RULES = (core.primitives.custom_jvp_call_p, core.primitives.custom_vjp_call_p)
_JAX_RULES = ("relu", "relu6", "logaddexp", "logaddexp2", "_softmax", "log1mexp", "logit", "xlogy")


def _inside_jit() -> bool:
    return is_traced(jnp.zeros(()))


@functools.lru_cache(maxsize=32)
def _slot(key: Hashable) -> dict[str, Any]:
    """Returns the dictionary that holds the program for `key` in a least-recently-used cache."""
    return {}


def call_cached(
    run: Callable[..., Any], functions: Functions, static: tuple, *args: Any, differentiates: bool
) -> Any:
    """Calls `run(functions, *static, *args)`, reusing a compiled program if possible.

    `differentiates` says whether `run` itself differentiates the functions.
    """
    fn = functools.partial(run, functions, *static)
    if _inside_jit():  # The enclosing `jit` compiles the solve.
        return fn(*args)
    program, graphs = jax.jit(fn), {name: f.graph for name, f in functions.items()}
    may_run_rules = differentiates or is_traced(args)
    if not (may_run_rules and any(map(has_users_rule, graphs.values()))):
        with contextlib.suppress(TypeError, ValueError):  # Some keys cannot be compared.
            key = static, may_run_rules, _describe(graphs)
            program = _slot(key).setdefault("program", program)
    return program(*args)


def make_shareable(graph: Graph, captured: list[Any]) -> tuple[Graph, list[Any]]:
    """Outside `jit`, copies the graph's arrays and turns its float literals into captured values.

    A number that changes between calls then causes no recompilation, although the function saw it
    as a concrete number and could branch on it.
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


def _copy(tree: Any) -> Any:
    """Returns equations, or any part of them, with every NumPy array copied."""

    def body(jaxpr: core.Jaxpr) -> core.Jaxpr:  # In newer JAX, a closed jaxpr is its own `.jaxpr`.
        return jaxpr.replace(eqns=_copy(jaxpr.eqns), outvars=_copy(jaxpr.outvars))

    def leaf(x: Any) -> Any:
        if isinstance(x, core.JaxprEqn):
            return x.replace(invars=_copy(x.invars), params=_copy(x.params))
        if isinstance(x, core.ClosedJaxpr):
            return core.ClosedJaxpr(body(x.jaxpr), _copy(x.consts))
        if isinstance(x, core.Jaxpr):
            return body(x)
        if isinstance(x, core.Literal):
            return core.Literal(_copy(x.val), x.aval)
        return copy.deepcopy(x) if isinstance(x, np.ndarray) else x

    return jax.tree.map(leaf, tree)


def has_users_rule(graph: Graph) -> bool:
    """Whether the graph has a custom derivative rule that is not a known rule of JAX's own."""
    for eqn in equations(graph):
        if eqn.primitive in _CUSTOM_RULES:
            body = eqn.params["call_jaxpr"].jaxpr
            is_jaxs = (
                eqn.primitive is core.primitives.custom_jvp_call_p
                and body.debug_info.func_name in _JAX_RULES
                and Path(body.debug_info.func_filename or "").is_relative_to(jax.__path__[0])
                # A user's rule for such a function wraps JAX's, so the body has a nested rule.
                and not any(inner.primitive in _CUSTOM_RULES for inner in equations(Graph.of(body)))
            )
            if not is_jaxs:
                return True
    return False


def _describe(tree: Any) -> Hashable:
    """Returns a key that is equal only for equivalent graphs or equation parameters."""

    def leaf(x: Any) -> Any:
        if isinstance(x, core.ClosedJaxpr):
            return _describe_graph(Graph.of(x.jaxpr)), _describe(x.consts)
        if isinstance(x, Graph | core.Jaxpr):
            return _describe_graph(x if isinstance(x, Graph) else Graph.of(x))
        if isinstance(x, jax.Array) and jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key):
            x = jax.random.key_data(x)
        if isinstance(x, jax.Array | np.ndarray | np.generic | float | complex):
            array = np.asarray(x)
            return array.dtype, array.shape, hashlib.sha256(array.tobytes()).digest()
        return type(x), x

    leaves, structure = jax.tree.flatten(tree)
    return structure, *map(leaf, leaves)


def describe_operation(eqn: core.JaxprEqn) -> Hashable:
    """A key for what `eqn` does to its operands. It does not tell users' derivative rules apart."""
    params: Any = eqn.params
    if eqn.primitive in _CUSTOM_RULES:
        params = params["call_jaxpr"].jaxpr.debug_info.func_name, params["call_jaxpr"]
    return eqn.primitive, eqn.ctx, _describe(params)


def _describe_graph(graph: Graph) -> Hashable:
    numbers: dict[Var, Hashable] = {var: i for i, var in enumerate(graph.inputs)}

    def name(atom: Any) -> Hashable:
        return numbers[atom] if isinstance(atom, Var) else (atom.aval, _describe(atom.val))

    lines: list[Hashable] = [tuple(types(graph.inputs))]
    for eqn in graph.eqns:
        lines.append((describe_operation(eqn), *map(name, eqn.invars)))
        numbers.update({var: (len(lines), i) for i, var in enumerate(eqn.outvars)})
    return *lines, *map(name, graph.outputs)
