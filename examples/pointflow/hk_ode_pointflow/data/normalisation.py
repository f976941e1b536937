"""The change of units between a user's shapes and the model."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ..errors import UserError
from .shape import Shape

_FLAT = 1e-6  # an axis this much thinner than the whole has no scale of its own


@dataclass(frozen=True)
class Normalisation:
    """The model sees `(points - mean) / std`, in float64 so that large coordinates survive.

    With `per_shape`, each input cloud is normalised by its own statistics (see `of`). `mean` and
    `std` then describe an average training shape, and are used for generated shapes.
    """

    mean: tuple[float, ...] = (0.0, 0.0, 0.0)
    std: tuple[float, ...] = (1.0, 1.0, 1.0)
    per_shape: bool = False
    per_axis: bool = False

    def of(self, points: np.ndarray) -> "Normalisation":
        """The normalisation to use for one cloud `(n, 3)` and for whatever is decoded from it."""
        if not self.per_shape:
            return self
        return _from_moments(points.mean(0), points.var(0), False, self.per_axis)

    def apply(self, points: np.ndarray) -> np.ndarray:
        return (np.asarray(points, np.float64) - self.mean) / self.std

    def undo(self, points: np.ndarray) -> np.ndarray:
        return np.asarray(points, np.float64) * self.std + self.mean

    @property
    def log_scale(self) -> float:
        """Subtract this from a point's log-density in the model to get it in the data's units."""
        return float(np.log(self.std).sum())


def fit(shapes: Sequence[Shape], per_shape: bool, per_axis: bool) -> Normalisation:
    """Computes a training set's statistics one shape at a time, weighting all shapes equally."""
    rng = np.random.default_rng(0)
    means, variances = np.empty((2, len(shapes), 3))
    for i, shape in enumerate(shapes):
        points = shape.as_cloud(rng)
        means[i], variances[i] = points.mean(0), points.var(0)
        if per_shape and not np.ptp(points, axis=0).any():
            raise UserError(f"{shape.name} is a single point, so it has no scale. Remove it.")
    variance = variances.mean(0) + (0 if per_shape else means.var(0))
    return _from_moments(means.mean(0), variance, per_shape, per_axis)


def _from_moments(
    mean: np.ndarray, variance: np.ndarray, per_shape: bool, per_axis: bool
) -> Normalisation:
    overall = np.sqrt(variance.mean())
    if not overall > 0:
        raise UserError("all points are the same, so they cannot be scaled. Check the data.")
    own = np.sqrt(variance)
    std = np.where(per_axis & (own > _FLAT * overall), own, overall)
    return Normalisation(tuple(mean.tolist()), tuple(std.tolist()), per_shape, per_axis)
