"""Backpropagates through recorded steps, which gives the exact derivative of what was computed."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from .._controllers.base import Position
from .._jax import cpu
from .._jax.arrays import chosen_first, select, zero_unless
from .._jax.manual_axes import repeat, while_loop
from .._jax.trees import merge, only, put, take
from .._loop.dense_output import Window, has_outputs
from .._loop.loop import Loop
from .._loop.resets import NO_RESET, SEARCHED_SWITCH, ResetFunctions
from .._loop.state import Step, Tape
from .._methods.base import Field, Interpolant, Segment, StepCotangent
from .._tracing.functions import DifferentiatedInvariants
from .cotangents import Cotangents, Differentiable
from .failure import OutputCotangent
from .reverse_resets import over_event, over_updates


class _Carry(NamedTuple):
    done: jax.Array  # How many steps have been reversed, per lane or for all lanes.
    at_start: Any  # Whether a lane reverses the method's start next; `None` if no lane ever does.
    bars: Cotangents


class _FieldVjp(NamedTuple):
    """A `FieldVjp` for the `needed` lanes, in a step from `start`."""

    functions: Differentiable
    needed: jax.Array
    start: Position
    needs_time: bool  # Whether a derivative with respect to the time is taken.

    @property
    def field(self) -> Field:
        return self._field(ResetFunctions(self.functions.problem, self.functions.invariants.values))

    def __call__(self, fn: Callable[[Field, Any], Any], x: Any) -> Any:
        return self.functions.vjp(lambda functions, x: fn(self._field(functions), x), x)

    def _field(self, functions: ResetFunctions) -> Field:
        clocked = functions.clocked(partial(functions.call, "field"), self.start.jumps)

        def field(y: jax.Array, t: jax.Array) -> jax.Array:
            y = select(self.needed, y, lax.stop_gradient(y))
            t = cpu.computed_once(t if self.needs_time else lax.stop_gradient(t))
            return cpu.computed_once(clocked(y, t))

        return functions.with_mass(field, self.start.t)


class ReverseSteps:
    """Backpropagates through a step's reset, its outputs, the step itself, and finally its size.

    Where the method started or restarted, its memory was computed from the state. The pass
    differentiates that computation as a step of length 0, in a separate iteration, so that the
    field's derivative is compiled only once.
    """

    def __init__(
        self,
        loop: Loop,
        invariants: DifferentiatedInvariants,
        y0: jax.Array,
        outputs: OutputCotangent,
        event_times_bar: jax.Array | None,
    ):
        self.event_times_bar = event_times_bar
        self.loop, self.y0, self.outputs, problem = loop, y0, outputs, loop.problem
        self.functions = Differentiable(problem, invariants)
        self.blank_saved = loop.method.blank_saved(y0, jnp.zeros_like(loop.times[:, 0]))
        assert problem.perturbed is not None
        self.through_time = problem.perturbed.times or problem.has_roots
        for name in problem.functions.keys() & {"jump_time", "switch_time"}:
            own = problem.functions.own_invariants(name, invariants.perturbed)
            self.through_time |= any(x is not None for x in own)

    def last_cotangents(self, y_bar: jax.Array, t_bar: jax.Array | None) -> Cotangents:
        """Returns the cotangents at the end of the solve, given those of the state and time."""
        times, memory = jnp.zeros_like(self.loop.times), None
        if self.loop.method.differentiates_memory:
            memory = jax.tree.map(jnp.zeros_like, self.blank_saved)
        if self.through_time and t_bar is None:
            t_bar = times[:, 0]
        return Cotangents(y_bar, memory, t_bar, times, self.functions.invariants.zero_cotangents())

    def over_tape(self, bars: Cotangents, tape: Tape) -> tuple[Cotangents, Tape]:
        """Backpropagates through all steps still on the tape, and returns the tape empty."""
        starts, stragglers = self.loop.method.differentiates_memory, self.loop.problem.stragglers
        zero = jnp.zeros_like(tape.written, shape=len(self.y0) if starts else 1)
        carry = _Carry(zero, zero > 0 if starts else None, bars)
        carry, left = self._over_steps(carry, tape, stragglers)
        if stragglers:
            carry, left = self._over_stragglers(carry, tape, chosen_first(left > 0, stragglers))
        # This 0 depends on the loop, so XLA orders later writes after it and does not copy the
        # tape.
        return carry.bars, tape._replace(written=jnp.maximum(left[0], 0))

    def _over_stragglers(
        self, carry: _Carry, tape: Tape, lanes: jax.Array
    ) -> tuple[_Carry, jax.Array]:
        """Runs `_over_steps` on the remaining steps of these `lanes`."""
        loop, mapped = self.loop.of_lanes(lanes), self.loop.problem.mapped_invariants
        given = take((self.y0, self.outputs, self.event_times_bar), lanes)
        few = ReverseSteps(loop, self.functions.invariants.at(loop.invariants), *given)
        # The cotangents of shared invariants keep accumulating.
        totals = carry.bars.invariants
        per_lane = carry.bars._replace(invariants=only(mapped, totals))
        bars = take(per_lane, lanes)
        bars = bars._replace(invariants=merge(bars.invariants, totals))
        counters = carry[:2] if carry.at_start is None else take(carry[:2], lanes)
        tape = tape._replace(slots=take(tape.slots, lanes))
        (*_, bars), left = few._over_steps(_Carry(*counters, bars), tape, 0)
        whole = put(per_lane, lanes, bars._replace(invariants=only(mapped, bars.invariants)))
        whole = whole._replace(invariants=merge(whole.invariants, bars.invariants))
        return carry._replace(bars=whole), left

    def _over_steps(self, start: _Carry, tape: Tape, stragglers: int) -> tuple[_Carry, jax.Array]:
        """Backpropagates until at most `stragglers` lanes have steps left.

        Returns the carry, and how many steps each lane has left.
        """
        starts = self.loop.method.differentiates_memory
        in_step = self.loop.num_steps is not None and not starts
        counts, step_before = tape.own_steps(in_step)

        def body(carry: _Carry) -> _Carry:
            step = step_before(carry.done)
            if not starts:
                return _Carry(carry.done + 1, None, self._over_step(carry.bars, step))
            bars = self._over_step(carry.bars, select(carry.at_start, self._emptied(step), step))
            memory = jax.tree.map(partial(zero_unless, ~carry.at_start), bars.memory)
            first = (step.start.steps == 0) | (step.reset.follows_reset if step.reset else False)
            at_start = step.accepted & first & ~carry.at_start
            done = jnp.where(at_start, carry.done, carry.done + 1)
            return _Carry(done, at_start, bars._replace(memory=memory))

        def unfinished(carry: _Carry) -> jax.Array:
            going = carry.done < counts
            return going.sum(dtype=jnp.int32) > stragglers if stragglers else going.any()

        if in_step:
            end = repeat(tape.capacity, lambda _, carry: body(carry), start)
        else:
            end = while_loop(unfinished, body, start)
        return end, counts - end.done

    def _emptied(self, step: Step) -> Step:
        """Returns a step of length 0 from a blank memory, at the start of `step`."""
        zero, reset = jnp.zeros_like(step.h), step.reset
        reset = reset and reset._replace(cause=jnp.full_like(reset.cause, NO_RESET))
        return step._replace(
            end=step.start, h=zero, fraction=zero, saved=self.blank_saved, reset=reset
        )

    def _over_step(self, old: Cotangents, step: Step) -> Cotangents:
        loop, method = self.loop, self.loop.method
        needed = step.accepted & (step.start.outputs <= self.outputs.last)
        step = step._replace(accepted=needed)
        only_needed = partial(jax.tree.map, partial(zero_unless, needed))
        # Lanes that are not needed compute too, with a cotangent of 0. Their step may hold NaN, and
        # 0 * NaN would reach shared parameters. So they get an empty step at y0, where the field is
        # finite.
        start, h = only_needed((step.start, step.h))
        y, saved = select(needed, (step.y, step.saved), (self.y0, self.blank_saved))
        needs_time = self.through_time or method.traits.implicit
        field_vjp = _FieldVjp(self.functions, needed, start, needs_time)
        dense, pull_back = method.linearize(field_vjp, Segment(start.t, h, y, saved))

        bars = old._replace(
            y=only_needed(old.y), memory=only_needed(old.memory), t=only_needed(old.t)
        )
        bars, bar, interpolated = self._over_uses(step, Segment(start.t, h, y, dense), bars)
        # The step ends at `t + h`.
        t_bar, h_bar = (bar.t + bars.t, bar.h + bars.t) if self.through_time else (None, None)
        given = StepCotangent(bars.y, bars.memory, bar._replace(t=t_bar, h=h_bar), interpolated)
        (t_bar, h_bar, y_bar, memory_bar), total = pull_back(given, bars.invariants)
        bars = bars._replace(invariants=total)

        if self.through_time:
            # The zero step that stands for a start has a fixed size, whose cotangent may be
            # infinite.
            horizon_bar = zero_unless(needed & (step.fraction != 0), step.fraction * h_bar)
            horizon = partial(loop.horizon, position=start, y=y)
            times_bar, bars = self.functions.pull_back(horizon, loop.times, horizon_bar, bars)
            t_bar, bars = t_bar - horizon_bar, bars._replace(times=bars.times + times_bar)
        y_bar, memory_bar, t_bar = select(needed, (y_bar, memory_bar, t_bar), old[:3])
        return bars._replace(y=y_bar, memory=memory_bar, t=t_bar)

    def _over_uses(
        self, step: Step, segment: Segment, bars: Cotangents
    ) -> tuple[Cotangents, Segment, Any]:
        """Backpropagates through a step's reset and outputs.

        Returns the cotangents at the step's own end, the cotangent of `segment`, and whether any
        lane read the interpolant.
        """
        loop, has_roots = self.loop, self.loop.problem.has_roots
        if step.reset:
            used = step.accepted & (step.end.outputs <= self.outputs.last)
            cause = jnp.where(used, step.reset.cause, NO_RESET)
            bars = over_updates(self.functions, step, cause, bars)
        if self.event_times_bar is not None:
            slot = step.reset.slot
            own = jnp.take_along_axis(self.event_times_bar, slot[:, None], 1, mode="clip")[:, 0]
            bars = bars._replace(t=bars.t + zero_unless((cause != NO_RESET) & (slot >= 0), own))
        if not (loop.num_interpolated or has_roots):
            return bars, jax.tree.map(jnp.zeros_like, segment._replace(data=None)), False

        def interpolant(segment: Segment) -> Interpolant:
            return loop.method.interpolant(segment)._replace(lag=step.start.lag)

        path, path_vjp = jax.vjp(interpolant, segment)
        bar, interpolated = jax.tree.map(jnp.zeros_like, path), has_outputs(step, loop.num_outputs)
        if has_roots:
            count = loop.problem.num_events
            is_event = (cause != NO_RESET) & (cause < count) | (cause >= count + SEARCHED_SWITCH)
            bars, bar = over_event(self.functions, step, path, is_event, bars)
            interpolated |= is_event.any()
        if loop.num_interpolated:
            bar, times_bar = self._over_outputs(step, path, bar, bars.times)
            bars = bars._replace(times=times_bar)
        (segment_bar,) = path_vjp(bar)
        # The first output is at the start of a step, where only a DAE's projection needs the data.
        if loop.num_outputs == 2 and not has_roots and "mass" not in loop.problem.functions:
            return bars, segment_bar._replace(data=None), False
        # On an accelerator, a stage costs less than the host synchronisation needed to skip it.
        return bars, segment_bar, interpolated if cpu.is_target() else True

    def _over_outputs(
        self, step: Step, path: Interpolant, bar: Interpolant, times_bar: jax.Array
    ) -> tuple[Interpolant, jax.Array]:
        """Pulls the outputs within a step back to its interpolant and to the output times."""

        def visit(so_far: tuple[Any, jax.Array], window: Window) -> tuple[Any, jax.Array]:
            bar, times_bar = so_far
            times = jnp.where(window.in_step, window.read(self.loop.times), path.t[:, None])
            _, vjp = jax.vjp(Interpolant.__call__, path, times)
            own, window_bar = vjp(zero_unless(window.in_step, window.read(self.outputs.ys)))
            if self.through_time:
                times_bar = window.write(times_bar, window.read(times_bar) + window_bar)
            return jax.tree.map(jnp.add, bar, own), times_bar

        return self.loop.fold_outputs(step, visit, (bar, times_bar))
