"""Finds the first time within a step at which a switch's argument leaves its level.

Each searched switch has two margins, its distances to the ends of that level. Unlike an event's
condition, a margin is known to belong on the positive side, so the search needs no history.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .._jax.arrays import select
from .._methods.base import Interpolant
from .._solution import Status
from .crossings import Crossing, Search, Watch, sample
from .resets import ResetFunctions

NO_MARGIN = -1


class SwitchCrossing(NamedTuple):
    crossing: Crossing
    change: jax.Array  # As the function "switch" takes it.
    at_root: jax.Array
    entered: jax.Array  # The margin of the new level that is 0 there, or `NO_MARGIN`.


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
    sliding: Any = np.zeros((1, 2 * count), bool)
    if switches.follows_sliding:
        sliding = jnp.tile(levels != jnp.floor(levels), (1, 2))
    numbers = np.arange(2 * count, dtype=np.int32)[None]

    def margins(t: jax.Array) -> jax.Array:
        return functions.call("margins", path.at(t), t)

    first = sample(margins, path.t)
    returns = (numbers == entered[:, None]) & (first.slope < 0) & switches.may_slide
    due = jnp.where(sliding, first.value < 0, (first.value <= 0) & (first.slope < 0))
    due = select(returns.any(1), returns, due)
    # Rounding can leave a margin just below 0 after a reset. A crossing takes it lower still.
    floor = jnp.minimum(first.value, 0)

    def above_floor(values: jax.Array) -> jax.Array:
        return values - floor + jnp.where(values == floor, jnp.finfo(dtype).tiny, 0).astype(dtype)

    # A linear margin has no dip that the solution itself does not show.
    may_dip = sliding | ~np.tile(switches.is_linear, 2)[None]
    search = Search(
        lambda t: above_floor(margins(t)), (-1,) * 2 * count, path.t, end, span, may_dip
    )
    watch = Watch.on_positive_side(span, due, may_dip.any(1))
    start = first._replace(value=above_floor(first.value))
    crossing = search.first_crossing(watch, wanted, functions.problem.max_rounds, start)

    number = jnp.argmax(crossing.fires, 1).astype(jnp.int32)

    def of_fired(flags: jax.Array) -> jax.Array:
        return (flags & (numbers == number[:, None])).any(1)

    # A state that starts on a switch, or rests on it, leaves at a time that no root defines.
    is_zero = first.value == 0
    has_no_width = jnp.roll(is_zero, count, 1) & jnp.tile(levels == 0, (1, 2))
    rested = of_fired(is_zero & (has_no_width | (path.t == 0)[:, None]))
    falls, was_sliding, slides = of_fired(crossing.slope < 0), of_fired(sliding), returns.any(1)
    enters = (falls | rested) & ~was_sliding & ~slides
    if not switches.follows_sliding:
        status = jnp.where(wanted & slides, Status.SLIDING, crossing.status)
        crossing = crossing._replace(fires=crossing.fires & ~slides[:, None], status=status)
    return SwitchCrossing(
        crossing=crossing,
        change=number + 2 * count * slides.astype(jnp.int32),
        at_root=falls & (slides | ~rested) & ~of_fired(sliding & due),
        entered=jnp.where(enters, lax.rem(number + count, jnp.int32(2 * count)), NO_MARGIN),
    )
