"""Each library's ways to run each workload, as functions of the tolerance."""

import functools
import importlib.util
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from cnf_workload import Inputs, T, Workload, our_lane, peer_lane, whole
from jax.experimental import ode
from measure import Family, Runner, compiled

import hk_ode

RUNGE_KUTTA = ("Tsit5", "Dopri5", "Bosh3")
SOLVERS = (*RUNGE_KUTTA, "Adams")
OPTIMISED = ", optimised field"
TORCH_METHODS = ("dopri5", "bosh3")
# Solver and adjoint. The continuous adjoint is never near the others, so it is tried once.
DIFFRAX = [("Tsit5", False), ("Dopri5", False), ("Bosh3", False), ("Tsit5", True)]


class Ours(NamedTuple):
    """hk_ode as a library."""

    name: str
    library: Any
    options: dict[str, Any]  # Of its solvers.
    first: float  # The tolerance to try first.

    def solvers(self) -> dict[str, Any]:
        names = [name for name in SOLVERS if hasattr(self.library, name)]
        return {name: getattr(self.library, name)(**self.options) for name in names}


DEFAULT = Ours("hk_ode", hk_ode, {}, 1e-2)
LIKE_PEERS = Ours(
    "hk_ode, the peers' error control", hk_ode, {"norm": "rms", "control_gradient": False}, 1e-3
)


def other_version(checkout: Path) -> Ours:
    """The library in another checkout, imported beside this one."""
    name = "hk_ode_other"
    spec: Any = importlib.util.spec_from_file_location(name, checkout / "hk_ode" / "__init__.py")
    library = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(library)
    return DEFAULT._replace(name=checkout.resolve().name, library=library)


def installed(*modules: str) -> bool:
    return all(importlib.util.find_spec(module) for module in modules)


def diffrax_odeint(
    solver: str, backsolve: bool, tol: Any, f: Any, y0: Any, t: Any, args: Any
) -> Any:
    """States at `t[1:]`. It keeps as many steps as hk_ode does, so it recomputes no more."""
    import diffrax

    return diffrax.diffeqsolve(
        diffrax.ODETerm(lambda t, y, args: f(y, t, args)),
        getattr(diffrax, solver)(),
        t[0],
        t[-1],
        None,
        y0,
        args,
        saveat=diffrax.SaveAt(t1=True) if len(t) == 2 else diffrax.SaveAt(ts=t[1:]),
        stepsize_controller=diffrax.PIDController(tol, tol),
        adjoint=diffrax.BacksolveAdjoint() if backsolve else diffrax.RecursiveCheckpointAdjoint(32),
    ).ys


def stock_odeint(tol: float, f: Any, y0: Any, t: Any, args: Any, **options: Any) -> Any:
    ys = ode.odeint(f, y0, t, args, rtol=tol, atol=tol, **options)
    return jax.tree.map(lambda ys: ys[1:], ys)


def our_odeint(
    solver: Any, tol: float, f: Any, y0: Any, t: Any, args: Any, library: Any = hk_ode
) -> Any:
    ys = library.odeint(f, y0, t, args, rtol=tol, atol=tol, solver=solver)
    return jax.tree.map(lambda ys: ys[1:], ys)


def jax_peers(
    make: Callable[[Any], Any], args: tuple, gradient: bool, label: str = ""
) -> Iterator[Family]:
    """`make(odeint)` gives the workload as a function of `args`."""
    yield Family(
        f"JAX's odeint{label}",
        "",
        lambda tol: compiled(make(functools.partial(stock_odeint, tol)), *args),
        first=1e-5,
    )
    if not installed("diffrax"):
        return
    for solver, backsolve in DIFFRAX:
        if backsolve and not gradient:
            continue

        def build(tol: float, solver: str = solver, backsolve: bool = backsolve) -> Runner:
            return compiled(make(functools.partial(diffrax_odeint, solver, backsolve, tol)), *args)

        yield Family(f"diffrax{label}", solver + " backsolve" * backsolve, build)


def to_the_end(odeint: Any) -> Callable[..., Any]:
    def integrate(f: Any, y0: Any, args: Any) -> Any:
        return jax.tree.map(lambda ys: ys[-1], odeint(f, y0, jnp.array([0, T]), args))

    return integrate


def ours(
    who: Ours,
    workload: Workload,
    params: Any,
    inputs: Inputs,
    label: str = "",
    devices: int = 1,
    **options: Any,
) -> Iterator[Family]:
    for name, solver in who.solvers().items():

        def build(tol: float, solver: Any = solver) -> Runner:
            lane = our_lane(
                workload, library=who.library, solver=solver, rtol=tol, atol=tol, **options
            )
            return compiled(whole(workload, lane, devices), params, inputs)

        yield Family(who.name + label, name, build, who.first)


def peers(workload: Workload, params: Any, inputs: Inputs) -> Iterator[Family]:
    """The peers as their documents advise."""
    make = lambda odeint: whole(workload, peer_lane(workload, to_the_end(odeint)))  # noqa: E731
    yield from jax_peers(make, (params, inputs), not workload.sampling)
    # torchdiffeq has no solve with steps for each lane. On shapes, it takes them as one batch.
    if workload.points is None or not installed("torch", "torchdiffeq"):
        return
    import torch_peer

    for adjoint in (False,) if workload.sampling else (False, True):
        for method in TORCH_METHODS[: 1 if adjoint else None]:
            build = functools.partial(torch_peer.cnf, workload, params, inputs, method, adjoint)
            yield Family(torch_peer.NAME, method + " adjoint" * adjoint, build)


def optimised_peers(
    workload: Workload, params: Any, inputs: Inputs, devices: int
) -> Iterator[Family]:
    """JAX peers with our layers and forward-mode probe, shapes in turn and a device per core."""
    in_turn = workload.points is not None and jax.default_backend() == "cpu"

    def make(odeint: Any) -> Any:
        # diffrax's gradient raises an error inside shard_map, so there it has one device.
        count = 1 if odeint.func is diffrax_odeint and not workload.sampling else devices
        return whole(
            workload, peer_lane(workload, to_the_end(odeint), optimised=True), count, in_turn
        )

    yield from jax_peers(make, (params, inputs), not workload.sampling, OPTIMISED)
