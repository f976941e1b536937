"""The loop itself: propose a step, compute it, accept or reject it, and see whether to stop."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from .._controllers.base import RUNNING, Attempt, Position
from .._jax.arrays import before, buffer_of, nan_where, select
from .._jax.cpu import any_entry, computed_once
from .._jax.manual_axes import repeat, while_loop
from .._jax.stacked import Stacked
from .._methods.base import Field, Segment, StepStart
from .._solution import Result, Status
from .._tracing.functions import Arrays
from .dense_output import T, Window, fold_outputs
from .problem import Problem
from .state import State, Step, Tape


class _Carry(NamedTuple):
    state: Stacked[State]
    ys: jax.Array | None
    tape: Tape | None


class Progress(NamedTuple):
    state: State
    ys: Any  # The buffer of outputs, if one was given.
    tape: Any  # Likewise.


class Run(NamedTuple):
    """A finished solve."""

    result: Result
    reached: jax.Array  # How many of its outputs have a value. The others are NaN.
    end: State
    tape: Tape | None


class Loop:
    """A problem together with the values of its invariants and its output times."""

    def __init__(self, problem: Problem, invariants: Arrays, times: jax.Array):
        self.problem, self.invariants, self.times = problem, invariants, times
        self.method, self.num_outputs = problem.method, times.shape[1]
        self.controller = problem.controller(times, problem.perturbed and problem.perturbed.consts)
        self.fsal, self.num_steps = self.method.fsal, self.controller.num_steps

    def call(self, name: str, *args: jax.Array) -> jax.Array:
        """Evaluates one of the solve's functions in every lane."""
        return self.problem.lanes.call(self.problem.functions, name, self.invariants, *args)

    def field(self) -> Field:
        """The field of `State.y`. Call this outside loops, since it does any work before them."""
        sensitivity = self.controller.sensitivity
        if sensitivity is None:
            return partial(self.call, "field")
        functions, captured = sensitivity.functions, sensitivity.captured
        lanes = self.problem.lanes.over_invariants(self.problem.functions, len(captured))
        invariants = lanes.precompute(functions, (*captured, *self.invariants))
        return partial(lanes.call, functions, "field", invariants)

    def solution_part(self, x: jax.Array) -> jax.Array:
        """States or stages, without the controller's directional derivative."""
        return x[..., : x.shape[-1] // 2] if self.controller.sensitivity else x

    def blank_state(self, y0: jax.Array) -> State:
        """The state at the start, apart from what takes evaluations of the field."""
        t = jnp.zeros_like(self.times[:, 0])
        zero = t.astype(jnp.int32)
        return State(
            position=Position(t, outputs=zero + 1, steps=zero),
            y=y0,
            residue=jnp.zeros_like(y0),
            slope=jnp.zeros_like(y0) if self.fsal else None,
            controller=self.controller.blank_state(),
            attempts=zero,
            evals=zero,
            status=zero + RUNNING,
            past=self.method.blank_past(y0, t),
        )

    def blank_step(self, state: State) -> Step:
        """A step with the shapes of those that the tape holds."""
        position, y = state.position, self.solution_part(state.y)
        accepted = jnp.zeros_like(position.steps, bool)
        k, nodes = buffer_of(y, self.method.stages), state.past and state.past.ages
        return Step(position, position, y, k, accepted, nodes=nodes)

    def init(self, y0: jax.Array, field: Field | None = None) -> State:
        if self.controller.sensitivity and self.problem.perturbed:
            y0 = self.controller.sensitivity.extend(y0, self.problem.perturbed.y0)
        field = field or self.field()
        state, start = self.blank_state(y0), self.controller.init(field, y0)
        state = state._replace(controller=start.state, evals=state.evals + start.evals)
        if not self.fsal:
            return state
        slope = field(y0, state.position.t) if start.slope is None else start.slope
        finite = ~any_entry(~jnp.isfinite(lax.stop_gradient(y0 + 0 * slope)))
        return state._replace(
            slope=slope,
            evals=state.evals + int(start.slope is None),
            status=jnp.where(finite, state.status, Status.NON_FINITE),
        )

    def is_before(self, position: Position, goal: Position) -> jax.Array:
        return self.controller.is_before(position, goal)

    def is_active(self, state: State, goal: Position) -> jax.Array:
        return self.is_before(state.position, goal) & (state.status == RUNNING)

    def segment(self, step: Step) -> Segment:
        t, h = self.controller.interval(self.times, step.start, step.end)
        return Segment(t, h, step.y, step.k, step.nodes)

    def attempt(self, field: Field, old: State, goal: Position) -> tuple[State, Step]:
        """Tries one step in all lanes. Those that are not active compute it too, and ignore it."""
        start = old.position
        end = self.controller.propose(old.controller, start, goal)
        t, h = self.controller.interval(self.times, start, end)
        result = self.method.step(field, StepStart(old.y, old.residue, old.slope, old.past), t, h)
        decision = self.controller.adapt_step_size(
            *lax.stop_gradient((old.controller, Attempt(start, end, old.y, result)))
        )
        active = self.is_active(old, goal)
        accepted = computed_once(decision.accepted & active)
        y0, k = self.solution_part(old.y), self.solution_part(result.k)
        step = Step(start, end, y0, k, accepted, nodes=result.nodes)
        sensitivity = self.controller.sensitivity
        y = sensitivity.disturb(result.y) if sensitivity else result.y
        new = State(
            position=select(accepted, end, start),
            y=select(accepted, y, old.y),
            residue=select(accepted, result.residue, old.residue),
            slope=select(accepted, result.slope, old.slope),
            controller=decision.state,
            attempts=jnp.where(accepted & (end.outputs > start.outputs), 0, old.attempts + 1),
            evals=old.evals + self.method.evals,
            status=decision.status,
            past=select(accepted, result.past, old.past),
        )
        new = self.apply_stops(new, jnp.where(accepted, t + h, t), accepted)
        kept = {
            name: select(active, getattr(new, name), getattr(old, name))
            for name in ("controller", "attempts", "evals", "status")
        }
        return new._replace(**kept), step

    def apply_stops(self, state: State, t: jax.Array, accepted: jax.Array) -> State:
        """The state after an attempt, with the status of the first stop condition that holds."""
        for stop in self.problem.stops:
            asked = (state.status == RUNNING) & (accepted | (stop.status != Status.OK))
            holds = stop.holds(state._replace(y=self.solution_part(state.y)), t, self.call)
            state = state._replace(status=jnp.where(asked & holds, stop.status, state.status))
        return state

    def advance(
        self, state: State, goal: Position, ys: Any = None, tape: Any = None, limit: Any = None
    ) -> Progress:
        """Steps until every lane has stopped or reached `goal`, and fills any `ys` and `tape`.

        With a `limit`, it also ends once that many steps were written to the tape. Where the
        number of steps is known, that must be a multiple of the tape's capacity.
        """
        field = self.field()

        def unfinished(carry: _Carry) -> jax.Array:
            going = self.is_active(carry.state.unstack(), goal).any()
            return (
                going
                if carry.tape is None or limit is None
                else going & (carry.tape.written < limit)
            )

        def iterate(carry: _Carry) -> _Carry:
            state, step = self.attempt(field, carry.state.unstack(), goal)
            return _Carry(
                Stacked.of(state),
                None if carry.ys is None else self._write_outputs(carry.ys, step),
                None if carry.tape is None else carry.tape.append(step),
            )

        start = _Carry(Stacked.of(state), ys, tape)
        if self.num_steps is None:
            done = while_loop(unfinished, iterate, start)
        elif limit is None:
            done = repeat(self.num_steps, lambda _, carry: iterate(carry), start)
        else:
            fill_tape = partial(repeat, tape.capacity, lambda _, carry: iterate(carry))
            done = while_loop(unfinished, fill_tape, start)
        return Progress(done.state.unstack(), done.ys, done.tape)

    def run(self, start: State, tape: Tape | None = None) -> Run:
        """Solves from the first output time to the last."""
        count, y0 = self.num_outputs, self.solution_part(start.y)
        ys = buffer_of(y0, count) if count > 2 else None
        end, ys, tape = self.advance(start, self.controller.final_position(), ys, tape)
        run = self.finish([y0[:, None], *([] if ys is None else [ys[:, 1:-1]])], end, tape)
        t, _ = self.controller.interval(self.times, end.position, end.position)
        t = lax.stop_gradient(jnp.where(end.status == RUNNING, self.times[:, -1], t))
        return run._replace(result=run.result._replace(end=t))

    def finish(self, outputs: list[jax.Array], end: State, tape: Tape | None) -> Run:
        """The run that came to `end`, from all outputs but the last, in pieces."""
        count, last = self.num_outputs, self.solution_part(end.y)[:, None]
        ys = jnp.concatenate([*outputs, last], 1)
        status = jnp.where(end.status == RUNNING, Status.OK, end.status)
        reached = end.position.outputs
        if self.problem.may_succeed_early:
            ys = select(before(reached, count), ys, last)
            reached = jnp.where(status == Status.OK, count, reached)
        ys = nan_where(~before(reached, count), ys)
        result = Result(ys, status, end.position.steps, end.evals, end.position.t)
        return Run(result, reached, end, tape)

    def fold_outputs(self, step: Step, visit: Callable[[T, Window], T], value: T) -> T:
        """Applies `value = visit(value, window)` to the outputs that `step` passed."""
        # A hybrid solve also interpolates its first output, and no solve its last.
        most = 1 if self.num_steps else self.num_outputs - (1 if self.problem.resets else 2)
        return fold_outputs(step, self.num_outputs, most, self.problem.on_cpu, visit, value)

    def _write_outputs(self, ys: jax.Array, step: Step) -> jax.Array:
        interpolant = self.method.interpolant(self.segment(step))

        def visit(ys: jax.Array, window: Window) -> jax.Array:
            return window.write(ys, interpolant(window.read(self.times)))

        return self.fold_outputs(step, visit, ys)
