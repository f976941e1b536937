"""The compiled part of a solve: from the checked arguments to the solver, and back."""

import jax
import jax.numpy as jnp

from ._backends.base import Solver
from ._inputs.events import Resets
from ._inputs.options import Options
from ._inputs.resolution import is_blurred
from ._inputs.times import Times
from ._jax.arrays import nan_where, with_value
from ._jax.packing import Packing
from ._loop.problem import Arguments
from ._solution import Result, Status
from ._switches.passes import solve_with_switches
from ._tracing.functions import Arrays, Functions


def run(
    functions: Functions,
    solver: Solver,
    options: Options,
    packing: Packing,
    y0: jax.Array,
    consts: Arrays,
    times: Times,
) -> Result:
    """The solver's result, with the state's leaves for `ys` and the user's time for `end`."""
    # Bad times take the way of any other failure: a solver that is handed NaN stops at once.
    y0 = y0 + jnp.where(times.valid, 0, jnp.nan).astype(y0.dtype)
    offsets, span = times.offsets, times.offsets[-1]
    if options.resets and y0.size == 0:
        raise ValueError("Events and jumps need a state with at least one entry, but y0 is empty.")
    if options.resets and len(offsets) == 1:  # A jump may lie at that one time.
        result = _integrate(
            functions, solver, options, Arguments(y0, offsets.repeat(2), consts), times
        )
        result, status = result._replace(ys=result.ys[1:]), result.status
    elif len(offsets) == 1 or y0.size == 0:
        result = solver._without_steps(jnp.broadcast_to(y0, offsets.shape + y0.shape), span)
        status = jnp.where(jnp.isfinite(y0).all(), result.status, Status.NON_FINITE)
    else:
        result = _integrate(functions, solver, options, Arguments(y0, offsets, consts), times)
        status = result.status
    if times.coarseness is not None:
        blurred = is_blurred(result.ys, times.coarseness)
        result = result._replace(ys=nan_where(blurred, result.ys))
        status = jnp.where(blurred, Status.BAD_TIMES, status)
    end = times.at(result.end)
    end_time = jnp.where(result.end < span, jax.lax.stop_gradient(end), times.end)
    if options.resets and any(options.resets.terminal):
        end_time = jnp.where(status == Status.OK, with_value(end_time, end), end_time)
    return result._replace(
        ys=packing.unpack(result.ys),
        status=jnp.where(times.valid, status, Status.BAD_TIMES).astype(jnp.int32),
        end=end_time,
    )


def _integrate(
    functions: Functions, solver: Solver, options: Options, args: Arguments, times: Times
) -> Result:
    def integrate(
        functions: Functions, resets: Resets | None, y0: jax.Array, consts: Arrays
    ) -> Result:
        own = options.with_resets(resets)
        return solver._integrate(functions, own, Arguments(y0, args.times, consts), times)

    if options.resets and options.resets.switches:
        return solve_with_switches(
            integrate, functions, options.resets, args.y0, args.consts, args.times[0]
        )
    return integrate(functions, options.resets, args.y0, args.consts)
