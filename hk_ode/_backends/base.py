"""What `odeint` asks of a solver."""

import abc
from typing import Any

import jax.numpy as jnp

from .._inputs.options import Options
from .._loop.problem import Arguments
from .._solution import Solution
from .._tracing.functions import Functions


class Solver(abc.ABC):
    """The type of `solver=`. It is not meant to be subclassed outside this package."""

    # Equal solvers share compiled programs, so a subclass must compare by all of its settings, as
    # a frozen dataclass does by its fields.

    @abc.abstractmethod
    def _integrate(self, functions: Functions, options: Options, args: Arguments) -> Solution:
        """Solves one lane for a state vector. Outputs that are not reached must be NaN."""

    def _without_steps(self, ys: Any) -> Solution:
        """The solution of a solve that had no step to take."""
        zero = jnp.zeros((), jnp.int32)
        return Solution(ys, zero, zero, zero)
