"""Solves with resets: ODE-RNN series and bouncing balls. diffrax does them as a scan of solves."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
from libraries import RUNGE_KUTTA, Ours, installed
from measure import Family, compiled, in_float64

import hk_ode

LANES, OBSERVATIONS, HIDDEN = 256, 50, 32
SERIES_SPAN, BALL_SPAN, MOST_BOUNCES = 10.0, 6.0, 6


class Workload(NamedTuple):
    """Each solve takes a solver, a tolerance, the parameters and one lane's data."""

    params: Any
    data: Any
    ours: Callable[..., jax.Array]
    theirs: Callable[..., jax.Array]
    first_steps: tuple[float | None, ...]  # For diffrax to try, as fractions of an interval.


def _diffrax_solve(
    method: tuple[str, float | None], tol: float, f: Any, span: Any, y0: Any, **options: Any
) -> Any:
    """One short solve of a scan. It keeps enough steps that it recomputes none."""
    import diffrax

    (solver, fraction), (t0, t1) = method, span
    return diffrax.diffeqsolve(
        diffrax.ODETerm(lambda t, y, _: f(y, t)),
        getattr(diffrax, solver)(),
        t0,
        t1,
        fraction and fraction * (t1 - t0),
        y0,
        stepsize_controller=diffrax.PIDController(tol, tol),
        adjoint=diffrax.RecursiveCheckpointAdjoint(8),
        throw=False,
        **options,
    )


def _networks() -> tuple[Callable[..., jax.Array], tuple[Any, Any]]:
    field = hk.nets.MLP([64, HIDDEN], activation=jnp.tanh)
    gru = hk.GRU(HIDDEN)
    return lambda h, x: gru(x, field(h))[0], (lambda h: field(h), lambda h, x: gru(x, h)[0])


_NETWORKS = hk.without_apply_rng(hk.multi_transform(_networks))
_FLOW, _OBSERVE = _NETWORKS.apply


def _our_series(
    solver: Any, tol: float, params: Any, series: Any, library: Any = hk_ode
) -> jax.Array:
    times, values = series
    jumps = library.Jumps(times, lambda h, t, i: _OBSERVE(params, h, values[i]))
    h0, span = jnp.zeros(HIDDEN, times.dtype), [0, SERIES_SPAN]
    options = {"rtol": tol, "atol": tol, "solver": solver}
    return library.odeint(lambda h, t: _FLOW(params, h), h0, span, jumps=jumps, **options)[-1]


def _their_series(method: Any, tol: float, params: Any, series: Any) -> jax.Array:
    times, values = series

    def flow(h: jax.Array, t0: Any, t1: Any) -> jax.Array:
        return _diffrax_solve(method, tol, lambda h, t: _FLOW(params, h), (t0, t1), h).ys[-1]

    def interval(h: jax.Array, inputs: Any) -> tuple[jax.Array, None]:
        t0, t1, value = inputs
        return _OBSERVE(params, flow(h, t0, t1), value), None

    starts = jnp.pad(times[:-1], (1, 0))
    h, _ = jax.lax.scan(interval, jnp.zeros(HIDDEN), (starts, times, values))
    return flow(h, times[-1], SERIES_SPAN)


def ode_rnn(lanes: int = LANES) -> Workload:
    rng = np.random.default_rng(0)
    times = np.sort(rng.uniform(0, SERIES_SPAN, (lanes, OBSERVATIONS)))
    values = np.sin(rng.uniform(0.5, 2, (lanes, 1, 4)) * times[..., None])
    params = _NETWORKS.init(jax.random.key(0), jnp.zeros(HIDDEN), jnp.zeros(4))
    return Workload(
        params, (jnp.asarray(times), jnp.asarray(values)), _our_series, _their_series, (None, 1)
    )


def _fall(params: Any, y: jax.Array, t: jax.Array) -> jax.Array:
    return jnp.stack([y[1], -params["gravity"] - params["drag"] * y[1]])


def _bounce(params: Any, y: jax.Array) -> jax.Array:
    return jnp.stack([y[0], -params["restitution"] * y[1]])


def _our_ball(
    solver: Any, tol: float, params: Any, y0: jax.Array, library: Any = hk_ode
) -> jax.Array:
    ground = library.Event(lambda y, t: y[0], -1, lambda y, t: _bounce(params, y))
    options = {"rtol": tol, "atol": tol, "solver": solver, "events": ground}
    return library.odeint(functools.partial(_fall, params), y0, [0, BALL_SPAN], **options)[-1, :1]


def _their_ball(method: Any, tol: float, params: Any, y0: jax.Array) -> jax.Array:
    import diffrax
    import optimistix

    ground = diffrax.Event(
        lambda t, y, *_, **__: y[0], optimistix.Newton(tol, tol), direction=False
    )

    def flight(start: Any, _: None) -> tuple[Any, None]:
        t, y = start
        fall = functools.partial(_fall, params)
        solution = _diffrax_solve(method, tol, fall, (t, BALL_SPAN), y, event=ground)
        y = solution.ys[-1]
        return (solution.ts[-1], jnp.where(solution.event_mask, _bounce(params, y), y)), None

    (_, y), _ = jax.lax.scan(flight, (jnp.zeros(()), y0), length=MOST_BOUNCES + 1)
    return y[:1]


def balls(lanes: int = LANES) -> Workload:
    """They bounce 4 to 6 times, 5 on average."""
    starts = np.random.default_rng(0).uniform([2.3, -1], [4.2, 1], (lanes, 2))
    params = jax.tree.map(jnp.float32, {"gravity": 9.81, "drag": 0.05, "restitution": 0.9})
    return Workload(params, jnp.asarray(starts), _our_ball, _their_ball, (None, 0.05))


def make(solve: Callable[..., jax.Array], solver: Any, tol: float) -> Any:
    def loss(params: Any, data: Any) -> jax.Array:
        ends = jax.vmap(functools.partial(solve, solver, tol, params))(data)
        return ((ends - 0.5) ** 2).mean()

    return jax.value_and_grad(loss)


def reference(workload: Workload) -> Any:
    with in_float64():
        wide = jax.tree.map(lambda x: x.astype(float), (workload.params, workload.data))
        return jax.device_get(jax.jit(make(workload.ours, hk_ode.Tsit5(), 1e-10))(*wide))


def _build(workload: Workload, solve: Any, solver: Any, tol: float) -> Any:
    return compiled(make(solve, solver, tol), workload.params, workload.data)


def ours(who: Ours, workload: Workload) -> Iterator[Family]:
    solve = functools.partial(workload.ours, library=who.library)
    for name, solver in who.solvers().items():
        yield Family(who.name, name, functools.partial(_build, workload, solve, solver), 1e-2)


def peers(workload: Workload) -> Iterator[Family]:
    for solver in RUNGE_KUTTA if installed("diffrax") else ():
        for fraction in workload.first_steps:
            build = functools.partial(_build, workload, workload.theirs, (solver, fraction))
            yield Family("diffrax", solver + (f", dt0 {fraction}" if fraction else ""), build, 1e-2)


WORKLOADS = {"ode_rnn": ode_rnn, "balls": balls}
