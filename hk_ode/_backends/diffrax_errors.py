"""Keeps the derivative of an implicit diffrax step from raising when its linear solve fails.

lineax sets `throw=True` in its derivative rules, whatever diffrax was told. So the derivative is
traced, and the flag is cleared in its graph.
"""

from collections.abc import Callable
from typing import Any

from jax.extend import core

from .._jax.graph import Graph


def without_throw(fn: Callable[[], Any]) -> Any:
    """Calls `fn()`, in which a failed direct linear solve returns a non-finite result."""
    graph, consts, structure = Graph.trace_tree(fn)
    return structure.unflatten(Graph.of(_cleared(graph.jaxpr))(*consts))


def _cleared(x: Any) -> Any:
    if isinstance(x, core.Jaxpr):
        return x.replace(eqns=[eqn.replace(params=_params(eqn)) for eqn in x.eqns])
    if isinstance(x, core.ClosedJaxpr):
        return core.ClosedJaxpr(_cleared(x.jaxpr), x.consts)
    return tuple(map(_cleared, x)) if type(x) is tuple else x


def _params(eqn: core.JaxprEqn) -> dict[str, Any]:
    if eqn.primitive.name == "linear_solve":
        *_, solver, throw = eqn.params["treedef"].unflatten(eqn.params["static"])
        # An iterative solver in the user's field can fail with a finite result, so it must raise.
        if throw is True and type(solver).__name__ == "AutoLinearSolver":
            return eqn.params | {"static": (*eqn.params["static"][:-1], False)}
    return {name: _cleared(value) for name, value in eqn.params.items()}
