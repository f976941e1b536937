"""What the loop carries from one step to the next, and what it can store of each step."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from .._controllers.base import Position
from .._jax.arrays import buffer_of, read, select, write
from .._jax.stacked import Stacked

_IN_BOUNDS: Any = {"mode": "promise_in_bounds", "wrap_negative_indices": False}


class State(NamedTuple):
    """Every lane between two attempts at a step."""

    position: Position
    y: jax.Array
    memory: Any  # The method's own.
    controller: Any  # The step-size controller's own state.
    attempts: jax.Array  # Since the last output time or reset.
    evals: jax.Array  # Of the field.
    status: jax.Array  # `RUNNING`, or the `Status` with which the lane stopped.
    hybrid: Any = None  # What a solve with events or jumps keeps besides.


class Step(NamedTuple):
    """What the gradient needs of an attempt. An inactive lane accepts none."""

    start: Position
    end: Position
    h: jax.Array  # The whole length, of which an event leaves a part unused.
    fraction: jax.Array  # That length over the distance to the horizon.
    y: jax.Array  # At the start.
    saved: Any  # The method's own.
    accepted: jax.Array
    reset: Any = None  # In a hybrid solve, how the step ended.


class Tape(NamedTuple):
    """The latest steps that any lane accepted, in a ring buffer.

    It has one slot more than its capacity. Every attempt is written to the free slot, which is
    cheaper than a branch, and only counted if some lane accepted it.
    """

    slots: Stacked[Step]
    written: jax.Array  # How many steps were counted, those since overwritten included.

    @classmethod
    def empty(cls, like: Step, capacity: int) -> "Tape":
        return cls(buffer_of(Stacked.of(like, vectors=True), capacity + 1), jnp.int32(0))

    @property
    def capacity(self) -> int:
        return self.slots.reals.shape[1] - 1

    @property
    def overwritten(self) -> jax.Array:
        """How many steps are lost, and so the number of the oldest that is still here."""
        return jnp.maximum(self.written - self.capacity, 0)

    def _slot(self, number: jax.Array) -> jax.Array:
        return lax.rem(jnp.maximum(number, 0), jnp.int32(self.capacity + 1))

    def append(self, step: Step) -> "Tape":
        slots = write(self.slots, self._slot(self.written), Stacked.of(step, vectors=True))
        return Tape(slots, self.written + step.accepted.any().astype(jnp.int32))

    def filled_up(self, idle: Step, written: jax.Array) -> "Tape":
        """The tape as if `idle` had been counted again and again, until so many were `written`."""
        size = self.capacity + 1
        is_new = (jnp.arange(size, dtype=jnp.int32) - self.written) % size < written - self.written
        idles = jax.tree.map(lambda x: x[:, None], Stacked.of(idle, vectors=True))
        return Tape(select(is_new[None], idles, self.slots), written)

    def step(self, number: jax.Array) -> Step:
        return read(self.slots, self._slot(number)).unstack()

    def own_steps(self, in_step: bool) -> tuple[jax.Array, Callable[[jax.Array], Step]]:
        """How many steps each lane has here, and a map from `i` to each lane's `i`-th last.

        Lanes reject at different times unless they go `in_step`, so that can be fewer than the tape
        holds. `i` has one entry for each lane, or one for all. For a lane that has no such step,
        the result is marked as not accepted.
        """
        held, size = self.written - self.overwritten, self.capacity + 1

        def shared(i: jax.Array) -> Step:
            step = self.step(self.written - 1 - i[0])
            return step._replace(accepted=step.accepted & (i < held))

        if in_step or len(self.slots.reals) == 1:
            return held, shared
        ages = jnp.arange(self.capacity, dtype=jnp.int32)
        accepted = jax.vmap(lambda slot: slot.unstack().accepted, 1, 1)(self.slots)
        counts = jnp.cumsum(
            accepted[:, (self.written - 1 - ages) % size] & (ages < held)[None], 1, jnp.int32
        )

        newest = (self.written - 1) % size

        def own(i: jax.Array) -> Step:
            slot = newest - (counts <= i[:, None]).sum(1, dtype=jnp.int32)
            slot = jnp.where(slot < 0, slot + size, slot)
            step = jax.vmap(
                lambda slots, j: jax.tree.map(lambda x: x.at[j].get(**_IN_BOUNDS), slots)
            )(self.slots, slot)
            return step.unstack()._replace(accepted=i < counts[:, -1])

        return counts[:, -1], own
