"""The loss on held-out shapes, and the weights for which it was lowest."""

import functools
import logging
import math
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from ..data import Shape
from ..storage import checkpoints, runs
from ..storage.roster import digest
from . import batches, devices
from .state import Progress, TrainState

_FIGURES = ("loss", "recon", "prior")
_MIN_BATCHES, _MAX_BATCHES = 2, 8
_STEPS_PER_BATCH = 50  # A batch costs one step, so validation takes a fiftieth of the time.

_log = logging.getLogger(__name__)


class Validation:
    """Evaluates the averaged weights, always on the same batches with the same noise.

    It runs the training step on a copy of the state, and keeps only the metrics. The gradient is
    wasted, but a program without it would take longer to compile than a short run can spare. Every
    host must evaluate at the same steps, and only the first may save.
    """

    def __init__(
        self,
        run: Path,
        settings: runs.Settings,
        shapes: Sequence[Shape],
        mesh: Mesh,
        step: Callable[..., Any],
    ):
        self._run, self._settings, self._mesh, self._step = run, settings, mesh, step
        self._shapes = sorted(shapes, key=digest)  # so that their names do not matter
        needed = math.ceil(len(shapes) / settings.config.training.batch_size)
        self._count = min(max(needed, _MIN_BATCHES), _MAX_BATCHES)
        self._checksum = zlib.crc32("".join(map(digest, self._shapes)).encode())
        self._lowest = self._stored_lowest() if shapes and jax.process_index() == 0 else math.inf
        self._unsaved: checkpoints.Arrays = {}

    def is_due(self, progress: Progress, finished: bool, step_seconds: float) -> bool:
        """Due at regular steps and after the last step, unless the run is too short for that."""
        if not self._shapes:
            return False
        every = _STEPS_PER_BATCH * self._count
        if finished:
            return progress.step >= every or self._count * step_seconds <= 0.04 * progress.seconds
        return progress.step % every == 0

    def measure(self, state: TrainState, step: int) -> dict[str, float]:
        """Returns the metrics for the log, or none if a solve failed."""
        found = [
            jax.device_get(self._step(_averaged(state), batch, np.float32(0))[1].figures)
            for batch in self._batches
        ]
        means = {name: fmean(float(f[name]) for f in found) for name in found[0]}
        if not math.isfinite(means["loss"]):
            _log.warning(f"The held-out loss is not finite at step {step}, so it is left out.")
            return {}
        # The prior loss changes with the codes, so it cannot rank two encoders.
        if means["recon"] < self._lowest:
            self._lowest = means["recon"]
            facts = {"best:step": step, "best:recon": self._lowest, "best:val": self._checksum}
            arrays = checkpoints.pack(jax.device_get(state.average)) | facts
            self._unsaved = {name: np.array(value) for name, value in arrays.items()}
        return {f"val_{name}": means[name] for name in _FIGURES if name in means}

    def save_best(self) -> None:
        if self._unsaved:
            checkpoints.save(self._run / runs.BEST, int(self._unsaved["best:step"]), self._unsaved)
            self._unsaved = {}

    @functools.cached_property
    def _batches(self) -> list[batches.Batch]:
        config, units = self._settings.config, self._settings.normalisation
        rows = devices.own_rows(config.training.batch_size)
        drawn = (batches.batch(self._shapes, units, config, i, rows) for i in range(self._count))
        return [devices.place(batch, self._mesh, split=True) for batch in drawn]

    def _stored_lowest(self) -> float:
        best = runs.read_best(self._run)
        if best and best["best:val"] != self._checksum:
            runs.keep_best(self._run)
            _log.warning(
                "The val shapes have changed, so the best checkpoint is chosen anew. The best so "
                f"far is kept, as `checkpoint={best['best:step']}`."
            )
            return math.inf
        return float(best["best:recon"]) if best else math.inf


@jax.jit
def _averaged(state: TrainState) -> TrainState:
    """A copy of the state for the step to consume, with the averaged weights as `raw`."""
    return jax.tree.map(jnp.copy, state._replace(raw=state.average))
