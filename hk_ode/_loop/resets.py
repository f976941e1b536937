"""The differentiable parts of a reset: when it happens, and what it makes of the state.

The loop and its adjoint both call these, so forward and reverse mode agree.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from .._jax.arrays import select
from .._methods.base import Segment
from .._tracing.functions import Arrays
from .problem import Problem

NO_RESET = -1  # Any other cause is the number of an event, or their count for a jump.


class Reset(NamedTuple):
    """How a step of a hybrid solve ended. The tape holds one with each step."""

    h: jax.Array  # The step's whole length, of which an event leaves a part unused.
    share: jax.Array  # That length over the distance to the horizon.
    cause: jax.Array
    at_root: jax.Array  # False for an event that was due, but whose condition is no longer 0.
    y: jax.Array  # The state before the update.


class ResetFunctions(NamedTuple):
    problem: Problem
    invariants: Arrays

    @property
    def updates(self) -> dict[int, str]:
        """The name of the update for each cause that has one."""
        names = [*(f"update_{j}" for j in range(self.problem.num_events)), "jump"]
        return {cause: name for cause, name in enumerate(names) if name in self.problem.functions}

    def call(self, name: str, *args: jax.Array) -> jax.Array:
        return self.problem.lanes.call(self.problem.functions, name, self.invariants, *args)

    def clock(self, t: jax.Array, jumps: jax.Array | None) -> jax.Array:
        """The time that the field takes, after so many jumps."""
        return t if jumps is None else self.call("clock", t, jumps)

    def horizon(self, stop: jax.Array, jumps: jax.Array | None) -> tuple[jax.Array, jax.Array]:
        """The earlier of `stop` and the next jump, and whether that is the jump."""
        if jumps is None:
            return stop, jnp.zeros_like(stop, bool)
        jump = self.call("jump_time", jumps)
        return jnp.where(jump <= stop, jump, stop), jump <= stop

    def conditions(self, y: jax.Array, t: jax.Array) -> jax.Array:
        events = range(self.problem.num_events)
        return jnp.stack([self.call(f"condition_{j}", y, t) for j in events], 1)

    def interpolate(self, segment: Segment, t: jax.Array) -> jax.Array:
        return self.problem.method.interpolate(segment, t[:, None])[:, 0]

    def event_time(
        self, event: jax.Array, at_root: jax.Array, segment: Segment, t: jax.Array
    ) -> jax.Array:
        """`t`, with the derivatives of the root of each lane's `event`, or of the step's start."""
        time = segment.t
        for j in range(self.problem.num_events):
            wanted = at_root & (event == j)
            time = jnp.where(wanted, self._root(f"condition_{j}", wanted, segment, t), time)
        return time

    def update(self, name: str, wanted: jax.Array, y: jax.Array, when: jax.Array) -> jax.Array:
        """`y`, updated in the `wanted` lanes. `when` is an event's time or a jump's number."""
        functions, fill_in = self._of_lanes(wanted)
        return select(wanted, functions.call(name, fill_in(y), fill_in(when)), y)

    def _root(self, name: str, wanted: jax.Array, segment: Segment, t: jax.Array) -> jax.Array:
        functions, fill_in = self._of_lanes(wanted)
        # Where no lane is wanted there is none to mimic, so nothing may get a cotangent.
        invariants, segment = jax.tree.map(
            lambda x: jnp.where(wanted.any(), x, lax.stop_gradient(x)) if _is_inexact(x) else x,
            (functions.invariants, jax.tree.map(fill_in, segment)),
        )

        def condition(t: jax.Array) -> jax.Array:
            y = self.interpolate(segment, t)
            return self._replace(invariants=invariants).call(name, y, t)

        def divide(linear: Callable[[jax.Array], jax.Array], x: jax.Array) -> jax.Array:
            return x / linear(jnp.ones_like(x))

        return lax.custom_root(condition, fill_in(lax.stop_gradient(t)), lambda _, t: t, divide)

    def _of_lanes(self, wanted: jax.Array) -> tuple["ResetFunctions", Callable[..., jax.Array]]:
        """These functions, and a map for their arguments, with which all lanes mimic wanted ones.

        The others may have no finite value here, as on the padding of a series. Their cotangent
        is 0, but 0 * NaN would reach shared parameters.
        """
        lanes = self.problem.lanes.over_invariants(self.problem.functions, 0)
        filled = tuple(lanes.fill_in_const(wanted, i, x) for i, x in enumerate(self.invariants))
        return self._replace(invariants=filled), lambda x: lanes.fill_in(wanted, x)


def _is_inexact(x: jax.Array) -> bool:
    return jnp.issubdtype(x.dtype, jnp.inexact)
