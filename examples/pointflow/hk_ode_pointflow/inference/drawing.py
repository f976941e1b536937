"""Samples the noise from which shapes are decoded, and holds the options for decoding."""

from dataclasses import dataclass

import numpy as np
import scipy  # which loads its slow subpackages only when they are used

from ..data import POINTS
from ..errors import UserError, check_positive, check_whole, require


@dataclass(frozen=True)
class Drawing:
    """Options for decoding a latent code to a cloud or a mesh."""

    points: int = POINTS
    truncate: float | None = None  # a bound on the points' noise, in standard deviations
    steps: int | None = None  # Euler steps, instead of an adaptive solve
    mesh: bool = False

    def __post_init__(self) -> None:
        check_whole(points=self.points, steps=1 if self.steps is None else self.steps)
        check_positive(points=self.points, truncate=self.truncate, steps=self.steps)
        if self.mesh:
            require("skimage", "pointflow")


def generator(seed: int) -> np.random.Generator:
    check_whole(seed=seed)
    if seed < 0:
        raise UserError(f"`seed=` is {seed}, but must be at least 0.")
    return np.random.default_rng(seed)


def normal(rng: np.random.Generator, shape: tuple[int, ...], bound: float | None) -> np.ndarray:
    """Samples a standard normal, truncated to [-bound, bound] if `bound` is given."""
    if bound is None:
        return rng.standard_normal(shape)
    return scipy.stats.truncnorm.rvs(-bound, bound, size=shape, random_state=rng)
