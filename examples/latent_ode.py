"""Trains a latent ODE (Chen et al. 2018) on noisy waves, each seen at its own irregular times."""

import argparse
from pathlib import Path
from typing import Any, NamedTuple

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import optax
from matplotlib.figure import Figure

import hk_ode

LENGTH, SPAN, NOISE, LATENT, MEMORY = 24, 6.0, 0.1, 4, 16


class Series(NamedTuple):
    times: Any  # Sorted. A short series is padded by repeating its last time.
    values: Any
    mask: Any  # False on the padding.


def waves(count: int, rng: np.random.Generator) -> tuple[Series, np.ndarray]:
    """Returns synthetic series of 12 to 24 observations, and their true values on a grid."""
    mask = np.arange(LENGTH) < rng.integers(LENGTH // 2, LENGTH + 1, (count, 1))
    times = rng.uniform(0, SPAN, mask.shape)
    times = np.sort(np.where(mask, times, (times * mask).max(1, keepdims=True)))
    size, rate, phase = rng.uniform([0.5, 1, 0], [1.5, 2, 2 * np.pi], (count, 3)).T[..., None]
    values = size * np.sin(rate * times + phase) + rng.normal(0, NOISE, mask.shape)
    truth = size * np.sin(rate * np.linspace(0, SPAN, 100) + phase)
    return Series(times, values * mask, mask), truth


def encode(series: Series) -> list[jax.Array]:
    """Encodes a series with an ODE-RNN (Rubanova et al. 2019).

    The hidden state evolves backwards in time, and a GRU updates it at each observation. The result
    is the mean and the log standard deviation of the latent state at time 0.
    """
    flow, gru = hk.Linear(MEMORY, w_init=hk.initializers.Orthogonal()), hk.GRU(MEMORY)
    times, values = (
        jnp.where(series.mask, series.times, jnp.inf)[::-1],
        jnp.asarray(series.values)[::-1, None],
    )
    observations = hk_ode.Jumps(times, lambda memory, t, i: gru(values[i], memory)[0])
    _, memory = hk_ode.odeint(
        lambda memory, t: flow(jnp.tanh(memory)),
        jnp.zeros(MEMORY),
        [SPAN, 0],
        jumps=observations,
        solver=hk_ode.RK4(1),
    )
    mean, log_std = jnp.split(hk.nets.MLP([64, 2 * LATENT], activation=jax.nn.silu)(memory), 2)
    return [mean, log_std - 2]


@hk.transform
def model(series: Series, noise: jax.Array, times: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns one series' predictions at `times`, and the KL term of its loss."""
    mean, log_std = encode(series)
    field = hk.nets.MLP([32, 32, LATENT], activation=jnp.tanh, name="field")
    z0, t = mean + jnp.exp(log_std) * noise, jnp.pad(times, (1, 0))
    path = hk_ode.odeint(lambda z, t: field(z), z0, t, rtol=1e-3, atol=1e-3, solver=hk_ode.Tsit5())
    kl = jnp.sum((mean**2 + jnp.exp(2 * log_std) - 1) / 2 - log_std)
    return hk.Linear(1)(path[1:])[:, 0], kl


# Each series has its own times and its own solver steps.
predict = jax.vmap(lambda params, *args: model.apply(params, None, *args), in_axes=(None, 0, 0, 0))


def train(steps: int, rng: np.random.Generator) -> hk.Params:
    optimizer = optax.chain(
        optax.clip_by_global_norm(1.0), optax.adam(optax.cosine_decay_schedule(1e-2, steps))
    )

    def loss_fn(params: hk.Params, batch: Series, noise: jax.Array) -> jax.Array:
        values, kl = predict(params, batch, noise, batch.times)
        misfit = jnp.sum(((values - batch.values) / NOISE) ** 2 / 2, axis=1, where=batch.mask)
        return jnp.mean(misfit + kl)

    @jax.jit
    def update(params: hk.Params, moments: Any, batch: Series, noise: jax.Array) -> Any:
        loss, gradient = jax.value_and_grad(loss_fn)(params, batch, noise)
        changes, moments = optimizer.update(gradient, moments)
        return optax.apply_updates(params, changes), moments, loss

    one = jax.tree.map(lambda leaf: leaf[0], waves(1, rng)[0])
    params = jax.jit(model.init)(jax.random.key(0), one, np.zeros(LATENT), one.times)
    moments = optimizer.init(params)
    for step in range(steps):
        batch, noise = waves(64, rng)[0], rng.normal(size=(64, LATENT))
        params, moments, loss = update(params, moments, batch, noise)
        if step % 500 == 0:
            print(f"step {step}: loss {loss:.1f}", flush=True)
    return params


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=3000, help="training steps")
    parser.add_argument("--out", type=Path, default="latent_ode.png", help="the picture to write")
    args = parser.parse_args(argv)
    if args.steps < 1 or not args.out.parent.is_dir():
        parser.error("--steps must be at least 1, and --out in a folder that exists")

    rng = np.random.default_rng(0)
    params = train(args.steps, rng)
    series, truth = waves(200, rng)
    grid = np.broadcast_to(np.linspace(0, SPAN, truth.shape[1]), truth.shape)
    fit = np.asarray(jax.jit(predict)(params, series, np.zeros((len(truth), LATENT)), grid)[0])
    print(f"held-out root mean square error: {np.sqrt(np.mean((fit - truth) ** 2)):.3f}")

    figure = Figure(figsize=(12, 5), layout="constrained")
    for i, ax in enumerate(figure.subplots(2, 3, sharex=True, sharey=True).flat):
        seen = series.mask[i]
        ax.plot(series.times[i, seen], series.values[i, seen], "k.", label="observed")
        ax.plot(grid[i], truth[i], "--", color="grey", label="truth")
        ax.plot(grid[i], fit[i], label="latent ODE")
    figure.legend(*ax.get_legend_handles_labels(), loc="outside upper center", ncols=3)
    figure.savefig(args.out)
    print(f"wrote {args.out}")


if __name__ == "__main__":
    main()
