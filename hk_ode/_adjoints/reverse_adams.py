"""The backward pass of the Adams method, whose steps also depend on the slopes before them."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from .._jax.arrays import buffer_of, select, zero_unless
from .._loop.state import Step
from .._methods.adams import pull_back_past
from .._methods.base import Segment
from .reverse_steps import Cotangents, ReverseSteps


class _Later(NamedTuple):
    """The step that a lane last went back over."""

    predictor_bar: jax.Array
    h: jax.Array
    was_first: jax.Array


class ReverseAdams(ReverseSteps):
    """The slope at the start belongs to no step. It gets a round of its own after the first step's,
    as the new slope of an empty step, so that the field's derivative is compiled only once.
    """

    def zero_cotangents(self, y_bar: jax.Array, end_bar: jax.Array | None) -> Cotangents:
        zero = jnp.zeros_like(self.loop.times[:, 0])
        later = _Later(buffer_of(y_bar, self.loop.method.stages - 1), zero, zero.astype(bool))
        return super().zero_cotangents(y_bar, end_bar)._replace(past=later)

    def _goes_on(self, bars: Cotangents, steps_left: jax.Array) -> jax.Array:
        return steps_left | bars.past.was_first.any()

    def _over_method(
        self, step: Step, segment: Segment, bars: Cotangents, bar: Segment
    ) -> tuple[Segment, Cotangents]:
        needed, later = self._needs(step), bars.past
        k_bar = zero_unless(needed, pull_back_past(segment, later.predictor_bar, later.h))
        first_bar = zero_unless(later.was_first, later.predictor_bar[:, :1])
        k_bar += jnp.pad(first_bar, [(0, 0), (k_bar.shape[1] - 1, 0), (0, 0)])
        bar = bar._replace(k=k_bar if bar.k is None else k_bar + bar.k)
        working = needed | later.was_first
        bar, invariants_bar = self._over_stages(working, segment, bars, bar, True, lambda _, t: t)
        this = _Later(bar.k[:, :-1], segment.h, step.start.steps == 0)
        return bar, bars._replace(
            y=select(working, bar.y, bars.y),
            invariants=invariants_bar,
            past=select(needed, this, later._replace(was_first=jnp.zeros_like(needed))),
        )
