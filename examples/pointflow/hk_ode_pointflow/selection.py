"""Which shapes are scored, and how many points of each."""

import contextlib
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Literal, get_args

import numpy as np

from .config import ARRAYS, Config
from .data import POINTS, Shape
from .data.folders import Dataset, Source
from .errors import UserError
from .storage import held_out, runs
from .storage.roster import Roster
from .training import division

Split = Literal["train", "val", "test", "all"]
Data = Path | list[Shape]

_FAR_FEWER = 8  # A cloud with this many times fewer points than usual must not set the count.

_log = logging.getLogger(__name__)


def shapes_to_score(
    run: Path, data: Data | None, split: Split, categories: tuple[str, ...] | None
) -> list[Shape]:
    """Returns a split of the data. Only "train" holds shapes that the run was trained on."""
    _check_split(split)
    settings = runs.read_settings(run)
    config = settings.config
    if data is None:
        runs.require_known_data(run, settings)
    source = _source(config.data if data is None else data)
    categories = categories_of(config, data, split, categories)
    dataset = Dataset(source, categories, config.dataset.split_seed)
    roster = held_out.recall(settings, source)
    if roster is None and split != "train":
        if dataset.by_seed and (
            source == config.data or (config.data == ARRAYS and split != "all")
        ):
            dataset.split("train")  # If a file cannot be read, raise that error instead.
            raise UserError(
                f"{run} does not list its shapes, and {dataset.name} differs from the data that it "
                f"was trained on, so {split} would now hold training shapes. Use the same data, or "
                'give a folder of held-out shapes with `split="all"`.'
            )
        held_out.warn_of_unknown(run)
    if chosen := held_out.select(dataset, split, roster or Roster()):
        is_new = roster and dataset.by_seed and not any(roster.parts_of(dataset.shapes))
        if is_new and split != "all":
            _log.warning(
                f"{dataset.name} has no named splits, so {split} is {len(chosen)} of its "
                f"{len(dataset.shapes)} shapes, chosen at random with the run's split seed. Use "
                '`split="all"` to score every shape.'
            )
        return chosen
    raise UserError(
        f"{dataset.name}: none of its shapes is held out by {run} as {split}. Give other shapes as "
        '`data=` with `split="all"`, or score the training shapes with `split="train"`.'
        if split != "train"
        else f'{dataset.name}: {run} was trained on none of its shapes. Use `split="all"`.'
    )


def training_shapes(run: Path, data: Data | None, categories: tuple[str, ...]) -> list[Shape]:
    """Returns all of the run's training shapes, from `data` or else from the run's own data."""
    settings = runs.read_settings(run)
    sources = [] if data is None else [_source(data)]
    if settings.training_shapes is None:  # An imported run lists none, so use the train folder.
        dataset = Dataset(data, categories)
        if not dataset.by_seed and "train" in dataset.splits:
            return dataset.split("train")
    else:
        for source in sources + [settings.config.data] * (settings.config.data != ARRAYS):
            with contextlib.suppress(UserError):
                return division.training_shapes(run, settings, source)[2]
    raise UserError(
        f"`nearest=` needs all the training shapes of {run}, which cannot be found. Give the whole "
        "data set as `data=`."
    )


def one_split(
    datasets: Sequence[Dataset], split: Split | None
) -> tuple[list[list[Shape]], Split | None]:
    """Takes one split of each data set that names several, and the whole of any other."""
    divided = [not dataset.by_seed and len(dataset.splits) > 1 for dataset in datasets]
    if split is not None:
        _check_split(split)
    elif any(divided):
        split = "val"
        _log.info('The data has several splits. Using `split="val"`.')
    if split not in (None, "all") and not any(divided):
        raise UserError("neither set has several named splits. Leave out `split=`.")
    return [
        dataset.split(split) if several and split and split != "all" else dataset.shapes
        for dataset, several in zip(datasets, divided, strict=True)
    ], split


def check_counts(*sets: Sequence[Shape], remedy: str = "Move it out of the data") -> None:
    """Rejects a cloud so small that it would drastically lower the common point count."""
    counts = [{s: POINTS if s.is_mesh else len(s.points) for s in shapes} for shapes in sets]
    # Not the median, since each scan may come with one or two files of camera matrices.
    usual = min(int(np.quantile(list(own.values()), 0.9, method="higher")) for own in counts)
    fewest, name = min((count, shape.name) for own in counts for shape, count in own.items())
    if _FAR_FEWER * fewest <= min(usual, POINTS):
        raise UserError(
            f"{name}: has {fewest} point{'s' * (fewest > 1)} where others have {usual:,}, and all "
            f"would be scored on so few. {remedy}, or accept that with `points={fewest}`."
        )


def common_count(
    shapes: Sequence[Shape], most: int | None, what: str = "Sets", halved: bool = False
) -> int:
    """The common number of points per shape. Distances shrink as that number grows."""
    counts = [
        most or POINTS if shape.is_mesh else max(1, len(shape.points) // (1 + halved))
        for shape in shapes
    ]
    if (fewest := min(counts)) >= (most or max(counts)):
        return most or fewest
    _log.warning(
        f"{what} are scored on {fewest} points of every shape, because "
        f"{shapes[counts.index(fewest)].name} provides only that many. Distances depend on the "
        "number of points, so compare only scores that use the same number."
    )
    return fewest


def categories_of(
    config: Config, data: Data | None, split: Split, given: tuple[str, ...] | None
) -> tuple[str, ...]:
    if given is not None:
        return given
    taken_whole = isinstance(data, list) or (data is not None and split == "all")
    return () if taken_whole else config.dataset.categories


def describe(data: Source) -> str:
    if isinstance(data, Path):
        return str(data.resolve())
    return division.describe_source(ARRAYS if isinstance(data, list) else data)


def _source(data: Source) -> Source:
    return str(data.resolve()) if isinstance(data, Path) else data


def _check_split(split: Split) -> None:
    if split not in get_args(Split):
        raise UserError(f"there is no split {split!r}. Choose from {', '.join(get_args(Split))}.")
