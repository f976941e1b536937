"""Finds the first time within a step at which an event's condition crosses zero.

The signs at a step's two ends are not enough: a thrown ball is a polynomial, so one step may hold
its whole flight. So the search walks along the interpolant with each condition's value and slope,
in strides that it halves wherever those leave doubt about what lies between. A crossing is then
narrowed down to two neighbouring floats, by Newton's method within a bracket. The event's time is
the later of the two, at which the condition has reached zero or passed it.

Nothing here is differentiated. Arrays for the conditions have the shape `(lanes, events)`.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .._controllers.base import RUNNING
from .._jax.arrays import select
from .._jax.manual_axes import while_loop
from .._solution import Status

# The longest stride, as a share of the step. It is irrational, to keep in phase with no period.
_LONGEST_STRIDE = 0.382
_FIRST_STRIDE = 2**-8  # As a share of the span.
_NEWTON_ROUNDS = 4  # After so many, a root that is still not bracketed closely is lost in rounding.
_NO_BAND = -1.0


class Watch(NamedTuple):
    """What is known of each condition at a lane's current time."""

    side: jax.Array  # Its last sign other than 0, or the sign towards which it is leaving zero.
    # A condition that has not left zero since the start or a reset counts as 0 up to this size.
    # That is positive after it crossed, since the state is then a rounding error past the root.
    band: jax.Array
    largest: jax.Array  # The greatest size that it has had.
    due: jax.Array  # It crossed together with another event, which fired first.
    stride: jax.Array  # Of the search; one a lane.
    reset: jax.Array  # The state was reset here, so `side` is yet to be found; one a lane.

    @classmethod
    def at_start(cls, span: jax.Array, events: int) -> "Watch":
        zero = jnp.zeros((len(span), events), span.dtype)
        return cls(zero, zero + _NO_BAND, zero, zero > 0, _FIRST_STRIDE * span, span == span)


class Crossing(NamedTuple):
    t: jax.Array  # Of the event or the failure, or else the step's end.
    fires: jax.Array  # The events that fire there.
    gap: jax.Array  # For a condition that changed its sign there, by how much it moved; else 0.
    watch: Watch
    status: jax.Array  # `RUNNING`, or a failure.


class _Sample(NamedTuple):
    t: jax.Array
    value: jax.Array
    slope: jax.Array


class _Search(NamedTuple):
    left: _Sample  # No event fires up to here.
    trial: jax.Array  # The time of the next sample.
    right: jax.Array  # The end of the bracket, if there is one.
    bracketed: jax.Array  # The conditions that fire or are NaN by `right`.
    narrowed: jax.Array  # Rounds since the bracket was found.
    rounds: jax.Array
    going: jax.Array
    found: Crossing


def first_crossing(
    conditions: Callable[[jax.Array], jax.Array],
    directions: tuple[int, ...],
    watch: Watch,
    step: tuple[jax.Array, jax.Array],
    wanted: jax.Array,
    max_rounds: int,
) -> Crossing:
    """Searches the `wanted` lanes between the two times of `step`.

    `conditions` takes one time a lane, and evaluates all conditions on the interpolant there.
    """
    start, end = step
    precision = jnp.finfo(start.dtype)
    wrong_side = np.array([directions], start.dtype)  # A rising condition fires from below.

    def sample(t: jax.Array) -> _Sample:
        value, slope = jax.jvp(conditions, [t], [jnp.ones_like(t)])
        return _Sample(t, value, jnp.where(jnp.isfinite(slope), slope, 0))

    def resolution(t: jax.Array) -> jax.Array:
        """At least the spacing of floats near `t`, and less than twice that."""
        return jnp.maximum(precision.eps * jnp.maximum(t, precision.eps * end), precision.tiny)

    def stride_from(t: jax.Array, stride: jax.Array) -> jax.Array:
        stride = jnp.minimum(stride, _LONGEST_STRIDE * (end - start))
        return jnp.minimum(t + jnp.maximum(stride, resolution(t)), end)

    def round_(old: _Search) -> _Search:
        left, new, watch = old.left, sample(old.trial), old.found.watch
        width, in_bracket = new.t - left.t, old.bracketed.any(1)
        narrow = new.t <= left.t + resolution(left.t)

        at_zero = jnp.abs(new.value) <= watch.band
        changed = (watch.side != 0) & (watch.side * new.value <= 0) & ~at_zero
        # A condition that was 0 at the start, and never got to the side it made for, does not fire.
        fires = changed & (watch.side != wrong_side) & ~(narrow[:, None] & (watch.band == 0))
        undefined = jnp.isnan(new.value) | jnp.isnan(left.value)
        doubt = _leaves_doubt(left, new, watch.band).any(1) & ~narrow & ~in_bracket
        hit = (fires | undefined).any(1) & ~doubt
        passed = ~hit & ~doubt

        stride = jnp.where(passed & ~in_bracket, jnp.maximum(watch.stride, 2 * width), watch.stride)
        moved_on = (passed | hit & narrow)[:, None] & ~at_zero
        seen = watch._replace(
            side=jnp.where(moved_on & (new.value != 0), jnp.sign(new.value), watch.side),
            band=jnp.where(moved_on, _NO_BAND, watch.band),
            largest=jnp.fmax(watch.largest, jnp.abs(new.value)),
            stride=jnp.where(doubt, width / 2, stride),
        )
        # After its own update an event is crossed again, sooner than floats can tell.
        endless = (fires & (watch.band > 0)).any(1)
        failure = jnp.where(endless, Status.ENDLESS_EVENTS, RUNNING)
        failure = jnp.where(undefined.any(1), Status.NON_FINITE, failure)
        ends, spent = hit & narrow, old.rounds >= max_rounds
        status = jnp.where(ends, failure, jnp.where(spent, Status.STEP_LIMIT, RUNNING))
        fired = (ends & (status == RUNNING))[:, None]
        found = Crossing(
            t=jnp.where(status == RUNNING, new.t, left.t),
            fires=fires & fired,
            gap=jnp.where(changed & fired, jnp.abs(new.value - left.value), 0),
            watch=seen,
            status=status.astype(jnp.int32),
        )

        left, right = select(passed, new, left), jnp.where(hit, new.t, old.right)
        bracketed = select(hit, fires | undefined, old.bracketed & (left.t < right)[:, None])
        narrowed = jnp.where(bracketed.any(1), old.narrowed + 1, 0)
        nudge = 2.0 ** jnp.maximum(narrowed - _NEWTON_ROUNDS, 0).astype(start.dtype)
        within = _within_bracket(left.t, right, new, bracketed, nudge * resolution(left.t))
        within = jnp.where(right <= left.t + resolution(left.t), right, within)
        search = _Search(
            left=left,
            trial=jnp.where(narrowed > 0, within, stride_from(left.t, seen.stride)),
            right=right,
            bracketed=bracketed,
            narrowed=narrowed,
            rounds=old.rounds + 1,
            going=~(ends | spent | passed & (new.t == end)),
            found=found,
        )
        return select(old.going, search, old)

    first = sample(start)
    looked = select(wanted & watch.reset, _look_afresh(watch, first), watch)
    due, zero = watch.due & wanted[:, None], jnp.zeros_like(start, jnp.int32)
    search = _Search(
        left=first,
        trial=stride_from(start, watch.stride),
        right=end,
        bracketed=jnp.zeros_like(due),
        narrowed=zero,
        rounds=zero,
        going=wanted & ~due.any(1),
        found=Crossing(
            jnp.where(due.any(1), start, end), due, 0 * watch.band, looked, zero + RUNNING
        ),
    )
    return while_loop(lambda search: search.going.any(), round_, search).found


def after_event(crossing: Crossing, fired: jax.Array, values: jax.Array) -> Watch:
    """The watch once the event `fired` has had its turn, where the conditions had `values`."""
    watch, band = crossing.watch, 4 * (crossing.gap + jnp.abs(values))
    # A gap of the size of the condition itself is no rounding error, but a discontinuity.
    at_root = (crossing.gap > 0) & (16 * crossing.gap < watch.largest)
    return watch._replace(band=jnp.where(at_root, band, watch.band), due=crossing.fires & ~fired)


def _look_afresh(watch: Watch, first: _Sample) -> Watch:
    band = jnp.maximum(watch.band, 0)
    at_zero = jnp.abs(first.value) <= band
    return watch._replace(
        side=jnp.sign(jnp.where(at_zero, first.slope, first.value)),
        band=jnp.where(at_zero, band, _NO_BAND),
        largest=jnp.fmax(watch.largest, jnp.abs(first.value)),
        reset=jnp.zeros_like(watch.reset),
    )


def _leaves_doubt(a: _Sample, b: _Sample, band: jax.Array) -> jax.Array:
    """Whether a condition could cross zero between two samples more often than their signs show."""
    width = (b.t - a.t)[:, None]
    rise_a, rise_b = width * a.slope, width * b.slope
    size = jnp.maximum((jnp.abs(a.value) + jnp.abs(b.value)) / 2, band)
    reach = jnp.maximum(jnp.abs(rise_a), jnp.abs(rise_b))
    no_parabola = jnp.abs(rise_a + rise_b - 2 * (b.value - a.value)) > size
    # The tangents from both ends get to zero, as they do around a dip.
    side = jnp.sign(a.value)
    dips = (side * b.value > 0) & (side * (a.value + rise_a) < 0) & (side * (b.value - rise_b) < 0)
    return (size > 0) & (reach > size) & (no_parabola | dips | (reach > 8 * size))


def _within_bracket(
    left: jax.Array, right: jax.Array, last: _Sample, bracketed: jax.Array, nudge: jax.Array
) -> jax.Array:
    """Newton's estimate of the first root, at least `nudge` from both ends; or else the middle."""
    root = last.t + jnp.where(bracketed, -last.value / last.slope, jnp.inf).min(1)
    usable = (root >= left - nudge) & (root <= right + nudge) & (right - left > 2 * nudge)
    return jnp.where(usable, jnp.clip(root, left + nudge, right - nudge), (left + right) / 2)
