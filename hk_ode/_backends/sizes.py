"""Absolute tolerances that follow the size of each entry, so that units do not matter.

An entry's size is the larger of its peak magnitude and its change over a short time. Sizes are
capped at 1, so that no tolerance is looser than the same number used as an absolute tolerance. No
entry's tolerance is tighter than the rounding error of its slope allows.

Where nothing is known, or the solver cannot meet these tolerances, it is given looser ones as a
guess. Its result is accepted only if the sizes that the entries then reach confirm the guess.
"""

import itertools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from .._adjoints.backsolve import Accuracy, Sizing
from .._jax.arrays import zero_unless
from .jax_call import Field

# A perturbation, in rounding errors. The field's response to so small a change shows its own
# rounding error.
_NUDGE = 16
_SHORT = 1 / 256  # A short time, as a fraction of the interval that the tolerances are for.
_DEPTH = 1e-4  # Error control is relative down to this fraction of an entry's size.
_SLACK = 16  # A guess is accepted if it proves too loose by at most this factor.


class Sizes(NamedTuple):
    """What is known about each entry's magnitude at one time."""

    peak: jax.Array
    slope: jax.Array
    noise: jax.Array  # The rounding error of the slope.

    @property
    def unknown(self) -> jax.Array:
        """Which entries have stayed at 0 so far."""
        return (self.peak == 0) & (self.slope == 0)


def slope_and_noise(
    field: Field, y: jax.Array, t: jax.Array, field_eps: float
) -> tuple[jax.Array, jax.Array]:
    """Returns the magnitudes of the slope at `(y, t)` and of its rounding error."""
    # Rounding errors are multiples of one unit, so a single perturbation would often show none.
    nudges = _NUDGE * jnp.sqrt(jnp.arange(3, dtype=t.dtype) / 2)
    pattern = jnp.sin(jnp.square(jnp.arange(1, len(y) + 1, dtype=y.real.dtype)))

    def nudged(nudge: jax.Array) -> jax.Array:
        factors = 1 + field_eps * nudge.astype(pattern.dtype) * pattern
        return field(y * factors.astype(y.dtype), t * (1 - jnp.finfo(t.dtype).eps * nudge))

    slopes = lax.map(nudged, nudges)
    slope, noise = slopes[0], jnp.abs(slopes[1:] - slopes[:1]).max(0) / _NUDGE
    return jnp.abs(slope), zero_unless(noise < jnp.inf, noise)


def measure(
    field: Field,
    accuracy: Accuracy,
    y: jax.Array,
    t: jax.Array,
    peak: jax.Array,
) -> Sizes:
    """Returns the sizes at `(y, t)` of entries that have been as large as `peak`."""
    slope, noise = slope_and_noise(field, y, t, accuracy.options.field_eps)
    parts = jnp.maximum(peak, jnp.abs(y)), slope, noise
    return Sizes(*(_pooled(accuracy, x) for x in parts))


def after(earlier: Sizes, later: Sizes) -> Sizes:
    """Returns `later`, but keeps the earlier noise of a slope that is only rounding error.

    A single measurement may miss that noise.
    """
    is_noise = jnp.maximum(earlier.slope, later.slope) <= 4 * _NUDGE * earlier.noise
    return later._replace(noise=jnp.maximum(later.noise, zero_unless(is_noise, earlier.noise)))


def atols(
    accuracy: Accuracy,
    sizes: Sizes,
    length: jax.Array,
    has_failed: jax.Array,
    least_size: jax.Array,
) -> jax.Array:
    """Returns each entry's `atol` for an interval of `length`. An unknown size is taken as 1.

    If the solver `has_failed` on a piece, the cap of 1 no longer applies to the rounding error of
    the slopes or to the sizes of cotangents.
    """
    given, length = accuracy.options.atols(sizes.peak.shape), length.astype(sizes.peak.dtype)
    change = sizes.slope * jnp.where(_flags(accuracy, Sizing.LEAF), length, _SHORT * length)
    size = jnp.where(sizes.unknown, 1, jnp.maximum(sizes.peak, change))
    unlimited = has_failed & _flags(accuracy, Sizing.LEAF, Sizing.COTANGENT)
    size = jnp.where(unlimited, size, jnp.minimum(size, 1))
    size *= jnp.where(_flags(accuracy, Sizing.ENTRY) & ~sizes.unknown, _DEPTH, 1).astype(size.dtype)
    size = jnp.maximum(size, least_size)
    noise = _SHORT * length * sizes.noise
    # Where terms cancel, a perturbation of any size changes the slope by just one rounding error.
    noise = jnp.where(has_failed & (sizes.slope <= 4 * _NUDGE * sizes.noise), _NUDGE * noise, noise)
    noise = jnp.where(has_failed, noise, jnp.minimum(noise, given))
    return jnp.where(_flags(accuracy, Sizing.GIVEN), given, jnp.maximum(given * size, noise))


def check(
    accuracy: Accuracy, used: jax.Array, justified: jax.Array, least: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Returns whether the tolerances `used` were too loose, and the tolerances to try instead.

    `justified` are the tolerances for the sizes that the entries reached, and `least` is each
    entry's smallest output.
    """
    relative = accuracy.options.atols(used.shape) * zero_unless(least < jnp.inf, least)
    tiny = float(jnp.finfo(used.dtype).tiny)
    bound = jnp.maximum(jnp.maximum(justified, relative), tiny**0.7)
    return (used > _SLACK * bound).any(), jnp.minimum(used, bound)


def representable(atol: jax.Array, rtol: float, y: jax.Array, change: jax.Array) -> jax.Array:
    """Raises `atol` where `y / atol` or `(change / atol) ** 2` would overflow.

    Solvers compute the second quantity to choose their first step.
    """
    tiny, size = float(jnp.finfo(y.dtype).tiny), jnp.abs(y)
    floor = jnp.where(size == 0, tiny**0.7, jnp.maximum(tiny**0.9 * size, tiny))
    steep = tiny**0.35 * change
    return jnp.maximum(jnp.maximum(atol, floor), zero_unless(rtol * size < steep, steep))


def _flags(accuracy: Accuracy, *kinds: Sizing) -> jax.Array:
    """Returns which entries are sized in one of these ways."""
    flags = [kind in kinds for kind in accuracy.sizing]
    if len(set(flags)) == 1:
        return jnp.asarray(flags[0])
    return jnp.concatenate(list(map(jnp.full, accuracy.options.leaf_sizes, flags)))


def _pooled(accuracy: Accuracy, x: jax.Array) -> jax.Array:
    """Returns `x`, with each leaf that has a single size filled with its largest entry."""
    if Sizing.LEAF not in accuracy.sizing:
        return x
    leaves = jnp.split(x, list(itertools.accumulate(accuracy.options.leaf_sizes))[:-1])
    return jnp.concatenate(
        [
            jnp.full_like(leaf, leaf.max(initial=0)) if kind == Sizing.LEAF else leaf
            for kind, leaf in zip(accuracy.sizing, leaves, strict=True)
        ]
    )
