"""What events, jumps and switches add to a step. A solve with any of them is called *hybrid*.

A step never passes the next jump or timed switch, and an event or a searched switch cuts it short.
At most one reset follows a step, so simultaneous resets are separated by steps of length 0. Outputs
at the time of a reset are left to the next step, so they show the state after the reset.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .._controllers.base import RUNNING, Controller, Position, Proposal
from .._jax.arrays import buffer_of, count_up_to, select, zero_unless
from .._jax.cpu import computed_once
from .._jax.manual_axes import when
from .._methods.base import Field, Method, Segment
from .._solution import Status
from .._switches.sliding import is_sliding
from .crossings import Watch
from .resets import JUMP, NO_RESET, TIMED_SWITCH, Reset, ResetFunctions
from .state import State
from .step_end import StepEnd
from .switches import SwitchWatch

UNLIMITED = -1  # Stands for a goal's count of resets when there is no limit.


class Events(NamedTuple):
    watch: Watch
    counts: jax.Array  # (lanes, events)
    recent: jax.Array  # How many events have fired since the last output time.


class HybridState(NamedTuple):
    since: jax.Array  # The time of the last horizon or event.
    was_reset: jax.Array  # Whether the last step ended with a reset.
    was_updated: Any  # Whether that reset called a user's update. `None` without a mass matrix.
    events: Events | None
    switches: SwitchWatch | None


class Hybrid:
    def __init__(self, functions: ResetFunctions, method: Method, controller: Controller):
        assert functions.problem.resets is not None
        self.functions, self.method, self.controller = functions, method, controller
        self.problem, self.resets = functions.problem, functions.problem.resets

    def extend(self, state: State) -> State:
        """Returns the initial state, extended by the parts that only a hybrid solve has."""
        zero, count, events = state.position.steps, self.problem.num_events, None
        span = self.controller.span_at(state.position.t)
        if count:
            events = Events(Watch.at_start(span, count), buffer_of(zero, count), zero)
        position = state.position._replace(resets=zero, jumps=zero if self.resets.jumps else None)
        if self.problem.has_roots and self.resets.restarts:
            position = position._replace(lag=position.t)
        switches = SwitchWatch.at_start(span) if self.problem.searches_switches else None
        hybrid = HybridState(
            position.t, zero > 0, self._is_update(zero + NO_RESET), events, switches
        )
        return state._replace(position=position, hybrid=hybrid)

    def amend(
        self,
        field: Field,
        old: State,
        new: State,
        proposal: Proposal,
        segment: Segment,
        accepted: jax.Array,
        goal: Position,
    ) -> tuple[State, Reset]:
        """Applies any reset to the state `new` after a step from `old`, and returns both."""
        start = old.position
        # Recomputed steps must encounter the same resets as before, and no others.
        may_reset = accepted & (start.resets != goal.resets)
        end = self._end_of_step(old, new, proposal, segment, may_reset)
        y, position = end.updated(self.functions, start.jumps), self._position(start, end, goal)
        # A reset that fails is not applied, but the outputs before it count as reached.
        status = jnp.where(end.resets & ~jnp.isfinite(y).all(1), Status.NON_FINITE, end.status)
        end = end._replace(cause=computed_once(jnp.where(status == RUNNING, end.cause, NO_RESET)))

        passed_output = accepted & (position.outputs > start.outputs)
        events, stop = self._count_events(old.hybrid.events, end, passed_output)
        broke = accepted & (proposal.lands | end.resets)
        t = lax.stop_gradient(end.t)
        flight = zero_unless(t < proposal.end, t - old.hybrid.since)
        resumed = self.controller.resume(old.controller, new.controller, proposal, flight)
        since = jnp.where(broke, t, old.hybrid.since)
        # Searched switches count towards the step limit, which ends the solve if they accumulate.
        own = end.cause - self.problem.num_events
        restarts_count = end.resets & ((own <= JUMP) | (own == TIMED_SWITCH) & (t > start.t))
        attempts = jnp.where(end.resets, old.attempts + 1, new.attempts)
        new = State(
            position=position,
            y=select(end.resets, y, new.y),
            memory=new.memory,
            controller=select(broke, resumed, new.controller),
            attempts=zero_unless(~restarts_count, attempts),
            evals=new.evals,
            status=self._with_sliding_status(
                jnp.where(accepted & (status == RUNNING), stop, status), old
            ),
            hybrid=HybridState(since, end.resets, self._is_update(end.cause), events, end.switches),
        )
        reset = Reset(
            end.cause, end.at_root, end.y, old.hybrid.was_reset, self._slot(old, end.cause)
        )
        return self._restarted(field, new, end.resets) if self.resets.restarts else new, reset

    def _is_update(self, cause: jax.Array) -> jax.Array | None:
        if "mass" not in self.problem.functions:
            return None
        return jnp.isin(cause, np.array(list(self.problem.updates), np.int32))

    def _slot(self, old: State, cause: jax.Array) -> jax.Array | None:
        if not self.problem.num_event_times:
            return None
        counts, records = old.hybrid.events.counts, np.array([self.resets.records], np.int32)
        is_kept = self.functions.one_hot(cause) & (counts < records)
        return jnp.where(is_kept, records.cumsum(1, np.int32) - records + counts, -1).max(1)

    def _end_of_step(
        self, old: State, new: State, proposal: Proposal, segment: Segment, may_reset: jax.Array
    ) -> StepEnd:
        start, functions, events = old.position, self.functions, new.hybrid.events
        cause, count = jnp.full_like(new.evals, NO_RESET), np.int32(self.problem.num_events)
        if self.problem.has_timed_switches:
            meets_switch = may_reset & (proposal.end == functions.switch_time(start, old.y))
            cause = jnp.where(meets_switch, count + np.int32(TIMED_SWITCH), cause)
        if self.resets.jumps:
            meets_jump = may_reset & (proposal.end == functions.call("jump_time", start.jumps))
            cause = jnp.where(meets_jump, count + np.int32(JUMP), cause)
        end = StepEnd(
            t=new.position.t,
            lag=None if start.lag is None else jnp.zeros_like(start.lag),
            y=new.y,
            cause=cause,
            at_root=jnp.zeros_like(may_reset),
            status=new.status.astype(jnp.int32),
            watch=events and events.watch,
            switches=old.hybrid.switches,
        )
        if not self.problem.has_roots:
            return end
        path = self.method.interpolant(segment)._replace(lag=start.lag)
        span = self.controller.span_at(proposal.end)
        whole, search = end, (functions, path, span, may_reset)
        if self.problem.searches_switches:
            end = end.at_first_switch(*search, old.hybrid.was_reset)
        return end.at_first_event(*search, whole) if events else end

    def _with_sliding_status(self, status: jax.Array, old: State) -> jax.Array:
        """The slope is NaN where sliding cannot be followed. Reports that failure as `SLIDING`."""
        if self.resets.switches is None or not self.resets.switches.follows_sliding:
            return status
        levels = old.y[:, -self.resets.switches.size :].real
        sliding = is_sliding(levels).any(1)
        return jnp.where(sliding & (status == Status.NON_FINITE), Status.SLIDING, status)

    def _position(self, start: Position, end: StepEnd, goal: Position) -> Position:
        passed = count_up_to(self.controller.times, lax.stop_gradient(end.t), ~end.resets)
        jumped = (end.cause == self.problem.num_events + JUMP).astype(jnp.int32)
        return Position(
            t=end.t,
            outputs=jnp.clip(passed, start.outputs, goal.outputs),
            steps=start.steps + 1,
            resets=start.resets + end.resets.astype(jnp.int32),
            jumps=None if start.jumps is None else start.jumps + jumped,
            lag=end.lag,
        )

    def _count_events(
        self, events: Events | None, end: StepEnd, passed_output: jax.Array
    ) -> tuple[Events | None, jax.Array]:
        """Returns the record of events and the status after a step that did not fail."""
        status = jnp.where(
            ~end.resets & (end.t == self.controller.times[:, -1]), Status.OK, RUNNING
        )
        if not (events and end.watch):
            return None, status
        fired = self.functions.one_hot(end.cause)
        events = Events(
            watch=end.watch._replace(reset=end.watch.reset | end.resets),
            counts=events.counts + fired.astype(jnp.int32),
            recent=zero_unless(~passed_output, events.recent) + fired.sum(1, dtype=jnp.int32),
        )
        endless = events.recent > self.problem.options.mxstep
        status = jnp.where(endless, Status.ENDLESS_EVENTS, status)
        terminal = (fired & np.array([self.resets.terminal])).any(1)
        return events, jnp.where(terminal, Status.OK, status)

    def _restarted(self, field: Field, state: State, wanted: jax.Array) -> State:
        field = self.functions.clocked(field, state.position.jumps)

        def restart(memory: Any) -> Any:
            fresh = self.method.restart(field, state.y, memory, state.position.t)
            return select(wanted, fresh, memory)

        evals = self.method.traits.restart_evals
        memory = when(wanted.any(), restart, state.memory) if evals else restart(state.memory)
        return state._replace(memory=memory, evals=state.evals + evals * wanted.astype(jnp.int32))
