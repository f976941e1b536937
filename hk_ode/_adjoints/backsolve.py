"""The continuous adjoint (Chen et al. 2018): a second ODE, solved from each output time backwards.

It stores no steps, so it serves a solver whose loop we cannot look into. It handles one lane.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from .._inputs.options import Options
from .._jax.arrays import nan_where, zero_unless
from .._jax.graph import Graph
from .._jax.manual_axes import require_varying
from .._jax.packing import Packing
from .._jax.trees import Static, merge, only
from .._loop.problem import Arguments
from .._tracing.functions import Arrays, DifferentiatedInvariants, Functions
from .failure import read_cotangent


class Outputs(NamedTuple):
    ys: jax.Array
    reached: jax.Array  # How many of them have a value. The others are NaN.
    status: jax.Array


# The last argument is a time beyond which the field must not be evaluated.
Solve = Callable[[Functions, Options, Arguments, jax.Array], Outputs]


class Residuals(NamedTuple):
    """What the backward pass needs from the forward one."""

    args: Arguments
    outputs: Outputs
    perturbed: Static[Arguments]


class _Interval(NamedTuple):
    """The solution between two output times."""

    start: jax.Array
    end: jax.Array
    y_start: jax.Array
    y_end: jax.Array
    output_bar: jax.Array  # The cotangent of the output at `end`.


class _Cotangents(NamedTuple):
    y: jax.Array
    invariants: Arrays
    undefined: jax.Array


def pull_back(
    solve: Solve, functions: Functions, options: Options, residuals: Residuals, ys_bar: jax.Array
) -> Arguments:
    """The cotangents of a solve's arguments. They are NaN if a backward solve fails."""
    args, outputs, perturbed = residuals.args, residuals.outputs, residuals.perturbed.value
    require_varying(only(perturbed.consts, args.consts), outputs.ys)
    ys_bar, last, undefined = read_cotangent(ys_bar, outputs.reached)
    invariants = DifferentiatedInvariants(
        functions, functions.precompute, args.consts, perturbed.consts
    )
    # Intervals that the gradient does not need may hold NaN, so they shrink to length 0.
    index = jnp.minimum(jnp.arange(len(args.times)), last)
    ys, times = outputs.ys[index], jnp.asarray(args.times)[index]

    def reverse(bars: _Cotangents, interval: _Interval) -> tuple[_Cotangents, Any]:
        end_bar = bars.y + interval.output_bar
        new = _solve_backwards(solve, functions, options, invariants, interval, end_bar)
        time_bar = None
        if perturbed.times:
            slope = functions.field(invariants.values, interval.y_end, interval.end)
            time_bar = (slope * interval.output_bar).real.sum()
        total = jax.tree.map(jnp.add, bars.invariants, new.invariants)
        return _Cotangents(new.y, total, bars.undefined | new.undefined), time_bar

    bars = _Cotangents(jnp.zeros_like(ys[0]), invariants.zero_cotangents(), undefined)
    intervals = _Interval(times[:-1], times[1:], ys[:-1], ys[1:], ys_bar[1:])
    bars, times_bar = lax.scan(reverse, bars, intervals, reverse=True)

    def finish(bar: jax.Array) -> jax.Array:
        return nan_where(bars.undefined, zero_unless(last > 0, bar))

    return Arguments(
        y0=nan_where(bars.undefined, bars.y + ys_bar[0]),
        # The first time is always 0, so its cotangent does not matter.
        times=finish(jnp.pad(times_bar, (1, 0)).astype(times.dtype)) if perturbed.times else None,
        consts=jax.tree.map(finish, invariants.pull_back(bars.invariants)),
    )


def _solve_backwards(
    solve: Solve,
    functions: Functions,
    options: Options,
    invariants: DifferentiatedInvariants,
    interval: _Interval,
    end_bar: jax.Array,
) -> _Cotangents:
    """Carries `end_bar` to the interval's start, and gathers the invariants' share on the way."""
    # The cotangent is scaled to length 1, so that the tolerances do not depend on the scale of the
    # loss. Dividing by its largest entry first keeps the squares from overflowing.
    peak = lax.stop_gradient(jnp.abs(end_bar).max())
    unit = lax.stop_gradient(end_bar) / jnp.where(peak > 0, peak, 1)
    scale = jnp.where(peak > 0, peak * jnp.linalg.norm(unit), 1)
    zeros, structure = jax.tree.flatten(invariants.zero_cotangents())
    parts = [interval.y_end, end_bar / scale, *zeros]
    packing = Packing.of(parts)

    def adjoint_field(state: jax.Array, elapsed: jax.Array) -> jax.Array:
        def field(y: jax.Array, perturbed: Arrays) -> jax.Array:
            return functions.field(merge(perturbed, invariants.values), y, interval.end - elapsed)

        y, y_bar, *_ = packing.unpack(state)
        slope, vjp = jax.vjp(field, y, invariants.perturbed)
        return packing.pack([-slope, *jax.tree.leaves(vjp(y_bar))])

    state, length = packing.pack(parts), interval.end - interval.start
    adjoint, consts = Functions.of(field=Graph.trace(adjoint_field, state, length))
    widened = options._replace(leaf_sizes=options.leaf_sizes + packing.sizes[1:])
    span = jnp.stack([jnp.zeros_like(length), length])
    outputs = solve(adjoint, widened, Arguments(state, span, consts), interval.end)

    y_start, *_ = packing.unpack(outputs.ys[-1])
    trusted = (outputs.reached == len(span)) & _returns_to_start(options, interval, y_start)
    _, y_bar, *shares = packing.unpack(zero_unless(trusted, outputs.ys[-1]))
    shares = [x * scale.astype(x.dtype) for x in shares]
    return _Cotangents(y_bar * scale, jax.tree.unflatten(structure, shares), ~trusted & (peak != 0))


def _returns_to_start(options: Options, interval: _Interval, y: jax.Array) -> jax.Array:
    """Whether the backward solve ended near the state that the forward one began with.

    A flow that contracts forwards amplifies errors backwards. If the state is grossly off for that
    reason, so is the gradient that was computed along it.
    """
    gap, at_start, at_end = (
        jnp.stack(options.leaf_norms(x))
        for x in (y - interval.y_start, interval.y_start, interval.y_end)
    )
    size = jnp.maximum(at_start, at_end)
    # A leaf that is near 0 at both ends, as a log-density may be, need not be so in between.
    size = jnp.maximum(size, jnp.minimum(size.max(), options.atol / max(options.rtol, 1e-30)))
    return (gap <= 30 * options.atol + (0.02 + 30 * options.rtol) * size).all()
