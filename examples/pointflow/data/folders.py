"""Finding the shapes under a path, and dividing them into splits."""

import logging
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import UserError
from .files import FORMATS, READERS, read_file
from .shape import Shape
from .synthetic import synthetic_clouds
from .text import NotATable

_SPLITS = ("train", "val", "test")
_SPLIT_NAMES = {"training": "train", "valid": "val", "validation": "val", "testing": "test"}
_SPLIT_NAMES |= {split: split for split in _SPLITS}
_SHAPENET_IDS = {"airplane": "02691156", "car": "02958343", "chair": "03001627"}
_STRAY = re.compile(r"\.|~\$|__MACOSX$|(readme|licen[cs]es?)(\.txt)?$", re.I)
_ERRORS_SHOWN = 10

_log = logging.getLogger(__name__)


def read_shapes(path: str | Path) -> list[Shape]:
    """Every shape in a file, a stack or a folder, checked, in the order of their paths."""
    return list(_read(Path(path), _find(Path(path))))


def describe(path: str | Path) -> dict[str, Any]:
    """Totals over a file or folder. A mesh's points are its vertices."""
    points = shapes = triangles = 0
    area, low, high = 0.0, np.full(3, np.inf), np.full(3, -np.inf)
    for shape in _read(Path(path), _find(Path(path))):
        cloud = shape.points
        shapes, points, area = shapes + 1, points + len(cloud), area + shape.area
        triangles += 0 if shape.faces is None else len(shape.faces)
        low, high = np.minimum(low, cloud.min(axis=0)), np.maximum(high, cloud.max(axis=0))
    totals = dict(shapes=shapes, points=points, bbox_min=low.tolist(), bbox_max=high.tolist())
    return totals | ({"triangles": triangles, "area": area} if triangles else {})


def load_split(
    path: str | Path | None, split: str, *, categories: Sequence[str] = (), seed: int = 0
) -> list[Shape]:
    """One split of a data set, or of the built-in synthetic shapes where `path` is None.

    Folder or file names give the splits. Without such names, `seed` divides the shapes 80:10:10.
    """
    if split not in _SPLITS:
        raise UserError(f"there is no split {split!r}. Choose from {', '.join(_SPLITS)}.")
    if path is None:
        if categories:
            raise UserError("the built-in shapes have no categories. Give `data=` as well.")
        clouds = synthetic_clouds(split)
        return [Shape.from_points(f"synthetic {split} {i}", c) for i, c in enumerate(clouds)]
    root = Path(path)
    files = _in_categories(root, _find(root), categories)
    splits = _named_splits(root, files)
    if not splits:
        return seeded_split(root, list(_read(root, files)), split, seed)
    if outside := [file for file in files if file not in splits]:
        _log.warning("Left out %d files in no split folder, such as %s", len(outside), outside[0])
    if split not in splits.values():
        present = " and ".join(name for name in _SPLITS if name in splits.values())
        raise UserError(
            f"{root}: has no {split} shapes, only {present}. "
            f"Choose another split, or give a folder that has a {split} folder in it."
        )
    return list(_read(root, [file for file in splits if splits[file] == split]))


def is_split_by_seed(path: str | Path) -> bool:
    """Whether a shape's split depends on which other shapes there are."""
    return not _named_splits(Path(path), _find(Path(path)))


def _find(root: Path) -> list[Path]:
    try:
        if not root.exists():
            raise UserError(f"{root}: there is no such file or folder. Check the path.")
        return list(_walk(root, set())) if root.is_dir() else [root]
    except OSError as error:
        raise UserError(f"{error.filename}: cannot be opened ({error.strerror}).") from error


def _walk(folder: Path, above: set[Path]) -> Iterator[Path]:
    """Follows links, except those that lead back up."""
    if (real := folder.resolve()) in above:
        return
    for entry in sorted(e for e in folder.iterdir() if not _STRAY.match(e.name)):
        if entry.is_dir():
            yield from _walk(entry, above | {real})
        elif entry.suffix.lower() in READERS:
            yield entry


def _read(root: Path, files: list[Path]) -> Iterator[Shape]:
    """Goes on past a bad file, so that one message names several."""
    errors: list[str] = []
    found = False
    for file in files:
        try:
            yield from read_file(file)
            found = True
        except UserError as error:
            if isinstance(error, NotATable) and file != root and file.suffix.lower() == ".txt":
                _log.warning("Left out %s, which has no row of numbers", file)
            else:
                errors.append(str(error))
        if len(errors) == _ERRORS_SHOWN:
            errors.append("Stopped at that; later files were not checked.")
            break
    if errors:
        raise UserError("\n".join(errors))
    if not found:
        raise UserError(f"{root}: holds no shapes. The formats are: {FORMATS}")


def _in_categories(root: Path, files: list[Path], categories: Sequence[str]) -> list[Path]:
    if not categories:
        return files
    own_name = root.resolve().name
    folders = {file: {own_name, *file.relative_to(root).parts[:-1]} for file in files}
    present = set().union(*folders.values())
    wanted = set()
    for category in categories:
        wanted |= (names := {category, _SHAPENET_IDS.get(category, category)})
        if not names & present:
            others = sorted(present - {own_name, *_SPLIT_NAMES})[:60]
            raise UserError(f"{root}: has no category {category!r}. Its folders are {others}.")
    return [file for file in files if folders[file] & wanted]


def _named_splits(root: Path, files: list[Path]) -> dict[Path, str]:
    """Each file's split, by its innermost split folder, or else by names like data_train0.h5."""

    def last_split(words: Sequence[str]) -> str:
        return next((_SPLIT_NAMES[w] for w in map(str.lower, words[::-1]) if w in _SPLIT_NAMES), "")

    by_folder = {file: last_split(file.relative_to(root).parts[:-1]) for file in files}
    if any(by_folder.values()):
        return {file: split for file, split in by_folder.items() if split}
    here = root.absolute()
    own = last_split([here.stem])  # The path may be one split of a set, as in chairs/val.
    beside = (p for p in here.parent.iterdir() if p.suffix == here.suffix) if own else ()
    if any(last_split([other.stem]) not in ("", own) for other in beside):
        return dict.fromkeys(files, own)
    by_name = {file: last_split(re.findall("[A-Za-z]+", file.stem)) for file in files}
    # Lists like shape_names.txt lie beside ModelNet's HDF5 files.
    by_name = {f: split for f, split in by_name.items() if split or f.suffix.lower() != ".txt"}
    named = set(by_name.values())
    return by_name if len(named) > 1 and "" not in named and 2 * len(by_name) > len(files) else {}


def seeded_split(root: str | Path, shapes: list[Shape], split: str, seed: int) -> list[Shape]:
    """One split of an 80:10:10 division of the shapes. `root` names them in an error."""
    held_out = max(1, len(shapes) // 10) if len(shapes) >= 3 else 0
    # RandomState's stream is frozen, so a split stays the same under every NumPy.
    order = np.random.RandomState(seed % 2**32).permutation(len(shapes))
    val, test, train = np.split(order, [held_out, 2 * held_out])
    chosen = {"train": train, "val": val, "test": test}[split]
    if len(chosen) == 0:
        raise UserError(
            f"{root}: fewer than 3 shapes leave none for {split}. Add some, or use the train split."
        )
    return [shapes[i] for i in sorted(chosen)]
