"""Side effects in the functions of a solve: mutable arrays, and collectives.

A solver evaluates a function many times, and each lane or device does so at different times. A
value from outside the function is therefore meaningful only if it is constant during the solve, in
which case it can be computed beforehand.
"""

from typing import Any

import jax
from jax.extend import core

from .._jax.graph import Graph, equations, types, variables
from .._jax.manual_axes import Axes
from .._jax.private import without_refs
from .functions import Functions

_WRITES = (
    "The ODE function, a condition or an update writes to a jax.new_ref that it captured. The "
    "solver evaluates these functions many times, including in rejected steps, so the writes would "
    "be meaningless. Write after the solve instead. To accumulate a quantity during the solve, "
    "make it part of the state."
)
_COLLECTIVE = (
    "The ODE function, a condition or an update uses a collective, such as pmean or psum, over the "
    "axis {axis!r}, on a value or in control flow that depends on y or t. Each {part} takes its "
    "own steps, so the collective would combine values from different times. Solve the batch as "
    "one state, outside {map}, and reduce over its leading axis, as in y.mean(0)."
)


def hoist_effects(graph: Graph, captured: list[Any]) -> tuple[Graph, list[Any]]:
    """Removes mutable arrays and `vmap` collectives from a function of `(*captured, *args)`."""
    if any(_is_ref(atom) for eqn in equations(graph) for atom in eqn.invars):
        graph, captured = _read_refs(graph, captured)
    if any(map(_named_axes, graph.eqns)):
        graph, captured = _hoist_collectives(graph, captured)
    return graph, captured


def refuse_collectives(functions: Functions, axes: Axes) -> None:
    """Rejects collectives over mesh `axes` along which the steps differ, as they would deadlock."""
    for eqn in (eqn for function in functions.values() for eqn in equations(function.graph)):
        is_call = any(core.jaxprs_in_params(eqn.params))
        if not is_call and eqn.primitive is not core.primitives.axis_index_p:
            for axis in axes.intersection(_named_axes(eqn)):
                raise ValueError(
                    _COLLECTIVE.format(axis=axis, part="device", map="shard_map")
                    + " Or use a fixed-step solver, such as hk_ode.RK4(steps), without events."
                )


def effects_of(functions: Functions) -> set[core.Effect]:
    """Returns the side effects that remain in a solve, such as prints and checks."""
    return {effect for function in functions.values() for effect in function.graph.jaxpr.effects}


def _read_refs(graph: Graph, captured: list[Any]) -> tuple[Graph, list[Any]]:
    """Reads captured mutable arrays now, and turns those the function creates into plain values."""
    # A trace has effects on the arrays that it captured, and none on those that it created.
    args = types(graph.inputs[len(captured) :])
    effects = jax.make_jaxpr(lambda *args: graph(*captured, *args))(*args).effects
    if any(_kind(effect) in ("WriteEffect", "AccumEffect") for effect in effects):
        raise ValueError(_WRITES)
    refs = tuple(map(_is_ref, graph.inputs[: len(captured)]))
    values = [x[...] if ref else x for x, ref in zip(captured, refs, strict=True)]

    def with_copies(*args: Any) -> list[Any]:
        copies = [jax.new_ref(x) if ref else x for x, ref in zip(values, refs, strict=True)]
        return graph(*copies, *args)

    return Graph.trace(without_refs(with_copies), *args)


def _hoist_collectives(graph: Graph, captured: list[Any]) -> tuple[Graph, list[Any]]:
    args = types(graph.inputs[len(captured) :])
    graph, captured = Graph.trace(lambda *args: graph.call_inlined(*captured, *args), *args)
    moving, mesh = graph.downstream(graph.inputs[len(captured) :]), jax.sharding.get_abstract_mesh()
    taken, rest = [], []
    for eqn in graph.eqns:
        axes = _named_axes(eqn)
        if axes and moving.isdisjoint(variables(eqn.invars)):
            taken += eqn.outvars
            continue
        for axis in axes.difference(mesh.axis_names):
            raise ValueError(_COLLECTIVE.format(axis=axis, part="lane", map="vmap"))
        rest.append(eqn)
    values = graph.cut(graph.inputs[: len(captured)], taken)(*captured)
    return Graph([*taken, *graph.inputs], graph.outputs, rest, graph.debug_info), values + captured


def _is_ref(atom: Any) -> bool:
    return isinstance(atom.aval, jax.ref.AbstractRef)


def _named_axes(eqn: core.JaxprEqn) -> set[Any]:
    effects: Any = eqn.effects
    return {effect.name for effect in effects if _kind(effect) == "NamedAxisEffect"}


def _kind(effect: core.Effect) -> str:
    """Returns the class name of `effect`, because JAX does not export its effect classes."""
    return type(effect).__name__
