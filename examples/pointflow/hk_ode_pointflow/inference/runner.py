"""Runs a function of the model over any amount of input, in bounded memory."""

import contextlib
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

import hk_ode

from .. import model
from ..config import ModelConfig, updated
from ..cores import in_threads, usable_cores
from ..errors import UserError
from ..progress import Track

Clouds = Sequence[np.ndarray]

# Work goes to the device as tiles of one shape's points, so memory does not grow with the input.
# Each tile of an adaptive solve takes its own steps, and small ones need fewer.
_TILE_POINTS = 256
_BATCH_TILES = 64
_MAX_STEPS = 4096


@dataclass(frozen=True)
class Accuracy:
    """How flows are solved, whatever solver and precision the run was trained with."""

    tolerance: float | None = None  # None for 1e-5, or 1e-9 in float64
    float64: bool = False


def _balanced_size(count: int, most: int) -> int:
    """The size that splits `count` into the fewest parts of up to `most`, with least padding."""
    parts = -(-count // most)
    return -(-count // parts)


def _map_in_threads(function: Callable, items: Sequence, threads: int) -> Generator:
    """Runs the first call alone, since it compiles. Closing this cancels the pending calls."""
    yield function(items[0])
    yield from in_threads(function, items[1:], threads)


def _check(shape: int, result: np.ndarray, status: int | None) -> None:
    cause = hk_ode.Status.OK if status is None else hk_ode.Status(int(status))
    if cause != hk_ode.Status.OK or not np.isfinite(result).all():
        reason = "NON_FINITE" if cause == hk_ode.Status.OK else cause.name
        raise UserError(
            f"the model failed on shape {shape} (counting from 0): "
            f"{reason.lower().replace('_', ' ')}. Check that the shapes are in the "
            "units of the training data, or try `float64=` or a larger `tolerance=`."
        )


@jax.jit(static_argnums=(0, 1, 2))
def _apply(config: Any, use: Callable, options: tuple, params: Any, state: Any, *args: Any) -> Any:
    return model.apply(config, params, state, lambda net: use(net, *args, *options))


class Runner:
    """Calls `use(model, *arrays, *options)` in batches. `use` returns results and statuses."""

    def __init__(
        self, config: ModelConfig, weights: model.Weights, accuracy: Accuracy, track: Track
    ):
        self._track = track
        self.float64 = accuracy.float64 or bool(jax.config.read("jax_enable_x64"))
        self._dtype = np.float64 if self.float64 else np.float32
        default = 1e-9 if self.float64 else 1e-5
        solving = {
            "solver": "dopri5",
            "tolerance": default if accuracy.tolerance is None else accuracy.tolerance,
            "max_steps": max(_MAX_STEPS, config.max_steps),
            "precision": "highest",
        }
        self.config = updated(config, solving)
        with jax.enable_x64(self.float64):
            self._weights = jax.device_put(
                jax.tree.map(lambda x: np.asarray(x, self._dtype), weights)
            )

    def each_row(self, label: str, use: Callable, *columns: Any, options: tuple = ()) -> np.ndarray:
        """The result for each shape, from its row of every column."""
        rows = range(len(columns[0]))
        # When the rows hold points, a single shape is enough work for a core.
        singly = any(np.ndim(column[0]) > 1 for column in columns) and _on_cpu()
        results = self._batched(
            label, use, options, rows, lambda i: [column[i] for column in columns], singly=singly
        )
        return np.stack(list(results))

    def each_tile(
        self, label: str, use: Callable, clouds: Clouds, codes: Any = None, options: tuple = ()
    ) -> list[list[np.ndarray]]:
        """The results for each cloud's tiles. The last tile is padded with repeated points."""
        size = _balanced_size(max(map(len, clouds)), _TILE_POINTS)
        tiles = [(i, at) for i, cloud in enumerate(clouds) for at in range(0, len(cloud), size)]

        def arguments(tile: int) -> list[np.ndarray]:
            i, at = tiles[tile]
            points = np.resize(clouds[i][at : at + size], (size, 3))
            return [points] if codes is None else [points, codes[i]]

        owners = [i for i, _ in tiles]
        results: list[list[np.ndarray]] = [[] for _ in clouds]
        # XLA solves a batch on about one core of a CPU. Single tiles cost no more, can use every
        # core, and need only one compiled program for any number of shapes.
        batched = self._batched(label, use, options, owners, arguments, singly=_on_cpu())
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
        size = 1 if singly else _balanced_size(len(owners), _BATCH_TILES)
        starts = range(0, len(owners), size)
        device = jax.config.values["jax_default_device"]  # other threads do not inherit it

        def compute(start: int) -> Any:
            batch = [arguments(min(k, len(owners) - 1)) for k in range(start, start + size)]
            args = [np.stack(column, dtype=self._dtype) for column in zip(*batch, strict=True)]
            with jax.enable_x64(self.float64), jax.default_device(device):
                return jax.device_get(_apply(self.config, use, options, *self._weights, *args))

        threads = min(usable_cores(), _BATCH_TILES) if singly else 1
        with contextlib.closing(_map_in_threads(compute, starts, threads)) as computed:
            tracked = self._track(computed, label, len(starts))
            for start, (results, status) in zip(starts, tracked, strict=True):
                for lane, owner in enumerate(owners[start : start + size]):
                    _check(owner, results[lane], None if status is None else status[lane])
                    yield results[lane]


def _on_cpu() -> bool:
    return jax.default_backend() == "cpu"
