"""The exact gradient of the accepted steps, in memory that a checkpoint budget bounds.

The tape holds the last steps of a solve. Earlier ones are stepped through again: from the latest
checkpoint, half the way is walked and a checkpoint left there, until the rest fits on the tape.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import compress
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from . import cpu
from .base import keep, read_cotangent, spoil
from .field import Prepared
from .problem import Problem
from .records import Packed, Record, Step, Walk, blank, read, select, write
from .schedules import column
from .sharding import require_varying, while_loop
from .solution import Status
from .stepping import Stepper, combine, pick

_DEPTH = 12  # Halvings. Beyond 2^11 tapes of steps the result is still right, but slower.


class _Sums(NamedTuple):
    """Cotangents so far: of the state where the pass stands, the times and the prepared values."""

    y: jax.Array
    times: jax.Array
    prepared: list[jax.Array]


class _Backward:
    def __init__(
        self,
        problem: Problem,
        prepared: Prepared,
        y0: jax.Array,
        times: jax.Array,
        ys_bar: jax.Array,
        last: jax.Array,
    ):
        self.problem, self.prepared = problem, prepared
        self.y0, self.times, self.ys_bar, self.last = y0, times, ys_bar, last
        # Rounding may send a second pass down slightly other steps than the first.
        control = problem.control._replace(mxstep=2 * problem.control.mxstep)
        self.stepper = Stepper(replace(problem, control=control), prepared.values, times)

    def undo_stage(self, y: jax.Array, t: jax.Array, k_bar: jax.Array) -> tuple:
        """The field's pullback: cotangents of the prepared values, the state and the time."""

        def rate(moving: list[Any], y: jax.Array, time: jax.Array) -> jax.Array:
            time = time if self.problem.moving[1] else t
            return self.problem.rate(self.prepared.replace(moving), y, time)

        def pull() -> tuple:
            return jax.vjp(rate, self.prepared.moving, y, t)[1](k_bar)

        return cpu.with_plain_matmuls(pull) if self.problem.cpu else pull()

    def undo_step(self, sums: _Sums, step: Step) -> _Sums:
        """Pulls the cotangents back over one step, with one pullback of the field a stage."""
        stepper, tableau = self.stepper, self.problem.tableau
        times_move, dense = self.problem.moving[1], self.times.shape[1] > 2
        live = step.taken & (step.at.outputs <= self.last)
        # Other lanes stand at their start, where the field is finite, with a zero cotangent.
        y, k, y_bar = select(live, step.y, self.y0), keep(step.k, live), keep(sums.y, live)
        (t, h), unplace = jax.vjp(lambda s: stepper.schedule.place(s, step.at, step.to), self.times)
        t, h = keep(t, live), keep(h, live)

        bars = jax.tree.map(jnp.zeros_like, (y, k, t, h))
        times_bar = sums.times
        if dense:

            def visit(carry: tuple, index: Any, wanted: jax.Array) -> tuple:
                bars, times_bar = carry
                at = jnp.where(wanted, self.times[index], t[:, None])
                _, pull = jax.vjp(stepper.interpolate, y, k, t, h, at)
                *more, at_bar = pull(keep(self.ys_bar[index], wanted))
                times_bar = times_bar.at[index].add(at_bar) if times_move else times_bar
                return jax.tree.map(jnp.add, bars, tuple(more)), times_bar

            bars, times_bar = stepper.over_outputs(
                step._replace(taken=live), visit, (bars, times_bar)
            )
        dense_y_bar, dense_k_bar, t_bar, h_bar = bars

        def stage(carry: tuple) -> tuple:
            i, inputs_bar, t_bar, h_bar, prepared_bar = carry
            per_time = pick(tableau.b, i, y.dtype) * y_bar
            per_time += combine(pick(tableau.a.T, i, y.dtype), inputs_bar)
            k_bar = column(h, y) * per_time + (read(dense_k_bar, i) if dense else 0)
            more, input_bar, time_bar = self.undo_stage(*stepper.stage_input(i, y, k, t, h), k_bar)
            if times_move:
                direct = (per_time * read(k, i)).real.sum(1)
                t_bar += time_bar
                h_bar += pick(tableau.c, i, t.dtype) * time_bar + direct
            prepared_bar = jax.tree.map(jnp.add, prepared_bar, more)
            return i - 1, write(inputs_bar, i, keep(input_bar, live)), t_bar, h_bar, prepared_bar

        # A last stage that only serves the next step and the interpolant may have no cotangent.
        top = len(tableau.b) - 1 - (0 if dense else stepper.schedule.first_stage)
        carry = top, jnp.zeros_like(k), t_bar, h_bar, sums.prepared
        _, inputs_bar, t_bar, h_bar, prepared_bar = while_loop(lambda c: c[0] >= 0, stage, carry)
        if times_move:
            times_bar += unplace((keep(t_bar, live), keep(h_bar, live)))[0]
        return _Sums(sums.y + dense_y_bar + inputs_bar.sum(1), times_bar, prepared_bar)

    def undo_tape(self, sums: _Sums, tape: Packed, count: jax.Array) -> _Sums:
        length = tape.y.shape[1]

        def body(carry: tuple) -> tuple:
            i, sums = carry
            return i - 1, self.undo_step(sums, Step.unpack(read(tape, (i - 1) % length)))

        oldest = jnp.maximum(count - (length - 1), 0)
        return while_loop(lambda carry: carry[0] > oldest, body, (count, sums))[1]

    def undo_solve(self, sums: _Sums, record: Record) -> tuple[_Sums, jax.Array]:
        """Returns the cotangents at the start, and the lanes whose steps could not be repeated."""
        usable = self.last > 0
        length = record.tape.y.shape[1]
        budget = length - 1
        count = jnp.where(usable.any(), record.rounds[0], 0)
        lost = jnp.zeros_like(usable)
        if self.problem.steps and self.problem.steps * (self.times.shape[1] - 1) <= budget:
            return self.undo_tape(sums, record.tape, count), lost

        start = Walk.unpack(record.start).at

        def body(carry: tuple) -> tuple:
            # `gaps` has the rounds from each checkpoint to the next, or from the top one to `goal`.
            # The tape holds `count` rounds from the top checkpoint on, or none.
            sums, tape, count, goal, stack, gaps, top, lost = carry
            sums = self.undo_tape(sums, tape, count)
            missed = jnp.maximum(count - budget, 0)
            oldest = select(usable, Step.unpack(read(tape, missed % length)).at, start)
            goal = select(count > 0, oldest, goal)
            gaps = jnp.where(count > 0, gaps.at[top].set(missed), gaps)
            top = jnp.where(gaps[top] == 0, top - 1, top)

            gap = gaps[top]
            halve = (gap > budget) & (top < _DEPTH - 1)
            half = (gap + budget) // (2 * budget) * budget  # In whole tapes.
            limit = jnp.where(halve, half, jnp.iinfo(jnp.int32).max)
            walk = Walk.unpack(read(stack, jnp.maximum(top, 0)))
            walk, _, tape, count = self.stepper.advance(walk, goal, limit * (top >= 0), tape=tape)
            behind = self.stepper.schedule.behind(walk.at, goal) & (top >= 0)
            lost |= behind & (walk.status != Status.OK)

            push = (behind & (walk.status == Status.OK)).any()
            stack = write(
                stack, top + 1, walk.pack()
            )  # Harmless above the top; the stack has a spare.
            gaps = gaps.at[top + 1].set(gap - count).at[top].set(count)
            return sums, tape, count * ~push, goal, stack, gaps, top + push, lost

        stack = write(blank(record.start, _DEPTH + 1), jnp.int32(0), record.start)
        gaps = jnp.zeros(_DEPTH + 1, jnp.int32)
        carry = sums, record.tape, count, start, stack, gaps, jnp.int32(0), lost
        carry = while_loop(lambda carry: carry[6] >= 0, body, carry)
        return carry[0], carry[-1]


def pull_back(problem: Problem, lane_args: tuple, consts: Sequence[Any]) -> tuple[Any, list[Any]]:
    """Returns the cotangents of `(y0, times)`, and those of the perturbed constants."""
    y0, times, record, ys_bar = lane_args
    moving = problem.moving[2:]
    require_varying(list(compress(consts, moving)), y0)
    ys_bar, last, spoiled = read_cotangent(ys_bar, record.reached)
    usable = last > 0
    y0, times = problem.borrow(y0, usable), problem.borrow(times, usable)
    consts = [problem.borrow(const, usable, i) for i, const in enumerate(consts)]

    prepared = Prepared(problem.field, problem.prepare, consts, moving)
    sums = _Sums(ys_bar[:, -1], jnp.zeros_like(times), prepared.zero_sums())
    sums, lost = _Backward(problem, prepared, y0, times, ys_bar, last).undo_solve(sums, record)
    spoiled |= lost

    lane_bars = spoil(sums.y + ys_bar[:, 0], spoiled), spoil(keep(sums.times, usable), spoiled)
    numbers = compress(range(len(consts)), moving)
    const_bars = [
        spoil(keep(bar, problem.any_lane(usable, i)), problem.any_lane(spoiled, i))
        for i, bar in zip(numbers, prepared.pull_back(sums.prepared), strict=True)
    ]
    return lane_bars, const_bars
