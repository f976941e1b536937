"""Tells the rounding noise in an entry's slope from errors that shorter steps would cure.

A slope that is a difference of large terms carries their rounding errors, however small the entry
is. Held to its own size, such an entry would take ever shorter steps. But a kink makes errors that
look the same in any one step, so an error counts as noise only if rounding can explain its size.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

_MARGIN = 32.0  # The bound on an entry's noise, over the sample that it comes from.
_FADING = 0.98  # What is left of the bound after each attempt.
_PATIENCE = 6.0  # A kink may look like a leap now and then, so it takes this many to count.
_ROUNDINGS = 8.0  # The noise in a sum, in roundings of its terms.
_MOST_ROUNDINGS = 1024.0  # The same, where the terms can only be guessed from other entries.


class Step(NamedTuple):
    """An attempt at a step. Each field is a column, with one row per lane."""

    h: jax.Array
    retries: jax.Array  # How many attempts were rejected just before.
    is_shortest: jax.Array  # Whether the time could hardly resolve a shorter one.


class Change(NamedTuple):
    """The magnitudes of what happens to each entry in an attempt at a step."""

    step: Step
    start: jax.Array
    magnitude: jax.Array  # The larger of those at the two ends.
    speed: jax.Array  # The larger of the slopes at the two ends.
    bend: jax.Array  # The difference of those slopes.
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
            bend=jnp.abs(slopes[1] - slopes[0]),
            error=jnp.where(jnp.isfinite(ends[1]), jnp.abs(error), jnp.nan),
        )


class Noise(NamedTuple):
    """What is known of the slope of each entry."""

    terms: jax.Array  # The magnitude of the terms that it sums at the start, as far as is known.
    top_speed: jax.Array  # Its largest magnitude in a step that was short enough to tell.
    bound: jax.Array  # On the error per unit of time that its noise causes.
    evidence: jax.Array  # How often it has leapt, less a half for each time it changed smoothly.

    @classmethod
    def at_start(cls, terms: jax.Array) -> "Noise":
        zero = jnp.zeros_like(terms)
        return cls(terms, zero, zero, zero)

    def leaps(self, change: Change) -> jax.Array:
        """Whether a slope changed in one step by a good part of the most that it has been."""
        return 4 * change.bend > jnp.maximum(self.top_speed, change.speed)

    def most(self, weight: float, eps: float) -> jax.Array:
        """The largest error per unit of time that the rounding of the terms can explain."""
        return _ROUNDINGS * weight * eps * jnp.maximum(self.terms, self.top_speed)

    def judge(
        self, change: Change, tolerance: jax.Array, rough: jax.Array, weight: float, eps: float
    ) -> tuple[jax.Array, "Noise"]:
        """The error that noise excuses in an attempt, and what is known after that attempt.

        Args:
            change: what the attempt did.
            tolerance: each entry's own.
            rough: whether its error is too large for a smooth solution that the step resolves.
            weight: the largest coefficient of a slope in the error estimate.
            eps: the relative rounding error of the field.
        """
        terms = jnp.maximum(self.terms, self.top_speed)
        allowance = jnp.where(rough, change.h * self.bound, 0)
        # A step that is too long may only have missed an oscillation, so it is no sample.
        is_short = change.error < 2 * tolerance
        top_speed = jnp.where(is_short, jnp.maximum(self.top_speed, change.speed), self.top_speed)

        # Truncation and instability give way to the first shorter step, and noise does not.
        persists = rough & (change.step.retries >= 2) & (change.error > tolerance + allowance)
        persists &= change.error < 8 * (tolerance + allowance)
        rate = change.error / change.h
        most = self.most(weight, eps)
        sample = jnp.minimum(_MARGIN * rate, most)
        faded = jnp.minimum(_FADING * self.bound, most)
        kept = jnp.where(self.bound > weight * top_speed, self.bound, faded)
        bound = jnp.maximum(kept, jnp.where(persists & (rate < sample), sample, 0))

        # A slope that is all noise leaps by its whole magnitude, however short the step.
        leap = weight * change.h * change.bend
        leaps = rough & (_MARGIN * leap > tolerance)
        leaps &= is_short | (leap < _MARGIN * tolerance) | change.step.is_shortest
        leaps &= self.leaps(change)
        evidence = self.evidence + jnp.where(
            leaps, 1, jnp.where(rough, 0, -jnp.sign(change.bend) / 2)
        )
        evidence = jnp.fmin(jnp.fmax(evidence, -_PATIENCE), 2 * _PATIENCE)
        leaps &= evidence > _PATIENCE
        leaps &= change.speed < _MOST_ROUNDINGS * eps * terms.max(1, keepdims=True)
        bound = jnp.maximum(bound, jnp.where(leaps, _MARGIN * weight * change.bend, 0))
        return allowance, Noise(self.terms, top_speed, bound, evidence)
