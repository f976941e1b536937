"""The shapes that a new or resumed run trains on, and those that it holds out."""

import logging
from collections import defaultdict, deque
from pathlib import Path
from typing import NamedTuple

from ..config import ARRAYS, Config
from ..data import screening
from ..data.folders import Dataset, Source
from ..data.screening import cleaned
from ..data.shape import Shape
from ..errors import UserError
from ..storage import held_out, runs
from ..storage.roster import Roster, digest, parse, some_names
from . import options

_log = logging.getLogger(__name__)


class Division(NamedTuple):
    dataset: Dataset
    roster: Roster
    train: list[Shape]
    val: list[Shape]

    def cleaned(self) -> "Division":
        """Removes far outliers, any one of which could spoil a step or a shape's scale."""
        return self._replace(train=list(map(cleaned, self.train)), val=list(map(cleaned, self.val)))

    def describe_held_out(self) -> str:
        held = []
        if self.val:
            names = some_names([Path(shape.name).name for shape in self.val])
            held.append(f"{len(self.val)} shape{'s' * (len(self.val) > 1)} as val ({names})")
        if self.roster.test:
            held.append(f"{len(self.roster.test)} as test")
        elif not self.dataset.by_seed and "test" in self.dataset.splits:
            held.append("the test split")
        text = f"Holding out {' and '.join(held) or 'nothing'}."
        return text if self.val else f"{text} Without val shapes there is no held-out loss."


def for_new_run(config: Config, source: Source) -> Division:
    earlier = held_out.inherited(config.init, source)
    seen = {parse(entry)[0] for entry in earlier}
    categories, seed = config.dataset.categories, config.dataset.split_seed
    dataset = Dataset(source, categories, seed, trained=lambda shape: digest(shape) in seen)
    dataset.check_for_new_run()
    roster = held_out.enrol(dataset, earlier)
    return Division(dataset, roster, dataset.split("train"), _val(dataset, roster))


def for_resumed_run(run: Path, stored: runs.Settings, source: Source) -> Division:
    """Finds the shapes that the run began with, or raises a UserError."""
    dataset, roster, train = training_shapes(run, stored, source)
    if source is not None:
        pool = dataset.shapes if dataset.by_seed else dataset.split("train")
        if new := roster.parts_of(pool).count(None):
            advice = options.new_run_advice(run)
            _log.warning(f"{run} keeps its shapes, and does not train on {new} new ones. {advice}")
    val = _val(dataset, roster)
    if not set(map(digest, val)) <= {parse(entry)[0] for entry in roster.val}:
        _screen_val(train, val, stored.config.dataset.per_shape)
    return Division(dataset, roster, train, val)


def training_shapes(
    run: Path, stored: runs.Settings, source: Source
) -> tuple[Dataset, Roster, list[Shape]]:
    """Finds all of the run's training shapes in `source`, in their original order, or raises."""
    config, roster = stored.config, stored.roster
    if roster is None:
        dataset = held_out.old_dataset(source, config)
        if not stored.was_trained_on(train := dataset.split("train")):
            raise _other_data(run, stored, "")
        return dataset, held_out.enrol(dataset, held_out.inherited(config.init, source)), train

    dataset = Dataset(source, config.dataset.categories, config.dataset.split_seed)
    if source is None:  # always the same shapes, though another machine may round them differently
        return dataset, roster, dataset.split("train")
    # Shapes with the same digest may order their points differently. So they are taken in turn,
    # "train" first, and unchanged data gives the same batches.
    splits = dataset.splits if dataset.by_seed else ["train"]
    copies: defaultdict[str, deque[Shape]] = defaultdict(deque)
    for shape in (shape for split in splits for shape in dataset.split(split)):
        copies[digest(shape)].append(shape)
    wanted = [parse(entry) for entry in roster.train]
    if missing := [name for key, name in wanted if key not in copies]:
        raise _other_data(run, stored, f" Missing or changed: {some_names(missing)}.")
    train = []
    for key, _ in wanted:
        train.append(copies[key][0])
        copies[key].rotate(-1)
    return dataset, roster, train


def _screen_val(train: list[Shape], val: list[Shape], per_shape: bool) -> None:
    """Rejects the val shapes that a new run would reject, since they choose the best checkpoint.

    An earlier release may have accepted training shapes that do not fit. Such a run still resumes.
    """
    if faults := screening.misfits(train + val, per_shape):
        accepted = screening.misfits(train, per_shape)
        if faults.keys() - accepted.keys():
            others = [shape for i, shape in enumerate(train) if i not in accepted]
            screening.check_training_set(others + val, per_shape)


def describe_source(data: str | None) -> str:
    return "the arrays given" if data == ARRAYS else data or "the built-in synthetic set"


def _val(dataset: Dataset, roster: Roster) -> list[Shape]:
    # A shape that the random split held out stays held out, even if a path now names it as train.
    pool = dataset.shapes if dataset.by_seed else dataset.split("train")
    own = [shape for shape, part in zip(pool, roster.parts_of(pool), strict=True) if part == "val"]
    if own or dataset.by_seed:
        return own
    try:
        return held_out.select(dataset, "val", roster) if "val" in dataset.splits else []
    except UserError as error:  # Training itself does not need them.
        _log.warning(f"Training without the val shapes, which cannot be read:\n{error}")
        return []


def _other_data(run: Path, stored: runs.Settings, detail: str) -> UserError:
    return UserError(
        f"{run} was trained on different data: the {stored.training_shapes} shapes that were in "
        f"{describe_source(stored.config.data)} when it started.{detail} To resume it, give those "
        f"shapes as `data=`. {options.new_run_advice(run)}"
    )
