"""Finds the first time within a step at which an event's condition crosses zero.

The signs at a step's two ends are not enough: a thrown ball is a polynomial, so one step may hold
its whole flight. So the search walks along the interpolant with each condition's value and slope,
in strides that it halves wherever those leave doubt about what lies between. A crossing is then
narrowed down to two neighbouring floats, by the roots of parabolas within a bracket. The event's
time is the later of the two, at which the condition has reached zero or passed it. The *lag* says
how much earlier the root is. Without it, the times of many events would drift later and later.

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

# The longest stride, as a share of the step. It is irrational, to keep in phase with no period.
_LONGEST_STRIDE = 0.382
# The stride at the start, and while a flat condition gives no warning; as a share of the span.
_BLIND_STRIDE = 2**-7
_PLAIN_ROUNDS = 3  # After so many, a root that is still not bracketed closely is lost in rounding.
_NO_BAND = -1.0
_WALKING, _CLEAR, _BRACKETED = -1, -2, -3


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
        return cls(zero, zero + _NO_BAND, zero, zero > 0, _BLIND_STRIDE * span, span == span)

    @classmethod
    def on_positive_side(cls, due: jax.Array, stride: jax.Array) -> "Watch":
        zero = jnp.zeros_like(due, stride.dtype)
        return cls(zero + 1, zero + _NO_BAND, zero, due, stride, jnp.zeros_like(stride, bool))


class Crossing(NamedTuple):
    t: jax.Array  # Of the event or the failure, or else the step's end.
    fires: jax.Array  # The events that fire there.
    before: jax.Array  # The conditions one float earlier.
    after: jax.Array  # And there.
    slopes: tuple[jax.Array, jax.Array]  # Of the two.
    width: jax.Array  # The time from that earlier float.
    watch: Watch
    status: jax.Array  # `RUNNING`, or a failure.

    def lag(self, path: Interpolant, early: Any = 0) -> jax.Array:
        """That of the last root among those that fire, less a fraction `early` of the bracket."""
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
    right: Sample  # Yet to be judged, unless the walk is over.
    watch: Watch
    rounds: jax.Array
    outcome: jax.Array  # `_WALKING`, `_CLEAR`, `_BRACKETED` or a `Status`.


class _Bracket(NamedTuple):
    left: Sample
    right: Sample
    trial: Sample  # Yet to take the place of one of them.
    nudge: jax.Array  # Doubles each round.


class Search:
    """The search of one step.

    Args:
        conditions: takes one time a lane, and evaluates all conditions on the interpolant there.
        directions: of the events.
        start: the step's first time.
        end: its last.
        span: of the whole solve.
        may_dip: which conditions can be flat and then dip, so that long strides could miss it.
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
        """`first` is the sample at the start, if the caller has it and knows each side there."""
        due, second = watch.due & wanted[:, None], self._stride_from(self.start, watch.stride)
        if first is None:
            first = sample(self.conditions, self.start)
            watch = select(wanted & watch.reset, _look_afresh(watch, first, second), watch)
        outcome = jnp.where(wanted & ~due.any(1), _WALKING, _CLEAR).astype(jnp.int32)
        walk = _Walk(first, second, watch, jnp.int32(0), outcome)
        walk = while_needed(
            lambda walk: (walk.outcome == _WALKING).any() & (walk.rounds < max_rounds),
            self._walk_on,
            walk,
        )
        watch, bracketed = walk.watch, walk.outcome == _BRACKETED
        firing = bracketed[:, None] & self._fires(watch, walk.right.value) & (watch.band < 0)
        left, right = self._narrow_down(walk.left, walk.right, firing, watch.side)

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
        """The watch once the event `fired` has had its turn.

        `values` are the conditions at the state that its update gets. They can differ from those
        of the search by rounding, which must not carry one across zero unnoticed.
        """
        watch, before, after = crossing.watch, crossing.before, crossing.after
        changed = (jnp.sign(before) != jnp.sign(after)) | (jnp.sign(before) != jnp.sign(values))
        gap = jnp.abs(after - before) + jnp.abs(values)
        # A gap of the size of the condition itself is no rounding error, but a discontinuity.
        band = jnp.where(changed & (16 * gap < watch.largest), 4 * gap, watch.band)
        fires = crossing.fires | self._fires(watch, values) & (watch.band < 0)
        return watch._replace(band=band, due=fires & ~fired)

    def _walk_on(self, old: _Walk) -> _Walk:
        """Judges the stretch from `left` to `right`, and samples the end of the next."""
        left, right, watch = old.left, old.right, old.watch
        narrow, fires = self._is_narrow(left.t, right.t), self._fires(watch, right.value)
        undefined = (jnp.isnan(left.value) | jnp.isnan(right.value)).any(1)
        # A condition that is still at zero has to be seen on its side before it can cross.
        unseen = fires & (watch.band >= 0)
        unclear = (unseen | _leaves_doubt(left, right, watch.band)).any(1)
        doubt = computed_once(~narrow & (undefined | unclear))

        outcome = jnp.where(right.t == self.end, _CLEAR, _WALKING)
        outcome = jnp.where((fires & ~unseen).any(1), _BRACKETED, outcome)
        # After its own update an event is crossed again, sooner than floats can tell.
        outcome = jnp.where((fires & (watch.band > 0)).any(1), Status.ENDLESS_EVENTS, outcome)
        outcome = jnp.where(doubt, _WALKING, jnp.where(undefined, Status.NON_FINITE, outcome))
        walking = old.outcome == _WALKING
        outcome = jnp.where(walking, outcome, old.outcome)

        passed = walking & ~doubt & ((outcome == _WALKING) | (outcome == _CLEAR))
        off_zero = passed[:, None] & (jnp.abs(right.value) > watch.band)
        width = right.t - left.t
        stride = jnp.where(passed, jnp.maximum(watch.stride, 2 * width), watch.stride)
        # How far its slope and curvature could take a condition in the whole span.
        bend = jnp.abs(right.slope - left.slope) * (self.span / width)[:, None]
        rise = (jnp.abs(right.slope) + bend / 8) * self.span[:, None]
        flat = passed & (self.may_dip & (4 * rise < jnp.abs(right.value))).any(1)
        stride = jnp.where(flat, jnp.minimum(stride, _BLIND_STRIDE * self.span), stride)
        watch = watch._replace(
            side=jnp.where(off_zero & (right.value != 0), jnp.sign(right.value), watch.side),
            band=jnp.where(off_zero, _NO_BAND, watch.band),
            largest=select(walking, jnp.fmax(watch.largest, jnp.abs(right.value)), watch.largest),
            stride=jnp.where(walking & doubt, width / 2, stride),
        )
        left = select(passed, right, left)
        right = select(outcome == _WALKING, self._stride_from(left.t, watch.stride), right)
        return _Walk(left, right, watch, old.rounds + 1, outcome)

    def _narrow_down(
        self, start: Sample, end: Sample, firing: jax.Array, side: jax.Array
    ) -> tuple[Sample, Sample]:
        """The neighbouring floats between which the first of the `firing` conditions crosses."""
        bend = (end.slope - start.slope) / (end.t - start.t)[:, None]

        def is_open(left: Sample, right: Sample) -> jax.Array:
            return firing.any(1) & ~self._is_narrow(left.t, right.t)

        def ends(bracket: _Bracket) -> tuple[Sample, Sample]:
            left, right, trial, _ = bracket
            moves, crossed = is_open(left, right), (firing & ~(side * trial.value > 0)).any(1)
            return select(moves & ~crossed, trial, left), select(moves & crossed, trial, right)

        def round_(old: _Bracket) -> _Bracket:
            (left, right), trial = ends(old), old.trial
            radical = jnp.sqrt(jnp.maximum(trial.slope**2 - 2 * bend * trial.value, 0))
            distance = -2 * trial.value / (trial.slope - side * radical)
            root = trial.t + jnp.where(firing, distance, jnp.inf).min(1)
            # The estimates may near a root from one side, so they are nudged to get to the other.
            nudge = 0.6 * jnp.maximum(old.nudge, 1) * self._resolution(left.t)
            low, high = left.t + nudge, right.t - nudge
            usable = (root >= left.t - nudge) & (root <= right.t + nudge) & (low <= high)
            t = jnp.where(usable, jnp.clip(root, low, high), (left.t + right.t) / 2)
            return _Bracket(left, right, sample(self.conditions, t), 2 * old.nudge)

        nudge = jnp.asarray(2.0**-_PLAIN_ROUNDS, end.t.dtype)
        first = _Bracket(start, end, end, nudge)
        return ends(while_needed(lambda bracket: is_open(*ends(bracket)).any(), round_, first))

    def _fires(self, watch: Watch, values: jax.Array) -> jax.Array:
        crossed = (watch.side * values <= 0) & (jnp.abs(values) > watch.band)
        return crossed & (watch.side != 0) & (watch.side != self.directions)

    def _stride_from(self, t: jax.Array, stride: jax.Array) -> Sample:
        stride = jnp.minimum(stride, _LONGEST_STRIDE * (self.end - self.start))
        t = jnp.minimum(t + jnp.maximum(stride, self._resolution(t)), self.end)
        return sample(self.conditions, t)

    def _is_narrow(self, left: jax.Array, right: jax.Array) -> jax.Array:
        return right <= left + self._resolution(left)

    def _resolution(self, t: jax.Array) -> jax.Array:
        """At least the spacing of floats near `t`, and less than twice that."""
        precision = jnp.finfo(t.dtype)
        return jnp.maximum(precision.eps * jnp.maximum(t, precision.eps * self.end), precision.tiny)


def sample(conditions: Callable[[jax.Array], jax.Array], t: jax.Array) -> Sample:
    value, slope = jax.jvp(conditions, [t], [jnp.ones_like(t)])
    return Sample(t, value, jnp.where(jnp.isfinite(slope), slope, 0))


def _look_afresh(watch: Watch, first: Sample, second: Sample) -> Watch:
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


def _leaves_doubt(a: Sample, b: Sample, band: jax.Array) -> jax.Array:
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
