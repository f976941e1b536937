"""What the loop carries from one step to the next, and what it can store of each step."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from .._controllers.base import Position
from .._jax.arrays import buffer_of, read, write
from .._jax.stacked import Stacked


class State(NamedTuple):
    """Every lane between two attempts at a step."""

    position: Position
    y: jax.Array
    slope: jax.Array | None  # The field at `y`, if the method takes it over from the last step.
    controller: Any  # The step-size controller's own state.
    attempts: jax.Array  # Since the last output time.
    evals: jax.Array  # Of the field.
    status: jax.Array  # `RUNNING`, or the `Status` with which the lane stopped.


class Step(NamedTuple):
    """What dense output and the gradient need of an attempt. An inactive lane accepts none."""

    start: Position
    end: Position
    y: jax.Array  # At the start.
    k: jax.Array  # The stages: (lanes, stages, state).
    accepted: jax.Array


class Tape(NamedTuple):
    """The latest steps that any lane accepted, in a ring buffer.

    It has one slot more than its capacity. Every attempt is written to the free slot, which is
    cheaper than a branch, and only counted if some lane accepted it.
    """

    slots: Stacked[Step]
    written: jax.Array  # How many steps were counted, those since overwritten included.

    @classmethod
    def empty(cls, state: State, stages: int, capacity: int) -> "Tape":
        k, accepted = buffer_of(state.y, stages), jnp.zeros_like(state.status, bool)
        step = Step(state.position, state.position, state.y, k, accepted)
        return cls(buffer_of(Stacked.of(step), capacity + 1), jnp.int32(0))

    @property
    def capacity(self) -> int:
        return self.slots.reals.shape[1] - 1

    @property
    def overwritten(self) -> jax.Array:
        """How many steps are lost, and so the number of the oldest that is still here."""
        return jnp.maximum(self.written - self.capacity, 0)

    def append(self, step: Step) -> "Tape":
        slots = write(self.slots, self.written % (self.capacity + 1), Stacked.of(step))
        return Tape(slots, self.written + step.accepted.any())

    def step(self, number: jax.Array) -> Step:
        return read(self.slots, number % (self.capacity + 1)).unstack()
