"""One call of `jax.experimental.ode.odeint`, guarded so that it cannot stop silently.

When that solver gives up, it extrapolates its last step. So each output time gets a marker in the
state, whose derivative is tiny from that time on and 0 before it. The marker is non-zero in that
output exactly when the solver reached it. One more marker, the guard, shows whether any step went
out of bounds.

The solver's `atol` and `hmax` are single numbers, fixed at compile time. So each entry is measured
in units of its own `atol`, and time in units of the longest step.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import ode

from .._jax.arrays import zero_unless
from .._jax.graph import Graph

Field = Callable[[jax.Array, jax.Array], jax.Array]

# The last time is requested this many times. Each request renews the solver's allowance of steps,
# so the first request that succeeds shows roughly how many steps it took.
REQUESTS = 4
EXTRA_ENTRIES = 4  # The marker of the last time, the guard, a clock and a constant.

_ATOL = 2.0**-60  # It leaves room in float32 for entries far larger than their tolerance.
# Error control ignores the first of these slopes, and rejects any step that meets the second.
_TINY, _HUGE = _ATOL / 2**20, _ATOL * 2**40
_STALL_STEPS = 2.0**18  # A solve that would need more steps than this has stalled.


class Piece(NamedTuple):
    """A subinterval of a solve. Its times are measured from its start, which keeps them precise."""

    y0: jax.Array
    inner: jax.Array  # Output times before its end, in order.
    length: jax.Array
    longest_step: jax.Array
    room: jax.Array  # No step may end later than this.
    lands: jax.Array  # Whether the piece should be a single step that ends exactly at `room`.
    atol: jax.Array  # For each entry.
    # The entries to solve for as differences from `y0`. The solver's interpolation is off by about
    # ten rounding errors of the quantity that it solves for, which would accumulate over many short
    # pieces.
    steady: jax.Array


class Outcome(NamedTuple):
    ys: jax.Array  # At the inner times and at the end.
    arrived: jax.Array  # Whether all of those times were reached.
    renewals: jax.Array  # How often the allowance of steps ran out after the last inner time.
    met_limit: jax.Array  # If it did not arrive, whether it ran out of steps rather than met NaN.
    stalled: jax.Array  # If so, whether its steps had become far too short ever to arrive.
    # For a piece that `lands`, whether it took several steps. For any other, whether a steady entry
    # came near 0.
    strayed: jax.Array


def solve_piece(field: Field, piece: Piece, rtol: float, allowance: int) -> Outcome:
    """Solves one piece, with the 2-norm of the entries' errors in tolerances bounded by 1."""
    size, count, dtype = len(piece.y0), len(piece.inner) + 1, piece.y0.dtype
    origin = zero_unless(piece.steady | piece.lands, piece.y0)
    weights = _power_of_two(_ATOL / (piece.atol + rtol * jnp.abs(origin))).astype(dtype)
    least = zero_unless(~piece.lands, jnp.abs(origin) / 4)

    # From a state of zeros, the solver's first step has this length, so a piece of the same length
    # is covered exactly. In any other piece, the constant lets the solver choose a longer first
    # step.
    first_step = (100 * jnp.asarray(1e-6, piece.atol.dtype)).astype(piece.length.dtype)
    single = piece.lands & (piece.length > 0)
    unit = jnp.where(single, piece.length / first_step, piece.longest_step)
    end = jnp.where(single, first_step, piece.length / unit)
    wall = jnp.where(single, end, jnp.maximum(piece.room / unit, end))
    due = jnp.append(jnp.minimum(piece.inner / unit, end), end)
    constant = zero_unless(~single, jnp.ones(1, dtype))
    past_wall = jnp.where(single, _TINY, _HUGE)

    def marked(state: jax.Array, s: jax.Array) -> jax.Array:
        y = origin + state[:size] / weights
        slope = field(y, unit * jnp.minimum(s, wall)) * unit.astype(dtype) * weights
        guard = jnp.where(s > wall, past_wall, jnp.where((jnp.abs(y) < least).any(), _TINY, 0))
        extra = jnp.where(s >= due, _TINY, 0), jnp.stack([guard, _TINY, 0])
        return jnp.concatenate([slope, *(x.astype(dtype) for x in extra)])

    start = jnp.concatenate([(piece.y0 - origin) * weights, jnp.zeros(count + 2, dtype), constant])
    times = jnp.concatenate([jnp.zeros(1, end.dtype), due, jnp.full(REQUESTS - 1, end)])
    to_rms = 1 / math.sqrt(len(start))  # The solver takes the mean of the squares.
    options = {"rtol": rtol * to_rms, "atol": _ATOL * to_rms, "mxstep": allowance, "hmax": 1.0}
    # JAX would cache captured integers, where they leak, so all captured values are arguments.
    graph, captured = Graph.trace(marked, start, end)
    # The solver mixes the dtypes of time and state, which JAX's strict setting refuses.
    with jax.numpy_dtype_promotion("standard"):
        states = ode.odeint(
            lambda state, s, *captured: graph(*captured, state, s)[0],
            start,
            times,
            *captured,
            **options,
        )[1:]

    last, previous = states[-1], states[-2]
    outputs = states[:count].at[-1].set(last)
    at_start = due <= 0  # For these outputs, the solver divides 0 by 0.
    ys = origin[None] + outputs[:, :size] / weights[None]
    ys = jnp.where(at_start[:, None], piece.y0[None], ys)
    reached = at_start | (jnp.abs(outputs[:, size : size + count].diagonal()) > 0)
    # The solver accepts a step that overflows, but no step after it.
    finished = reached[-1] & jnp.isfinite(ys[-1]).all()
    unmarked = ~(jnp.abs(states[count - 1 :, size + count - 1]) > 0)
    # The clock's rounding error grows as a power of the number of steps that are extrapolated.
    clock_error = jnp.abs(last[-2]) / (_TINY * end).astype(weights.real.dtype)
    stalled = ~(clock_error < float(jnp.finfo(dtype).eps) * _STALL_STEPS**4)
    # After NaN the solver takes no more steps, and gives the same output for each request.
    went_on = (jnp.isfinite(last) & (last != previous)).any()
    return Outcome(
        ys=ys,
        arrived=finished & reached.all(),
        renewals=(unmarked & (end > 0)).sum(dtype=jnp.int32),
        met_limit=finished | went_on,
        stalled=stalled & ~finished,
        strayed=(end > 0) & (jnp.abs(last[-3]) > 0),
    )


def _power_of_two(x: jax.Array) -> jax.Array:
    """Returns the next power of 2 above `x`. Multiplication by a power of 2 is exact."""
    info = jnp.finfo(x.dtype)
    x = jnp.clip(x, info.tiny, 1 / info.tiny)
    exponent = lax.bitcast_convert_type(x, f"int{info.bits}") >> info.nmant
    return lax.bitcast_convert_type((exponent + 1) << info.nmant, x.dtype)
