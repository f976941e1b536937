"""Gradient control at kinks, where the slope of the derivative jumps.

A step of size `h` over a jump `J` has an error of about `h J / 4`, whatever the method's order. So
only a very short step meets the tolerance, and the controller finds its place by bisection.

The sign of that error depends on where in the step the kink falls. The errors of different kinks
are therefore independent, and their squares add. Each step grants each entry one squared tolerance,
and the entry saves what it does not use for its next kink. After `n` steps the squares then sum to
at most `n`, so the errors sum to at most `n` tolerances, which is also the bound on a smooth field.
The exception is a step too short for the time to resolve, which is accepted whatever its error.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from .._methods.base import Traits
from .noise import Change

# The largest error of one step, in tolerances. Without a limit, a row of a batch would gain savings
# from the steps that the other rows need, and its error would grow with the size of the batch.
_MAX_ERROR = 12.0

# A kink that is too small to detect does little harm in a step of this fraction of the span.
_SHORT_STEP = 1 / 2048


def error_at_kink(
    method: Traits, change: Change, rough: jax.Array, span: jax.Array, eps: float
) -> jax.Array:
    """Returns the error that each entry would have if its error estimate came from a kink.

    Args:
        method: the traits of the method.
        change: how each entry of the derivative changed in the step.
        rough: whether an entry's error estimate is too large for a smooth solution.
        span: the length of the solve, as a column.
        eps: the relative rounding error of the field.
    """
    rounding = method.error_weight * eps * change.h * change.speed
    hidden = method.jump_ratio * jnp.maximum(change.error - rounding, 0)
    error = jnp.fmin(change.h * change.slope_change / 4, hidden)
    # A jump between stages with large weights causes more error than that quarter.
    error = jnp.maximum(error, method.weight / method.error_weight * change.error)
    return jnp.where(rough | (change.h > _SHORT_STEP * span), error, 0)


def spend(savings: jax.Array, error: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns the error that a step may have, in tolerances, and the savings after it."""
    left = jnp.fmax(savings + 1 - error**2, 0)  # The shortest step is accepted even with NaN.
    return jnp.sqrt(savings + 1), jnp.minimum(left, _MAX_ERROR**2 - 1)


class Bracket(NamedTuple):
    """The last step that was rejected because of a kink."""

    end: jax.Array
    across: jax.Array  # The step size that would cross this kink within the tolerance.

    def max_step(self, t: jax.Array) -> jax.Array:
        """Returns half of the distance that holds the kink, until a step can cross it.

        Past the kink, steps must grow gradually. A state within rounding error of a kink can fall
        on its other side in the backward pass, which would spoil the gradient of a long step.
        """
        return jnp.where(t < self.end, jnp.fmax((self.end - t) / 2, self.across), jnp.inf)
