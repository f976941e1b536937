"""Conditions that stop a lane before its last output time, as a failure or as a success."""

import abc
from collections.abc import Callable
from dataclasses import dataclass

import jax

from .._solution import Status
from .state import State


class StopCondition(abc.ABC):
    """Is asked after every attempt at a step, or after every accepted one if it is a success.

    So a lane stops at the end of a step, and not where the condition began to hold. The gradient
    takes the number of steps as fixed.

    Attributes:
        status: what the lane reports. After a failure its remaining outputs are NaN. With
            `Status.OK` they hold the state at which it stopped, and have that state's gradient.
    """

    status: Status

    @abc.abstractmethod
    def holds(self, state: State, t: jax.Array, call: Callable[..., jax.Array]) -> jax.Array:
        """For each lane, whether to stop in `state`, which is at time `t`.

        `call(name, *args)` evaluates one of the solve's lifted functions in every lane.
        """

    def when_recomputing(self) -> "StopCondition | None":
        """The condition that applies while the gradient recomputes steps, if any.

        Usually none does, since recomputation ends at a position that the solve is known to reach.
        """
        return None


@dataclass(frozen=True)
class StepLimit(StopCondition):
    """Fails a lane that makes `mxstep` attempts without reaching the next output time."""

    mxstep: int
    status = Status.STEP_LIMIT

    def holds(self, state: State, t: jax.Array, call: Callable[..., jax.Array]) -> jax.Array:
        return state.attempts >= self.mxstep

    def when_recomputing(self) -> StopCondition:
        # Rounding can differ the second time, and cost a solve that just met the limit more steps.
        return StepLimit(2 * self.mxstep)
