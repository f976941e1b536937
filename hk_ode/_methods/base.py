"""What the loop and its adjoint ask of a method. Every array has a leading axis of lanes."""

import abc
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from .._jax.arrays import column

# (y, t) -> dy/dt
Field = Callable[[jax.Array, jax.Array], jax.Array]
# (y, t, the cotangent of dy/dt) -> the cotangents of the field's parameters, of y and of t
FieldVjp = Callable[[jax.Array, jax.Array, jax.Array], tuple[Any, jax.Array, jax.Array]]


class StepStart(NamedTuple):
    y: jax.Array
    residue: jax.Array  # What rounding has left out of `y` so far.
    slope: jax.Array | None  # The field at `y`, if the method is `fsal`.
    past: Any = None  # What a multistep method keeps of earlier steps.


class StepResult(NamedTuple):
    y: jax.Array  # At the step's end.
    residue: jax.Array  # What rounding left out of `y`.
    error: jax.Array | None  # The estimated local error, if the method has one.
    slope: jax.Array | None  # The field at the step's end, if the method is `fsal`.
    k: jax.Array  # The stages: (lanes, stages, state).
    past: Any = None  # For the next step.
    nodes: Any = None  # As in `Segment`.


class Segment(NamedTuple):
    """The solution over one step, from `y` at time `t` to time `t + h`; or its cotangent."""

    t: Any
    h: Any
    y: Any
    k: Any
    nodes: Any = None  # For each older slope of a multistep method, `h` over its age at `t + h`.


class Interpolant(NamedTuple):
    """Dense output over one step: `y` plus the time elapsed times a polynomial, the mean slope."""

    t: jax.Array
    h: jax.Array
    y: jax.Array
    terms: list[jax.Array]  # Highest first, in the share of the step that remains.

    def __call__(self, times: jax.Array) -> jax.Array:
        """The states at `times`, of shape `(lanes, n)`."""
        elapsed = times - self.t[:, None]
        remaining = column(1 - elapsed / jnp.where(self.h == 0, 1, self.h)[:, None], self.y)
        terms = (term[:, None] for term in self.terms)
        mean = functools.reduce(lambda mean, term: mean * remaining + term, terms)
        return self.y[:, None] + column(elapsed, self.y) * mean

    def at(self, t: jax.Array) -> jax.Array:
        """The state at one time a lane."""
        return self(t[:, None])[:, 0]


class Method(abc.ABC):
    """A method for `dy/dt = field(y, t)`."""

    order: int
    stages: int
    fsal: bool  # First same as last: a step's last stage serves as the next step's first.
    evals: int  # Of the field, in a step.
    error_weight: float  # The largest that a slope has in the error estimate.

    def blank_past(self, y: jax.Array, t: jax.Array) -> Any:
        """`StepStart.past` for the first step."""
        return None

    @abc.abstractmethod
    def step(self, field: Field, start: StepStart, t: jax.Array, h: jax.Array) -> StepResult:
        """Steps from `t` to `t + h`."""

    @abc.abstractmethod
    def interpolant(self, segment: Segment) -> Interpolant:
        """The solution within a step."""

    @abc.abstractmethod
    def pull_back(
        self,
        field_vjp: FieldVjp,
        segment: Segment,
        end_bar: jax.Array,
        bar: Segment,
        total: Any,
        interpolated: Any,
    ) -> tuple[Segment, Any]:
        """The transposed derivative of a step.

        Args:
            field_vjp: the transposed derivative of the field.
            segment: the step.
            end_bar: the cotangent of the state at its end.
            bar: the cotangent of `segment` from dense output. Its `k` is `None` if there was no
                such output, and its `t` and `h` are if their cotangents are not wanted.
            total: the cotangent of the field's parameters so far.
            interpolated: whether any lane read this step's interpolant, if `bar.k` is given.

        Returns:
            The whole cotangents of `t`, `h` and `y`, and of `k` in a multistep method; and `total`
            with this step's share added.
        """
