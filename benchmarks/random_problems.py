"""Seeded random problems for `accuracy.py`, and their solutions in float64."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy.integrate import DOP853

Params = dict[str, Any]
Field = Callable[[jax.Array, jax.Array, Params], jax.Array]
OUTPUTS = 3  # After the first.


class Problem(NamedTuple):
    y0: Any  # (rows, entries)
    params: Params  # Vectors with an entry a row, and under "net" the weights that rows share.
    t: Any
    weights: Any  # Of each output in the loss.


def contracting(y: jax.Array, t: jax.Array, p: Params) -> jax.Array:
    """A dose that is absorbed quickly, and cleared by a process that saturates."""
    dose, level = y.T
    cleared = p["slow"] * level / jnp.sqrt(1 + (level / 20) ** 2)
    return jnp.stack([p["a"] - p["fast"] * dose, p["fast"] * dose - cleared], 1)


def oscillating(y: jax.Array, t: jax.Array, p: Params) -> jax.Array:
    """A damped pendulum under a torque."""
    angle, speed = y.T
    rate = p["fast"] / 3
    return jnp.stack([rate * speed, p["a"] - rate * jnp.sin(angle) - p["slow"] * speed], 1)


def forced(y: jax.Array, t: jax.Array, p: Params) -> jax.Array:
    return (1 - p["slow"] * y[:, 0] + p["a"] * jnp.cos(p["fast"] * t))[:, None]


def at_rest(y: jax.Array, t: jax.Array, p: Params) -> jax.Array:
    """An oscillator and a fast decay that only `a` would move, beside a clock."""
    _, u, v, w = y.T
    rate = p["fast"] / 3
    slopes = [1 + 0 * u, rate * v, p["a"] - rate * u - p["slow"] * v, p["a"] - p["fast"] * w]
    return jnp.stack(slopes, 1)


def neural(y: jax.Array, t: jax.Array, p: Params) -> jax.Array:
    first, second, last = p["net"]
    hidden = jnp.tanh(jnp.tanh(y @ first + jnp.sin(t)) @ second)
    return hidden @ last + (p["a"] * jnp.cos(p["fast"] / 3 * t) - p["slow"] * y.T).T


FIELDS: dict[str, Field] = {
    field.__name__.replace("_", " "): field
    for field in (contracting, oscillating, forced, at_rest, neural)
}


def problems(kind: str, rows: int, count: int) -> Iterator[Problem]:
    """Half of them have a term `a` that is 0, and half have one hard row among easy ones."""
    rng = np.random.default_rng([list(FIELDS).index(kind), rows])

    def log_uniform(low: float, high: float, *shape: int) -> Any:
        return np.exp(rng.uniform(np.log(low), np.log(high), shape))

    for _ in range(count):
        fast = log_uniform(3, 40, rows)
        if rng.random() < 0.5:
            fast[1:] /= 40
        has_term = kind != "at rest" and rng.random() < 0.5
        params = {"fast": fast, "slow": log_uniform(0.03, 1, rows)}
        params["a"] = has_term * rng.uniform(-0.3, 0.3, rows)
        y0 = {
            "contracting": log_uniform(1, 100) * rng.random((rows, 2)),
            "oscillating": rng.uniform(-1, 1, (rows, 2)),
            "forced": log_uniform(0.1, 100) * rng.normal(size=(rows, 1)),
            "at rest": np.zeros((rows, 4)),
            "neural": rng.normal(size=(rows, 4)),
        }[kind]
        if kind == "neural":
            gains = *log_uniform(0.7, 2, 2), rng.random() < 0.7  # Some last layers start at 0.
            shapes = zip(gains, [(4, 32), (32, 32), (32, 4)], strict=True)
            params["net"] = [g * rng.normal(size=s) / s[0] ** 0.5 for g, s in shapes]
        span = log_uniform(0.5, 2 if kind == "neural" else 5)
        t = span * np.r_[0, np.sort(rng.uniform(0.1, 0.9, OUTPUTS - 1)), 1]
        problem = Problem(y0, params, t, rng.normal(size=(OUTPUTS, *y0.shape)))
        yield jax.tree.map(np.float32, problem)


def with_gradient(odeint: Callable[..., jax.Array], field: Field) -> Callable[..., Any]:
    """From a problem to its outputs, and the gradients of its loss by `y0` and the parameters."""

    def run(problem: Problem, *options: Any) -> Any:
        def outputs(y0: jax.Array, params: Params) -> jax.Array:
            return odeint(field, y0, problem.t, params, *options)

        ys, vjp = jax.vjp(outputs, problem.y0, problem.params)
        return ys, vjp(problem.weights)

    return jax.jit(run)


def fixed_dop853(field: Field, y0: jax.Array, t: jax.Array, params: Params, grid: Any) -> jax.Array:
    """SciPy's tableau of order 8, on the fractions `grid` of each interval between outputs."""
    a, b, c = map(jnp.asarray, (DOP853.A, DOP853.B, DOP853.C))

    @jax.checkpoint
    def step(y: jax.Array, times: jax.Array) -> tuple[jax.Array, jax.Array]:
        start, h = times[0], times[1] - times[0]

        def stage(i: int, k: jax.Array) -> jax.Array:
            return k.at[i].set(field(y + h * jnp.tensordot(a[i], k, 1), start + h * c[i], params))

        k = jax.lax.fori_loop(0, len(b), stage, jnp.zeros((len(b), *y.shape)))
        y += h * jnp.tensordot(b, k, 1)
        return y, y

    times = t[:-1, None] + jnp.diff(t)[:, None] * grid
    _, ys = jax.lax.scan(step, y0, jnp.stack([times[:, :-1].ravel(), times[:, 1:].ravel()], 1))
    return ys.reshape(OUTPUTS, -1, *y0.shape)[:, -1]
