"""Sliding motion, which occurs when the fields on both sides of a switch point towards it.

The state follows the convex combination of the two fields that is tangent to the switch (Filippov,
Differential Equations with Discontinuous Righthand Sides, 1988). On several switches at once, the
combination is unique if their jumps are additive, as those of independent friction forces are.
Otherwise the derivative is NaN and the solve fails.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .._jax.arrays import nan_where
from .levels import HeldField

MAX_SLIDING = 16  # The maximum number of switches that one lane can slide along at once.


class Motion(NamedTuple):
    slope: jax.Array
    weights: jax.Array  # The weight of each searched switch's upper level, in [0, 1] while sliding.


def is_sliding(levels: jax.Array) -> jax.Array:
    return levels != jnp.floor(levels)


def lower_levels(field: HeldField, levels: jax.Array) -> jax.Array:
    return jnp.where(is_sliding(levels), field.neighbours(levels)[0], levels)


def slide(
    field: HeldField, y: jax.Array, time: jax.Array, levels: jax.Array, direction: jax.Array
) -> Motion:
    """Computes the sliding motion at `y`. `direction` is the rate of change of `time`, 1 or -1."""
    count, sliding = min(field.searched, MAX_SLIDING), is_sliding(levels)
    low, high = lower_levels(field, levels), field.neighbours(levels)[1]
    # Row j marks the j-th switch that slides, if there is one.
    ranks = jnp.cumsum(sliding, dtype=jnp.int32)[None]
    marks = sliding[None] & (ranks == np.arange(1, count + 1, dtype=np.int32)[:, None])
    raised = jnp.concatenate([jnp.zeros_like(marks[:1]), marks, sliding[None]][: 2 + (count > 1)])

    def slope_and_rates(raised: jax.Array) -> tuple[jax.Array, jax.Array]:
        slope = field.slope(y, time, jnp.where(raised, high, low), effects=False)
        _, rates = jax.jvp(partial(field.arguments, levels=low), (y, time), (slope, direction))
        return slope, jnp.where(marks, rates[None], 0).sum(1)

    slopes, rates = jax.vmap(slope_and_rates)(raised)
    jumps, matrix = slopes[1 : count + 1] - slopes[:1], (rates[1 : count + 1] - rates[:1]).T
    # The shift keeps the weights finite where a switch has lost its effect on its own argument.
    precision = jnp.finfo(rates.dtype)
    shift = precision.eps * jnp.abs(rates[0]) + precision.tiny**0.4
    matrix -= jnp.diag(jnp.where(marks.any(1), jax.lax.stop_gradient(shift), 1))
    weights = -rates[0] / matrix[0] if count == 1 else jnp.linalg.solve(matrix, -rates[0])

    slope = slopes[0] + (weights.astype(y.dtype)[:, None] * jumps).sum(0)
    # Where an argument is locally constant, as in a saturated clip, the weights are undetermined.
    is_flat = (rates[0] == 0) & (jnp.diag(rates[1 : count + 1]) == 0) & (jumps != 0).any(1)
    slope = nan_where((is_flat & marks.any(1)).any(), slope)
    if count > 1:
        sizes = jnp.abs(slopes).max(0), jnp.abs(slopes[-1] - slopes[0] - jumps.sum(0))
        largest, excess = jax.lax.stop_gradient(sizes)
        interacts = (excess > 8 * count * jnp.finfo(y.dtype).eps * largest).any()
        slope = nan_where(interacts | (sliding.sum() > count), slope)
    return Motion(slope, jnp.where(marks, weights[:, None], 0).sum(0)[: field.searched])
