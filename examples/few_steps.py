"""Pairs data and noise by optimal transport (Tong et al. 2024), to sample in few steps."""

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

BATCH, GROUP, EVALUATIONS = 256, 32, (1, 2, 4, 8, 16)


def ring(key: jax.Array, count: int) -> jax.Array:
    """Eight narrow Gaussians on a circle."""
    for_angle, for_noise = jax.random.split(key)
    angle = jax.random.randint(for_angle, (count,), 0, 8) * np.pi / 4
    centres = 2 * jnp.stack([jnp.cos(angle), jnp.sin(angle)], 1)
    return centres + 0.1 * jax.random.normal(for_noise, (count, 2))


def paired(x: jax.Array, noise: jax.Array) -> jax.Array:
    """Permutes `noise` to minimise its total squared distance to `x`."""
    rows, columns = optax.assignment.hungarian_algorithm(((x[:, None] - noise[None]) ** 2).sum(-1))
    return noise[columns[jnp.argsort(rows)]]


def flow() -> hk_ode.CNF:
    return hk_ode.CNF(hk_ode.ODEfunc(hk_ode.ResidualField(width=64, depth=2)))


def train(steps: int, transport: bool) -> hk.Params:
    @hk.transform
    def loss() -> jax.Array:
        x, noise = ring(hk.next_rng_key(), BATCH), jax.random.normal(hk.next_rng_key(), (BATCH, 2))
        if transport:  # The assignment has cubic cost, so it is solved within small groups.
            noise = jax.vmap(paired)(x.reshape(-1, GROUP, 2), noise.reshape(-1, GROUP, 2))
        return flow().matching_loss(x, noise=noise.reshape(x.shape), times=1, per_row=True).mean()

    optimizer = optax.adam(optax.cosine_decay_schedule(5e-3, steps))

    def step(state: Any, key: jax.Array) -> Any:
        params, moments = state
        changes, moments = optimizer.update(jax.grad(loss.apply)(params, key), moments)
        return (optax.apply_updates(params, changes), moments), None

    params, keys = jax.jit(loss.init)(jax.random.key(0)), jax.random.split(jax.random.key(1), steps)
    return jax.lax.scan(step, (params, optimizer.init(params)), keys)[0][0]


def distance(a: np.ndarray, b: np.ndarray) -> float:
    """The sliced Wasserstein distance: the mean distance between 1-D projections."""
    angles = np.linspace(0, np.pi, 64, endpoint=False)
    directions = np.stack([np.cos(angles), np.sin(angles)])
    return np.abs(np.sort(a @ directions, 0) - np.sort(b @ directions, 0)).mean()


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=4000, help="training steps")
    parser.add_argument("--out", type=Path, default="few_steps.png", help="the picture to write")
    args = parser.parse_args(argv)
    if args.steps < 1 or not args.out.parent.is_dir():
        parser.error("--steps must be at least 1, and --out in a folder that exists")

    truth, key = np.asarray(ring(jax.random.key(2), 8000)), jax.random.key(3)
    draw = hk.transform(lambda n: flow().sample(truth.shape, solver=hk_ode.Euler(n)))
    sample = jax.jit(draw.apply, static_argnums=2)
    figure = Figure(figsize=(12, 4), layout="constrained")
    curve, *panels = figure.subplots(1, 3)
    for ax, name in zip(panels, ["independent noise", "optimal transport"], strict=True):
        params = train(args.steps, transport=name == "optimal transport")
        samples = np.stack([sample(params, key, n) for n in EVALUATIONS])
        distances = [distance(x, truth) for x in samples]
        print(f"{name}, {EVALUATIONS} evaluations: {np.round(distances, 3)}")
        (line,) = curve.loglog(EVALUATIONS, distances, "o-", label=name)
        ax.plot(*samples[1, :2000].T, ".", markersize=2, color=line.get_color())
        ax.set(title=f"{name}, {EVALUATIONS[1]} evaluations", xlim=(-3, 3), ylim=(-3, 3))
    print(f"held-out distance after one evaluation, with transport: {distances[0]:.3f}")
    curve.set(xlabel="evaluations of the field", ylabel="sliced Wasserstein distance")
    curve.legend()
    figure.savefig(args.out)
    print(f"wrote {args.out}")


if __name__ == "__main__":
    main()
