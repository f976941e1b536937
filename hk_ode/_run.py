"""The compiled part of a solve: runs the solver on checked arguments and converts its result."""

import jax
import jax.numpy as jnp
import numpy as np

from ._backends.base import Solver
from ._dense import DenseSolution, Pieces, nodes_of
from ._inputs.events import Resets
from ._inputs.options import Options
from ._inputs.resolution import is_rounding_significant
from ._inputs.times import Times, last_finite
from ._jax.arrays import before, moving_as, nan_where, with_value, zero_unless
from ._jax.packing import Packing
from ._loop.problem import Arguments
from ._solution import Result, Status
from ._switches.passes import solve_with_switches
from ._tracing.functions import Arrays, Functions

_NEAR_OVERFLOW = 1e30


def run(
    functions: Functions,
    solver: Solver,
    options: Options,
    packing: Packing,
    y0: jax.Array,
    consts: Arrays,
    times: Times,
) -> Result:
    """Runs the solver. The result has the state's leaves in `ys` and the user's time in `end`."""
    # Invalid times fail like any other error: a solver stops at once if its initial state is NaN.
    y0 = y0 + jnp.where(times.valid, 0, jnp.nan).astype(y0.dtype)
    offsets, span = times.offsets, times.offsets[-1]
    if (options.resets or options.dense) and y0.size == 0:
        raise ValueError(
            "y0 is empty, but events, jumps and dense output need a state with at least one entry."
        )
    if (options.resets or options.dense) and len(offsets) == 1:  # A jump may lie at that one time.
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
        inaccurate = is_rounding_significant(result.ys, times.coarseness)
        result = result._replace(ys=nan_where(inaccurate, result.ys))
        status = jnp.where(inaccurate, Status.BAD_TIMES, status)
    if options.may_be_endless:
        # Steps that grow without bound end in an overflow.
        gave_up = (status == Status.STEP_LIMIT) | (status != Status.OK) & (
            result.end > _NEAR_OVERFLOW
        )
        status = jnp.where(
            gave_up & (result.end >= last_finite(offsets)) & jnp.isinf(span), Status.NO_REST, status
        )
    if options.dense:
        pieces = _with_derivatives(functions, solver, options, y0, consts, times, result)
        assert result.num_steps is not None
        count = jnp.where(status == Status.BAD_TIMES, 0, result.num_steps)
        given = result.ys[-1], times.start, times.residue, times.direction, span
        result = result._replace(pieces=DenseSolution(pieces, count, *given, packing))
    if result.event_times is not None:
        result = result._replace(event_times=times.at(result.event_times))
    end = times.at(result.end)
    end_time = jnp.where(result.end < span, jax.lax.stop_gradient(end), times.end)
    if options.resets and any(options.resets.terminal):
        end_time = jnp.where(status == Status.OK, with_value(end_time, end), end_time)
    return result._replace(
        ys=packing.unpack(result.ys),
        status=jnp.where(times.valid, status, Status.BAD_TIMES).astype(jnp.int32),
        end=end_time,
    )


def _with_derivatives(
    functions: Functions,
    solver: Solver,
    options: Options,
    y0: jax.Array,
    consts: Arrays,
    times: Times,
    result: Result,
) -> Pieces:
    """Returns the steps of `result`, with derivatives from a second solve at their nodes.

    Differentiation recomputes the steps, and rounding can make the new steps differ from the stored
    ones, so derivatives are only meaningful at fixed times. The second solve runs only under
    differentiation.
    """
    pieces, count = result.pieces, result.pieces.changes.shape[1]
    fractions = np.append(0, nodes_of(count)).astype(pieces.start.dtype)[None]
    nodes = pieces.start[:, None] + (pieces.end - pieces.start)[:, None] * fractions
    assert result.num_steps is not None
    used = before(result.num_steps, options.dense)
    reached = zero_unless(used, pieces.end).max()
    nodes = jnp.where(used[:, None], jnp.minimum(nodes, pieces.end[:, None]), reached)
    again = options._replace(dense=0, may_be_endless=False, seeks_rest=False)
    args = Arguments(y0, jnp.append(nodes, reached), consts)
    ys = _integrate(functions, solver._between(count + 1), again, args, times).ys
    at_nodes = ys[:-1].reshape(options.dense, count + 1, -1)[:, 1:]
    return pieces._replace(changes=moving_as(pieces.changes, at_nodes))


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
