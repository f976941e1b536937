"""Classifies scikit-learn's digits with an ODE-Net: convolutions, batch norm and dropout."""

import argparse
from pathlib import Path
from typing import Any

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import optax
from matplotlib.figure import Figure
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import hk_ode

CHANNELS = 16


@hk.transform_with_state
def model(images: jax.Array, is_training: bool) -> jax.Array:
    def field(y: jax.Array, t: jax.Array) -> jax.Array:
        h = hk.BatchNorm(True, True, decay_rate=0.9)(hk.Conv2D(CHANNELS, 3)(y), is_training)
        h = jnp.tanh(h + t * hk.get_parameter("time", (CHANNELS,), init=jnp.zeros))
        if is_training:
            h = hk.dropout(hk.next_rng_key(), 0.1, h)  # The same mask is used throughout the solve.
        return hk.Conv2D(CHANNELS, 3)(h)

    y0 = hk.Conv2D(CHANNELS, 4, stride=2)(images[..., None])
    # The batch norm updates its running statistics. Keep the update from t = 0.
    _, y1 = hk_ode.odeint(
        field, y0, [0, 1], rtol=1e-3, atol=1e-3, solver=hk_ode.Bosh3(), state_updates="start"
    )
    return hk.Linear(10)(hk.Flatten()(y1))


def train(steps: int, images: np.ndarray, labels: np.ndarray) -> tuple[Any, Any, list[float]]:
    optimizer = optax.adam(optax.cosine_decay_schedule(3e-3, steps))

    @jax.jit
    def update(params: Any, state: Any, moments: Any, step: int, x: Any, label: Any) -> Any:
        def loss_fn(params: hk.Params) -> tuple[jax.Array, hk.State]:
            logits, new_state = model.apply(params, state, jax.random.key(step), x, True)
            return optax.softmax_cross_entropy_with_integer_labels(logits, label).mean(), new_state

        (loss, state), gradient = jax.value_and_grad(loss_fn, has_aux=True)(params)
        changes, moments = optimizer.update(gradient, moments)
        return optax.apply_updates(params, changes), state, moments, loss

    params, state = jax.jit(model.init, static_argnums=2)(jax.random.key(0), images[:1], True)
    moments, losses, rng = optimizer.init(params), [], np.random.default_rng(0)
    for step in range(steps):
        i = rng.choice(len(images), 64, replace=False)
        params, state, moments, loss = update(params, state, moments, step, images[i], labels[i])
        losses.append(float(loss))
        if step % 50 == 0:
            print(f"step {step}: loss {loss:.3f}", flush=True)
    return params, state, losses


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200, help="training steps")
    parser.add_argument("--out", type=Path, default="classifier.png", help="the picture to write")
    args = parser.parse_args(argv)
    if args.steps < 1 or not args.out.parent.is_dir():
        parser.error("--steps must be at least 1, and --out in a folder that exists")

    digits = load_digits()
    x, test_x, y, test_y = train_test_split(digits.images / 16, digits.target, random_state=0)
    params, state, losses = train(args.steps, x, y)
    logits, _ = jax.jit(model.apply, static_argnums=4)(params, state, None, test_x, False)
    guess = np.argmax(np.asarray(logits), axis=1)
    print(f"held-out accuracy: {np.mean(guess == test_y):.3f}")

    figure = Figure(figsize=(12, 4), layout="constrained")
    left, right = figure.subfigures(1, 2, squeeze=False, width_ratios=[1, 2]).flat
    left.subplots(subplot_kw={"xlabel": "step", "ylabel": "training loss"}).semilogy(losses)
    right.suptitle("guesses for held-out digits, mistakes (red) first")
    for ax, i in zip(right.subplots(3, 8).flat, np.argsort(guess == test_y), strict=False):
        ax.imshow(test_x[i], cmap="Greys" if guess[i] == test_y[i] else "Reds")
        ax.set(title=guess[i], xticks=[], yticks=[])
    figure.savefig(args.out)
    print(f"wrote {args.out}")


if __name__ == "__main__":
    main()
