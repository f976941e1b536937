"""Fits a neural SDE to particles in a double well. diffrax solves it, through `lift`."""

import argparse
from pathlib import Path
from typing import Any

import diffrax
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import optax
from matplotlib.figure import Figure

import hk_ode

TIMES, STEP, PATHS = np.linspace(0, 2, 9), 1 / 16, 256


def double_well(count: int, rng: np.random.Generator) -> np.ndarray:
    """Simulates dy = 2 (y - y^3) dt + 0.5 dW from 0 in small Euler steps, saved at `TIMES`."""
    ys, dt = [np.zeros(count)], TIMES[1] / 50
    for _ in range(50 * (len(TIMES) - 1)):
        y = ys[-1]
        ys.append(y + 2 * (y - y**3) * dt + 0.5 * np.sqrt(dt) * rng.normal(size=count))
    return np.stack(ys[::50], 1)


@hk.transform
def model() -> jax.Array:
    """Samples one path, and returns its values at `TIMES`."""

    def drift(t: jax.Array, y: jax.Array, args: None) -> jax.Array:
        return hk.nets.MLP([32, 1], activation=jnp.tanh, name="drift")(y[None])[0]

    def diffusion(t: jax.Array, y: jax.Array, args: None) -> jax.Array:
        return jax.nn.sigmoid(hk.nets.MLP([8, 1], activation=jnp.tanh, name="noise")(y[None])[0])

    example = 0.0, 0.0, None
    noise = diffrax.VirtualBrownianTree(0, TIMES[-1], STEP, (), hk.next_rng_key())
    terms: Any = diffrax.MultiTerm(
        diffrax.ODETerm(hk_ode.lift(drift, *example)),
        diffrax.ControlTerm(hk_ode.lift(diffusion, *example), noise),
    )
    saveat, steps = diffrax.SaveAt(ts=list(TIMES)), round(TIMES[-1] / STEP)
    adjoint = diffrax.RecursiveCheckpointAdjoint(checkpoints=steps)
    return diffrax.diffeqsolve(
        terms, diffrax.Euler(), 0, TIMES[-1], STEP, 0.0, saveat=saveat, adjoint=adjoint
    ).ys


def sample(params: hk.Params, key: jax.Array, count: int) -> jax.Array:
    return jax.vmap(model.apply, (None, 0))(params, jax.random.split(key, count))


def distance(paths: Any, others: Any) -> jax.Array:
    """The Wasserstein distance between marginals, averaged over time. In 1-D, sorting gives it."""
    return jnp.abs(jnp.sort(paths, axis=0) - jnp.sort(others, axis=0)).mean()


def train(steps: int, data: np.ndarray, rng: np.random.Generator) -> hk.Params:
    optimizer = optax.adam(optax.cosine_decay_schedule(3e-2, steps))

    @jax.jit
    def update(params: hk.Params, moments: Any, step: int, batch: jax.Array) -> Any:
        misfit = jax.value_and_grad(
            lambda p: distance(sample(p, jax.random.key(step), PATHS), batch)
        )
        loss, gradient = misfit(params)
        changes, moments = optimizer.update(gradient, moments)
        return optax.apply_updates(params, changes), moments, loss

    params = jax.jit(model.init)(jax.random.key(0))
    moments = optimizer.init(params)
    for step in range(steps):
        params, moments, loss = update(params, moments, step, rng.choice(data, PATHS))
        if step % 200 == 0:
            print(f"step {step}: loss {loss:.3f}", flush=True)
    return params


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1000, help="training steps")
    parser.add_argument("--out", type=Path, default="neural_sde.png", help="the picture to write")
    args = parser.parse_args(argv)
    if args.steps < 1 or not args.out.parent.is_dir():
        parser.error("--steps must be at least 1, and --out in a folder that exists")

    rng = np.random.default_rng(0)
    params = train(args.steps, double_well(8192, rng), rng)
    truth = double_well(4096, rng)
    paths = jax.jit(sample, static_argnums=2)(params, jax.random.key(args.steps), len(truth))
    print(f"held-out Wasserstein distance: {distance(paths, truth):.3f}")

    figure = Figure(figsize=(12, 4), layout="constrained")
    *panels, last = figure.subplots(1, 3, sharey=True)
    for i, (name, ys) in enumerate({"data": truth, "neural SDE": np.asarray(paths)}.items()):
        panels[i].plot(TIMES, ys[:60].T, color=f"C{i}", alpha=0.4)
        panels[i].set(title=name, xlabel="time")
        last.hist(ys[:, -1], 50, orientation="horizontal", histtype="step", label=name)
    last.set(title=f"at time {TIMES[-1]:g}")
    last.legend()
    figure.savefig(args.out)
    print(f"wrote {args.out}")


if __name__ == "__main__":
    main()
