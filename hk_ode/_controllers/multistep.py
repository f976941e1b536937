"""Step sizes for the Adams method, whose steps are short and build on those before."""

import jax
import jax.numpy as jnp

from .._jax.arrays import column
from .adaptive import Adaptive, StepSizes
from .base import Attempt, Decision, Position
from .sensitivity import tightening


class AdaptiveMultistep(Adaptive):
    max_factor = 2  # The predictor reaches no further than its slopes can tell.
    # A step takes one sample of the field, and is stable over a third of a time scale.
    least_steps, time_scales = 40, 1

    def order_after(self, steps: jax.Array | int) -> jax.Array:
        return jnp.minimum(steps + 2, self.order).astype(self.span.dtype)

    def adapt_step_size(self, state: StepSizes, attempt: Attempt) -> Decision:
        """In a long solve the solution's tolerance shrinks too, and not just the gradient's."""
        error, size = attempt.result.error, self.options.size
        assert error is not None
        factor = column(tightening(attempt.start.steps.astype(self.span.dtype)), error)
        error = jnp.where(jnp.arange(error.shape[1])[None] < size, factor * error, error)
        result = attempt.result._replace(error=error)
        return super().adapt_step_size(state, attempt._replace(result=result))

    def propose(self, state: StepSizes, start: Position, goal: Position) -> Position:
        """Leaves no sliver before a `goal` within the solve.

        A long step follows there, whose cotangent would magnify the sliver's error.
        """
        end = super().propose(state, start, goal).t
        sliver = (end < goal.t) & (4 * (goal.t - end) < end - start.t)
        halfway = goal._replace(t=jnp.where(sliver, (start.t + goal.t) / 2, goal.t))
        return super().propose(state, start, halfway)
