"""The differentiable parts of a reset: when it happens, and how it changes the state.

The loop and its adjoint both call these, so forward and reverse mode agree.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from .._controllers.base import Position
from .._jax.arrays import select, with_value
from .._jax.cpu import computed_once
from .._methods.base import Field, Interpolant, MassField
from .._tracing.functions import Arrays
from .problem import Problem

T = TypeVar("T")

# The causes of a reset. The cause of an event is its index. The other causes below are offsets from
# the number of events.
NO_RESET = -1
JUMP, TIMED_SWITCH, SEARCHED_SWITCH = range(3)  # The `Change` of levels is added to the last.


class Reset(NamedTuple):
    """How a step of a hybrid solve ended. The tape holds one with each step."""

    cause: jax.Array
    # False if the time is not a root, as for a due event whose condition is no longer 0.
    at_root: jax.Array
    y: jax.Array  # The state before the update.
    follows_reset: jax.Array  # Whether the previous step ended with a reset.
    slot: Any = None  # The index at which the event's time is recorded, or -1.


class ResetFunctions(NamedTuple):
    problem: Problem
    invariants: Arrays

    def one_hot(self, cause: jax.Array) -> jax.Array:
        """Returns, for each lane and event, whether that event is the cause."""
        return cause[:, None] == jnp.arange(self.problem.num_events, dtype=jnp.int32)[None]

    def call(self, name: str, *args: jax.Array) -> jax.Array:
        return self.problem.lanes.call(self.problem.functions, name, self.invariants, *args)

    def clocked(self, field: Field, jumps: jax.Array | None) -> Field:
        """Returns `field` as a function of the solver's time, after the given number of `jumps`."""
        return field if jumps is None else lambda y, t: field(y, self.call("clock", t, jumps))

    def with_mass(self, field: Field, t: jax.Array) -> Field:
        """Attaches the solve's mass matrix, if any, to `field`. `t` only supplies the lane axis."""
        if "mass" not in self.problem.functions:
            return field
        return MassField(field, self.call("mass", t))  # type: ignore[return-value]

    def horizon(self, stop: jax.Array, position: Position, y: jax.Array) -> jax.Array:
        """Returns the earliest of `stop`, the next timed switch and the next jump.

        The jump is chosen in a tie.
        """
        if self.problem.has_timed_switches:
            switch = self.switch_time(position, y)
            stop = jnp.where(switch <= stop, switch, stop)
        if position.jumps is None:
            return stop
        jump = self.call("jump_time", position.jumps)
        return jnp.where(jump <= stop, jump, stop)

    def switch_time(self, position: Position, y: jax.Array) -> jax.Array:
        """Returns the time of the next timed switch, which rounding must not put in the past."""
        time = computed_once(self.call("switch_time", lax.stop_gradient(y)))
        is_past = time < position.t
        return jnp.where(is_past, with_value(position.t, jnp.where(is_past, time, 0)), time)

    def roots(self, cause: jax.Array) -> list[tuple[int, jax.Array]]:
        """Returns the index of each condition with roots, and the lanes in which it is the cause.

        The margins of all switches count as one condition, which follows the events' conditions.
        """
        count = self.problem.num_events
        roots = [(j, cause == j) for j in range(count)]
        return roots + [(count, cause >= count + SEARCHED_SWITCH)] * self.problem.searches_switches

    def conditions(self, y: jax.Array, t: jax.Array) -> jax.Array:
        events = range(self.problem.num_events)
        return jnp.stack([self.call(f"condition_{j}", y, t) for j in events], 1)

    def condition(
        self, number: int, cause: jax.Array, wanted: jax.Array, y: jax.Array, t: jax.Array
    ) -> jax.Array:
        """Evaluates one condition, to be differentiated in the `wanted` lanes."""
        functions, (y, t) = self._with_safe_lanes(wanted, (y, t))
        if number == self.problem.num_events:
            margins = functions.call("margins", y, t)
            own = (cause - number - SEARCHED_SWITCH) % margins.shape[1]
            is_own = own[:, None] == jnp.arange(margins.shape[1], dtype=jnp.int32)[None]
            return jnp.where(is_own, margins, 0).sum(1)
        # The added term makes the derivative of a step function's root 0 / 0 instead of 0.
        return functions.call(f"condition_{number}", y, t) + 0 * y.real.sum(1).astype(t.dtype)

    def event(
        self, cause: jax.Array, at_root: jax.Array, path: Interpolant, t: jax.Array, lag: Any
    ) -> tuple[jax.Array, jax.Array]:
        """Returns the time `t` and state of each lane's crossing, differentiable through the root.

        A crossing that is not `at_root` moves with the step's start.
        """
        time = with_value(t, path.t)
        for number, lanes in self.roots(cause):
            wanted = at_root & lanes
            condition = partial(self.condition, number, cause, wanted)
            time = jnp.where(wanted, _root(condition, wanted, partial(path.at, lag=lag), t), time)
        return time, path.at(time, lag)

    def update(self, name: str, wanted: jax.Array, y: jax.Array, when: jax.Array) -> jax.Array:
        """Updates `y` in the `wanted` lanes. `when` is an event's time or a jump's index."""
        functions, args = self._with_safe_lanes(wanted, (y, when))
        return select(wanted, functions.call(name, *args), y)

    def _with_safe_lanes(self, wanted: jax.Array, args: T) -> tuple["ResetFunctions", T]:
        """Returns these functions and `args`, with the other lanes copying a `wanted` lane.

        The other lanes may have no finite value of their own here, as on the padding of a time
        series. Their cotangent is 0, but 0 * NaN would reach shared parameters.
        """
        lanes = self.problem.lanes.over_invariants(self.problem.functions, 0)

        def invariant(i: int, x: jax.Array) -> jax.Array:
            fixed = lanes.fill_in_const(wanted, i, lax.stop_gradient(x))
            return select(lanes.any_using(i, wanted), x, fixed)

        def argument(x: jax.Array) -> jax.Array:
            return select(wanted, x, lax.stop_gradient(x)[jnp.argmax(wanted)][None])

        invariants = tuple(invariant(i, x) for i, x in enumerate(self.invariants))
        return self._replace(invariants=invariants), jax.tree.map(argument, args)


def _root(
    condition: Callable[..., jax.Array], wanted: jax.Array, path: Callable[..., Any], t: jax.Array
) -> jax.Array:
    """Returns `t`, with the derivative of a root of the `condition` along the `path`."""

    def divide(linear: Callable[[jax.Array], jax.Array], x: jax.Array) -> jax.Array:
        return x / jnp.where(wanted, linear(jnp.ones_like(x)), 1)

    return lax.custom_root(
        lambda t: condition(path(t), t), lax.stop_gradient(t), lambda _, root: root, divide
    )
