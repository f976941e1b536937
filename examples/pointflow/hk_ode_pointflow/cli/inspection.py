"""The `inspect` command. Its docstring is its help text."""

from json import dumps
from pathlib import Path
from typing import Any

from tqdm import tqdm

from ..data import inspection
from ..plots import Up
from .arguments import Flag
from .console import as_flags, printable, wrote


def inspect(
    paths: list[Path],
    /,
    json: Flag = False,
    out: Path | None = None,
    up: Up = "y",
    split_seed: int = 0,
) -> None:
    """Summarises data files and folders, their splits, and the shapes that training would reject.

    Args:
        paths: Files or folders of shapes.
        json: Print JSON.
        out: A .png file in which to plot the shapes.
        up: Axis that points up in the plot.
        split_seed: Random seed for splitting data that has no named splits, like
            --dataset.split-seed in training.
    """
    seen = inspection.inspect(*paths, out=out, up=up, split_seed=split_seed)
    seen["misfits"] = {name: as_flags(fault) for name, fault in seen["misfits"].items()}
    if json:
        print(dumps(seen, allow_nan=False))
    else:
        _show(seen)
    if out is not None:
        wrote(out)


def _show(seen: dict[str, Any]) -> None:
    files, misfits = seen.pop("files"), seen.pop("misfits")
    table = [["file", "size", "shapes", "points", "extent (x, y, z)", "split"], *map(_row, files)]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for row in table:
        cells = zip(row, "<>>><<", widths, strict=True)
        print("  ".join(f"{cell:{side}{width}}" for cell, side, width in cells).rstrip())
    print()
    for name, value in (seen | {"splits": _counted(seen["splits"]) or "none"}).items():
        print(f"{name:10} {format(value, '.6g') if isinstance(value, float) else value}")
    if misfits:
        print("\nThese do not fit the rest, and would spoil training:")
        print(*(f"{printable(name)}: {fault}" for name, fault in misfits.items()), sep="\n")


def _row(file: dict[str, Any]) -> list[str]:
    sides = (high - low for low, high in zip(file["bbox_min"], file["bbox_max"], strict=True))
    splits = file["splits"]
    return [
        printable(file["path"]),
        tqdm.format_sizeof(file["bytes"], "B"),
        f"{file['shapes']:,}",
        f"{file['points']:,}",
        " x ".join(f"{side:.4g}" for side in sides),
        _counted(splits) if len(splits) > 1 else "".join(splits),
    ]


def _counted(splits: dict[str, int]) -> str:
    return ", ".join(f"{count} {split}" for split, count in splits.items())
