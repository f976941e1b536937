"""The default `atol`, which follows the size of each entry so that units do not matter.

An entry's size is the larger of its magnitude and the distance that it moves in one time scale of
the solution. So a trough is resolved as well as a peak, and a zero crossing costs no extra steps.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from .._inputs.options import Options
from .._methods.base import Traits
from .noise import Change, Noise

# Error control is relative down to this fraction of an entry's peak, and absolute below it. That
# bounds the number of steps in a decay to 0.
_DEPTH = 1e-6

# An entry that starts at 0 may grow as a high power of the time, which no step size resolves to
# relative accuracy. So its size is at least this fraction of the size of the largest moving entry.
_MIN_SIZE_FROM_ZERO = 1e-11
_GROWTH = 1e12  # An entry that has grown by this factor counts as one that started at 0.

_BEYOND_PEAK = 8.0

# After an entry leaves rest at time `t`, its *onset* lasts for this fraction of `t`.
_ONSET = 3e-3


class History(NamedTuple):
    """What the steps so far have shown about each entry."""

    peak: jax.Array  # The largest magnitude; 0 as long as the entry has not moved.
    first: jax.Array  # The magnitude at the start.
    calm: jax.Array  # The last time at which its slope could not have taken it beyond its peak.
    noise: Noise

    @classmethod
    def at_start(cls, magnitude: jax.Array, terms: jax.Array) -> "History":
        zero = jnp.zeros_like(magnitude)
        return cls(zero, magnitude, zero, Noise.at_start(terms))

    def min_size(self, sizes: jax.Array) -> jax.Array:
        """Returns the minimum size of each entry, given the `sizes` of all entries."""
        from_zero = self.peak >= _GROWTH * self.first
        return jnp.where(from_zero, _MIN_SIZE_FROM_ZERO * sizes.max(1, keepdims=True), 0)


class Sizes:
    """Gives each entry the tolerance `atol * size + rtol * |y|`, plus an allowance for rounding."""

    def __init__(self, options: Options, method: Traits):
        self._options, self._method = options, method
        self.accuracy = max(options.rtol, options.min_atol)
        # About this many steps that just meet the tolerance cover one time scale.
        self._steps_per_scale = self.accuracy ** (-1 / method.order)
        self._steps_per_scale /= 2 if method.multistep else 4

    def size(self, change: Change) -> jax.Array:
        """Returns the largest of each entry's first three Taylor terms over one time scale."""
        reach = self._steps_per_scale
        movement = reach * change.h * jnp.maximum(change.speed, reach * change.slope_change)
        return jnp.maximum(change.magnitude, movement)

    def is_rough(self, change: Change) -> jax.Array:
        """Whether an error is ten times what a smooth entry with that curvature would show."""
        smooth = self.accuracy * self._steps_per_scale**2
        return change.error > 10 * smooth * change.h * change.slope_change

    def noise_allowance(
        self, noise: Noise, change: Change, tolerance: jax.Array, ceiling: jax.Array
    ) -> tuple[jax.Array, Noise]:
        """Returns the error attributed to noise, up to `ceiling`, and the updated `Noise`."""
        rough, eps = self.is_rough(change), self._options.field_eps
        allowance, noise = noise.assess(change, tolerance, rough, self._method, eps)
        return jnp.fmin(allowance, ceiling), noise

    def tolerance(
        self,
        history: History,
        change: Change,
        first_speed: jax.Array,
        t: jax.Array,
        strictness: Any,
    ) -> tuple[jax.Array, History, History]:
        """Returns each entry's tolerance from `t`, and the histories on acceptance and rejection.

        `strictness` divides the requested tolerance, but not the allowance for rounding.
        """
        options, precision = self._options, jnp.finfo(self._options.dtype)
        moved = (history.peak > 0) | (change.speed > 0)
        peak = jnp.where(moved, jnp.maximum(history.peak, change.magnitude), 0)
        largest = jnp.maximum(history.peak, jnp.where(moved, change.start, 0)).max(1, keepdims=True)
        floor = jnp.maximum(_DEPTH * peak, history.min_size(largest))
        size, magnitude = self.size(change), change.magnitude
        if options.resets and options.resets.switches:
            # A step may follow its branch far past a switch, to sizes that the solution never has.
            most = jnp.where(history.peak > 0, _BEYOND_PEAK * history.peak, jnp.inf)
            size, magnitude = jnp.minimum(size, most), jnp.minimum(magnitude, most)
        asked = options.min_atol * jnp.maximum(size, floor) + options.rtol * magnitude
        strict = asked / strictness + float(precision.tiny / precision.eps)

        # No step can locate a kink or a jump more finely than the rounding error of the time. That
        # error is allowed for in an entry that has just left rest, but not in one that is about to
        # blow up.
        calm = jnp.where(t * first_speed <= history.peak, t, history.calm)
        in_onset = t - calm <= _ONSET * t
        misread = jnp.where(
            in_onset & (calm < t), self._method.error_weight * change.slope_change, 0
        )
        time_error = float(precision.eps) * t * jnp.fmax(8 * change.error / change.h, misread)
        bounded = jnp.where(
            self.is_rough(change), jnp.minimum(time_error, options.min_atol * largest), 0
        )
        strict += jnp.where(in_onset, jnp.fmax(time_error, 0), bounded)

        if options.field_eps > precision.eps:  # A low-precision field is noisy from the start.
            noisy = change.h * history.noise.max_error_rate(
                self._method.error_weight, options.field_eps
            )
            # Its terms shrink as the whole state does.
            left = jnp.where(moved, change.magnitude, 0).max(1, keepdims=True) / largest
            strict += noisy * jnp.fmin(left, 1)
        allowance, noise = self.noise_allowance(
            history.noise, change, strict, options.field_eps * largest
        )
        rejected = history._replace(calm=calm, noise=noise)
        # A tolerance that has overflowed would accept a step that blew up.
        total = jnp.minimum(strict + allowance, min(self.accuracy, 1) * float(precision.max))
        return total, rejected._replace(peak=peak), rejected
