"""Solvers for pure functions. Nothing here knows of Haiku."""

from .base import Solver
from .diffrax_solver import Diffrax
from .runge_kutta import RK4, Bosh3, Dopri5, Euler, Midpoint, Tsit5
from .solution import Solution, SolveError, Status
from .stock import JaxDopri5

__all__ = [
    "RK4",
    "Bosh3",
    "Diffrax",
    "Dopri5",
    "Euler",
    "JaxDopri5",
    "Midpoint",
    "Solution",
    "SolveError",
    "Solver",
    "Status",
    "Tsit5",
]
