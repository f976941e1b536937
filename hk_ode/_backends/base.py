"""The interface that `odeint` requires of a solver."""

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

    # Equal solvers share compiled programs, so a subclass's equality must compare all of its
    # settings, as that of a frozen dataclass does.

    _does_resets = False  # Whether it supports `Options.resets` and `Options.dense`.
    _takes_infinity = False  # Whether the last time may be infinite.
    _is_implicit = False  # Whether it takes a mass matrix directly and can detect a steady state.

    @property
    def _controls_error(self) -> bool:
        """Whether steps are adaptive. Otherwise they are as prescribed, regardless of switches."""
        return True

    @property
    def _is_told_of_jumps(self) -> bool:
        """Whether one of the solver's own options lists the times at which the field jumps."""
        return False

    def _with_switches(self, findings: Findings) -> "Solver":
        """Returns the solver for a field with these switches, if it `_is_told_of_jumps`."""
        return self

    @property
    def _differentiates_field(self) -> bool:
        """Whether even an undifferentiated solve differentiates the field, as for a Jacobian."""
        return False

    @abc.abstractmethod
    def _integrate(
        self, functions: Functions, options: Options, args: Arguments, times: Times
    ) -> Result:
        """Solves one lane for a state vector. Outputs that are not reached must be NaN.

        `times` relates the user's times to `args.times`, for options that are given in the user's
        times.
        """

    def _between(self, stride: int) -> "Solver":
        """Returns the solver for repeating a solve that stepped to every `stride`-th output."""
        return self

    def _without_steps(self, ys: Any, end: jax.Array) -> Result:
        """Returns the result of a solve that had no step to take."""
        zero = jnp.zeros((), jnp.int32)
        return Result(ys, zero, zero, zero, end)


def last_reached(times: jax.Array, reached: jax.Array) -> jax.Array:
    """Returns the last output time that was reached, for a solver that reports no other time."""
    return jax.lax.stop_gradient(zero_unless(before(reached, len(times)), times)).max()
