"""Runs a solve with switches: first without sliding, and again with it if any lane slides.

The sliding field costs several evaluations of the ordinary field. A branch around those evaluations
would slow down every step, even in solves that never slide.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from .._inputs.events import Change, Resets
from .._jax.any_lane import in_any_lane
from .._solution import Result, Status
from .._tracing.functions import Arrays, Functions

_SLIDING = {"field": "sliding_field", "margins": "sliding_margins"}


def solve_with_switches(
    integrate: Callable[[Functions, Resets, jax.Array, Arrays], Result],
    functions: Functions,
    resets: Resets,
    y0: jax.Array,
    consts: Arrays,
    zero: Any,
) -> Result:
    """Calls `integrate` on `y0` with its levels at the time `zero` appended."""
    assert resets.switches is not None
    fixed, blank, zero = lax.stop_gradient((consts, jnp.pad(y0, (0, resets.switches.size)), zero))
    change = jnp.full_like(zero, Change.FIRST.value, jnp.int32)
    first = functions.call("switch", functions.precompute(fixed), blank, blank, zero, change)
    state = jnp.concatenate([y0, first[len(y0) :]])

    def run(names: dict[str, str], resets: Resets) -> Result:
        chosen, own = functions.renamed(names, consts)
        result = integrate(chosen, resets, state, own)
        pieces = result.pieces and result.pieces._replace(
            y=result.pieces.y[:, : len(y0)], changes=result.pieces.changes[..., : len(y0)]
        )
        return result._replace(ys=result.ys[:, : len(y0)], pieces=pieces)

    names = {name: name for name in functions if name not in _SLIDING.values()}
    result = run(names, resets)
    if len(names) == len(functions):
        return result
    following = resets._replace(switches=resets.switches._replace(follows_sliding=True))
    slid = in_any_lane(result.status == Status.SLIDING.value)
    return lax.cond(slid, lambda: run(names | _SLIDING, following), lambda: result)
