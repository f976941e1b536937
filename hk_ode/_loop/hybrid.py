"""The loop of a hybrid solve, in which events and jumps reset the state.

A step ends at the next jump at the latest, and an event cuts it short. At most one reset follows
it, so several at one time are parted by steps of length 0. Outputs at the time of a reset are left
to the next step, and so show the state after it.

Here a lane's time has a derivative, since it depends on earlier resets. Each step is a fixed share
of the way from that time to the *horizon*, the next time that the solve has to land on.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from .._controllers.base import RUNNING, Attempt, Position
from .._jax.arrays import buffer_of, count_up_to, select, with_value, zero_unless
from .._jax.manual_axes import vary, varying_axes, when
from .._methods.base import Field, Interpolant, Segment, StepStart
from .._solution import Status
from .._tracing.functions import Arrays
from .crossings import Crossing, Search, Watch, after_event
from .loop import Loop, Run
from .problem import Problem
from .resets import NO_RESET, Reset, ResetFunctions
from .state import State, Step, Tape

_UNLIMITED = -1  # In place of a goal's count of resets.


class Events(NamedTuple):
    watch: Watch
    counts: jax.Array  # (lanes, events)
    recent: jax.Array  # How many fired since the last output time.


class Hybrid(NamedTuple):
    """What a hybrid solve adds to the loop's state."""

    taken: jax.Array  # Steps since the last horizon or event.
    events: Events | None


class _End(NamedTuple):
    """Where a step ends, before any reset."""

    t: jax.Array
    y: jax.Array
    cause: jax.Array
    at_root: jax.Array
    watch: Watch | None


class HybridLoop(Loop):
    def __init__(self, problem: Problem, invariants: Arrays, times: jax.Array):
        super().__init__(problem, invariants, times)
        assert problem.resets is not None
        self.resets, self.functions = problem.resets, ResetFunctions(problem, invariants)
        self.num_steps = None
        # After a reset the last slope is of no use, and some lane may have one after any step.
        self.fsal = self.fsal and not self.resets.jumps and all(self.resets.terminal)

    def final_position(self) -> Position:
        lanes = len(self.times)
        outputs, unlimited = (jnp.full(lanes, n, jnp.int32) for n in (self.num_outputs, _UNLIMITED))
        return Position(self.times[:, -1], outputs, 0 * outputs, resets=unlimited)

    def is_before(self, position: Position, goal: Position) -> jax.Array:
        behind = (position.t < goal.t) | (position.outputs < goal.outputs)
        return behind | (position.resets < goal.resets)

    def segment(self, step: Step) -> Segment:
        return Segment(step.start.t, step.reset.h, step.y, step.k)

    def blank_state(self, y0: jax.Array) -> State:
        state, count = super().blank_state(y0), self.problem.num_events
        zero, events = state.position.steps, None
        if count:
            watch = Watch.at_start(lax.stop_gradient(self.times[:, -1]), count)
            events = Events(watch, buffer_of(zero, count), zero)
        position = state.position._replace(resets=zero, jumps=zero if self.resets.jumps else None)
        return state._replace(position=position, hybrid=Hybrid(zero, events))

    def blank_step(self, state: State) -> Step:
        step, t = super().blank_step(state), state.position.t
        return step._replace(reset=Reset(t, t, state.status, step.accepted, step.y))

    def init(self, y0: jax.Array, field: Field | None = None) -> State:
        if not self.resets.jumps:
            return super().init(y0)
        first = vary(jnp.zeros(len(y0), jnp.int32), varying_axes(y0))
        state = super().init(y0, partial(self._clocked, self.field(), first))
        passed = (self.call("jump_time", first) > 0).astype(jnp.int32)
        return state._replace(position=state.position._replace(outputs=passed))

    def attempt(self, field: Field, old: State, goal: Position) -> tuple[State, Step]:
        start, controller, active = old.position, self.controller, self.is_active(old, goal)
        horizon, is_jump = self.functions.horizon(
            controller.horizon(self.times, start.t), start.jumps
        )
        t0, stop = lax.stop_gradient((start.t, horizon))
        t1 = controller.end_of_step(lax.stop_gradient(old.controller), t0, stop, old.hybrid.taken)
        # Steps that are recomputed must meet the same resets, even if rounding moves one a little.
        t1 = lax.stop_gradient(jnp.where(start.resets >= goal.resets, jnp.minimum(t1, goal.t), t1))
        may_reset, landed = start.resets != goal.resets, t1 == stop
        share = jnp.where(landed, 1, (t1 - t0) / (stop - t0))
        h = with_value(t1 - t0, share * (horizon - start.t))

        field = partial(self._clocked, field, start.jumps)
        result = self.method.step(field, StepStart(old.y, old.residue, old.slope), start.t, h)
        attempt = Attempt(start, start._replace(t=t1), old.y, result)
        decision = controller.adapt_step_size(*lax.stop_gradient((old.controller, attempt)))
        accepted = decision.accepted & active
        status = jnp.where(accepted & landed, RUNNING, decision.status)

        segment = Segment(start.t, h, self.solution_part(old.y), self.solution_part(result.k))
        jumps = accepted & may_reset & landed & is_jump
        cause = jnp.where(jumps, self.problem.num_events, NO_RESET).astype(jnp.int32)
        end = _End(with_value(t1, start.t + h), self.solution_part(result.y), cause, jumps, None)
        if old.hybrid.events:
            end, failure = self._first_event(old.hybrid.events, segment, end, accepted & may_reset)
            status = jnp.where(failure == RUNNING, status, failure)
        y = self._update(end, start.jumps)
        status = jnp.where(
            (end.cause == NO_RESET) | jnp.isfinite(y).all(1), status, Status.NON_FINITE
        )

        position = self._position_after(start, end, goal)
        # A reset that failed did not happen, but the outputs before it were reached.
        end = end._replace(cause=jnp.where(status == RUNNING, end.cause, NO_RESET))
        reset = Reset(h, share, end.cause, end.at_root, end.y)
        step = Step(start, position, segment.y, segment.k, accepted, reset)

        was_reset, used = end.cause != NO_RESET, lax.stop_gradient(end.t) - t0
        resumed = controller.resume(
            *lax.stop_gradient((old.controller, decision.state)), t1 - t0, used
        )
        broke = accepted & (landed | was_reset)
        passed_output = accepted & (position.outputs > start.outputs)
        sensitivity = controller.sensitivity
        flowed = sensitivity.disturb(result.y) if sensitivity else result.y
        y = select(was_reset, sensitivity.extend(y, True) if sensitivity else y, flowed)
        hybrid = Hybrid(
            taken=jnp.where(broke, 0, old.hybrid.taken + accepted.astype(jnp.int32)),
            events=old.hybrid.events and self._counted(old.hybrid.events, end, passed_output),
        )
        new = State(
            position=select(accepted, position, start),
            y=select(accepted, y, old.y),
            residue=select(accepted, zero_unless(~was_reset, result.residue), old.residue),
            slope=select(accepted, result.slope, old.slope) if self.fsal else None,
            controller=select(broke, resumed, decision.state),
            attempts=jnp.where(passed_output | was_reset, 0, old.attempts + 1),
            evals=old.evals + self.method.stages - int(self.fsal),
            status=self._status_after(status, end, hybrid, accepted),
            hybrid=hybrid,
        )
        return select(active, self.apply_stops(new, new.position.t, accepted), old), step

    def run(self, start: State, tape: Tape | None = None) -> Run:
        # A jump at the start moves even the first output, so the steps write that too.
        y0 = self.solution_part(start.y)
        ys = buffer_of(y0, self.num_outputs).at[:, 0].set(y0)
        end, ys, tape = self.advance(start, self.final_position(), ys, tape)
        run = self.finish([ys[:, :-1]], end, tape)
        if end.hybrid.events is None:
            return run._replace(result=run.result._replace(end=lax.stop_gradient(end.position.t)))
        counts = end.hybrid.events.counts
        return run._replace(result=run.result._replace(end=end.position.t, event_counts=counts))

    def _clocked(self, field: Field, jumps: Any, y: jax.Array, t: jax.Array) -> jax.Array:
        return field(y, self.functions.clock(t, jumps))

    def _first_event(
        self, events: Events, segment: Segment, end: _End, wanted: jax.Array
    ) -> tuple[_End, jax.Array]:
        """`end`, moved back to an event or to a failure of the search; and the search's status."""
        path = self.method.interpolant(segment)
        fixed, fixed_path, last = lax.stop_gradient((self.invariants, path, end.t))
        plain = self.functions._replace(invariants=fixed)
        search = Search(
            lambda t: plain.conditions(fixed_path.at(t), t),
            self.resets.directions,
            fixed_path.t,
            last,
        )
        max_rounds = min(256 + 8 * self.problem.max_events, 2**30)
        crossing = search.first_crossing(events.watch, wanted, max_rounds)
        failed = crossing.status != RUNNING
        end = end._replace(
            t=jnp.where(failed, crossing.t, end.t),
            cause=jnp.where(failed, NO_RESET, end.cause),
            watch=crossing.watch,
        )
        stop = partial(self._stop_at, crossing, path, plain)
        return when(crossing.fires.any(), stop, end), crossing.status

    def _stop_at(
        self, crossing: Crossing, path: Interpolant, plain: ResetFunctions, end: _End
    ) -> _End:
        """Ends the step at the first of the events that fire, in lanes that have one."""
        fires, watch = crossing.fires.any(1), crossing.watch
        event = jnp.argmax(crossing.fires, 1).astype(jnp.int32)
        fired = crossing.fires & self._one_hot(event)
        at_root = (fired & (~watch.due | (watch.band >= 0))).any(1)
        t, y = self.functions.event(event, at_root, path, crossing.t)
        watch = after_event(crossing, fired, plain.conditions(*lax.stop_gradient((y, t))))
        return select(fires, _End(t, y, event, at_root, watch), end)

    def _update(self, end: _End, jumps: Any) -> jax.Array:
        y = end.y
        for cause, name in self.functions.updates.items():
            wanted, at = end.cause == cause, jumps if name == "jump" else end.t
            y = when(wanted.any(), partial(self.functions.update, name, wanted, when=at), y)
        return y

    def _position_after(self, start: Position, end: _End, goal: Position) -> Position:
        was_reset, t = end.cause != NO_RESET, lax.stop_gradient(end.t)
        passed = count_up_to(self.controller.times, t, inclusive=~was_reset)
        jumped = (end.cause == self.problem.num_events).astype(jnp.int32)
        return Position(
            t=end.t,
            outputs=jnp.clip(passed, start.outputs, goal.outputs),
            steps=start.steps + 1,
            resets=start.resets + was_reset.astype(jnp.int32),
            jumps=None if start.jumps is None else start.jumps + jumped,
        )

    def _counted(self, events: Events, end: _End, passed_output: jax.Array) -> Events:
        assert end.watch is not None
        fired = self._one_hot(end.cause).astype(jnp.int32)
        return Events(
            watch=end.watch._replace(reset=end.watch.reset | (end.cause != NO_RESET)),
            counts=events.counts + fired,
            recent=zero_unless(~passed_output, events.recent) + fired.sum(1, dtype=jnp.int32),
        )

    def _status_after(
        self, status: jax.Array, end: _End, hybrid: Hybrid, accepted: jax.Array
    ) -> jax.Array:
        arrived = accepted & (end.cause == NO_RESET) & (end.t == self.times[:, -1])
        after = jnp.where(arrived, Status.OK, RUNNING)
        if hybrid.events:
            endless = hybrid.events.recent > self.problem.max_events
            after = jnp.where(endless, Status.ENDLESS_EVENTS, after)
            ended = (self._one_hot(end.cause) & jnp.array([self.resets.terminal])).any(1)
            after = jnp.where(ended, Status.OK, after)
        return jnp.where(status == RUNNING, after, status)

    def _one_hot(self, cause: jax.Array) -> jax.Array:
        return cause[:, None] == jnp.arange(self.problem.num_events, dtype=jnp.int32)[None]
