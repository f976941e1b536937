"""What the primitives ask of a way to differentiate the loop in reverse mode."""

import abc
from typing import Any

import jax

from .._loop.problem import Arguments, Problem
from .._solution import Result


class Adjoint(abc.ABC):
    """A forward pass that keeps a record, and a backward pass that uses it.

    The record is a pytree whose arrays all have a leading axis of lanes, as `y0` and `times` do.
    """

    @abc.abstractmethod
    def forward(self, problem: Problem, args: Arguments) -> tuple[Result, Any]:
        """The solution and the record."""

    @abc.abstractmethod
    def record_structure(self, problem: Problem) -> Any:
        """The record's tree structure, found without tracing the field, which is slow."""

    @abc.abstractmethod
    def backward(
        self, problem: Problem, args: Arguments, record: Any, ys_bar: jax.Array
    ) -> Arguments:
        """The cotangents of the arguments, with `None` for constants that are not perturbed."""
