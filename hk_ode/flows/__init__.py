"""Normalizing flows on top of `odeint` and `solve`."""

from .base import SequentialFlow
from .cnf import CNF, FlowSolution
from .layers import ODELayer, ODEnet
from .norm import MovingBatchNorm
from .odefunc import ODEfunc
from .penalties import Evaluation, jacobian_norm, kinetic_energy

__all__ = [
    "CNF",
    "Evaluation",
    "FlowSolution",
    "MovingBatchNorm",
    "ODELayer",
    "ODEfunc",
    "ODEnet",
    "SequentialFlow",
    "jacobian_norm",
    "kinetic_energy",
]
