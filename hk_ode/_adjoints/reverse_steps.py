"""Carries cotangents backwards over recorded steps: the exact derivative of what was computed."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp

from .._jax import cpu
from .._jax.arrays import select, zero_unless
from .._jax.manual_axes import repeat, while_loop
from .._jax.trees import merge
from .._loop.dense_output import Window, has_outputs
from .._loop.loop import Loop
from .._loop.state import Step, Tape
from .._methods.base import Interpolant, Segment
from .._tracing.functions import Arrays, DifferentiatedInvariants
from .failure import OutputCotangent

Path = TypeVar("Path", Segment, Interpolant)


class Cotangents(NamedTuple):
    """What the backward pass has gathered so far."""

    y: jax.Array  # Of the state at the position that it has come back to.
    times: jax.Array
    invariants: Arrays
    t: Any = None  # Of the time at that position, in a hybrid solve.
    past: Any = None  # Of what a multistep method took over from the steps before that position.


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
        return Cotangents(y_bar, jnp.zeros_like(self.loop.times), self.invariants.zero_cotangents())

    def over_tape(self, bars: Cotangents, tape: Tape) -> tuple[Cotangents, Tape]:
        """Goes back over all steps that are still on the tape, and returns it empty."""
        count, step = tape.own_steps(in_step=self.loop.num_steps is not None)

        def body(carry: _Carry) -> _Carry:
            return _Carry(carry.done + 1, self._over_step(carry.bars, step(carry.done)))

        start = _Carry(jnp.zeros_like(count), bars)
        if self.loop.num_steps is None:
            end = while_loop(lambda c: self._goes_on(c.bars, c.done < count), body, start)
        else:
            count = jnp.int32(tape.capacity)
            end = repeat(tape.capacity, lambda _, carry: body(carry), start)
        # This 0 depends on the loop, so XLA knows that later writes follow it, and copies no tape.
        return end.bars, tape._replace(written=jnp.minimum(end.done - count, 0))

    def _goes_on(self, bars: Cotangents, steps_left: jax.Array) -> jax.Array:
        return steps_left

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
        else:
            bar = bar._replace(k=None)
        bar, bars = self._over_method(step, segment, bars, bar)
        if self.through_time:
            (share,) = interval_vjp((zero_unless(needed, bar.t), zero_unless(needed, bar.h)))
            times_bar += share
        return bars._replace(times=times_bar)

    def _over_method(
        self, step: Step, segment: Segment, bars: Cotangents, bar: Segment
    ) -> tuple[Segment, Cotangents]:
        """From the cotangent that outputs give `segment`: its whole one, and `bars` before it."""
        needed, interpolated = self._needs(step), has_outputs(step, self.loop.num_outputs)
        bar, invariants_bar = self._over_stages(
            needed, segment, bars, bar, interpolated, lambda _, t: t
        )
        return bar, bars._replace(y=select(needed, bar.y, bars.y), invariants=invariants_bar)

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
        clock: Callable[[Arrays, jax.Array], jax.Array],
    ) -> tuple[Segment, Arrays]:
        """The whole cotangent of `segment`, and those of the invariants with its share added.

        `clock` gives the field's time, from the perturbed invariants and the solver's time.
        """
        problem = self.loop.problem

        def field_vjp(y: jax.Array, t: jax.Array, slope_bar: jax.Array) -> Any:
            def field(perturbed: Arrays, y: jax.Array, time: jax.Array) -> jax.Array:
                invariants = merge(perturbed, self.invariants.values)
                # Closing over `t` spares its derivative where nobody asked for it.
                time = clock(perturbed, time if self.through_time else t)
                return problem.lanes.call(problem.functions, "field", invariants, y, time)

            invariants_bar, y_bar, t_bar = self._vjp(field, slope_bar, y, t)
            return invariants_bar, zero_unless(needed, y_bar), t_bar

        if not self.through_time:
            bar = bar._replace(t=None, h=None)
        end_bar = zero_unless(needed, bars.y)
        # A stage costs an accelerator less than it does to ask the host how many are needed.
        interpolated = interpolated if problem.on_cpu else True
        return problem.method.pull_back(
            field_vjp, segment, end_bar, bar, bars.invariants, interpolated
        )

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
            times = jnp.where(window.in_step, window.read(self.loop.times), path.t[:, None])
            _, vjp = jax.vjp(states, path, times)
            share, window_bar = vjp(zero_unless(window.in_step, window.read(self.outputs.ys)))
            if self.through_time:
                times_bar = window.write(times_bar, window.read(times_bar) + window_bar)
            return jax.tree.map(jnp.add, bar, share), times_bar

        return self.loop.fold_outputs(step, visit, (bar, times_bar))

    def _vjp(self, fn: Callable[..., Any], result_bar: Any, *args: Any) -> Any:
        """The cotangents of the arguments of `fn(perturbed invariants, *args)`."""

        def pull_back() -> Any:
            _, vjp = jax.vjp(fn, self.invariants.perturbed, *args)
            return vjp(result_bar)

        return cpu.with_plain_matmuls(pull_back) if self.loop.problem.on_cpu else pull_back()
