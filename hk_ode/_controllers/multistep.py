"""Step sizes for the Adams method, whose steps are short and build on those before."""

import jax
import jax.numpy as jnp

from .adaptive import Adaptive, StepSizes
from .base import Position


class AdaptiveMultistep(Adaptive):
    max_factor = 2  # The predictor reaches no further than its slopes can tell.
    # A step takes one sample of the field, and is stable over a third of a time scale.
    least_steps, time_scales = 40, 1

    def order_after(self, steps: jax.Array | int) -> jax.Array:
        return jnp.minimum(steps + 2, self.order).astype(self.span.dtype)

    def propose(self, state: StepSizes, start: Position, goal: Position) -> Position:
        """Leaves no sliver before a `goal` within the solve.

        A long step follows there, whose cotangent would magnify the sliver's error.
        """
        end = super().propose(state, start, goal).t
        sliver = (end < goal.t) & (4 * (goal.t - end) < end - start.t)
        halfway = goal._replace(t=jnp.where(sliver, (start.t + goal.t) / 2, goal.t))
        return super().propose(state, start, halfway)
