"""Step sizes under error control, after Hairer, Norsett and Wanner, Solving ODEs I, II.4."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from .._inputs.options import Options
from .._jax.arrays import column
from .._jax.manual_axes import while_loop
from .._methods.base import Field
from .._solution import Status
from .base import RUNNING, Attempt, Controller, Decision, Position, Start

_SAFETY, _MIN_FACTOR, _MAX_FACTOR = 0.9, 0.2, 10

# A state is at rest while it would move by fewer than this many tolerances over the whole span.
_AT_REST = 100.0


class _State(NamedTuple):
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


class Adaptive(Controller):
    """Accepts a step if its estimated error is within tolerance, and sizes the next by it.

    A state at rest has no error to control, so its steps would grow without bound. But its
    derivative, which says how nearby states move, needs short steps as much as they would. So a
    differentiated solve bounds its steps for as long as the state rests.
    """

    def __init__(self, times: jax.Array, differentiated: bool, *, options: Options, order: int):
        super().__init__(times, differentiated)
        self.options, self.order, self.span = options, order, self.times[:, -1]

    def blank_state(self) -> _State:
        return _State(jnp.zeros_like(self.span), jnp.zeros_like(self.span))

    def init(self, field: Field, y0: jax.Array) -> Start:
        """Hairer's starting step size, aimed at the whole tolerance: his 1% of it wastes a step."""
        first, second = self._probe_twice(field, y0)
        exponent = 1 / self.order
        curvature = second.change / first.h
        guess = jnp.minimum(jnp.fmax(first.change, curvature) ** -exponent, 100 * first.h)
        h = jnp.where(guess > 0, guess, 1e-4 * self.span)

        # At rest, the second probe was `_AT_REST` tolerances away, which gives the time scale of
        # nearby states. A step is `accuracy**exponent` of 6 such time scales, or of the span if
        # that is less, since the derivative of a zero field may vary in time.
        at_rest = first.change * self.span <= _AT_REST
        accuracy = max(self.options.rtol, float(jnp.finfo(h.dtype).eps))
        longest = accuracy**exponent * jnp.fmin(6 * _AT_REST / second.change, self.span)
        longest = jnp.where(longest > 0, longest, self.span)
        state = _State(
            h=jnp.where(at_rest, longest / 10, h),
            h_at_rest=jnp.where(at_rest & self.differentiated, longest, jnp.inf),
        )
        return Start(state, first.slope, evals=2)

    def _probe_twice(self, field: Field, y0: jax.Array) -> tuple[_Probe, _Probe]:
        """Evaluates the field at the start, and then a short Euler step on.

        A state at rest would not move in that step, so it is displaced in a fixed direction.
        """
        y = lax.stop_gradient(y0)
        scale = self._scale(y)
        # Cosines of multiples of the golden angle make a direction that favours no pattern.
        displacement = _AT_REST * scale * jnp.cos(2.4 * jnp.arange(y.shape[1], dtype=scale.dtype))

        def probe(carry: _Probing) -> _Probing:
            slope = field(carry.y, carry.newer.h)
            difference = slope - carry.newer.slope
            size, change = self._norm(lax.stop_gradient(jnp.stack([y, difference])) / scale)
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

    def propose(self, state: _State, start: Position, goal: Position) -> Position:
        """Divides the rest of the span evenly, so that the last step is not wastefully short."""
        remaining = self.span - start.t
        longest = jnp.minimum(jnp.minimum(state.h, state.h_at_rest), self.options.hmax)
        pieces = jnp.ceil(remaining / longest)
        t = jnp.minimum(jnp.where(pieces > 1, start.t + remaining / pieces, self.span), goal.t)
        if self.times.shape[1] <= 1024:  # Up to there, comparing with all is faster than bisection.
            outputs = (self.times <= t[:, None]).sum(1, dtype=jnp.int32)
        else:
            outputs = jax.vmap(lambda a, v: jnp.searchsorted(a, v, "right"))(self.times, t)
        return Position(t, outputs, start.steps + 1)

    def interval(
        self, times: jax.Array, start: Position, end: Position
    ) -> tuple[jax.Array, jax.Array]:
        """All steps stretch in proportion when the last output time moves."""
        stretch = times[:, -1] - self.span  # Its value is 0, but not its derivative.
        h, empty = end.t - start.t, self.span == 0
        span = jnp.where(empty, 1, self.span)
        return start.t + start.t / span * stretch, h + jnp.where(empty, 1, h / span) * stretch

    def adapt_step_size(self, state: _State, attempt: Attempt) -> Decision:
        start, end, y0, result = attempt
        assert result.error is not None and result.slope is not None
        scale = self._scale(jnp.maximum(jnp.abs(y0), jnp.abs(result.y)))
        error = jnp.where(jnp.isfinite(result.y), result.error, jnp.nan)
        if self.differentiated:
            error_ratio, speed = self._norm(jnp.stack([error, result.slope]) / scale)
            left_rest = (error_ratio <= 1) & (speed * self.span > _AT_REST)
            state = state._replace(h_at_rest=jnp.where(left_rest, jnp.inf, state.h_at_rest))
        else:
            error_ratio = self._norm(error / scale)
        accepted = error_ratio <= 1
        # `fmax` ignores NaN, so a step that left the field's domain is tried again, shorter.
        factor = jnp.fmax(_SAFETY * error_ratio ** (-1 / self.order), _MIN_FACTOR)
        h = jnp.minimum(end.t - start.t, state.h) * jnp.minimum(factor, _MAX_FACTOR)

        precision = jnp.finfo(h.dtype)
        underflow = h < jnp.maximum(precision.eps * start.t, precision.tiny)
        underflow &= ~accepted | (end.t == start.t) & (self.span > 0)
        cause = jnp.where(jnp.isnan(error_ratio), Status.NON_FINITE, Status.STEP_UNDERFLOW)
        return Decision(accepted, state._replace(h=h), jnp.where(underflow, cause, RUNNING))

    def _scale(self, y: jax.Array) -> jax.Array:
        return self.options.atol + self.options.rtol * jnp.abs(y)

    def _norm(self, x: jax.Array) -> jax.Array:
        return self.options.norm(x).astype(self.span.dtype)
