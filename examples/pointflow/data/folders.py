"""Finding the shapes under a path, and dividing them into splits."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import UserError
from .files import READERS, read_file
from .shape import Shape


def read_shapes(path: str | Path) -> list[Shape]:
    path = Path(path)
    files = sorted(p for p in path.rglob("*") if p.suffix in READERS) if path.is_dir() else [path]
    return [shape for file in files for shape in read_file(file)]


def load_split(
    path: str | Path | None, split: str, *, categories: Sequence[str] = (), seed: int = 0
) -> list[Shape]:
    if path is None:
        from .synthetic import synthetic_clouds

        clouds = synthetic_clouds(split)
        return [Shape.from_points(f"synthetic {split} {i}", c) for i, c in enumerate(clouds)]
    folders = [
        f for f in sorted(Path(path).rglob(split)) if not categories or f.parent.name in categories
    ]
    if not folders:
        raise UserError(f"{path}: has no {split} folder.")
    return [shape for folder in folders for shape in read_shapes(folder)]


def describe(path: str | Path) -> dict[str, Any]:
    shapes = read_shapes(path)
    return {
        "shapes": len(shapes),
        "points": sum(len(s.points) for s in shapes),
        "bbox_min": np.min([s.points.min(axis=0) for s in shapes], axis=0).tolist(),
        "bbox_max": np.max([s.points.max(axis=0) for s in shapes], axis=0).tolist(),
    }
