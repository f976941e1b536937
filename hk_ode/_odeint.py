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
from ._inputs.options import Options, read_options
from ._inputs.state import StateTree
from ._inputs.times import Times, read_times
from ._jax.manual_axes import vary, varying_axes
from ._jax.packing import Packing
from ._loop.problem import Arguments
from ._solution import Solution, Status
from ._tracing import haiku_frame
from ._tracing.cache import compile_once
from ._tracing.functions import Functions
from ._tracing.haiku_frame import StateUpdates
from ._tracing.lifting import Call, lift_for_solve


def odeint(
    func: Callable[..., Any],
    y0: Any,
    t: Any,
    *args: Any,
    rtol: float | None = None,
    atol: float | None = None,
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
        rtol: relative error allowed in a step: 1.4e-8 for float64, 1e-6 for float32 and 1e-3
            for 16-bit states, unless given.
        atol: absolute error allowed in a step, with the same defaults.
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
    rtol: float | None = None,
    atol: float | None = None,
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
    solver = JaxDopri5() if solver is None else solver
    if not isinstance(solver, Solver):
        raise TypeError(f"solver must be an instance such as hk_ode.Dopri5(), not {solver!r}.")
    haiku_frame.check_state_updates(state_updates)
    state = StateTree(y0)
    packing = Packing.of(state.leaves)
    options = read_options(packing, rtol, atol, mxstep, hmax)
    times = read_times(t, jnp.finfo(packing.dtype).dtype)
    user_functions = _user_functions(func, args, state, packing, times)

    at_init = haiku_frame.running_init()
    if at_init:
        # Plain calls create the parameters. If a solve follows, it builds the same modules again.
        with haiku_frame.names_forgotten() if solve_at_init else contextlib.nullcontext():
            for function in user_functions.values():
                function.call(state.structure.unflatten(state.leaves), times.start)
        if not solve_at_init:
            ys = [jnp.broadcast_to(y, times.offsets.shape + y.shape) for y in state.leaves]
            return solver._without_steps(state.structure.unflatten(ys))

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
    y, offsets, valid = vary((y, times.offsets, times.valid), axes)
    run = compile_once(_run, functions, solver, options, packing)
    solution = run(Arguments(y, offsets, consts), valid)
    return solution._replace(ys=state.structure.unflatten(solution.ys))


class _UserFunction(NamedTuple):
    call: Callable[[Any, jax.Array], Any]  # From the user's state and time to a checked result.
    to_array: Callable[[Any], jax.Array]  # From that result to what the solver gets.


def _user_functions(
    func: Callable[..., Any], args: tuple, state: StateTree, packing: Packing, times: Times
) -> dict[str, _UserFunction]:
    """All that a solver may call, by name. Each may use Haiku modules."""
    field = _UserFunction(
        call=lambda y, t: state.derivative(func(y, t, *args)),
        to_array=lambda dy: packing.pack(dy) * times.direction.astype(packing.dtype),
    )
    return {"field": field}


def _run(
    functions: Functions,
    solver: Solver,
    options: Options,
    packing: Packing,
    args: Arguments,
    valid_times: jax.Array,
) -> Solution:
    # Bad times take the way of any other failure: a solver that is handed NaN stops at once.
    y0 = args.y0 + jnp.where(valid_times, 0, jnp.nan).astype(args.y0.dtype)
    if len(args.times) == 1 or y0.size == 0:
        solution = solver._without_steps(jnp.broadcast_to(y0, args.times.shape + y0.shape))
        status = jnp.where(jnp.isfinite(y0).all(), solution.status, Status.NON_FINITE)
    else:
        solution = solver._integrate(functions, options, args._replace(y0=y0))
        status = solution.status
    status = jnp.where(valid_times, status, Status.BAD_TIMES).astype(jnp.int32)
    return solution._replace(ys=packing.unpack(solution.ys), status=status)
