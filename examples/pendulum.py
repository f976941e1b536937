"""A first neural ODE: learns how a pendulum moves from short, noisy recordings."""

import argparse
from pathlib import Path
from typing import Any

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import optax
from matplotlib.figure import Figure

import hk_ode

TIMES = np.linspace(0, 3, 16)


def pendulum(y: jax.Array, t: jax.Array) -> jax.Array:
    angle, speed = y[..., 0], y[..., 1]
    return jnp.stack([speed, -2 * jnp.sin(angle) - 0.3 * speed], axis=-1)


def recordings(count: int, rng: np.random.Generator) -> tuple[np.ndarray, jax.Array]:
    starts = rng.uniform(-1.8, 1.8, (count, 2))
    paths = hk_ode.odeint(pendulum, starts, TIMES)  # (times, count, 2)
    return starts, paths + rng.normal(0, 0.05, paths.shape)


@hk.transform
def model(starts: jax.Array, times: jax.Array) -> jax.Array:
    network = hk.nets.MLP([32, 32, 2], activation=jnp.tanh)
    return hk_ode.odeint(
        lambda y, t: network(y), starts, times, solver=hk_ode.Dopri5(), rtol=1e-3, atol=1e-3
    )


def train(steps: int, starts: np.ndarray, paths: jax.Array) -> hk.Params:
    optimizer = optax.adam(optax.cosine_decay_schedule(2e-2, steps))

    def loss(params: hk.Params) -> jax.Array:
        return jnp.mean((model.apply(params, None, starts, TIMES) - paths) ** 2)

    @jax.jit
    def update(params: hk.Params, moments: Any) -> Any:
        changes, moments = optimizer.update(jax.grad(loss)(params), moments)
        return optax.apply_updates(params, changes), moments

    params = jax.jit(model.init)(jax.random.key(0), starts, TIMES)
    moments = optimizer.init(params)
    for _ in range(steps):
        params, moments = update(params, moments)
    return params


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1000, help="training steps")
    parser.add_argument("--out", type=Path, default="pendulum.png", help="the picture to write")
    args = parser.parse_args(argv)
    if args.steps < 1 or not args.out.parent.is_dir():
        parser.error("--steps must be at least 1, and --out in a folder that exists")

    starts, paths = recordings(32, np.random.default_rng(0))
    params = train(args.steps, starts, paths)
    start, times = np.array([2.0, 0.0]), np.linspace(0, 15, 200)
    truth = hk_ode.odeint(pendulum, start, times)
    forecast = jax.jit(model.apply)(params, None, start, times)
    print(f"held-out root mean square error: {np.sqrt(np.mean((forecast - truth) ** 2)):.3f}")

    figure = Figure(figsize=(12, 3.8), layout="constrained")
    data, plane, series = figure.subplots(1, 3, width_ratios=[1, 1, 1.5])
    data.plot(paths[..., 0], paths[..., 1], ".-", markersize=3, linewidth=0.5)
    data.set(title="training data: 32 recordings of 3 s", xlabel="angle", ylabel="speed")
    for path, style, label in (forecast, "-", "neural ODE"), (truth, "k--", "truth"):
        plane.plot(*path.T, style)
        series.plot(times, path[:, 0], style, label=label)
    plane.set(title="a new swing", xlabel="angle", ylabel="speed")
    series.set(title="the same, over 15 s", xlabel="seconds", ylabel="angle")
    series.legend()
    figure.savefig(args.out)
    print(f"wrote {args.out}")


if __name__ == "__main__":
    main()
