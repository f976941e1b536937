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
import numpy as np
from jax import lax

from .._controllers.base import RUNNING, Attempt, Position
from .._jax.arrays import buffer_of, count_up_to, select, with_value, zero_unless
from .._jax.cpu import computed_once
from .._jax.manual_axes import vary, varying_axes
from .._methods.base import Field, Segment, StepResult, StepStart
from .._solution import Status
from .._tracing.functions import Arrays
from .crossings import Watch
from .loop import Loop, Run
from .problem import Problem
from .resets import NO_RESET, Reset, ResetFunctions
from .state import State, Step, Tape
from .step_end import StepEnd

_UNLIMITED = -1  # In place of a goal's count of resets.


class Events(NamedTuple):
    watch: Watch
    counts: jax.Array  # (lanes, events)
    recent: jax.Array  # How many fired since the last output time.


class Hybrid(NamedTuple):
    """What a hybrid solve adds to the loop's state."""

    taken: jax.Array  # Steps since the last horizon or event.
    since: jax.Array  # The time of that.
    events: Events | None


class _Plan(NamedTuple):
    """The step that a lane is about to try."""

    end: jax.Array  # Its last time, with no derivative.
    h: jax.Array
    share: jax.Array  # Of the way to the horizon.
    lands: jax.Array  # On the horizon.
    meets_jump: jax.Array  # There.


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
        return state._replace(position=position, hybrid=Hybrid(zero, state.position.t, events))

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
        start, active, plan = old.position, self.is_active(old, goal), self._plan(old, goal)
        field = partial(self._clocked, field, start.jumps)
        result = self.method.step(field, StepStart(old.y, old.residue, old.slope), start.t, plan.h)
        attempt = Attempt(start, start._replace(t=plan.end), old.y, result)
        decision = self.controller.adapt_step_size(*lax.stop_gradient((old.controller, attempt)))
        accepted, events = computed_once(decision.accepted & active), old.hybrid.events

        may_reset = accepted & (start.resets != goal.resets)
        end = StepEnd(
            t=with_value(plan.end, start.t + plan.h),
            y=self.solution_part(result.y),
            cause=jnp.where(
                may_reset & plan.meets_jump, np.int32(self.problem.num_events), NO_RESET
            ),
            at_root=jnp.zeros_like(accepted),
            status=jnp.where(accepted & plan.lands, RUNNING, decision.status).astype(jnp.int32),
            watch=events and events.watch,
        )
        y, k = self.solution_part(old.y), self.solution_part(result.k)
        if events:
            path = self.method.interpolant(Segment(start.t, plan.h, y, k))
            end = end.at_first_event(self.functions, path, self.controller.times[:, -1], may_reset)
        updated, position = end.updated(self.functions, start.jumps), self._after(start, end, goal)
        # A reset that fails does not happen, but the outputs before it were reached.
        status = jnp.where(
            end.resets & ~jnp.isfinite(updated).all(1), Status.NON_FINITE, end.status
        )
        cause = computed_once(jnp.where(status == RUNNING, end.cause, NO_RESET))
        end = end._replace(status=status, cause=cause)

        stepped = self._stepped(old._replace(position=position), start, result, end, updated)
        new = select(accepted, stepped, old._replace(attempts=old.attempts + 1, status=status))
        broke = accepted & (plan.lands | end.resets)
        length, t = lax.stop_gradient((plan.h, end.t))
        flight = zero_unless(t < plan.end, t - old.hybrid.since)
        resumed = self.controller.resume(
            *lax.stop_gradient((old.controller, decision.state, length, flight))
        )
        new = new._replace(
            controller=select(broke, resumed, decision.state),
            evals=old.evals + self.method.evals,
            hybrid=new.hybrid._replace(
                taken=zero_unless(~broke, new.hybrid.taken),
                since=jnp.where(broke, t, new.hybrid.since),
            ),
        )
        reset = Reset(plan.h, plan.share, end.cause, end.at_root, end.y)
        step = Step(start, position, y, k, accepted, reset)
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

    def _plan(self, state: State, goal: Position) -> _Plan:
        start, controller = state.position, self.controller
        landing = controller.horizon(self.times, start.t)
        horizon, is_jump = self.functions.horizon(landing, start.jumps)
        own, t, stop, limit = lax.stop_gradient((state.controller, start.t, horizon, goal.t))
        end = controller.end_of_step(own, t, stop, state.hybrid.taken)
        # Steps that are recomputed must meet the same resets, even if rounding moves one a little.
        # So the goal's time binds only after the last of them, and no further one happens.
        end = jnp.where(start.resets >= goal.resets, jnp.minimum(end, limit), end)
        share = jnp.where(end == stop, 1, (end - t) / (stop - t))
        h = with_value(end - t, share * (horizon - start.t))
        return _Plan(end, h, share, end == stop, (end == stop) & is_jump)

    def _after(self, start: Position, end: StepEnd, goal: Position) -> Position:
        passed = count_up_to(self.controller.times, lax.stop_gradient(end.t), ~end.resets)
        jumped = (end.cause == self.problem.num_events).astype(jnp.int32)
        return Position(
            t=end.t,
            outputs=jnp.clip(passed, start.outputs, goal.outputs),
            steps=start.steps + 1,
            resets=start.resets + end.resets.astype(jnp.int32),
            jumps=None if start.jumps is None else start.jumps + jumped,
        )

    def _stepped(
        self, state: State, start: Position, result: StepResult, end: StepEnd, updated: jax.Array
    ) -> State:
        """`state`, which has its new position, with the rest of an accepted step."""
        flowed, events = result.y, state.hybrid.events
        if sensitivity := self.controller.sensitivity:
            # An update can depend on parameters of its own, so the derivative starts afresh.
            flowed, updated = sensitivity.disturb(flowed), sensitivity.extend(updated, True)
        passed_output = state.position.outputs > start.outputs
        status = jnp.where(~end.resets & (end.t == self.times[:, -1]), Status.OK, RUNNING)
        if events and end.watch:
            fired = self.functions.one_hot(end.cause)
            events = Events(
                watch=end.watch._replace(reset=end.watch.reset | end.resets),
                counts=events.counts + fired.astype(jnp.int32),
                recent=zero_unless(~passed_output, events.recent) + fired.sum(1, dtype=jnp.int32),
            )
            endless = events.recent > self.problem.max_events
            status = jnp.where(endless, Status.ENDLESS_EVENTS, status)
            status = jnp.where((fired & np.array([self.resets.terminal])).any(1), Status.OK, status)
        return state._replace(
            y=select(end.resets, updated, flowed),
            residue=zero_unless(~end.resets, result.residue),
            slope=result.slope if self.fsal else None,
            attempts=jnp.where(passed_output | end.resets, 0, state.attempts + 1),
            status=jnp.where(end.status == RUNNING, status, end.status),
            hybrid=state.hybrid._replace(taken=state.hybrid.taken + 1, events=events),
        )
