"""A run's folder: its settings in `run.json`, its lock, and its model. See docs/training.md."""

import contextlib
import dataclasses
import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import filelock
import haiku as hk
import numpy as np

from ..config import ARRAYS, Config, updated
from ..data import Shape, normalisation
from ..data.normalisation import Normalisation
from ..data.screening import Extent
from ..errors import UserError
from ..model import Weights
from . import checkpoints, closings
from .roster import Roster

FORMAT = 3
BEST = "best"  # the folder of the checkpoint with the lowest held-out loss
_SETTINGS, _LOCK = "run.json", "lock"


class Trained(NamedTuple):
    """All that it takes to use a model."""

    config: Config
    params: hk.Params
    state: hk.State
    normalisation: Normalisation
    extent: Extent | None = None  # of the training shapes
    categories: tuple[str, ...] = ()  # of a conditional model
    closing: Weights | None = None  # the prior and completer, if the closing stage has ended


class Settings(NamedTuple):
    """What `run.json` holds."""

    config: Config
    normalisation: Normalisation
    training_shapes: int | None  # None for an imported run
    extent: Extent | None = None  # None also for a run begun in format 1 or 2
    roster: Roster | None = None  # None also in formats 1 and 2
    categories: tuple[str, ...] = ()

    def with_weights(self, weights: Weights, closing: Weights | None) -> Trained:
        return Trained(
            self.config, *weights, self.normalisation, self.extent, self.categories, closing
        )

    def was_trained_on(self, shapes: Sequence[Shape]) -> bool:
        """For a run with no roster: whether the number, mean and deviation are the same."""
        if len(shapes) != self.training_shapes:
            return False
        old = self.normalisation
        new = normalisation.fit(shapes, old.per_shape, old.per_axis)
        changes = np.subtract([new.mean, new.std], [old.mean, old.std]) / old.std
        return bool(np.abs(changes).max() <= 1e-6)


def load(path: Path, *, best: bool = False) -> Trained:
    """The model in the newest sound checkpoint of a run, or in its best."""
    settings, arrays = read_settings(path), checkpoints.restore(Path(path, BEST) if best else path)
    if arrays is None and best:
        raise UserError(
            f"{path} has no best checkpoint, since it has not measured a held-out loss. Leave out "
            "`best=`, or train it for longer on data that has val shapes."
        )
    if arrays is None:
        raise UserError(f"{path} has no checkpoint yet. Resume its training.")
    weights = checkpoints.unpack(arrays)
    return settings.with_weights(weights, closings.load(path, weights))


def create(path: Path, trained: Trained) -> None:
    """Makes a new run that holds a model and no training history."""
    check_vacant(path)
    with locked(path):
        checkpoints.save(path, 0, checkpoints.pack(Weights(trained.params, trained.state)))
        write_settings(path, Settings(trained.config, trained.normalisation, None, trained.extent))


def require_known_data(path: Path | str, settings: Settings) -> None:
    """Refuses a run whose training set cannot be found again from its settings."""
    if settings.training_shapes is None:
        raise UserError(f"{path} was imported, so its data set is unknown. Give `data=`.")
    if settings.config.data == ARRAYS:
        raise UserError(f"{path} was trained on arrays, which it does not store. Give `data=`.")


def exists(path: Path) -> bool:
    return Path(path, _SETTINGS).is_file()


def check_vacant(path: Path) -> None:
    """Refuses a place for a new run if anything there could be lost."""
    path, harmless = Path(path), (_LOCK, f"{_SETTINGS}.tmp", ".DS_Store")
    if path.is_file() or any(entry.name not in harmless for entry in path.glob("*")):
        raise UserError(f"{path} is already in use. Give `out=` a new or empty folder.")


@contextlib.contextmanager
def locked(path: Path) -> Iterator[None]:
    """Keeps other writers out. The system drops the lock when its process dies."""
    lock = filelock.FileLock(Path(path, _LOCK), blocking=False)
    try:
        Path(path).mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except filelock.Timeout:
        raise UserError(
            f"another process is training {path}. Wait for it, stop it, or choose another `out=`."
        ) from None
    except OSError as error:
        raise UserError(f"cannot write to {path}: {error}. Choose another `out=`.") from error
    try:
        yield
    finally:
        lock.release()


def read_settings(path: Path) -> Settings:
    file = Path(path, _SETTINGS)
    if not file.is_file():
        raise UserError(f"{path} is not a run: it has no {_SETTINGS}. Give the `out=` of `train`.")
    try:
        stored = json.loads(file.read_text())
        if stored["format"] > FORMAT:
            raise UserError(f"{path} has run format {stored['format']}. Upgrade hk_ode to open it.")
        return Settings(
            updated(Config(), stored["config"]),
            updated(Normalisation(), stored["normalisation"]),
            stored["training_shapes"],
            updated(Extent(0, 0, 0, (), ()), stored["extent"]) if stored.get("extent") else None,
            updated(Roster(), stored["roster"]) if stored.get("roster") else None,
            tuple(stored.get("categories", ())),
        )
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise UserError(f"{file} is damaged ({error!r}). Restore it from a copy.") from error


def write_settings(path: Path, settings: Settings) -> None:
    stored = {"format": FORMAT, **settings._asdict()}
    replace_text(Path(path, _SETTINGS), json.dumps(stored, indent=2, default=dataclasses.asdict))


def replace_text(file: Path, text: str) -> None:
    """Leaves either the old file or the whole new one."""
    draft = file.with_name(f"{file.name}.tmp")
    with draft.open("w") as stream:
        stream.write(text)
        stream.flush()
        os.fsync(stream.fileno())
    draft.replace(file)
