"""Fits a continuous normalizing flow to two moons in the plane, by maximum likelihood."""

import argparse
from pathlib import Path
from typing import Any

import haiku as hk
import jax
import numpy as np
import optax
from matplotlib.figure import Figure

import hk_ode


def moons(count: int, rng: np.random.Generator) -> np.ndarray:
    angle, side = rng.uniform(0, np.pi, count), rng.choice([-1, 1], (count, 1))
    arc = np.stack([2 * np.cos(angle) - 1, 2 * np.sin(angle) - 0.5], axis=1)
    return side * arc + rng.normal(0, 0.15, (count, 2))


def flow() -> hk_ode.CNF:
    # In two dimensions the exact divergence costs little more than the estimate.
    func = hk_ode.ODEfunc(hk_ode.ODEnet([48, 48]), divergence="exact")
    return hk_ode.CNF(func, rtol=1e-4, atol=1e-4)


log_prob = hk.transform(lambda x: flow().log_prob(x))
sample = hk.transform(lambda: flow().sample((2000, 2)))


def train(steps: int, rng: np.random.Generator) -> hk.Params:
    optimizer = optax.chain(
        optax.clip_by_global_norm(1.0), optax.adam(optax.cosine_decay_schedule(2e-2, steps))
    )

    @jax.jit
    def update(params: hk.Params, moments: Any, x: jax.Array) -> Any:
        loss, gradient = jax.value_and_grad(lambda p: -log_prob.apply(p, None, x).mean())(params)
        changes, moments = optimizer.update(gradient, moments)
        return optax.apply_updates(params, changes), moments, loss

    params = jax.jit(log_prob.init)(jax.random.key(0), moons(1, rng))
    moments = optimizer.init(params)
    for step in range(steps):
        params, moments, loss = update(params, moments, moons(128, rng))
        if step % 100 == 0:
            print(f"step {step}: loss {loss:.3f}", flush=True)
    return params


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1200, help="training steps")
    parser.add_argument("--out", type=Path, default="density.png", help="the picture to write")
    args = parser.parse_args(argv)
    if args.steps < 1 or not args.out.parent.is_dir():
        parser.error("--steps must be at least 1, and --out in a folder that exists")

    rng = np.random.default_rng(0)
    params = train(args.steps, rng)
    data = moons(2000, rng)
    grid = np.stack(np.meshgrid(np.linspace(-4, 4, 160), np.linspace(-3, 3, 120)), axis=-1)
    logp = np.asarray(jax.jit(log_prob.apply)(params, None, np.concatenate([data, *grid])))
    print(f"held-out negative log-likelihood: {-logp[: len(data)].mean():.3f}")

    figure = Figure(figsize=(12, 3.4), layout="constrained")
    axes = figure.subplots(1, 3)
    axes[0].scatter(*data.T, s=2)
    density = np.exp(logp[len(data) :]).reshape(grid.shape[:2])
    axes[1].imshow(density, origin="lower", extent=(-4, 4, -3, 3))
    axes[2].scatter(*np.transpose(jax.jit(sample.apply)(params, jax.random.key(1))), s=2)
    for ax, title in zip(axes, ["data", "learned density", "samples"], strict=True):
        ax.set(title=title, xlim=(-4, 4), ylim=(-3, 3), aspect="equal")
    figure.savefig(args.out)
    print(f"wrote {args.out}")


if __name__ == "__main__":
    main()
