"""Where a step of a hybrid solve ends, and the state that a reset leaves there."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .._controllers.base import RUNNING
from .._inputs.events import Change
from .._jax.arrays import select, with_value
from .._jax.manual_axes import when
from .._jax.synchronisation import when_needed
from .._methods.base import Interpolant
from .crossings import Crossing, Search, Watch
from .resets import JUMP, NO_RESET, SEARCHED_SWITCH, TIMED_SWITCH, ResetFunctions
from .switches import SwitchWatch, first_switch

# An update may rely on its condition having crossed. So it is given a state past the root, by the
# first of these fractions of the spacing of floats that rounding does not undo.
_PAST_THE_ROOT = (2**-12, 2**-6)
_TIE = 8  # How far the search for an event looks past a switch, in rounding errors of the time.


class StepEnd(NamedTuple):
    t: jax.Array
    lag: Any  # As in `Position`.
    y: jax.Array  # The state before any update.
    cause: jax.Array  # The cause of the reset at `t`.
    at_root: jax.Array  # As in `Reset`.
    status: jax.Array  # `RUNNING`, or a failure.
    watch: Watch | None
    switches: SwitchWatch | None

    @property
    def resets(self) -> jax.Array:
        return self.cause != NO_RESET

    def at_first_switch(
        self,
        functions: ResetFunctions,
        path: Interpolant,
        span: jax.Array,
        wanted: jax.Array,
        was_reset: jax.Array,
    ) -> "StepEnd":
        """Moves this end back to the first switch, or a failed search, in the `wanted` lanes."""
        invariants, plain_path, last = lax.stop_gradient((functions.invariants, path, self))
        plain = functions._replace(invariants=invariants)
        assert self.switches is not None
        found = first_switch(plain, plain_path, last.t, span, wanted, self.switches, was_reset)
        crossing, cause = (
            found.crossing,
            functions.problem.num_events + SEARCHED_SWITCH + found.change,
        )
        fired = crossing.fires.any(1)

        def stop(end: StepEnd) -> StepEnd:
            at_root, lag = fired & found.at_root, found.lag
            t, y = functions.event(cause, at_root, path, crossing.t, lag)
            new = StepEnd(t, lag, y, cause, at_root, end.status, end.watch, found.watch)
            return select(fired, new, end)

        end = self._replace(switches=found.watch.without_crossing())._unless_failed(crossing)
        return when_needed(fired.any(), stop, end)

    def at_first_event(
        self,
        functions: ResetFunctions,
        path: Interpolant,
        span: jax.Array,
        wanted: jax.Array,
        whole: "StepEnd",
    ) -> "StepEnd":
        """Moves this end back to the first event. `whole` is the end before any switch moved it.

        An event precedes any other reset at the same time. A simultaneous switch could stop the
        state just short of the event, so the search looks a few rounding errors past the switch.
        """
        problem = functions.problem
        assert problem.resets is not None and self.watch is not None
        invariants, plain_path, last = lax.stop_gradient((functions.invariants, path, whole))
        plain, terminal = functions._replace(invariants=invariants), problem.resets.terminal

        def conditions(t: jax.Array) -> jax.Array:
            # The interpolant ends a rounding error away from the state that the solve continues
            # from.
            y = plain_path.at(t)
            return plain.conditions(with_value(select(t == last.t, last.y, y), y), t)

        def lag_of(crossing: Crossing) -> jax.Array:
            lag = crossing.lag(plain_path, early=1)
            goes_on = ~(crossing.fires & np.array([terminal])).any(1)
            for early in _PAST_THE_ROOT[::-1]:
                trial = crossing.lag(plain_path, early)
                values = plain.conditions(plain_path.at(crossing.t, trial), crossing.t)
                crossed = (~crossing.fires | (crossing.watch.side * values <= 0)).all(1)
                lag = jnp.where(goes_on & crossed, trial, lag)
            return lag

        def stop_at(crossing: Crossing, end: StepEnd) -> StepEnd:
            event, watch = jnp.argmax(crossing.fires, 1).astype(jnp.int32), crossing.watch
            fired = crossing.fires & functions.one_hot(event)
            at_root = (fired & (~watch.due | (watch.band >= 0))).any(1)
            lag = None if self.lag is None else lag_of(crossing)
            t, y = functions.event(event, at_root, path, crossing.t, lag)
            watch = search.after_event(
                crossing, fired, plain.conditions(*lax.stop_gradient((y, t)))
            )
            switches = end.switches and end.switches.without_crossing()
            new = StepEnd(t, lag, y, event, at_root, end.status, watch, switches)
            return select(fired.any(1), new, end)

        until = lax.stop_gradient(self.t)
        if problem.searches_switches:
            past = until + _TIE * jnp.finfo(until.dtype).eps * last.t
            until = jnp.where(until > plain_path.t, jnp.minimum(past, last.t), until)
        search = Search(conditions, problem.resets.directions, plain_path.t, until, span)
        crossing = search.first_crossing(self.watch, wanted, problem.max_rounds)
        end = self._unless_failed(crossing)._replace(watch=crossing.watch)
        return when_needed(crossing.fires.any(), partial(stop_at, crossing), end)

    def _unless_failed(self, crossing: Crossing) -> "StepEnd":
        failure = self._replace(t=crossing.t, status=crossing.status)
        return select(crossing.status != RUNNING, failure, self)

    def updated(self, functions: ResetFunctions, jumps: Any) -> jax.Array:
        """Returns the state after the reset. `jumps` is how many jumps each lane has passed."""
        y = self.y
        for cause, name in functions.problem.updates.items():
            wanted, at = self.cause == cause, jumps if name == "jump" else self.t
            y = when(wanted.any(), partial(functions.update, name, wanted, when=at), y)
        if functions.problem.switches is None:
            return y
        return when_needed(self.resets.any(), partial(self._with_new_levels, functions), y)

    def _with_new_levels(self, functions: ResetFunctions, y: jax.Array) -> jax.Array:
        assert functions.problem.switches is not None
        cause = self.cause - functions.problem.num_events
        is_timed, problem = cause == TIMED_SWITCH, functions.problem
        if problem.has_jumps and problem.has_timed_switches and problem.perturbed is None:
            # A switch at the time of a jump needs a separate reset only under differentiation.
            is_timed |= (cause == JUMP) & (functions.call("switch_time", self.y) <= self.t)
        change = jnp.where(is_timed, Change.TIMED.value, Change.NONE.value)
        change = jnp.where(cause >= SEARCHED_SWITCH, cause - SEARCHED_SWITCH, change)
        invariants, *args = lax.stop_gradient((functions.invariants, self.y, y, self.t))
        new = functions._replace(invariants=invariants).call("switch", *args, change)
        is_level = np.arange(y.shape[1]) >= y.shape[1] - functions.problem.switches.size
        return jnp.where(self.resets[:, None] & is_level[None], new, y)
