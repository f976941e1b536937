"""Checks that a solver supports what a call asks for."""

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
    """Raises if `solver` does not support the call. `endless` is `None` for a traced last time."""
    name = type(solver).__name__
    if type(solver).__module__.startswith("diffrax."):
        raise TypeError(f"Wrap a diffrax solver: solver=hk_ode.Diffrax(diffrax.{name}()).")
    if not isinstance(solver, Solver):
        raise TypeError(f"solver must be an instance such as hk_ode.Dopri5(), not {solver!r}.")
    if resets and not solver._does_resets:
        raise ValueError(
            f"{name} does not support events or jumps. Omit the solver argument, or pass "
            "a native solver, such as hk_ode.Dopri5() or hk_ode.RK4(steps)."
        )
    if state.is_symbolic and isinstance(solver, JaxDopri5):
        raise ValueError(
            "JaxDopri5 needs the size of the state, which jax.export has left symbolic. Omit the "
            "solver argument, pass hk_ode.Dopri5(), or vmap the solve over the symbolic axis."
        )
    if dense and not solver._does_resets:
        raise ValueError(
            f"{name} does not support dense output. Omit the solver argument, or pass a native "
            "solver, such as hk_ode.Dopri5()."
        )
    if mass and mass.is_singular and not solver._is_implicit:
        raise ValueError(
            f"mass is singular, so the equation has constraints, which {name} cannot solve. Omit "
            "the solver argument, or pass hk_ode.Rodas5P()."
        )
    if endless and not can_end(solver, resets):
        raise ValueError(
            f"The last time is infinite, but {name} has no stopping criterion for this solve. Pass "
            "a finite last time, or omit the solver argument to solve until a terminal event or a "
            "steady state."
        )


def can_end(solver: Solver, resets: Resets | None) -> bool:
    """Whether a solve with an infinite last time can terminate."""
    has_end = solver._is_implicit or (resets is not None and any(resets.terminal))
    return solver._takes_infinity and has_end


def can_tell_rest(
    graph: Graph, findings: Findings | None, resets: Resets | None, endless: bool | None
) -> bool:
    """Whether all of the field's kinks in time are located. `graph` takes the user's time.

    Raises:
        ValueError: if a kink in time is not located, the last time is infinite, and no event can
            end the solve.
    """
    if findings:
        located = {var for switch in findings.switches for var in switch.members}
        eqns = [eqn for eqn in findings.graph.eqns if located.isdisjoint(eqn.outvars)]
        graph = replace(findings.graph, eqns=eqns)
    is_kinked = has_kinks(graph, graph.inputs[-1:]) or compares(graph, graph.inputs[-1:])
    if is_kinked and endless and not (resets and any(resets.terminal)):
        raise ValueError(
            "The last time is infinite, but func is not smooth in t, for example because it "
            "applies interp or clip to t. The solver cannot detect a steady state, because func "
            "may change again after the state has settled. Pass a finite last time. To continue "
            "from there to a steady state, solve again with the time-dependent input held at its "
            "last value."
        )
    return not is_kinked
