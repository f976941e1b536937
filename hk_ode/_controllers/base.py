"""What the loop asks of a step-size controller. Every array has a leading axis of lanes."""

import abc
from typing import Any, NamedTuple

import jax

from .._jax.trees import Mask
from .._methods.base import Field, StepResult
from .sensitivity import Sensitivity

RUNNING = -1  # The status of a lane that has not stopped. One that has stopped has a `Status`.


class Position(NamedTuple):
    """How far a lane has come, in its controller's terms. `Controller.interval` gives times."""

    t: jax.Array  # It stays 0 under a controller that goes by the count of steps.
    outputs: jax.Array  # How many output times lie behind, the first one included.
    steps: jax.Array  # Accepted ones.
    resets: Any = None  # In a hybrid solve, how many events and jumps lie behind.
    jumps: Any = None  # The jumps alone, if the solve has any.


class Start(NamedTuple):
    state: Any  # The controller's own.
    slope: jax.Array | None = None  # The field at the start, if the controller evaluated it.
    evals: int = 0  # How often it evaluated the field.


class Attempt(NamedTuple):
    """A step that has been computed, and is yet to be accepted or rejected."""

    start: Position
    end: Position
    y: jax.Array  # At the start.
    result: StepResult


class Decision(NamedTuple):
    accepted: jax.Array
    state: Any  # The controller's own, for the next attempt.
    status: jax.Array  # `RUNNING`, or the failure if no further attempt can succeed.


class Controller(abc.ABC):
    """Chooses the steps of one solve.

    The gradient of a solve treats the choice of steps as fixed, so only `interval` needs to be
    differentiable. To compute the gradient, the loop is run again from a stored state up to a
    `goal` in the middle of the solve, and should then take the same steps.

    Args:
        times: the output times, `(lanes, outputs)`, from 0 and never decreasing.
        perturbed: if the steps must also suit a derivative, the constants that it is taken by.
    """

    num_steps: int | None = None  # Of the whole solve, if that is known beforehand.
    sensitivity: Sensitivity | None = None  # If set, every state that it is shown is `[y, v]`.

    def __init__(self, times: jax.Array, perturbed: Mask | None):
        self.times, self.differentiated = jax.lax.stop_gradient(times), perturbed is not None

    def blank_state(self) -> Any:
        """A pytree like what the controller carries between steps. Each leaf has a lane axis."""
        return ()

    def init(self, field: Field, y0: jax.Array) -> Start:
        """Prepares the first step."""
        return Start(self.blank_state())

    @abc.abstractmethod
    def final_position(self) -> Position:
        """The goal of a whole solve."""

    @abc.abstractmethod
    def is_before(self, position: Position, goal: Position) -> jax.Array:
        """Whether it takes another step to reach `goal`."""

    @abc.abstractmethod
    def propose(self, state: Any, start: Position, goal: Position) -> Position:
        """Where the next attempt ends, at `goal` at the latest."""

    @abc.abstractmethod
    def interval(
        self, times: jax.Array, start: Position, end: Position
    ) -> tuple[jax.Array, jax.Array]:
        """A step's first time and its length, as a differentiable function of the output times."""

    @abc.abstractmethod
    def adapt_step_size(self, state: Any, attempt: Attempt) -> Decision:
        """Accepts or rejects an attempt, and prepares the next."""

    # A hybrid solve keeps its own positions, and calls the following in place of `propose`.

    def horizon(self, times: jax.Array, t: jax.Array) -> jax.Array:
        """The next of `times` that a step must land on, as a differentiable function of them."""
        return times[:, -1]

    def end_of_step(
        self, state: Any, t: jax.Array, horizon: jax.Array, taken: jax.Array
    ) -> jax.Array:
        """Where the attempt from `t` ends, after `taken` steps on the way to `horizon`."""
        raise NotImplementedError(f"{type(self).__name__} does not support events and jumps.")

    def resume(self, before: Any, after: Any, length: jax.Array, flight: jax.Array) -> Any:
        """The state after a step of `length` that reached the horizon, or that an event cut short.

        `before` and `after` are the states around `adapt_step_size`. `flight` is the time from the
        last horizon or event to that event, or 0 if there is none.
        """
        return after
