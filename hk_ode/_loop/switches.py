"""Finds the first time within a step at which a switch's argument leaves its level.

Each searched switch has a margin, which falls through 0 there. Unlike an event's condition, it is
known to belong on the positive side, so the search needs no history.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .._jax.arrays import select
from .._methods.base import Interpolant
from .._solution import Status
from .crossings import Crossing, Search, Watch, sample
from .resets import ResetFunctions

NO_SWITCH = -1


class SwitchCrossing(NamedTuple):
    crossing: Crossing
    change: jax.Array  # As the function "switch" takes it.
    at_root: jax.Array
    entered: jax.Array  # Its number, if the state has just passed it; or `NO_SWITCH`.


def first_switch(
    functions: ResetFunctions,
    path: Interpolant,
    end: jax.Array,
    span: jax.Array,
    entered: jax.Array,
    wanted: jax.Array,
) -> SwitchCrossing:
    """Searches `path` up to `end` in the `wanted` lanes. Nothing here has a derivative.

    `entered` is that of the crossing at which the step starts. If that margin falls at once, both
    sides push the state onto the switch, and it starts to slide.
    """
    switches = functions.problem.switches
    assert switches is not None
    count, dtype = switches.searched, end.dtype
    levels = path.y[:, path.y.shape[1] - switches.size :][:, :count].real
    sliding = (
        levels != jnp.floor(levels) if switches.follows_sliding else np.zeros((1, count), bool)
    )
    at_rest = (levels == 0) & np.array([switches.is_sign])
    numbers = np.arange(count, dtype=np.int32)[None]

    def margins(t: jax.Array) -> jax.Array:
        return functions.call("margins", path.at(t), t)

    first = sample(margins, path.t)
    falls = (first.slope < 0) & ~at_rest
    returns = (numbers == entered[:, None]) & falls & switches.may_slide
    slides = returns.any(1)
    due = select(slides, returns, jnp.where(sliding, first.value < 0, (first.value <= 0) & falls))
    # Rounding can leave a margin just below 0 after a reset. A crossing takes it lower still.
    floor = jnp.minimum(first.value, 0)

    def above_floor(values: jax.Array) -> jax.Array:
        return values - floor + jnp.where(values == floor, jnp.finfo(dtype).tiny, 0).astype(dtype)

    # A linear argument has no dip that the solution itself does not show.
    may_dip = sliding | ~np.array([switches.is_linear])
    search = Search(lambda t: above_floor(margins(t)), (-1,) * count, path.t, end, span, may_dip)
    watch = Watch.on_positive_side(span, due, may_dip.any(1))
    slope = jnp.where(at_rest, -jnp.abs(first.slope), first.slope)
    start = first._replace(value=above_floor(first.value), slope=slope)
    crossing = search.first_crossing(watch, wanted, functions.problem.max_rounds, start)

    number = jnp.argmax(crossing.fires, 1).astype(jnp.int32)

    def of_fired(flags: jax.Array) -> jax.Array:
        return (flags & (numbers == number[:, None])).any(1)

    # A state that starts on a switch, or rests on it, leaves at a time that no root defines.
    rested = of_fired((first.value <= 0) & (at_rest | (path.t == 0)[:, None]))
    is_root = of_fired(crossing.slope < 0)
    if not switches.follows_sliding:
        status = jnp.where(wanted & slides, Status.SLIDING, crossing.status)
        crossing = crossing._replace(fires=crossing.fires & ~slides[:, None], status=status)
    return SwitchCrossing(
        crossing=crossing,
        change=number + count * slides.astype(jnp.int32),
        at_root=is_root & (slides | ~rested) & ~of_fired(sliding & due),
        entered=jnp.where((is_root | rested) & ~of_fired(sliding) & ~slides, number, NO_SWITCH),
    )
