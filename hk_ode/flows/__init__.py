"""Normalizing flows on top of `odeint` and `solve`."""

from .base import Flow
from .bijector import as_distrax
from .chain import SequentialFlow
from .cnf import CNF, FlowSolution
from .elementwise import Logit, Standardize
from .layers import ODELayer, ODEnet
from .manifolds import Sphere, Torus
from .norm import MovingBatchNorm
from .odefunc import ODEfunc
from .penalties import Evaluation, jacobian_norm, kinetic_energy
from .residual import ResidualField

__all__ = [
    "CNF",
    "Evaluation",
    "Flow",
    "FlowSolution",
    "Logit",
    "MovingBatchNorm",
    "ODELayer",
    "ODEfunc",
    "ODEnet",
    "ResidualField",
    "SequentialFlow",
    "Sphere",
    "Standardize",
    "Torus",
    "as_distrax",
    "jacobian_norm",
    "kinetic_energy",
]
