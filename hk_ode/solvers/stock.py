"""`jax.experimental.ode.odeint`, guarded so that it cannot stop silently.

When that solver gives up, it extrapolates its last step. So each output time gets a marker in the
state, whose derivative is tiny from that time on and 0 before it: the marker is non-zero in that
output exactly when the solver got there. The gradient is the continuous adjoint (Chen et al. 2018),
solved under the same guard.

The solver also steps past its last time, where the field may not be evaluated. Holding time still
there would put a kink in the last step, so a field that reads time is solved in `s`, with
`t = edge sin(s / edge)`: time turns back smoothly at the `edge` of the span.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import compress
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jax.experimental import ode

from .._graph import Graph
from . import cpu, sharding
from .base import Control, Solver, keep, read_cotangent, spoil
from .explicit import gathering_lanes
from .field import Field, Prepared, merge
from .packing import Packing
from .solution import Solution, Status

_BLOCK = 128  # Most output times, and so markers, in one call.


@dataclass(frozen=True)
class JaxDopri5(Solver):
    """JAX's own Dormand-Prince solver, with a continuous adjoint in constant memory.

    It cannot count steps, and one norm covers all leaves of the state. Its gradient solves the
    problem again backwards, and is NaN where that fails, as it does when the flow contracts
    strongly: take `Dopri5` there.
    """

    def _integrate(
        self, field: Field, control: Control, consts: list[Any], y0: jax.Array, times: jax.Array
    ) -> Solution:
        ys, _, status = _solve(field, control, y0, times, times[-1], consts)
        return Solution(ys, status, None, None)

    def _unmoved(self, ys: Any) -> Solution:
        return super()._unmoved(ys)._replace(num_steps=None, num_evals=None)


def _block(
    field: Field,
    control: Control,
    prepared: Sequence[Any],
    y0: jax.Array,
    times: jax.Array,
    edge: jax.Array,
) -> tuple[jax.Array, jax.Array]:
    """One call of the solver. Returns the outputs after the first, and which of them it reached."""
    size, markers = len(y0), len(times) - 1
    dilution = math.sqrt(size / (size + markers))  # The markers add zeros to the mean error.
    tick = control.atol * 2.0**-20
    # The solver's first step is timid, the more so for a large state. It is bolder in a longer
    # unit of time, which pays for the guard. A power of 2 keeps the times exact.
    unit = 2.0 ** round(2.5 + math.log2(size) / 6)
    if field.reads_time:
        edge = jnp.where(edge > 0, edge, 1)
        times = edge * jnp.arcsin(jnp.minimum(times / edge, 1))

    def rate(state: jax.Array, s: jax.Array, due: Any, edge: Any, *prepared: Any) -> jax.Array:
        angle = unit * s / edge
        slope = unit * field.rate(prepared, state[:size], edge * jnp.sin(angle))
        if field.reads_time:
            slope *= jnp.cos(angle).astype(slope.dtype)
        return jnp.concatenate([slope, jnp.where(s >= due, tick, 0).astype(state.dtype)])

    call = partial(
        ode.odeint,
        rate,
        rtol=control.rtol * dilution,
        atol=control.atol * dilution,
        mxstep=control.mxstep,
        hmax=control.hmax / unit,
    )
    args = jnp.pad(y0, (0, markers)), times / unit, times[1:] / unit, edge, *prepared
    states = sharding.unchecked(call, *args)[1:]
    unmoved = times[1:] <= times[0]  # The solver divides 0 by 0 there.
    ys = jnp.where(unmoved[:, None], y0, states[:, :size])
    good = unmoved | (jnp.abs(states[:, size:].diagonal()) > 0)
    # The solver accepts a step that overflows, but no step after it.
    overflowed = ~jnp.isfinite(jnp.where(unmoved[-1], y0, states[-1, :size])).all()
    return ys, good & ~(overflowed & (jnp.arange(markers) == markers - 1))


def _blocks(
    field: Field, control: Control, y0: jax.Array, times: jax.Array, edge: Any, consts: list[Any]
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Returns the outputs, how many of them were reached, and the status."""
    prepared, times = field.prepare(consts), jnp.asarray(times)  # It may be a NumPy literal.
    count = len(times) - 1
    room = cpu.room_in_small_loop(field.graph, y0)
    blocks = -(-count // (room if room >= 8 else _BLOCK))
    if blocks == 1:
        ys, good = _block(field, control, prepared, y0, times, edge)
    else:

        def run(y: jax.Array, times: jax.Array) -> tuple[jax.Array, Any]:
            ys, good = _block(field, control, prepared, y, times, edge)
            return spoil(ys[-1], ~good.all()), (ys, good)

        length = -(-count // blocks)
        index = length * jnp.arange(blocks)[:, None] + jnp.arange(length + 1)
        _, (ys, good) = lax.scan(run, y0, times[jnp.minimum(index, count)])
        ys, good = ys.reshape(-1, len(y0))[:count], good.ravel()[:count]

    ok = good.all()
    reached = jnp.where(ok, count, jnp.argmin(good)).astype(jnp.int32) + 1
    ys = jnp.concatenate([y0[None], ys])

    def diagnose() -> jax.Array:
        """The solver gives no cause. The field where it points, past its last step, is a clue."""
        slope = field.rate(prepared, ys[reached], times[reached])
        finite = jnp.isfinite(slope).all() & jnp.isfinite(y0).all()
        return jnp.where(finite, Status.STEP_LIMIT, Status.NON_FINITE).astype(jnp.int32)

    status = lax.cond(ok, lambda: jnp.zeros_like(reached), diagnose)
    return spoil(ys, jnp.arange(count + 1) >= reached), reached, status


@partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _solve(field: Field, control: Control, y0: Any, times: Any, edge: Any, consts: Any) -> tuple:
    return gathering_lanes(partial(_blocks, field, control), y0, times, edge, consts)


def _solve_forward(field: Field, control: Control, *primals: Any) -> tuple[Any, Any]:
    y0, times, edge, consts = jax.custom_derivatives.custom_vjp_primal_tree_values(primals)
    ys, reached, status = _solve(field, control, y0, times, edge, consts)
    # Residuals cannot be static, but their structure can.
    moving = [() if x.perturbed else None for x in (primals[1], *primals[3])]
    return (ys, reached, status), (ys, reached, times, consts, moving)


def _solve_backward(field: Field, control: Control, residuals: Any, cotangents: Any) -> tuple:
    if isinstance(cotangents[0], SymbolicZero):
        return None, None, None, None
    return gathering_lanes(partial(_pull_back, field, control), residuals, cotangents[0])


def _pull_back(field: Field, control: Control, residuals: Any, ys_bar: jax.Array) -> tuple:
    ys, reached, times, consts, flags = residuals
    times_move, *moving = (flag is not None for flag in flags)
    sharding.require_varying(list(compress(consts, moving)), ys)
    ys_bar, last, spoiled = read_cotangent(ys_bar, reached)
    prepared = Prepared(field, field.prepare, consts, tuple(moving))
    # Intervals that the gradient does not need shrink to nothing.
    index = jnp.arange(len(times))
    ys, times = ys[jnp.minimum(index, last)], jnp.asarray(times)[jnp.minimum(index, last)]

    def undo(carry: tuple, interval: tuple) -> tuple[tuple, Any]:
        y_bar, sums, spoiled = carry
        *ends, output_bar = interval
        y_bar, more, lost = _adjoint(field, control, prepared, y_bar + output_bar, *ends)
        time_bar = None
        if times_move:
            time_bar = (field.rate(prepared.values, ends[1], ends[3]) * output_bar).real.sum()
        return (y_bar, jax.tree.map(jnp.add, sums, more), spoiled | lost), time_bar

    carry = jnp.zeros_like(ys[0]), prepared.zero_sums(), spoiled
    intervals = ys[:-1], ys[1:], times[:-1], times[1:], ys_bar[1:]
    (y_bar, sums, spoiled), times_bar = lax.scan(undo, carry, intervals, reverse=True)

    def settle(bar: jax.Array) -> jax.Array:
        return spoil(keep(bar, last > 0), spoiled)

    const_bars = [settle(bar) for bar in prepared.pull_back(sums)]
    # The first time is always 0, so its cotangent does not matter.
    times_bar = settle(jnp.pad(times_bar, (1, 0)).astype(times.dtype)) if times_move else None
    y0_bar = spoil(y_bar + ys_bar[0], spoiled)
    return y0_bar, times_bar, None, merge(tuple(moving), const_bars, [None] * len(consts))


def _adjoint(
    field: Field,
    control: Control,
    prepared: Prepared,
    y_bar: jax.Array,
    y_start: jax.Array,
    y_end: jax.Array,
    start: jax.Array,
    end: jax.Array,
) -> tuple[jax.Array, list[jax.Array], jax.Array]:
    """Carries `y_bar` from `end` back to `start`, with the cotangents that it gathers on the way.

    The last result says whether that failed.
    """
    # The tolerances must not depend on the scale of the loss.
    peak = lax.stop_gradient(jnp.abs(y_bar).max())
    unit = lax.stop_gradient(y_bar) / jnp.where(peak > 0, peak, 1)
    scale = jnp.where(peak > 0, peak * jnp.linalg.norm(unit), 1)
    parts = [y_end, y_bar / scale, *prepared.zero_sums()]
    packing = Packing.of(parts)

    def rate(state: jax.Array, elapsed: jax.Array) -> jax.Array:
        y, adjoint, *_ = packing.unpack(state)
        slope, pull = jax.vjp(
            lambda y, moving: field.rate(prepared.replace(moving), y, end - elapsed),
            y,
            prepared.moving,
        )
        return packing.pack([-slope, *jax.tree.leaves(pull(adjoint))])

    state, length = packing.pack(parts), end - start
    reverse, consts = Field.of(*Graph.trace(rate, state, length))
    sizes = control.sizes + packing.sizes[1:]
    span = jnp.stack([jnp.zeros_like(length), length])
    states, reached, _ = _solve(reverse, control._replace(sizes=sizes), state, span, end, consts)

    # The solve rebuilds the state at `start`. If that is grossly off, so is the gradient.
    rebuilt = packing.unpack(states[1])[0]
    norms = (jnp.stack(control.leaf_norms(x)) for x in (rebuilt - y_start, y_start, y_end))
    gap, *magnitudes = norms
    size = jnp.maximum(*magnitudes)
    # A leaf that is near 0 at both ends, as a log-density may be, need not be so in between.
    size = jnp.maximum(size, jnp.minimum(size.max(), control.atol / max(control.rtol, 1e-30)))
    allowed = 30 * control.atol + (0.02 + 30 * control.rtol) * size
    sound = (reached == 2) & (gap <= allowed).all()
    _, y_bar, *sums = packing.unpack(keep(states[1], sound))
    sums = [x * scale.astype(x.dtype) for x in sums]
    return y_bar * scale, sums, ~sound & (peak != 0)


_solve.defvjp(_solve_forward, _solve_backward, symbolic_zeros=True)
