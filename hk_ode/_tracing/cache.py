"""Compiles a solve that is called outside `jit` once, and knows it again by what it computes."""

import functools
import hashlib
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from .._jax.graph import Graph, Var, types
from .._jax.trees import merge, only
from .functions import Functions

_CUSTOM_RULES = (core.primitives.custom_jvp_call_p, core.primitives.custom_vjp_call_p)


@dataclass(frozen=True)
class _Entry:
    key: Hashable
    fn: Callable[..., Any] = field(compare=False)


@functools.lru_cache(maxsize=32)
def _jitted(entry: _Entry) -> Callable[..., Any]:
    return jax.jit(entry.fn)


def compile_once(run: Callable[..., Any], functions: Functions, *static: Any) -> Callable[..., Any]:
    """`run` with its first arguments given, sharing compiled code with earlier equal calls."""
    fn = functools.partial(run, functions, *static)
    if isinstance(jnp.zeros(()), jax.core.Tracer):  # An outer jit will do the compiling.
        return fn

    def call(*args: Any) -> Any:
        traced = any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(args))
        order = 2 if traced else 0  # Only traced arguments can be differentiated.
        try:
            keys = tuple((name, _identify(f.graph, order)) for name, f in functions.items())
            jitted = _jitted(_Entry((static, keys), fn))
        except (TypeError, ValueError, NotImplementedError):  # It cannot be compared with others.
            jitted = jax.jit(fn)
        return jitted(*args)

    return call


def _identify(graph: Graph, order: int) -> Hashable:
    """A key that is equal for graphs with equal values and derivatives up to `order`.

    Custom derivative rules are Python functions, which cannot be compared, so the key holds what
    they trace to.
    """
    seen: set[core.Primitive] = set()
    key = _describe_graph(graph, seen)
    if order == 0 or seen.isdisjoint(_CUSTOM_RULES):
        return key
    avals = types(graph.inputs)
    inexact = tuple(jnp.issubdtype(aval.dtype, jnp.inexact) for aval in avals)

    def derivative(*args: Any) -> Any:
        outputs, pull = jax.vjp(lambda chosen: graph(*merge(chosen, args)), only(inexact, args))
        return pull(outputs)

    derived, captured = Graph.trace(derivative, *avals)
    return key, _describe(captured, seen), _identify(derived, order - 1)


def _describe_graph(graph: Graph, seen: set[core.Primitive]) -> Hashable:
    numbers: dict[Var, Hashable] = {var: i for i, var in enumerate(graph.inputs)}

    def name(atom: Any) -> Hashable:
        return numbers[atom] if isinstance(atom, Var) else (atom.aval, _digest(atom.val))

    lines: list[Hashable] = [tuple(types(graph.inputs))]
    for eqn in graph.eqns:
        seen.add(eqn.primitive)
        params = eqn.params["call_jaxpr"] if eqn.primitive in _CUSTOM_RULES else eqn.params
        lines.append((eqn.primitive, eqn.ctx, _describe(params, seen), *map(name, eqn.invars)))
        numbers.update({var: (len(lines), i) for i, var in enumerate(eqn.outvars)})
    return (*lines, *map(name, graph.outputs))


def _describe(value: Any, seen: set[core.Primitive]) -> Any:
    if isinstance(value, core.ClosedJaxpr):
        return _describe_graph(Graph.of(value.jaxpr), seen), tuple(map(_digest, value.consts))
    if isinstance(value, core.Jaxpr):
        return _describe_graph(Graph.of(value), seen)
    if isinstance(value, dict):
        return _describe(sorted(value.items()), seen)
    if isinstance(value, tuple | list):
        return tuple(_describe(item, seen) for item in value)
    if isinstance(value, jax.Array | np.ndarray | float | complex):
        return _digest(value)
    return type(value), value


def _digest(value: Any) -> Hashable:
    if isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
        value = jax.random.key_data(value)
    array = np.asarray(value)
    return array.dtype, array.shape, hashlib.sha256(array.tobytes()).digest()
