"""`odeint` and `solve`: check the arguments, run `func` at init or lift it, and call a solver."""

import contextlib
import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from ._backends.base import Solver
from ._backends.jax_ode import JaxDopri5
from ._inputs import mistakes
from ._inputs.options import Options, read_options
from ._inputs.state import StateTree
from ._inputs.times import Times, read_times
from ._jax.manual_axes import vary, varying_axes
from ._jax.packing import Packing
from ._loop.problem import Arguments
from ._solution import Result, Solution, Status
from ._tracing import haiku_frame
from ._tracing.cache import compile_once
from ._tracing.functions import Arrays, Functions
from ._tracing.haiku_frame import StateUpdates
from ._tracing.inspection import mantissa_bits
from ._tracing.lifting import Call, lift_for_solve

Tolerance = float | Callable[[float], float] | None

_BISECTIONS = 8


def odeint(
    func: Callable[..., Any],
    y0: Any,
    t: Any,
    *args: Any,
    rtol: Tolerance = None,
    atol: Any = None,
    mxstep: float = 4096,
    hmax: float = math.inf,
    solver: Solver | None = None,
    state_updates: StateUpdates = "error",
    solve_at_init: bool = False,
) -> Any:
    """Integrates `dy/dt = func(y, t, *args)` from `y0` at `t[0]`; `func` may use Haiku modules.

    >>> import haiku as hk, hk_ode, jax, jax.numpy as jnp
    >>> @hk.transform
    ... def model(x):
    ...     return hk_ode.odeint(lambda y, t: hk.Linear(3)(y), x, [0.0, 0.5, 1.0])
    >>> params = model.init(jax.random.key(0), jnp.ones(3))
    >>> model.apply(params, None, jnp.ones(3)).shape
    (3, 3)

    Args:
        func: returns the derivative, with the structure and shapes of the state.
        y0: the first state, any pytree of arrays.
        t: output times, monotonic in either direction. They may repeat.
        *args: passed on to `func` as they are.
        rtol: relative error allowed in a step. The default follows the precision of the state and
            of `func`: 1.4e-8 for float64, 1e-6 for float32, and up to 1e-3 for coarser ones. A
            function is called with that default, and returns the tolerance.
        atol: absolute error allowed in a step, likewise; or a pytree of those, like the state.
        mxstep: most attempted steps from one output time to the next.
        hmax: longest step.
        solver: `JaxDopri5()` unless given.
        state_updates: what becomes of Haiku state that `func` writes. `"start"` keeps the writes
            of one call at `(y0, t[0])`, `"discard"` drops them, and `"error"` refuses them.
        solve_at_init: solve at init too. Otherwise init returns `y0` at every time.

    Returns:
        The state at each time, with a leading time axis. Outputs that were not reached are NaN.

    Raises:
        SolveError: if the solve failed, and that is known at once: not under `jit` or `vmap`.
    """
    solution = solve(
        func,
        y0,
        t,
        *args,
        rtol=rtol,
        atol=atol,
        mxstep=mxstep,
        hmax=hmax,
        solver=solver,
        state_updates=state_updates,
        solve_at_init=solve_at_init,
    )
    solution.check()
    return solution.ys


def solve(
    func: Callable[..., Any],
    y0: Any,
    t: Any,
    *args: Any,
    rtol: Tolerance = None,
    atol: Any = None,
    mxstep: float = 4096,
    hmax: float = math.inf,
    solver: Solver | None = None,
    state_updates: StateUpdates = "error",
    solve_at_init: bool = False,
) -> Solution:
    """Like `odeint`, but returns a `Solution` with status and counts, and a failure does not raise.

    >>> import hk_ode
    >>> solution = hk_ode.solve(lambda y, t: y**2, 1.0, [0.0, 0.5, 2.0], solver=hk_ode.Dopri5())
    >>> print(solution.ok, solution.ys.round(3))
    False [ 1.  2. nan]
    """
    solver = _read_solver(solver)
    haiku_frame.check_state_updates(state_updates)
    state = StateTree(y0)
    packing = Packing.of(state.leaves)
    times = read_times(t, jnp.finfo(packing.dtype).dtype)
    user_functions = _user_functions(func, args, state, packing, times)

    at_init = haiku_frame.running_init()
    if at_init:
        # Plain calls create the parameters. If a solve follows, it builds the same modules again.
        with haiku_frame.names_forgotten() if solve_at_init else contextlib.nullcontext():
            for function in user_functions.values():
                function.call(state.structure.unflatten(state.leaves), times.start)
        if not solve_at_init:
            read_options(state, rtol, atol, mxstep, hmax)
            ys = [jnp.broadcast_to(y, times.offsets.shape + y.shape) for y in state.leaves]
            return _solution(solver._without_steps(ys, times.end), state)

    def for_solver(function: _UserFunction, y: jax.Array, offset: jax.Array) -> jax.Array:
        """Solvers see the state as one vector, and a time that rises from 0."""
        result = function.call(state.structure.unflatten(packing.unpack(y)), times.at(offset))
        return function.to_array(result)

    y, zero = packing.pack(state.leaves), jnp.zeros((), times.offsets.dtype)
    functions, consts, axes = lift_for_solve(
        {name: Call(partial(for_solver, f), (y, zero)) for name, f in user_functions.items()},
        state_updates=None if at_init else state_updates,
        axes=varying_axes((y, times)),
    )
    field = functions["field"]
    options = read_options(state, rtol, atol, mxstep, hmax, mantissa_bits(field.graph, field.args))
    mistakes.warn_of_coarse_time(functions, t, zero.dtype)
    y, times = vary((y, times), axes)
    run = partial(compile_once(_run, functions, solver, options, packing), y, consts)
    result = run(times)
    if isinstance(solver, JaxDopri5):
        result = _locate_failure(result, run, times)
    return _solution(result, state)


def _read_solver(solver: Any) -> Solver:
    if solver is None or isinstance(solver, Solver):
        return solver or JaxDopri5()
    if type(solver).__module__.startswith("diffrax."):
        name = type(solver).__name__
        raise TypeError(f"Wrap a solver of diffrax: solver=hk_ode.Diffrax(diffrax.{name}()).")
    raise TypeError(f"solver must be an instance such as hk_ode.Dopri5(), not {solver!r}.")


def _solution(result: Result, state: StateTree) -> Solution:
    ys, status, num_steps, num_evals, end = result
    return Solution(state.structure.unflatten(ys), status, num_steps, num_evals, end_time=end)


def _locate_failure(result: Result, run: Callable[[Times], Result], times: Times) -> Result:
    """JAX's solver shows only which outputs it reached. Outside `jit`, bisection tells more."""
    if isinstance(result.status, jax.core.Tracer) or result.status in (Status.OK, Status.BAD_TIMES):
        return result
    times, end = jax.lax.stop_gradient((times, result.end))
    good = jnp.abs(end - times.start)
    bad = times.offsets.min(where=times.offsets > good, initial=times.offsets[-1])
    for _ in range(_BISECTIONS):
        middle = (good + bad) / 2
        failed = run(times._replace(offsets=jnp.minimum(times.offsets, middle))).status
        good, bad = (good, middle) if failed else (middle, bad)
    return result._replace(end=times.at(good))


class _UserFunction(NamedTuple):
    call: Callable[[Any, jax.Array], Any]  # From the user's state and time to a checked result.
    to_array: Callable[[Any], jax.Array]  # From that result to what the solver gets.


def _user_functions(
    func: Callable[..., Any], args: tuple, state: StateTree, packing: Packing, times: Times
) -> dict[str, _UserFunction]:
    """All that a solver may call, by name. Each may use Haiku modules."""
    field = _UserFunction(
        call=mistakes.explain_calls(func, lambda y, t: state.derivative(func(y, t, *args))),
        to_array=lambda dy: packing.pack([x * times.direction.astype(x.dtype) for x in dy]),
    )
    return {"field": field}


def _run(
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
    span = times.offsets[-1]
    if len(times.offsets) == 1 or y0.size == 0:
        result = solver._without_steps(jnp.broadcast_to(y0, times.offsets.shape + y0.shape), span)
        status = jnp.where(jnp.isfinite(y0).all(), result.status, Status.NON_FINITE)
    else:
        result = solver._integrate(functions, options, Arguments(y0, times.offsets, consts), times)
        status = result.status
    return result._replace(
        ys=packing.unpack(mistakes.warn_of_kinks_in_gradient(functions, result.ys)),
        status=jnp.where(times.valid, status, Status.BAD_TIMES).astype(jnp.int32),
        end=jnp.where(result.end < span, jax.lax.stop_gradient(times.at(result.end)), times.end),
    )
