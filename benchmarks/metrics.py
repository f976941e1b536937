"""Times the Chamfer metrics against the dense distance-matrix method, and checks that they agree.

python benchmarks/metrics.py [--data DIR] [--shapes 100] [--points 2048] [--emd]
"""

import argparse
import itertools
import time
from collections.abc import Callable
from pathlib import Path

import jax
import numpy as np

from hk_ode_pointflow import metrics
from hk_ode_pointflow.data import load_split


@jax.jit
def dense_chamfer(a: jax.Array, b: jax.Array) -> jax.Array:
    # In float32 and axis by axis: on a CPU this beats a matrix product, in XLA or in NumPy.
    x, y, z = ((a[:, None, axis] - b[:, axis]) ** 2 for axis in range(3))
    squares = x + y + z
    return squares.min(axis=0).mean() + squares.min(axis=1).mean()


def dense_metrics(samples: list[np.ndarray], references: list[np.ndarray]) -> dict[str, float]:
    """Takes every distance between the points of every pair of clouds, each pair once."""
    clouds = [jax.device_put(cloud.astype(np.float32)) for cloud in samples + references]
    pairs = list(itertools.combinations(range(len(clouds)), 2))
    values = [dense_chamfer(clouds[i], clouds[j]) for i, j in pairs]
    matrix = np.full((len(clouds), len(clouds)), np.inf)
    for (i, j), value in zip(pairs, values, strict=True):
        matrix[i, j] = matrix[j, i] = value
    across = matrix[: len(samples), len(samples) :]
    is_sample = np.arange(len(clouds)) < len(samples)
    return {
        "mmd_cd": float(across.min(axis=0).mean()),
        "cov_cd": len(set(across.argmin(axis=1))) / len(references),
        "nna_cd": float(np.mean(is_sample[matrix.argmin(axis=1)] == is_sample)),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="a data set; default: the synthetic shapes")
    parser.add_argument("--shapes", type=int, default=100, help="clouds on each side")
    parser.add_argument("--points", type=int, default=2048)
    parser.add_argument("--emd", action="store_true", help="time the EMD metrics instead")
    args = parser.parse_args()

    shapes, rng = load_split(args.data, "train"), np.random.default_rng(0)
    chosen = rng.choice(len(shapes), 2 * args.shapes, replace=False)
    clouds = [shapes[i].sample(args.points, rng) for i in chosen]

    def timed(method: Callable[..., dict[str, float]]) -> tuple[float, dict[str, float]]:
        start = time.perf_counter()
        figures = method(clouds[: args.shapes], clouds[args.shapes :])
        seconds = time.perf_counter() - start
        print(f"{method.__name__:16}{seconds:7.1f} s  {figures}")
        return seconds, figures

    if args.emd:
        timed(metrics.emd_metrics)
        return
    (fast, ours), (slow, dense) = timed(metrics.chamfer_metrics), timed(dense_metrics)
    print(f"share of the dense time: {fast / slow:.3f}")
    for key, value in dense.items():
        np.testing.assert_allclose(ours[key], value, rtol=1e-4, err_msg=key)


if __name__ == "__main__":
    main()
