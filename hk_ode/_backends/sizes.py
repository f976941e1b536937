"""Absolute tolerances that follow the size of each entry, so that units do not matter.

An entry's size is the largest value that it has had, or its change in a short time if that is
more. Sizes count only up to 1, so that no tolerance is looser than the same number taken as an
absolute one. No entry is asked for more than the rounding of its slope allows.

Where nothing is known, or the solver cannot meet these tolerances, it gets looser ones as a guess.
Its result counts only if the sizes that the entries then reach bear the guess out.
"""

import itertools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from .._adjoints.backsolve import Accuracy, Sizing
from .._jax.arrays import zero_unless
from .jax_call import Field

_NUDGE = 16  # In roundings. The field's response to so small a change shows its rounding error.
_SHORT = 1 / 256  # A short time, as a fraction of the stretch that the tolerances are for.
_DEPTH = 1e-4  # The fraction of its size down to which an entry is held to relative accuracy.
_SLACK = 16  # A guess may prove so many times too loose.


class Sizes(NamedTuple):
    """What is known of each entry's magnitude at one time."""

    peak: jax.Array
    slope: jax.Array
    noise: jax.Array  # The rounding error of the slope.

    @property
    def unknown(self) -> jax.Array:
        """Which entries have rested at 0 so far."""
        return (self.peak == 0) & (self.slope == 0)


def slope_and_noise(
    field: Field, y: jax.Array, t: jax.Array, field_eps: float
) -> tuple[jax.Array, jax.Array]:
    """The magnitudes of the slope at `(y, t)` and of its rounding error."""
    # Rounding errors are multiples of one unit, so a single nudge would often show none.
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
    """The sizes at `(y, t)`, of entries that have been as large as `peak`."""
    slope, noise = slope_and_noise(field, y, t, accuracy.options.field_eps)
    parts = jnp.maximum(peak, jnp.abs(y)), slope, noise
    return Sizes(*(_pooled(accuracy, x) for x in parts))


def after(earlier: Sizes, later: Sizes) -> Sizes:
    """`later`, but a slope that is only rounding keeps its error, which a measurement may miss."""
    drowned = jnp.maximum(earlier.slope, later.slope) <= 4 * _NUDGE * earlier.noise
    return later._replace(noise=jnp.maximum(later.noise, zero_unless(drowned, earlier.noise)))


def atols(
    accuracy: Accuracy, sizes: Sizes, length: jax.Array, strained: jax.Array, least_size: jax.Array
) -> jax.Array:
    """Each entry's `atol` for a stretch of `length`. An entry of unknown size is taken for 1.

    If the solver is `strained`, the limit of 1 gives way to the rounding of the slopes, and to the
    sizes of cotangents.
    """
    given, length = accuracy.options.atols(sizes.peak.shape), length.astype(sizes.peak.dtype)
    change = sizes.slope * jnp.where(_flags(accuracy, Sizing.LEAF), length, _SHORT * length)
    size = jnp.where(sizes.unknown, 1, jnp.maximum(sizes.peak, change))
    unlimited = strained & _flags(accuracy, Sizing.LEAF, Sizing.COTANGENT)
    size = jnp.where(unlimited, size, jnp.minimum(size, 1))
    size *= jnp.where(_flags(accuracy, Sizing.ENTRY) & ~sizes.unknown, _DEPTH, 1).astype(size.dtype)
    size = jnp.maximum(size, least_size)
    noise = _SHORT * length * sizes.noise
    # Where terms cancel, a nudge changes the slope by just one rounding, however far it goes.
    noise = jnp.where(strained & (sizes.slope <= 4 * _NUDGE * sizes.noise), _NUDGE * noise, noise)
    noise = jnp.where(strained, noise, jnp.minimum(noise, given))
    return jnp.where(_flags(accuracy, Sizing.GIVEN), given, jnp.maximum(given * size, noise))


def check(
    accuracy: Accuracy, used: jax.Array, justified: jax.Array, least: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Whether the tolerances `used` were too loose, and those to try in their place.

    `justified` are those for the sizes afterwards, and `least` is each entry's smallest output.
    """
    relative = accuracy.options.atols(used.shape) * zero_unless(least < jnp.inf, least)
    tiny = float(jnp.finfo(used.dtype).tiny)
    bound = jnp.maximum(jnp.maximum(justified, relative), tiny**0.7)
    return (used > _SLACK * bound).any(), jnp.minimum(used, bound)


def representable(atol: jax.Array, rtol: float, y: jax.Array, change: jax.Array) -> jax.Array:
    """`atol`, raised where the ratio of `y` to it would overflow, or the square of `change` over
    it. Solvers compute the second to choose their first step."""
    tiny, size = float(jnp.finfo(y.dtype).tiny), jnp.abs(y)
    floor = jnp.where(size == 0, tiny**0.7, jnp.maximum(tiny**0.9 * size, tiny))
    steep = tiny**0.35 * change
    return jnp.maximum(jnp.maximum(atol, floor), zero_unless(rtol * size < steep, steep))


def _flags(accuracy: Accuracy, *kinds: Sizing) -> jax.Array:
    """Which entries are sized in one of these ways."""
    flags = [kind in kinds for kind in accuracy.sizing]
    if len(set(flags)) == 1:
        return jnp.asarray(flags[0])
    return jnp.concatenate(list(map(jnp.full, accuracy.options.leaf_sizes, flags)))


def _pooled(accuracy: Accuracy, x: jax.Array) -> jax.Array:
    """`x`, with the largest entry throughout each leaf that has one size."""
    if Sizing.LEAF not in accuracy.sizing:
        return x
    leaves = jnp.split(x, list(itertools.accumulate(accuracy.options.leaf_sizes))[:-1])
    return jnp.concatenate(
        [
            jnp.full_like(leaf, leaf.max(initial=0)) if kind == Sizing.LEAF else leaf
            for kind, leaf in zip(accuracy.sizing, leaves, strict=True)
        ]
    )
