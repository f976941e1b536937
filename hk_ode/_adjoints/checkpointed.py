"""The exact gradient of the accepted steps, with memory bounded by a budget of checkpoints.

The forward pass keeps its last steps on a tape. Earlier steps are recomputed by bisection: from the
latest checkpoint, the loop runs half of the remaining steps and stores another checkpoint, until
the rest fit on the tape.
"""

import math
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from .._controllers.base import RUNNING, Position
from .._jax.arrays import before, buffer_of, nan_where, read, select, write, zero_unless
from .._jax.manual_axes import require_varying, while_loop
from .._jax.stacked import Stacked
from .._jax.trees import only
from .._loop.hybrid import UNLIMITED
from .._loop.loop import Loop
from .._loop.problem import Arguments, Problem
from .._loop.state import State, Step, Tape
from .._solution import Result
from .._tracing.functions import DifferentiatedInvariants
from .cotangents import Cotangents, Outputs
from .failure import read_cotangent
from .reverse_steps import ReverseSteps

# The maximum depth of the bisection. Beyond 2^11 tapes of steps, the result is correct but slower.
_MAX_DEPTH = 12


class _Record(NamedTuple):
    start: Stacked[State]
    slots: Stacked[Step]  # The slots of the tape.
    written: Any  # The tape's count, repeated for each lane.
    reached: Any  # How many outputs have a value.
    end: Stacked[Position]  # Outputs that the steps did not pass hold the last state.


def forward(problem: Problem, args: Arguments, may_defer: Any = None) -> tuple[Result, _Record]:
    """Returns the solution, and a record for `backward` whose arrays have a leading lane axis."""
    loop = Loop.of(problem, args)
    start = loop.init(args.y0)
    run = loop.run(start, _empty_tape(loop, start), may_defer)
    assert run.tape is not None
    written = jnp.full(len(args.y0), run.tape.written)
    end = Stacked.of(run.end.position)
    return run.result, _Record(Stacked.of(start), run.tape.slots, written, run.reached, end)


def blank_record(problem: Problem) -> Any:
    """Returns a pytree like the record without tracing the loop, which would be slow."""

    def blank() -> _Record:
        loop = Loop(problem, (), jnp.zeros((1, 2), problem.options.dtype))
        start = loop.blank_state(jnp.zeros((1, problem.options.size), problem.options.dtype))
        slots = _empty_tape(loop, start).slots
        return _Record(Stacked.of(start), slots, 0, 0, Stacked.of(start.position))

    return jax.eval_shape(blank)


def _empty_tape(loop: Loop, start: State) -> Tape:
    capacity = loop.problem.checkpoints
    if loop.num_steps:  # Fixed steps are taken a whole tape at a time, so divide them evenly.
        capacity = math.ceil(loop.num_steps / math.ceil(loop.num_steps / capacity))
    return Tape.empty(loop.blank_step(start), capacity)


def backward(problem: Problem, args: Arguments, record: _Record, outputs_bar: Outputs) -> Arguments:
    """Returns the cotangents of the arguments, with `None` for constants that are not perturbed."""
    assert problem.perturbed is not None
    lanes, perturbed = problem.lanes, problem.perturbed.consts
    require_varying(only(perturbed, args.consts), args.y0)
    outputs = read_cotangent(outputs_bar.ys, record.reached)
    given = record.start.unstack().position.outputs  # 1, unless a jump moves the first output.
    # A lane that needs no step may have failed because its arguments are NaN. It still computes
    # with the other lanes, and 0 * NaN would reach shared parameters, so it is given another lane's
    # arguments.
    needed = (outputs.last >= given) & (record.reached > given)
    if outputs_bar.event_times is not None:  # A failed solve still has the times of its events.
        uses_times = (outputs_bar.event_times != 0).any(1)
        outputs = outputs._replace(last=jnp.where(uses_times, outputs.ys.shape[1], outputs.last))
        needed |= uses_times
    y0, times = lanes.fill_in(needed, args.y0), lanes.fill_in(needed, args.times)
    consts = tuple(lanes.fill_in_const(needed, i, x) for i, x in enumerate(args.consts))

    precompute = partial(lanes.precompute, problem.functions)
    invariants = DifferentiatedInvariants(problem.functions, precompute, consts, perturbed)
    # Rounding can differ on recomputation, so a solve that just met the limit may need more steps.
    again = replace(problem, max_attempts=problem.max_attempts and 2 * problem.max_attempts)
    loop = Loop(again, invariants.values, times)
    reverse = ReverseSteps(loop, invariants, y0, outputs, outputs_bar.event_times)

    y_bar = outputs.ys[:, -1]
    if problem.may_end_early:
        held = ~before(record.end.unstack().outputs, loop.num_outputs - 1)
        y_bar += zero_unless(held, outputs.ys[:, :-1]).sum(1)
    bars = reverse.last_cotangents(y_bar, outputs_bar.end)
    tape = Tape(record.slots, jnp.where(needed.any(), record.written[0], 0))
    undefined = outputs.undefined
    if loop.num_steps == tape.capacity:  # No step can have been overwritten.
        bars, _ = reverse.over_tape(bars, tape)
    else:
        bars, diverged = _reverse_with_recomputation(reverse, bars, tape, record, needed)
        undefined |= diverged

    def finish(const: int, bar: jax.Array) -> jax.Array:
        bar = zero_unless(lanes.any_using(const, needed), bar)
        return nan_where(lanes.any_using(const, undefined), bar)

    consts_bar = invariants.pull_back(bars.invariants)
    return Arguments(
        y0=nan_where(undefined, bars.y + zero_unless(given > 0, outputs.ys[:, 0])),
        times=nan_where(undefined, zero_unless(needed, bars.times)),
        consts=tuple(None if x is None else finish(i, x) for i, x in enumerate(consts_bar)),
    )


class _Bisection(NamedTuple):
    bars: Cotangents
    tape: Tape  # Holds the last steps from the top checkpoint to `goal`, or none.
    goal: Position  # The position that the backward pass has reached.
    checkpoints: Stacked[State]  # A stack, along the second axis.
    gaps: jax.Array  # Steps to each checkpoint from the previous one, along the second axis.
    gap: jax.Array  # Steps from the top checkpoint to `goal`.
    top: jax.Array  # The index of the top checkpoint; -1 when all is done.
    diverged: jax.Array  # Lanes that failed while their steps were recomputed.


def _reverse_with_recomputation(
    reverse: ReverseSteps, bars: Cotangents, tape: Tape, record: _Record, needed: jax.Array
) -> tuple[Cotangents, jax.Array]:
    """Returns the cotangents at the start, and the lanes whose steps could not be recomputed."""
    loop, capacity, start = reverse.loop, tape.capacity, record.start
    origin, field = start.unstack().position, loop.field

    def use_up_tape(old: _Bisection) -> _Bisection:
        """Backpropagates through the tape, and pops the top checkpoint if it has been reached."""
        tape, any_steps = old.tape, old.tape.written > 0
        oldest = select(needed, tape.step(tape.overwritten).start, origin)
        gap = jnp.where(any_steps, tape.overwritten, old.gap)
        reached = gap == 0
        bars, tape = reverse.over_tape(old.bars, tape)
        return old._replace(
            bars=bars,
            tape=tape,
            goal=select(any_steps, oldest, old.goal),
            gap=jnp.where(reached, read(old.gaps, old.top)[0], gap),
            top=jnp.where(reached, old.top - 1, old.top),
        )

    def recompute(old: _Bisection) -> _Bisection:
        """Steps from the top checkpoint to the goal, or halfway there to push a new checkpoint.

        When all is done, it reads the first checkpoint, which is at the goal, and takes no step.
        """
        top, gap = old.top, old.gap
        half = lax.div(gap + capacity, jnp.int32(2 * capacity)) * capacity  # In whole tapes.
        if not loop.num_steps:
            # The earliest steps are recomputed most often, so theirs is the tape that is not full.
            half -= -gap % capacity
        limit = jnp.where((gap > capacity) & (top < _MAX_DEPTH - 1), half, jnp.iinfo(jnp.int32).max)
        state = read(old.checkpoints, jnp.maximum(top, 0)).unstack()
        state, _, tape, _ = loop.advance(field, state, old.goal, tape=old.tape, limit=limit)
        short = loop.is_before(state.position, old.goal)
        push = (short & (state.status == RUNNING)).any()
        # The slot above the top is written whether or not it is pushed, which avoids a branch.
        return old._replace(
            tape=tape._replace(written=jnp.where(push, 0, tape.written)),
            checkpoints=write(old.checkpoints, top + 1, Stacked.of(state)),
            gaps=write(old.gaps, top + 1, tape.written[None]),
            gap=jnp.where(push, gap - tape.written, tape.written),
            top=jnp.where(push, top + 1, top),
            diverged=old.diverged | short & (state.status != RUNNING),
        )

    bottom = jnp.int32(0)
    first = _Bisection(
        bars=bars,
        tape=tape,
        goal=origin,
        checkpoints=write(buffer_of(start, _MAX_DEPTH + 1), bottom, start),
        gaps=jnp.zeros((1, _MAX_DEPTH + 1), jnp.int32),
        gap=bottom,
        top=bottom,
        diverged=jnp.zeros_like(needed),
    )

    if loop.problem.switches and loop.problem.switches.follows_sliding:
        # Rounding decides how often a state enters and leaves a switch that it slides along. So
        # recomputed steps cannot be joined to the steps on the tape, and all steps are recomputed.
        end, again = record.end.unstack(), tape.overwritten > 0
        end = end._replace(resets=jnp.where(end.t == loop.times[:, -1], UNLIMITED, end.resets))
        first = first._replace(
            tape=tape._replace(written=jnp.where(again, 0, tape.written)),
            goal=select(needed, end, origin),
            gap=jnp.where(again, tape.written, 0),
        )

    # If the condition read `top` alone, XLA would take it for a counter, and copy the body many
    # times to analyse it.
    done = while_loop(
        lambda now: (now.top >= 0) | (now.tape.written > 0),
        lambda now: recompute(use_up_tape(now)),
        first,
    )
    return done.bars, done.diverged
