"""What the primitives ask of a way to differentiate the loop in reverse mode."""

import abc
from typing import Any, NamedTuple

from .._loop.problem import Arguments, Problem
from .._solution import Result


class Outputs(NamedTuple):
    """The parts of a result that have derivatives; or their tangents, or their cotangents."""

    ys: Any
    end: Any  # `None` unless an event can end the solve.

    @classmethod
    def of(cls, problem: Problem, result: Result) -> "Outputs":
        return cls(result.ys, result.end if problem.has_terminal_event else None)


class Adjoint(abc.ABC):
    """A forward pass that keeps a record, and a backward pass that uses it.

    The record is a pytree whose arrays all have a leading axis of lanes, as `y0` and `times` do.
    """

    @abc.abstractmethod
    def forward(self, problem: Problem, args: Arguments) -> tuple[Result, Any]:
        """The solution and the record."""

    @abc.abstractmethod
    def blank_record(self, problem: Problem) -> Any:
        """A pytree like the record, found without tracing the field, which is slow."""

    @abc.abstractmethod
    def backward(
        self, problem: Problem, args: Arguments, record: Any, outputs_bar: Outputs
    ) -> Arguments:
        """The cotangents of the arguments, with `None` for constants that are not perturbed."""
