"""Recovers gravity and restitution from noisy heights, by gradients through the bounces."""

import argparse
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from matplotlib.figure import Figure

import hk_ode

TIMES, NOISE = np.linspace(0, 4, 81), 0.1


class Physics(NamedTuple):
    gravity: Any
    restitution: Any


TRUTH, GUESS = Physics(9.81, 0.8), Physics(5.0, 0.5)


def drop(physics: Physics, height: jax.Array) -> jax.Array:
    """Returns the ball's height at `TIMES`, or NaN after infinitely many bounces."""
    bounce = hk_ode.Event(
        lambda y, t: y[0], direction=-1, update=lambda y, t: (y[0], -physics.restitution * y[1])
    )
    ys = hk_ode.odeint(lambda y, t: (y[1], -physics.gravity), (height, 0), TIMES, events=bounce)
    return ys[0]


drop_all = jax.jit(jax.vmap(drop, (None, 0)))


def train(steps: int, starts: np.ndarray, heights: np.ndarray) -> list[Physics]:
    """Returns the estimate after each step. Optimising logarithms keeps the parameters positive."""
    optimizer = optax.adam(optax.cosine_decay_schedule(5e-2, steps), b1=0.7)

    def loss_fn(logs: Physics, horizon: jax.Array) -> jax.Array:
        fit = drop_all(jax.tree.map(jnp.exp, logs), starts)
        used = jnp.isfinite(fit) & (horizon >= TIMES)
        return jnp.mean((jnp.where(used, fit, heights) - heights) ** 2, where=used)

    @jax.jit
    def update(logs: Physics, moments: Any, horizon: jax.Array) -> Any:
        loss, gradient = jax.value_and_grad(loss_fn)(logs, horizon)
        changes, moments = optimizer.update(gradient, moments)
        return optax.apply_updates(logs, changes), moments, loss

    logs = jax.tree.map(lambda x: np.log(np.float32(x)), GUESS)
    moments, estimates = optimizer.init(logs), [GUESS]
    for step in range(steps):
        # With a poor guess, late bounces are out of phase and give misleading gradients, so the
        # time horizon grows gradually.
        logs, moments, loss = update(logs, moments, 1 + 5 * step / steps)
        estimates.append(jax.tree.map(np.exp, logs))
        if step % 50 == 0:
            print(f"step {step}: loss {loss:.4f}", flush=True)
    return estimates


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=300, help="training steps")
    parser.add_argument(
        "--out", type=Path, default="bouncing_ball.png", help="the picture to write"
    )
    args = parser.parse_args(argv)
    if args.steps < 1 or not args.out.parent.is_dir():
        parser.error("--steps must be at least 1, and --out in a folder that exists")

    rng = np.random.default_rng(0)
    starts, new = rng.uniform(2, 5, (2, 16))
    truth = jax.tree.map(np.float32, TRUTH)
    heights = drop_all(truth, starts) + rng.normal(0, NOISE, (len(starts), len(TIMES)))
    estimates = train(args.steps, starts, heights)
    found = estimates[-1]
    for name, estimate, true in zip(Physics._fields, found, TRUTH, strict=True):
        print(f"{name} {estimate:.3f}, true value {true}")
    error = np.sqrt(np.mean((drop_all(found, new) - drop_all(truth, new)) ** 2))
    print(f"held-out root mean square error: {error:.3f}")

    figure = Figure(figsize=(12, 4), layout="constrained")
    left, right = figure.subplots(1, 2, width_ratios=[2, 1])
    left.plot(TIMES, heights[0], "k.", label="observed")
    for name, physics in {"first guess": jax.tree.map(np.float32, GUESS), "fit": found}.items():
        left.plot(TIMES, drop_all(physics, starts)[0], label=name)
    left.set(xlabel="time", ylabel="height")
    left.legend()
    right.plot(*np.transpose(estimates), ".-", label="estimates")
    right.plot(*TRUTH, "k*", markersize=12, label="truth")
    right.set(xlabel="gravity", ylabel="restitution")
    right.legend()
    figure.savefig(args.out)
    print(f"wrote {args.out}")


if __name__ == "__main__":
    main()
