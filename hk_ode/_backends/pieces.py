"""A solve as a sequence of calls of JAX's solver, each for one piece of the span.

An ordinary solve is one piece. A long solve is split into pieces of about a hundred steps, since
the solver accumulates its time in the precision of the state. Each piece gets tolerances for the
sizes that the entries have reached, and a piece that fails is retried with a shorter length.

The solver steps past its last time, where the field may not be evaluated. So for a field that
reads the time, a piece stops just short of the end of the span, and a single step covers the rest.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from .._adjoints.backsolve import Accuracy, Outputs, Setting
from .._jax import cpu
from .._jax.arrays import before, nan_where, select, zero_unless
from .._loop.problem import Arguments
from .._solution import Status
from .._tracing.functions import Arrays, Functions
from . import sizes
from .jax_call import EXTRA_ENTRIES, REQUESTS, Outcome, Piece, solve_piece
from .sizes import Sizes

_BLOCK = 32  # The maximum number of output times, and so of markers, in one piece.
_ALLOWANCE = 64  # Steps allowed for each requested time.
_REMAINDER = 1 / 64  # The fraction of the last piece that is left to the single step.
# After a stall, each entry's size is guessed to be at least 1. The guess grows after each further
# stall.
_GUESSES, _GUESS_GROWTH = 4, 1e4
# A piece this short, as a fraction of the longest step, may pass a stall unchecked.
_BRIEF = 2.0**-10
_SPARE_TRIES = 256  # Per interval. Enough to locate a failure by bisection.


class _Progress(NamedTuple):
    time: jax.Array
    y: jax.Array
    sizes: Sizes
    steps: jax.Array  # A lower bound on the steps taken since the last output.
    tries: jax.Array  # The calls of the solver since the last output.
    status: jax.Array


class _Plan(NamedTuple):
    """What earlier attempts have shown about the next piece."""

    length: jax.Array
    landing: jax.Array  # The longest remainder of the span that is worth a single step.
    max_atol: jax.Array  # Set after a guess that proved too loose.
    stalls: jax.Array  # How often the solver has stalled on this piece.
    steady: jax.Array  # False once an entry that seemed steady has proved not to be.
    busy: jax.Array  # Whether one allowance of steps may run out before the next output.
    has_failed: jax.Array  # Whether any piece has failed.


class _Carry(NamedTuple):
    progress: _Progress
    plan: _Plan
    ys: jax.Array  # The outputs of the block.
    done: jax.Array  # How many of them have a value.

    def unfinished(self) -> jax.Array:
        return (self.done < len(self.ys)) & (self.progress.status == Status.OK.value)


def solve_in_pieces(
    functions: Functions, accuracy: Accuracy, args: Arguments, setting: Setting
) -> Outputs:
    """Solves one lane. Outputs that it did not reach are NaN."""
    y0, times = args.y0, jnp.asarray(args.times)  # It may be a NumPy literal.
    setting = setting._replace(t_max=jnp.maximum(setting.t_max, times[-1]))
    driver = _Driver(functions, accuracy, functions.precompute(args.consts), setting)
    count = len(times) - 1
    room = cpu.room_in_small_loop(functions["field"].graph, y0) + 1 - EXTRA_ENTRIES
    # A restart costs steps, so short blocks are worthwhile only if they hold at least 8 outputs.
    blocks = -(-count // (room if room >= 8 else _BLOCK))
    length = -(-count // blocks)
    padded = jnp.pad(times[1:], (0, blocks * length - count), mode="edge")
    start = driver.start(y0, times)
    (progress, _), (ys, done) = lax.scan(driver.block, start, padded.reshape(blocks, length))
    reached = jnp.minimum(done.sum(dtype=jnp.int32), count) + 1
    ys = jnp.concatenate([y0[None], ys.reshape(-1, len(y0))[:count]])
    end = jnp.maximum(progress.time, times[reached - 1])
    ys = nan_where(~before(reached, count + 1), ys)
    return Outputs(ys, reached, progress.status, end, start[0].sizes.noise)


class _Driver(NamedTuple):
    functions: Functions
    accuracy: Accuracy
    invariants: Arrays
    setting: Setting

    @property
    def allowance(self) -> int:
        # The short steps at the start and the end of a piece should not use up a small `mxstep`.
        return min(_ALLOWANCE, 3 * self.accuracy.options.mxstep)

    def field(self, y: jax.Array, t: jax.Array) -> jax.Array:
        return self.functions.field(self.invariants, y, t)

    def start(self, y0: jax.Array, times: jax.Array) -> tuple[_Progress, _Plan]:
        known = sizes.measure(self.field, self.accuracy, y0, times[0], self.setting.peaks)
        finite = jnp.isfinite(y0).all() & (jnp.isfinite(known.slope).all() | (times[-1] == 0))
        status = jnp.where(finite, Status.OK, Status.NON_FINITE).astype(jnp.int32)
        zero, no, step = jnp.zeros((), jnp.int32), jnp.zeros((), bool), self.setting.longest_step
        # A short first piece shows the sizes of entries that start at rest.
        starts_short = known.unknown.any() & self.accuracy.options.atol_is_default
        length = jnp.where(starts_short, jnp.maximum(step, times[-1] / 8), jnp.inf)
        plan = _Plan(length, step, jnp.full_like(known.peak, jnp.inf), zero, ~no, no, no)
        return _Progress(times[0], y0, known, zero, zero, status), plan

    def block(
        self, start: tuple[_Progress, _Plan], times: jax.Array
    ) -> tuple[tuple[_Progress, _Plan], tuple[jax.Array, jax.Array]]:
        """Solves until it has the outputs at `times`, or fails."""
        progress, plan = start
        ys = jnp.zeros((len(times), len(progress.y)), progress.y.dtype)
        end = lax.while_loop(
            _Carry.unfinished,
            lambda carry: self._try_piece(carry, times),
            _Carry(progress, plan, ys, jnp.zeros((), jnp.int32)),
        )
        return (end.progress, end.plan), (end.ys, end.done)

    def _next_piece(self, carry: _Carry, times: jax.Array) -> tuple[Piece, jax.Array]:
        """Returns the piece to try, and the time at which it ends."""
        (now, y, known, *_), plan, (t_max, longest, _) = carry.progress, carry.plan, self.setting
        pending = ~before(carry.done, len(times))
        furthest = jnp.where(plan.busy, times.min(where=pending, initial=jnp.inf), times[-1])
        stop = jnp.minimum(now + plan.length, furthest)
        room, lands = jnp.full_like(now, jnp.inf), jnp.zeros((), bool)
        if self.functions.reads_time("field"):
            room = t_max - now
            short_of_end = t_max - _REMAINDER * room
            lands = (stop >= t_max) & ((room <= plan.landing) | (short_of_end >= t_max))
            stop = jnp.where((stop >= t_max) & ~lands, short_of_end, stop)
        # Under vmap, a lane that has finished still runs, and should take no step.
        stop = jnp.where(carry.unfinished(), stop, now)
        length = stop - now
        inner = lax.cummax(zero_unless(pending & (times < stop), times - now))[:-1]

        guess = zero_unless(
            plan.stalls > 0, _GUESS_GROWTH ** (plan.stalls - 1).astype(known.peak.dtype)
        )
        atol = sizes.atols(self.accuracy, known, length, plan.has_failed, guess)
        change = known.slope * jnp.minimum(length, longest).astype(known.slope.dtype)
        steady = plan.steady & (length <= longest) & (8 * change < jnp.abs(y))
        longest = jnp.where(plan.has_failed & (length > 0), jnp.minimum(length, longest), longest)
        atol = jnp.minimum(atol, plan.max_atol)
        return Piece(y, inner, length, longest, room, lands, atol, steady), stop

    def _try_piece(self, carry: _Carry, times: jax.Array) -> _Carry:
        """Solves the next piece, and keeps the result if it passes the checks."""
        old, rtol = carry.progress, self.accuracy.options.rtol
        piece, stop = self._next_piece(carry, times)
        change = old.sizes.slope * piece.longest_step.astype(piece.atol.dtype)
        outcome = solve_piece(
            lambda y, elapsed: self.field(y, old.time + elapsed),
            piece._replace(atol=sizes.representable(piece.atol, rtol, old.y, change)),
            rtol,
            self.allowance,
        )
        covered = ~before(carry.done, len(times)) & (times <= stop)
        ys = select(times < stop, outcome.ys, outcome.ys[-1:])
        y = jnp.where(outcome.arrived, outcome.ys[-1], old.y)
        magnitudes = jnp.abs(select(covered & outcome.arrived, ys, y[None]))
        peak = jnp.maximum(old.sizes.peak, magnitudes.max(0))
        known = sizes.after(old.sizes, sizes.measure(self.field, self.accuracy, y, stop, peak))
        too_loose, atol = self._check_guesses(carry, piece, known, magnitudes.min(0))
        too_loose &= outcome.arrived
        # A remainder that is too short for the time to subdivide is accepted as it is.
        divisible = stop - _REMAINDER * piece.length < stop
        strayed = outcome.strayed & jnp.where(piece.lands, divisible, piece.steady.any())
        good = outcome.arrived & ~too_loose & ~strayed

        steps = zero_unless(~(covered & (times < stop)).any(), old.steps)
        steps += outcome.renewals * self.allowance
        exhausted = good & (steps >= self.accuracy.options.mxstep)
        kept = good & covered & (~exhausted | (times < stop))
        good &= ~exhausted
        steps = zero_unless(~(times == stop).any(), steps)
        progress = select(good, old._replace(time=stop, y=y, sizes=known, steps=steps), old)
        progress = progress._replace(tries=zero_unless(~kept.any(), old.tries + 1))
        plan = self._revised(carry.plan, piece, outcome, good, strayed)
        return _Carry(
            progress=progress._replace(status=self._status(progress, plan, outcome, exhausted)),
            plan=plan._replace(max_atol=jnp.where(too_loose, atol, jnp.inf)),
            ys=select(kept, ys, carry.ys),
            done=carry.done + kept.sum(dtype=jnp.int32),
        )

    def _status(
        self, progress: _Progress, plan: _Plan, outcome: Outcome, exhausted: jax.Array
    ) -> jax.Array:
        """Returns the reason to give up, or `Status.OK` to continue."""
        max_tries = _SPARE_TRIES + self.accuracy.options.mxstep // self.allowance * REQUESTS
        stuck = ~outcome.arrived & ~(progress.time + plan.length > progress.time)
        cause = jnp.where(outcome.met_limit, Status.STEP_UNDERFLOW, Status.NON_FINITE)
        status = jnp.where(stuck, cause, Status.OK)
        exhausted |= progress.tries > max_tries
        return jnp.where(exhausted, Status.STEP_LIMIT, status).astype(jnp.int32)

    def _check_guesses(
        self, carry: _Carry, piece: Piece, end: Sizes, least: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """Returns whether a tolerance of `piece` was too loose, and the tolerances to try next."""
        has_failed, no_guess = carry.plan.has_failed, jnp.zeros((), piece.atol.dtype)
        justified = sizes.atols(self.accuracy, end, piece.length, has_failed, no_guess)
        plain = self.accuracy.options.atols(piece.atol.shape)
        guessed = carry.progress.sizes.unknown | (carry.plan.stalls > 0) | (piece.atol > plain)
        # An entry that has only just left 0 has no size yet to judge by.
        guessed &= (carry.plan.stalls == 0) | (piece.length > _BRIEF * self.setting.longest_step)
        justified = jnp.where(guessed & ~end.unknown, justified, piece.atol)
        return sizes.check(self.accuracy, piece.atol, justified, least)

    def _revised(
        self, plan: _Plan, piece: Piece, outcome: Outcome, good: jax.Array, strayed: jax.Array
    ) -> _Plan:
        """Returns the plan after an attempt. Pieces are resized to need about one renewal."""
        # After a stall the same piece gets looser tolerances, unless they were already corrected.
        corrected = (plan.max_atol < jnp.inf).any()
        guesses = outcome.stalled & ~corrected & (plan.stalls < _GUESSES)
        guesses &= self.accuracy.options.atol_is_default
        repeats = guesses | outcome.arrived & ~good
        longer = jnp.maximum(plan.length, jnp.where(plan.has_failed, 2, 16) * piece.length)
        length = jnp.select(
            [repeats, ~good, outcome.renewals == 0, outcome.renewals == 1],
            [plan.length, piece.length / 4, longer, piece.length],
            piece.length / 2,
        )
        return plan._replace(
            length=length,
            landing=jnp.where(strayed & piece.lands, piece.length / 2, plan.landing),
            stalls=zero_unless(repeats, plan.stalls + guesses.astype(jnp.int32)),
            steady=plan.steady & ~(strayed & ~piece.lands),
            busy=jnp.where(repeats, plan.busy, ~outcome.arrived | (outcome.renewals > 0)),
            has_failed=plan.has_failed | ~outcome.arrived,
        )
