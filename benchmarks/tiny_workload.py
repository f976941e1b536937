"""A tiny problem, where a solver's own overhead shows: a 2-D spiral, width 32, 100 output times."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from libraries import TORCH_METHODS, Ours, installed, jax_peers, our_odeint
from measure import Family, compiled, in_float64

import hk_ode

Y0 = np.array([2, 0], np.float32)
TIMES = np.linspace(0, 10, 100, dtype=np.float32)
TARGET = (2 * np.exp(-0.1 * TIMES) * np.stack([np.cos(TIMES), np.sin(TIMES)])).T
_FIRST = 5e-5  # The tolerance to try first.


def field(y: jax.Array, t: jax.Array, params: list[jax.Array]) -> jax.Array:
    w1, b1, w2, b2 = params
    return jnp.tanh(y @ w1 + b1) @ w2 + b2


def make(odeint: Any) -> Any:
    def loss(params: list[jax.Array]) -> jax.Array:
        y0, times = (jnp.asarray(x, params[0].dtype) for x in (Y0, TIMES))
        return ((odeint(field, y0, times, params) - TARGET[1:]) ** 2).mean()

    return jax.value_and_grad(loss)


def trained_weights() -> list[jax.Array]:
    """Weights that have learnt the spiral's slopes, so that paths are close but not yet right."""
    rng = np.random.default_rng(0)
    shapes = (2, 32), (32,), (32, 2), (2,)
    params = [jnp.asarray(0.3 * rng.normal(size=shape), jnp.float32) for shape in shapes]
    slopes, optimizer = np.gradient(TARGET, TIMES, axis=0), optax.adam(1e-2)

    def step(_: int, carry: tuple) -> tuple:
        grads = jax.grad(
            lambda p: ((field(jnp.asarray(TARGET), jnp.zeros(()), p) - slopes) ** 2).mean()
        )
        updates, moments = optimizer.update(grads(carry[0]), carry[1])
        return optax.apply_updates(carry[0], updates), moments

    return jax.lax.fori_loop(0, 100, step, (params, optimizer.init(params)))[0]


def reference(params: list[jax.Array]) -> Any:
    with in_float64():
        workload = make(functools.partial(our_odeint, hk_ode.Tsit5(), 1e-10))
        return jax.device_get(jax.jit(workload)([p.astype(float) for p in params]))


def ours(who: Ours, params: list[jax.Array]) -> Iterator[Family]:
    for name, solver in who.solvers().items():

        def build(tol: float, solver: Any = solver) -> Any:
            odeint = functools.partial(our_odeint, solver, tol, library=who.library)
            return compiled(make(odeint), params)

        yield Family(who.name, name, build, _FIRST)


def peers(params: list[jax.Array]) -> Iterator[Family]:
    for family in jax_peers(make, (params,), gradient=True):
        yield family._replace(first=_FIRST)
    if installed("torch", "torchdiffeq"):
        import torch_peer

        for method in TORCH_METHODS:
            build = functools.partial(torch_peer.tiny, params, Y0, TIMES, TARGET, method)
            yield Family(torch_peer.NAME, method, build, _FIRST)
