"""The Runge-Kutta loop. All lanes step together, each with its own time, step size and status."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .base import spoil
from .problem import Problem
from .records import Position, Record, Step, Walk, blank, read, select, write
from .schedules import Adaptive, Fixed, column
from .sharding import vary, varying_axes, while_loop
from .solution import Status

T = TypeVar("T")


def combine(weights: Any, k: jax.Array) -> jax.Array:
    """A weighted sum of stages. It is no matmul, which accelerators would round coarsely."""
    weights = jnp.asarray(weights, jnp.finfo(k.dtype).dtype)
    terms = [
        w * stage for w, stage in zip(jnp.unstack(weights), jnp.unstack(k, axis=1), strict=True)
    ]
    return sum(terms[1:], terms[0])


def pick(table: np.ndarray, i: jax.Array, dtype: Any) -> jax.Array:
    return read(jnp.asarray(table[None], jnp.finfo(dtype).dtype), i)[0]


class Stepper:
    def __init__(self, problem: Problem, prepared: Sequence[Any], times: jax.Array):
        self.tableau, self.times = problem.tableau, times
        self.rate = partial(problem.rate, prepared)
        self.schedule = (
            Adaptive(problem.tableau, problem.control, times, guard_rest=bool(problem.moving))
            if problem.steps is None
            else Fixed(problem.steps, times)
        )

    def stage_input(
        self, i: jax.Array, y: jax.Array, k: jax.Array, t: jax.Array, h: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        y = y + column(h, y) * combine(pick(self.tableau.a, i, y.dtype), k)
        return y, t + pick(self.tableau.c, i, t.dtype) * h

    def attempt(self, walk: Walk, goal: Position) -> tuple[Walk, Step]:
        schedule, stages = self.schedule, len(self.tableau.b)
        to = schedule.propose(walk, goal)
        t, h = schedule.place(self.times, walk.at, to)

        def stage(carry: tuple) -> tuple:
            i, k = carry
            return i + 1, write(k, i, self.rate(*self.stage_input(i, walk.y, k, t, h)))

        k = jnp.pad(walk.slope[:, None], [(0, 0), (0, stages - 1), (0, 0)])
        _, k = while_loop(lambda carry: carry[0] < stages, stage, (schedule.first_stage, k))
        y = walk.y + column(h, k) * combine(self.tableau.b, k)
        slope = k[:, -1] if schedule.first_stage else walk.slope
        error = column(h, k) * combine(self.tableau.error, k) if schedule.first_stage else y
        taken, judged = schedule.judge(*lax.stop_gradient((walk, to, y, error, slope)))

        active = self.active(walk, goal)
        taken &= active
        at, y, slope = select(taken, (to, y, slope), (walk.at, walk.y, walk.slope))
        evals = walk.evals + stages - schedule.first_stage
        moved = judged._replace(at=at, y=y, slope=slope, evals=evals)
        return select(active, moved, walk), Step(walk.at, to, walk.y, k, taken)

    def active(self, walk: Walk, goal: Position) -> jax.Array:
        return self.schedule.behind(walk.at, goal) & (walk.status == Status.OK)

    def advance(
        self, walk: Walk, goal: Position, limit: Any = None, ys: Any = None, tape: Any = None
    ) -> tuple[Walk, Any, Any, jax.Array]:
        """Steps to `goal`, or for `limit` rounds that move a lane. Fills any `ys` and `tape`."""

        def unfinished(carry: tuple) -> jax.Array:
            walk, _, _, count = carry
            going = self.active(Walk.unpack(walk), goal).any()
            return going if limit is None else going & (count < limit)

        def round_(carry: tuple) -> tuple:
            walk, ys, tape, count = carry
            walk, step = self.attempt(Walk.unpack(walk), goal)
            moved = step.taken.any()
            if ys is not None:
                ys = self._emit(ys, step)
            if tape is not None:
                # The tape has a spare entry, so a round that moves no lane overwrites nothing.
                tape = write(tape, count % tape.y.shape[1], step.pack())
            return walk.pack(), ys, tape, count + moved

        end, ys, tape, count = while_loop(unfinished, round_, (walk.pack(), ys, tape, jnp.int32(0)))
        return Walk.unpack(end), ys, tape, count

    def interpolate(
        self, y: jax.Array, k: jax.Array, t: jax.Array, h: jax.Array, times: jax.Array
    ) -> jax.Array:
        """The state at `times`, of shape (lanes, window), within a step."""
        elapsed = times - t[:, None]
        left = column(1 - elapsed / jnp.where(h == 0, 1, h)[:, None], y)
        # The weights sum to 1. Taking the first stage out spares their cancellation.
        differences = k - k[:, :1]
        mean = jnp.zeros((), y.dtype)
        for weights in self.tableau.dense[::-1]:
            mean = mean * left + combine(weights, differences)[:, None]
        return y[:, None] + column(elapsed, y) * (k[:, :1] + mean)

    def over_outputs(self, step: Step, visit: Callable[[T, Any, jax.Array], T], carry: T) -> T:
        """Calls `visit(carry, index, live)` on windows of the output times that `step` passed.

        The last output time is left out: the solver lands on it.
        """
        lanes, count = self.times.shape
        window = jnp.arange(int(np.clip(2048 // step.y.size, 1, min(count - 2, 32))))
        end = jnp.where(step.taken, jnp.minimum(step.to.outputs, count - 1), 0)

        def body(state: tuple) -> tuple:
            first, carry = state
            index = first[:, None] + window
            live = index < end[:, None]
            index = jnp.arange(lanes)[:, None], jnp.where(live, index, count - 1)
            return first + len(window), visit(carry, index, live)

        return while_loop(lambda state: (state[0] < end).any(), body, (step.at.outputs, carry))[1]

    def _emit(self, ys: jax.Array, step: Step) -> jax.Array:
        t, h = self.schedule.place(self.times, step.at, step.to)

        def visit(ys: jax.Array, index: Any, live: jax.Array) -> jax.Array:
            return ys.at[index].set(self.interpolate(step.y, step.k, t, h, self.times[index]))

        return self.over_outputs(step, visit, ys)


def integrate(problem: Problem, lane_args: tuple, consts: Sequence[Any]) -> tuple[Any, list[Any]]:
    """Returns the parts of a `Solution`, then a `Record` if the solve is being differentiated."""
    y0, times = lane_args
    count = times.shape[1]
    stepper = Stepper(problem, problem.prepare(consts), times)
    start = stepper.schedule.start(stepper.rate, y0)
    tape = None
    if problem.moving:
        length = problem.checkpoints
        if problem.steps is not None:
            length = min(length, problem.steps * (count - 1))
        k = blank(y0, len(problem.tableau.b))
        tape = blank(Step(start.at, start.at, y0, k, start.status == 0).pack(), length + 1)

    ys = blank(y0, count) if count > 2 else None
    end, ys, tape, rounds = stepper.advance(start, stepper.schedule.finish(), ys=ys, tape=tape)
    between = [] if ys is None else [ys[:, 1:-1]]
    ys = jnp.concatenate([y0[:, None], *between, end.y[:, None]], 1)
    ys = spoil(ys, jnp.arange(count) >= end.at.outputs[:, None])
    results: tuple = ys, end.status, end.at.steps, end.evals
    if tape is not None:
        results += (Record(start.pack(), tape, jnp.full(len(y0), rounds), end.at.outputs),)
    return vary(results, varying_axes(y0)), []
