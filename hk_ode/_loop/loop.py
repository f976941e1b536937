"""The loop itself: propose a step, compute it, accept or reject it, and check whether to stop.

A lane's time is differentiable. Each step covers a fixed fraction of the distance from that time to
the horizon, and both ends can depend on the output times, the jump times and earlier events.
"""

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from .._controllers.base import RUNNING, Attempt, Position, Proposal
from .._jax.arrays import (
    before,
    chosen_first,
    count_up_to,
    moving_as,
    nan_where,
    select,
    zero_unless,
)
from .._jax.cpu import any_entry, computed_once
from .._jax.manual_axes import repeat, vary, varying_axes, while_loop
from .._jax.stacked import Stacked
from .._jax.trees import merge, only, put, take
from .._methods.base import Field, Implicit, Interpolant, Segment
from .._solution import Result, Status
from .._tracing.functions import Arrays
from .dense_output import T, Window, fold_outputs
from .hybrid import UNLIMITED, Hybrid
from .implicit import is_inconsistent, nothing_is_pending
from .problem import Arguments, Problem
from .records import Records, empty_records, piece_of
from .resets import Reset, ResetFunctions
from .state import State, Step, Tape


class _Carry(NamedTuple):
    state: Stacked[State]
    ys: jax.Array | None
    tape: Tape | None
    records: Records | None


class Progress(NamedTuple):
    state: State
    ys: Any  # The buffer of outputs, if one was given.
    tape: Any  # The tape, if one was given.
    records: Any  # The records, if they were given.


class Run(NamedTuple):
    """A finished solve."""

    result: Result
    reached: jax.Array  # How many outputs have a value. The others are NaN.
    end: State
    tape: Tape | None


class Loop:
    """A problem together with the values of its invariants and its output times."""

    def __init__(self, problem: Problem, invariants: Arrays, times: jax.Array):
        self.problem, self.invariants, self.times = problem, invariants, times
        self.method = problem.method(problem.perturbed)
        differentiated = problem.perturbed is not None
        self.controller = problem.controller(times, differentiated, self.method.traits)
        self.num_outputs, self.num_steps = times.shape[1], self.controller.num_steps
        # A step ends exactly at the last output, and only a jump at the start can change the first.
        self.num_interpolated = self.num_outputs - 2 + problem.has_jumps
        self.functions = ResetFunctions(problem, invariants)
        self.hybrid = problem.resets and Hybrid(self.functions, self.method, self.controller)

    @classmethod
    def of(cls, problem: Problem, args: Arguments) -> "Loop":
        return cls(problem, problem.lanes.precompute(problem.functions, args.consts), args.times)

    def of_lanes(self, lanes: jax.Array) -> "Loop":
        """Returns the loop restricted to these `lanes`."""
        own = take(only(self.problem.mapped_invariants, self.invariants), lanes)
        problem = self.problem.with_lanes(len(lanes))
        return Loop(problem, merge(own, self.invariants), self.times[lanes])

    @cached_property
    def field(self) -> Field:
        """The method's field. Read it outside loops, since it precomputes invariants."""
        field = self.method.field(self.problem.functions, self.problem.lanes, self.invariants)
        return lambda y, t: field(y, computed_once(t))

    def blank_state(self, y0: jax.Array) -> State:
        """Returns the initial state, without the parts that need evaluations of the field."""
        t = jnp.zeros_like(self.times[:, 0])
        zero = t.astype(jnp.int32)
        state = State(
            position=Position(t, outputs=zero + 1, steps=zero),
            y=y0,
            memory=self.method.blank_memory(y0, t),
            controller=self.controller.blank_state(),
            attempts=zero,
            evals=zero,
            status=zero + RUNNING,
        )
        return self.hybrid.extend(state) if self.hybrid else state

    def blank_step(self, state: State) -> Step:
        """Returns a placeholder with the shapes of the steps that the tape stores."""
        position, y = state.position, state.y
        t, no = position.t, jnp.zeros_like(position.steps, bool)
        slot = state.status if self.problem.num_event_times else None
        reset = Reset(state.status, no, y, no, slot) if self.hybrid else None
        return Step(position, position, t, t, y, self.method.blank_saved(y, t), no, reset)

    def init(self, y0: jax.Array) -> State:
        state = vary(self.blank_state(y0), varying_axes(y0))
        if self.problem.types_only:
            return state
        position, status = state.position, state.status
        start = partial(self.method.start, self._field_at(self.field, position))
        controller, (memory, slope, _), evals = self.controller.init(start, y0, state.memory)
        if slope is not None:
            broken = any_entry(~jnp.isfinite(lax.stop_gradient(y0 + 0 * slope)))
            status = jnp.where(broken, Status.NON_FINITE, status)
        if self.problem.has_jumps:
            passed = self.functions.call("jump_time", position.jumps) > 0
            position = position._replace(outputs=passed.astype(jnp.int32))
        return state._replace(
            position=position,
            memory=memory,
            controller=controller,
            evals=state.evals + evals,
            status=status,
        )

    def final_position(self) -> Position:
        """Returns the goal of a whole solve."""
        counts = self.num_outputs, self.num_steps or 0, UNLIMITED
        return Position(self.times[:, -1], *(jnp.full(len(self.times), n, "int32") for n in counts))

    def is_before(self, position: Position, goal: Position) -> jax.Array:
        """Whether it takes another step to reach `goal`."""
        if self.num_steps:
            return position.steps < goal.steps
        # Where all times are equal, it takes one step of length 0 to pass the outputs.
        behind = (position.t < goal.t) | (position.outputs < goal.outputs)
        return behind | (position.resets < goal.resets) if self.hybrid else behind

    def is_active(self, state: State, goal: Position) -> jax.Array:
        return self.is_before(state.position, goal) & (state.status == RUNNING)

    def horizon(
        self, functions: ResetFunctions, times: jax.Array, position: Position, y: jax.Array
    ) -> jax.Array:
        """Returns the next time that a step has to land on."""
        return functions.horizon(self.controller.horizon(times, position), position, y)

    def attempt(self, field: Field, old: State, goal: Position) -> tuple[State, Step, Segment]:
        """Attempts one step in all lanes. Inactive lanes compute it too, and discard the result."""
        start, active = old.position, self.is_active(old, goal)
        proposal, h = self._propose(old, goal)
        result = self.method.step(self._field_at(field, start), old.y, old.memory, start.t, h)
        attempt = Attempt(start, proposal, old.y, result)
        decision = self.controller.decide(*lax.stop_gradient((old.controller, attempt)))
        accepted = computed_once(decision.accepted & active)

        if self.num_steps:
            outputs = start.outputs + proposal.lands.astype(jnp.int32)
        else:
            outputs = count_up_to(self.controller.times, proposal.end)
        t = moving_as(proposal.end, start.t + h)
        attempts = jnp.where(decision.counts, old.attempts + 1, old.attempts)
        new = old._replace(
            position=start._replace(t=t, outputs=outputs, steps=start.steps + 1),
            y=result.y,
            memory=result.memory,
            controller=decision.state,
            attempts=attempts,
            evals=old.evals + self.method.traits.evals,
            status=decision.status,
        )
        segment, reset = Segment(start.t, h, old.y, result.dense), None
        if self.hybrid:
            new, reset = self.hybrid.amend(field, old, new, proposal, segment, accepted, goal)
        if result.estimate and result.estimate.implicit:
            found = lax.stop_gradient(result.estimate.implicit)
            new = self._after_implicit_step(old, new, found, accepted & jnp.isinf(goal.t))
        if kept := self.problem.options.dense:
            full = accepted & (new.position.steps >= kept) & self.is_active(new, goal)
            new = new._replace(status=jnp.where(full, Status.DENSE_LIMIT, new.status))
        if self.problem.max_attempts:
            passed = accepted & (new.position.outputs > start.outputs)
            new = new._replace(attempts=zero_unless(~passed, new.attempts))
            stuck = (new.status == RUNNING) & (new.attempts >= self.problem.max_attempts)
            new = new._replace(status=jnp.where(stuck, Status.STEP_LIMIT, new.status))

        saved = self.method.save(old.memory, result.dense)
        step = Step(start, new.position, h, proposal.fraction, old.y, saved, accepted, reset)
        # A rejected attempt still counts, and informs the controller.
        counted = "controller", "attempts", "evals", "status"
        parts = zip(State._fields, new, old, strict=True)
        state: list[Any] = [select(active if n in counted else accepted, a, b) for n, a, b in parts]
        return State(*state), step, segment

    def _field_at(self, field: Field, position: Position) -> Field:
        return self.functions.with_mass(self.functions.clocked(field, position.jumps), position.t)

    def _after_implicit_step(
        self, old: State, new: State, found: Implicit, may_rest: jax.Array
    ) -> State:
        """Returns `new`, stopped if it is at rest or the user's state violated the constraints."""
        status = new.status
        if found.at_rest is not None:
            rests = may_rest & found.at_rest & (status == RUNNING)
            rests &= nothing_is_pending(self.functions, self.controller.times, new)
            status = jnp.where(rests, Status.OK, status)
        if found.shift is not None:
            broken = is_inconsistent(self.problem.options, old, found.shift)
            status = jnp.where(broken, Status.INCONSISTENT, status)
        more = self.method.traits.implicit_evals * found.taken.astype(jnp.int32)
        return new._replace(status=status, evals=new.evals + more)

    def _propose(self, state: State, goal: Position) -> tuple[Proposal, jax.Array]:
        """Returns the controller's proposal and its differentiable step size."""
        start, limit = state.position, goal.t
        if self.hybrid:
            # Recomputed steps must encounter the same resets, even if rounding moves a reset
            # slightly. So the goal's time limits the steps only after the last reset.
            limit = jnp.where(start.resets >= goal.resets, limit, jnp.inf)
        horizon = self.horizon(self.functions, self.times, start, state.y)
        given = lax.stop_gradient((state.controller, start, horizon, limit))
        proposal = self.controller.propose(*given)
        h = proposal.h if start.lag is None else proposal.h + start.lag
        return proposal, moving_as(h, proposal.fraction * (horizon - start.t))

    def advance(
        self,
        field: Field,
        state: State,
        goal: Position,
        ys: Any = None,
        tape: Any = None,
        records: Any = None,
        limit: Any = None,
        may_defer: Any = None,
        stragglers: int = 0,
    ) -> Progress:
        """Steps until every lane has stopped or reached `goal`, and fills the buffers it is given.

        With a `limit`, the loop also ends once that many steps have been written to the tape. If
        the number of steps is known, `limit` must be a multiple of the tape's capacity. If
        `may_defer` is set, the loop ends once half of its work has been spent on idle lanes. It
        leaves up to `stragglers` lanes unfinished.
        """

        def unfinished(carry: _Carry) -> jax.Array:
            now = carry.state.unstack()
            active = self.is_active(now, goal)
            going = active.sum(dtype=jnp.int32) > stragglers if stragglers else active.any()
            if may_defer is not None:
                work = now.evals.astype(jnp.float32)
                going &= ~may_defer | (2 * work.mean() >= work.max())
            if carry.tape is not None and limit is not None:
                going &= carry.tape.written < limit
            return going

        def iterate(carry: _Carry) -> _Carry:
            state, step, segment = self.attempt(field, carry.state.unstack(), goal)
            path = self._path(step, segment) if self.problem.options.dense else None
            return _Carry(
                Stacked.of(state),
                None if carry.ys is None else self._write_outputs(carry.ys, step, segment),
                None if carry.tape is None else carry.tape.append(step),
                None if carry.records is None else carry.records.with_step(step, path),
            )

        start = _Carry(Stacked.of(state), ys, tape, records)
        if self.num_steps is None:
            done = while_loop(unfinished, iterate, start)
        elif limit is None:
            done = repeat(self.num_steps, lambda _, carry: iterate(carry), start)
        else:
            fill_tape = partial(repeat, tape.capacity, lambda _, carry: iterate(carry))
            done = while_loop(unfinished, fill_tape, start)
        return Progress(done.state.unstack(), done.ys, done.tape, done.records)

    def run(self, start: State, tape: Tape | None = None, may_defer: Any = None) -> Run:
        """Solves from the first output time to the last. Deferred lanes are still `RUNNING`."""
        count, first, ys = self.num_outputs, start.y[:, None], None
        if self.num_interpolated:
            ys = jnp.pad(first, [(0, 0), (0, count - 1), (0, 0)])
        records, goal = self._empty_records(start), self.final_position()
        end, few = start, self.problem.stragglers
        if not self.problem.types_only:
            now = self.advance(
                self.field, start, goal, ys, tape, records, may_defer=may_defer, stragglers=few
            )
            end, ys, tape, records = self._finish_stragglers(now, goal) if few else now
        last = end.y[:, None]
        ys = jnp.concatenate([first if ys is None else ys[:, :-1], last], 1)
        status = jnp.where(end.status == RUNNING, Status.OK, end.status)
        if may_defer is not None:
            status = jnp.where(self.is_active(end, goal), RUNNING, status)
        reached = end.position.outputs
        if self.problem.may_end_early:
            ys = select(before(reached, count), ys, last)
            reached = jnp.where(status == Status.OK, count, reached)
        t = end.position.t
        if (steep := self.controller.is_too_steep(end.controller, status == Status.OK)) is not None:
            steep &= status != RUNNING
            status = jnp.where(steep, Status.TOO_STEEP, status)
            reached, t = jnp.where(steep, start.position.outputs, reached), zero_unless(~steep, t)
        ys = nan_where(~before(reached, count), ys)
        result = Result(ys, status, end.position.steps, end.evals, t)
        result = result._replace(event_times=records.event_times, pieces=records.pieces)
        if self.problem.num_events:
            return Run(result._replace(event_counts=end.hybrid.events.counts), reached, end, tape)
        return Run(result._replace(end=lax.stop_gradient(result.end)), reached, end, tape)

    def _finish_stragglers(self, now: Progress, goal: Position) -> Progress:
        """Advances the few lanes that are still active to `goal`, as a smaller batch."""
        lanes = chosen_first(self.is_active(now.state, goal), self.problem.stragglers)
        state, ys, records, goal = take((now.state, now.ys, now.records, goal), lanes)
        tape = now.tape and now.tape._replace(slots=take(now.tape.slots, lanes))
        few = self.of_lanes(lanes)
        done = few.advance(few.field, state, goal, ys, tape, records)
        whole = put(now._replace(tape=None), lanes, done._replace(tape=None))
        if now.tape is None:
            return whole
        tape = now.tape.padded(self.blank_step(now.state), done.tape.written)
        return whole._replace(tape=tape._replace(slots=put(tape.slots, lanes, done.tape.slots)))

    def fold_outputs(self, step: Step, visit: Callable[[T, Window], T], value: T) -> T:
        """Applies `value = visit(value, window)` to the outputs that `step` passed."""
        max_outputs = 1 if self.num_steps else self.num_interpolated
        return fold_outputs(step, self.num_outputs, max_outputs, visit, value)

    def _empty_records(self, start: State) -> Records:
        t, kept, piece = start.position.t, self.problem.options.dense, None
        if kept:
            still = self.functions.with_mass(lambda y, t: jnp.zeros_like(y), t)
            dense = self.method.step(still, start.y, start.memory, t, t).dense
            piece = piece_of(self.method.interpolant(Segment(t, t, start.y, dense)), t)
        return empty_records(piece, kept, t, self.problem.num_event_times)

    def _path(self, step: Step, segment: Segment) -> Interpolant:
        return self.method.interpolant(segment)._replace(lag=step.start.lag)

    def _write_outputs(self, ys: jax.Array, step: Step, segment: Segment) -> jax.Array:
        interpolant = self._path(step, segment)

        def visit(ys: jax.Array, window: Window) -> jax.Array:
            return window.write(ys, interpolant(window.read(self.times)))

        return self.fold_outputs(step, visit, ys)


def integrate(problem: Problem, args: Arguments, may_defer: Any = None) -> tuple[Result, None]:
    """Solves the problem without keeping a record for the gradient."""
    loop = Loop.of(problem, args)
    return loop.run(loop.init(args.y0), may_defer=may_defer).result, None
