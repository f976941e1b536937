"""Where a step of a hybrid solve ends, and the state that a reset leaves there."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from .._controllers.base import RUNNING
from .._jax.arrays import select, with_value
from .._jax.manual_axes import when
from .._methods.base import Interpolant
from .crossings import Crossing, Search, Watch
from .resets import NO_RESET, ResetFunctions


class StepEnd(NamedTuple):
    t: jax.Array
    y: jax.Array  # Before any update.
    cause: jax.Array  # Of the reset there.
    at_root: jax.Array  # As in `Reset`.
    status: jax.Array  # `RUNNING`, or a failure.
    watch: Watch | None

    @property
    def resets(self) -> jax.Array:
        return self.cause != NO_RESET

    def at_first_event(
        self, functions: ResetFunctions, path: Interpolant, span: jax.Array, wanted: jax.Array
    ) -> "StepEnd":
        """This end, moved back in the `wanted` lanes to an event, or to where the search failed."""
        problem = functions.problem
        assert problem.resets is not None and self.watch is not None
        invariants, plain_path, last = lax.stop_gradient((functions.invariants, path, self))
        plain = functions._replace(invariants=invariants)

        def conditions(t: jax.Array) -> jax.Array:
            # The interpolant ends a rounding error away from the state that the solve goes on with.
            y = plain_path.at(t)
            return plain.conditions(with_value(select(t == last.t, last.y, y), y), t)

        def stop_at(crossing: Crossing, end: StepEnd) -> StepEnd:
            event, watch = jnp.argmax(crossing.fires, 1).astype(jnp.int32), crossing.watch
            fired = crossing.fires & functions.one_hot(event)
            at_root = (fired & (~watch.due | (watch.band >= 0))).any(1)
            t, y = functions.event(event, at_root, path, crossing.t)
            watch = search.after_event(
                crossing, fired, plain.conditions(*lax.stop_gradient((y, t)))
            )
            return select(fired.any(1), StepEnd(t, y, event, at_root, end.status, watch), end)

        search = Search(conditions, problem.resets.directions, plain_path.t, last.t, span)
        max_rounds = min(256 + 8 * problem.options.mxstep, 2**30)
        crossing = search.first_crossing(self.watch, wanted, max_rounds)
        failure = self._replace(t=crossing.t, status=crossing.status)
        end = select(crossing.status != RUNNING, failure, self)._replace(watch=crossing.watch)
        return when(crossing.fires.any(), partial(stop_at, crossing), end)

    def updated(self, functions: ResetFunctions, jumps: Any) -> jax.Array:
        """The state after the reset, in a lane that has passed so many `jumps`."""
        y = self.y
        for cause, name in functions.problem.updates.items():
            wanted, at = self.cause == cause, jumps if name == "jump" else self.t
            y = when(wanted.any(), partial(functions.update, name, wanted, when=at), y)
        return y
