"""Which shapes of a data set a run was trained on, and which it holds out."""

import contextlib
import logging
from collections.abc import Sequence
from pathlib import Path

from ..config import ARRAYS, Config
from ..data.folders import Dataset, Source
from ..data.shape import Shape
from ..errors import UserError
from . import runs
from .roster import TRAINED, Roster, digest, entries, parse, some_names

# The formats read by runs without a roster. A file of another format would shift their random
# split.
_OLD_FORMATS = {".npy", ".npz", ".h5", ".hdf5", ".pcd", ".ply", ".obj", ".off", ".stl"}
_OLD_FORMATS |= {".xyz", ".pts", ".txt", ".csv", ".tsv"}

_log = logging.getLogger(__name__)


def select(dataset: Dataset, split: str, roster: Roster) -> list[Shape]:
    """Returns a split, or "all", which may be empty. Only "train" holds trained-on shapes.

    A random split changes whenever a shape is added or renamed. So if the data has no named splits
    and the run knows any of its shapes, the shapes keep their recorded splits.
    """
    if split != "all" and dataset.by_seed and any(parts := roster.parts_of(dataset.shapes)):
        if new := [s.name for s, part in zip(dataset.shapes, parts, strict=True) if not part]:
            _log.warning(
                f"Left out {len(new)} shapes that are new to the run, and in none of its splits: "
                f'{some_names(new)}. Evaluating with `split="all"` scores them.'
            )
        found = [s for s, part in zip(dataset.shapes, parts, strict=True) if part == split]
        if 0 < len(found) < (had := len(getattr(roster, split))):
            _log.warning(f"Found only {len(found)} of the run's {had} {split} shapes.")
        return found
    shapes = dataset.shapes if split == "all" else dataset.split(split)
    return shapes if split == "train" else _untrained(shapes, split, roster)


def _untrained(shapes: Sequence[Shape], split: str, roster: Roster) -> list[Shape]:
    parts = dict(zip(shapes, roster.parts_of(shapes), strict=True))
    if seen := [shape.name for shape in shapes if parts[shape] in TRAINED]:
        _log.warning(
            f"Left out {len(seen)} of the {len(shapes)} shapes of {split}, since the model is "
            f"trained on them or on copies: {some_names(seen)}."
        )
    return [shape for shape in shapes if parts[shape] not in TRAINED]


def enrol(dataset: Dataset, earlier: Sequence[str]) -> Roster:
    """Builds a run's roster. Named val and test splits are neither listed nor read."""
    train = dataset.split("train")
    own = set(map(digest, train))
    trained = Roster(entries(train), earlier=tuple(e for e in earlier if parse(e)[0] not in own))
    val, test = (
        entries(_untrained(dataset.split(split), split, trained))
        if dataset.by_seed and split in dataset.splits
        else ()
        for split in ("val", "test")
    )
    return Roster(trained.train, val, test, trained.earlier)


def old_dataset(source: Source, config: Config) -> Dataset:
    """The data set as a run of format 1 or 2 saw it."""
    options = config.dataset
    return Dataset(source, options.categories, options.split_seed, formats=_OLD_FORMATS)


def recall(settings: runs.Settings, given: Source, later: tuple[str, ...] = ()) -> Roster | None:
    """Returns a run's roster. For format 1 or 2, it is rebuilt from the run's data or `given`.

    Returns None if the run was imported, or its training shapes cannot be found. `later` lists the
    runs whose chain of `init` led to this one.
    """
    config = settings.config
    if settings.roster or settings.training_shapes is None:
        return settings.roster
    guess = None
    for source in [given] if config.data in (ARRAYS, given) else [config.data, given]:
        with contextlib.suppress(UserError):
            dataset = old_dataset(source, config)
            if settings.was_trained_on(dataset.split("train")):
                return enrol(dataset, inherited(config.init, given, later))
            if source == config.data and not dataset.by_seed:  # its train folder has changed
                guess = dataset
    return enrol(guess, inherited(config.init, given, later)) if guess else None


def inherited(init: str | None, given: Source, later: tuple[str, ...] = ()) -> tuple[str, ...]:
    """The roster entries of all shapes that the weights of the run `init` were trained on."""
    if init is None or init in later:
        return ()
    roster = None
    with contextlib.suppress(UserError):
        roster = recall(runs.read_settings(Path(init)), given, (*later, init))
    if roster is None:
        warn_of_unknown(init)
        return ()
    return roster.train + roster.earlier


def warn_of_unknown(run: Path | str) -> None:
    _log.warning(
        f"The training shapes of {run} are unknown, so the held-out shapes may include some that "
        "it was trained on. Check that yourself before you rely on held-out scores."
    )
