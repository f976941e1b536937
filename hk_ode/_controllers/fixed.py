"""Equal steps between output times, with no error control."""

from typing import Any

import jax
import jax.numpy as jnp

from .._jax.arrays import count_up_to
from .._jax.trees import Mask
from .._solution import Status
from .base import RUNNING, Attempt, Controller, Decision, Position


class FixedSteps(Controller):
    """Takes `steps` steps from each output time to the next.

    It goes by the count of steps and leaves `Position.t` at 0, since a sum of step sizes would
    miss the output times by rounding. In a hybrid solve, jumps and events part the way as output
    times do.
    """

    def __init__(self, times: jax.Array, perturbed: Mask | None, *, steps: int):
        super().__init__(times, perturbed)
        self.steps, self.num_steps = steps, steps * (times.shape[1] - 1)

    def final_position(self) -> Position:
        lanes, count = self.times.shape
        outputs = jnp.full(lanes, count, jnp.int32)
        return Position(jnp.zeros(lanes, self.times.dtype), outputs, (outputs - 1) * self.steps)

    def is_before(self, position: Position, goal: Position) -> jax.Array:
        return position.steps < goal.steps

    def propose(self, state: Any, start: Position, goal: Position) -> Position:
        steps = start.steps + 1
        return Position(start.t, 1 + steps // self.steps, steps)

    def interval(
        self, times: jax.Array, start: Position, end: Position
    ) -> tuple[jax.Array, jax.Array]:
        around = jnp.minimum(start.outputs, times.shape[1] - 1)[:, None] + jnp.array(
            [[-1, 0]], jnp.int32
        )
        previous, following = jnp.take_along_axis(times, around, 1).T
        h = (following - previous) / self.steps
        return previous + (start.steps % self.steps).astype(h.dtype) * h, h

    def horizon(self, times: jax.Array, t: jax.Array) -> jax.Array:
        last = times.shape[1] - 1
        index = jnp.minimum(count_up_to(self.times, jax.lax.stop_gradient(t)), last)
        following = jnp.take_along_axis(times, index[:, None], 1)[:, 0]
        return jnp.where(following < times[:, last], following, times[:, last])

    def end_of_step(
        self, state: Any, t: jax.Array, horizon: jax.Array, taken: jax.Array
    ) -> jax.Array:
        left = (self.steps - taken).astype(t.dtype)
        return jnp.where(left > 1, t + (horizon - t) / left, horizon)

    def adapt_step_size(self, state: Any, attempt: Attempt) -> Decision:
        finite = jnp.isfinite(attempt.result.y).all(1)
        return Decision(finite, state, jnp.where(finite, RUNNING, Status.NON_FINITE))
