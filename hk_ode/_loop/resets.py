"""The differentiable parts of a reset: when it happens, and what it makes of the state.

The loop and its adjoint both call these, so forward and reverse mode agree.
"""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from .._jax.arrays import select
from .._methods.base import Field, Interpolant
from .._tracing.functions import Arrays
from .problem import Problem

T = TypeVar("T")

NO_RESET = -1  # Any other cause is the number of an event, or their count for a jump.


class Reset(NamedTuple):
    """How a step of a hybrid solve ended. The tape holds one with each step."""

    cause: jax.Array
    at_root: jax.Array  # False for an event that was due, but whose condition is no longer 0.
    y: jax.Array  # The state before the update.
    follows_reset: jax.Array  # Whether the step before ended with one.


class ResetFunctions(NamedTuple):
    problem: Problem
    invariants: Arrays

    def one_hot(self, cause: jax.Array) -> jax.Array:
        """For each lane and event, whether that is the cause."""
        return cause[:, None] == jnp.arange(self.problem.num_events, dtype=jnp.int32)[None]

    def call(self, name: str, *args: jax.Array) -> jax.Array:
        return self.problem.lanes.call(self.problem.functions, name, self.invariants, *args)

    def clocked(self, field: Field, jumps: jax.Array | None) -> Field:
        """`field` as a function of the solver's time, after so many jumps."""
        return field if jumps is None else lambda y, t: field(y, self.call("clock", t, jumps))

    def horizon(self, stop: jax.Array, jumps: jax.Array | None) -> jax.Array:
        """The earlier of `stop` and the next jump."""
        if jumps is None:
            return stop
        jump = self.call("jump_time", jumps)
        return jnp.where(jump <= stop, jump, stop)

    def conditions(self, y: jax.Array, t: jax.Array) -> jax.Array:
        events = range(self.problem.num_events)
        return jnp.stack([self.call(f"condition_{j}", y, t) for j in events], 1)

    def condition(self, event: int, wanted: jax.Array, y: jax.Array, t: jax.Array) -> jax.Array:
        """One condition, to be differentiated in the `wanted` lanes."""
        functions, (y, t) = self._mimicking(wanted, (y, t))
        # The root of a step function gets the derivative 0 / 0 by this, and not 0.
        return functions.call(f"condition_{event}", y, t) + 0 * y.real.sum(1).astype(t.dtype)

    def event(
        self, cause: jax.Array, at_root: jax.Array, path: Interpolant, t: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """The time `t` of each lane's event and the state there, with the derivatives of its root.

        An event that is not `at_root` lies at the step's start.
        """
        time = path.t
        for j in range(self.problem.num_events):
            wanted = at_root & (cause == j)
            time = jnp.where(wanted, self._root(j, wanted, path, t), time)
        return time, path.at(time)

    def update(self, name: str, wanted: jax.Array, y: jax.Array, when: jax.Array) -> jax.Array:
        """`y`, updated in the `wanted` lanes. `when` is an event's time or a jump's number."""
        functions, args = self._mimicking(wanted, (y, when))
        return select(wanted, functions.call(name, *args), y)

    def _root(self, event: int, wanted: jax.Array, path: Interpolant, t: jax.Array) -> jax.Array:
        def divide(linear: Callable[[jax.Array], jax.Array], x: jax.Array) -> jax.Array:
            return x / jnp.where(wanted, linear(jnp.ones_like(x)), 1)

        def condition(t: jax.Array) -> jax.Array:
            return self.condition(event, wanted, path.at(t), t)

        return lax.custom_root(condition, lax.stop_gradient(t), lambda _, root: root, divide)

    def _mimicking(self, wanted: jax.Array, args: T) -> tuple["ResetFunctions", T]:
        """These functions and `args`, changed so that the other lanes repeat a `wanted` one.

        They may have no finite value of their own here, as on the padding of a series. Their
        cotangent is 0, but 0 * NaN would reach shared parameters.
        """
        lanes = self.problem.lanes.over_invariants(self.problem.functions, 0)

        def invariant(i: int, x: jax.Array) -> jax.Array:
            fixed = lanes.fill_in_const(wanted, i, lax.stop_gradient(x))
            return select(lanes.any_using(i, wanted), x, fixed)

        def argument(x: jax.Array) -> jax.Array:
            return select(wanted, x, lax.stop_gradient(x)[jnp.argmax(wanted)][None])

        invariants = tuple(invariant(i, x) for i, x in enumerate(self.invariants))
        return self._replace(invariants=invariants), jax.tree.map(argument, args)
