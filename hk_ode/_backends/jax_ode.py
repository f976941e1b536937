"""`jax.experimental.ode.odeint`, guarded so that it cannot stop silently.

When that solver gives up, it extrapolates its last step. So each output time gets a marker in the
state, whose derivative is tiny from that time on and 0 before it: the marker is non-zero in that
output exactly when the solver got there. The gradient is the continuous adjoint, solved under the
same guard.

The solver also steps past its last time, where the field may not be evaluated. Holding time still
there would put a kink in the last step, so a field that reads time is solved in `s`, with
`t = t_max sin(s / t_max)`: time turns back smoothly at `t_max`.
"""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values
from jax.experimental import ode

from .._adjoints import backsolve
from .._adjoints.backsolve import Outputs, Residuals
from .._inputs.options import Options
from .._jax import cpu, manual_axes
from .._jax.arrays import nan_where
from .._jax.explicit_axes import call_with_gathered_lanes
from .._jax.trees import Static
from .._loop.problem import Arguments
from .._solution import Solution, Status
from .._tracing.functions import Arrays, Functions
from .base import Solver

_BLOCK = 128  # Most output times, and so markers, in one call of the solver.


@dataclass(frozen=True)
class JaxDopri5(Solver):
    """JAX's own Dormand-Prince solver, with a continuous adjoint in constant memory.

    It cannot count steps, and one norm covers all leaves of the state. Its gradient solves the
    problem again backwards, and is NaN where that fails, as it does when the flow contracts
    strongly: take `Dopri5` there.
    """

    def _integrate(self, functions: Functions, options: Options, args: Arguments) -> Solution:
        outputs = _solve(functions, options, args, args.times[-1])
        return Solution(outputs.ys, outputs.status, None, None)

    def _without_steps(self, ys: Any) -> Solution:
        return super()._without_steps(ys)._replace(num_steps=None, num_evals=None)


def _solve_block(
    functions: Functions,
    options: Options,
    invariants: Arrays,
    t_max: jax.Array,
    y0: jax.Array,
    times: jax.Array,
) -> tuple[jax.Array, jax.Array]:
    """One call of the solver. Returns the outputs after the first, and which of them it reached."""
    size, markers, reads_time = len(y0), len(times) - 1, functions.field_reads_time
    dilution = math.sqrt(size / (size + markers))  # The markers add zeros to the mean error.
    marker_slope = options.atol * 2.0**-20
    # The solver's first step is too short, the more so for a large state. In a longer unit of time
    # it is longer, which saves about the steps that the guard costs. A power of 2 rounds no time.
    unit = 2.0 ** round(2.5 + math.log2(size) / 6)
    if reads_time:
        t_max = jnp.where(t_max > 0, t_max, 1)
        times = t_max * jnp.arcsin(jnp.minimum(times / t_max, 1))

    def field(state: jax.Array, s: jax.Array, due: Any, t_max: Any, *invariants: Any) -> jax.Array:
        angle = unit * s / t_max
        slope = unit * functions.field(invariants, state[:size], t_max * jnp.sin(angle))
        if reads_time:
            slope *= jnp.cos(angle).astype(slope.dtype)
        return jnp.concatenate([slope, jnp.where(s >= due, marker_slope, 0).astype(state.dtype)])

    call = partial(
        ode.odeint,
        field,
        rtol=options.rtol * dilution,
        atol=options.atol * dilution,
        mxstep=options.mxstep,
        hmax=options.hmax / unit,
    )
    args = jnp.pad(y0, (0, markers)), times / unit, times[1:] / unit, t_max, *invariants
    states = manual_axes.unchecked(call, *args)[1:]
    at_start = times[1:] <= times[0]  # For these outputs, the solver divides 0 by 0.
    ys = jnp.where(at_start[:, None], y0, states[:, :size])
    reached = at_start | (jnp.abs(states[:, size:].diagonal()) > 0)
    # The solver accepts a step that overflows, but no step after it.
    overflowed = ~jnp.isfinite(jnp.where(at_start[-1], y0, states[-1, :size])).all()
    return ys, reached & ~(overflowed & (jnp.arange(markers) == markers - 1))


def _solve_in_blocks(
    functions: Functions, options: Options, args: Arguments, t_max: jax.Array
) -> Outputs:
    """Starts the solver afresh after each block of output times, so that markers stay few."""
    y0, times = args.y0, jnp.asarray(args.times)  # It may be a NumPy literal.
    invariants, count = functions.precompute(args.consts), len(times) - 1
    solve_block = partial(_solve_block, functions, options, invariants, t_max)
    room = cpu.room_in_small_loop(functions["field"].graph, y0)
    # A restart costs steps, so short blocks pay only if they hold at least 8 outputs.
    blocks = -(-count // (room if room >= 8 else _BLOCK))
    if blocks == 1:
        ys, good = solve_block(y0, times)
    else:

        def run(y: jax.Array, times: jax.Array) -> tuple[jax.Array, Any]:
            ys, good = solve_block(y, times)
            return nan_where(~good.all(), ys[-1]), (ys, good)

        length = -(-count // blocks)
        index = length * jnp.arange(blocks)[:, None] + jnp.arange(length + 1)
        _, (ys, good) = lax.scan(run, y0, times[jnp.minimum(index, count)])
        ys, good = ys.reshape(-1, len(y0))[:count], good.ravel()[:count]

    ok = good.all()
    reached = jnp.where(ok, count, jnp.argmin(good)).astype(jnp.int32) + 1
    ys = jnp.concatenate([y0[None], ys])

    def diagnose() -> jax.Array:
        """The solver gives no cause, so this asks whether the field is finite where it headed."""
        slope = functions.field(invariants, ys[reached], times[reached])
        finite = jnp.isfinite(slope).all() & jnp.isfinite(y0).all()
        return jnp.where(finite, Status.STEP_LIMIT, Status.NON_FINITE).astype(jnp.int32)

    status = lax.cond(ok, lambda: jnp.zeros_like(reached), diagnose)
    return Outputs(nan_where(jnp.arange(count + 1) >= reached, ys), reached, status)


@partial(jax.custom_vjp, nondiff_argnames=("functions", "options"))
def _solve(functions: Functions, options: Options, args: Arguments, t_max: jax.Array) -> Outputs:
    return call_with_gathered_lanes(partial(_solve_in_blocks, functions, options), args, t_max)


def _forward(functions: Functions, options: Options, args: Any, t_max: Any) -> tuple[Any, Any]:
    perturbed = Static(jax.tree.map(lambda x: x.perturbed, args))
    args, t_max = custom_vjp_primal_tree_values((args, t_max))
    outputs = _solve(functions, options, args, t_max)
    return outputs, Residuals(args, outputs, perturbed)


def _backward(functions: Functions, options: Options, residuals: Any, bars: Outputs) -> tuple:
    if isinstance(bars.ys, SymbolicZero):
        return None, None
    pull_back = partial(backsolve.pull_back, _solve, functions, options)
    return call_with_gathered_lanes(pull_back, residuals, bars.ys), None


_solve.defvjp(_forward, _backward, symbolic_zeros=True)
