"""Step sizes under error control, after Hairer, Norsett and Wanner, Solving ODEs I, II.4."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from .._inputs.options import Norm, Options
from .._jax.arrays import column
from .._jax.manual_axes import while_loop
from .._methods.base import Start, Traits
from .._solution import Status
from .base import RUNNING, Attempt, Controller, Decision, Position, Proposal
from .gradient_control import tightening

_SAFETY, _MIN_FACTOR = 0.9, 0.2

# A state is at rest while it would move by fewer than this many tolerances over the whole span.
_AT_REST = 100.0
_LEAST_STEP = 50  # The shortest that the time resolves well, in roundings of the time.


class _Limits(NamedTuple):
    max_factor: float  # From one step size to the next.
    least_steps: int  # Per span, while a field that reads time leaves the state steady.
    time_scales: float  # In a step of a differentiated state at rest, at a tolerance of 1.


_ONE_STEP = _Limits(max_factor=10, least_steps=10, time_scales=6)
# A predictor reaches no further than its slopes can tell. Each step takes only one sample of the
# field, and is stable over a third of a time scale.
_MULTISTEP = _Limits(max_factor=2, least_steps=40, time_scales=1)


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
    memory: Any  # The method's, from the first probe.


class Adaptive(Controller):
    """Accepts a step if its estimated error is within tolerance, and sizes the next by it.

    A state at rest has no error to control, so its steps would grow without bound. They are bounded
    in two cases. A field that reads time may yet change. And the derivative, which says how nearby
    states move, needs short steps as much as they would, unless it has error control of its own.

    Args:
        gradient_controlled: whether the method controls the error of a derivative.
    """

    def __init__(
        self,
        times: jax.Array,
        differentiated: bool,
        *,
        options: Options,
        method: Traits,
        norm: Norm,
        reads_time: bool,
        gradient_controlled: bool,
    ):
        super().__init__(times, differentiated)
        self.options, self.method, self.norm, self.reads_time = options, method, norm, reads_time
        self.span, self.limits = self.times[:, -1], _MULTISTEP if method.multistep else _ONE_STEP
        self.bounds_rest = differentiated and not gradient_controlled

    def blank_state(self) -> StepSizes:
        return StepSizes(jnp.zeros_like(self.span), jnp.zeros_like(self.span))

    def init(
        self, start: Callable[[jax.Array, jax.Array], Start], y0: jax.Array, blank: Any
    ) -> tuple[StepSizes, Start, int]:
        """Hairer's starting step size, aimed at the whole tolerance: his 1% of it wastes a step."""
        *_, first, second, memory = self._probe_twice(start, y0, blank)
        order = 2 if self.method.multistep else self.method.order
        curvature = second.change / first.h
        guess = jnp.fmax(first.change, curvature) ** (-1 / order)
        guess = jnp.minimum(guess, 100 * first.h)
        h = jnp.where(guess > 0, guess, 1e-4 * self.span)
        h = self._bound_if_steady(h, curvature * self.span)

        # At rest, the second probe was `_AT_REST` tolerances away, which gives the time scale of
        # nearby states. A step is a fraction of some such time scales, or of the span if
        # that is less, since the derivative of a zero field may vary in time.
        at_rest = first.change * self.span <= _AT_REST
        accuracy = max(self.options.rtol, float(jnp.finfo(h.dtype).eps))
        reach = jnp.fmin(self.limits.time_scales * _AT_REST / second.change, self.span)
        longest = accuracy ** (1 / self.method.order) * reach
        longest = jnp.where(longest > 0, longest, self.span)
        state = StepSizes(
            h=jnp.where(at_rest, longest / 10, h),
            h_at_rest=jnp.where(at_rest & self.bounds_rest, longest, jnp.inf),
        )
        return state, Start(memory, first.slope), 2

    def _probe_twice(
        self, start: Callable[[jax.Array, jax.Array], Start], y0: jax.Array, blank: Any
    ) -> _Probing:
        """Evaluates the field at the start, and then a short Euler step on.

        A state at rest would not move in that step, so it is displaced in a fixed direction.
        """
        y = lax.stop_gradient(y0)
        scale = self._scale(jnp.abs(y))
        # Cosines of multiples of the golden angle make a direction that favours no pattern.
        pattern = jnp.cos(2.4 * jnp.arange(y.shape[1], dtype=scale.dtype))[None]
        displacement = (_AT_REST * scale * pattern).astype(y0.dtype)

        def probe(carry: _Probing) -> _Probing:
            memory, slope = start(carry.y, carry.newer.h)
            assert slope is not None
            memory = jax.tree.map(partial(jnp.where, carry.count == 0), memory, carry.memory)
            difference = lax.stop_gradient(slope - carry.newer.slope)
            size, change = self._norms(jnp.abs(y) / scale, jnp.abs(difference) / scale)
            h = jnp.minimum(0.01 * jnp.maximum(size, 1) / change, self.span)
            at_rest = change * self.span <= _AT_REST
            h = jnp.where(at_rest | jnp.isnan(h), 0, h)
            move = jnp.where(at_rest[:, None], displacement, column(h, y) * slope)
            return _Probing(
                carry.count + 1, y0 + move, carry.newer, _Probe(slope, change, h), memory
            )

        zero = jnp.zeros_like(self.span)
        none = _Probe(jnp.zeros_like(y0), zero, zero)
        # As a loop, the two evaluations compile the field once.
        return while_loop(lambda carry: carry.count < 2, probe, _Probing(0, y0, none, none, blank))

    def propose(
        self, state: StepSizes, start: Position, horizon: jax.Array, limit: jax.Array
    ) -> Proposal:
        """Divides the rest of the way evenly, so that the last step is not wastefully short."""
        longest = jnp.minimum(jnp.minimum(state.h, state.h_at_rest), self.options.hmax)
        t, pieces = start.t, jnp.ceil((horizon - start.t) / longest)
        end = jnp.where(pieces > 1, t + (horizon - t) / pieces, horizon)
        if self.method.multistep:
            # A long step follows at `limit`, whose cotangent would magnify the error of a sliver.
            sliver = (end < jnp.minimum(limit, horizon)) & (4 * (limit - end) < end - t)
            limit = jnp.where(sliver, (t + limit) / 2, limit)
        return Proposal.between(t, jnp.minimum(end, limit), horizon)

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

    def decide(self, state: StepSizes, attempt: Attempt) -> Decision:
        start, proposal, y0, result = attempt
        assert result.estimate is not None
        error, order, (first_slope, slope), memory_error = result.estimate
        error = jnp.where(jnp.isfinite(result.y), jnp.abs(error), jnp.nan)
        if self.method.multistep:  # Its steps are so many that their errors add up sooner.
            error *= column(tightening(start.steps.astype(self.span.dtype)), error)
        scale, length = self._scale(jnp.maximum(jnp.abs(y0), jnp.abs(result.y))), proposal.h
        speed, bend = jnp.abs(slope) / scale, jnp.abs(slope - first_slope) / scale
        unsteady = jnp.minimum(speed, bend * column(self.span / length, bend))
        needed = [speed, unsteady][: 2 if self.reads_time else self.bounds_rest]
        error_ratio, *rates = self._norms(error / scale, *needed)
        precision = jnp.finfo(length.dtype)
        resolvable = length > _LEAST_STEP * precision.eps * start.t
        if self.method.multistep:
            # After a late restart, an estimate of low order can ask for steps that the time cannot
            # resolve. The step itself is of one order more, so its error is about this much less.
            gain = max(self.options.rtol, float(precision.eps)) ** (1 / (order + 1))
            error_ratio *= jnp.where(resolvable | (order == self.method.order), 1, gain)
        if memory_error is not None:
            # A derivative that is singular at one time must not stop the solve there.
            error_ratio = jnp.maximum(error_ratio, jnp.where(resolvable, memory_error, 0))

        accepted = error_ratio <= 1
        if self.bounds_rest:
            left_rest = accepted & (rates[0] * self.span > _AT_REST)
            state = state._replace(h_at_rest=jnp.where(left_rest, jnp.inf, state.h_at_rest))
        # `fmax` ignores NaN, so a step that left the field's domain is tried again, shorter.
        factor = jnp.fmax(_SAFETY * error_ratio ** (-1 / order), _MIN_FACTOR)
        h = jnp.minimum(length, state.h) * jnp.minimum(factor, self.limits.max_factor)
        h = self._bound_if_steady(h, rates[1]) if self.reads_time else h

        underflow = h < jnp.maximum(precision.eps * start.t, precision.tiny)
        underflow &= ~accepted | (length == 0) & ~proposal.lands
        cause = jnp.where(jnp.isfinite(error_ratio), Status.STEP_UNDERFLOW, Status.NON_FINITE)
        return Decision(accepted, state._replace(h=h), jnp.where(underflow, cause, RUNNING))

    def _bound_if_steady(self, h: jax.Array, rate: jax.Array) -> jax.Array:
        """Bounds `h` where the state strays from rest or a straight line at a negligible `rate`."""
        if not self.reads_time:
            return h
        negligible = min(_AT_REST, 1e-2 / max(self.options.rtol, 1e-30))
        steady = (rate * self.span <= negligible) & (self.span > 0)
        return jnp.where(steady, jnp.minimum(h, self.span / self.limits.least_steps), h)

    def _scale(self, size: jax.Array) -> jax.Array:
        return self.options.atols(size.shape) + self.options.rtol * size

    def _norms(self, *arrays: jax.Array) -> tuple[jax.Array, ...]:
        """The norm of each array. A reduction takes several kernels, so all share one."""
        norms = self.options.norm(jnp.stack(arrays), self.norm)
        return jnp.unstack(norms.astype(self.span.dtype))
