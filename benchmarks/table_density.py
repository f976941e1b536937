"""Measures `Density` with its defaults: on a table of yours, or on tables with known densities.

python benchmarks/table_density.py diamonds.npz [--minutes 3] [--positive] [--split val]
python benchmarks/table_density.py [--steps 2000] [--only NAME ...]

The file holds the arrays `train`, `val`, `test` and `rest`, each of shape (rows, columns).
"""

import argparse
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from scipy import special, stats
from sklearn.mixture import GaussianMixture

import hk_ode

Draw = tuple[np.ndarray, np.ndarray | None, np.ndarray]  # Rows, context and true log-density.


def two_modes(count: int, rng: np.random.Generator) -> Draw:
    x = rng.normal(rng.choice([-2, 2], count), 0.5)
    return x[:, None], None, np.logaddexp(*stats.norm.logpdf(x, [[-2], [2]], 0.5)) - np.log(2)


def normal(count: int, rng: np.random.Generator) -> Draw:
    truth = stats.multivariate_normal(cov=0.5 + 0.5 * np.eye(10))
    x = truth.rvs(count, rng)
    return x, None, truth.logpdf(x)


def heavy_tails(count: int, rng: np.random.Generator) -> Draw:
    truth = stats.multivariate_t(shape=0.5 + 0.5 * np.eye(5), df=2)
    x = truth.rvs(count, rng)
    return x, None, truth.logpdf(x)


def bananas(pairs: int) -> Callable[[int, np.random.Generator], Draw]:
    def draw(count: int, rng: np.random.Generator) -> Draw:
        z = rng.normal(size=(2, count, pairs))
        x = np.hstack([z[0], z[0] ** 2 + 0.5 * z[1]])
        return x, None, stats.norm.logpdf(z).sum((0, 2)) + pairs * np.log(2)

    return draw


def conditional(count: int, rng: np.random.Generator) -> Draw:
    context = rng.normal(size=(count, 3))
    truth = stats.norm(np.sin(2 * context[:, :2]), 0.2 * np.exp(context[:, 2:] / 2))
    x = truth.rvs(random_state=rng)
    return x, context, truth.logpdf(x).sum(1)


KNOWN = {
    "two_modes": (two_modes, 500),
    "normal": (normal, 500),
    "few_bananas": (bananas(2), 500),
    "heavy_tails": (heavy_tails, 5000),
    "conditional": (conditional, 5000),
    "many_bananas": (bananas(50), 50_000),
}


def normal_fit(x: np.ndarray, context: Any, new: np.ndarray, new_context: Any) -> np.ndarray:
    """The log-density of new rows under a normal whose mean is linear in the context."""
    design, new_design = (
        np.ones((len(rows), 1)) if c is None else np.c_[np.ones(len(rows)), c]
        for rows, c in ((x, context), (new, new_context))
    )
    slopes = np.linalg.lstsq(design, x)[0]
    residuals = stats.multivariate_normal(cov=np.cov((x - design @ slopes).T))
    return residuals.logpdf(new - new_design @ slopes)


def measure_known(names: list[str], budget: dict[str, Any]) -> None:
    print("| table | rows | columns | nats lost by `Density` | by a normal fit | seconds |")
    print("|---|--:|--:|--:|--:|--:|")
    for name in names:
        (draw, rows), rng = KNOWN[name], np.random.default_rng(0)
        x, context, _ = draw(rows, rng)
        new, new_context, exact = draw(min(5000, 20_000 // x.shape[1]), rng)
        start = time.monotonic()
        model = hk_ode.Density().fit(x, context, **budget)
        seconds = time.monotonic() - start
        lost = np.mean(exact - model.log_prob(new, context=new_context))
        plain = np.mean(exact - normal_fit(x, context, new, new_context))
        print(f"| {name} | {rows:,} | {x.shape[1]} | {lost:.3f} | {plain:.3f} | {seconds:.0f} |")


def log_normaliser(model: hk_ode.Density, count: int = 5000) -> tuple[float, float]:
    """Estimates the log of the density's integral, which should be 0, and its standard error.

    The model's own samples get importance weights towards a Gaussian mixture, and the mixture's
    samples towards the model. The weights are those of bridge sampling (Meng and Wong 1996), which
    are bounded, so no few of them carry the mean.
    """
    own, others = np.split(model.sample(5 * count), [count])
    mixture = GaussianMixture(16, random_state=0).fit(others)
    foreign = mixture.sample(count)[0]
    weights = [
        special.expit(sign * (model.log_prob(x) - mixture.score_samples(x)))
        for sign, x in ((1, foreign), (-1, own))
    ]
    error = np.hypot(*(stats.sem(w) / w.mean() for w in weights))
    return np.log(weights[0].mean() / weights[1].mean()), error


def measure_file(path: Path, positive: bool, split: str, budget: dict[str, Any]) -> None:
    data = np.load(path)
    train, rest = data["train"], data["rest"]
    bounds = dict.fromkeys(range(train.shape[1]), (0, None)) if positive else None
    start = time.monotonic()
    model = hk_ode.Density(bounds).fit(train, **budget)
    print(f"fit: {time.monotonic() - start:.1f} s")
    scores = model.log_prob(data[split])
    print(f"mean log-density of {split}: {scores.mean():.3f} +- {stats.sem(scores):.3f}")
    start = time.monotonic()
    model.log_prob(train[:2000])
    print(f"2,000 rows scored in {time.monotonic() - start:.2f} s")
    print(f"finite in rest: {np.isfinite(model.log_prob(rest)).sum():,} of {len(rest):,}")
    print("log Z: {:.3f} +- {:.3f}".format(*log_normaliser(model)))


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("file", nargs="?", type=Path, help="an .npz file of a table's splits")
    parser.add_argument("--minutes", type=float, help="for each fit")
    parser.add_argument("--steps", type=int, help="for each fit")
    parser.add_argument("--positive", action="store_true", help="bound every column below by 0")
    parser.add_argument("--split", choices=["val", "test"], default="test", help="to score")
    parser.add_argument("--only", nargs="+", choices=KNOWN, default=list(KNOWN), help="tables")
    args = parser.parse_args(argv)
    budget = {"minutes": args.minutes, "steps": args.steps}
    if args.file:
        measure_file(args.file, args.positive, args.split, budget)
    else:
        measure_known(args.only, budget)


if __name__ == "__main__":
    main()
