"""The commands that print figures. Their docstrings are their help."""

from json import dumps
from pathlib import Path
from typing import Any

from tyro.conf import OmitArgPrefixes

from .. import evaluation
from ..data import POINTS
from .arguments import DEFAULT_ACCURACY, AccuracyFlags, Best, Flag, Steps
from .bars import track
from .console import printable


def _report(figures: dict[str, Any], json: bool) -> None:
    if json:
        print(dumps(figures, allow_nan=False))
        return
    for name, value in figures.items():
        if name != "each":
            print(f"{name:10} {format(value, '.6g') if isinstance(value, float) else value}")
    if rows := figures.get("each"):
        keys = [key for key in rows[0] if key != "name"]
        print("\n" + "".join(f"{key:13}" for key in keys) + "name")
        for row in sorted(rows, key=lambda row: -row["recon_cd"]):
            print("".join(f"{row[key]:<13.6g}" for key in keys) + printable(row["name"]))


def evaluate(
    run: Path,
    /,
    data: Path | None = None,
    split: evaluation.Split = "val",
    categories: tuple[str, ...] | None = None,
    shapes: int | None = None,
    points: int = POINTS,
    emd: Flag = False,
    each: Flag = False,
    best: Best = False,
    steps: Steps = None,
    fit: int = 0,
    json: Flag = False,
    seed: int = 0,
    accuracy: OmitArgPrefixes[AccuracyFlags] = DEFAULT_ACCURACY,
) -> None:
    """Scores a run's reconstructions, likelihood and new shapes on a split.

    Args:
        data: The data set. Default: the one that the run was trained on.
        split: With all, every shape of the data that the run was not trained on.
        categories: Default: those that the run was trained on.
        shapes: Use only this many of the split's shapes, drawn at random.
        points: Points of a shape to encode, and other points to score against.
        emd: Add the EMD figures, which are slow.
        each: Also list each shape's scores, with its name.
        fit: Improve each code by this many steps on the model's own loss.
        json: Print JSON.
    """
    figures = evaluation.evaluate(
        run,
        data=data,
        split=split,
        categories=categories,
        shapes=shapes,
        points=points,
        emd=emd,
        each=each,
        best=best,
        steps=steps,
        fit=fit,
        seed=seed,
        accuracy=accuracy,
        track=track,
    )
    _report(figures, json)


def compare(
    samples: Path,
    references: Path,
    /,
    points: int | None = None,
    emd: Flag = False,
    json: Flag = False,
    seed: int = 0,
) -> None:
    """Scores one set of shapes against another: MMD, COV, 1-NNA and JSD.

    Args:
        points: Draw at most this many from each shape. Default: all of a cloud, 2048 of a mesh.
        emd: Add the EMD figures, which are slow and need equally many points in every cloud.
        json: Print JSON.
    """
    figures = evaluation.compare(
        samples, references, points=points, emd=emd, seed=seed, track=track
    )
    _report(figures, json)
