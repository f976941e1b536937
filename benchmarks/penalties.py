"""Shows what the kinetic and Jacobian penalties do to a flow's step count and likelihood.

python benchmarks/penalties.py [--steps 500] [--seeds 2]
"""

import argparse
from typing import Any

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import optax

import hk_ode

WEIGHTS = [(0, 0), (0.1, 0), (0, 0.01), (0.1, 0.01), (0.1, 0.1)]  # (kinetic, Jacobian)
MODES, RADIUS, SPREAD = 6, 2.0, 0.25
ANGLES = 2 * np.pi * np.arange(MODES) / MODES
CENTRES = RADIUS * np.stack([np.cos(ANGLES), np.sin(ANGLES)], axis=1)


def ring(count: int, rng: np.random.Generator) -> np.ndarray:
    return rng.normal(rng.choice(CENTRES, count), SPREAD)


def true_nll(x: np.ndarray) -> float:
    bumps = np.exp(-np.square(x[:, None] - CENTRES).sum(-1) / (2 * SPREAD**2))
    return -np.log(bumps.mean(1) / (2 * np.pi * SPREAD**2)).mean()


@hk.transform
def measure(x: jax.Array) -> dict[str, Any]:
    cnf = hk_ode.CNF(hk_ode.ODEfunc(hk_ode.ODEnet([32, 32]), divergence="exact"))
    penalties = [hk_ode.kinetic_energy, hk_ode.jacobian_norm]
    result: Any = cnf.solve(x, jnp.zeros(len(x)), penalties=penalties)
    # Steps are counted in a solve without the penalties' integrals, as `log_prob` makes it.
    plain = cnf.solve(x, jnp.zeros(len(x))).solution
    return {
        "steps": plain.num_steps,
        "evaluations": plain.num_evals,
        "nll": jnp.mean(result.logp - jax.scipy.stats.norm.logpdf(result.x).sum(1)),
        "kinetic": result.penalties[0].mean(),
        "Jacobian": result.penalties[1].mean(),
    }


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Trains a 2-D flow with and without penalties.")
    parser.add_argument("--steps", type=int, default=500, help="training steps of each flow")
    parser.add_argument("--seeds", type=int, default=2, help="flows to average in each row")
    args = parser.parse_args(argv)
    if min(args.steps, args.seeds) < 1:
        parser.error("--steps and --seeds must be at least 1")
    schedule = optax.cosine_decay_schedule(3e-2, args.steps)
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(schedule))

    def loss(params: hk.Params, x: jax.Array, weights: jax.Array) -> jax.Array:
        got = measure.apply(params, None, x)
        return got["nll"] + weights[0] * got["kinetic"] + weights[1] * got["Jacobian"]

    @jax.jit
    def update(params: hk.Params, moments: Any, x: jax.Array, weights: jax.Array) -> Any:
        changes, moments = optimizer.update(jax.grad(loss)(params, x, weights), moments)
        return optax.apply_updates(params, changes), moments

    held_out = ring(4000, np.random.default_rng([0, 1]))
    init, score = jax.jit(measure.init), jax.jit(measure.apply)

    def train(weights: np.ndarray, seed: int) -> dict[str, Any]:
        params, rng = init(jax.random.key(seed), held_out), np.random.default_rng(seed)
        moments = optimizer.init(params)
        for _ in range(args.steps):
            params, moments = update(params, moments, ring(64, rng), weights)
        return score(params, None, held_out)

    columns = {"steps": 1, "evaluations": 0, "nll": 3, "kinetic": 2, "Jacobian": 1}
    print(f"The true density has a held-out nll of {true_nll(held_out):.3f} nats a point.\n")
    print("| kinetic weight | Jacobian weight |", " | ".join(columns), "|")
    print("|---" * (2 + len(columns)) + "|")
    for weights in WEIGHTS:
        runs = [train(np.array(weights, np.float32), seed) for seed in range(args.seeds)]
        cells = [f"{np.mean([run[k] for run in runs]):.{digits}f}" for k, digits in columns.items()]
        print("|", " | ".join([*map(str, weights), *cells]), "|", flush=True)


if __name__ == "__main__":
    main()
