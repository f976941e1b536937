"""Learns how a drug is cleared, from patients with individual dosing and sampling times."""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import optax
from matplotlib.figure import Figure

import hk_ode

HOURS, DOSES, SAMPLES, NOISE, ABSORPTION = 24.0, 6, 10, 0.1, 1.2


class Patient(NamedTuple):
    dose_times: Any  # Sorted, and padded with infinity.
    amounts: Any
    times: Any  # The times of the blood samples.


def patients(count: int, rng: np.random.Generator) -> Patient:
    taken = np.arange(DOSES) < rng.integers(2, DOSES + 1, (count, 1))
    dose_times = np.sort(np.where(taken, rng.uniform(0, 0.8 * HOURS, taken.shape), np.inf))
    times = np.sort(rng.uniform(0, HOURS, (count, SAMPLES)))
    return Patient(dose_times, rng.uniform(0.5, 2.5, taken.shape), times)


def blood_levels(absorption: Any, clearance: Callable[..., Any], patient: Patient) -> jax.Array:
    """Each dose enters the gut, passes into the blood, and is cleared from there."""

    def field(y: Any, t: jax.Array) -> Any:
        gut, blood = y
        return -absorption * gut, absorption * gut - clearance(blood)

    doses = hk_ode.Jumps(patient.dose_times, lambda y, t, i: (y[0] + patient.amounts[i], y[1]))
    t = jnp.pad(patient.times, (1, 0))
    _, blood = hk_ode.odeint(field, (0.0, 0.0), t, jumps=doses, rtol=1e-3, atol=1e-3)
    return blood[1:]


def true_clearance(blood: Any) -> Any:
    """Michaelis-Menten clearance, which saturates. The model does not know this form."""
    return 0.8 * blood / (1 + blood)


@hk.multi_transform
def model() -> Any:
    network = hk.nets.MLP([16, 1], activation=jnp.tanh)

    def clearance(blood: jax.Array) -> jax.Array:
        return blood * jax.nn.sigmoid(network(blood[None])[0])

    def levels(patient: Patient) -> jax.Array:
        absorption = jnp.exp(hk.get_parameter("log_absorption", (), init=jnp.zeros))
        return blood_levels(absorption, clearance, patient)

    return levels, (levels, clearance)


predict, learned_clearance = (jax.vmap(apply, (None, None, 0)) for apply in model.apply)
simulate = jax.jit(jax.vmap(lambda patient: blood_levels(ABSORPTION, true_clearance, patient)))


def train(steps: int, seen: Patient, levels: np.ndarray) -> hk.Params:
    optimizer = optax.adam(optax.cosine_decay_schedule(2e-2, steps))

    @jax.jit
    def update(params: hk.Params, moments: Any) -> Any:
        misfit = jax.value_and_grad(lambda p: jnp.mean((predict(p, None, seen) - levels) ** 2))
        loss, gradient = misfit(params)
        changes, moments = optimizer.update(gradient, moments)
        return optax.apply_updates(params, changes), moments, loss

    params = jax.jit(model.init)(jax.random.key(0), jax.tree.map(lambda x: x[0], seen))
    moments = optimizer.init(params)
    for step in range(steps):
        params, moments, loss = update(params, moments)
        if step % 200 == 0:
            print(f"step {step}: loss {loss:.4f}", flush=True)
    return params


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1000, help="training steps")
    parser.add_argument("--out", type=Path, default="dosing.png", help="the picture to write")
    args = parser.parse_args(argv)
    if args.steps < 1 or not args.out.parent.is_dir():
        parser.error("--steps must be at least 1, and --out in a folder that exists")

    rng = np.random.default_rng(0)
    seen, grid = patients(64, rng), np.linspace(0, HOURS, 200)
    params = train(args.steps, seen, simulate(seen) + rng.normal(0, NOISE, seen.times.shape))
    new = patients(64, rng)._replace(times=np.tile(grid, (64, 1)))
    truth, fit = simulate(new), jax.jit(predict)(params, None, new)
    print(f"absorption rate {np.exp(params['~']['log_absorption']):.2f}, true value {ABSORPTION}")
    print(f"held-out root mean square error: {np.sqrt(np.mean((fit - truth) ** 2)):.3f}")

    figure = Figure(figsize=(12, 3.5), layout="constrained")
    *panels, last = figure.subplots(1, 4)
    for i, ax in enumerate(panels):
        ax.plot(grid, truth[i], "--", color="grey", label="truth")
        ax.plot(grid, fit[i], label="model")
        ax.plot(new.dose_times[i], np.zeros(DOSES), "k^", label="doses")
        ax.set(title=f"new patient {i + 1}", xlabel="hours", ylabel="blood level")
    blood = jnp.linspace(0, 5, 100)
    last.plot(blood, true_clearance(blood), "--", color="grey")
    last.plot(blood, learned_clearance(params, None, blood))
    last.set(title="the learned term", xlabel="blood level", ylabel="clearance")
    figure.legend(*ax.get_legend_handles_labels(), loc="outside upper center", ncols=3)
    figure.savefig(args.out)
    print(f"wrote {args.out}")


if __name__ == "__main__":
    main()
