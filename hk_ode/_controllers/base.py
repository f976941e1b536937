"""The interface of a step-size controller. Every array has a leading axis of lanes."""

import abc
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from .._methods.base import Start, StepResult, Traits

RUNNING = -1  # The status of a lane that has not stopped. A stopped lane has a `Status`.


class Position(NamedTuple):
    """How far a lane has come."""

    t: jax.Array
    outputs: jax.Array  # How many output times have been passed, including the first.
    steps: jax.Array  # The number of accepted steps.
    resets: Any = None  # In a hybrid solve, how many resets have been passed.
    jumps: Any = None  # How many jumps have been passed, if the solve has any.
    # How much earlier than `t` the state's true time is, if a root lay between two floats.
    lag: Any = None


class Proposal(NamedTuple):
    """The step that a lane is about to try."""

    end: jax.Array  # The time at which the step ends.
    h: jax.Array
    fraction: jax.Array  # The fraction of the distance to the horizon that it covers.
    lands: jax.Array  # Whether it ends on the horizon.

    @classmethod
    def between(cls, t: jax.Array, end: jax.Array, horizon: jax.Array) -> "Proposal":
        lands = end == horizon
        return cls(end, end - t, jnp.where(lands, 1, (end - t) / (horizon - t)), lands)


class Attempt(NamedTuple):
    """A step that has been computed, and is yet to be accepted or rejected."""

    start: Position
    proposal: Proposal
    y: jax.Array  # The state at the start of the step.
    result: StepResult


class Decision(NamedTuple):
    accepted: jax.Array
    state: Any  # The controller's state for the next attempt.
    status: jax.Array  # `RUNNING`, or the failure if no further attempt can succeed.
    counts: Any = True  # Whether the attempt counts towards the step limit.


class Controller(abc.ABC):
    """Chooses the steps of one solve towards the *horizon*, the next time that it must land on.

    The gradient treats each step as a fixed fraction of the distance to the horizon, so only
    `horizon` has to be differentiable. The gradient also reruns the loop from stored states, and a
    controller should then choose the same steps.

    Args:
        times: the output times, `(lanes, outputs)`, from 0 and never decreasing.
        differentiated: whether the solve is being differentiated.
        method: the traits of the method that takes the steps.
    """

    # The number of steps in the whole solve, if it is known in advance. The loop then passes one
    # output at each horizon.
    num_steps: int | None = None

    def __init__(self, times: jax.Array, differentiated: bool, method: Traits):
        self.times, self.differentiated = jax.lax.stop_gradient(times), differentiated
        self.method = method

    @abc.abstractmethod
    def blank_state(self) -> Any:
        """Returns a pytree like the state that the controller carries between steps."""

    @abc.abstractmethod
    def propose(
        self, state: Any, start: Position, horizon: jax.Array, limit: jax.Array
    ) -> Proposal:
        """Proposes the next step. It must not pass `limit`, where a recomputation ends."""

    @abc.abstractmethod
    def decide(self, state: Any, attempt: Attempt) -> Decision:
        """Accepts or rejects an attempt, and prepares the next."""

    def init(
        self, start: Callable[[jax.Array, jax.Array], Start], y0: jax.Array, blank: Any
    ) -> tuple[Any, Start, int]:
        """Returns the initial state, the method's `start(y0, 0)`, and the number of evaluations.

        `blank` is a pytree like the method's memory.
        """
        first = start(y0, jnp.zeros_like(self.times[:, 0]))
        return self.blank_state(), first, int(first.slope is not None)

    def is_too_steep(self, state: Any, finished: jax.Array) -> jax.Array | None:
        """Returns which lanes have passed over a steep part of the field, if that is checked."""
        return None

    def span_at(self, t: jax.Array) -> jax.Array:
        """Returns the length of the solve or, if that is infinite, a finite one suited to `t`."""
        return self.times[:, -1]

    def horizon(self, times: jax.Array, position: Position) -> jax.Array:
        """Returns the next of `times` to land on. An earlier jump replaces it as the horizon."""
        return times[:, -1]

    def resume(self, before: Any, after: Any, step: Proposal, flight: jax.Array) -> Any:
        """Returns the state after a hybrid solve's step reached the horizon or was cut short.

        `before` and `after` are the controller's states before and after the decision on `step`. If
        an event cut the step short, `flight` is the time to that event from the previous horizon or
        event. Otherwise it is 0.
        """
        return after
