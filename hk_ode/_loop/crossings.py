"""Finds the first time within a step at which an event's condition crosses zero.

The signs at the two ends of a step are not enough: a thrown ball follows a polynomial, so one step
may contain its whole flight. The search therefore walks along the interpolant and samples each
condition's value and slope. It halves its stride wherever two samples could hide a crossing between
them. A crossing is then bracketed between two adjacent floats by safeguarded quadratic
interpolation. The event's time is the later float, at which the condition has reached or passed
zero. The *lag* is how much earlier the root lies. Without the lag, the times of successive events
would drift later and later.

Nothing here is differentiated. Arrays for the conditions have the shape `(lanes, events)`.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .._controllers.base import RUNNING
from .._jax.arrays import select
from .._jax.cpu import computed_once
from .._jax.synchronisation import while_needed
from .._methods.base import Interpolant
from .._solution import Status

# The maximum stride, as a fraction of the step. It approximates an irrational number, so that the
# samples do not stay in phase with a periodic condition.
_MAX_STRIDE = 0.382
# The stride at the start, and while a condition is too flat to give warning of a crossing, as a
# fraction of the span.
_CAUTIOUS_STRIDE = 2**-7
# After this many iterations, a root that is not yet tightly bracketed is obscured by rounding
# error.
_PLAIN_ITERATIONS = 3
_NO_BAND = -1.0
_WALKING, _CLEAR, _BRACKETED = -1, -2, -3


class Watch(NamedTuple):
    """What the search knows about each condition at a lane's current time."""

    side: jax.Array  # The last non-zero sign, or the sign towards which the condition leaves zero.
    # A condition that has not left zero since the start or a reset counts as 0 up to this
    # magnitude. The band is positive after a crossing, since the state is then a rounding error
    # past the root.
    band: jax.Array
    largest: jax.Array  # The largest magnitude that the condition has had.
    due: jax.Array  # Whether it crossed together with another event, which fired first.
    stride: jax.Array  # The stride of the search, one per lane.
    reset: jax.Array  # Per lane, whether the state was reset here, so that `side` is not yet known.

    @classmethod
    def at_start(cls, span: jax.Array, events: int) -> "Watch":
        zero = jnp.zeros((len(span), events), span.dtype)
        return cls(zero, zero + _NO_BAND, zero, zero > 0, _CAUTIOUS_STRIDE * span, span == span)

    @classmethod
    def on_positive_side(cls, due: jax.Array, stride: jax.Array) -> "Watch":
        zero = jnp.zeros_like(due, stride.dtype)
        return cls(zero + 1, zero + _NO_BAND, zero, due, stride, jnp.zeros_like(stride, bool))


class Crossing(NamedTuple):
    t: jax.Array  # The time of the event or the failure, or else the end of the step.
    fires: jax.Array  # The events that fire at `t`.
    before: jax.Array  # The conditions one float earlier.
    after: jax.Array  # The conditions at `t`.
    slopes: tuple[jax.Array, jax.Array]  # The slopes of `before` and `after`.
    width: jax.Array  # The time from the earlier float to `t`.
    watch: Watch
    status: jax.Array  # `RUNNING`, or a failure.

    def lag(self, path: Interpolant, early: Any = 0) -> jax.Array:
        """Returns the lag of the last root that fires, less a fraction `early` of the bracket."""
        drop = jnp.where(self.before == self.after, 1, self.after - self.before)
        fraction = jnp.where(self.fires, self.after / drop, 1).min(1) - early
        width = self.width + jnp.where(self.t - self.width == path.t, path.lag, 0)
        lag = jnp.where(fraction > 0, jnp.minimum(fraction, 1) * width, 0)
        return jnp.where(self.t == path.t, path.lag, lag)


class Sample(NamedTuple):
    t: jax.Array
    value: jax.Array
    slope: jax.Array


class _Walk(NamedTuple):
    left: Sample  # No event fires up to here.
    right: Sample  # The next sample to examine, unless the walk is over.
    watch: Watch
    rounds: jax.Array
    outcome: jax.Array  # `_WALKING`, `_CLEAR`, `_BRACKETED` or a `Status`.


class _Bracket(NamedTuple):
    left: Sample
    right: Sample
    trial: Sample  # The sample that will replace `left` or `right`.
    nudge: jax.Array  # Doubles in each iteration.


class Search:
    """The search for a crossing within one step.

    Args:
        conditions: takes one time per lane, and evaluates all conditions on the interpolant there.
        directions: the direction of each event.
        start: the time at which the step starts.
        end: the time at which the step ends.
        span: the length of the whole solve.
        may_dip: which conditions can be flat and then dip, so that a long stride could miss the
            dip.
    """

    def __init__(
        self,
        conditions: Callable[[jax.Array], jax.Array],
        directions: tuple[int, ...],
        start: jax.Array,
        end: jax.Array,
        span: jax.Array,
        may_dip: Any = True,
    ):
        self.conditions, self.start, self.end, self.span = conditions, start, end, span
        self.directions = np.array([directions], start.dtype)
        self.may_dip = may_dip

    def first_crossing(
        self, watch: Watch, wanted: jax.Array, max_rounds: int, first: Sample | None = None
    ) -> Crossing:
        """Returns the first crossing in each of the `wanted` lanes.

        `first` is the sample at the start, if the caller has it and knows each condition's side
        there.
        """
        due, second = watch.due & wanted[:, None], self._stride_from(self.start, watch.stride)
        if first is None:
            first = sample(self.conditions, self.start)
            watch = select(wanted & watch.reset, _restart_watch(watch, first, second), watch)
        outcome = jnp.where(wanted & ~due.any(1), _WALKING, _CLEAR).astype(jnp.int32)
        walk = _Walk(first, second, watch, jnp.int32(0), outcome)
        walk = while_needed(
            lambda walk: (walk.outcome == _WALKING).any() & (walk.rounds < max_rounds),
            self._advance_walk,
            walk,
        )
        watch, bracketed = walk.watch, walk.outcome == _BRACKETED
        firing = bracketed[:, None] & self._fires(watch, walk.right.value) & (watch.band < 0)
        left, right = self._refine_bracket(walk.left, walk.right, firing, watch.side)

        status = jnp.where(walk.outcome == _WALKING, Status.STEP_LIMIT, walk.outcome)
        status = jnp.where(bracketed & jnp.isnan(right.value).any(1), Status.NON_FINITE, status)
        fired, failed = status == _BRACKETED, status > 0
        t = jnp.where(fired, right.t, jnp.where(failed | due.any(1), left.t, self.end))
        return Crossing(
            t=t,
            fires=due | fired[:, None] & firing & (watch.side * right.value <= 0),
            before=left.value,
            after=select(fired, right.value, left.value),
            slopes=(left.slope, select(fired, right.slope, left.slope)),
            width=jnp.where(fired, right.t - left.t, 0),
            watch=watch,
            status=jnp.where(failed, status, RUNNING),
        )

    def after_event(self, crossing: Crossing, fired: jax.Array, values: jax.Array) -> Watch:
        """Returns the watch after the event `fired` has been handled.

        `values` are the conditions at the state that is passed to the event's update. They can
        differ from the search's values by rounding error, which must not carry a condition across
        zero unnoticed.
        """
        watch, before, after = crossing.watch, crossing.before, crossing.after
        changed = (jnp.sign(before) != jnp.sign(after)) | (jnp.sign(before) != jnp.sign(values))
        gap = jnp.abs(after - before) + jnp.abs(values)
        # A gap as large as the condition itself is a discontinuity and not a rounding error.
        band = jnp.where(changed & (16 * gap < watch.largest), 4 * gap, watch.band)
        fires = crossing.fires | self._fires(watch, values) & (watch.band < 0)
        return watch._replace(band=band, due=fires & ~fired)

    def _advance_walk(self, old: _Walk) -> _Walk:
        """Examines the interval from `left` to `right`, and samples the end of the next one."""
        left, right, watch = old.left, old.right, old.watch
        narrow, fires = self._is_narrow(left.t, right.t), self._fires(watch, right.value)
        undefined = (jnp.isnan(left.value) | jnp.isnan(right.value)).any(1)
        # A condition that is still at zero must be seen to leave zero before it can cross.
        unseen = fires & (watch.band >= 0)
        unclear = (unseen | _may_hide_crossings(left, right, watch.band)).any(1)
        doubt = computed_once(~narrow & (undefined | unclear))

        outcome = jnp.where(right.t == self.end, _CLEAR, _WALKING)
        outcome = jnp.where((fires & ~unseen).any(1), _BRACKETED, outcome)
        # After its own update, an event crosses again sooner than the time can resolve.
        outcome = jnp.where((fires & (watch.band > 0)).any(1), Status.ENDLESS_EVENTS, outcome)
        outcome = jnp.where(doubt, _WALKING, jnp.where(undefined, Status.NON_FINITE, outcome))
        walking = old.outcome == _WALKING
        outcome = jnp.where(walking, outcome, old.outcome)

        passed = walking & ~doubt & ((outcome == _WALKING) | (outcome == _CLEAR))
        off_zero = passed[:, None] & (jnp.abs(right.value) > watch.band)
        width = right.t - left.t
        stride = jnp.where(passed, jnp.maximum(watch.stride, 2 * width), watch.stride)
        # Estimate how far its slope and curvature could move each condition over the whole span.
        curvature = jnp.abs(right.slope - left.slope) * (self.span / width)[:, None]
        rise = (jnp.abs(right.slope) + curvature / 8) * self.span[:, None]
        flat = passed & (self.may_dip & (4 * rise < jnp.abs(right.value))).any(1)
        stride = jnp.where(flat, jnp.minimum(stride, _CAUTIOUS_STRIDE * self.span), stride)
        watch = watch._replace(
            side=jnp.where(off_zero & (right.value != 0), jnp.sign(right.value), watch.side),
            band=jnp.where(off_zero, _NO_BAND, watch.band),
            largest=select(walking, jnp.fmax(watch.largest, jnp.abs(right.value)), watch.largest),
            stride=jnp.where(walking & doubt, width / 2, stride),
        )
        left = select(passed, right, left)
        right = select(outcome == _WALKING, self._stride_from(left.t, watch.stride), right)
        return _Walk(left, right, watch, old.rounds + 1, outcome)

    def _refine_bracket(
        self, start: Sample, end: Sample, firing: jax.Array, side: jax.Array
    ) -> tuple[Sample, Sample]:
        """Returns the adjacent floats between which the first `firing` condition crosses."""
        curvature = (end.slope - start.slope) / (end.t - start.t)[:, None]

        def is_open(left: Sample, right: Sample) -> jax.Array:
            return firing.any(1) & ~self._is_narrow(left.t, right.t)

        def ends(bracket: _Bracket) -> tuple[Sample, Sample]:
            left, right, trial, _ = bracket
            moves, crossed = is_open(left, right), (firing & ~(side * trial.value > 0)).any(1)
            return select(moves & ~crossed, trial, left), select(moves & crossed, trial, right)

        def round_(old: _Bracket) -> _Bracket:
            (left, right), trial = ends(old), old.trial
            radical = jnp.sqrt(jnp.maximum(trial.slope**2 - 2 * curvature * trial.value, 0))
            distance = -2 * trial.value / (trial.slope - side * radical)
            root = trial.t + jnp.where(firing, distance, jnp.inf).min(1)
            # The estimates may converge from one side, so they are nudged to the root's other side.
            nudge = 0.6 * jnp.maximum(old.nudge, 1) * self._resolution(left.t)
            low, high = left.t + nudge, right.t - nudge
            usable = (root >= left.t - nudge) & (root <= right.t + nudge) & (low <= high)
            t = jnp.where(usable, jnp.clip(root, low, high), (left.t + right.t) / 2)
            return _Bracket(left, right, sample(self.conditions, t), 2 * old.nudge)

        nudge = jnp.asarray(2.0**-_PLAIN_ITERATIONS, end.t.dtype)
        first = _Bracket(start, end, end, nudge)
        return ends(while_needed(lambda bracket: is_open(*ends(bracket)).any(), round_, first))

    def _fires(self, watch: Watch, values: jax.Array) -> jax.Array:
        crossed = (watch.side * values <= 0) & (jnp.abs(values) > watch.band)
        return crossed & (watch.side != 0) & (watch.side != self.directions)

    def _stride_from(self, t: jax.Array, stride: jax.Array) -> Sample:
        stride = jnp.minimum(stride, _MAX_STRIDE * (self.end - self.start))
        t = jnp.minimum(t + jnp.maximum(stride, self._resolution(t)), self.end)
        return sample(self.conditions, t)

    def _is_narrow(self, left: jax.Array, right: jax.Array) -> jax.Array:
        return right <= left + self._resolution(left)

    def _resolution(self, t: jax.Array) -> jax.Array:
        """Returns at least the spacing of floats near `t`, and less than twice that spacing."""
        precision = jnp.finfo(t.dtype)
        return jnp.maximum(precision.eps * jnp.maximum(t, precision.eps * self.end), precision.tiny)


def sample(conditions: Callable[[jax.Array], jax.Array], t: jax.Array) -> Sample:
    value, slope = jax.jvp(conditions, [t], [jnp.ones_like(t)])
    return Sample(t, value, jnp.where(jnp.isfinite(slope), slope, 0))


def _restart_watch(watch: Watch, first: Sample, second: Sample) -> Watch:
    band = jnp.maximum(watch.band, 0)
    at_zero = jnp.abs(first.value) <= band
    # An update that stops a condition at zero leaves it on the side that it came from.
    noise = jnp.finfo(band.dtype).eps ** 0.5 * jnp.abs(second.slope)
    stopped = at_zero & (band > 0) & (jnp.abs(first.slope) <= noise)
    side = jnp.sign(jnp.where(at_zero, first.slope, first.value))
    return watch._replace(
        side=jnp.where(stopped, watch.side, side),
        band=jnp.where(at_zero, band, _NO_BAND),
        largest=jnp.fmax(watch.largest, jnp.abs(first.value)),
        reset=jnp.zeros_like(watch.reset),
    )


def _may_hide_crossings(a: Sample, b: Sample, band: jax.Array) -> jax.Array:
    """Whether a condition could cross zero between two samples more often than their signs show."""
    width = (b.t - a.t)[:, None]
    rise_a, rise_b = width * a.slope, width * b.slope
    size = jnp.maximum((jnp.abs(a.value) + jnp.abs(b.value)) / 2, band)
    reach = jnp.maximum(jnp.abs(rise_a), jnp.abs(rise_b))
    no_parabola = jnp.abs(rise_a + rise_b - 2 * (b.value - a.value)) > size
    # Around a dip, the tangents from both ends get to zero, or one does and the slope turns.
    side = jnp.sign(a.value)
    from_a, from_b = side * (a.value + rise_a) < 0, side * (b.value - rise_b) < 0
    turns = (side * rise_a < 0) & (side * rise_b > 0)
    dips = (side * b.value > 0) & (from_a & from_b | (from_a | from_b) & turns)
    nearest = jnp.maximum(jnp.minimum(jnp.abs(a.value), jnp.abs(b.value)), band)
    # A state that settles on the root stops moving once its steps are lost in rounding.
    settled = (a.value == b.value) & (jnp.sign(a.slope) == jnp.sign(b.slope))
    return ~settled & (size > 0) & ((reach > 8 * size) | (reach > nearest) & (no_parabola | dips))
