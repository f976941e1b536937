"""The tuned solvers: each is a tableau for one loop."""

import numbers
from dataclasses import dataclass, field
from typing import Any, ClassVar

import jax

from . import primitive, tableaux
from .base import Control, Solver
from .field import Field
from .problem import Problem
from .solution import Solution


@dataclass(frozen=True)
class _RungeKutta(Solver):
    _tableau: ClassVar[tableaux.Tableau]
    checkpoints: int = field(default=32, kw_only=True)

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if isinstance(value, bool) or not isinstance(value, numbers.Integral):
                raise TypeError(f"{name} must be a Python integer, not {value!r}.")
            if value < 1:
                raise ValueError(f"{name} must be at least 1, not {value}.")

    def _integrate(
        self, field: Field, control: Control, consts: list[Any], y0: jax.Array, times: jax.Array
    ) -> Solution:
        problem = Problem(field, control, self._tableau, vars(self).get("steps"), self.checkpoints)
        return primitive.solve(problem, y0, times, consts)


class Dopri5(_RungeKutta):
    """The adaptive Dormand-Prince method of order 5, with exact gradients of its accepted steps.

    Under `vmap`, every lane takes its own steps while shared parameters have one gradient.

    Args:
        checkpoints: how many steps the gradient keeps in memory. It recomputes the rest.
    """

    _tableau = tableaux.DOPRI5


class Tsit5(_RungeKutta):
    """The adaptive Tsitouras method of order 5. It works as `Dopri5` does."""

    _tableau = tableaux.TSIT5


class Bosh3(_RungeKutta):
    """The adaptive Bogacki-Shampine method of order 3. It works as `Dopri5` does."""

    _tableau = tableaux.BOSH3


@dataclass(frozen=True)
class _FixedStep(_RungeKutta):
    steps: int


class RK4(_FixedStep):
    """The classical method of order 4, with `steps` equal steps between output times.

    Nothing controls its error: `rtol`, `atol`, `mxstep` and `hmax` do not apply. `checkpoints` is
    as for `Dopri5`.
    """

    _tableau = tableaux.RK4


class Midpoint(_FixedStep):
    """The explicit midpoint method, of order 2. It works as `RK4` does."""

    _tableau = tableaux.MIDPOINT


class Euler(_FixedStep):
    """Euler's method, of order 1. It works as `RK4` does."""

    _tableau = tableaux.EULER
