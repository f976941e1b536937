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
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values
from jax.experimental import ode

from .._adjoints import backsolve
from .._adjoints.backsolve import Outputs, Residuals
from .._inputs.options import Options
from .._inputs.times import Times
from .._jax import cpu, manual_axes
from .._jax.arrays import before, nan_where
from .._jax.explicit_axes import call_with_gathered_lanes
from .._jax.hooks import Hooks, raising
from .._jax.precision import full_precision
from .._jax.trees import Static
from .._loop.problem import Arguments
from .._solution import Result, Status
from .._tracing.functions import Arrays, Functions
from .base import Solver, last_reached, single_atol

_BLOCK = 128  # Most output times, and so markers, in one call of the solver.
_BISECTIONS = 8

_NO_FORWARD_MODE = Hooks(
    on_forward_mode=raising(
        TypeError,
        "The default solver, JaxDopri5, has no forward-mode derivative, as jvp, jacfwd and hessian "
        "need. Pass solver=hk_ode.Dopri5(), or take jax.jacrev.",
    )
)


class _Block(NamedTuple):
    ys: jax.Array  # The outputs after the first.
    reached: jax.Array  # Whether each of them has a value.
    met_limit: jax.Array  # If one has not, whether the step limit is why.


@dataclass(frozen=True)
class JaxDopri5(Solver):
    """JAX's own Dormand-Prince solver, with a continuous adjoint in constant memory.

    It cannot count steps, and it holds only the root mean square of the whole state's error to the
    tolerance. Its gradient solves the problem again backwards, under error control of its own.
    """

    def _integrate(
        self, functions: Functions, options: Options, args: Arguments, times: Times
    ) -> Result:
        outputs = _solve(functions, options, _NO_FORWARD_MODE.attach(args), args.times[-1])
        end = last_reached(args.times, outputs.reached)
        return Result(outputs.ys, outputs.status, None, None, end)

    def _locate_failure(
        self, result: Result, run: Callable[[Times], Result], times: Times
    ) -> Result:
        """JAX's solver shows only which outputs it reached. Outside `jit`, bisection tells more."""
        status = result.status
        if isinstance(status, jax.core.Tracer) or status in (Status.OK, Status.BAD_TIMES):
            return result
        times, end = lax.stop_gradient((times, result.end))
        good = jnp.abs(end - times.start)
        bad = times.offsets.min(where=times.offsets > good, initial=times.offsets[-1])
        for _ in range(_BISECTIONS):
            middle = (good + bad) / 2
            failed = run(times._replace(offsets=jnp.minimum(times.offsets, middle))).status
            good, bad = (good, middle) if failed else (middle, bad)
        return result._replace(end=times.at(good))

    def _without_steps(self, ys: Any, end: jax.Array) -> Result:
        return super()._without_steps(ys, end)._replace(num_steps=None, num_evals=None)


def _solve_block(
    functions: Functions,
    options: Options,
    invariants: Arrays,
    t_max: jax.Array,
    y0: jax.Array,
    times: jax.Array,
) -> _Block:
    """One call of the solver."""
    size, markers, reads_time = len(y0), len(times) - 1, functions.reads_time("field")
    dilution = math.sqrt(size / (size + markers))  # The markers add zeros to the mean error.
    atol, weights = single_atol(options, y0, lambda: functions.field(invariants, y0, times[0]))
    # The solver's first step is too short, the more so for a large state. In a longer unit of time
    # it is longer, which saves about the steps that the guard costs. A power of 2 rounds no time.
    unit = 2.0 ** round(2.5 + math.log2(size) / 6)
    if reads_time:
        t_max = jnp.where(t_max > 0, t_max, 1)
        times = t_max * jnp.arcsin(jnp.minimum(times / t_max, 1))

    def field(state: jax.Array, s: jax.Array, due: Any, t_max: Any, *rest: Any) -> jax.Array:
        (weights, *invariants), angle = rest, unit * s / t_max
        y = state[:size] if weights is None else state[:size] / weights
        slope = unit * functions.field(tuple(invariants), y, t_max * jnp.sin(angle))
        if weights is not None:
            slope *= weights
        if reads_time:
            slope *= jnp.cos(angle).astype(slope.dtype)
        return jnp.concatenate([slope, jnp.where(s >= due, atol / 2**20, 0).astype(state.dtype)])

    def call(start: jax.Array, s: jax.Array, *args: Any) -> jax.Array:
        tolerances = {"rtol": options.rtol * dilution, "atol": atol * dilution}
        limits = {"mxstep": options.mxstep, "hmax": options.hmax / unit}
        # The solver mixes the dtypes of time and state, which JAX's strict setting refuses.
        with jax.numpy_dtype_promotion("standard"):
            return ode.odeint(field, start, s, *args, **tolerances, **limits)

    start = jnp.pad(y0 if weights is None else y0 * weights, (0, markers))
    # Asked for the last time again, the solver goes on if it had met its step limit. After NaN it
    # takes no step any more, and gives the same output. That tells the two failures apart.
    s = jnp.append(times, times[-1]) / unit
    states = manual_axes.unchecked(call, start, s, s[1:-1], t_max, weights, *invariants)
    states, again = states[1:-1], states[-1]
    ys = states[:, :size] if weights is None else states[:, :size] / weights[None]
    at_start = times[1:] <= times[0]  # For these outputs, the solver divides 0 by 0.
    ys = jnp.where(at_start[:, None], y0[None], ys)
    reached = at_start | (jnp.abs(states[:, size:].diagonal()) > 0)
    # The solver accepts a step that overflows, but no step after it.
    reached = reached.at[-1].set(reached[-1] & jnp.isfinite(ys[-1]).all())
    went_on = (jnp.isfinite(again) & (again != states[-1])).any()
    passed_later = reached[-1] & ~reached.all()
    return _Block(ys, reached, went_on | passed_later)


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
        ys, good, met_limit = solve_block(y0, times)
    else:

        def run(y: jax.Array, times: jax.Array) -> tuple[jax.Array, Any]:
            block = solve_block(y, times)
            return nan_where(~block.reached.all(), block.ys[-1]), block

        length = -(-count // blocks)
        index = length * jnp.arange(blocks)[:, None] + jnp.arange(length + 1)[None]
        _, (ys, good, met_limit) = lax.scan(run, y0, times[jnp.minimum(index, count)])
        ys, good = ys.reshape(-1, len(y0))[:count], good.ravel()[:count]

    ok = good.all()
    reached = jnp.where(ok, count, jnp.argmin(good)).astype(jnp.int32) + 1
    ys = nan_where(~before(reached, count + 1), jnp.concatenate([y0[None], ys]))
    cause = jnp.where(met_limit.any(), Status.STEP_LIMIT, Status.NON_FINITE)
    return Outputs(ys, reached, jnp.where(ok, Status.OK, cause).astype(jnp.int32))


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
    with full_precision():  # For custom derivative rules, which are traced only now.
        return call_with_gathered_lanes(pull_back, residuals, bars.ys), None


_solve.defvjp(_forward, _backward, symbolic_zeros=True)
