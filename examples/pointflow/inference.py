"""Using a trained model. Clouds go in and come out as NumPy arrays in the data's own units."""

import contextlib
import logging
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
import scipy  # which loads its slow subpackages only when they are used

import hk_ode

from . import model
from .config import updated
from .cores import usable_cores
from .data.normalisation import Normalisation
from .errors import UserError, check_whole
from .progress import Track, untracked
from .storage.runs import Trained

Clouds = Sequence[np.ndarray]

# Work goes to the device as tiles of one shape's points, so memory does not grow with the input.
# Each tile takes its own steps, and small ones need fewer.
_TILE_POINTS = 256
_BATCH_TILES = 64
_MAX_STEPS = 4096

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Accuracy:
    """How flows are solved, whatever solver and precision the run was trained with."""

    tolerance: float | None = None  # None for 1e-5, or 1e-9 in float64
    float64: bool = False


DEFAULT_ACCURACY = Accuracy()


def generator(seed: int) -> np.random.Generator:
    check_whole(seed=seed)
    if seed < 0:
        raise UserError(f"`seed=` is {seed}, but must be at least 0.")
    return np.random.default_rng(seed)


def normal(rng: np.random.Generator, shape: tuple[int, ...], bound: float | None) -> np.ndarray:
    """Standard normal draws, each conditioned on lying within `bound` if there is one."""
    if bound is None:
        return rng.standard_normal(shape)
    return scipy.stats.truncnorm.rvs(-bound, bound, size=shape, random_state=rng)


def _even_share(count: int, most: int) -> int:
    """The size that divides `count` into the fewest parts of up to `most`, with least padding."""
    parts = -(-count // most)
    return -(-count // parts)


def _map_in_threads(function: Callable, items: Sequence, threads: int) -> Generator:
    """The first call, which compiles, runs alone. Closing this cancels the calls not yet begun."""
    yield function(items[0])
    with ThreadPoolExecutor(threads) as pool:
        yield from pool.map(function, items[1:])


def _check(shape: int, result: np.ndarray, status: int | None) -> None:
    cause = hk_ode.Status.OK if status is None else hk_ode.Status(int(status))
    if cause != hk_ode.Status.OK or not np.isfinite(result).all():
        reason = "NON_FINITE" if cause == hk_ode.Status.OK else cause.name
        raise UserError(
            f"the model failed on shape {shape} (counting from 0): "
            f"{reason.lower().replace('_', ' ')}. Check that the shapes are in the "
            "units of the training data, or try `float64=` or a larger `tolerance=`."
        )


def _pool(net: model.PointFlow, x: jax.Array) -> tuple[jax.Array, None]:
    return net.encode.pool(x), None


def _mean_code(net: model.PointFlow, pooled: jax.Array) -> tuple[jax.Array, None]:
    return net.encode.heads(pooled).mean, None


def _move_codes(net: model.PointFlow, codes: jax.Array, reverse: bool) -> tuple[jax.Array, Any]:
    result = net.latent_flow(codes, reverse=reverse)
    return result.x, result.status


def _log_prob(net: model.PointFlow, x: jax.Array, codes: jax.Array) -> tuple[Any, jax.Array]:
    result = net.point_flow(x, codes, divergence="exact")
    return result.log_prob, result.status


def _decode(net: model.PointFlow, x: jax.Array, codes: jax.Array, frames: int) -> tuple[Any, Any]:
    result = net.point_flow(x, codes, reverse=True, frames=frames)
    return result.x if result.path is None else result.path.swapaxes(1, 2), result.status


@jax.jit(static_argnums=(0, 1, 2))
def _apply(config: Any, use: Callable, options: tuple, params: Any, state: Any, *args: Any) -> Any:
    with jax.default_matmul_precision("highest"):
        return model.apply(config, params, state, lambda net: use(net, *args, *options))


class Inference:
    """Every method either returns finite numbers or raises a UserError."""

    def __init__(
        self, trained: Trained, accuracy: Accuracy = DEFAULT_ACCURACY, track: Track = untracked
    ):
        self._track = track
        self._x64 = accuracy.float64 or bool(jax.config.read("jax_enable_x64"))
        self._dtype = np.float64 if self._x64 else np.float32
        default = 1e-9 if self._x64 else 1e-5
        self.normalisation = trained.normalisation
        solving = {
            "solver": "dopri5",
            "tolerance": default if accuracy.tolerance is None else accuracy.tolerance,
            "max_steps": max(_MAX_STEPS, trained.config.model.max_steps),
            "precision": "highest",
        }
        self.config = updated(trained.config.model, solving)
        with jax.enable_x64(self._x64):
            self._weights = jax.device_put(
                jax.tree.map(lambda x: np.asarray(x, self._dtype), (trained.params, trained.state))
            )

    def encode(self, clouds: Clouds) -> np.ndarray:
        """Each cloud's mean code, from all of its points."""
        normalised = [self.normalisation.of(cloud).apply(cloud) for cloud in clouds]
        pooled = [np.max(tiles, axis=0) for tiles in self._tiled("encoding", _pool, normalised)]
        return self._each_code(_mean_code, np.stack(pooled))

    def log_prob(self, clouds: Clouds, given: Clouds) -> list[np.ndarray]:
        """The exact log-density of each point, under the mean code of its cloud in `given`."""
        units = [self.normalisation.of(cloud) for cloud in given]
        normalised = [unit.apply(cloud) for unit, cloud in zip(units, clouds, strict=True)]
        tiled = self._tiled("scoring", _log_prob, normalised, self.encode(given))
        return [
            np.concatenate(tiles)[: len(cloud)] - unit.log_scale
            for tiles, cloud, unit in zip(tiled, clouds, units, strict=True)
        ]

    def decode(
        self, codes: np.ndarray, noise: Clouds, units: Sequence[Normalisation] = (), frames: int = 0
    ) -> list[np.ndarray]:
        """Moves noise to each code's shape. With `frames`, a point becomes its path (times, 3)."""
        tiled = self._tiled("decoding", _decode, noise, codes, (frames,))
        units = units or [self.normalisation] * len(codes)
        return [
            unit.undo(np.concatenate(tiles)[: len(points)])
            for tiles, points, unit in zip(tiled, noise, units, strict=True)
        ]

    def codes_from(self, noise: np.ndarray) -> np.ndarray:
        """The latent flow, reversed."""
        return self._each_code(_move_codes, noise, (True,))

    @property
    def has_prior(self) -> bool:
        return self.config.latent_flow or not self.config.deterministic

    def new_codes(
        self, count: int, rng: np.random.Generator, truncate: float | None = None
    ) -> np.ndarray:
        if not self.has_prior:
            _log.warning("This auto-encoder has no prior over codes, so new shapes will be poor.")
        return self.codes_from(normal(rng, (count, self.config.code_size), truncate))

    def sample(
        self,
        counts: Sequence[int],
        rng: np.random.Generator,
        truncate: float | None = None,
        truncate_code: float | None = None,
    ) -> list[np.ndarray]:
        """A new shape for each number of points."""
        codes = self.new_codes(len(counts), rng, truncate_code)
        return self.decode(codes, [normal(rng, (n, 3), truncate) for n in counts])

    def reconstruct(
        self,
        clouds: Clouds,
        counts: Sequence[int],
        rng: np.random.Generator,
        truncate: float | None = None,
    ) -> list[np.ndarray]:
        noise = [normal(rng, (n, 3), truncate) for n in counts]
        return self.decode(self.encode(clouds), noise, [self.normalisation.of(c) for c in clouds])

    def interpolate(self, pair: Clouds, frames: int, noise: np.ndarray) -> list[np.ndarray]:
        """Shapes along a straight line in the latent flow's noise, all from the same points."""
        first, last = self._each_code(_move_codes, self.encode(pair), (False,))
        a, b = (self.normalisation.of(cloud) for cloud in pair)
        means, stds = np.linspace(a.mean, b.mean, frames), np.linspace(a.std, b.std, frames)
        units = [Normalisation(tuple(m), tuple(s)) for m, s in zip(means, stds, strict=True)]
        codes = self.codes_from(np.linspace(first, last, frames))
        return self.decode(codes, [noise] * frames, units)

    def trajectories(
        self, shapes: int, points: int, frames: int, rng: np.random.Generator
    ) -> list[np.ndarray]:
        """For each new shape, `(frames, points, 3)`: its points on their way from noise."""
        codes = self.new_codes(shapes, rng)
        paths = self.decode(codes, list(normal(rng, (shapes, points, 3), None)), frames=frames)
        # A path holds that many frames of each CNF in the flow, so with several it is thinned.
        kept = np.linspace(0, paths[0].shape[1] - 1, frames).round().astype(int)
        return [path[:, kept].swapaxes(0, 1) for path in paths]

    def _each_code(self, use: Callable, rows: np.ndarray, options: tuple = ()) -> np.ndarray:
        results = self._batched("codes", use, options, range(len(rows)), lambda i: [rows[i]])
        return np.stack(list(results))

    def _tiled(
        self, label: str, use: Callable, clouds: Clouds, codes: Any = None, options: tuple = ()
    ) -> list[list[np.ndarray]]:
        """The results for each cloud's tiles, of which the last is filled with repeated points."""
        size = _even_share(max(map(len, clouds)), _TILE_POINTS)
        tiles = [(i, at) for i, cloud in enumerate(clouds) for at in range(0, len(cloud), size)]

        def arguments(tile: int) -> list[np.ndarray]:
            i, at = tiles[tile]
            points = np.resize(clouds[i][at : at + size], (size, 3))
            return [points] if codes is None else [points, codes[i]]

        owners = [i for i, _ in tiles]
        results: list[list[np.ndarray]] = [[] for _ in clouds]
        # XLA solves a batch on about one core of a CPU. Single tiles cost no more, can use every
        # core, and need only one compiled program for any number of shapes.
        on_cpu = jax.default_backend() == "cpu"
        batched = self._batched(label, use, options, owners, arguments, singly=on_cpu)
        for i, result in zip(owners, batched, strict=True):
            results[i].append(result)
        return results

    def _batched(
        self,
        label: str,
        use: Callable,
        options: tuple,
        owners: Sequence[int],
        arguments: Callable,
        *,
        singly: bool = False,
    ) -> Iterator[np.ndarray]:
        """`use` on `arguments(k)` for each k, where `owners[k]` is the shape that k belongs to."""
        size = 1 if singly else _even_share(len(owners), _BATCH_TILES)
        starts = range(0, len(owners), size)
        device = jax.config.values["jax_default_device"]  # other threads do not inherit it

        def compute(start: int) -> Any:
            batch = [arguments(min(k, len(owners) - 1)) for k in range(start, start + size)]
            args = [np.stack(column, dtype=self._dtype) for column in zip(*batch, strict=True)]
            with jax.enable_x64(self._x64), jax.default_device(device):
                return jax.device_get(_apply(self.config, use, options, *self._weights, *args))

        threads = min(usable_cores(), _BATCH_TILES) if singly else 1
        with contextlib.closing(_map_in_threads(compute, starts, threads)) as computed:
            tracked = self._track(computed, label, len(starts))
            for start, (results, status) in zip(starts, tracked, strict=True):
                for lane, owner in enumerate(owners[start : start + size]):
                    _check(owner, results[lane], None if status is None else status[lane])
                    yield results[lane]
