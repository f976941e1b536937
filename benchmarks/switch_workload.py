"""Fields with switches, each beside itself written with `Event` or `Jumps` and a mode."""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from measure import compiled, interleave

from hk_ode import Event, Jumps, odeint

Solve = Callable[[jax.Array], jax.Array]  # From a parameter near 1 to a result.

LANES = 256


def _by_threshold(
    field: Callable[..., Any], y0: Any, end: float, entry: int
) -> tuple[Solve, Solve]:
    """`field(y, p, sign)`, where `sign` is that of one entry of the state, which starts above 0."""
    flip = Event(lambda y, t: y[0][entry], update=lambda y, t: (y[0], -y[1]))

    def found(p: jax.Array) -> jax.Array:
        return odeint(lambda y, t: field(y, p, jnp.sign(y[entry])), y0, [0, end])[-1, 0]

    def declared(p: jax.Array) -> jax.Array:
        def with_mode(y: Any, t: jax.Array) -> Any:
            return field(y[0], p, y[1]), 0.0

        return odeint(with_mode, (y0, 1.0), [0, end], events=flip)[0][-1, 0]

    return found, declared


def _by_time(
    source: Callable[..., Any], times: Any, values: Any, end: float
) -> tuple[Solve, Solve]:
    """A decay that is fed by `source(t)`, which takes the next of `values` at each of `times`."""
    jumps = Jumps(times, lambda y, t, i: (y[0], values[i + 1]))

    def found(p: jax.Array) -> jax.Array:
        return odeint(lambda y, t: source(t) - p * y, 0.0, [0, end])[-1]

    def declared(p: jax.Array) -> jax.Array:
        start = 0.0, values[0]
        return odeint(lambda y, t: (y[1] - p * y[0], 0.0), start, [0, end], jumps=jumps)[0][-1]

    return found, declared


def _pairs() -> dict[str, tuple[Solve, Solve]]:
    rng = np.random.default_rng(0)
    samples = jnp.asarray(rng.normal(size=100))
    inner, outer = (jnp.asarray(rng.normal(size=s) / s[0] ** 0.5) for s in [(8, 64), (64, 8)])
    turn, hours = np.kron(np.eye(4), [[0, 1], [-1, 0]]), np.arange(1, 20)

    def friction(y: jax.Array, p: jax.Array, sign: jax.Array) -> jax.Array:
        return jnp.stack([y[1], -p * y[0] - 0.002 * sign])

    def network(y: jax.Array, p: jax.Array, sign: jax.Array) -> jax.Array:
        return y @ turn + 0.1 * p * jnp.tanh(y @ inner + 0.1 * sign) @ outer

    return {
        "dry friction": _by_threshold(friction, jnp.array([1, 0.1]), 50, entry=1),
        "a network with two regimes": _by_threshold(network, jnp.ones(8), 20, entry=0),
        "a duty cycle": _by_time(
            lambda t: jnp.where(t % 3 < 1, 1, 0.0),
            3 * (hours // 2) + hours % 2,
            jnp.tile(jnp.array([1.0, 0]), 10),
            30,
        ),
        "a held input": _by_time(
            lambda t: samples[jnp.floor(10 * t).astype(int)], np.arange(1, 100) / 10, samples, 10
        ),
    }


def switches(rounds: int) -> Iterator[dict[str, Any]]:
    """The time of each field with its switches found, over that with them declared."""
    for name, pair in _pairs().items():
        for lanes in 1, LANES:
            p = jnp.linspace(0.8, 1.2, lanes) if lanes > 1 else jnp.float32(1)
            losses = [lambda p, fn=fn: (jax.vmap(fn) if p.ndim else fn)(p).sum() for fn in pair]
            row: dict[str, Any] = {"field": name, "lanes": lanes}
            for what, transform in ("value", jax.jit), ("gradient", jax.grad):
                found, declared = (compiled(transform(loss), p) for loss in losses)
                np.testing.assert_allclose(found.call(), declared.call(), rtol=1e-2, atol=1e-2)
                seconds = interleave([found.call, declared.call], 5 * rounds, 0.02)
                row |= {f"{what}: declared ms": 1e3 * seconds[1]}
                row |= {f"{what}: found / declared": seconds[0] / seconds[1]}
            yield row | {"its compilation": found.compile_seconds / declared.compile_seconds}
