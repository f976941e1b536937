"""What the backward pass accumulates, and how it differentiates the functions of a solve."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from .._jax.cpu import with_plain_matmuls
from .._jax.trees import merge
from .._loop.problem import Problem
from .._loop.resets import ResetFunctions
from .._solution import Result
from .._tracing.functions import Arrays, DifferentiatedInvariants


class Outputs(NamedTuple):
    """The parts of a result that have derivatives; or their tangents, or their cotangents."""

    ys: Any
    end: Any  # `None` unless an event can end the solve.
    event_times: Any  # `None` unless some are recorded.

    @classmethod
    def of(cls, problem: Problem, result: Result) -> "Outputs":
        return cls(
            result.ys, result.end if problem.has_terminal_event else None, result.event_times
        )


class Cotangents(NamedTuple):
    """`y`, `memory` and `t` are cotangents at the position that the backward pass has reached."""

    y: jax.Array
    memory: Any  # `None` unless the method differentiates it.
    t: Any  # `None` unless the times of steps have a derivative.
    times: jax.Array
    invariants: Arrays


class Differentiable(NamedTuple):
    """The functions of a solve, as they depend on its perturbed invariants."""

    problem: Problem
    invariants: DifferentiatedInvariants

    def vjp(
        self, fn: Callable[[ResetFunctions, Any], Any], x: Any
    ) -> tuple[Any, Callable[[Any, Arrays], tuple[Any, Arrays]]]:
        """Returns `fn(functions, x)`, and a function `(value_bar, total) -> (x_bar, total)`.

        The returned function adds the cotangent of the invariants to `total`.
        """

        def call(perturbed: Arrays, x: Any) -> Any:
            return fn(ResetFunctions(self.problem, merge(perturbed, self.invariants.values)), x)

        value, vjp = jax.vjp(call, self.invariants.perturbed, x)

        def pull_back(value_bar: Any, total: Arrays) -> tuple[Any, Arrays]:
            own, x_bar = with_plain_matmuls(lambda: vjp(value_bar))
            return x_bar, jax.tree.map(lambda sum_, x: sum_ + x.astype(sum_.dtype), total, own)

        return value, pull_back

    def pull_back(
        self, fn: Callable[[ResetFunctions, Any], Any], x: Any, value_bar: Any, bars: Cotangents
    ) -> tuple[Any, Cotangents]:
        """Returns the cotangent of `x` in `fn(functions, x)`, and the updated `bars`.

        The cotangent of the invariants is added to `bars.invariants`.
        """
        x_bar, total = self.vjp(fn, x)[1](value_bar, bars.invariants)
        return x_bar, bars._replace(invariants=total)
