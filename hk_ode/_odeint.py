"""`odeint` and `solve`: check the arguments, run `func` at init or lift it, and call a solver."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp

from ._backends.abilities import can_end, can_tell_rest, check_solver
from ._backends.base import Solver
from ._backends.jax_ode import JaxDopri5
from ._dense import DenseSolution
from ._inputs.events import Event, Jumps, Resets, read_events
from ._inputs.jump_times import read_jump_times
from ._inputs.mass import Mass
from ._inputs.options import read_dense, read_options
from ._inputs.resolution import check_resolution
from ._inputs.state import StateTree
from ._inputs.times import is_endless, read_times
from ._inputs.user_functions import UserFunctions
from ._jax.arrays import before
from ._jax.manual_axes import vary, varying_axes
from ._jax.packing import Packing
from ._run import run
from ._solution import Result, Solution
from ._solvers import Auto
from ._switches.calls import SwitchedFunctions
from ._switches.detection import find_switches
from ._switches.policy import SwitchPolicy, check_switch_policy, split_field, without_derivative
from ._tracing import haiku_frame
from ._tracing.cache import call_cached
from ._tracing.effects import refuse_collectives
from ._tracing.haiku_frame import StateUpdates
from ._tracing.inspection import compares, has_kinks, mantissa_bits, overrides_derivative
from ._tracing.lifting import pure_functions, trace_calls

Tolerance = float | Callable[[float], float] | None


def odeint(
    func: Callable[..., Any],
    y0: Any,
    t: Any,
    *args: Any,
    rtol: Tolerance = None,
    atol: Any = None,
    mxstep: float = 16384,
    hmax: float = math.inf,
    solver: Solver | None = None,
    events: Event | Sequence[Event] | None = None,
    jumps: Jumps | None = None,
    mass: Any = None,
    switches: SwitchPolicy = "locate",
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
        func: the vector field, called as `func(y, t, *args)`. It returns the time derivative of the
            state, with the same structure and shapes as the state.
        y0: the initial state, any pytree of arrays.
        t: the output times, increasing or decreasing. Times may repeat. If the last time is
            infinite, the solve ends at a terminal event or when it reaches a steady state.
        *args: extra arguments, passed to `func` unchanged.
        rtol: the relative error tolerance per step. The default depends on the precision of the
            state and of `func`: 1.4e-8 for float64, 1e-6 for float32, and up to 1e-3 for lower
            precisions. `JaxDopri5`, which `odeint` uses by default, tightens the float32 default to
            about 3e-8. If `rtol` is a function, it is called with the default and returns the
            tolerance to use.
        atol: the absolute error tolerance per step: a number or a function, as for `rtol`, or a
            pytree of these with the structure of the state. By default it scales with the magnitude
            of each entry, so that the accuracy does not depend on the units.
        mxstep: the maximum number of attempted steps between two consecutive output times. The
            count restarts at each event or jump. `mxstep` also limits the number of events between
            two consecutive output times.
        hmax: the maximum step size.
        solver: the solver to use. The default is `JaxDopri5()`, or `Auto()` if the problem has
            events, jumps, switches, a mass matrix, an infinite last time or a state of symbolic
            size.
        events: an `Event` or a list of events. Simultaneous events fire in the order of the list.
        jumps: a `Jumps` object. The solver steps exactly to each of its times and restarts there.
        mass: the constant mass matrix `M` in `M dy/dt = func(y, t)`. Pass either a matrix that acts
            on the flattened and concatenated leaves of the state, or its diagonal as a pytree like
            the state. A singular matrix defines a differential-algebraic equation, which must have
            index 1 and whose constraints `y0` must satisfy.
        switches: how to treat discontinuities of `func`, such as those of `where(y < 1, 2, 0)` and
            `sign(y)`. With `"locate"`, the solver detects them and stops at each crossing; if it
            cannot locate a switch, differentiating the solve raises an error. With `"ignore"`,
            `func` is treated as smooth, so derivatives omit the effect of the discontinuities.
        state_updates: what to do when `func` writes Haiku state. `"start"` keeps the writes of one
            call at `(y0, t[0])`, `"discard"` drops all writes, and `"error"` raises an error.
        solve_at_init: whether to solve during Haiku's `init` too. By default, `init` skips the
            solve and returns `y0` at every output time.

    Returns:
        The state at each output time, with a leading time axis on every leaf. Outputs that the
        solver did not reach are NaN.

    Raises:
        SolveError: if the solve fails. Under `jit` or `vmap` the status is traced, so no error is
            raised.
    """
    solution = _solve(
        func,
        y0,
        t,
        args,
        if_smooth=JaxDopri5(),
        rtol=rtol,
        atol=atol,
        mxstep=mxstep,
        hmax=hmax,
        solver=solver,
        events=events,
        jumps=jumps,
        mass=mass,
        switches=switches,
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
    mxstep: float = 16384,
    hmax: float = math.inf,
    solver: Solver | None = None,
    events: Event | Sequence[Event] | None = None,
    jumps: Jumps | None = None,
    mass: Any = None,
    switches: SwitchPolicy = "locate",
    state_updates: StateUpdates = "error",
    solve_at_init: bool = False,
    dense: bool | int = False,
) -> Solution:
    """Like `odeint`, but returns a `Solution` with a status instead of raising on failure.

    The arguments are those of `odeint`, with two differences. First, the default solver is always
    `Auto()`, which counts its steps and supports forward-mode, reverse-mode and higher-order
    derivatives. Second, `dense` stores the steps so that `Solution.evaluate` can interpolate the
    solution: pass the maximum number of steps to store, or `True` for 4,096 (fewer for a large
    state).

    >>> import hk_ode
    >>> solution = hk_ode.solve(lambda y, t: y**2, 1.0, [0.0, 0.5, 2.0])
    >>> print(solution.ok, solution.ys.round(3))
    False [ 1.  2. nan]
    """
    return _solve(
        func,
        y0,
        t,
        args,
        if_smooth=Auto(),
        rtol=rtol,
        atol=atol,
        mxstep=mxstep,
        hmax=hmax,
        solver=solver,
        events=events,
        jumps=jumps,
        mass=mass,
        switches=switches,
        state_updates=state_updates,
        solve_at_init=solve_at_init,
        dense=dense,
    )


def _solve(
    func: Callable[..., Any],
    y0: Any,
    t: Any,
    args: tuple,
    *,
    if_smooth: Solver,
    rtol: Tolerance,
    atol: Any,
    mxstep: float,
    hmax: float,
    solver: Solver | None,
    events: Event | Sequence[Event] | None,
    jumps: Jumps | None,
    mass: Any,
    switches: SwitchPolicy,
    state_updates: StateUpdates,
    solve_at_init: bool,
    dense: bool | int = False,
) -> Solution:
    """Implements `odeint` and `solve`. `if_smooth` is the default solver for a plain smooth ODE."""
    listed = read_events(events)
    resets = Resets.of(listed, jumps)
    check_switch_policy(switches)
    haiku_frame.check_state_updates(state_updates)
    state = StateTree(y0)
    packing = Packing.of(state.leaves)
    real = jnp.finfo(packing.dtype).dtype
    times, kept = read_times(t, real), read_dense(dense, sum(packing.sizes))
    mass, endless = None if mass is None else Mass(mass, state, real), is_endless(t)
    is_default, is_plain = solver is None, not (resets or state.is_symbolic or mass or endless)
    solver = (if_smooth if is_plain else Auto()) if solver is None else solver
    check_solver(solver, resets, state, mass, endless, kept)
    if not can_end(solver, resets):
        times = times._replace(valid=times.valid & jnp.isfinite(times.end))
    user = UserFunctions(state, packing, times, args)
    divides = not solver._is_implicit or mass is None or mass.is_singular is False
    calls = user.field(func, jumps is not None, mass, divides) | user.events(listed)
    if jumps is not None:
        jump_times = read_jump_times(jumps, t, times)
        calls |= user.jumps(jumps.update, jump_times)
        times = times._replace(valid=times.valid & jump_times.valid)

    at_init = haiku_frame.running_init()
    if at_init:
        # Plain calls create the parameters. If a solve follows, it builds the same modules again.
        with haiku_frame.names_forgotten() if solve_at_init else contextlib.nullcontext():
            for call in calls.values():
                call.fn(*call.args)
        if not solve_at_init:
            read_options(state, rtol, atol, mxstep, hmax)
            ys = [jnp.broadcast_to(y, times.offsets.shape + y.shape) for y in state.leaves]
            counts = jnp.zeros(len(listed), jnp.int32)
            result = solver._without_steps(ys, times.end)._replace(event_counts=counts)
            event_times = jnp.zeros(sum(event.record for event in listed), times.end.dtype)
            pieces = DenseSolution.constant(user.y0, times, packing) if kept else None
            return _solution(result._replace(event_times=event_times, pieces=pieces), state, events)

    own_axes = varying_axes((user.y0, times))
    leaves = 0 if state.is_symbolic else len(state.leaves)
    traced, axes = trace_calls(calls, None if at_init else state_updates, own_axes)
    traced["field"], in_users_time = split_field(traced["field"])
    functions, consts = pure_functions(traced, axes, leaves, solver._is_implicit)
    if own_axes and (listed or solver._controls_error):
        refuse_collectives(functions, own_axes)
    field = functions["field"]
    options = read_options(state, rtol, atol, mxstep, hmax, mantissa_bits(field.graph, field.args))
    y, times = vary((user.y0, check_resolution(functions, t, times)), axes)

    detects_switches = switches == "locate" and solver._controls_error and user.y0.size != 0
    findings = find_switches(*in_users_time) if detects_switches else None
    solver = Auto() if findings and is_default else solver
    if findings and not divides:  # Sliding assumes that the field returns `dy/dt` itself.
        findings = findings._replace(has_forward_mode=False)
    if findings and solver._is_told_of_jumps:
        solver = solver._with_switches(findings)
    if findings and findings.switches and solver._does_resets:
        switched = SwitchedFunctions(findings, y, times, clocked=jumps is not None)
        plain = {name: traced[name].as_call(call.args) for name, call in calls.items()}
        functions, consts = pure_functions(
            *trace_calls(switched.calls(plain), None, axes), leaves, solver._is_implicit
        )
        resets = Resets.of(listed, jumps, switched.switches)

    # The conversion from offsets clips the time, which would count as a kink. So look for kinks in
    # the field as a function of the user's time.
    own = in_users_time.graph, in_users_time.graph.inputs[-2:]
    kinked = has_kinks(*own) or (compares(*own) and not (resets and resets.switches))
    may_be_endless = can_end(solver, resets) and endless is not False
    seeks_rest = may_be_endless and solver._is_implicit
    seeks_rest = seeks_rest and can_tell_rest(in_users_time.graph, findings, resets, endless)
    # A slope may jump without harm in a located ramp, and in an algebraic variable.
    has_ramp = findings and any(switch.is_kink and switch.is_timed for switch in findings.switches)
    may_jump = has_ramp or (mass is not None and mass.is_singular is not False)
    options = options._replace(
        has_kinks=kinked,
        checks_steepness=detects_switches and not (may_jump or overrides_derivative(*own)),
        may_be_endless=may_be_endless,
        seeks_rest=seeks_rest,
        dense=kept,
    )
    static = solver, options._replace(resets=resets), packing
    differentiates = solver._differentiates_field or "margins" in functions
    result = call_cached(run, functions, static, y, consts, times, differentiates=differentiates)
    if findings and (findings.obstacle or not solver._does_resets):
        result = without_derivative(
            result, findings, type(solver).__name__, solver._is_told_of_jumps
        )
    return _solution(result, state, events)


def _solution(result: Result, state: StateTree, events: Any) -> Solution:
    counts, times, listed = result.event_counts, [], read_events(events)
    counts = jnp.zeros(0, jnp.int32) if counts is None else counts
    flat = jnp.zeros(0, result.end.dtype) if result.event_times is None else result.event_times
    for count, event in zip(counts, listed, strict=True):
        own, flat = flat[: event.record], flat[event.record :]
        times.append(jnp.where(before(count, event.record), own, jnp.inf))

    def shaped(each: Any) -> Any:
        return None if events is None else each[0] if isinstance(events, Event) else each

    return Solution(
        state.structure.unflatten(result.ys),
        result.status,
        result.num_steps,
        result.num_evals,
        end_time=result.end,
        event_counts=shaped(counts),
        event_times=shaped(times) if any(event.record for event in listed) else None,
        _dense=result.pieces and dataclasses.replace(result.pieces, structure=state.structure),
    )
