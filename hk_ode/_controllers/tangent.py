"""The tolerance of the directional derivative that gradient control carries beside the state.

Let `E` be a step's error in the Jacobian of the state with respect to the inputs. The error of the
derivative along a random direction `d` is `E d`, and that of a gradient is `w E` for the loss's
cotangent `w`. If the entries of `d` and `w` have unit size and independent signs, the expected
squared norm of both is the sum of the squares in `E`. So the root mean square error of the
derivative stands for that of the gradient, and it must meet the tolerance.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from .._inputs.options import Options
from .._methods.base import Tangent, Traits
from . import kinks
from .noise import Change, Noise
from .sizes import History, Sizes

# The mean would hide one hard entry among many. But the worst entry of a random direction is less
# informative, so it may exceed the tolerance by these factors.
_ABSOLUTE_SLACK, _RELATIVE_SLACK = 3.0, (1 / 16, 32.0)
_LARGE_STATE = 12.0  # In units of atol / rtol.
_VISIBLE_ERROR = 1 / 8  # In tolerances. With this much error, a state shows the field's features.
_HALF_EPS = 2.0**-10  # That of float16 and TF32.

# An oscillation that the steps do not resolve at all shows in the error estimate only in proportion
# to the error coefficients. If the largest coefficient is below this value, as Dopri5's is, they
# are scaled up.
_MIN_ERROR_WEIGHT = 0.125


class TangentHistory(NamedTuple):
    savings: jax.Array | None  # With kinks, the squared tolerances that each entry has not used.
    noise: Noise | None  # Under the default `atol`.


class TangentError(NamedTuple):
    """The error of a step in tolerances, and the history that follows from either decision."""

    mean: jax.Array  # The root mean square.
    # Under "tangent", each entry's error, allowing for its slack. With kinks, "kink" holds only the
    # entries whose slope has jumped.
    entries: dict[str, jax.Array]
    accepted: TangentHistory
    rejected: TangentHistory


def tangent_rtol(options: Options) -> float:
    """Returns the `rtol` of the derivative, which is never below what rounding allows."""
    return max(options.rtol, 8 * float(jnp.finfo(options.dtype).eps))


class TangentTolerance:
    def __init__(self, options: Options, method: Traits):
        self._options, self._rtol = options, tangent_rtol(options)
        self._min_rtol = tangent_rtol(options._replace(rtol=0))
        self._gain = max(1.0, _MIN_ERROR_WEIGHT / method.error_weight)
        self._method, self._sizes = method, Sizes(options, method)

    def error(
        self,
        tangent: Tangent,
        solution: Change,
        history: History | None,
        own: TangentHistory,
        tightening: jax.Array,
        span: jax.Array,
    ) -> TangentError:
        """Measures the error of the derivative in a step.

        Args:
            tangent: how the derivative changed in the step.
            solution: how the state changed in the step.
            history: the history of the state, under the default `atol`.
            own: the history of the derivative.
            tightening: the divisor of the tolerance, as a column.
            span: the length of the solve, as a column.
        """
        options, y, strictness = self._options, solution.magnitude, self._gain * tightening
        change = Change.of(solution.step, tangent.ends, tangent.slopes, tangent.error)
        # Once the derivative has overflowed, so will the gradient, and shorter steps cannot help.
        error = jnp.where(jnp.isfinite(change.start), change.error, 0)
        v = jnp.where(jnp.isfinite(change.magnitude), change.magnitude, 0)
        atol = options.atols(v.shape)
        floor = atol + tangent.rounding * y
        if history is not None:
            unit = jnp.fmax(tangent.unit, jnp.minimum(self._sizes.size(change), 1))
            unit = jnp.maximum(unit, history.min_size(tangent.unit))
            floor = atol * unit + tangent.rounding * y
        # The noise of a 16-bit field is so large that allowing for it would excuse unstable steps.
        if history is not None and own.noise is not None and options.field_eps < _HALF_EPS:
            # A jump at a kink looks like noise, so the state must make noise plausible as well.
            leaps = self._sizes.is_rough(solution) & history.noise.leaps(solution)
            terms = jnp.where(leaps | (history.noise.bound > 0), jnp.inf, history.peak)
            ceiling = options.field_eps * jnp.minimum(terms, tangent.unit.max(1, keepdims=True))
            # The terms that the derivative's slope sums at the start magnify the state's rounding.
            measured = own.noise._replace(top_speed=jnp.zeros_like(v))
            ceiling += change.h * measured.max_error_rate(
                self._method.error_weight, options.field_eps
            )
            strict = (floor + self._rtol * v) / strictness
            allowance, noise = self._sizes.noise_allowance(own.noise, change, strict, ceiling)
            error, own = jnp.maximum(error - allowance, 0), own._replace(noise=noise)

        # A large `y` makes `v` large, which would hide a small term, so `v` then gets less slack.
        slack = jnp.clip((_LARGE_STATE * atol / (self._rtol * y)) ** 2, *_RELATIVE_SLACK)
        rtol = jnp.maximum(slack * self._rtol, self._min_rtol)
        tolerance = floor + self._rtol * v
        each = strictness * error / tolerance
        worst = strictness * error / (_ABSOLUTE_SLACK * floor + rtol * v)
        at_kink, accepted = {}, own
        if own.savings is not None:
            rough, change = self._sizes.is_rough(change), change._replace(error=error)
            bound = kinks.error_at_kink(self._method, change, rough, span, options.field_eps)
            # Errors at kinks do not add up as smooth ones do, so `strictness` does not apply.
            each = jnp.where(rough, 0, each)
            worst = jnp.maximum(jnp.where(rough, 0, worst), bound / tolerance)
            allowed, savings = kinks.spend(own.savings, jnp.maximum(each, worst))
            each, worst, accepted = each / allowed, worst / allowed, own._replace(savings=savings)
            at_kink = {"kink": jnp.where(rough, worst, 0)}
        return TangentError(options.norm(each, "rms"), {"tangent": worst, **at_kink}, accepted, own)

    def fraction_in_training(self, state_error: jax.Array) -> jax.Array:
        """Returns the fraction of its loose tolerance that the derivative may use in training.

        In a trained field, the errors of the state and of the derivative come from the same
        features, so the state's tight tolerance serves both. But a field that is nearly 0, as it
        may be at initialisation, shows its features only in the derivative. So the derivative's
        tolerance shrinks in proportion to a small `state_error`, down to that of the state.
        """
        return jnp.clip(state_error / _VISIBLE_ERROR, self._options.rms_factor, 1)
