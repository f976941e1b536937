"""Learns the missing slow rate of Robertson's stiff reaction from noisy concentrations."""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import Any

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import optax
from matplotlib.figure import Figure

import hk_ode

TIMES, NOISE = np.append(0, np.logspace(-1, 4, 24)), 0.01


def concentrations(rate: Callable[..., Any], amount: jax.Array) -> jax.Array:
    """A turns into B at `rate(A)`. B reacts so fast that the problem is stiff."""

    def field(y: jax.Array, t: jax.Array) -> Any:
        a, b, c = y
        slow, fast, back = rate(a), 3e7 * b**2, 1e4 * b * c
        return [back - slow, slow - fast - back, fast]

    return hk_ode.solve(field, amount * jnp.array([1, 0, 0]), TIMES, rtol=1e-3).ys


def true_rate(a: Any) -> Any:
    """A rate that high concentrations of A inhibit. The model does not know this form."""
    return 0.1 * a / (1 + 4 * a**2)


@hk.multi_transform
def model() -> Any:
    network = hk.nets.MLP([16, 1], activation=jnp.tanh)

    def rate(a: jax.Array) -> jax.Array:
        return 0.04 * a * jnp.exp(network(a[None])[0])

    return rate, (lambda amount: concentrations(rate, amount), rate)


predict, learned_rate = (jax.vmap(apply, (None, None, 0)) for apply in model.apply)
simulate = jax.jit(jax.vmap(lambda amount: concentrations(true_rate, amount)))


def train(steps: int, amounts: jax.Array, measured: jax.Array) -> hk.Params:
    optimizer = optax.adam(optax.cosine_decay_schedule(3e-2, steps))

    @jax.jit
    def update(params: hk.Params, moments: Any) -> Any:
        misfit = jax.value_and_grad(lambda p: jnp.mean((predict(p, None, amounts) - measured) ** 2))
        loss, gradient = misfit(params)
        changes, moments = optimizer.update(gradient, moments)
        return optax.apply_updates(params, changes), moments, loss

    params = jax.jit(model.init)(jax.random.key(0), amounts[0])
    moments = optimizer.init(params)
    for step in range(steps):
        params, moments, loss = update(params, moments)
        if step % 200 == 0:
            print(f"step {step}: loss {loss:.5f}", flush=True)
    return params


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1000, help="training steps")
    parser.add_argument("--out", type=Path, default="reaction.png", help="the picture to write")
    args = parser.parse_args(argv)
    if args.steps < 1 or not args.out.parent.is_dir():
        parser.error("--steps must be at least 1, and --out in a folder that exists")

    seen, new = jnp.array([0.3, 0.8, 1.4, 2.0]), jnp.array([0.5, 1.1, 1.6, 1.8])
    noise = np.random.default_rng(0).normal(0, NOISE, (len(seen), len(TIMES), 3))
    params = train(args.steps, seen, simulate(seen) + noise)
    truth, fit = simulate(new), jax.jit(predict)(params, None, new)
    print(f"held-out root mean square error: {np.sqrt(np.mean((fit - truth) ** 2)):.4f}")

    figure = Figure(figsize=(9, 3.5), layout="constrained")
    left, right = figure.subplots(1, 2)
    for i, (name, factor) in enumerate({"A": 1, "10,000 B": 1e4, "C": 1}.items()):
        left.semilogx(TIMES[1:], factor * fit[-1, 1:, i], label=name)
        left.semilogx(TIMES[1:], factor * truth[-1, 1:, i], "--", color="grey")
    left.set(title="a new amount of A", xlabel="seconds", ylabel="concentration")
    a = jnp.linspace(0, 2, 100)
    right.plot(a, true_rate(a), "--", color="grey", label="truth")
    right.plot(a, learned_rate(params, None, a), label="model")
    right.set(title="the learned term", xlabel="concentration of A", ylabel="rate")
    left.legend()
    right.legend()
    figure.savefig(args.out)
    print(f"wrote {args.out}")


if __name__ == "__main__":
    main()
