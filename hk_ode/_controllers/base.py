"""What the loop asks of a step-size controller. Every array has a leading axis of lanes."""

import abc
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from .._methods.base import Start, StepResult

RUNNING = -1  # The status of a lane that has not stopped. One that has stopped has a `Status`.


class Position(NamedTuple):
    """How far a lane has come."""

    t: jax.Array
    outputs: jax.Array  # How many output times lie behind, the first one included.
    steps: jax.Array  # Accepted ones.
    resets: Any = None  # In a hybrid solve, how many events and jumps lie behind.
    jumps: Any = None  # The jumps alone, if the solve has any.
    # How much earlier than `t` the state's own time is, where a root lay between two floats.
    lag: Any = None


class Proposal(NamedTuple):
    """The step that a lane is about to try."""

    end: jax.Array  # Its last time.
    h: jax.Array
    fraction: jax.Array  # How much of the way to the horizon it covers.
    lands: jax.Array  # Whether it ends on the horizon.

    @classmethod
    def between(cls, t: jax.Array, end: jax.Array, horizon: jax.Array) -> "Proposal":
        lands = end == horizon
        return cls(end, end - t, jnp.where(lands, 1, (end - t) / (horizon - t)), lands)


class Attempt(NamedTuple):
    """A step that has been computed, and is yet to be accepted or rejected."""

    start: Position
    proposal: Proposal
    y: jax.Array  # At the start.
    result: StepResult


class Decision(NamedTuple):
    accepted: jax.Array
    state: Any  # The controller's own, for the next attempt.
    status: jax.Array  # `RUNNING`, or the failure if no further attempt can succeed.
    counts: Any = True  # Whether the attempt counts towards the step limit.


class Controller(abc.ABC):
    """Chooses the steps of one solve, on the way to the *horizon*: the next time to land on.

    The gradient takes each step as a fixed fraction of that way, so only `horizon` has to be
    differentiable. The gradient also runs the loop again from stored states, and a controller
    should then choose the same steps.

    Args:
        times: the output times, `(lanes, outputs)`, from 0 and never decreasing.
        differentiated: whether the solve is.
    """

    # The steps of the whole solve, if they are known beforehand. Then the loop passes one output
    # at each horizon.
    num_steps: int | None = None

    def __init__(self, times: jax.Array, differentiated: bool):
        self.times, self.differentiated = jax.lax.stop_gradient(times), differentiated

    @abc.abstractmethod
    def blank_state(self) -> Any:
        """A pytree like what the controller carries between steps."""

    @abc.abstractmethod
    def propose(
        self, state: Any, start: Position, horizon: jax.Array, limit: jax.Array
    ) -> Proposal:
        """The next attempt. It must not pass `limit`, where a recomputation ends."""

    @abc.abstractmethod
    def decide(self, state: Any, attempt: Attempt) -> Decision:
        """Accepts or rejects an attempt, and prepares the next."""

    def init(
        self, start: Callable[[jax.Array, jax.Array], Start], y0: jax.Array, blank: Any
    ) -> tuple[Any, Start, int]:
        """The first state, the method's `start(y0, 0)`, and how often the field was evaluated.

        `blank` is a pytree like the method's memory.
        """
        first = start(y0, jnp.zeros_like(self.times[:, 0]))
        return self.blank_state(), first, int(first.slope is not None)

    def span_at(self, t: jax.Array) -> jax.Array:
        """The length of the solve; or if that is infinite, a finite one that suits the time `t`."""
        return self.times[:, -1]

    def horizon(self, times: jax.Array, position: Position) -> jax.Array:
        """The next of `times` to land on. A jump before it becomes the horizon in its place."""
        return times[:, -1]

    def resume(self, before: Any, after: Any, step: Proposal, flight: jax.Array) -> Any:
        """The state after a step of a hybrid solve reached the horizon, or an event cut it short.

        `before` and `after` are the states around the decision on `step`. `flight` is the time from
        the last horizon or event to that event, or 0 if there is none.
        """
        return after
