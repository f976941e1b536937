"""What the Runge-Kutta loop carries and stores. Every array has a leading axis of lanes."""

from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from .base import from_left

T = TypeVar("T")


class Position(NamedTuple):
    t: jax.Array
    outputs: jax.Array  # How many output times lie behind.
    steps: jax.Array


class Packed(NamedTuple):
    """A `Walk` or a `Step` in few arrays: in a loop, each one is a kernel to compile and run."""

    times: jax.Array
    counts: jax.Array
    y: jax.Array
    k: jax.Array


class Walk(NamedTuple):
    """The solver's state between two steps."""

    at: Position
    y: jax.Array
    slope: jax.Array  # The first stage of the next step, if the tableau hands it on.
    h: jax.Array  # The step to try next.
    rest_step: jax.Array  # The longest step while the state is at rest; infinite after that.
    tries: jax.Array  # Attempts since the last output time.
    evals: jax.Array
    status: jax.Array

    def pack(self) -> Packed:
        times = jnp.stack([self.at.t, self.h, self.rest_step], 1)
        counts = jnp.stack([*self.at[1:], self.tries, self.evals, self.status], 1, dtype=jnp.int32)
        return Packed(times, counts, self.y, self.slope)

    @classmethod
    def unpack(cls, packed: Packed) -> "Walk":
        t, h, rest_step = jnp.unstack(packed.times, axis=1)
        outputs, steps, *rest = jnp.unstack(packed.counts, axis=1)
        return cls(Position(t, outputs, steps), packed.y, packed.k, h, rest_step, *rest)


class Step(NamedTuple):
    """One attempt in every lane."""

    at: Position
    to: Position
    y: jax.Array
    k: jax.Array  # (lanes, stages, state)
    taken: jax.Array

    def pack(self) -> Packed:
        counts = jnp.stack([*self.at[1:], *self.to[1:], self.taken], 1, dtype=jnp.int32)
        return Packed(jnp.stack([self.at.t, self.to.t], 1), counts, self.y, self.k)

    @classmethod
    def unpack(cls, packed: Packed) -> "Step":
        start, end = jnp.unstack(packed.times, axis=1)
        *counts, taken = jnp.unstack(packed.counts, axis=1)
        at, to = Position(start, *counts[:2]), Position(end, *counts[2:])
        return cls(at, to, packed.y, packed.k, taken != 0)


class Record(NamedTuple):
    """What the gradient needs from a solve."""

    start: Packed  # The first walk.
    tape: Packed  # The last steps, in a ring along the second axis.
    rounds: jax.Array  # Entries written to the tape, overwritten ones included.
    reached: jax.Array  # Output times.


RECORD: Any = jax.tree.structure(Record(*[Packed(*[0] * 4)] * 2, *[0] * 2))  # type: ignore[arg-type]


def select(flags: jax.Array, a: T, b: T) -> T:
    return jax.tree.map(lambda a, b: jnp.where(from_left(flags, a), a, b), a, b)


def blank(entry: T, length: int) -> T:
    """Room for `length` entries along a new second axis."""
    return jax.tree.map(lambda x: jnp.zeros((len(x), length, *x.shape[1:]), x.dtype), entry)


def read(entries: T, index: jax.Array) -> T:
    def one(x: jax.Array) -> jax.Array:
        return lax.dynamic_index_in_dim(x, index, 1, keepdims=False, allow_negative_indices=False)

    return jax.tree.map(one, entries)


def write(entries: T, index: jax.Array, entry: T) -> T:
    def one(x: jax.Array, new: jax.Array) -> jax.Array:
        return lax.dynamic_update_index_in_dim(x, new, index, 1, allow_negative_indices=False)

    return jax.tree.map(one, entries, entry)
