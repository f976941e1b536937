"""Whether a solver can do what a call asks for, and the error if it cannot."""

from dataclasses import replace
from typing import Any

from .._inputs.events import Resets
from .._inputs.mass import Mass
from .._inputs.state import StateTree
from .._jax.graph import Graph
from .._switches.detection import Findings
from .._tracing.inspection import compares, has_kinks
from .base import Solver
from .jax_ode import JaxDopri5


def check_solver(
    solver: Any,
    resets: Resets | None,
    state: StateTree,
    mass: Mass | None,
    endless: bool | None,
    dense: int,
) -> None:
    """`endless` is `None` if the last time is traced."""
    name = type(solver).__name__
    if type(solver).__module__.startswith("diffrax."):
        raise TypeError(f"Wrap a solver of diffrax: solver=hk_ode.Diffrax(diffrax.{name}()).")
    if not isinstance(solver, Solver):
        raise TypeError(f"solver must be an instance such as hk_ode.Dopri5(), not {solver!r}.")
    if resets and not solver._does_resets:
        raise ValueError(
            f"{name} cannot do events or jumps. Leave solver out, or pass "
            "another, such as hk_ode.Dopri5() or hk_ode.RK4(steps)."
        )
    if state.is_symbolic and isinstance(solver, JaxDopri5):
        raise ValueError(
            "JaxDopri5 needs the size of the state, which jax.export has left symbolic. Leave "
            "solver out, pass hk_ode.Dopri5(), or vmap the solve over the symbolic axis."
        )
    if dense and not solver._does_resets:
        raise ValueError(f"{name} cannot keep its steps for dense. Leave solver out.")
    if mass and mass.is_singular and not solver._is_implicit:
        raise ValueError(
            f"mass is singular, so the equation has constraints, which {name} cannot solve. Leave "
            "solver out, or pass hk_ode.Rodas5P()."
        )
    if endless and not can_end(solver, resets):
        raise ValueError(
            f"The last time is infinite, but {name} cannot tell when to end. Give a finite time, "
            "or leave solver out to solve until an event or until the state is at rest."
        )


def can_end(solver: Solver, resets: Resets | None) -> bool:
    """Whether a solve with an infinite last time can."""
    has_end = solver._is_implicit or (resets is not None and any(resets.terminal))
    return solver._takes_infinity and has_end


def can_tell_rest(
    graph: Graph, findings: Findings | None, resets: Resets | None, endless: bool | None
) -> bool:
    """Whether the field, a `graph` of the user's time, has no kinks in time but located ones.

    Raises:
        ValueError: if it has, the last time is infinite, and no event can end the solve.
    """
    if findings:
        located = {var for switch in findings.switches for var in switch.members}
        eqns = [eqn for eqn in findings.graph.eqns if located.isdisjoint(eqn.outvars)]
        graph = replace(findings.graph, eqns=eqns)
    is_kinked = has_kinks(graph, graph.inputs[-1:]) or compares(graph, graph.inputs[-1:])
    if is_kinked and endless and not (resets and any(resets.terminal)):
        raise ValueError(
            "The last time is infinite, but func has kinks in time, as from interp or clip, so it "
            "may change after the state seems at rest. Give a finite time. To go on from there "
            "to rest, solve again with the input held at its last value."
        )
    return not is_kinked
