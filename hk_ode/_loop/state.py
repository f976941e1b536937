"""What the loop carries from one step to the next, and what it can store of each step."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from .._controllers.base import Position
from .._jax.arrays import buffer_of, read, write
from .._jax.stacked import Stacked

_IN_BOUNDS: Any = {"mode": "promise_in_bounds", "wrap_negative_indices": False}


class State(NamedTuple):
    """Every lane between two attempts at a step."""

    position: Position
    y: jax.Array  # Followed by the controller's directional derivative, if it has one.
    residue: jax.Array  # What rounding has left out of `y`.
    slope: jax.Array | None  # The field at `y`, if the method takes it over from the last step.
    controller: Any  # The step-size controller's own state.
    attempts: jax.Array  # Since the last output time.
    evals: jax.Array  # Of the field.
    status: jax.Array  # `RUNNING`, or the `Status` with which the lane stopped.
    hybrid: Any = None  # What a solve with events or jumps keeps besides.
    past: Any = None  # What a multistep method keeps of earlier steps.


class Step(NamedTuple):
    """What dense output and the gradient need of an attempt. An inactive lane accepts none."""

    start: Position
    end: Position
    y: jax.Array  # At the start.
    k: jax.Array  # The stages: (lanes, stages, state).
    accepted: jax.Array
    reset: Any = None  # In a hybrid solve, how the step ended.
    nodes: Any = None  # As in `Segment`.


def _packed(step: Step) -> Stacked[Step]:
    """With `y` in front of the stages, since each array of a tape costs several kernels."""
    return Stacked.of(step._replace(y=None, k=jnp.concatenate([step.y[:, None], step.k], 1)))  # type: ignore[arg-type]


def _unpacked(slot: Stacked[Step]) -> Step:
    step = slot.unstack()
    return step._replace(y=step.k[:, 0], k=step.k[:, 1:])


class Tape(NamedTuple):
    """The latest steps that any lane accepted, in a ring buffer.

    It has one slot more than its capacity. Every attempt is written to the free slot, which is
    cheaper than a branch, and only counted if some lane accepted it.
    """

    slots: Stacked[Step]
    written: jax.Array  # How many steps were counted, those since overwritten included.

    @classmethod
    def empty(cls, like: Step, capacity: int) -> "Tape":
        return cls(buffer_of(_packed(like), capacity + 1), jnp.int32(0))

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
        slots = write(self.slots, self._slot(self.written), _packed(step))
        return Tape(slots, self.written + step.accepted.any().astype(jnp.int32))

    def step(self, number: jax.Array) -> Step:
        return _unpacked(read(self.slots, self._slot(number)))

    def own_steps(self, in_step: bool) -> tuple[jax.Array, Callable[[jax.Array], Step]]:
        """The most steps that a lane has here, and a map from `i` to each lane's `i`-th last.

        Lanes reject at different times unless they go `in_step`, so that can be fewer than the tape
        holds. For a lane that has no such step, the result is marked as not accepted.
        """
        held, size = self.written - self.overwritten, self.capacity + 1

        def shared(i: jax.Array) -> Step:
            step = self.step(self.written - 1 - i)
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
            slot = newest - (counts <= i).sum(1, dtype=jnp.int32)
            slot = jnp.where(slot < 0, slot + size, slot)
            step = jax.vmap(
                lambda slots, j: jax.tree.map(lambda x: x.at[j].get(**_IN_BOUNDS), slots)
            )(self.slots, slot)
            return _unpacked(step)._replace(accepted=i < counts[:, -1])

        return counts[:, -1].max(), own
