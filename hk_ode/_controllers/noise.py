"""Distinguishes rounding noise in an entry's slope from errors that shorter steps would reduce.

A slope that is a difference of large terms carries their rounding errors, however small the entry
is. Under a tolerance relative to its own size, such an entry would force ever shorter steps. But
within any one step the error at a kink looks the same, so an error counts as noise only if rounding
can explain its size.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from .._methods.base import Traits

_MARGIN = 32.0  # The ratio of the bound on an entry's noise to the sample that it comes from.
# The factor by which the bound decays after each attempt, and again for every five stages beyond
# the first five. A bound that outlasts a decaying state would excuse its instability as noise.
_DECAY = 0.98
_PATIENCE = 6.0  # A kink can look like an occasional leap, so it takes this many to indicate noise.
_ROUNDINGS = 8.0  # The noise in a sum, in rounding errors of its terms.
_MAX_ROUNDINGS = 1024.0  # The same factor, if the terms can only be guessed from other entries.


class Step(NamedTuple):
    """An attempt at a step. Each field is a column, with one row per lane."""

    h: jax.Array
    retries: jax.Array  # How many attempts were rejected just before.
    is_shortest: jax.Array  # Whether the time could barely resolve a shorter step.


class Change(NamedTuple):
    """The magnitudes that describe how each entry changes in an attempted step."""

    step: Step
    start: jax.Array
    magnitude: jax.Array  # The larger of the magnitudes at the two ends.
    speed: jax.Array  # The larger of the slopes at the two ends.
    slope_change: jax.Array  # The difference between those slopes.
    error: jax.Array  # NaN if the entry is not finite.

    @property
    def h(self) -> jax.Array:
        return self.step.h

    @classmethod
    def of(
        cls,
        step: Step,
        ends: tuple[jax.Array, jax.Array],
        slopes: tuple[jax.Array, jax.Array],
        error: jax.Array,
    ) -> "Change":
        start = jnp.abs(ends[0])
        return cls(
            step=step,
            start=start,
            magnitude=jnp.maximum(start, jnp.abs(ends[1])),
            speed=jnp.maximum(*map(jnp.abs, slopes)),
            slope_change=jnp.abs(slopes[1] - slopes[0]),
            error=jnp.where(jnp.isfinite(ends[1]), jnp.abs(error), jnp.nan),
        )


class Noise(NamedTuple):
    """What is known about the rounding noise in each entry's slope."""

    # The magnitude of the terms that the slope sums at the start, as far as known.
    terms: jax.Array
    top_speed: jax.Array  # The largest magnitude of the slope in a step short enough to resolve it.
    bound: jax.Array  # A bound on the error per unit of time that the noise causes.
    evidence: jax.Array  # The number of leaps of the slope, minus a half for each smooth change.

    @classmethod
    def at_start(cls, terms: jax.Array) -> "Noise":
        zero = jnp.zeros_like(terms)
        return cls(terms, zero, zero, zero)

    def leaps(self, change: Change) -> jax.Array:
        """Whether a slope *leaps*: changes in one step by over a quarter of its peak magnitude."""
        return 4 * change.slope_change > jnp.maximum(self.top_speed, change.speed)

    def max_error_rate(self, weight: float, eps: float) -> jax.Array:
        """Returns the largest error per unit of time that rounding of the terms can explain."""
        return _ROUNDINGS * weight * eps * jnp.maximum(self.terms, self.top_speed)

    def assess(
        self, change: Change, tolerance: jax.Array, rough: jax.Array, method: Traits, eps: float
    ) -> tuple[jax.Array, "Noise"]:
        """Returns the error that is attributed to noise in an attempt, and the updated `Noise`.

        Args:
            change: how each entry changed in the attempt.
            tolerance: the tolerance of each entry.
            rough: whether each entry's error is too large for a smooth solution that the step
                resolves.
            method: the traits of the method.
            eps: the relative rounding error of the field.
        """
        terms, weight = jnp.maximum(self.terms, self.top_speed), method.error_weight
        allowance = jnp.where(rough, change.h * self.bound, 0)
        # A step that is too long may just have missed an oscillation, so it is not used as a
        # sample.
        is_short = change.error < 2 * tolerance
        top_speed = jnp.where(is_short, jnp.maximum(self.top_speed, change.speed), self.top_speed)

        # Truncation error and instability vanish with the first shorter step, but noise persists.
        persists = rough & (change.step.retries >= 2) & (change.error > tolerance + allowance)
        persists &= change.error < 8 * (tolerance + allowance)
        rate = change.error / change.h
        most = self.max_error_rate(weight, eps)
        sample = jnp.minimum(_MARGIN * rate, most)
        decayed = jnp.minimum(_DECAY ** max(method.evals // 5, 1) * self.bound, most)
        kept = jnp.where(self.bound > weight * top_speed, self.bound, decayed)
        bound = jnp.maximum(kept, jnp.where(persists & (rate < sample), sample, 0))

        # A slope that is all noise leaps by its whole magnitude, however short the step.
        leap = weight * change.h * change.slope_change
        leaps = rough & (_MARGIN * leap > tolerance)
        leaps &= is_short | (leap < _MARGIN * tolerance) | change.step.is_shortest
        leaps &= self.leaps(change)
        evidence = self.evidence + jnp.where(
            leaps, 1, jnp.where(rough, 0, -jnp.sign(change.slope_change) / 2)
        )
        evidence = jnp.fmin(jnp.fmax(evidence, -_PATIENCE), 2 * _PATIENCE)
        leaps &= evidence > _PATIENCE
        leaps &= change.speed < _MAX_ROUNDINGS * eps * terms.max(1, keepdims=True)
        bound = jnp.maximum(bound, jnp.where(leaps, _MARGIN * weight * change.slope_change, 0))
        return allowance, Noise(self.terms, top_speed, bound, evidence)
