"""Where each lane steps next: under error control, or on a fixed grid.

Every array has a leading axis of lanes. A schedule is never differentiated, except for `place`.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from .base import Control
from .records import Position, Walk
from .sharding import while_loop
from .solution import Status
from .tableaux import Tableau

Rate = Callable[[jax.Array, jax.Array], jax.Array]

# A state is at rest while it would move by fewer than this many tolerances over the whole span.
_AT_REST = 100.0


def _begin(y0: jax.Array, times: jax.Array) -> Walk:
    zero = jnp.zeros_like(times[:, 0])
    count = zero.astype(jnp.int32)
    at = Position(zero, count + 1, count)
    return Walk(at, y0, jnp.zeros_like(y0), zero, zero + jnp.inf, count, count, count)


class Adaptive:
    first_stage = 1

    def __init__(self, tableau: Tableau, control: Control, times: jax.Array, guard_rest: bool):
        self.tableau, self.control, self.guard_rest = tableau, control, guard_rest
        self.times = lax.stop_gradient(times)
        self.end = self.times[:, -1]

    def start(self, rate: Rate, y0: jax.Array) -> Walk:
        """Picks a first step after Hairer, Norsett and Wanner, Solving ODEs I, section II.4.

        It aims at the whole tolerance where they aim at 1% of it, which wastes a step.
        A state at rest has no error to control, but its gradient does. There the second
        evaluation measures how fast nearby states move, which bounds the step instead.
        """
        walk = _begin(y0, self.times)
        y = lax.stop_gradient(y0)
        scale = self._scale(y)
        nudge = _AT_REST * scale * jnp.cos(2.4 * jnp.arange(y.shape[1], dtype=scale.dtype))

        # A loop of two, so that the field is compiled once. It keeps its last two findings.
        def evaluate(carry: tuple) -> tuple:
            i, y_now, _, last = carry
            slope = rate(y_now, last[1][2])
            size, change = self._norm(lax.stop_gradient(jnp.stack([y, slope - last[0]])) / scale)
            h = jnp.minimum(0.01 * jnp.maximum(size, 1) / change, self.end)
            resting = change * self.end <= _AT_REST
            h = jnp.where(resting | jnp.isnan(h), 0, h)
            move = jnp.where(resting[:, None], nudge, column(h, y) * slope)
            return i + 1, y0 + move, last, (slope, jnp.stack([size, change, h]))

        nothing = walk.slope, jnp.stack([walk.h] * 3)
        carry = while_loop(lambda carry: carry[0] < 2, evaluate, (0, y0, nothing, nothing))
        _, _, (slope, (_, speed, h)), (_, (_, change, _)) = carry
        resting = speed * self.end <= _AT_REST
        exponent = 1 / self.tableau.order
        guess = jnp.minimum(jnp.fmax(speed, change / h) ** -exponent, 100 * h)
        h = jnp.where(guess > 0, guess, 1e-4 * self.end)

        # The span bounds a resting step too, since the gradient of a zero field may vary in time.
        accuracy = max(self.control.rtol, float(jnp.finfo(h.dtype).eps))
        longest = accuracy**exponent * jnp.fmin(6 * _AT_REST / change, self.end)
        longest = jnp.where(longest > 0, longest, self.end)
        h = jnp.where(resting, longest / 10, h)
        rest_step = jnp.where(resting & self.guard_rest, longest, walk.rest_step)
        finite = jnp.isfinite(y + 0 * slope).all(1)
        status = jnp.where(finite, walk.status, Status.NON_FINITE)
        return walk._replace(
            slope=slope, h=h, rest_step=rest_step, evals=walk.evals + 2, status=status
        )

    def finish(self) -> Position:
        lanes, count = self.times.shape
        return Position(self.end, jnp.full(lanes, count, jnp.int32), jnp.zeros(lanes, jnp.int32))

    def behind(self, at: Position, goal: Position) -> jax.Array:
        return (at.t < goal.t) | (at.outputs < goal.outputs)

    def propose(self, walk: Walk, goal: Position) -> Position:
        """Divides the rest of the span evenly, so that no step is wasted on a sliver."""
        left = self.end - walk.at.t
        pieces = jnp.ceil(
            left / jnp.minimum(jnp.minimum(walk.h, walk.rest_step), self.control.hmax)
        )
        t = jnp.where(pieces > 1, walk.at.t + left / pieces, self.end)
        t = jnp.minimum(t, goal.t)
        if self.times.shape[1] <= 1024:
            outputs = (self.times <= t[:, None]).sum(1, dtype=jnp.int32)
        else:
            outputs = jax.vmap(lambda a, v: jnp.searchsorted(a, v, "right"))(self.times, t)
        return Position(t, outputs, walk.at.steps + 1)

    def place(self, times: jax.Array, at: Position, to: Position) -> tuple[jax.Array, jax.Array]:
        """A step's start and length, which stretch with the span when that is differentiated."""
        stretch = times[:, -1] - self.end
        h, empty = to.t - at.t, self.end == 0
        span = jnp.where(empty, 1, self.end)
        return at.t + at.t / span * stretch, h + jnp.where(empty, 1, h / span) * stretch

    def judge(
        self, walk: Walk, to: Position, y: jax.Array, error: jax.Array, slope: jax.Array
    ) -> tuple[jax.Array, Walk]:
        """Whether to take the step to `y`, and the walk with its next step size and status."""
        scale = self._scale(jnp.maximum(jnp.abs(walk.y), jnp.abs(y)))
        error = jnp.where(jnp.isfinite(y), error, jnp.nan)
        ratio, *speed = self._norm(jnp.stack([error, slope][: 1 + self.guard_rest]) / scale)
        taken = ratio <= 1
        factor = jnp.minimum(jnp.fmax(0.9 * ratio ** (-1 / self.tableau.order), 0.2), 10)
        h = jnp.minimum(to.t - walk.at.t, walk.h) * factor
        tries = jnp.where(taken & (to.outputs > walk.at.outputs), 0, walk.tries + 1)

        precision = jnp.finfo(h.dtype)
        stuck = h < jnp.maximum(precision.eps * walk.at.t, precision.tiny)
        stuck &= ~taken | (to.t == walk.at.t) & (self.end > 0)
        cause = jnp.where(jnp.isnan(ratio), Status.NON_FINITE, Status.STEP_UNDERFLOW)
        status = jnp.where(tries >= self.control.mxstep, Status.STEP_LIMIT, walk.status)
        walk = walk._replace(h=h, tries=tries, status=jnp.where(stuck, cause, status))
        if self.guard_rest:
            woke = taken & (speed[0] * self.end > _AT_REST)
            walk = walk._replace(rest_step=jnp.where(woke, jnp.inf, walk.rest_step))
        return taken, walk

    def _scale(self, y: jax.Array) -> jax.Array:
        return self.control.atol + self.control.rtol * jnp.abs(y)

    def _norm(self, x: jax.Array) -> jax.Array:
        return self.control.norm(x).astype(self.end.dtype)


class Fixed:
    first_stage = 0

    def __init__(self, steps: int, times: jax.Array):
        self.steps, self.times = steps, times

    def start(self, rate: Rate, y0: jax.Array) -> Walk:
        return _begin(y0, self.times)

    def finish(self) -> Position:
        lanes, count = self.times.shape
        outputs = jnp.full(lanes, count, jnp.int32)
        return Position(jnp.zeros(lanes, self.times.dtype), outputs, (outputs - 1) * self.steps)

    def behind(self, at: Position, goal: Position) -> jax.Array:
        return at.steps < goal.steps

    def propose(self, walk: Walk, goal: Position) -> Position:
        steps = walk.at.steps + 1
        return Position(walk.at.t, 1 + steps // self.steps, steps)

    def place(self, times: jax.Array, at: Position, to: Position) -> tuple[jax.Array, jax.Array]:
        interval = jnp.minimum(at.outputs, times.shape[1] - 1)[:, None] + jnp.array([-1, 0])
        start, end = jnp.take_along_axis(times, interval, 1).T
        h = (end - start) / self.steps
        return start + (at.steps % self.steps).astype(h.dtype) * h, h

    def judge(
        self, walk: Walk, to: Position, y: jax.Array, error: jax.Array, slope: jax.Array
    ) -> tuple[jax.Array, Walk]:
        taken = jnp.isfinite(y).all(1)
        return taken, walk._replace(status=jnp.where(taken, walk.status, Status.NON_FINITE))


def column(h: jax.Array, y: jax.Array) -> jax.Array:
    """A time for each lane, ready to multiply states."""
    return h[..., None].astype(jnp.finfo(y.dtype).dtype)
