"""Neural ODEs and continuous normalizing flows for Haiku. These names are the public API."""

from ._backends.base import Solver
from ._backends.diffrax import Diffrax
from ._backends.jax_ode import JaxDopri5
from ._inputs.events import Event, Jumps
from ._odeint import odeint, solve
from ._solution import Solution, SolveError, Status
from ._solvers import RK4, Adams, Auto, Bosh3, Dopri5, Dopri8, Euler, Midpoint, Rodas5P, Tsit5
from ._tracing.lifting import lift
from .density import Density
from .flows import (
    CNF,
    Evaluation,
    Flow,
    FlowSolution,
    Logit,
    MovingBatchNorm,
    ODEfunc,
    ODELayer,
    ODEnet,
    ResidualField,
    SequentialFlow,
    Sphere,
    Standardize,
    Torus,
    as_distrax,
    jacobian_norm,
    kinetic_energy,
)

__version__ = "0.3.0"

__all__ = [
    "CNF",
    "RK4",
    "Adams",
    "Auto",
    "Bosh3",
    "Density",
    "Diffrax",
    "Dopri5",
    "Dopri8",
    "Euler",
    "Evaluation",
    "Event",
    "Flow",
    "FlowSolution",
    "JaxDopri5",
    "Jumps",
    "Logit",
    "Midpoint",
    "MovingBatchNorm",
    "ODELayer",
    "ODEfunc",
    "ODEnet",
    "ResidualField",
    "Rodas5P",
    "SequentialFlow",
    "Solution",
    "SolveError",
    "Solver",
    "Sphere",
    "Standardize",
    "Status",
    "Torus",
    "Tsit5",
    "as_distrax",
    "jacobian_norm",
    "kinetic_energy",
    "lift",
    "odeint",
    "solve",
]
