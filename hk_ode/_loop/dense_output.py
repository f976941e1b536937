"""Finds the output times that lie within a step, whose states are interpolated."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from .._jax.manual_axes import while_loop
from .state import Step

T = TypeVar("T")


class Window(NamedTuple):
    """A few consecutive outputs of each lane."""

    at: tuple[jax.Array, jax.Array]  # An index into arrays of shape (lanes, outputs, ...).
    in_step: jax.Array  # Where this is false, `at` is padding and points at the last output.


class _Carry(NamedTuple):
    first: jax.Array  # Each lane's next output.
    value: Any


def has_outputs(step: Step, num_outputs: int) -> jax.Array:
    """Whether `fold_outputs` has any to visit."""
    return (step.start.outputs < _end_of_outputs(step, num_outputs)).any()


def fold_outputs(
    step: Step, num_outputs: int, most: int, on_cpu: bool, visit: Callable[[T, Window], T], value: T
) -> T:
    """Applies `value = visit(value, window)` until all outputs that `step` passed were seen.

    Those are `most` at the most. The last output of a solve is not among them, since a step ends
    exactly there. Windows are as wide as is cheaper than another round of the loop, and one that
    holds them all needs no loop.
    """
    likely = 2 ** (most.bit_length() // 2)  # Near the geometric mean of one output and all.
    entries, widest = (2048, min(max(likely, 8), 32)) if on_cpu else (2**18, 256)
    width = int(np.clip(entries // step.y.size, 1, min(most, widest)))
    offsets = jnp.arange(width, dtype=jnp.int32)[None]
    end = _end_of_outputs(step, num_outputs)

    def body(carry: _Carry) -> _Carry:
        outputs = carry.first[:, None] + offsets
        in_step = outputs < end[:, None]
        index = jnp.arange(len(end))[:, None], jnp.where(in_step, outputs, num_outputs - 1)
        return _Carry(carry.first + width, visit(carry.value, Window(index, in_step)))

    start = _Carry(step.start.outputs, value)
    if width == most:
        return body(start).value
    return while_loop(lambda carry: (carry.first < end).any(), body, start).value


def _end_of_outputs(step: Step, num_outputs: int) -> jax.Array:
    return jnp.where(step.accepted, jnp.minimum(step.end.outputs, num_outputs - 1), 0)
