"""Control flow that spares an accelerator host synchronisations, by some work done in vain.

The host reads the condition of a loop or a branch from the device, which costs as much as several
kernels. These functions are for work that leaves a lane as it is if the lane does not need it.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import jax

from . import cpu
from .manual_axes import repeat, when, while_loop

T = TypeVar("T")

_ROUNDS_PER_CHECK = 4


def when_needed(flag: jax.Array, fn: Callable[[T], T], value: T) -> T:
    """`fn(value)`, which a CPU skips unless `flag` is set."""
    return when(flag, fn, value) if cpu.is_target() else fn(value)


def while_needed(cond: Callable[[T], Any], body: Callable[[T], T], carry: T) -> T:
    """A `while_loop` that may run a few more rounds than `cond` asks for."""
    if cpu.is_target():
        return while_loop(cond, body, carry)
    return while_loop(cond, lambda c: repeat(_ROUNDS_PER_CHECK, lambda _, c: body(c), c), carry)
