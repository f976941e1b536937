"""The interface that the loop and its adjoint require of a method.

A method has a *memory*, which it passes from one step to the next, and *dense data*, from which it
interpolates within a step. Both are pytrees that only the method reads. Every array has a leading
axis of lanes. An array holds either one real number per lane, or vectors like the state along its
last axis. Gradient control relies on this layout to find its own part.
"""

import abc
import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp

from .._jax.arrays import column
from .._tracing.functions import Arrays, Functions
from .._tracing.lanes import Lanes

# (y, t) -> dy/dt
Field = Callable[[jax.Array, jax.Array], jax.Array]


class MassField(NamedTuple):
    """The field of `mass @ dy/dt = field(y, t)`. Only an implicit method is given one."""

    field: Field
    mass: jax.Array  # (lanes, entries, entries)

    def __call__(self, y: jax.Array, t: jax.Array) -> jax.Array:
        return self.field(y, t)


class FieldVjp(Protocol):
    """`jax.vjp` for a function `fn(field, x)`.

    It returns the value and a function `(value_bar, total) -> (x_bar, total)`, which adds the
    cotangent of the field's parameters to `total`.
    """

    @property
    def field(self) -> Field:
        """The field itself, for work that is not differentiated."""

    @property
    def needed(self) -> jax.Array:
        """The lanes whose cotangents are used."""

    def __call__(
        self, fn: Callable[[Field, Any], Any], x: Any
    ) -> tuple[Any, Callable[[Any, Any], Any]]: ...


class Start(NamedTuple):
    memory: Any
    slope: jax.Array | None  # The field at the start, if it was evaluated. Error control needs it.
    tangent_slope: jax.Array | None = None  # The slope of gradient control's derivative.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Tangent:
    """A step of the directional derivative that gradient control carries beside the state."""

    ends: tuple[jax.Array, jax.Array]  # Its values at the step's start and end.
    slopes: tuple[jax.Array, jax.Array]
    error: jax.Array
    unit: jax.Array  # For each entry, the magnitude below which `atol` governs it.
    rounding: float = dataclasses.field(metadata={"static": True})  # As a fraction of the state.


class Implicit(NamedTuple):
    """The additional results of an implicit step."""

    taken: jax.Array  # Whether this lane's step was implicit.
    fastest_rate: jax.Array  # An estimate of the Jacobian's spectral radius.
    # Whether a steady state has been reached, if the solve needs to know.
    at_rest: jax.Array | None
    # With a mass matrix, the projection of the starting state onto the constraints, as a
    # displacement.
    shift: jax.Array | None


class Estimate(NamedTuple):
    """What error control needs from a step. A step that failed reports an `error` of NaN.

    A fixed-step solve reads no estimate. It treats a step as failed if the state is not finite.
    """

    error: jax.Array  # The local error of each entry.
    order: Any  # The power of the step size in `error`.
    slopes: tuple[jax.Array, jax.Array]  # The field at the step's start and at its end.
    tangent: Tangent | None = None
    implicit: Implicit | None = None


class StepResult(NamedTuple):
    y: jax.Array  # At the step's end.
    memory: Any
    dense: Any
    estimate: Estimate | None  # A method for fixed steps needs none.


class Segment(NamedTuple):
    """A step from the state `y` at time `t` to time `t + h`; or the cotangent of one."""

    t: Any
    h: Any
    y: Any
    data: Any  # Its dense data, or what `Method.save` kept of it.


class Interpolant(NamedTuple):
    """Dense output over one step: `y` plus the time elapsed times a polynomial, the mean slope."""

    t: jax.Array
    h: jax.Array
    y: jax.Array
    terms: list[jax.Array]  # Highest degree first, in the fraction of the step that remains.
    lag: Any = None  # How long before `t` the step starts, as in `Position`.

    def __call__(self, times: jax.Array, lag: Any = None) -> jax.Array:
        """Returns the states at `times`, of shape `(lanes, n)`, or a `lag` before them."""
        elapsed = times - self.t[:, None]
        if self.lag is not None and lag is None:
            elapsed += jnp.where(elapsed > 0, self.lag[:, None], 0)
        elif self.lag is not None:
            elapsed += (self.lag - lag)[:, None]
        remaining = column(1 - elapsed / jnp.where(self.h == 0, 1, self.h)[:, None], self.y)
        terms = (term[:, None] for term in self.terms)
        mean = functools.reduce(lambda mean, term: mean * remaining + term, terms)
        return self.y[:, None] + column(elapsed, self.y) * mean

    def at(self, t: jax.Array, lag: Any = None) -> jax.Array:
        """Returns the state at one time per lane."""
        return self(t[:, None], lag)[:, 0]


class StepCotangent(NamedTuple):
    """The cotangents of everything that a step contributes to the rest of a solve."""

    y: jax.Array  # The cotangents of the state and the memory at its end.
    memory: Any
    # The cotangent from all other uses. Its `data` is `None` if the solve interpolates nothing,
    # and its `t` and `h` are `None` if their cotangents are not wanted.
    segment: Segment
    interpolated: Any  # If this is false, the cotangent of the dense data is 0 in every lane.


# Takes a `StepCotangent` and the accumulated cotangent of the field's parameters. Returns the
# cotangents of the step's `t`, `h` and `y`, with the cotangent of its initial memory as `data`; and
# the parameters' new total.
PullBack = Callable[[StepCotangent, Any], tuple[Segment, Any]]


class Traits(NamedTuple):
    """What the loop and the step-size controller need to know about a method."""

    order: int
    evals: int  # Evaluations of the field per step.
    restart_evals: int  # Evaluations of the field in `Method.restart`.
    error_weight: float = 1.0  # The largest error coefficient.
    weight: float = 0.0  # The largest weight of a stage in the step, if the method has stages.
    jump_ratio: float = 1.0  # The largest ratio of a step's error at a jump to its estimate.
    kink_ratio: float = 1.0  # The factor by which the estimate can understate the error at a kink.
    # How much further the solution and its gradient drift than with Dopri5, in a long solve.
    drift: int = 1
    gradient_drift: int = 1
    multistep: bool = False  # Its steps are short, build on earlier ones, and start at order 2.
    implicit: bool = False  # Some or all of its steps use the field's Jacobian.
    implicit_evals: int = 0  # How many more evaluations those steps take.
    max_implicit_lanes: float = math.inf  # A larger batch takes only explicit steps.
    has_tangent: bool = False  # Its estimates include the `Tangent` of gradient control.
    tangent_has_kinks: bool = False  # The slope of that tangent may jump, at kinks of the field.
    may_be_steep: bool = False  # That tangent may miss a steep part of the field altogether.


class Method(abc.ABC):
    """A method for `dy/dt = field(y, t)`. It needs `traits`, `start`, `step` and `interpolant`."""

    traits: Traits

    @abc.abstractmethod
    def start(self, field: Field, y: jax.Array, t: jax.Array) -> Start:
        """Prepares the first step."""

    @abc.abstractmethod
    def step(
        self, field: Field, y: jax.Array, memory: Any, t: jax.Array, h: jax.Array
    ) -> StepResult:
        """Steps from `t` to `t + h`.

        A step of length 0 must give finite results. From `blank_memory`, such a step must leave a
        memory equivalent to the one from `start`, since the gradient differentiates it in place of
        `start`.
        """

    @abc.abstractmethod
    def interpolant(self, segment: Segment) -> Interpolant:
        """Returns the solution within a step, from its dense data."""

    def restart(self, field: Field, y: jax.Array, memory: Any, t: jax.Array) -> Any:
        """Returns the memory to use after an event or a jump has reset the state to `y`."""
        return self.start(field, y, t).memory

    def blank_memory(self, y: jax.Array, t: jax.Array) -> Any:
        """Returns a memory without evaluating the field."""
        return self.start(lambda y, t: jnp.zeros_like(y), y, t).memory

    def field(self, functions: Functions, lanes: Lanes, invariants: Arrays) -> Field:
        """Returns the field that the loop passes to this method. It is called before the loop."""
        return functools.partial(lanes.call, functions, "field", invariants)

    # The gradient. A method with a faster way than `jax.vjp` overrides the following together.

    differentiates_memory = True

    def save(self, memory: Any, dense: Any) -> Any:
        """Returns what the gradient stores of a step, given its initial memory and dense data."""
        return memory

    def blank_saved(self, y: jax.Array, t: jax.Array) -> Any:
        """Returns what `save` gives for a step of length 0 from `blank_memory`."""
        return self.blank_memory(y, t)

    def linearize(self, field_vjp: FieldVjp, saved: Segment) -> tuple[Any, PullBack]:
        """Returns the dense data of a saved step, and the transpose of its derivative."""

        def step(field: Field, at: Segment) -> tuple[jax.Array, Any, Any]:
            return self.step(field, at.y, at.data, at.t, at.h)[:3]

        (_, _, dense), vjp = field_vjp(step, saved)

        def pull_back(bar: StepCotangent, total: Any) -> tuple[Segment, Any]:
            t, h, y, dense_bar = bar.segment
            dense_bar = jax.tree.map(jnp.zeros_like, dense) if dense_bar is None else dense_bar
            own, total = vjp((bar.y, bar.memory, dense_bar), total)
            t, h = (None, None) if t is None else (t + own.t, h + own.h)
            return Segment(t, h, y + own.y, own.data), total

        return dense, pull_back


def compensated_sum(y: jax.Array, increment: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns `y + increment`, and the residue that rounding left out of it (Kahan, 1965).

    Adding the residue to the next increment lets increments below the rounding error of `y`
    accumulate.
    """
    total = y + increment
    return total, increment - (total - y)
