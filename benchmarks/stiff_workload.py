"""Stiff workloads in float64: a loss and its gradient, on hk_ode, diffrax and CVODES."""

import functools
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
from libraries import installed
from measure import Family, Relative, Runner, compiled

import hk_ode

LANES = 256
# The solver and the coefficients of its PID controller.
DIFFRAX = [*((f"Kvaerno{n}", (0, 1)) for n in (3, 4, 5)), ("Kvaerno5", (0.3, 0.4))]


class Workload(NamedTuple):
    """The loss is the mean square of the outputs over their `sizes`."""

    field: Callable[..., Any]  # (y, params, whether it is a day's first hour) -> a list of slopes
    y0: np.ndarray
    times: np.ndarray
    sizes: np.ndarray  # Of each entry. They also scale `atol`, for every library.
    params: Any  # An array has the logarithms of the rates, with a row for each lane.
    breaks: np.ndarray = np.zeros(0)  # Where the field switches. Only the peers are told of them.


def _lanes(rates: list[float], lanes: int) -> np.ndarray:
    spread = np.random.default_rng(0).uniform(-0.5, 0.5, (lanes, len(rates)))
    return np.log(rates) + spread * (lanes > 1)


def robertson(lanes: int) -> Workload:
    def field(y: Any, k: Any, _: Any) -> Any:
        slow, fast, back = k[0] * y[0], k[1] * y[1] ** 2, k[2] * y[1] * y[2]
        return [back - slow, slow - fast - back, fast]

    times, sizes = np.append(0, np.logspace(-1, 5, 7)), np.array([1, 1e-5, 1])
    return Workload(field, np.array([1.0, 0, 0]), times, sizes, _lanes([0.04, 3e7, 1e4], lanes))


def hires(lanes: int) -> Workload:
    """Schäfer's model of the response of a plant to light."""

    def field(y: Any, k: Any, _: Any) -> Any:
        bound, freed = k[6] * y[5] * y[7], (k[4] + 2 * k[7]) * y[6]
        return [
            k[1] * y[1] + k[5] * y[2] - k[0] * y[0] + k[8],
            k[0] * y[0] - (k[1] + k[2]) * y[1],
            k[1] * y[3] + k[4] * y[4] - (k[0] + k[5]) * y[2],
            k[2] * y[1] + k[0] * y[2] - (k[1] + k[3]) * y[3],
            k[1] * (y[5] + y[6]) - (k[0] + k[4]) * y[4],
            k[3] * y[3] + k[0] * y[4] - k[1] * y[5] + k[7] * y[6] - bound,
            bound - freed - (k[1] - k[4]) * y[6],
            freed + (k[1] - k[4]) * y[6] - bound,
        ]

    rates = _lanes([1.71, 0.43, 8.32, 0.69, 0.035, 8.32, 280, 0.69, 0.0007], lanes)
    y0, sizes = np.array([1, 0, 0, 0, 0, 0, 0, 0.0057]), np.array([1, 1, 1, 10, 10, 30, 1, 1]) / 100
    return Workload(field, y0, np.linspace(0, 321.8122, 9), sizes, rates)


def dosing(lanes: int) -> Workload:
    """A drug binds its target quickly. It is infused for one hour of each of ten days."""

    def field(y: Any, k: Any, infusing: Any) -> Any:
        binding = k[0] * y[0] * y[1] - k[1] * y[2]
        return [
            k[2] * infusing - k[3] * y[0] - binding,
            k[4] * (1 - y[1]) - binding,
            binding - k[5] * y[2],
        ]

    breaks = (24 * np.arange(10)[:, None] + np.array([1.0, 24])).ravel()[:-1]
    rates, y0 = _lanes([100, 10, 20, 0.1, 0.2, 0.1], lanes), np.array([0.0, 1, 0])
    return Workload(field, y0, np.linspace(0, 240, 21), np.array([10, 0.1, 1]), rates, breaks)


def network(lanes: int) -> Workload:
    """A Haiku network gives the slow rate of Robertson's reaction."""
    net: Any = hk.without_apply_rng(
        hk.transform(lambda x: hk.nets.MLP([32, 32, 1], activation=jnp.tanh)(x)[0])
    )

    def field(y: Any, params: Any, _: Any) -> Any:
        rate = 0.04 * jnp.exp(net.apply(params, y / plain.sizes))
        return plain.field(y, [rate, 3e7, 1e4], None)

    plain = robertson(lanes)
    params = jax.tree.map(np.float64, net.init(jax.random.key(0), jnp.zeros(3, "float32")))
    return plain._replace(field=field, params=params)


WORKLOADS = {
    "robertson": functools.partial(robertson, 1),
    "robertson_lanes": functools.partial(robertson, LANES),
    "hires": functools.partial(hires, 1),
    "hires_lanes": functools.partial(hires, LANES),
    "dosing_lanes": functools.partial(dosing, LANES),
    "stiff_network": functools.partial(network, 1),
}


def _field(workload: Workload, y: Any, t: Any, params: Any) -> jax.Array:
    return jnp.stack(workload.field(y, params, t % 24 < 1))


def _ours(workload: Workload, solver: Any, tol: float, params: Any) -> jax.Array:
    field = functools.partial(_field, workload)
    options: Any = {"rtol": tol, "atol": tol * workload.sizes, "solver": solver}
    return hk_ode.solve(field, workload.y0, workload.times, params, **options).ys[1:]


def _diffrax(workload: Workload, method: Any, tol: float, params: Any) -> jax.Array:
    import diffrax

    name, (p, i) = method
    controller: Any = diffrax.PIDController(
        tol, jnp.asarray(tol * workload.sizes), pcoeff=p, icoeff=i
    )
    if workload.breaks.size:
        controller = diffrax.ClipStepSizeController(
            controller, jump_ts=jnp.asarray(workload.breaks)
        )
    return diffrax.diffeqsolve(
        diffrax.ODETerm(lambda t, y, params: _field(workload, y, t, params)),
        getattr(diffrax, name)(),
        0,
        workload.times[-1],
        None,
        jnp.asarray(workload.y0),
        params,
        saveat=diffrax.SaveAt(ts=jnp.asarray(workload.times[1:])),
        stepsize_controller=controller,
        max_steps=4096 * (16 if workload.breaks.size else 1),  # Each break costs many steps.
        throw=False,
    ).ys


def _loss(workload: Workload, solve: Any, params: Any, tol: Any) -> jax.Array:
    one = functools.partial(solve, tol)
    if isinstance(params, dict):
        ys = one(params)
    else:
        ys = jax.vmap(one)(jnp.exp(params)) if len(params) > 1 else one(jnp.exp(params[0]))
    return ((ys / workload.sizes) ** 2).mean()


@jax.enable_x64()
def _build(workload: Workload, solver: Any, tol: float) -> Runner:
    loss = functools.partial(_loss, workload, functools.partial(_ours, workload, solver), tol=tol)
    runner = compiled(jax.value_and_grad(loss), jax.device_put(workload.params))
    return runner._replace(call=jax.enable_x64()(runner.call))


def _diffrax_family(workload: Workload, method: Any) -> Family:
    """Its tolerance can be traced, so one program serves for all."""
    loss, tol = (
        functools.partial(_loss, workload, functools.partial(_diffrax, workload, method)),
        np.ones(()),
    )

    @functools.cache
    @jax.enable_x64()
    def program() -> Runner:
        return compiled(jax.value_and_grad(loss), jax.device_put(workload.params), tol)

    def build(value: float) -> Runner:
        @jax.enable_x64()
        def call() -> Any:
            tol[()] = value
            return jax.block_until_ready(program().call())

        return program()._replace(call=call)

    return Family("diffrax", method[0] + ", PI" * (method[1][0] > 0), build, 5e-4)


def _cvodes(workload: Workload, mode: str, tol: float) -> Runner:
    """CasADi's forward or adjoint sensitivities. Time is the grid of all outputs and breaks."""
    import casadi

    start, (lanes, count) = time.perf_counter(), workload.params.shape
    y, rates, on = (
        casadi.SX.sym("x", n) for n in (len(workload.y0), count, int(workload.breaks.size > 0))
    )
    slopes = (
        casadi.vertcat(*workload.field(y * workload.sizes, casadi.exp(rates), on)) / workload.sizes
    )
    grid = np.union1d(workload.times, workload.breaks)
    inputs = grid[:-1] % 24 < 1
    options = {"reltol": tol, "abstol": tol, "max_num_steps": 100_000}
    equation = {"x": y, "p": rates, "u": on, "ode": slopes}
    solve = casadi.integrator("solve", "cvodes", equation, 0, grid[1:], options)

    logs: Any = casadi.MX.sym("logs", count)
    ys = solve(x0=workload.y0 / workload.sizes, p=logs, u=inputs[None][: on.numel()].astype(float))[
        "xf"
    ]
    ys = ys[:, np.searchsorted(grid[1:], workload.times[1:]).tolist()]
    loss = casadi.sumsqr(ys) / (ys.numel() * lanes)
    slope = casadi.jtimes(loss, logs, np.eye(count)).T
    slope = casadi.gradient(loss, logs) if mode == "adjoint" else slope
    both = casadi.Function("both", [logs], [loss, slope]).map(lanes)

    def call() -> Any:
        losses, gradient = both(workload.params.T)
        return np.sum(losses.full()), gradient.full().T

    return Runner(call, lambda: np.nan, time.perf_counter() - start)


def reference(workload: Workload) -> Any:
    """The result at 1e-10. That each peer comes close to it shows that it is right."""
    return Relative(jax.device_get(_build(workload, hk_ode.Rodas5P(), 1e-10).call()), 1e-4)


def ours(workload: Workload) -> Iterator[Family]:
    for name, solver in ("hk_ode", hk_ode.Rodas5P()), ("hk_ode, no solver given", hk_ode.Auto()):
        build = functools.partial(_build, workload, solver)
        yield Family(name, type(solver).__name__, build, 1e-2)


def peers(workload: Workload) -> Iterator[Family]:
    for method in DIFFRAX if installed("diffrax") else ():
        yield _diffrax_family(workload, method)
    if installed("casadi") and not isinstance(workload.params, dict):
        # CasADi 3.8 crashes in the adjoint of a solve whose input jumps.
        for mode in ["forward"] if workload.breaks.size else ["forward", "adjoint"]:
            yield Family("CVODES", mode, functools.partial(_cvodes, workload, mode), 1e-5)
