"""Simulation-based inference: one conditional flow learns the posterior for every observation.

The tasks are from Lueckmann et al. 2021, Benchmarking Simulation-Based Inference.
"""

import argparse
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import optax
from matplotlib.figure import Figure
from sklearn.model_selection import KFold, cross_val_score
from sklearn.neural_network import MLPClassifier

import hk_ode

SIMULATIONS, BATCH, CHUNK, RATE = 100_000, 1024, 20, 1e-2


def two_moons(p: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    radius, angle = rng.normal(0.1, 0.01, len(p)), rng.uniform(-np.pi / 2, np.pi / 2, len(p))
    arc = np.stack([radius * np.cos(angle) + 0.25, radius * np.sin(angle)], 1)
    return arc + np.stack([-abs(p[:, 0] + p[:, 1]), p[:, 1] - p[:, 0]], 1) / np.sqrt(2)


def slcp(p: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Draws four points from a 2-D normal, whose mean, scales and correlation are set by `p`."""
    (a, b), correlation = rng.normal(size=(2, len(p), 4)), np.tanh(p[:, 4:])
    draws = np.stack([a, correlation * a + np.sqrt(1 - correlation**2) * b], -1)
    return (p[:, None, :2] + p[:, None, 2:4] ** 2 * draws).reshape(len(p), 8)


class Task(NamedTuple):
    simulate: Callable[[np.ndarray, np.random.Generator], np.ndarray]
    size: int
    bound: float  # The prior is uniform on [-bound, bound] in each parameter.


TASKS = {"two_moons": Task(two_moons, 2, 1.0), "slcp": Task(slcp, 5, 3.0)}


def posterior(task: Task) -> hk_ode.SequentialFlow:
    box = hk_ode.Logit(-task.bound, task.bound)
    # Give the logit of a uniform variable unit variance.
    scale = hk_ode.Standardize(0, np.pi / np.sqrt(3))
    field = hk_ode.ResidualField(width=48, depth=8)  # On a CPU, depth helps more than width.
    cnf = hk_ode.CNF(hk_ode.ODEfunc(field, divergence="exact"), rtol=1e-3, atol=1e-3)
    return hk_ode.SequentialFlow([box, scale, cnf])


def train(task: Task, theta: np.ndarray, x: np.ndarray, seconds: float) -> hk.Params:
    @hk.transform
    def loss() -> jax.Array:
        i = jax.random.choice(hk.next_rng_key(), len(theta), (BATCH,))
        # Squaring puts more of the times near the data, where a narrow posterior takes shape.
        times = jax.random.uniform(hk.next_rng_key(), (1, BATCH)) ** 2
        rows, context = jnp.asarray(theta)[i], jnp.asarray(x)[i]
        flow = posterior(task)
        return flow.matching_loss(rows, context=context, times=times, per_row=True).mean()

    optimizer = optax.contrib.muon(1.0, consistent_rms=0.2)

    @jax.jit
    def some_steps(state: Any, key: jax.Array, rate: float) -> Any:
        def step(state: Any, key: jax.Array) -> Any:
            params, moments = state
            value, gradient = jax.value_and_grad(loss.apply)(params, key)
            changes, moments = optimizer.update(gradient, moments, params)
            return (optax.tree.add_scale(params, rate, changes), moments), value

        return jax.lax.scan(step, state, jax.random.split(key, CHUNK))

    start, params = time.monotonic(), jax.jit(loss.init)(jax.random.key(0))
    state, chunk = (params, optimizer.init(params)), 0
    while (done := (time.monotonic() - start) / seconds) < 1 or chunk == 0:
        rate = RATE * min(1, (chunk + 1) / 10) * max(1 - done, 0)
        state, values = some_steps(state, jax.random.key(chunk := chunk + 1), rate)
        values.block_until_ready()  # Dispatch is asynchronous, so wait before reading the clock.
        if chunk % 100 == 0:
            print(f"step {chunk * CHUNK}: loss {values.mean():.4f}", flush=True)
    return state[0]


def c2st(truth: np.ndarray, samples: np.ndarray) -> float:
    """Returns the accuracy of a classifier that separates samples from true ones. 0.5 is ideal."""
    rows = (np.concatenate([truth, samples]) - truth.mean(0)) / truth.std(0)
    classifier = MLPClassifier([10 * rows.shape[1]] * 2, max_iter=10_000, random_state=1)
    labels, folds = np.arange(len(rows)) < len(truth), KFold(5, shuffle=True, random_state=1)
    return cross_val_score(classifier, rows, labels, cv=folds, n_jobs=-1).mean()


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--task", choices=TASKS, default="two_moons")
    parser.add_argument("--minutes", type=float, default=1, help="training time")
    parser.add_argument(
        "--reference", type=Path, help="an .npz file of `observations` and their true `posteriors`"
    )
    parser.add_argument("--out", type=Path, default="posterior.png", help="the picture to write")
    args = parser.parse_args(argv)
    if not args.minutes > 0 or not args.out.parent.is_dir():
        parser.error("--minutes must be positive, and --out in a folder that exists")
    task, rng = TASKS[args.task], np.random.default_rng(0)
    reference = args.reference and dict(np.load(args.reference))
    if reference and reference["posteriors"].shape[-1] != task.size:
        parser.error(f"{args.reference} is for another task, not {args.task}: set --task")

    theta, new = (rng.uniform(-task.bound, task.bound, (n, task.size)) for n in (SIMULATIONS, 500))
    x, new_x = task.simulate(theta, rng), task.simulate(new, rng)
    low, middle, high = np.quantile(x, [0.16, 0.5, 0.84], axis=0)

    def context(x: np.ndarray) -> np.ndarray:
        """Brings observations to unit scale, and compresses heavy tails."""
        return np.arcsinh(2 * (x - middle) / (high - low))

    params = train(task, theta, context(x), 60 * args.minutes)
    score = hk.transform(lambda theta, c: posterior(task).log_prob(theta, context=c).mean())
    log_prior = -task.size * np.log(2 * task.bound)
    gain = jax.jit(score.apply)(params, None, new, context(new_x)) - log_prior
    print(f"held-out gain over the prior, in nats: {gain:.3f}")

    shape = reference["posteriors"].shape[1:] if reference else (1000, task.size)
    draw = hk.transform(lambda c: posterior(task).sample(shape, context=c))
    observations = reference["observations"] if reference else new_x[:3]
    sample = jax.jit(draw.apply)
    samples = [sample(params, jax.random.key(i), c) for i, c in enumerate(context(observations))]
    if reference:
        scores = list(map(c2st, reference["posteriors"], samples))
        print(f"C2ST {np.round(scores, 3)}, mean {np.mean(scores):.3f}")

    figure = Figure(figsize=(12, 4), layout="constrained")
    for i, ax in enumerate(figure.subplots(1, len(samples), squeeze=False)[0]):
        ax.plot(*samples[i][:2000, :2].T, ".", markersize=2, label="the flow's posterior")
        truth = reference["posteriors"][i, :300] if reference else new[i : i + 1]
        ax.plot(*truth[:, :2].T, "kx", markersize=3 if reference else 10, label="truth")
        ax.set(title=f"observation {i + 1}", xlabel="parameter 1", ylabel="parameter 2")
    figure.legend(*ax.get_legend_handles_labels(), loc="outside upper center", ncols=2)
    figure.savefig(args.out)
    print(f"wrote {args.out}")


if __name__ == "__main__":
    main()
