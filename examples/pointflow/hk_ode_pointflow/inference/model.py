"""The operations of a trained model."""

import logging
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from ..cores import in_threads
from ..data import Shape, screening
from ..data.categories import find_category
from ..data.normalisation import Normalisation
from ..errors import UserError, check_whole
from ..model import PointFlow, Weights
from ..progress import Track, untracked
from ..storage.runs import Trained
from . import fitting, surfaces
from .drawing import Drawing, normal
from .runner import Accuracy, Clouds, Runner

_DEFAULT_ACCURACY = Accuracy()
_WHEN_CLOSED = "Train the run to its end, and use its last or best checkpoint."

_log = logging.getLogger(__name__)


class Encoded(NamedTuple):
    """Latent codes, with each shape's normalisation. The default is the training set's."""

    codes: np.ndarray
    units: Sequence[Normalisation] = ()


def _pool(net: PointFlow, x: jax.Array, encoder: str) -> tuple[jax.Array, None]:
    return getattr(net, encoder).pool(x), None


def _mean_code(net: PointFlow, pooled: jax.Array, encoder: str) -> tuple[jax.Array, None]:
    return getattr(net, encoder).heads(pooled).mean, None


def _move_codes(
    net: PointFlow, codes: jax.Array, labels: jax.Array, flow: str, reverse: bool
) -> tuple[jax.Array, Any]:
    result = getattr(net, flow)(codes, labels if labels.size else None, reverse=reverse)
    return result.x, result.status


def _log_prob(net: PointFlow, x: jax.Array, codes: jax.Array) -> tuple[Any, jax.Array]:
    result = net.point_flow(x, codes, divergence="exact")
    return result.log_prob, result.status


def _decode(net: PointFlow, x: jax.Array, codes: jax.Array, frames: int, steps: int) -> Any:
    result = net.point_flow(x, codes, reverse=True, frames=frames, steps=steps)
    return result.x if result.path is None else result.path.swapaxes(1, 2), result.status


class Inference:
    """Every method either returns finite numbers or raises a UserError."""

    def __init__(
        self, trained: Trained, accuracy: Accuracy = _DEFAULT_ACCURACY, track: Track = untracked
    ):
        weights = Weights(trained.params, trained.state) | (trained.closing or Weights({}, {}))
        self.trained, self._track = trained, track
        self._run = Runner(trained.config.model, weights, accuracy, track)
        self.config, self.normalisation = self._run.config, trained.normalisation
        self.categories, self.float64 = trained.categories, self._run.float64
        self._prior = "prior" if trained.closing and self.config.latent_flow else "latent_flow"

    def clouds_of(
        self,
        shapes: Sequence[Shape],
        rng: np.random.Generator,
        *,
        partial: bool = False,
        lenient: bool = False,
    ) -> list[np.ndarray]:
        """Returns the shapes as clouds. Rejects a shape with other units or position than the data.

        `lenient` warns instead, for a caller that may want the likelihood of such points.
        """
        clouds = [shape.as_cloud(rng) for shape in shapes]
        for shape, cloud in zip(shapes, clouds, strict=True):
            try:
                screening.check_like_training(
                    shape.name, cloud, self.trained.extent, self.normalisation, partial
                )
            except UserError as error:
                if not lenient:
                    raise
                _log.warning(str(error))
        return clouds

    def encode(
        self, clouds: Clouds, fit: int = 0, rng: np.random.Generator | None = None
    ) -> Encoded:
        """Returns each cloud's mean code, refined by `fit` gradient steps on the model's loss."""
        check_whole(fit=fit)
        if fit < 0:
            raise UserError(f"`fit=` is {fit}, but must be at least 0.")
        config = self.trained.config
        if fit and config.has_biased_gradient and not config.training.biased_gradient:
            raise UserError(
                "`fit=` follows the gradient of the likelihood, which is biased with relu. Leave "
                "it out, or train a new run from this one with `init=` and "
                "`training.biased_gradient=`."
            )
        seen, units = self._normalised(clouds)
        codes = self._codes("encode", seen)
        if fit:
            assert rng is not None
            points = [fitting.points_of(cloud, rng) for cloud in seen]
            seeds = rng.integers(2**24, size=len(codes))  # which a float32 holds exactly
            options = (config, fit)
            codes = self._run.each_row(
                "fitting", fitting.fit, codes, points, seeds, options=options
            )
        return Encoded(codes, units)

    def complete(self, clouds: Clouds) -> Encoded:
        """Predicts the whole shape's code from each partial cloud."""
        if self.normalisation.per_shape:
            raise UserError(
                "this run scales and centres each shape by itself, which is impossible for a "
                "partial scan. Completion needs aligned shapes, and a run without "
                "`dataset.per_shape=`."
            )
        self._require_closing("completion")
        return Encoded(self._codes("completer", self._normalised(clouds)[0]))

    def new_codes(
        self,
        categories: Sequence[str | None],
        rng: np.random.Generator,
        truncate: float | None = None,
    ) -> np.ndarray:
        """Samples a code from the prior for each entry of `categories`, where None means any."""
        if not self.has_prior:
            _log.warning("This auto-encoder has no prior over codes, so new shapes will be poor.")
        elif self.trained.config.training.closing and not self.trained.closing:
            _log.warning(
                "The final prior has not been fitted for the checkpoint of step "
                f"{self.trained.step}, so generated shapes will be of lower quality. {_WHEN_CLOSED}"
            )
        noise = normal(rng, (len(categories), self.config.code_size), truncate)
        return self.codes_from(noise, categories)

    def codes_from(self, noise: np.ndarray, categories: Sequence[str | None] = ()) -> np.ndarray:
        """Maps noise to codes with the prior's flow, in reverse."""
        return self._move(noise, categories, reverse=True)

    @property
    def has_prior(self) -> bool:
        return self.config.latent_flow or not self.config.deterministic

    def interpolate(self, pair: Clouds, frames: int) -> Encoded:
        """Interpolates linearly between two shapes in the prior's noise space."""
        codes, (a, b) = self.encode(pair)
        first, last = self._move(codes, (), reverse=False)
        means, stds = np.linspace(a.mean, b.mean, frames), np.linspace(a.std, b.std, frames)
        units = [Normalisation(tuple(m), tuple(s)) for m, s in zip(means, stds, strict=True)]
        return Encoded(self.codes_from(np.linspace(first, last, frames)), units)

    def log_prob(self, clouds: Clouds, given: Encoded) -> list[np.ndarray]:
        """The exact log-density of each point, under its cloud's shape in `given`."""
        codes, units = given
        normalised = [unit.apply(cloud) for unit, cloud in zip(units, clouds, strict=True)]
        tiled = self._run.each_tile("scoring", _log_prob, normalised, codes)
        return [
            np.concatenate(tiles)[: len(cloud)] - unit.log_scale
            for tiles, cloud, unit in zip(tiled, clouds, units, strict=True)
        ]

    def decode(
        self, shapes: Encoded, noise: Clouds, *, frames: int = 0, steps: int | None = None
    ) -> list[np.ndarray]:
        """Maps noise to each shape's points. With `frames`, each point is a path (times, 3)."""
        if steps and steps % (blocks := self.config.point_blocks):
            raise UserError(
                f"this model has {blocks} CNFs, so `steps=` must be a multiple of that."
            )
        options = (frames, steps or 0)
        tiled = self._run.each_tile("decoding", _decode, noise, shapes.codes, options)
        units = shapes.units or [self.normalisation] * len(noise)
        return [
            unit.undo(np.concatenate(tiles)[: len(points)])
            for tiles, points, unit in zip(tiled, noise, units, strict=True)
        ]

    def draw(
        self, shapes: Encoded, how: Drawing, rng: np.random.Generator, *, same_noise: bool = False
    ) -> list[Any]:
        """A cloud for each shape, or with `how.mesh` a `trimesh.Trimesh`."""
        points, steps, count = how.points, how.steps, len(shapes.codes)
        if how.mesh:
            points, same_noise = max(points, surfaces.POINTS), True
            if self.trained.config.objective == "matching":  # whose paths are nearly straight
                steps = steps or surfaces.STEPS
        noise = [normal(rng, (points, 3), how.truncate) for _ in range(1 if same_noise else count)]
        clouds = self.decode(shapes, noise * (count // len(noise)), steps=steps)
        if how.mesh:
            return list(self._track(in_threads(surfaces.surface_of, clouds), "surfaces", count))
        return clouds

    def trajectories(
        self, shapes: int, points: int, frames: int, rng: np.random.Generator
    ) -> list[np.ndarray]:
        """Returns each new shape's trajectory from noise, `(frames, points, 3)`."""
        new = Encoded(self.new_codes([None] * shapes, rng))
        paths = self.decode(new, list(normal(rng, (shapes, points, 3), None)), frames=frames)
        # A path has `frames` states per CNF, so with several CNFs it is subsampled.
        kept = np.linspace(0, paths[0].shape[1] - 1, frames).round().astype(int)
        return [path[:, kept].swapaxes(0, 1) for path in paths]

    def _normalised(self, clouds: Clouds) -> tuple[list[np.ndarray], list[Normalisation]]:
        """Returns each cloud as an encoder sees it, and the normalisation that was applied."""
        kept = list(in_threads(screening.without_strays, clouds))
        units = [self.normalisation.of(cloud) for cloud in kept]
        return [unit.apply(cloud) for unit, cloud in zip(units, kept, strict=True)], units

    def _codes(self, encoder: str, clouds: Clouds) -> np.ndarray:
        tiled = self._run.each_tile("encoding", _pool, clouds, options=(encoder,))
        pooled = [np.max(tiles, axis=0) for tiles in tiled]
        return self._run.each_row("codes", _mean_code, pooled, options=(encoder,))

    def _move(
        self, rows: np.ndarray, categories: Sequence[str | None], reverse: bool
    ) -> np.ndarray:
        labels = np.zeros((len(rows), len(self.categories) if self._prior == "prior" else 0))
        for row, category in enumerate(categories):
            if category is not None:
                index = find_category(category, self.categories)
                self._require_closing("the prior over categories")
                labels[row, index] = 1
        options = (self._prior, reverse)
        return self._run.each_row("codes", _move_codes, rows, labels, options=options)

    def _require_closing(self, what: str) -> None:
        if self.trained.closing:
            return
        raise UserError(
            f"{what} is learnt in the last part of training, the closing stage, "
            + (
                f"which has not finished for the checkpoint of step {self.trained.step}. "
                f"{_WHEN_CLOSED}"
                if self.trained.config.training.closing
                else "but this run has no such stage. To add one, train a new run for a few "
                "`minutes=`, with this run as `init=` and with `training.closing=0.5`."
            )
        )
