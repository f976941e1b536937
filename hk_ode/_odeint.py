"""`odeint` and `solve`: check the arguments, run `func` at init or lift it, and call a solver."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, Literal, get_args

import jax
import jax.numpy as jnp
import numpy as np

from . import _lift
from ._state import StateTree
from ._times import read_times
from .solvers import JaxDopri5, Solution, Solver, Status, sharding
from .solvers.base import Control
from .solvers.cache import compile_once
from .solvers.field import Field
from .solvers.packing import Packing

StateUpdates = Literal["error", "start", "discard"]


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
    if state_updates not in get_args(StateUpdates):
        raise ValueError(
            f'state_updates must be "error", "start" or "discard", not {state_updates!r}.'
        )
    state = StateTree(y0)
    packing = Packing.of(state.leaves)
    control = _control(packing, rtol, atol, mxstep, hmax)
    times = read_times(t, jnp.finfo(packing.dtype).dtype)

    def rate(y: jax.Array, offset: jax.Array) -> jax.Array:
        dy = func(state.structure.unflatten(packing.unpack(y)), times.at(offset), *args)
        return packing.pack(state.derivative(dy)) * times.direction.astype(packing.dtype)

    updates: str | None = state_updates
    if _lift.running_init():
        if not solve_at_init:
            state.derivative(func(state.structure.unflatten(state.leaves), times.start, *args))
            ys = [jnp.broadcast_to(y, times.offsets.shape + y.shape) for y in state.leaves]
            return solver._unmoved(state.structure.unflatten(ys))
        with _lift.names_forgotten():
            func(state.structure.unflatten(state.leaves), times.start, *args)
        updates = None

    start = packing.pack(state.leaves), jnp.zeros((), times.offsets.dtype)
    axes = sharding.varying_axes((start, times))
    if sharding.may_vary_further(axes):
        with _lift.names_forgotten():
            axes |= sharding.varying_axes(_lift.lift(rate, sharding.vary(start, axes), None)[1])
    vary = partial(sharding.vary, axes=axes)
    graph, consts = _lift.lift(rate, vary(start), updates, vary)
    field, consts = Field.of(*sharding.lift_casts(graph, consts, axes))

    # A tracer of vmap may wrap a NumPy array, which cannot take traced indices or enter a cond.
    consts = [jnp.copy(x) if isinstance(x, jax.core.Tracer) else x for x in consts]
    run = compile_once(_run, field, solver, control, packing)
    solution = run(consts, *vary((start[0], times.offsets, times.valid)))
    return solution._replace(ys=state.structure.unflatten(solution.ys))


def _run(
    field: Field,
    solver: Solver,
    control: Control,
    packing: Packing,
    consts: list[jax.Array],
    y0: jax.Array,
    offsets: jax.Array,
    valid: jax.Array,
) -> Solution:
    # Bad times take the way of any other failure: a solver that is handed NaN stops at once.
    y0 = y0 + jnp.where(valid, 0, jnp.nan).astype(y0.dtype)
    if len(offsets) == 1 or y0.size == 0:
        solution = solver._unmoved(jnp.broadcast_to(y0, offsets.shape + y0.shape))
        status = jnp.where(jnp.isfinite(y0).all(), solution.status, Status.NON_FINITE)
    else:
        solution = solver._integrate(field, control, consts, y0, offsets)
        status = solution.status
    status = jnp.where(valid, status, Status.BAD_TIMES).astype(jnp.int32)
    return solution._replace(ys=packing.unpack(solution.ys), status=status)


def _control(packing: Packing, rtol: Any, atol: Any, mxstep: Any, hmax: Any) -> Control:
    bits = {jnp.finfo(dtype).bits for dtype in packing.dtypes}
    default = 1.4e-8 if min(bits) == 64 else 1e-6 if max(bits) >= 32 else 1e-3
    rtol = default if rtol is None else _number("rtol", rtol)
    atol = default if atol is None else _number("atol", atol)
    mxstep, hmax = _number("mxstep", mxstep), _number("hmax", hmax)
    if not (min(rtol, atol) >= 0 and 0 < rtol + atol < math.inf):
        raise ValueError(
            f"rtol and atol must be finite, not negative and not both 0; got {rtol} and {atol}."
        )
    if not mxstep >= 1:
        raise ValueError(f"mxstep must be at least 1, not {mxstep}.")
    if not hmax > 0:
        raise ValueError(f"hmax must be positive, also when time runs backwards, not {hmax}.")
    atol = max(atol, math.sqrt(jnp.finfo(packing.dtype).tiny))  # A component may be exactly 0.
    return Control(rtol, atol, int(min(mxstep, 2**29)), hmax, packing.sizes)


def _number(name: str, value: Any) -> float:
    if isinstance(value, jax.core.Tracer):
        raise TypeError(f"{name} cannot be traced. Pass a Python number, or make it static in jit.")
    if np.ndim(value) != 0 or np.asarray(value).dtype.kind not in "iuf":
        raise TypeError(f"{name} must be one real number, not {value!r}.")
    return float(value)
