"""What `odeint` asks of a solver."""

import abc
from typing import Any

import jax
import jax.numpy as jnp

from .._inputs.options import Options
from .._inputs.times import Times
from .._jax.arrays import before, zero_unless
from .._loop.problem import Arguments
from .._solution import Result
from .._switches.detection import Findings
from .._tracing.functions import Functions


class Solver(abc.ABC):
    """The type of `solver=`. It is not meant to be subclassed outside this package."""

    # Equal solvers share compiled programs, so a subclass must compare by all of its settings, as
    # a frozen dataclass does by its fields.

    _does_resets = False  # Whether it obeys `Options.resets` and `Options.dense`.
    _takes_infinity = False  # Whether the last time may be infinite.
    _is_implicit = False  # Whether it takes a mass matrix as it is, and can tell rest.

    @property
    def _controls_error(self) -> bool:
        """If not, it takes the steps that it was told to, whatever switches the field has."""
        return True

    @property
    def _is_told_of_jumps(self) -> bool:
        """Whether an option of its own gives it the times at which the field jumps."""
        return False

    def _with_switches(self, findings: Findings) -> "Solver":
        """The solver for a field with these switches, if it `_is_told_of_jumps`."""
        return self

    @property
    def _differentiates_field(self) -> bool:
        """Whether even a plain solve runs the field's derivative rules, as for a Jacobian."""
        return False

    @abc.abstractmethod
    def _integrate(
        self, functions: Functions, options: Options, args: Arguments, times: Times
    ) -> Result:
        """Solves one lane for a state vector. Outputs that are not reached must be NaN.

        `times` relates the user's times to those of `args`, for options that are given in them.
        """

    def _between(self, stride: int) -> "Solver":
        """The solver with which to solve again, where every `stride`-th output ended a step."""
        return self

    def _without_steps(self, ys: Any, end: jax.Array) -> Result:
        """The result of a solve that had no step to take."""
        zero = jnp.zeros((), jnp.int32)
        return Result(ys, zero, zero, zero, end)


def last_reached(times: jax.Array, reached: jax.Array) -> jax.Array:
    """The last of the first `reached` output times, for a solver that shows no other time."""
    return jax.lax.stop_gradient(zero_unless(before(reached, len(times)), times)).max()
