"""Summarises data files and folders as the readers see them, before any training."""

import logging
import re
from collections import Counter
from collections.abc import Sequence
from os import PathLike
from os.path import commonpath
from pathlib import Path
from typing import Any

import numpy as np

from .. import plots
from ..errors import UserError, check_local, check_whole
from .containers import divide
from .folders import Dataset
from .screening import misfits
from .shape import Shape

_PICTURED_SHAPES = 128
_PICTURED_POINTS = 4096

_log = logging.getLogger(__name__)


def inspect(
    *paths: str | PathLike,
    out: str | PathLike | None = None,
    up: plots.Up = "y",
    split_seed: int = 0,
) -> dict[str, Any]:
    """Summarises files and folders of shapes, and lists the shapes that training would reject.

    Args:
      out: A .png file in which to plot the shapes, with their names.
      up: The axis that points up in the plot.
      split_seed: The random seed for splitting data that has no named splits, as in training.

    Returns:
      A dictionary of the totals `shapes`, `points` (vertices, for a mesh), `bbox_min`, `bbox_max`,
      `splits` (shapes per split) and, for meshes, `triangles` and `area`. `files` lists the same
      for each file, with its `path` and `bytes`. `misfits` maps the name of each rejected shape to
      the cause and the remedy: the shape is not a scan, is in other units, or is far from the rest.
    """
    check_local(*paths, out)
    check_whole(split_seed=split_seed)
    if not paths or not all(isinstance(path, str | PathLike) for path in paths):
        raise UserError("give one or more files or folders, each as an argument of its own.")
    if out is not None and Path(out).suffix.lower() != ".png":
        raise UserError(f"`out=` is {out}, but must end in .png.")
    by_name: dict[str, Shape] = {}
    split_of: dict[str, str] = {}
    for path in paths:
        dataset = Dataset(Path(path), seed=split_seed)
        by_name |= {shape.name: shape for shape in dataset.shapes}
        if len(dataset.shapes) > 1:  # A single shape is not split.
            split_of |= {s.name: split for split in dataset.splits for s in dataset.split(split)}
    shapes = list(by_name.values())
    files: dict[Path, list[Shape]] = {}
    for shape in shapes:
        files.setdefault(file_of(shape), []).append(shape)
    faults = misfits(shapes, per_shape=False)
    if out is not None:
        _draw(Path(out), shapes, list(faults), up)
    return _totals(shapes, split_of) | {
        "files": [
            {"path": str(file), "bytes": file.stat().st_size, **_totals(held, split_of)}
            for file, held in files.items()
        ],
        "misfits": {shapes[i].name: fault for i, fault in faults.items()},
    }


def file_of(shape: Shape) -> Path:
    """The file that a shape came from. In a stack, its name is FILE[INDEX] or FILE/ARRAY[INDEX]."""
    return divide(Path(re.sub(r"\[\d+\]\Z", "", shape.name)))[0]


def _totals(shapes: Sequence[Shape], split_of: dict[str, str]) -> dict[str, Any]:
    clouds = (shape.points for shape in shapes)
    counts, lows, highs = zip(*((len(c), c.min(0), c.max(0)) for c in clouds), strict=True)
    totals: dict[str, Any] = {"shapes": len(shapes), "points": sum(counts)}
    totals |= {"bbox_min": np.min(lows, axis=0).tolist(), "bbox_max": np.max(highs, 0).tolist()}
    if triangles := sum(len(shape.faces) for shape in shapes if shape.faces is not None):
        totals |= {"triangles": triangles, "area": sum(shape.area for shape in shapes)}
    splits = Counter(split_of[shape.name] for shape in shapes if shape.name in split_of)
    return totals | {"splits": dict(splits.most_common())}


def _draw(out: Path, shapes: Sequence[Shape], odd: list[int], up: plots.Up) -> None:
    shown = list(range(len(shapes)))
    if len(shapes) > _PICTURED_SHAPES:
        odd = odd[: _PICTURED_SHAPES // 2]
        rest = np.setdiff1d(shown, odd)
        spread = np.linspace(0, len(rest) - 1, _PICTURED_SHAPES - len(odd)).astype(int)
        shown = sorted([*odd, *rest[spread]])
        _log.info(f"Drew {len(shown)} of {len(shapes)} shapes: misfits, and others spread evenly.")
    rng = np.random.default_rng(0)
    clouds = [shapes[i].as_cloud(rng, _PICTURED_POINTS) for i in shown]
    folder = commonpath([file_of(shape).absolute().parent for shape in shapes])
    names = [str(Path(shapes[i].name).absolute().relative_to(folder)) for i in shown]
    plots.save_clouds(out, {"": clouds}, up=up, names=names)
