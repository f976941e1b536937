"""A run's folder: its settings in `run.json`, its lock, and its model. See docs/training.md."""

import contextlib
import dataclasses
import json
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import filelock
import haiku as hk
import numpy as np

from ..atomic import DRAFT, replace_text
from ..config import ARRAYS, Config, updated
from ..data import Shape, normalisation
from ..data.normalisation import Normalisation
from ..data.screening import Extent
from ..errors import UserError, check_whole
from ..model import Weights
from . import checkpoints, closings
from .roster import Roster

FORMAT = 4
BEST = "best"  # the folder of the checkpoint with the lowest held-out reconstruction loss
KEPT = "kept"  # the folder of the models that further training never removes
_SETTINGS, _LOCK = "run.json", "lock"


class Trained(NamedTuple):
    """Everything needed to use a trained model."""

    config: Config
    params: hk.Params
    state: hk.State
    normalisation: Normalisation
    extent: Extent | None = None  # measured on the training shapes
    categories: tuple[str, ...] = ()  # empty unless the model is conditional
    closing: Weights | None = None  # the prior and completer, if the closing stage has ended
    step: int = 0

    @property
    def checksum(self) -> str:
        return checkpoints.name_of(Weights(self.params, self.state))


class Settings(NamedTuple):
    """What `run.json` holds."""

    config: Config
    normalisation: Normalisation
    training_shapes: int | None  # None for an imported run
    extent: Extent | None = None  # None also for a run begun in format 1 or 2
    roster: Roster | None = None  # None also in formats 1 and 2
    categories: tuple[str, ...] = ()

    def with_weights(self, weights: Weights, closing: Weights | None, step: int) -> Trained:
        return Trained(
            self.config, *weights, self.normalisation, self.extent, self.categories, closing, step
        )

    def was_trained_on(self, shapes: Sequence[Shape]) -> bool:
        """For a run with no roster: whether the count, mean and standard deviation match."""
        if len(shapes) != self.training_shapes:
            return False
        old = self.normalisation
        new = normalisation.fit(shapes, old.per_shape, old.per_axis)
        changes = np.subtract([new.mean, new.std], [old.mean, old.std]) / old.std
        return bool(np.abs(changes).max() <= 1e-6)


def load(
    path: Path, *, best: bool = False, checkpoint: int | None = None, can_choose: bool = True
) -> Trained:
    """Loads the model from a run's newest checkpoint, its best one, or the one of a given step.

    It never falls back from a damaged checkpoint. If `can_choose`, the error lists the others.
    """
    settings = read_settings(path)
    places = (Path(path, BEST), Path(path), Path(path, KEPT))
    folders = {step: place for place in places for step in checkpoints.saved_steps(place)}
    if checkpoint is None:
        folder = Path(path, BEST if best else "")
        step = _newest_step(path, folder, best)
    else:
        check_whole(checkpoint=checkpoint)
        if best:
            raise UserError("give only one of `best=` and `checkpoint=`.")
        if checkpoint not in folders:
            raise UserError(f"{path} has no checkpoint of step {checkpoint}. {_offer(folders)}")
        folder, step = folders[checkpoint], int(checkpoint)
    try:
        weights = checkpoints.unpack(checkpoints.read(folder, step))
    except UserError as error:
        others = [other for other in folders if (other, folders[other]) != (step, folder)]
        advice = f"{_offer(others)} Otherwise, restore" if others and can_choose else "Restore"
        raise UserError(f"{error} {advice} it from a copy, or resume the run.") from error
    return settings.with_weights(weights, closings.load(path, weights), step)


def _newest_step(path: Path, folder: Path, best: bool) -> int:
    if steps := checkpoints.saved_steps(folder):
        return steps[-1]
    if best:
        raise UserError(
            f"{path} has no best checkpoint, since it has not measured a held-out loss. Leave out "
            "`best=`, or train it for longer on data that has val shapes."
        )
    raise UserError(f"{path} has no checkpoint yet. Resume its training.")


def _offer(steps: Collection[int]) -> str:
    if not steps:
        return "Resume its training."
    listed = ", ".join(map(str, sorted(steps)))
    return f"Choose among the steps {listed}, as with `checkpoint={max(steps)}`."


def keep(path: Path, step: int, weights: Weights) -> None:
    """Stores a model permanently, unless one is already kept for that step."""
    if step not in checkpoints.saved_steps(Path(path, KEPT)):
        checkpoints.write(Path(path, KEPT), step, checkpoints.pack(weights))


def read_best(path: Path) -> checkpoints.Arrays:
    """Reads the best checkpoint for training. Returns no arrays if it is missing or damaged."""
    with contextlib.suppress(UserError):  # The damage has been logged.
        return checkpoints.restore(Path(path, BEST)) or {}
    return {}


def keep_best(path: Path) -> None:
    if best := read_best(path):
        keep(path, int(best["best:step"]), checkpoints.unpack(best))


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
    """Rejects a folder for a new run if anything in it could be lost."""
    names = {entry.name for entry in Path(path).glob("*") if entry.suffix != DRAFT}
    if Path(path).is_file() or names - {_LOCK, ".DS_Store"}:
        raise UserError(f"{path} is already in use. Give `out=` a new or empty folder.")


@contextlib.contextmanager
def locked(path: Path) -> Iterator[None]:
    """Locks a run against other writers.

    The operating system releases the lock when its process dies. On a file system without `flock`,
    the file itself is the lock, and it outlives a killed process.
    """
    lock = filelock.FileLock(Path(path, _LOCK), blocking=False)
    try:
        Path(path).mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except filelock.Timeout:
        raise UserError(
            f"another process is training {path}. Wait for it, stop it, or choose another `out=`. "
            f"If there is none, a killed process has left its lock behind: delete {lock.lock_file}."
        ) from None
    except (OSError, NotImplementedError) as error:  # An older filelock cannot do without `flock`.
        raise UserError(f"cannot lock or write {path}: {error}. Choose another `out=`.") from error
    try:
        yield
    finally:
        lock.release()


def read_settings(path: Path) -> Settings:
    file = Path(path, _SETTINGS)
    if not file.is_file():
        raise UserError(
            f"{path} is not a run, because it has no {_SETTINGS}. Give the folder that was passed "
            "to `train` as `out=`."
        )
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
