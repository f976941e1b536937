"""Fits a flow to an unnormalised density by reverse KL, and estimates the normalising constant."""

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

# The normalising constant of the target, a sheared normal with standard deviations 1 and 0.3.
CONSTANT = 2 * np.pi * 0.3


def log_target(x: jax.Array) -> jax.Array:
    """A narrow, winding ridge."""
    return -(x[..., 0] ** 2 + ((x[..., 1] - jnp.sin(2 * x[..., 0])) / 0.3) ** 2) / 2


@hk.transform
def draw(count: int, tolerance: float) -> tuple[jax.Array, jax.Array]:
    """Returns samples and their log importance weights."""
    # The solver must be adaptive, or training would learn to exploit the error of fixed steps.
    flow = hk_ode.CNF(hk_ode.ODEfunc(hk_ode.ODEnet([32, 32]), divergence="exact"))
    x, log_q = flow.sample_and_log_prob((count, 2), rtol=tolerance, atol=tolerance)
    return x, log_target(x) - log_q


def train(steps: int) -> hk.Params:
    optimizer = optax.chain(
        optax.clip_by_global_norm(1.0), optax.adam(optax.cosine_decay_schedule(2e-2, steps))
    )

    def loss_fn(params: hk.Params, key: jax.Array) -> jax.Array:
        """The reverse KL divergence to the target, minus the log of the normalising constant."""
        return -draw.apply(params, key, 128, 1e-2)[1].mean()

    @jax.jit
    def update(params: hk.Params, moments: Any, step: int) -> Any:
        loss, gradient = jax.value_and_grad(loss_fn)(params, jax.random.key(step))
        changes, moments = optimizer.update(gradient, moments)
        return optax.apply_updates(params, changes), moments, loss

    params = jax.jit(lambda key: draw.init(key, 1, 1e-2))(jax.random.key(0))
    moments = optimizer.init(params)
    for step in range(steps):
        params, moments, loss = update(params, moments, step)
        if step % 200 == 0:
            print(f"step {step}: loss {loss:.3f}", flush=True)
    return params


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=800, help="training steps")
    parser.add_argument("--out", type=Path, default="variational.png", help="the picture to write")
    args = parser.parse_args(argv)
    if args.steps < 1 or not args.out.parent.is_dir():
        parser.error("--steps must be at least 1, and --out in a folder that exists")

    sample = jax.jit(lambda params, key: draw.apply(params, key, 20_000, 1e-5))
    x, log_weights = sample(train(args.steps), jax.random.key(args.steps))
    weights = np.exp(log_weights)
    estimate, error = weights.mean(), weights.std() / np.sqrt(len(weights))
    print(f"normalising constant {estimate:.4f} +- {error:.4f}, true value {CONSTANT:.4f}")
    print(f"held-out relative error: {abs(estimate / CONSTANT - 1):.4f}")

    figure = Figure(figsize=(12, 4), layout="constrained")
    left, right = figure.subplots(1, 2, width_ratios=[2, 1])
    grid = np.stack(np.meshgrid(np.linspace(-4, 4, 200), np.linspace(-2, 2, 100)), -1)
    left.plot(*x[:2000].T, ".", markersize=2)
    left.contour(
        *grid.transpose(2, 0, 1), log_target(jnp.asarray(grid)), [-4.5, -2, -0.5], colors="k"
    )
    left.set(title="the flow's samples, and the target's contours")
    right.hist(weights / estimate, 50, range=(0, 3))
    right.set(title="importance weights over their mean")
    figure.savefig(args.out)
    print(f"wrote {args.out}")


if __name__ == "__main__":
    main()
