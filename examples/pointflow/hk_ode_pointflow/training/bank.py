"""The closing stage's training data: clouds sampled from the training shapes, and their codes."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np

from ..config import Config
from ..data import POINTS, Shape
from ..data.normalisation import Normalisation
from ..model import Weights, apply
from . import batches, losses

_CLOUDS = 4096  # clouds to sample, at most `_DRAWS` per shape
_DRAWS = 8
_ENCODED_AT_ONCE = 8
_PRIOR_BATCH, _COMPLETER_BATCH = 256, 48
_PART_POINTS = 384
_UNLABELLED = 0.2  # the fraction of codes that a conditional prior learns without their category


class Bank(NamedTuple):
    clouds: np.ndarray  # (clouds, points, 3), normalised
    stretched: np.ndarray  # (clouds,): marks the augmented clouds, which the prior must not learn
    labels: np.ndarray  # (clouds, categories), one-hot

    def coded(self, config: Config, weights: Weights) -> "Coded":
        starts = range(0, len(self.clouds), _ENCODED_AT_ONCE)
        groups = (self.clouds.take(range(i, i + _ENCODED_AT_ONCE), 0, mode="wrap") for i in starts)
        weights = jax.device_put(weights)
        codes = np.concatenate([_encode(config, weights, group) for group in groups])
        return Coded(self, codes[: len(self.clouds)])


class Coded(NamedTuple):
    bank: Bank
    codes: np.ndarray

    @property
    def unstretched(self) -> np.ndarray:
        return self.codes[~self.bank.stretched]

    def for_prior(self, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """A batch of codes, their labels, and keys."""
        rows = rng.choice(np.flatnonzero(~self.bank.stretched), _PRIOR_BATCH)
        labels = self.bank.labels[rows] * (rng.random((len(rows), 1)) > _UNLABELLED)
        return self.codes[rows], labels, rng.integers(2**32, size=(len(rows), 2), dtype=np.uint32)

    def for_completer(self, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """A batch of clouds, each cut by a random plane, and the codes of the uncut clouds."""
        rows = rng.integers(len(self.codes), size=_COMPLETER_BATCH)
        parts = np.empty((len(rows), _PART_POINTS, 3), np.float32)
        for part, row in zip(parts, rows, strict=True):
            # Cubing biases a direction towards the axes, along which people and scanners often cut.
            direction = rng.standard_normal(3, np.float32) ** rng.choice([1, 3]).item()
            fraction = rng.triangular(0.25, 0.5, 0.7) if rng.random() < 0.9 else rng.uniform(0.7, 1)
            heights = self.bank.clouds[row] @ direction
            count = int(fraction * POINTS)
            kept = np.flatnonzero(heights <= np.partition(heights, count)[count])
            start = rng.integers(len(kept))
            part[:] = self.bank.clouds[row].take(np.roll(kept, start)[:_PART_POINTS], axis=0)
        return parts, self.codes[rows]


def make_bank(
    shapes: Sequence[Shape], labels: np.ndarray, units: Normalisation, config: Config
) -> Bank:
    """Samples every shape once unchanged. Further samples are stretched if training's were."""
    rng = np.random.default_rng([config.seed, 2])
    draws = int(np.clip(_CLOUDS // len(shapes), 1, _DRAWS))
    clouds = np.stack([batches.draw(s, POINTS, units, config, rng) for s in [*shapes] * draws])
    spread = config.training.stretch if config.objective == "matching" else 0.0
    stretched = (np.arange(len(clouds)) >= len(shapes)) & (spread > 0)
    scales, shifts = rng.standard_normal((2, stretched.sum(), 1, 3), np.float32)
    clouds[stretched] = losses.stretched(clouds[stretched], scales, shifts, spread)
    return Bank(clouds, stretched, np.tile(labels, (draws, 1)).astype(np.float32))


@jax.jit(static_argnums=0)
def _encode(config: Config, weights: Weights, clouds: jax.Array) -> jax.Array:
    return apply(config.model, *weights, lambda net: net.encode(clouds).mean)
