"""Finds the output times that lie within a step, whose states are interpolated."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .._jax import cpu
from .._jax.arrays import scatter, select
from .._jax.manual_axes import while_loop
from .._jax.shapes import known_or_large
from .state import Step

T = TypeVar("T")


class Window(NamedTuple):
    """A few consecutive outputs of each lane, in arrays of shape `(lanes, outputs, ...)`.

    A single lane's window is a slice, which takes fewer kernels than indexing does.
    """

    start: jax.Array
    in_step: jax.Array  # Where this is false, an output belongs to another step.

    def read(self, x: jax.Array) -> jax.Array:
        if len(x) > 1:
            return x[self._index()]
        width = self.in_step.shape[1]
        return lax.dynamic_slice_in_dim(x, self.start[0], width, 1, allow_negative_indices=False)

    def write(self, x: jax.Array, new: jax.Array) -> jax.Array:
        """Returns `x` with the `new` values of the outputs that are `in_step`."""
        if len(x) > 1:
            lanes, outputs = self._index()
            return scatter(x, (lanes, jnp.where(self.in_step, outputs, x.shape[1])), new)
        new = select(self.in_step, new, self.read(x))
        return lax.dynamic_update_slice_in_dim(
            x, new, self.start[0], 1, allow_negative_indices=False
        )

    def _index(self) -> tuple[np.ndarray, jax.Array]:
        lanes, width = self.in_step.shape
        return np.arange(lanes)[:, None], _from(self.start, width)


class _Carry(NamedTuple):
    first: jax.Array  # Each lane's next output.
    value: Any


def has_outputs(step: Step, num_outputs: int) -> jax.Array:
    """Whether `fold_outputs` has any outputs to visit."""
    return (step.start.outputs < _end_of_outputs(step, num_outputs)).any()


def fold_outputs(
    step: Step, num_outputs: int, max_outputs: int, visit: Callable[[T, Window], T], value: T
) -> T:
    """Applies `value = visit(value, window)` until all outputs within `step` have been visited.

    A step contains at most `max_outputs` outputs. The last output of a solve is not among them,
    since a step ends exactly there. The width of a window balances its cost against that of another
    iteration of the loop. If one window holds all the outputs, no loop is needed, but on a CPU a
    loop still skips a large window in the steps that have no output.
    """
    likely = 2 ** (max_outputs.bit_length() // 2)  # Near the geometric mean of 1 and the maximum.
    entries, widest = (2048, min(max(likely, 8), 32)) if cpu.is_target() else (2**18, 256)
    width = int(np.clip(entries // known_or_large(step.y.size), 1, min(max_outputs, widest)))
    end = _end_of_outputs(step, num_outputs)

    def body(carry: _Carry) -> _Carry:
        start = jnp.minimum(carry.first, num_outputs - width)
        outputs = _from(start, width)
        in_step = (carry.first[:, None] <= outputs) & (outputs < end[:, None])
        return _Carry(carry.first + width, visit(carry.value, Window(start, in_step)))

    start = _Carry(step.start.outputs, value)
    if width == max_outputs and not (cpu.is_target() and known_or_large(step.y.size) > entries):
        return body(start).value
    return while_loop(lambda carry: (carry.first < end).any(), body, start).value


def _end_of_outputs(step: Step, num_outputs: int) -> jax.Array:
    return jnp.where(step.accepted, jnp.minimum(step.end.outputs, num_outputs - 1), 0)


def _from(start: jax.Array, count: int) -> jax.Array:
    return start[:, None] + np.arange(count, dtype=np.int32)[None]
