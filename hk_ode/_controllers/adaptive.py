"""Step sizes under error control, after Hairer, Norsett and Wanner, Solving ODEs I, II.4."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from .._inputs.options import Norm, Options
from .._jax.arrays import column, count_up_to
from .._jax.manual_axes import while_loop
from .._jax.trees import Mask
from .._methods.base import Field
from .._solution import Status
from .base import RUNNING, Attempt, Controller, Decision, Position, Start
from .sensitivity import Sensitivity

_SAFETY, _MIN_FACTOR = 0.9, 0.2

# A state is at rest while it would move by fewer than this many tolerances over the whole span.
_AT_REST = 100.0
_LEAST_STEP = 50  # That the derivative's error can ask for, in roundings of the time.


class StepSizes(NamedTuple):
    h: jax.Array  # The step size to try next.
    h_at_rest: jax.Array  # A bound on it while a differentiated state is at rest; else infinite.


class _Probe(NamedTuple):
    """What one evaluation of the field shows about the first step. Norms are in tolerances."""

    slope: jax.Array
    change: jax.Array  # The norm of the slope less that of the probe before, which starts at 0.
    h: jax.Array  # The Euler step to the next probe.


class _Probing(NamedTuple):
    count: Any
    y: jax.Array  # Where to evaluate next.
    older: _Probe
    newer: _Probe


@jax.custom_jvp
def _stretched(t: jax.Array, h: jax.Array, span: jax.Array, last: jax.Array) -> tuple:
    """`t` and `h` times `last / span`. That is 1, so only its derivative needs computing."""
    return t, h


@_stretched.defjvp
def _stretched_jvp(primals: tuple, tangents: tuple) -> tuple:
    t, h, span, _ = primals
    empty, stretch = span == 0, tangents[-1]
    span = jnp.where(empty, 1, span)
    return _stretched(*primals), (t / span * stretch, jnp.where(empty, 1, h / span) * stretch)


class Adaptive(Controller):
    """Accepts a step if its estimated error is within tolerance, and sizes the next by it.

    A state at rest has no error to control, so its steps would grow without bound. They are bounded
    in two cases. A field that reads time may yet change. And the derivative, which says how nearby
    states move, needs short steps as much as they would, unless it has error control of its own.

    Args:
        sensitivity: gives the directional derivative to control, from the perturbed constants.
    """

    max_factor = 10  # From one step size to the next.
    least_steps = 10  # A span, while a field that reads time leaves the state steady.
    time_scales = 6  # In a step of a differentiated state at rest, at a tolerance of 1.

    def __init__(
        self,
        times: jax.Array,
        perturbed: Mask | None,
        *,
        options: Options,
        order: int,
        norm: Norm,
        reads_time: bool,
        sensitivity: Callable[[Mask], Sensitivity] | None,
    ):
        super().__init__(times, perturbed)
        self.options, self.order, self.norm, self.reads_time = options, order, norm, reads_time
        self.span = self.times[:, -1]
        if sensitivity and perturbed is not None:
            self.sensitivity = sensitivity(perturbed)
        self.bounds_rest = self.differentiated and not self.sensitivity

    def blank_state(self) -> StepSizes:
        return StepSizes(jnp.zeros_like(self.span), jnp.zeros_like(self.span))

    def order_after(self, steps: jax.Array | int) -> jax.Array | int:
        """The power of the step size in the error estimate, after so many `steps`."""
        return self.order

    def init(self, field: Field, y0: jax.Array) -> Start:
        """Hairer's starting step size, aimed at the whole tolerance: his 1% of it wastes a step."""
        first, second = self._probe_twice(field, y0)
        curvature = second.change / first.h
        guess = jnp.fmax(first.change, curvature) ** (-1 / self.order_after(0))
        guess = jnp.minimum(guess, 100 * first.h)
        h = jnp.where(guess > 0, guess, 1e-4 * self.span)
        h = self._bound_if_steady(h, curvature * self.span)

        # At rest, the second probe was `_AT_REST` tolerances away, which gives the time scale of
        # nearby states. A step is a share of some such time scales, or of the span if
        # that is less, since the derivative of a zero field may vary in time.
        at_rest = first.change * self.span <= _AT_REST
        accuracy = max(self.options.rtol, float(jnp.finfo(h.dtype).eps))
        reach = jnp.fmin(self.time_scales * _AT_REST / second.change, self.span)
        longest = accuracy ** (1 / self.order) * reach
        longest = jnp.where(longest > 0, longest, self.span)
        state = StepSizes(
            h=jnp.where(at_rest, longest / 10, h),
            h_at_rest=jnp.where(at_rest & self.bounds_rest, longest, jnp.inf),
        )
        return Start(state, first.slope, evals=2)

    def _probe_twice(self, field: Field, y0: jax.Array) -> tuple[_Probe, _Probe]:
        """Evaluates the field at the start, and then a short Euler step on.

        A state at rest would not move in that step, so it is displaced in a fixed direction.
        """
        y = self._state_part(lax.stop_gradient(y0))
        scale = self._scale(jnp.abs(y))
        # Cosines of multiples of the golden angle make a direction that favours no pattern.
        pattern = jnp.cos(2.4 * jnp.arange(y.shape[1], dtype=scale.dtype))[None]
        displacement = (_AT_REST * scale * pattern).astype(y0.dtype)
        displacement = jnp.pad(displacement, [(0, 0), (0, y0.shape[1] - y.shape[1])])

        def probe(carry: _Probing) -> _Probing:
            slope = field(carry.y, carry.newer.h)
            difference = self._state_part(lax.stop_gradient(slope - carry.newer.slope))
            size, change, *_ = self._norms(jnp.abs(y) / scale, jnp.abs(difference) / scale)
            h = jnp.minimum(0.01 * jnp.maximum(size, 1) / change, self.span)
            at_rest = change * self.span <= _AT_REST
            h = jnp.where(at_rest | jnp.isnan(h), 0, h)
            move = jnp.where(at_rest[:, None], displacement, column(h, y) * slope)
            return _Probing(carry.count + 1, y0 + move, carry.newer, _Probe(slope, change, h))

        zero = jnp.zeros_like(self.span)
        blank = _Probe(jnp.zeros_like(y0), zero, zero)
        # As a loop, the two evaluations compile the field once.
        done = while_loop(lambda carry: carry.count < 2, probe, _Probing(0, y0, blank, blank))
        return done.older, done.newer

    def final_position(self) -> Position:
        lanes, count = self.times.shape
        return Position(self.span, jnp.full(lanes, count, jnp.int32), jnp.zeros(lanes, jnp.int32))

    def is_before(self, position: Position, goal: Position) -> jax.Array:
        # Where all times are equal, it takes one step of length 0 to pass the outputs.
        return (position.t < goal.t) | (position.outputs < goal.outputs)

    def propose(self, state: StepSizes, start: Position, goal: Position) -> Position:
        t = jnp.minimum(self.end_of_step(state, start.t, self.span, start.steps), goal.t)
        return Position(t, count_up_to(self.times, t), start.steps + 1)

    def end_of_step(
        self, state: StepSizes, t: jax.Array, horizon: jax.Array, taken: jax.Array
    ) -> jax.Array:
        """Divides the rest of the way evenly, so that the last step is not wastefully short."""
        longest = jnp.minimum(jnp.minimum(state.h, state.h_at_rest), self.options.hmax)
        pieces = jnp.ceil((horizon - t) / longest)
        return jnp.where(pieces > 1, t + (horizon - t) / pieces, horizon)

    def resume(
        self, before: StepSizes, after: StepSizes, length: jax.Array, flight: jax.Array
    ) -> StepSizes:
        # A step that the horizon kept short, and that was easy, says nothing against longer ones.
        h = jnp.where(after.h >= 2 * length, jnp.maximum(after.h, before.h), after.h)
        # A step far longer than the time between events risks rejection, and locates them coarsely.
        floor = _LEAST_STEP * jnp.finfo(h.dtype).eps * self.span
        bound = jnp.maximum(jnp.maximum(4 * flight, length / 4), floor)
        h = jnp.where(flight > 0, jnp.minimum(h, bound), h)
        return after._replace(h=self._bound_if_steady(h, jnp.zeros_like(h)))

    def interval(
        self, times: jax.Array, start: Position, end: Position
    ) -> tuple[jax.Array, jax.Array]:
        """All steps stretch in proportion when the last output time moves."""
        return _stretched(start.t, end.t - start.t, self.span, times[:, -1])

    def adapt_step_size(self, state: StepSizes, attempt: Attempt) -> Decision:
        start, end, y0, result = attempt
        assert result.error is not None and result.slope is not None
        size = jnp.maximum(jnp.abs(y0), jnp.abs(result.y))
        error = jnp.where(jnp.isfinite(result.y), jnp.abs(result.error), jnp.nan)
        scale, length = self._scale(self._state_part(size)), end.t - start.t
        speed = jnp.abs(self._state_part(result.slope)) / scale
        bend = jnp.abs(self._state_part(result.slope - result.k[:, 0])) / scale
        unsteady = jnp.minimum(speed, bend * column(self.span / length, bend))
        needed = [speed, unsteady][: 2 if self.reads_time else self.bounds_rest]
        error_ratio, *rates = self._norms(self._state_part(error) / scale, *needed)
        if self.sensitivity:
            ratio = self.sensitivity.error_ratio(y0, size, error, start.steps, self.norm)
            ratio = ratio.astype(length.dtype)
            # A derivative that is singular at one time must not stop the solve there.
            resolvable = length > _LEAST_STEP * jnp.finfo(length.dtype).eps * start.t
            error_ratio = jnp.maximum(error_ratio, jnp.where(resolvable, ratio, 0))

        accepted = error_ratio <= 1
        if self.bounds_rest:
            left_rest = accepted & (rates[0] * self.span > _AT_REST)
            state = state._replace(h_at_rest=jnp.where(left_rest, jnp.inf, state.h_at_rest))
        # `fmax` ignores NaN, so a step that left the field's domain is tried again, shorter.
        factor = jnp.fmax(
            _SAFETY * error_ratio ** (-1 / self.order_after(start.steps)), _MIN_FACTOR
        )
        h = jnp.minimum(length, state.h) * jnp.minimum(factor, self.max_factor)
        h = self._bound_if_steady(h, rates[1]) if self.reads_time else h

        precision = jnp.finfo(h.dtype)
        underflow = h < jnp.maximum(precision.eps * start.t, precision.tiny)
        underflow &= ~accepted | (end.t == start.t) & (self.span > 0)
        cause = jnp.where(jnp.isfinite(error_ratio), Status.STEP_UNDERFLOW, Status.NON_FINITE)
        return Decision(accepted, state._replace(h=h), jnp.where(underflow, cause, RUNNING))

    def _bound_if_steady(self, h: jax.Array, rate: jax.Array) -> jax.Array:
        """Bounds `h` where the state strays from rest or a straight line at a negligible `rate`."""
        if not self.reads_time:
            return h
        negligible = min(_AT_REST, 1e-2 / max(self.options.rtol, 1e-30))
        steady = (rate * self.span <= negligible) & (self.span > 0)
        return jnp.where(steady, jnp.minimum(h, self.span / self.least_steps), h)

    def _state_part(self, x: jax.Array) -> jax.Array:
        return x[:, : self.options.size]

    def _scale(self, size: jax.Array) -> jax.Array:
        return self.options.atols(size.shape) + self.options.rtol * size

    def _norms(self, *arrays: jax.Array) -> tuple[jax.Array, ...]:
        """A reduction takes several kernels. So all share one, padded to the shape of a step's."""
        padding = arrays[:1] * (3 - len(arrays)) if self.reads_time else ()
        norms = self.options.norm(jnp.stack(arrays + padding), self.norm)
        return jnp.unstack(norms.astype(self.span.dtype))
