"""An uneven batch: 1,024 lanes of a neural field, of which one in 32 runs 40 times as long."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from libraries import Ours, jax_peers, our_odeint
from measure import Family, Relative, Runner, compiled, in_float64

import hk_ode

LANES, ENTRIES, WIDTH = 1024, 16, 128
SOLVERS = "Tsit5", "Dopri5"

_rng = np.random.default_rng(0)
_SHAPES = (ENTRIES, WIDTH), (WIDTH,), (WIDTH, WIDTH), (WIDTH,), (WIDTH, ENTRIES)
PARAMS = [np.float32(_rng.normal(size=shape) / shape[0] ** 0.5) for shape in _SHAPES]
STARTS = np.float32(_rng.normal(size=(LANES, ENTRIES)))
SPANS = np.float32(np.where(np.arange(LANES) % 32 == 0, 40, 1))


def field(y: jax.Array, t: jax.Array, params: list[jax.Array]) -> jax.Array:
    """A damped rotation keeps the state moving, so the steps grow in number with the span."""
    w1, b1, w2, b2, w3 = params
    first, second = jnp.split(y, 2)
    rotation = 3 * jnp.concatenate([-second, first]) - y / 20
    return rotation + jnp.tanh(jnp.tanh(y @ w1 + b1) @ w2 + b2) @ w3 / 4


def make(odeint: Any) -> Any:
    def loss(params: list[jax.Array]) -> jax.Array:
        def lane(y0: jax.Array, span: jax.Array) -> jax.Array:
            return ((odeint(field, y0, jnp.stack([0 * span, span]), params) - 1) ** 2).mean()

        return jax.vmap(lane)(*(jnp.asarray(x, params[0].dtype) for x in (STARTS, SPANS))).mean()

    return jax.value_and_grad(loss)


@in_float64()
def reference() -> Relative:
    solver = hk_ode.Dopri8(checkpoints=128, control_gradient=False)
    workload = jax.jit(make(functools.partial(our_odeint, solver, 1e-9)))
    return Relative(jax.device_get(workload([np.float64(p) for p in PARAMS])), 1e-3)


def ours(who: Ours) -> Iterator[Family]:
    def build(solver: Any, tol: float) -> Runner:
        odeint = functools.partial(our_odeint, solver, tol, library=who.library)
        return compiled(make(odeint), jax.device_put(PARAMS))

    for name in SOLVERS:
        yield Family(who.name, name, functools.partial(build, who.solvers()[name]))


def peers() -> Iterator[Family]:
    """JAX's odeint and the continuous adjoint are left out, as they are far slower on lanes."""
    families = jax_peers(make, (jax.device_put(PARAMS),), gradient=False)
    return (family for family in families if family.settings in SOLVERS)
