"""Step sizes under error control, after Hairer, Norsett and Wanner, Solving ODEs I, II.4."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from .._inputs.options import Norm, Options
from .._inputs.times import finite_span
from .._jax.arrays import column, select, zero_unless
from .._methods.base import Start, Traits
from .._solution import Status
from .._switches.sliding import is_sliding
from .base import RUNNING, Attempt, Controller, Decision, Position, Proposal
from .kinks import Bracket
from .noise import Change, Noise, Step
from .probes import AT_REST, Prober
from .sizes import History, Sizes
from .steep import Steepness, SteepParts
from .tangent import TangentHistory, TangentTolerance

_SAFETY, _MIN_FACTOR = 0.9, 0.2
# An error that allows a step to grow by more than this factor is too small to show a trend.
_MAX_SUGGESTION = 2.5

_MIN_STEP = 50  # The shortest step that the time resolves well, in rounding errors of the time.
# The shortest step that the derivative may require while the state slides, as a fraction of the
# span. The state may slide along a kink, where the slope of the derivative jumps with every
# rounding error.
_MIN_SLIDING_STEP = 1 / 2048
_MIN_IMPLICIT_STEPS = 16  # Per span, for a field that reads time.
# Earlier times are assumed to have the rounding error of this fraction of the span.
_MIN_TIME = 1e-3

# Local errors accumulate, so a tolerance is tightened in proportion to the number of steps. That
# begins after `_SHORT_SOLVE` steps for the state's default tolerance, and after `_LONG_SOLVE` steps
# for a derivative's tolerance.
_SHORT_SOLVE, _LONG_SOLVE = 25, 100

# A state that holds a batch meets the kinks of all its rows. Of the steps that only the derivative
# needs at those kinks, one in this many counts towards the step limit.
_STEPS_AT_KINKS = 16


class _Limits(NamedTuple):
    max_factor: float  # The maximum ratio of one step size to the previous one.
    min_steps: int  # Steps per span, while a time-dependent field leaves the state steady.
    # Time scales per step of a differentiated state at rest, at a tolerance of 1.
    time_scales: float


_ONE_STEP = _Limits(max_factor=10, min_steps=10, time_scales=6)
# A multistep predictor cannot extrapolate far beyond its stored slopes. Each step evaluates the
# field only once, and is stable only up to a third of a time scale.
_MULTISTEP = _Limits(max_factor=2, min_steps=40, time_scales=1)


def _max_tightening(options: Options, method: Traits) -> int:
    """Returns the largest factor by which a long solve divides a tolerance.

    The default tolerance is tightened further if there are no kinks to make that costly, and for a
    method that drifts further.
    """
    if method.multistep or not options.rtol_is_default:
        return 4
    drift = method.gradient_drift if method.has_tangent else method.drift
    return (4 if options.has_kinks else 8) * drift


def _trend(
    previous: jax.Array, length: jax.Array, factor: jax.Array, applies: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Returns the factor by which to shorten the next step, and the updated suggestion.

    A step's error suggests the size `length * factor`. If that is below the `previous` suggestion,
    assume that it will keep falling, which avoids most rejections (Gustafsson's predictive control;
    see Hairer and Wanner, Solving ODEs II, IV.8). We assume half of the previous rate, because the
    full rate shortens too many steps whose error is rounding noise.
    """
    trend = jnp.sqrt(jnp.fmax(jnp.fmin(length * factor / previous, 1), _MIN_FACTOR))
    suggested = length * jnp.minimum(factor, _MAX_SUGGESTION)
    return jnp.where(applies, trend, 1), jnp.where(applies, suggested, previous)


class StepSizes(NamedTuple):
    h: jax.Array  # The step size to try next.
    h_at_rest: jax.Array  # A bound on `h` while a differentiated state is at rest; else infinite.
    retries: jax.Array  # How many attempts in a row were rejected.
    history: History | None = None  # Under the default `atol`.
    tangent: TangentHistory | None = None  # Under gradient control.
    # With kinks, the end of the last step that missed the tolerance.
    rough_until: jax.Array | None = None
    # The step size that the error of the last implicit step suggested, or 0 if there is none.
    suggested: jax.Array | None = None
    bracket: Bracket | None = None  # Under gradient control, with kinks or steep parts.
    steepness: Steepness | None = None  # Under gradient control, if the field may be steep.


class Adaptive(Controller):
    """Accepts a step if its error estimate is within tolerance, and sizes the next from it.

    A state at rest has no error to control, so its steps would grow without bound. They are bounded
    in two cases. First, a time-dependent field may still change. Second, the derivative describes
    how nearby states move, so it needs steps as short as those states would, unless it has its own
    error control.
    """

    def __init__(
        self,
        times: jax.Array,
        differentiated: bool,
        method: Traits,
        *,
        options: Options,
        norm: Norm,
        reads_time: bool,
    ):
        super().__init__(times, differentiated, method)
        self.options, self.norm, self.reads_time = options, norm, reads_time
        self.limits = _MULTISTEP if method.multistep else _ONE_STEP
        self.span = finite_span(self.times) if options.may_be_endless else self.times[:, -1]
        self.bounds_rest = differentiated and not method.has_tangent
        self.underestimates_kinks = options.has_kinks and method.kink_ratio > 1
        self.max_tightening = _max_tightening(options, method)
        self.sizes = Sizes(options, method)
        self.tangent_tolerance = TangentTolerance(options, method)
        self.steep_parts = SteepParts(options, method)

    def blank_state(self) -> StepSizes:
        zero = jnp.zeros((len(self.span), self.options.size), self.options.dtype)
        return self._first_state(zero, zero[None])

    def span_at(self, t: jax.Array) -> jax.Array:
        if not self.options.may_be_endless:
            return self.span
        return jnp.where(jnp.isinf(self.times[:, -1]), jnp.maximum(self.span, 16 * t), self.span)

    def _first_state(self, magnitude: jax.Array, terms: jax.Array) -> StepSizes:
        zero, blank = jnp.zeros_like(self.span), jnp.zeros_like(magnitude)
        history, noise = None, None
        if self.options.atol_is_default:
            history, noise = History.at_start(magnitude, terms[0]), Noise.at_start(terms[-1])
        savings, bracket, rough_until = None, None, None
        if self.method.tangent_has_kinks:  # It needs far shorter steps at them than the state does.
            savings, bracket = blank, Bracket(zero, zero)
        elif self.underestimates_kinks:
            rough_until = zero
        tangent = TangentHistory(savings, noise) if self.method.has_tangent else None
        suggested = zero if self.method.implicit else None
        steepness = None
        if self.method.may_be_steep:
            bracket, steepness = Bracket(zero, zero), Steepness(*[blank] * 6)
        optional = history, tangent, rough_until, suggested, bracket, steepness
        return StepSizes(zero, zero, zero, *optional)

    def is_too_steep(self, state: StepSizes, finished: jax.Array) -> jax.Array | None:
        return state.steepness and self.steep_parts.were_missed(state.steepness, finished)

    def init(
        self, start: Callable[[jax.Array, jax.Array], Start], y0: jax.Array, blank: Any
    ) -> tuple[StepSizes, Start, int]:
        """Chooses Hairer's initial step size, but for the full tolerance: his 1% wastes a step."""
        prober = Prober(self.options, self.method, self.span, self._first_scale, self._state_norms)
        first, second, memory, terms = prober.probe(start, y0, blank)
        order = 2 if self.method.multistep else self.method.order
        curvature = second.change / first.h
        guess = jnp.fmax(first.change, curvature) ** (-1 / order)
        if self.options.atol_is_default:  # Hairer's rule depends on the unit of time.
            time_scale = jnp.fmin(
                jnp.sqrt(first.h / second.change / self.sizes.accuracy), self.span
            )
            guess = time_scale * self.sizes.accuracy ** (1 / order)
        guess = jnp.minimum(guess, 100 * first.h)
        h = jnp.where(guess > 0, guess, 1e-4 * self.span)
        h = self._bound_if_steady(h, curvature * self.span, self.span)

        # At rest, the second probe was `AT_REST` tolerances away, which gives the time scale of
        # nearby states. A step is a fraction of a few such time scales, or of the span if that is
        # shorter, since the derivative of a zero field may vary in time.
        at_rest = first.change * self.span <= AT_REST
        accuracy = max(self.options.rtol, float(jnp.finfo(h.dtype).eps))
        reach = jnp.fmin(self.limits.time_scales * AT_REST / second.change, self.span)
        longest = accuracy ** (1 / self.method.order) * reach
        longest = jnp.where(longest > 0, longest, self.span)
        state = self._first_state(jnp.abs(lax.stop_gradient(y0)), terms)._replace(
            h=jnp.where(at_rest, longest / 10, h),
            h_at_rest=jnp.where(at_rest & self.bounds_rest, longest, jnp.inf),
        )
        return state, Start(memory, first.slope), prober.count

    def propose(
        self, state: StepSizes, start: Position, horizon: jax.Array, limit: jax.Array
    ) -> Proposal:
        """Divides the remaining distance evenly, so that the last step is not wastefully short."""
        longest = jnp.minimum(jnp.minimum(state.h, state.h_at_rest), self.options.hmax)
        if self.options.min_steps > 1:
            longest = jnp.minimum(longest, self.span / self.options.min_steps)
        t, pieces = start.t, jnp.ceil((horizon - start.t) / longest)
        end = jnp.where(pieces > 1, t + (horizon - t) / pieces, horizon)
        if self.options.may_be_endless:
            end = jnp.where(jnp.isinf(horizon), t + longest, end)
        if self.method.multistep:
            # A long step follows `limit`, and its cotangent would magnify a tiny step's error.
            sliver = (end < jnp.minimum(limit, horizon)) & (4 * (limit - end) < end - t)
            limit = jnp.where(sliver, (t + limit) / 2, limit)
        return Proposal.between(t, jnp.minimum(end, limit), horizon)

    def resume(
        self, before: StepSizes, after: StepSizes, step: Proposal, flight: jax.Array
    ) -> StepSizes:
        length, span = step.h, self.span_at(step.end)
        # A step that the horizon shortened, and whose error was small, is no reason to shorten the
        # next.
        h = jnp.where(after.h >= 2 * length, jnp.maximum(after.h, before.h), after.h)
        # A step far longer than the time between events risks rejection, and locates them coarsely.
        floor = _MIN_STEP * jnp.finfo(h.dtype).eps * span
        bound = jnp.maximum(jnp.maximum(4 * flight, length / 4), floor)
        h = jnp.where(flight > 0, jnp.minimum(h, bound), h)
        after = after._replace(
            suggested=jax.tree.map(jnp.zeros_like, after.suggested),
            steepness=after.steepness and after.steepness.after_reset(),
        )
        return after._replace(h=self._bound_if_steady(h, jnp.zeros_like(h), span))

    def decide(self, state: StepSizes, attempt: Attempt) -> Decision:
        start, proposal, y0, result = attempt
        assert result.estimate is not None
        order, implicit = result.estimate.order, result.estimate.implicit
        length, precision = proposal.h, jnp.finfo(proposal.h.dtype)
        span, resolvable = self.span_at(start.t), length > _MIN_STEP * precision.eps * start.t
        norms, histories = self._measure(state, attempt, resolvable)

        error_ratio = norms["state"]
        suits_state, counts = error_ratio <= 1, jnp.ones_like(resolvable)
        if self.method.tangent_has_kinks:
            counts = (2 * error_ratio > 1) | (lax.rem(start.steps, jnp.int32(_STEPS_AT_KINKS)) == 0)
        elif state.rough_until is not None:
            missed = error_ratio > norms["strictness"]
            state = state._replace(rough_until=jnp.where(missed, proposal.end, state.rough_until))
        least, tried = self._min_step(proposal.end, y0), jnp.minimum(length, state.h)
        if "tangent" in norms:
            # A derivative that is singular at one time must not stop the solve there. The length is
            # rounded, so a step that was requested at the minimum size may exceed that size.
            error_ratio = jnp.maximum(error_ratio, jnp.where(tried > least, norms["tangent"], 0))
        at_kink = norms.get("kink", 0)
        if state.steepness is not None:
            if not self.method.tangent_has_kinks:  # Even shorter steps may resolve a steep part.
                least = jnp.spacing(proposal.end)
                gross = state.steepness.gross_error(norms["tangent"])
                error_ratio = jnp.maximum(error_ratio, zero_unless(tried > least, gross))
            jump = zero_unless(suits_state & (tried > least), norms["jump"])
            error_ratio, at_kink = jnp.maximum(error_ratio, jump), jnp.maximum(at_kink, jump)

        accepted = error_ratio <= 1
        state = state._replace(**{name: select(accepted, *x) for name, x in histories.items()})
        if state.history is not None:
            state = state._replace(retries=jnp.where(accepted, 0, state.retries + 1))
        if self.bounds_rest:
            left_rest = accepted & (norms["speed"] * span > AT_REST)
            state = state._replace(h_at_rest=jnp.where(left_rest, jnp.inf, state.h_at_rest))

        factor = self._growth(error_ratio, order)
        if state.suggested is not None and implicit is not None:
            previous = zero_unless(implicit.taken, state.suggested)
            applies = accepted & implicit.taken & resolvable
            trend, suggested = _trend(previous, length, factor, applies)
            factor, state = factor * trend, state._replace(suggested=suggested)
        h = tried * jnp.minimum(factor, self.limits.max_factor)
        if state.bracket is not None:
            met_kink, across = ~accepted & (at_kink > 1), _SAFETY * tried / at_kink
            bracket = select(met_kink, Bracket(start.t + tried, across), state.bracket)
            half = bracket.max_step(jnp.where(accepted, proposal.end, start.t))
            h = jnp.where(met_kink, jnp.minimum(half, _SAFETY * tried), jnp.minimum(h, half))
            state = state._replace(bracket=bracket)
            h = jnp.where(suits_state, jnp.maximum(h, least), h)
        h = self._bound_if_steady(h, norms["unsteady"], span) if self.reads_time else h
        if self.reads_time and implicit is not None:  # Stability does not limit implicit steps.
            h = jnp.where(implicit.taken, jnp.minimum(h, span / _MIN_IMPLICIT_STEPS), h)

        underflow = h < jnp.maximum(jnp.minimum(precision.eps * start.t, least), precision.tiny)
        underflow &= ~accepted | (length == 0) & ~proposal.lands
        cause = jnp.where(jnp.isfinite(error_ratio), Status.STEP_UNDERFLOW, Status.NON_FINITE)
        status = jnp.where(underflow, cause, RUNNING)
        return Decision(accepted, state._replace(h=h), status, counts)

    def _measure(
        self, state: StepSizes, attempt: Attempt, resolvable: jax.Array
    ) -> tuple[dict[str, jax.Array], dict[str, Any]]:
        """Measures an attempt in tolerances.

        Returns:
            Those of these norms that the solve needs: the errors of the "state", of the "tangent"
            and of the tangent at a "kink"; the "jump" of the state's slope; the state's "speed",
            and how "unsteady" its motion is; and the "strictness" of its tolerance. Also, for each
            history in `StepSizes`, its values on acceptance and on rejection.
        """
        start, proposal, y0, result = attempt
        assert result.estimate is not None
        error, order, slopes, tangent, implicit = result.estimate
        as_column, span, dtype = self._as_column, self.span_at(start.t), proposal.h.dtype
        step = Step(as_column(proposal.h), as_column(state.retries), ~resolvable[:, None])
        change = Change.of(step, (y0, result.y), slopes, error)
        tightening = jnp.clip(as_column(start.steps) / _LONG_SOLVE, 1, self.max_tightening)
        strictness, histories = self._strictness(start, proposal), dict[str, Any]()
        if self.method.multistep:  # It takes so many steps that their errors accumulate sooner.
            change = change._replace(error=change.error * tightening)
        if self.underestimates_kinks:
            is_rough = state.rough_until is not None and start.t < state.rough_until
            at_kinks = self._strictness_at_kinks(is_rough)
            strictness = jnp.maximum(strictness, as_column(jnp.where(resolvable, at_kinks, 1)))
        if state.history is None:
            scale = self._scale(change.magnitude) / strictness
        else:
            t, speed = as_column(jnp.maximum(start.t, _MIN_TIME * span)), jnp.abs(slopes[0])
            scale, *histories["history"] = self.sizes.tolerance(
                state.history, change, speed, t, strictness
            )

        entries, speed = {"state": change.error / scale}, jnp.abs(slopes[1]) / scale
        if self.bounds_rest:
            entries["speed"] = speed
        if self.reads_time:
            bending = change.slope_change / scale * as_column(span / proposal.h)
            entries["unsteady"] = jnp.minimum(speed, bending)
        if tangent is not None and state.tangent is not None:
            mean, of_tangent, *histories["tangent"] = self.tangent_tolerance.error(
                tangent, change, state.history, state.tangent, tightening, as_column(span)
            )
            entries |= of_tangent
        if state.steepness is not None:
            entries["jump"], *histories["steepness"] = self.steep_parts.assess(
                state.steepness,
                change,
                scale,
                jnp.maximum(entries["tangent"], mean[:, None]),
                state.history,
                implicit,
                *map(as_column, (start.t, span)),
            )
        norms = dict(zip(entries, self._norms(*entries.values()), strict=True))
        norms["strictness"] = strictness[:, 0].astype(dtype)
        if "tangent" in norms:
            norms["tangent"] = jnp.maximum(mean.astype(dtype), norms["tangent"])
        if self.options.rms_factor < 1:
            (norms["state"],) = self._state_norms(entries["state"])
        if self.options.max_short_step_divisor > 1:
            divisor = self._short_step_divisor(proposal, order, norms.get("tangent", 0))
            norms["state"] *= jnp.maximum(divisor / tightening[:, 0].astype(dtype), 1)
        if self.options.rms_factor < 1 and "tangent" in norms:
            norms["tangent"] /= self.tangent_tolerance.fraction_in_training(norms["state"])
        if self.method.multistep:
            # After a late restart, a low-order estimate can demand steps that the time cannot
            # resolve. The step itself is one order higher, so its error is smaller by about this
            # factor.
            gain = max(self.options.rtol, float(jnp.finfo(dtype).eps)) ** (1 / (order + 1))
            norms["state"] *= jnp.where(resolvable | (order == self.method.order), 1, gain)
        return norms, histories

    def _short_step_divisor(self, step: Proposal, order: Any, tangent_error: Any) -> jax.Array:
        """Returns the divisor that makes the tolerance proportional to a step's part of the span.

        It spares the first steps, which are short only because of their low order. It also spares a
        step that is too short to be retried, as at a jump in time, if the derivative is accurate.
        """
        most = self.options.max_short_step_divisor
        can_shrink = _MIN_FACTOR * step.h > 2 * jnp.finfo(step.h.dtype).eps * step.end
        applies = (order == self.method.order) & (can_shrink | (most * tangent_error > 1))
        return jnp.where(applies, jnp.minimum(self.span / (_LONG_SOLVE * step.h), most), 1)

    def _growth(self, error_ratio: jax.Array, order: Any) -> jax.Array:
        """Returns the factor by which the error allows the step size to grow."""
        # `fmax` ignores NaN, so a step that left the field's domain is retried with a smaller size.
        factor = jnp.fmax(_SAFETY * error_ratio ** (-1 / order), _MIN_FACTOR)
        if not self.method.multistep:
            return factor
        # A longer step shows fully in the error only once all stored slopes have that spacing.
        # Until then the error would keep asking for growth, so growth is spread over as many steps
        # as there are slopes.
        return jnp.minimum(factor, factor ** (1 / (order - 1)))

    def _strictness(self, start: Position, proposal: Proposal) -> jax.Array:
        """Returns the divisor of the default tolerance, from the projected number of steps.

        The number is projected because the earliest errors have the longest time to grow, as an
        error in an orbit's period does.
        """
        if self.method.multistep or not self.options.rtol_is_default:
            return self._as_column(jnp.ones_like(self.span))
        steps = self._as_column(start.steps + 1) * self._as_column(
            self.span_at(start.t) / proposal.end
        )
        return jnp.fmin(jnp.fmax(steps / _SHORT_SOLVE, 1), self.max_tightening)

    def _strictness_at_kinks(self, is_rough: Any) -> jax.Array:
        """Returns the divisor of the tolerance in a field with kinks, limited by rounding error.

        A kink is likely within a step that missed the tolerance, so there the divisor is the full
        factor by which the method can underestimate the error at a kink. Elsewhere it is smaller.
        """
        most = max(1.0, 16 * self.options.rtol / self.options.field_eps)
        near = min(self.method.kink_ratio, most)
        return jnp.where(is_rough, near, max(1.0, near / 6))

    def _min_step(self, t: jax.Array, y: jax.Array) -> jax.Array:
        """Returns the shortest step to time `t` that the derivative may require."""
        if not self.method.tangent_has_kinks:
            return _MIN_STEP * jnp.finfo(t.dtype).eps * t
        least, switches = jnp.spacing(t), self.options.resets and self.options.resets.switches
        if not (switches and switches.follows_sliding):
            return least
        slides = is_sliding(y[:, -switches.size :].real).any(1)
        return jnp.where(slides, _MIN_SLIDING_STEP * self.span_at(t), least)

    def _bound_if_steady(self, h: jax.Array, rate: jax.Array, span: jax.Array) -> jax.Array:
        """Bounds `h` where the state leaves rest or a straight line at a negligible `rate`."""
        if not self.reads_time:
            return h
        negligible = min(AT_REST, 1e-2 / max(self.options.rtol, 1e-30))
        steady = (rate * span <= negligible) & (span > 0)
        return jnp.where(steady, jnp.minimum(h, span / self.limits.min_steps), h)

    def _as_column(self, x: jax.Array) -> jax.Array:
        """Turns one number per lane into a column that broadcasts against the state's entries."""
        return x[:, None].astype(self.options.dtype)

    def _first_scale(self, magnitude: jax.Array, speed: jax.Array) -> jax.Array:
        """Returns the tolerance for choosing the first step, before any sizes are known."""
        if not self.options.atol_is_default:
            return self._scale(magnitude)
        size = jnp.maximum(magnitude, column(self.span / 10, speed) * speed)
        largest = size.max(1, keepdims=True)
        size = jnp.where(size > 0, size, jnp.where(largest > 0, largest, 1))
        tolerance = self.options.min_atol * size + self.options.rtol * magnitude
        return tolerance + float(jnp.finfo(size.dtype).tiny)

    def _scale(self, size: jax.Array) -> jax.Array:
        atol, count = self.options.atols(size.shape), self.options.scaled_entries
        if not isinstance(count, int) or count:
            unit = jnp.clip(4 * size[:, :count].mean(1, keepdims=True), self.options.field_eps, 1)
            atol *= jnp.where(jnp.arange(size.shape[1])[None] < count, unit, 1)
        return atol + self.options.rtol * size

    def _norms(self, *arrays: jax.Array) -> tuple[jax.Array, ...]:
        """Returns the norm of each array. A reduction takes several kernels, so all share one."""
        norms = self.options.norm(jnp.stack(arrays), self.norm)
        return jnp.unstack(norms.astype(self.span.dtype))

    def _state_norms(self, *arrays: jax.Array) -> tuple[jax.Array, ...]:
        """Like `_norms`, but also applies any tighter tolerance for the root mean square."""
        norms = self._norms(*arrays)
        if self.options.rms_factor == 1:
            return norms
        rms = self.options.norm(jnp.stack(arrays), "rms") / self.options.rms_factor
        return tuple(map(jnp.maximum, norms, rms.astype(self.span.dtype)))
