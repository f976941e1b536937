"""The continuous adjoint (Chen et al. 2018): a second ODE, solved from each output time backwards.

This adjoint stores no steps, so it works with a solver whose loop is opaque. It handles one lane.

The adjoint ODE includes the state, and a flow that contracts forwards amplifies the state's error
backwards. So each backward solve must end near the state that the forward solve had at that time.
If it does not, a new forward solve stores states that split the interval into shorter pieces, and
the backward solve restarts from each stored state. The remaining pieces form a stack of bounded
depth. A piece is also split if it fails the check of its `Balance`.
"""

import enum
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .._inputs.options import Options
from .._jax.arrays import before, nan_where, select, zero_unless
from .._jax.graph import Graph
from .._jax.manual_axes import require_varying, vary, varying_axes
from .._jax.packing import Packing
from .._jax.reversible_loop import reversible_while_loop
from .._jax.trees import Static, merge, only
from .._loop.problem import Arguments
from .._switches.steepness import may_be_steep
from .._tracing.functions import Arrays, DifferentiatedInvariants, Functions
from .balance import Balance
from .failure import read_cotangent

_PIECES, _DEPTH = 4, 8  # The number of pieces per cut, and the maximum depth of cuts.
_STACK = 2 + _DEPTH * (_PIECES - 1)
_REGROWTH = 1.1  # The factor by which the longest piece to try grows after each success.
_LOOSEST_RTOL = 1e-4
# How many tolerances a backward solve may end from the forward solution. The problem's condition
# number magnifies this drift in the gradient.
_MAX_DRIFT = 10
_EFFORT_OF_FAILURE = 64  # A failed backward solve counts as this many successful ones.
_ONSET = 1e-4  # The fraction of the span in which a steep part counts as the start.
# The iterations allowed beyond one per output. Differentiating the gradient stores each iteration.
_SECOND_ORDER_ROUNDS = 128


class Outputs(NamedTuple):
    ys: jax.Array
    reached: jax.Array  # How many outputs have a value. The others are NaN.
    status: jax.Array
    end: jax.Array  # The time that the solve reached.
    noise: jax.Array  # The rounding error of each entry's slope at the start.


class Sizing(enum.Enum):
    """What a leaf's `atol` is a fraction of."""

    GIVEN = enum.auto()  # Nothing: it is absolute.
    ENTRY = enum.auto()  # The size of each entry.
    COTANGENT = enum.auto()  # As `ENTRY`, for a cotangent, whose slope jumps at a kink.
    LEAF = enum.auto()  # The size of the largest entry, for a sum that the field does not read.


class Accuracy(NamedTuple):
    """The options of a solve, and the meaning of each leaf's `atol`."""

    options: Options
    sizing: tuple[Sizing, ...]

    @classmethod
    def of(cls, options: Options) -> "Accuracy":
        if len(set(options.atol)) == 1 and isinstance(options.atol[0], float):
            # Every entry is controlled by itself, so the leaves need not be told apart.
            options = options._replace(atol=options.atol[:1], leaf_sizes=(options.size,))
        kind = Sizing.ENTRY if options.atol_is_default else Sizing.GIVEN
        return cls(options, (kind,) * len(options.leaf_sizes))


class Setting(NamedTuple):
    """What a solve inherits from the longer solve that it is part of."""

    t_max: jax.Array  # The field must not be evaluated beyond this time.
    longest_step: jax.Array
    peaks: jax.Array  # How large each entry is known to get, or 0.


Solve = Callable[[Functions, Accuracy, Arguments, Setting], Outputs]


class Residuals(NamedTuple):
    """What the backward pass needs from the forward pass."""

    args: Arguments
    setting: Setting
    outputs: Outputs
    perturbed: Static[Arguments]


class _Piece(NamedTuple):
    """The solution between two times."""

    start: jax.Array
    length: jax.Array
    y_start: jax.Array
    y_end: jax.Array


class _Backward(NamedTuple):
    """The result of a backward solve, at the start of its piece."""

    arrived: jax.Array  # Whether it got there.
    y: jax.Array
    noise: jax.Array  # The rounding error of the state's slope.
    y_bar: jax.Array
    invariants_bar: Arrays  # The contribution of this piece.
    integral: Any  # The integral that a `Balance` needs, or `None`.


class _Carry(NamedTuple):
    output: jax.Array  # The index of the output that ends the current interval.
    times: jax.Array  # A stack of times in that interval, up to the time reached going backwards.
    ys: jax.Array  # The states at those times.
    top: jax.Array  # The index of the top of the stack. At 0, the interval is done.
    longest: jax.Array  # The longest piece that is worth trying.
    effort: jax.Array  # The work spent on the interval, counted in backward solves.
    noise: jax.Array  # The largest rounding error seen so far in the slope of each entry.
    y_bar: jax.Array
    invariants_bar: Arrays
    undefined: jax.Array

    def unfinished(self) -> jax.Array:
        return ((self.top > 0) | (self.output > 1)) & ~self.undefined

    def last_piece(self) -> _Piece:
        start, end = self.times[self.top - 1], self.times[self.top]
        return _Piece(start, end - start, self.ys[self.top - 1], self.ys[self.top])


def pull_back(
    solve: Solve, functions: Functions, accuracy: Accuracy, residuals: Residuals, ys_bar: jax.Array
) -> Arguments:
    """Returns the cotangents of a solve's arguments, or NaN if no pieces are short enough."""
    args, outputs, perturbed = residuals.args, residuals.outputs, residuals.perturbed.value
    require_varying(only(perturbed.consts, args.consts), outputs.ys)
    ys_bar, last, undefined = read_cotangent(ys_bar, outputs.reached)
    invariants = DifferentiatedInvariants(
        functions, functions.precompute, args.consts, perturbed.consts
    )
    # Outputs that the gradient does not need may be NaN, so the last needed output replaces them.
    index = jnp.minimum(jnp.arange(len(args.times), dtype=last.dtype), last)
    ys, times = outputs.ys[index], jnp.asarray(args.times)[index]

    setting = residuals.setting
    peaks = jnp.maximum(lax.cummax(jnp.abs(lax.stop_gradient(ys))), setting.peaks[None])
    is_steep = may_be_steep(functions["field"], accuracy.options, perturbed.consts)
    given = times, ys, ys_bar, peaks, setting.longest_step
    backsolve = _Backsolve(solve, functions, accuracy, invariants, *given, is_steep)
    start = _Carry(
        output=last + 1,
        times=jnp.zeros(_STACK, times.dtype),
        ys=jnp.zeros((_STACK, ys.shape[1]), ys.dtype),
        top=jnp.zeros_like(last),
        longest=jnp.full((), jnp.inf, times.dtype),
        effort=jnp.zeros_like(last),
        noise=lax.stop_gradient(outputs.noise),
        y_bar=jnp.zeros_like(ys[0]),
        invariants_bar=invariants.zero_cotangents(),
        undefined=undefined,
    )
    start, rounds = vary(start, varying_axes(ys)), len(times) + _SECOND_ORDER_ROUNDS
    done = reversible_while_loop(_Carry.unfinished, backsolve.round, start, rounds)
    undefined = done.undefined | done.unfinished()

    def finish(bar: jax.Array) -> jax.Array:
        return nan_where(undefined, zero_unless(last > 0, bar))

    times_bar = None
    if perturbed.times:
        slopes = lax.map(lambda at: functions.field(invariants.values, *at), (ys[1:], times[1:]))
        # The first time is always 0, so its cotangent does not matter.
        times_bar = finish(jnp.pad((slopes * ys_bar[1:]).real.sum(1), (1, 0)).astype(times.dtype))
    return Arguments(
        y0=nan_where(undefined, done.y_bar + ys_bar[0]),
        times=times_bar,
        consts=jax.tree.map(finish, invariants.pull_back(done.invariants_bar)),
    )


class _Backsolve(NamedTuple):
    solve: Solve
    functions: Functions
    accuracy: Accuracy
    invariants: DifferentiatedInvariants
    times: jax.Array
    ys: jax.Array
    ys_bar: jax.Array
    peaks: jax.Array  # The largest magnitude of each entry, up to each output.
    longest_step: jax.Array
    may_be_steep: bool

    def round(self, carry: _Carry) -> _Carry:
        """Cuts the last piece if it is too long, then solves it backwards if it is short enough.

        Under `vmap` every lane runs every solve, so a solve that is not needed is given length 0.
        """
        going = carry.unfinished()
        carry = self._next_interval(carry)
        too_long = going & (carry.last_piece().length > carry.longest)
        has_room = carry.top + _PIECES <= _STACK
        carry = self._cut(carry, too_long & has_room)

        piece = carry.last_piece()
        tried = going & (piece.length <= carry.longest)
        piece = piece._replace(length=zero_unless(tried, piece.length))
        balance = None
        if self.may_be_steep:
            options = _for_gradient(self.accuracy).options
            balance = Balance.of(options, carry.y_bar, self.peaks[-1], self.times[-1])
        back = self._solve_backwards(piece, carry, balance)
        noise = lax.stop_gradient(jnp.maximum(carry.noise, back.noise.astype(carry.noise.dtype)))
        good = tried & back.arrived & self._matches_forward(carry, back.y, back.y_bar, noise)
        if balance is not None:
            good &= self._is_balanced(balance, piece, carry.y_bar, back)

        effort = carry.effort + jnp.where(back.arrived, 1, _EFFORT_OF_FAILURE)
        # The forward solve took up to `mxstep` steps, and a piece may be as short as one of them.
        gives_up = too_long & ~has_room | (effort > 2 * self.accuracy.options.mxstep + 512)
        shorter = jnp.where(tried, piece.length / 2, carry.longest)
        return carry._replace(
            top=jnp.where(gives_up, 0, jnp.where(good, carry.top - 1, carry.top)),
            longest=lax.stop_gradient(jnp.where(good, _REGROWTH * carry.longest, shorter)),
            effort=effort,
            noise=noise,
            y_bar=select(good, back.y_bar, carry.y_bar),
            invariants_bar=jax.tree.map(
                lambda total, x: total + zero_unless(good, x),
                carry.invariants_bar,
                back.invariants_bar,
            ),
            undefined=carry.undefined | gives_up & (carry.y_bar != 0).any(),
        )

    def _next_interval(self, carry: _Carry) -> _Carry:
        """Refills an empty stack with the preceding interval."""
        done = carry.top == 0
        output = jnp.where(done, carry.output - 1, carry.output)

        def refill(stack: jax.Array, outputs: jax.Array) -> jax.Array:
            ends = lax.dynamic_slice_in_dim(outputs, jnp.maximum(output - 1, 0), 2)
            return stack.at[:2].set(select(done, ends, stack[:2]))

        return carry._replace(
            output=output,
            times=refill(carry.times, self.times),
            ys=refill(carry.ys, self.ys),
            top=jnp.maximum(carry.top, 1),
            effort=zero_unless(~done, carry.effort),
            y_bar=carry.y_bar + zero_unless(done, self.ys_bar[output]),
        )

    def _sizes(self, carry: _Carry) -> jax.Array:
        """Returns each entry's size at the start of the last piece, or at its end if that is 0."""
        stored = zero_unless(before(carry.top, _STACK), jnp.abs(carry.ys)).max(0)
        sizes = jnp.maximum(self.peaks[jnp.maximum(carry.output - 1, 0)], stored)
        return lax.stop_gradient(jnp.where(sizes > 0, sizes, jnp.abs(carry.last_piece().y_end)))

    def _cut(self, carry: _Carry, wanted: jax.Array) -> _Carry:
        """Replaces the last piece by shorter ones, by solving it forwards again.

        The state at the piece's end is replaced too, since it has the error of a longer solve.
        """
        piece, end = carry.last_piece(), carry.times[carry.top]
        fractions = jnp.linspace(0, 1, _PIECES + 1, dtype=end.dtype)
        times = jnp.append(piece.start + piece.length * fractions[:-1], end)
        # Each state must belong to its time as rounded, or no backward solve would match it.
        offsets = zero_unless(wanted, times - piece.start)

        def field(y: jax.Array, elapsed: jax.Array) -> jax.Array:
            return self.functions.field(self.invariants.values, y, piece.start + elapsed)

        def solve() -> jax.Array:
            shifted, consts = Functions.of(field=Graph.trace(field, piece.y_start, piece.length))
            args = Arguments(piece.y_start, offsets, consts)
            setting = Setting(self.times[-1] - piece.start, self.longest_step, self._sizes(carry))
            return self.solve(shifted, _for_gradient(self.accuracy), args, setting).ys[1:]

        def push(stack: jax.Array, new: jax.Array) -> jax.Array:
            old = lax.dynamic_slice_in_dim(stack, carry.top, _PIECES)
            return lax.dynamic_update_slice_in_dim(stack, select(wanted, new, old), carry.top, 0)

        ys = lax.cond(wanted, solve, lambda: carry.ys[:_PIECES])
        return carry._replace(
            times=push(carry.times, times[1:]),
            ys=push(carry.ys, ys),
            top=jnp.where(wanted, carry.top + _PIECES - 1, carry.top),
        )

    def _solve_backwards(self, piece: _Piece, carry: _Carry, balance: Balance | None) -> _Backward:
        """Solves the adjoint ODE backwards over `piece`, with the integral of any `balance`."""
        functions, invariants, end = self.functions, self.invariants, piece.start + piece.length
        balance = balance if functions.reads_time("field") else None  # Otherwise the integral is 0.
        integral = None if balance is None else jnp.zeros_like(balance.unit)
        zeros, structure = jax.tree.flatten((invariants.zero_cotangents(), integral))
        parts = [piece.y_end, carry.y_bar, *zeros]
        packing = Packing.of(parts)

        def adjoint_field(state: jax.Array, elapsed: jax.Array) -> jax.Array:
            def field(y: jax.Array, perturbed: Arrays, t: jax.Array = end - elapsed) -> jax.Array:
                return functions.field(merge(perturbed, invariants.values), y, t)

            y, y_bar, *_ = packing.unpack(state)
            if balance is None:
                slope, vjp = jax.vjp(field, y, invariants.perturbed)
                return packing.pack([-slope, *jax.tree.leaves(vjp(y_bar))])
            slope, vjp = jax.vjp(field, y, invariants.perturbed, end - elapsed)
            *bars, t_bar = vjp(y_bar)
            return packing.pack([-slope, *jax.tree.leaves(bars), balance.integrand(t_bar)])

        state = packing.pack(parts)
        adjoint, consts = Functions.of(field=Graph.trace(adjoint_field, state, piece.length))
        span = jnp.stack([jnp.zeros_like(piece.length), piece.length])
        sizes = self._sizes(carry)
        peaks = self._cotangent_sizes(carry, jnp.maximum(sizes, self.peaks[-1]))
        peaks += [] if integral is None else [integral + 1]
        setting = Setting(end, self.longest_step, packing.pack([sizes, *peaks]).real)
        accuracy = _with_cotangents(_for_gradient(self.accuracy), packing)
        outputs = self.solve(adjoint, accuracy, Arguments(state, span, consts), setting)

        arrived = outputs.reached == len(span)
        y, y_bar, *sums = packing.unpack(zero_unless(arrived, outputs.ys[-1]))
        noise = outputs.noise[: len(y)]
        return _Backward(arrived, y, noise, y_bar, *jax.tree.unflatten(structure, sums))

    def _is_balanced(
        self, balance: Balance, piece: _Piece, y_bar: jax.Array, back: _Backward
    ) -> jax.Array:
        """Whether a backward solve from the cotangent `y_bar` resolved all steep parts."""
        end = piece.start + piece.length
        pairs = (back.y, piece.y_end), (back.y_bar, y_bar), (piece.start, end)
        values, ends = lax.stop_gradient((self.invariants.values, tuple(map(jnp.stack, pairs))))
        holds = balance.holds(partial(self.functions.field, values), ends, back.integral)
        # A state may start in a steep part, as friction does from rest. Rounding then decides on
        # which side of it the backward solve ends.
        return holds | (end < _ONSET * self.times[-1])

    def _cotangent_sizes(self, carry: _Carry, sizes: jax.Array) -> list[jax.Array]:
        """Returns a typical size for the cotangent of the state and of each invariant.

        That is the cotangent with which each would affect the loss as much as the most important
        entry of the state does. `sizes` are the sizes of the state's entries.
        """
        y_bar, totals, values = lax.stop_gradient(
            (jnp.abs(carry.y_bar), carry.invariants_bar, self.invariants.perturbed)
        )
        effect, largest = (y_bar * sizes).max(), y_bar.max()
        known = (sizes > 0) & (effect > 0)

        def of_invariant(total: jax.Array, value: jax.Array) -> jax.Array:
            total = jnp.abs(total)
            size = jnp.abs(value).max(initial=0).astype(total.dtype)
            return jnp.maximum(total, zero_unless(size > 0, effect.astype(total.dtype) / size))

        of_state = jnp.where(known, jnp.minimum(effect / sizes, largest), largest)
        return [of_state, *jax.tree.leaves(jax.tree.map(of_invariant, totals, values))]

    def _matches_forward(
        self, carry: _Carry, y: jax.Array, y_bar: jax.Array, noise: jax.Array
    ) -> jax.Array:
        """Whether a backward solve that ended at `y` stayed close to the forward solution."""
        options, sizes, piece = self.accuracy.options, self.peaks[-1], carry.last_piece()
        size = jnp.maximum(jnp.abs(piece.y_start), jnp.abs(piece.y_end))
        tolerances = float(np.clip(1e-2 / max(options.rtol, 1e-30), 3, _MAX_DRIFT))
        atols = options.atols(y.shape)
        if options.atol_is_default:
            atols *= jnp.where(sizes > 0, jnp.minimum(sizes, 1), 1)
        atols = jnp.maximum(atols, float(jnp.finfo(y.dtype).tiny) ** 0.5)
        allowed = tolerances * (atols + options.rtol * size)
        # Rounding error from times when an entry is large is allowed only as far as it does not
        # affect the loss.
        rounding = 8 * options.field_eps * sizes + 32 * noise * piece.length.astype(noise.dtype)
        effect = (jnp.abs(y_bar) * jnp.maximum(size, self._sizes(carry))).max()
        harmless = tolerances * max(options.rtol, options.field_eps) * effect / jnp.abs(y_bar)
        allowed += 8 * options.field_eps * size + jnp.fmin(rounding, harmless)
        return options.norm(jnp.abs(y - piece.y_start) / allowed, "max") <= 1


def _for_gradient(accuracy: Accuracy) -> Accuracy:
    """Tightens loose tolerances for the gradient's own solves, as far as rounding allows.

    At a loose tolerance, their ordinary error would be mistaken for divergence from the forward
    solution, and every piece would be cut. The adjoint's own field jumps at every kink.
    """
    options = accuracy.options._replace(checks_steepness=False)
    loosest = max(_LOOSEST_RTOL, options.field_eps / 8)
    return accuracy._replace(options=tightened(options, loosest / max(options.rtol, loosest)))


def tightened(options: Options, factor: float) -> Options:
    """Returns `options` with all tolerances multiplied by `factor`."""
    atol = jax.tree.map(lambda x: factor * x, options.atol)
    return options._replace(rtol=factor * options.rtol, atol=atol)


def _with_cotangents(accuracy: Accuracy, packing: Packing) -> Accuracy:
    """Returns tolerances for the state, its cotangent and the invariants' cotangents, in order.

    The scale of a loss is arbitrary, so the `atol` of a cotangent always follows its size.
    """
    options, (_, *added) = accuracy.options, packing.sizes
    options = options._replace(
        atol=(*options.atol, *[options.min_atol] * len(added)),
        leaf_sizes=(*options.leaf_sizes, *added),
        dtype=jnp.finfo(packing.dtype).dtype,
    )
    return Accuracy(
        options, (*accuracy.sizing, Sizing.COTANGENT, *[Sizing.LEAF] * (len(added) - 1))
    )
