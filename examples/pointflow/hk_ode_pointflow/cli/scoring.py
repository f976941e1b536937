"""The commands that print metrics. Their docstrings are their help texts."""

from json import dumps
from pathlib import Path
from typing import Any

from tyro.conf import FlagCreatePairsOff, OmitArgPrefixes

from .. import evaluation, selection
from .arguments import NEWEST, Choice, Flag
from .bars import track
from .console import printable, wrote

_DEFAULTS = evaluation.Options()


def _report(figures: dict[str, Any], json: bool) -> None:
    if json:
        print(dumps(figures, allow_nan=False))
        return
    setup, each, nearest = (figures.pop(key, []) for key in ("setup", "each", "nearest"))
    for name, value in figures.items():
        if not name.endswith("_se"):
            error = f" +- {figures[f'{name}_se']:.2g}" if f"{name}_se" in figures else ""
            print(f"{name:20} {format(value, '.6g') if isinstance(value, float) else value}{error}")
    print()
    for name, value in setup.items():
        print(f"{name:20} {printable(str(value))}")
    _table(sorted(each, key=lambda row: -row["recon_cd"]))
    numbered = ({"sample": i} | row for i, row in enumerate(nearest))
    _table(sorted(numbered, key=lambda row: row["cd"]))


def _table(rows: list[dict[str, Any]]) -> None:
    if rows:
        keys = [key for key in rows[0] if key != "name"]
        print("\n" + "".join(f"{key:13}" for key in keys) + "name")
        for row in rows:
            print("".join(f"{row[key]:<13.6g}" for key in keys) + printable(row["name"]))


def evaluate(
    run: Path,
    /,
    data: Path | None = None,
    out: Path | None = None,
    json: Flag = False,
    scoring: OmitArgPrefixes[FlagCreatePairsOff[evaluation.Options]] = _DEFAULTS,
    model: Choice = NEWEST,
) -> None:
    """Scores a run's reconstructions, likelihood and generated shapes on a split.

    Args:
        run: Folder of the run.
        data: File or folder of shapes. Default: the run's training data.
        out: A .npy file in which to save the generated shapes that are scored.
        json: Print JSON.
    """
    _report(evaluation.evaluate(run, model.load(run), data, scoring, model, out, track), json)
    if out is not None:
        wrote(out)


def compare(
    samples: Path,
    references: Path,
    /,
    split: selection.Split | None = None,
    points: int | None = None,
    normalise: Flag = False,
    emd: Flag = False,
    json: Flag = False,
    seed: int = 0,
) -> None:
    """Scores one set of shapes against another: MMD, COV, 1-NNA and JSD.

    Args:
        samples: File or folder of the shapes to score.
        references: File or folder of the reference shapes.
        split: Split to use from a data set with several named splits, or all to pool them. Default:
            val.
        points: Maximum number of points per shape. Default: the size of the smallest cloud, where a
            mesh counts as 2048 points.
        normalise: Scale each shape's bounding box to [-1, 1] first.
        emd: Add the earth mover's distance (EMD) metrics, which are slow.
        json: Print JSON.
        seed: Random seed for sampling points.
    """
    figures = evaluation.compare(
        samples,
        references,
        split=split,
        points=points,
        normalise=normalise,
        emd=emd,
        seed=seed,
        track=track,
    )
    _report(figures, json)
