"""Control flow that avoids host synchronisations on an accelerator by doing redundant work.

The host reads the condition of a loop or a branch from the device, which costs as much as several
kernels. The work passed to these functions must leave a lane unchanged if that lane does not need
it.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import jax

from . import cpu
from .manual_axes import repeat, when, while_loop

T = TypeVar("T")

_ITERATIONS_PER_CHECK = 4


def when_needed(flag: jax.Array, fn: Callable[[T], T], value: T) -> T:
    """Returns `fn(value)`. On a CPU, the call is skipped unless `flag` is set."""
    return when(flag, fn, value) if cpu.is_target() else fn(value)


def while_needed(cond: Callable[[T], Any], body: Callable[[T], T], carry: T) -> T:
    """A `while_loop` that may run a few more iterations than `cond` requires."""
    if cpu.is_target():
        return while_loop(cond, body, carry)
    return while_loop(cond, lambda c: repeat(_ITERATIONS_PER_CHECK, lambda _, c: body(c), c), carry)
