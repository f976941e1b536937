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
    """The state of every lane between two attempted steps."""

    position: Position
    y: jax.Array
    memory: Any  # The method's memory.
    controller: Any  # The step-size controller's own state.
    attempts: jax.Array  # Steps attempted since the last output time or reset.
    evals: jax.Array  # Evaluations of the field.
    status: jax.Array  # `RUNNING`, or the `Status` with which the lane stopped.
    hybrid: Any = None  # The additional state of a hybrid solve.


class Step(NamedTuple):
    """What the gradient needs from an attempted step. An inactive lane never accepts one."""

    start: Position
    end: Position
    h: jax.Array  # The full step size, even if an event cuts the step short.
    fraction: jax.Array  # The step size divided by the distance to the horizon.
    y: jax.Array  # The state at the start of the step.
    saved: Any  # The result of `Method.save`.
    accepted: jax.Array
    reset: Any = None  # In a hybrid solve, how the step ended.


class Tape(NamedTuple):
    """The latest steps that any lane accepted, in a ring buffer.

    The tape has one more slot than its capacity. Every attempt is written to the free slot, which
    is cheaper than a branch, but is counted only if some lane accepted it.
    """

    slots: Stacked[Step]
    written: jax.Array  # How many steps have been counted, including overwritten ones.

    @classmethod
    def empty(cls, like: Step, capacity: int) -> "Tape":
        return cls(buffer_of(Stacked.of(like, vectors=True), capacity + 1), jnp.int32(0))

    @property
    def capacity(self) -> int:
        return self.slots.reals.shape[1] - 1

    @property
    def overwritten(self) -> jax.Array:
        """How many steps were overwritten, which is also the index of the oldest remaining step."""
        return jnp.maximum(self.written - self.capacity, 0)

    def _slot(self, number: jax.Array) -> jax.Array:
        return lax.rem(jnp.maximum(number, 0), jnp.int32(self.capacity + 1))

    def append(self, step: Step) -> "Tape":
        slots = write(self.slots, self._slot(self.written), Stacked.of(step, vectors=True))
        return Tape(slots, self.written + step.accepted.any().astype(jnp.int32))

    def padded(self, idle: Step, written: jax.Array) -> "Tape":
        """Returns the tape padded with copies of `idle` until its count reaches `written`."""
        size = self.capacity + 1
        is_new = (jnp.arange(size, dtype=jnp.int32) - self.written) % size < written - self.written
        idles = jax.tree.map(lambda x: x[:, None], Stacked.of(idle, vectors=True))
        return Tape(select(is_new[None], idles, self.slots), written)

    def step(self, number: jax.Array) -> Step:
        return read(self.slots, self._slot(number)).unstack()

    def own_steps(self, in_step: bool) -> tuple[jax.Array, Callable[[jax.Array], Step]]:
        """Returns each lane's number of steps, and a map from `i` to each lane's `i`-th last step.

        Unless the lanes advance `in_step`, they reject at different times, so a lane can have fewer
        steps than the tape holds. `i` has one entry per lane, or one entry for all lanes. If a lane
        has no such step, its result is marked as not accepted.
        """
        held = self.written - self.overwritten

        def shared(i: jax.Array) -> Step:
            step = self.step(self.written - 1 - i[0])
            return step._replace(accepted=step.accepted & (i < held))

        if in_step or len(self.slots.reals) == 1:
            return held, shared
        # Each slot records how many steps its lane had accepted before it, which never decreases.
        taken = jax.vmap(lambda slot: slot.unstack().start.steps, 1, 1)(self.slots)
        oldest, newest = self.step(self.overwritten), self.step(self.written - 1)
        total = newest.start.steps + newest.accepted.astype(jnp.int32)
        counts = jnp.where(held > 0, total - oldest.start.steps, 0)

        @jax.vmap
        def at(slots: Any, number: jax.Array) -> Any:
            return jax.tree.map(lambda x: x.at[self._slot(number)].get(**_IN_BOUNDS), slots)

        def own(i: jax.Array) -> Step:
            """Bisects for the last slot with fewer than `total - i` steps before it."""
            number = jnp.zeros_like(total) + self.overwritten
            for bit in reversed(range((self.capacity - 1).bit_length())):
                later = number + 2**bit
                fits = (later < self.written) & (at(taken, later) < total - i)
                number = jnp.where(fits, later, number)
            return at(self.slots, number).unstack()._replace(accepted=i < counts)

        return counts, own
