"""Training batches. Each is a pure function of the seed and the step, on any number of hosts."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import scipy  # which loads its slow subpackages only when they are used

from ..config import Config
from ..data import Shape
from ..data.normalisation import Normalisation


class Batch(NamedTuple):
    clouds: Any  # (shapes, points, 3) float32, normalised
    keys: Any  # (shapes, 2) uint32: each shape's random key for the loss


def batch(
    shapes: Sequence[Shape],
    normalisation: Normalisation,
    config: Config,
    step: int,
    rows: range | None = None,
) -> Batch:
    """Returns the given rows of a step's batch, or all. Batches follow shuffled epochs."""
    options, size = config.training, config.training.batch_size
    targets = options.target_points if config.objective == "matching" else 0
    points = max(options.points, options.encoder_points, targets)
    clouds, keys = [], []
    for row in rows or range(size):
        epoch, place = divmod(step * size + row, len(shapes))
        shape = shapes[_order(config.seed, epoch, len(shapes))[place]]
        rng = np.random.default_rng([config.seed, epoch, place, 1])
        clouds.append(draw(shape, points, normalisation, config, rng))
        keys.append(rng.integers(2**32, size=2, dtype=np.uint32))
    return Batch(np.array(clouds), np.array(keys))


def draw(
    shape: Shape, points: int, units: Normalisation, config: Config, rng: np.random.Generator
) -> np.ndarray:
    """Samples a shape's points for training: rotated if the run rotates, and normalised."""
    cloud = shape.sample(points, rng)
    if units.per_shape:
        units = units.of(shape.as_cloud(rng))
    if config.dataset.rotate != "none":
        angle = rng.uniform(0, 2 * np.pi)
        turn = scipy.spatial.transform.Rotation.from_euler(config.dataset.rotate, angle)
        cloud = turn.apply(cloud - units.mean) + units.mean
    return units.apply(cloud).astype(np.float32)


@functools.lru_cache(maxsize=2)
def _order(seed: int, epoch: int, count: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(count)
