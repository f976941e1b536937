"""Equal steps between output times, with no error control."""

import jax
import jax.numpy as jnp

from .._jax.arrays import count_up_to, zero_unless
from .._methods.base import Traits
from .._solution import Status
from .base import RUNNING, Attempt, Controller, Decision, Position, Proposal


class FixedSteps(Controller):
    """Takes `steps` steps to each horizon. Its state counts the steps since the last horizon.

    In a `hybrid` solve, jumps and events divide the span as output times do, so the number of steps
    is not known in advance. In such a solve, only every `stride`-th output time is a horizon.
    """

    def __init__(
        self,
        times: jax.Array,
        differentiated: bool,
        method: Traits,
        *,
        steps: int,
        hybrid: bool,
        stride: int = 1,
    ):
        super().__init__(times, differentiated, method)
        self.stride = stride
        self.steps, self.num_steps = steps, None if hybrid else steps * (times.shape[1] - 1)

    def blank_state(self) -> jax.Array:
        return jnp.zeros_like(self.times[:, 0], jnp.int32)

    def horizon(self, times: jax.Array, position: Position) -> jax.Array:
        if self.num_steps:
            return _entry(times, position.outputs)
        passed = count_up_to(self.times[:, :: self.stride], jax.lax.stop_gradient(position.t))
        following = _entry(times, passed * self.stride)
        return jnp.where(following < times[:, -1], following, times[:, -1])

    def propose(
        self, state: jax.Array, start: Position, horizon: jax.Array, limit: jax.Array
    ) -> Proposal:
        left = (self.steps - state).astype(horizon.dtype)
        if not self.num_steps:
            end = jnp.where(left > 1, start.t + (horizon - start.t) / left, horizon)
            return Proposal.between(start.t, jnp.minimum(end, limit), horizon)
        # These steps stay equal even where the time is too coarse to tell their ends apart.
        previous = _entry(self.times, start.outputs - 1)
        h = (horizon - previous) / self.steps
        end = jnp.where(left > 1, previous + (state + 1).astype(h.dtype) * h, horizon)
        return Proposal(end, h, 1 / left, left == 1)

    def decide(self, state: jax.Array, attempt: Attempt) -> Decision:
        finite = jnp.isfinite(attempt.result.y).all(1)
        taken = zero_unless(~attempt.proposal.lands, state + 1)
        return Decision(finite, taken, jnp.where(finite, RUNNING, Status.NON_FINITE))

    def resume(
        self, before: jax.Array, after: jax.Array, step: Proposal, flight: jax.Array
    ) -> jax.Array:
        return jnp.zeros_like(after)


def _entry(times: jax.Array, index: jax.Array) -> jax.Array:
    """Returns each lane's time at `index`, or its last time if `index` is out of range."""
    return jnp.take_along_axis(times, index[:, None], 1, mode="clip")[:, 0]
