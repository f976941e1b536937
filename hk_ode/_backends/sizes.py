"""Absolute tolerances that follow the size of each entry, so that units do not matter.

An entry's size is the largest value that it has had, or its change in a short time if that is
more. Sizes count only up to 1, so that no tolerance is looser than the same number taken as an
absolute one. No entry is asked for more than the rounding of its slope allows.
"""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .._adjoints.backsolve import Accuracy, Sizing
from .._jax.arrays import zero_unless

_NUDGE = 16  # In roundings. The field's response to so small a change shows its rounding error.
_SHORT = 1 / 256  # A short time, as a fraction of the stretch that the tolerances are for.
_SLACK = 16  # A tolerance that rested on a guess may prove so many times too loose.


class Sizes(NamedTuple):
    """What is known of each entry's magnitude at one time."""

    peak: jax.Array
    slope: jax.Array
    noise: jax.Array  # The rounding error of the slope.

    @property
    def unknown(self) -> jax.Array:
        """Which entries have rested at 0 so far."""
        return (self.peak == 0) & (self.slope == 0)


def measure(
    field: Callable[[jax.Array, jax.Array], jax.Array],
    accuracy: Accuracy,
    y: jax.Array,
    t: jax.Array,
    peak: jax.Array,
) -> Sizes:
    """The sizes at `(y, t)`, of entries that have been as large as `peak`."""
    nudge = _NUDGE * accuracy.options.field_eps
    pattern = jnp.sin(jnp.square(jnp.arange(1, len(y) + 1, dtype=peak.dtype)))
    nudged = y * (1 + nudge * pattern).astype(y.dtype), t * (1 - _NUDGE * jnp.finfo(t.dtype).eps)
    slopes = lax.map(lambda at: field(*at), jax.tree.map(lambda *x: jnp.stack(x), (y, t), nudged))
    noise = jnp.abs(slopes[1] - slopes[0]) / _NUDGE
    parts = jnp.maximum(peak, jnp.abs(y)), jnp.abs(slopes[0]), zero_unless(noise < jnp.inf, noise)
    return Sizes(*(_pooled(accuracy, x) for x in parts))


def atols(accuracy: Accuracy, sizes: Sizes, length: jax.Array, strained: jax.Array) -> jax.Array:
    """Each entry's `atol` for a stretch of `length`. An entry of unknown size is taken for 1.

    If the solver is `strained`, tolerances that it may be unable to meet can exceed those of size 1.
    """
    given, short = accuracy.options.atols(sizes.peak.shape), _short(sizes, length)
    summed, free = _flags(accuracy, Sizing.LEAF), _flags(accuracy, Sizing.LEAF, Sizing.COTANGENT)
    change = sizes.slope * jnp.where(summed, short / _SHORT, short)
    size = jnp.where(sizes.unknown, 1, jnp.maximum(sizes.peak, change))
    noise = sizes.noise * short
    tolerance = jnp.maximum(given * size, noise)
    most = jnp.where(strained & free, jnp.inf, jnp.maximum(given, zero_unless(strained, noise)))
    return jnp.where(_flags(accuracy, Sizing.GIVEN), given, jnp.minimum(tolerance, most))


def corrected(
    accuracy: Accuracy, used: jax.Array, start: Sizes, justified: jax.Array, end: Sizes
) -> tuple[jax.Array, jax.Array]:
    """Whether a tolerance that rested on a guess proved too loose, and the bounds to try next."""
    guessed = start.unknown | (used > accuracy.options.atols(used.shape))
    checked = guessed & ~end.unknown & ~_flags(accuracy, Sizing.GIVEN)
    too_loose = (checked & (used > _SLACK * justified)).any()
    return too_loose, jnp.where(checked, jnp.minimum(used, justified), used)


def representable(atol: jax.Array, rtol: float, y: jax.Array, change: jax.Array) -> jax.Array:
    """`atol`, raised where the ratio of `y` to it would overflow, or the square of `change` over
    it. Solvers compute the second to choose their first step."""
    tiny, size = float(jnp.finfo(y.dtype).tiny), jnp.abs(y)
    floor = jnp.where(size == 0, tiny**0.7, jnp.maximum(tiny**0.9 * size, tiny))
    steep = tiny**0.35 * change
    return jnp.maximum(jnp.maximum(atol, floor), zero_unless(rtol * size < steep, steep))


def _short(sizes: Sizes, length: jax.Array) -> jax.Array:
    return _SHORT * length.astype(sizes.peak.dtype)


def _flags(accuracy: Accuracy, *kinds: Sizing) -> jax.Array:
    """Which entries are sized in one of these ways."""
    pairs = zip(accuracy.sizing, accuracy.options.leaf_sizes, strict=True)
    return jnp.concatenate([jnp.full(size, kind in kinds) for kind, size in pairs])


def _pooled(accuracy: Accuracy, x: jax.Array) -> jax.Array:
    """`x`, with the largest entry throughout each leaf that has one size."""
    if Sizing.LEAF not in accuracy.sizing:
        return x
    leaves = jnp.split(x, np.array(list(itertools.accumulate(accuracy.options.leaf_sizes))[:-1]))
    return jnp.concatenate(
        [
            jnp.full_like(leaf, leaf.max(initial=0)) if kind == Sizing.LEAF else leaf
            for kind, leaf in zip(accuracy.sizing, leaves, strict=True)
        ]
    )
