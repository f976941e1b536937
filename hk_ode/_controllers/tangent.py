"""The tolerance of the directional derivative that gradient control carries beside the state."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from .._inputs.options import Norm, Options
from .._methods.base import Tangent, Traits
from .noise import Change, Noise
from .sizes import History, Sizes

# The gradient of a shared parameter sums over all entries, so their root mean square is held to the
# tolerance. The worst entry of a random direction says less, and may be off by so many.
_ABSOLUTE_SLACK, _RELATIVE_SLACK = 3.0, (1 / 16, 32.0)
_LARGE_STATE = 12.0  # In units of atol / rtol.

# An oscillation that the steps do not resolve at all shows in an error estimate only in proportion
# to the estimate's weights. Where the largest is below this, as Dopri5's is, they are scaled up.
_LEAST_ERROR_WEIGHT = 0.125

# At a kink of the field the slope of the derivative jumps. That costs about a quarter of the jump
# times the step. An error estimate shows only a part of that, and less by this factor if the random
# direction nearly misses the kink.
_NEAR_MISS = 6.0

# Errors at kinks have either sign and come seldom, so an entry may be off by more at one: by 2
# tolerances, and by a part of one for each of the last steps in which it had next to no error.
_AT_KINK, _PER_QUIET_STEP, _MOST_QUIET_STEPS = 2.0, 0.15, 100.0

# A kink that does not show at all does little harm in a step of this fraction of the span.
_SHORT_STEP = 1 / 2048

# Where kinks are many, steps that grow quickly are mostly rejected, and those that pass hide the
# most. So after this many quiet steps in a typical entry, a step is at most twice the last.
_CROWDED = 10.0


class TangentHistory(NamedTuple):
    quiet_steps: jax.Array  # How many each entry has had of late. An error halves the count.
    noise: Noise | None  # Under the default `atol`.


def tangent_rtol(options: Options) -> float:
    """The `rtol` of the derivative, which is never below what rounding allows."""
    return max(options.rtol, 8 * float(jnp.finfo(options.dtype).eps))


class TangentTolerance:
    def __init__(self, options: Options, method: Traits, norm: Norm):
        self._options, self._norm, self._rtol = options, norm, tangent_rtol(options)
        self._least_rtol = tangent_rtol(options._replace(rtol=0))
        self._gain = max(1.0, _LEAST_ERROR_WEIGHT / method.error_weight)
        self._method, self._sizes = method, Sizes(options, method)

    def max_factor(self, own: TangentHistory) -> jax.Array:
        """By how much a step may exceed the last, in a field with kinks."""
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
        """The error of a step in tolerances, and the history if it is accepted or not.

        Args:
            tangent: what the step did to the derivative.
            solution: what it did to the state.
            history: that of the state, under the default `atol`.
            own: that of the derivative.
            tightening: what the tolerance is divided by, as a column.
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
            unit = jnp.maximum(unit, history.borrowed(tangent.unit))
            floor = atol * unit + tangent.rounding * y
            # A jump at a kink looks like noise, so that must be plausible from the state as well.
            leaps = self._sizes.is_rough(solution) & history.noise.leaps(solution)
            terms = jnp.where(leaps | (history.noise.bound > 0), jnp.inf, history.peak)
            ceiling = options.field_eps * jnp.minimum(terms, tangent.unit.max(1, keepdims=True))
            # The terms that the derivative's slope sums at the start magnify the state's rounding.
            measured = own.noise._replace(top_speed=jnp.zeros_like(v))
            ceiling += change.h * measured.most(self._method.error_weight, options.field_eps)
            strict = (floor + self._rtol * v) / strictness
            allowance, noise = self._sizes.excuse(own.noise, change, strict, ceiling)
            error, own = jnp.maximum(error - allowance, 0), own._replace(noise=noise)

        tolerance, at_kink, accepted = floor + self._rtol * v, jnp.zeros_like(v), own
        if tangent.has_kinks:
            rough, steps = self._sizes.is_rough(change), own.quiet_steps
            rounding = self._method.error_weight * options.field_eps * change.h * change.speed
            hidden = _NEAR_MISS * self._method.jump_ratio * jnp.maximum(error - rounding, 0)
            at_kink = jnp.fmin(change.h * change.bend / 4, hidden)
            # A jump between stages with large weights costs more than a quarter.
            at_kink = jnp.maximum(at_kink, self._method.weight / self._method.error_weight * error)
            is_suspect = (change.h > _SHORT_STEP * span) | rough & (steps >= 1)
            at_kink = jnp.where(is_suspect, at_kink / tolerance, 0)
            quiet = 8 * strictness * error < tolerance
            counted = jnp.where(8 * at_kink < _AT_KINK, steps + 1, jnp.maximum(steps / 2, 1))
            counted = jnp.where(quiet, jnp.minimum(counted, _MOST_QUIET_STEPS), steps / 2)
            accepted = own._replace(quiet_steps=counted)
            at_kink /= _AT_KINK + _PER_QUIET_STEP * steps
            error /= jnp.where(rough, 1 + steps / 2, 1)

        # A large `y` makes `v` large, which would hide a small term's share. So it gets less slack.
        slack = jnp.clip((_LARGE_STATE * atol / (self._rtol * y)) ** 2, *_RELATIVE_SLACK)
        rtol = jnp.maximum(slack * self._rtol, self._least_rtol)
        mean = options.norm(strictness * error / tolerance, "rms")
        worst = jnp.maximum(strictness * error / (_ABSOLUTE_SLACK * floor + rtol * v), at_kink)
        if tangent.has_kinks:
            # The error at a kink falls only as fast as the step does, so that is cut by more.
            worst = jnp.where(rough & (steps >= 1) & (worst > 1), worst**3, worst)
        return jnp.maximum(mean, options.norm(worst, self._norm)), accepted, own
