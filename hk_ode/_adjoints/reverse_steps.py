"""Carries cotangents backwards over recorded steps: the exact derivative of what was computed."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp

from .._jax import cpu
from .._jax.arrays import buffer_of, select, zero_unless
from .._jax.manual_axes import repeat, while_loop
from .._jax.trees import merge
from .._loop.dense_output import Window, has_outputs
from .._loop.loop import Loop
from .._loop.state import Step, Tape
from .._methods.adams import PastCotangent, pull_back_past
from .._methods.base import FieldVjp, Interpolant, Segment
from .._tracing.functions import Arrays, DifferentiatedInvariants
from .failure import OutputCotangent

Path = TypeVar("Path", Segment, Interpolant)
# (the perturbed invariants, the solver's time) -> the field's time
Clock = Callable[[Arrays, jax.Array], jax.Array]


class Cotangents(NamedTuple):
    """What the backward pass has gathered so far."""

    y: jax.Array  # Of the state at the position that it has come back to.
    times: jax.Array
    invariants: Arrays
    t: Any = None  # Of the time at that position, in a hybrid solve.
    past: PastCotangent | None = None  # With a multistep method.


class _Carry(NamedTuple):
    done: jax.Array  # How many steps the pass has gone back.
    bars: Cotangents


class ReverseSteps:
    def __init__(
        self,
        loop: Loop,
        invariants: DifferentiatedInvariants,
        y0: jax.Array,
        outputs: OutputCotangent,
    ):
        self.loop, self.invariants, self.y0, self.outputs = loop, invariants, y0, outputs

    @property
    def through_time(self) -> bool:
        """Whether the times of steps have a derivative."""
        assert self.loop.problem.perturbed is not None
        return self.loop.problem.perturbed.times

    def zero_cotangents(self, y_bar: jax.Array, end_bar: jax.Array | None) -> Cotangents:
        """Those at the end of the solve, from the cotangents of its last state and time."""
        times_bar, method, past = jnp.zeros_like(self.loop.times), self.loop.method, None
        if method.blank_past(y_bar, times_bar[:, 0]) is not None:
            past = PastCotangent(buffer_of(y_bar, method.stages - 1), times_bar[:, 0])
        return Cotangents(y_bar, times_bar, self.invariants.zero_cotangents(), past=past)

    def over_first_slope(self, bars: Cotangents, needed: jax.Array) -> Cotangents:
        """A multistep method takes that slope before its first step, and not within it."""
        if bars.past is None:
            return bars
        field_vjp = self._field_vjp(needed, lambda _, t: t)
        share, y_bar, _ = field_vjp(self.y0, jnp.zeros_like(bars.past.h), bars.past.k[:, 0])
        total = jax.tree.map(lambda sum_, x: sum_ + x.astype(sum_.dtype), bars.invariants, share)
        return bars._replace(y=bars.y + y_bar, invariants=total)

    def over_tape(self, bars: Cotangents, tape: Tape) -> tuple[Cotangents, Tape]:
        """Goes back over all steps that are still on the tape, and returns it empty."""
        count, step = tape.own_steps(in_step=self.loop.num_steps is not None)

        def body(carry: _Carry) -> _Carry:
            return _Carry(carry.done + 1, self._over_step(carry.bars, step(carry.done)))

        start = _Carry(jnp.zeros_like(count), bars)
        if self.loop.num_steps is None:
            end = while_loop(lambda carry: carry.done < count, body, start)
        else:
            count = jnp.int32(tape.capacity)
            end = repeat(tape.capacity, lambda _, carry: body(carry), start)
        # This 0 depends on the loop, so XLA knows that later writes follow it, and copies no tape.
        return end.bars, tape._replace(written=end.done - count)

    def _over_step(self, bars: Cotangents, step: Step) -> Cotangents:
        loop, needed = self.loop, self._needs(step)
        interval, interval_vjp = jax.vjp(
            lambda times: loop.controller.interval(times, step.start, step.end), loop.times
        )
        segment = self._segment_if(needed, Segment(*interval, step.y, step.k, step.nodes))
        bar, times_bar = jax.tree.map(jnp.zeros_like, segment), bars.times
        if loop.num_outputs > 2:
            bar, times_bar = self._over_outputs(
                step._replace(accepted=needed), segment, bar, times_bar
            )
        elif bars.past is None:
            bar = bar._replace(k=None)
        if bars.past is not None:
            bar = bar._replace(k=bar.k + zero_unless(needed, pull_back_past(segment, bars.past)))
        interpolated = has_outputs(step, loop.num_outputs)
        bar, invariants_bar = self._over_stages(
            needed, segment, bars, bar, interpolated, lambda _, t: t
        )
        if self.through_time:
            (share,) = interval_vjp((zero_unless(needed, bar.t), zero_unless(needed, bar.h)))
            times_bar += share
        past = bars.past and select(needed, PastCotangent(bar.k[:, :-1], segment.h), bars.past)
        return Cotangents(select(needed, bar.y, bars.y), times_bar, invariants_bar, past=past)

    def _needs(self, step: Step) -> jax.Array:
        return step.accepted & (step.start.outputs <= self.outputs.last)

    def _segment_if(self, needed: jax.Array, segment: Segment) -> Segment:
        """The other lanes compute too, with a cotangent of 0. Their step may hold NaN, and 0 * NaN
        would reach shared parameters. So they get an empty step at y0, where the field is finite.
        """
        empty = jax.tree.map(jnp.zeros_like, segment)._replace(y=self.y0)
        return select(needed, segment, empty)

    def _over_stages(
        self,
        needed: jax.Array,
        segment: Segment,
        bars: Cotangents,
        bar: Segment,
        interpolated: Any,
        clock: Clock,
    ) -> tuple[Segment, Arrays]:
        """The whole cotangent of `segment`, and those of the invariants with its share added."""
        problem, field_vjp = self.loop.problem, self._field_vjp(needed, clock)
        if not self.through_time:
            bar = bar._replace(t=None, h=None)
        end_bar = zero_unless(needed, bars.y)
        # A stage costs an accelerator less than it does to ask the host how many are needed.
        interpolated = interpolated if problem.on_cpu else True
        return problem.method.pull_back(
            field_vjp, segment, end_bar, bar, bars.invariants, interpolated
        )

    def _field_vjp(self, needed: jax.Array, clock: Clock) -> FieldVjp:
        problem = self.loop.problem

        def field_vjp(y: jax.Array, t: jax.Array, slope_bar: jax.Array) -> Any:
            def field(perturbed: Arrays, y: jax.Array, time: jax.Array) -> jax.Array:
                invariants = merge(perturbed, self.invariants.values)
                # Closing over `t` spares its derivative where nobody asked for it.
                time = clock(perturbed, time if self.through_time else t)
                return problem.lanes.call(problem.functions, "field", invariants, y, time)

            invariants_bar, y_bar, t_bar = self._vjp(field, slope_bar, y, t)
            return invariants_bar, zero_unless(needed, y_bar), t_bar

        return field_vjp

    def _over_outputs(
        self, step: Step, path: Path, bar: Path, times_bar: jax.Array
    ) -> tuple[Path, jax.Array]:
        """Adds what the outputs within a step give to the cotangents of it and of their times."""

        def states(path: Path, times: jax.Array) -> jax.Array:
            return (path if isinstance(path, Interpolant) else self.loop.method.interpolant(path))(
                times
            )

        def visit(so_far: tuple[Path, jax.Array], window: Window) -> tuple[Path, jax.Array]:
            bar, times_bar = so_far
            times = jnp.where(window.in_step, self.loop.times[window.at], path.t[:, None])
            _, vjp = jax.vjp(states, path, times)
            share, window_bar = vjp(zero_unless(window.in_step, self.outputs.ys[window.at]))
            if self.through_time:
                times_bar = times_bar.at[window.at].add(window_bar)
            return jax.tree.map(jnp.add, bar, share), times_bar

        return self.loop.fold_outputs(step, visit, (bar, times_bar))

    def _vjp(self, fn: Callable[..., Any], result_bar: Any, *args: Any) -> Any:
        """The cotangents of the arguments of `fn(perturbed invariants, *args)`."""

        def pull_back() -> Any:
            _, vjp = jax.vjp(fn, self.invariants.perturbed, *args)
            return vjp(result_bar)

        return cpu.with_plain_matmuls(pull_back) if self.loop.problem.on_cpu else pull_back()
