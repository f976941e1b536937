"""Fits a convolutional CNF to scikit-learn's digits, and compares it with a Gaussian."""

import argparse
from pathlib import Path
from typing import Any

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import optax
from matplotlib.figure import Figure
from scipy.special import logit
from scipy.stats import multivariate_normal
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import hk_ode

LEVELS, CHANNELS, BATCH = 17, 32, 64


def dequantised(images: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Adds uniform noise to each grey level, so that the density bounds the discrete likelihood."""
    return images + rng.uniform(1e-4, 1 - 1e-4, images.shape)


def field(y: jax.Array, t: jax.Array) -> jax.Array:
    time = jnp.broadcast_to(t, y.shape)
    h = hk.Conv2D(CHANNELS, 3)(jnp.concatenate([y, time, jnp.log(time + 0.02)], -1))
    h += hk.get_parameter("place", (8, 8, CHANNELS), init=hk.initializers.RandomNormal(0.3))
    for rate in 1, 2:
        h += hk.Conv2D(CHANNELS, 3, rate=rate)(jax.nn.silu(h))
    return hk.Conv2D(1, 1, w_init=jnp.zeros)(jax.nn.silu(h))


def flow(moments: tuple[np.ndarray, np.ndarray]) -> hk_ode.SequentialFlow:
    cnf = hk_ode.CNF(hk_ode.ODEfunc(field), rtol=1e-3, atol=1e-3, event_ndims=3)
    return hk_ode.SequentialFlow([hk_ode.Logit(0, LEVELS), hk_ode.Standardize(*moments), cnf])


def train(steps: int, images: np.ndarray, moments: Any, rng: np.random.Generator) -> hk.Params:
    loss_fn = hk.transform(lambda x: flow(moments).matching_loss(x, times=1, per_row=True).mean())
    optimizer = optax.adam(optax.cosine_decay_schedule(1e-2, steps))

    @jax.jit
    def update(params: hk.Params, state: Any, step: int, x: jax.Array) -> Any:
        loss, gradient = jax.value_and_grad(loss_fn.apply)(params, jax.random.key(step), x)
        changes, state = optimizer.update(gradient, state)
        return optax.apply_updates(params, changes), state, loss

    params = jax.jit(loss_fn.init)(jax.random.key(0), dequantised(images[:1], rng))
    state = optimizer.init(params)
    for step in range(steps):
        params, state, loss = update(
            params, state, step, dequantised(rng.choice(images, BATCH), rng)
        )
        if step % 500 == 0:
            print(f"step {step}: loss {loss:.3f}", flush=True)
    return params


def bits(log_density: Any) -> float:
    return -float(np.mean(log_density)) / 64 / np.log(2)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=2000, help="training steps")
    parser.add_argument("--out", type=Path, default="digits.png", help="the picture to write")
    args = parser.parse_args(argv)
    if args.steps < 1 or not args.out.parent.is_dir():
        parser.error("--steps must be at least 1, and --out in a folder that exists")

    rng = np.random.default_rng(0)
    images, test = train_test_split(load_digits().images[..., None], test_size=256, random_state=0)
    seen, test = dequantised(images, rng), dequantised(test, rng)
    logits = logit(seen / LEVELS)
    moments = logits.mean(0), logits.std(0)
    params = train(args.steps, images, moments, rng)

    def gaussian(train: np.ndarray, test: np.ndarray) -> np.ndarray:
        train, test = train.reshape(-1, 64), test.reshape(-1, 64)
        return multivariate_normal(train.mean(0), np.cov(train.T)).logpdf(test)

    log_det = -np.log(test * (1 - test / LEVELS)).sum((1, 2, 3))
    of_logits = gaussian(logits, logit(test / LEVELS)) + log_det
    print(f"a full-covariance Gaussian: {bits(gaussian(seen, test)):.3f}")
    print(f"the same on the logits: {bits(of_logits):.3f}")

    @hk.transform
    def both(x: jax.Array) -> tuple[jax.Array, jax.Array]:
        model = flow(moments)
        # The estimate is quicker and unbiased, and its noise averages out over the images.
        return model.log_prob(x, divergence="hutchinson"), model.sample((24, 8, 8, 1))

    log_density, samples = jax.jit(both.apply)(params, jax.random.key(args.steps), test)
    print(f"held-out bits per dimension: {bits(log_density):.3f}")

    figure = Figure(figsize=(12, 3), layout="constrained")
    halves = figure.subfigures(1, 2, squeeze=False).flat
    for half, title, shown in zip(halves, ["data", "samples"], [test, samples], strict=True):
        half.suptitle(title)
        for ax, image in zip(half.subplots(3, 8).flat, shown, strict=False):
            ax.imshow(image[..., 0], cmap="Greys", vmin=0, vmax=LEVELS)
            ax.set(xticks=[], yticks=[])
    figure.savefig(args.out)
    print(f"wrote {args.out}")


if __name__ == "__main__":
    main()
