"""`Model`, the Python interface to a trained PointFlow."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from .data import POINTS, shapes_from_arrays
from .errors import UserError, check_positive, check_whole
from .inference import MAX_MISFIT, Drawing, Encoded, Inference, generator, remake


class Model:
    """A trained PointFlow, from `train` or `load`.

    Clouds are in the units of the training data. Pass them as an array `(shapes, points, 3)`, or as
    a list of arrays `(points, 3)` of any sizes. Bad input or a failed solve raises `UserError`.

    The methods that produce shapes return an array `(shapes, points, 3)`, and share these
    arguments:

    - `truncate`: Truncate the points' noise at this many standard deviations, for fewer outliers.
    - `steps`: Decode with this many Euler steps, such as 16, instead of an adaptive solve.
    - `mesh`: Return a list with one closed `trimesh.Trimesh` per shape.
    """

    def __init__(self, inference: Inference):
        self._inference = inference

    @property
    def categories(self) -> tuple[str, ...]:
        """The category names of a conditional model. Empty for any other model."""
        return self._inference.categories

    def sample(
        self,
        shapes: int = 8,
        points: int = POINTS,
        *,
        seed: int = 0,
        truncate: float | None = None,
        truncate_code: float | None = None,
        category: str | None = None,
        steps: int | None = None,
        mesh: bool = False,
    ) -> Any:
        """Generates new shapes.

        Args:
          truncate_code: Truncate the latent codes' noise at this many standard deviations, for more
            typical shapes.
          category: The category to generate, one of `categories`. Default: any.
        """
        check_whole(shapes=shapes)
        check_positive(shapes=shapes, truncate_code=truncate_code)
        how, rng = Drawing(points, truncate, steps, mesh), generator(seed)
        codes = self._inference.new_codes([category] * shapes, rng, truncate_code)
        return self._draw(Encoded(codes), how, rng)

    def encode(self, clouds: Iterable[ArrayLike], *, fit: int = 0, seed: int = 0) -> np.ndarray:
        """Returns each cloud's latent code (the encoder's mean), as an array `(shapes, code)`.

        The encoder sees all points of a cloud except outliers.

        Args:
          fit: Refine each code with this many gradient steps on the model's loss, such as 150.
        """
        return self._inference.encode(self._checked(clouds), fit, generator(seed)).codes

    def decode(
        self,
        codes: ArrayLike,
        points: int = POINTS,
        *,
        seed: int = 0,
        truncate: float | None = None,
        steps: int | None = None,
        mesh: bool = False,
    ) -> Any:
        """Decodes latent codes `(shapes, code)` to shapes.

        If the run normalised each shape individually, a code holds no position or size. The decoded
        shape then has the position and size of an average training shape.
        """
        how = Drawing(points, truncate, steps, mesh)
        codes = _checked_codes(codes, self._inference.config.code_size)
        return self._draw(Encoded(codes), how, generator(seed))

    def reconstruct(
        self,
        clouds: Iterable[ArrayLike],
        points: int = POINTS,
        *,
        fit: int = 0,
        seed: int = 0,
        truncate: float | None = None,
        steps: int | None = None,
        mesh: bool = False,
        max_misfit: float = MAX_MISFIT,
    ) -> Any:
        """Encodes and decodes clouds, keeping each shape's position and size.

        Each cloud's distance to its result is logged.

        Args:
          fit: As in `encode`.
          max_misfit: Reject a cloud whose distance to its result is more than this multiple of the
            distance for a perfect fit. `math.inf` accepts every cloud.
        """
        how, shapes = Drawing(points, truncate, steps, mesh), shapes_from_arrays("clouds", clouds)
        _, results = remake(self._inference, shapes, how, seed, max_misfit, fit=fit)
        return results if mesh else np.stack(results)

    def complete(
        self,
        clouds: Iterable[ArrayLike],
        points: int = POINTS,
        *,
        seed: int = 0,
        truncate: float | None = None,
        steps: int | None = None,
        mesh: bool = False,
        max_misfit: float = MAX_MISFIT,
    ) -> Any:
        """Completes partial scans to whole shapes.

        Each scan must be positioned as its whole shape would be in the training data.

        Args:
          max_misfit: As in `reconstruct`.
        """
        how, shapes = Drawing(points, truncate, steps, mesh), shapes_from_arrays("clouds", clouds)
        _, results = remake(self._inference, shapes, how, seed, max_misfit, partial=True)
        return results if mesh else np.stack(results)

    def interpolate(
        self,
        first: ArrayLike,
        last: ArrayLike,
        frames: int = 8,
        points: int = POINTS,
        *,
        seed: int = 0,
        steps: int | None = None,
        mesh: bool = False,
    ) -> Any:
        """Returns `frames` shapes that interpolate between two clouds, including both ends."""
        check_whole(frames=frames)
        check_positive(frames=frames)
        how = Drawing(points, None, steps, mesh)
        path = self._inference.interpolate(self._checked([first, last]), frames)
        return self._draw(path, how, generator(seed), same_noise=True)

    def log_prob(self, clouds: Iterable[ArrayLike]) -> np.ndarray | list[np.ndarray]:
        """Returns the exact log-density of each point, given its cloud's mean latent code.

        An array gives an array `(shapes, points)`, and a list gives a list of arrays `(points,)`.
        """
        checked = self._checked(clouds, lenient=True)
        scores = self._inference.log_prob(checked, self._inference.encode(checked))
        return np.stack(scores) if getattr(clouds, "ndim", None) == 3 else scores

    def _checked(self, clouds: Iterable[ArrayLike], **options: bool) -> list[np.ndarray]:
        shapes = shapes_from_arrays("clouds", clouds)
        return self._inference.clouds_of(shapes, generator(0), **options)

    def _draw(
        self, shapes: Encoded, how: Drawing, rng: np.random.Generator, **options: bool
    ) -> Any:
        drawn = self._inference.draw(shapes, how, rng, **options)
        return drawn if how.mesh else np.stack(drawn)


def _checked_codes(codes: ArrayLike, size: int) -> np.ndarray:
    expected = f"`codes=` must be numbers of shape (shapes, {size})"
    try:
        array = np.asarray(codes)
    except ValueError as error:
        raise UserError(f"{expected}, but its rows differ.") from error
    if array.shape[1:] != (size,) or array.size == 0 or array.dtype.kind not in "fiu":
        raise UserError(f"{expected}, not {array.dtype} {array.shape}.")
    if len(bad := np.flatnonzero(~np.isfinite(array).all(axis=1))):
        raise UserError(f"codes[{bad[0]}] holds NaN or infinity.")
    return array
