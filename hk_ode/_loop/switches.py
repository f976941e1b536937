"""Finds the first time within a step at which a switch's argument leaves its level.

Each searched switch has a margin, which falls through 0 at that time. Unlike an event's condition,
a margin is known to start on the positive side, so the search needs no history.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .._inputs.events import SLIDES, TOUCHES
from .._jax.arrays import select, zero_unless
from .._jax.cpu import computed_once
from .._methods.base import Interpolant
from .._solution import Status
from .._switches.sliding import is_sliding
from .crossings import Crossing, Sample, Search, Watch, sample
from .resets import ResetFunctions

NO_SWITCH = -1
_FIRST_STRIDE = 2**-14  # As a fraction of the span.
_REST_OFFSET = 3  # In rounding errors of the time.


class SwitchWatch(NamedTuple):
    """What the search in one step passes to the search in the next."""

    entered: jax.Array  # The switch that the state has just crossed, or `NO_SWITCH`.
    stride: jax.Array  # Starts short and at most doubles, so it cannot skip whole periods.

    @classmethod
    def at_start(cls, span: jax.Array) -> "SwitchWatch":
        return cls(jnp.full_like(span, NO_SWITCH, jnp.int32), _FIRST_STRIDE * span)

    def without_crossing(self) -> "SwitchWatch":
        return self._replace(entered=jnp.full_like(self.entered, NO_SWITCH))


class SwitchCrossing(NamedTuple):
    crossing: Crossing
    change: jax.Array  # In the encoding that the function "switch" takes.
    at_root: jax.Array
    lag: jax.Array
    watch: SwitchWatch


def first_switch(
    functions: ResetFunctions,
    path: Interpolant,
    end: jax.Array,
    span: jax.Array,
    wanted: jax.Array,
    known: SwitchWatch,
    was_reset: jax.Array,
) -> SwitchCrossing:
    """Searches `path` up to `end` in the `wanted` lanes. Nothing here is differentiated.

    `known` and `was_reset` describe the end of the previous step. If the margin of the switch that
    was just crossed falls immediately, both sides push the state onto the switch, and the state
    starts to slide.
    """
    switches = functions.problem.switches
    assert switches is not None
    count, tiny = switches.searched, jnp.finfo(end.dtype).tiny
    levels = path.y[:, path.y.shape[1] - switches.size :][:, :count].real
    sliding = is_sliding(levels) if switches.follows_sliding else np.zeros((1, count), bool)
    at_rest = (levels == 0) & np.array([switches.is_sign])
    numbers, is_linear = np.arange(count, dtype=np.int32)[None], np.array([switches.is_linear])

    def margins(t: jax.Array) -> jax.Array:
        return functions.call("margins", path.at(t), t)

    t, value, slope = sample(margins, path.t)
    first = Sample(t, computed_once(value), computed_once(slope))
    falls, at_bound = (first.slope < 0) & ~at_rest, first.value <= tiny
    returns = (numbers == known.entered[:, None]) & falls & switches.may_slide
    slides = returns.any(1)
    due = select(slides, returns, jnp.where(sliding, first.value < 0, at_bound & falls))

    # Rounding can leave a margin just below 0 after a reset. A crossing takes it lower still.
    floor = jnp.minimum(first.value, 0)
    nudge = zero_unless(floor < 0, jnp.full_like(floor, tiny))

    def above_floor(t: jax.Array) -> jax.Array:
        values = margins(t) - floor
        return values + zero_unless(values == 0, nudge)

    # A linear argument has no dip that the solution itself does not show.
    may_dip = sliding | ~is_linear
    search = Search(above_floor, (-1,) * count, path.t, end, span, may_dip)
    watch = Watch.on_positive_side(due, jnp.where(may_dip.any(1), known.stride, span))
    slope = jnp.where(at_rest, -jnp.abs(first.slope), first.slope)
    start = Sample(first.t, jnp.maximum(first.value, tiny), slope)
    crossing = search.first_crossing(watch, wanted, functions.problem.max_rounds, start)
    if not switches.follows_sliding:
        status = jnp.where(wanted & slides, Status.SLIDING, crossing.status)
        crossing = crossing._replace(fires=crossing.fires & ~slides[:, None], status=status)

    number = jnp.argmax(crossing.fires, 1).astype(jnp.int32)

    def of_fired(flags: Any) -> jax.Array:
        return (flags & (numbers == number[:, None])).any(1)

    # Where an argument comes to rest or leaves rest, the root is taken from the side on which it
    # moves. At a kink, JAX gives half the slope or none, which distinguishes a kink from an
    # argument that was rounded to 0.
    before, after = crossing.slopes
    touches = of_fired((crossing.after == 0) & (4 * after >= 3 * before) & ~sliding)
    side = jnp.where(touches, -1, jnp.where(of_fired(at_rest & ~is_linear), 1, 0)).astype(end.dtype)
    t = jnp.clip(crossing.t * (1 + _REST_OFFSET * jnp.finfo(end.dtype).eps * side), path.t, end)
    crossing = crossing._replace(t=t)
    # The time of a kink matters to the gradient only if a switch can follow immediately. Otherwise
    # its term in the gradient would consist only of the interpolant's error.
    is_root = of_fired(jnp.where(at_rest, after, before) < 0) & (not all(switches.is_kink))
    # A state that starts on a switch, or rests on it, leaves at a time that no root defines.
    sets_off = (first.slope != 0) & (floor == 0) & (was_reset | (path.t == 0))[:, None]
    leaves = at_rest & (is_linear | sets_off) | (path.t == 0)[:, None] & due
    rested = of_fired(at_bound & leaves) & ~slides
    at_root = is_root & ~rested & ~of_fired(sliding & due)
    early = jnp.where(at_root & (side == 0), 0, 1)
    cannot_return = of_fired(sliding | np.array([switches.is_kink])) | slides | touches
    enters = (is_root | rested) & ~cannot_return
    kind = jnp.where(slides, SLIDES, jnp.where(touches, TOUCHES, 0)).astype(jnp.int32)
    stride = jnp.where(may_dip.any(1), crossing.watch.stride, known.stride)
    return SwitchCrossing(
        crossing=crossing,
        change=number + count * kind,
        at_root=at_root,
        lag=crossing.lag(path, early.astype(end.dtype)),
        watch=SwitchWatch(jnp.where(enters, number, NO_SWITCH), stride),
    )
