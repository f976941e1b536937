"""Keeps a differentiated solve from stepping over a steep part of the field.

If a step passes over the transition of `tanh(v / 1e-6)`, none of its stages sees the large
derivative there, so gradient control finds no error. But the slope of the state jumps within that
step. If the slope jumps by a fraction of its size, the gradient loses a term of about that relative
size. So such a step is rejected, and the controller bisects it as it does at a kink, until the
steps resolve the transition. If the time is too coarse for that, the solve fails.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from .._inputs.options import Options
from .._jax.arrays import column, zero_unless
from .._methods.base import Implicit, Traits
from .._switches.steepness import max_jump
from .noise import Change
from .sizes import History, Sizes

# The solver first meets a jump in a step that it changes by at least this many tolerances. The
# slope of a stiff entry also changes abruptly, but as if the entry had moved by a few tolerances.
_NOTICEABLE = 16.0
_GROSS_ERROR = 32.0  # In tolerances. The rounding of the time causes less error in the tangent.
_SMOOTH_WEIGHT = 1 / 16  # Error estimates fail on a smooth change that takes only a few floats.
_ROUNDINGS = 1024.0  # A change of this many rounding errors of the largest slope may be noise.
_LONG_STEP = 4096  # In floats of the time. No transition that the time cannot resolve is this long.


class Steepness(NamedTuple):
    """What the attempts so far have shown about each entry's slope."""

    size: jax.Array  # Its peak, or the entry's magnitude divided by the span if that is larger.
    rate: jax.Array  # How fast it changed in the last step.
    suspect_until: jax.Array  # The end of the last attempt in which it jumped noticeably.
    # Its largest jump between two adjacent floats of the time, since the last long step
    # and before that step.
    recent: jax.Array
    earlier: jax.Array
    # 1 after the first long step since the start or a reset. A state that begins in a steep part,
    # as friction does from rest, does not cross it.
    under_way: jax.Array

    def gross_error(self, error: jax.Array) -> jax.Array:
        """Returns the tangent's `error` relative to the bound that holds for very short steps."""
        return jnp.where(self.under_way[:, 0] > 0, error / _GROSS_ERROR, 0)

    def after_reset(self) -> "Steepness":
        """Forgets a rapid change that ends in the reset, as the spike of a neuron does."""
        zero = jnp.zeros_like(self.recent)
        return self._replace(recent=zero, under_way=zero)


class SteepParts:
    def __init__(self, options: Options, method: Traits):
        self._eps, self._max_jump = options.field_eps, max_jump(options)
        self._sizes = Sizes(options, method)

    def assess(
        self,
        own: Steepness,
        change: Change,
        tolerance: jax.Array,
        tangent_error: jax.Array,
        history: History | None,
        implicit: Implicit | None,
        t: jax.Array,
        span: jax.Array,
    ) -> tuple[jax.Array, Steepness, Steepness]:
        """Returns each slope's jump over its limit, and `own` on acceptance and on rejection.

        `tangent_error` is in tolerances. `t`, the start of the attempt, and `span` are columns.
        """
        size = jnp.maximum(jnp.maximum(own.size, change.speed), change.magnitude / span)
        terms = size if history is None else jnp.maximum(size, history.noise.terms)
        spacing, stiffness = jnp.spacing(t), jnp.zeros_like(t)
        if implicit is not None:
            stiffness = column(zero_unless(implicit.taken, implicit.fastest_rate), t)
        noise = _ROUNDINGS * self._eps * terms.max(1, keepdims=True)
        noise += _NOTICEABLE * stiffness * tolerance
        # A stage within the steep part can cancel the state's error, but it upsets the tangent.
        is_long, upset = change.h > _LONG_STEP * spacing, tangent_error > _GROSS_ERROR
        rough = self._sizes.is_rough(change) | ~is_long & upset
        certain = jnp.where(own.under_way > 0, jnp.fmax(change.slope_change - noise, 0), 0)
        abrupt = jnp.where(rough, certain, 0)
        noticeable = change.h * abrupt > _NOTICEABLE * tolerance
        until = jnp.where(noticeable, t + change.h, own.suspect_until)
        abrupt = jnp.where((t < until) | ~is_long, abrupt, 0)

        # Rounding of the time makes a short step look rough, but then its slope follows a trend.
        jump = abrupt - 2 * change.h * own.rate
        rate = jnp.fmax(change.slope_change / change.h, 0)
        # If even the tangent's error was unavoidable, the trend itself is too steep.
        unresolved = jnp.where(upset & (abrupt > 0), jnp.maximum(rate, own.rate), jump / change.h)
        unresolved = jnp.maximum(unresolved, _SMOOTH_WEIGHT * certain / change.h)
        recent = jnp.fmax(own.recent, unresolved * spacing)
        # A state that stays in the steep part, as a depleted substrate does in `s / (s + 1e-6)`, is
        # stiff there. That removes the same part of its derivative as the missing term would.
        missed = is_long & (recent > _NOTICEABLE * stiffness * spacing * size)
        earlier = jnp.where(missed, jnp.maximum(own.earlier, recent), own.earlier)
        under_way = jnp.where(is_long, 1, own.under_way)
        return (
            jnp.where(jump > 0, jump / (self._max_jump * size), 0),
            Steepness(size, rate, until, jnp.where(is_long, 0, recent), earlier, under_way),
            own._replace(suspect_until=until),
        )

    def were_missed(self, own: Steepness, finished: jax.Array) -> jax.Array:
        """Whether each lane has stepped over a jump that spoils its gradient.

        This is judged at the end, since a slope that starts to grow at a kink has no size yet. As
        at a kink, the error is about a quarter of the jump.
        """
        recent = zero_unless(finished, own.recent)  # Otherwise it is part of another failure.
        return (jnp.maximum(recent, own.earlier) / 4 > self._max_jump * own.size).any(1)
