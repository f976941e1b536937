"""The tolerance of the directional derivative that gradient control carries beside the state."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from .._inputs.options import Norm, Options
from .._methods.base import Tangent, Traits
from .noise import Change, Noise
from .sizes import History, Sizes

# The gradient of a shared parameter sums over all entries, so their root mean square must meet the
# tolerance. The worst entry of a random direction is less informative, and may exceed the tolerance
# by these factors.
_ABSOLUTE_SLACK, _RELATIVE_SLACK = 3.0, (1 / 16, 32.0)
_LARGE_STATE = 12.0  # In units of atol / rtol.

# An oscillation that the steps do not resolve at all shows in the error estimate only in proportion
# to the error coefficients. If the largest coefficient is below this value, as Dopri5's is, they
# are scaled up.
_MIN_ERROR_WEIGHT = 0.125

# At a kink of the field, the slope of the derivative jumps. That causes an error of about a quarter
# of the jump times the step size. The error estimate shows only part of this error, and less by
# this factor if the random direction nearly misses the kink.
_NEAR_MISS = 6.0

# Errors at kinks are rare and have either sign, so an entry is allowed a larger error at a kink: 2
# tolerances, plus a fraction of a tolerance for each recent *quiet* step, in which the entry had
# almost no error.
_AT_KINK, _PER_QUIET_STEP, _MAX_QUIET_STEPS = 2.0, 0.15, 100.0

# An undetected kink does little harm in a step of this fraction of the span.
_SHORT_STEP = 1 / 2048

# Where kinks are frequent, rapidly growing steps are mostly rejected, and the accepted ones hide
# the largest errors. So when a typical entry has had this many quiet steps, a step is at most twice
# as long as the previous one.
_CROWDED = 10.0


class TangentHistory(NamedTuple):
    quiet_steps: jax.Array  # Each entry's number of recent quiet steps. An error halves the count.
    noise: Noise | None  # Under the default `atol`.


def tangent_rtol(options: Options) -> float:
    """Returns the `rtol` of the derivative, which is never below what rounding allows."""
    return max(options.rtol, 8 * float(jnp.finfo(options.dtype).eps))


class TangentTolerance:
    def __init__(self, options: Options, method: Traits, norm: Norm):
        self._options, self._norm, self._rtol = options, norm, tangent_rtol(options)
        self._min_rtol = tangent_rtol(options._replace(rtol=0))
        self._gain = max(1.0, _MIN_ERROR_WEIGHT / method.error_weight)
        self._method, self._sizes = method, Sizes(options, method)

    def max_factor(self, own: TangentHistory) -> jax.Array:
        """Returns the maximum ratio of a step size to the previous one, in a field with kinks."""
        return 1 + _CROWDED / own.quiet_steps.mean(1)

    def error_ratio(
        self,
        tangent: Tangent,
        solution: Change,
        history: History | None,
        own: TangentHistory,
        tightening: jax.Array,
        span: jax.Array,
    ) -> tuple[jax.Array, TangentHistory, TangentHistory]:
        """Returns a step's error in tolerances, and the histories on acceptance and rejection.

        Args:
            tangent: how the derivative changed in the step.
            solution: how the state changed in the step.
            history: the history of the state, under the default `atol`.
            own: the history of the derivative.
            tightening: the divisor of the tolerance, as a column.
            span: the length of the solve, as a column.
        """
        options, y, strictness = self._options, solution.magnitude, self._gain * tightening
        change = Change.of(solution.step, tangent.ends, tangent.slopes, tangent.error)
        # Once the derivative has overflowed, so will the gradient, and shorter steps cannot help.
        error = jnp.where(jnp.isfinite(change.start), change.error, 0)
        v = jnp.where(jnp.isfinite(change.magnitude), change.magnitude, 0)
        atol = options.atols(v.shape)
        floor = atol + tangent.rounding * y
        if history is not None and own.noise is not None:
            unit = jnp.fmax(tangent.unit, jnp.minimum(self._sizes.size(change), 1))
            unit = jnp.maximum(unit, history.min_size(tangent.unit))
            floor = atol * unit + tangent.rounding * y
            # A jump at a kink looks like noise, so the state must make noise plausible as well.
            leaps = self._sizes.is_rough(solution) & history.noise.leaps(solution)
            terms = jnp.where(leaps | (history.noise.bound > 0), jnp.inf, history.peak)
            ceiling = options.field_eps * jnp.minimum(terms, tangent.unit.max(1, keepdims=True))
            # The terms that the derivative's slope sums at the start magnify the state's rounding.
            measured = own.noise._replace(top_speed=jnp.zeros_like(v))
            ceiling += change.h * measured.max_error_rate(
                self._method.error_weight, options.field_eps
            )
            strict = (floor + self._rtol * v) / strictness
            allowance, noise = self._sizes.noise_allowance(own.noise, change, strict, ceiling)
            error, own = jnp.maximum(error - allowance, 0), own._replace(noise=noise)

        tolerance, at_kink, accepted = floor + self._rtol * v, jnp.zeros_like(v), own
        if tangent.has_kinks:
            rough, steps = self._sizes.is_rough(change), own.quiet_steps
            rounding = self._method.error_weight * options.field_eps * change.h * change.speed
            hidden = _NEAR_MISS * self._method.jump_ratio * jnp.maximum(error - rounding, 0)
            at_kink = jnp.fmin(change.h * change.slope_change / 4, hidden)
            # A jump between stages with large weights causes more error than that quarter.
            at_kink = jnp.maximum(at_kink, self._method.weight / self._method.error_weight * error)
            is_suspect = (change.h > _SHORT_STEP * span) | rough & (steps >= 1)
            at_kink = jnp.where(is_suspect, at_kink / tolerance, 0)
            quiet = 8 * strictness * error < tolerance
            counted = jnp.where(8 * at_kink < _AT_KINK, steps + 1, jnp.maximum(steps / 2, 1))
            counted = jnp.where(quiet, jnp.minimum(counted, _MAX_QUIET_STEPS), steps / 2)
            accepted = own._replace(quiet_steps=counted)
            at_kink /= _AT_KINK + _PER_QUIET_STEP * steps
            error /= jnp.where(rough, 1 + steps / 2, 1)

        # A large `y` makes `v` large, which would hide a small term, so `v` then gets less slack.
        slack = jnp.clip((_LARGE_STATE * atol / (self._rtol * y)) ** 2, *_RELATIVE_SLACK)
        rtol = jnp.maximum(slack * self._rtol, self._min_rtol)
        mean = options.norm(strictness * error / tolerance, "rms")
        worst = jnp.maximum(strictness * error / (_ABSOLUTE_SLACK * floor + rtol * v), at_kink)
        if tangent.has_kinks:
            # The error at a kink is only first order in the step size, so the step is reduced more.
            worst = jnp.where(rough & (steps >= 1) & (worst > 1), worst**3, worst)
        return jnp.maximum(mean, options.norm(worst, self._norm)), accepted, own
