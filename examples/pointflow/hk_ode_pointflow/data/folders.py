"""Finding the shapes under a path, and dividing them into splits."""

import functools
import logging
import re
from collections.abc import Callable, Container, Iterator, Sequence
from pathlib import Path

import numpy as np

from ..errors import UserError
from .arrays import words_in
from .categories import SHAPENET_IDS, SPLIT_NAMES
from .containers import divide
from .files import FORMATS, READERS, read_file
from .paths import NOTES, check_one_format, check_one_kind, find, root_of
from .shape import Shape
from .synthetic import KINDS, synthetic_clouds
from .text import NotATable

Source = str | Path | list[Shape] | None  # None stands for the built-in shapes

_SPLITS = ("train", "val", "test")
_ERRORS_SHOWN = 10

_log = logging.getLogger(__name__)


class Dataset:
    """The shapes of a source and their splits. A file is read when it is first needed.

    Names of folders, files or arrays give the splits. Without such names, the shapes are split
    80:10:10 at random, by `seed`.

    Args:
      formats: The extensions of the files to read from a folder.
      trained: Marks shapes that a random split should hold out only if there are too few others.
    """

    def __init__(
        self,
        source: Source,
        categories: Sequence[str] = (),
        seed: int = 0,
        *,
        formats: Container[str] = READERS,
        trained: Callable[[Shape], bool] = lambda shape: False,
    ):
        self._source, self._seed, self._trained = source, seed, trained
        self._files: list[Path] = []
        self._named: dict[Path, str] = {}
        self._read_splits: dict[str, list[Shape]] = {}
        self._read_file = functools.cache(read_file)
        if isinstance(source, str | Path):
            self.name, path = str(source), Path(source)
            files = find(path, formats)
            self._files = _in_categories(root_of(path), files, categories)
            check_one_kind(path, self._files)
            self._named = _named_splits(path, self._files)
        else:
            self.name = "the built-in shapes" if source is None else "the arrays"
            if categories:
                raise UserError(
                    f"categories cannot be selected from {self.name}, because they are selected "
                    "by folder name. Give a folder as `data=`, or do not select categories."
                )
        self.by_seed = source is not None and not self._named

    @property
    def splits(self) -> list[str]:
        """The names of the splits that exist."""
        if self.by_seed:
            return list(self._seeded)
        return [name for name in _SPLITS if self._source is None or name in self._named.values()]

    @functools.cached_property
    def shapes(self) -> list[Shape]:
        """All shapes in the order of their paths, including those outside any split folder."""
        if self._source is None:
            return [shape for name in _SPLITS for shape in self.split(name)]
        if isinstance(self._source, list):
            return self._source
        return list(_read(Path(self._source), self._files, self._read_file))

    def check_for_new_run(self) -> None:
        """Rejects ambiguous data. A stored run skips this, since it must find all its shapes."""
        if self._files:
            check_one_format(Path(self.name), self._files)
        if not self.by_seed or len(self._files) < 2:
            return
        for file in self._files:
            is_held_out = _last_split(words_in(file.stem)) in ("val", "test")
            # A file of one shape may show a test tube, and a text file may hold notes.
            if is_held_out and file.suffix.lower() not in NOTES and len(self._read_file(file)) > 1:
                raise UserError(
                    f"the name of {file} suggests that it holds validation or test shapes, but "
                    "they would be trained on. File names define the splits only if every name "
                    "contains a split and at least two splits occur. Move the files into folders "
                    "named train, and val or test."
                )

    def split(self, name: str) -> list[Shape]:
        if name not in _SPLITS:
            raise UserError(f"there is no split {name!r}. Choose from {', '.join(_SPLITS)}.")
        if name not in self.splits:
            raise UserError(
                f"{self.name}: has fewer than 3 shapes, which leaves none for {name}. Add more "
                "shapes, or use the train split."
                if self.by_seed
                else f"{self.name}: has no {name} shapes, only {' and '.join(self.splits)}. "
                f"Choose another split, or give a folder that has a {name} folder in it."
            )
        if self.by_seed:
            return self._seeded[name]
        if name not in self._read_splits:
            self._read_splits[name] = self._read_split(name)
        return self._read_splits[name]

    def _read_split(self, name: str) -> list[Shape]:
        if self._source is None:
            clouds = enumerate(synthetic_clouds(name))
            return [
                Shape.from_points(f"synthetic/{KINDS[i % len(KINDS)]}/{name}_{i}", cloud)
                for i, cloud in clouds
            ]
        outside = [file for file in self._files if file not in self._named]
        if outside and not self._read_splits:
            _log.warning(f"Left out {len(outside)} files in no split folder, such as {outside[0]}")
        files = [file for file, split in self._named.items() if split == name]
        return list(_read(Path(self.name), files, self._read_file))

    @functools.cached_property
    def _seeded(self) -> dict[str, list[Shape]]:
        shapes = self.shapes
        held_out = max(1, len(shapes) // 10) if len(shapes) >= 3 else 0
        # RandomState's stream is frozen, so a split stays the same under every NumPy.
        order = np.random.RandomState(self._seed % 2**32).permutation(len(shapes)).tolist()
        order.sort(key=lambda i: self._trained(shapes[i]))
        val, test, train = np.split(order, [held_out, 2 * held_out])
        parts = zip(_SPLITS, (train, val, test), strict=True)
        return {name: [shapes[i] for i in sorted(part)] for name, part in parts if len(part)}


def read_shapes(path: str | Path) -> list[Shape]:
    """Every shape in a file, a stack or a folder, checked, in the order of their paths."""
    return list(_read(Path(path), find(Path(path))))


def load_split(
    path: Source, split: str, *, categories: Sequence[str] = (), seed: int = 0
) -> list[Shape]:
    """One split of a `Dataset`."""
    return Dataset(path, categories, seed).split(split)


def _read(root: Path, files: list[Path], read: Callable = read_file) -> Iterator[Shape]:
    """Continues after a bad file, so that one error can name several files."""
    errors: list[str] = []
    found = False
    for file in files:
        try:
            yield from read(file)
            found = True
        except UserError as error:
            if isinstance(error, NotATable) and file != root and file.suffix.lower() in NOTES:
                _log.warning(f"Left out {error}")
            else:
                errors.append(str(error))
        if len(errors) == _ERRORS_SHOWN:
            errors.append("Stopped here; later files were not checked.")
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
        wanted |= (names := {category, SHAPENET_IDS.get(category, category)})
        if not names & present:
            others = sorted(present - {own_name, *SPLIT_NAMES})[:60]
            raise UserError(f"{root}: has no category {category!r}. Its folders are {others}.")
    return [file for file in files if folders[file] & wanted]


def _last_split(words: Sequence[str]) -> str:
    return next((SPLIT_NAMES[w] for w in map(str.lower, words[::-1]) if w in SPLIT_NAMES), "")


def _named_splits(path: Path, files: list[Path]) -> dict[Path, str]:
    """Each file's or array's split. It is held out if either its location or its name says so."""
    placed = _splits_by_place(path, files)
    own = {file: _last_split(words_in(divide(file)[1])) for file in files}
    if held_out := {file: split for file, split in own.items() if split in ("val", "test")}:
        splits = placed or dict.fromkeys(files, "train")
        return splits | {f: s for f, s in held_out.items() if splits.get(f, "train") == "train"}
    return placed or (own if all(own.values()) else {})


def _splits_by_place(path: Path, files: list[Path]) -> dict[Path, str]:
    """Each file's split, by its innermost split folder, or else by names like data_train0.h5."""
    root = root_of(path)
    by_folder = {file: _last_split(file.relative_to(root).parts[:-1]) for file in files}
    if any(by_folder.values()):
        return {file: split for file, split in by_folder.items() if split}
    if selected := _last_split([Path(part).stem for part in path.relative_to(root).parts]):
        return dict.fromkeys(files, selected)  # As in shapes.h5/chair/val or shapes/*/val.npy.
    here = root.absolute()
    own = _last_split([here.stem])  # The path may be one split of a set, as in chairs/val.
    beside = (p for p in here.parent.iterdir() if p.suffix == here.suffix) if own else ()
    if any(_last_split([other.stem]) not in ("", own) for other in beside):
        return dict.fromkeys(files, own)
    stems = {file: f"{divide(file)[0].stem} {divide(file)[1]}" for file in files}
    by_name = {file: _last_split(re.findall("[A-Za-z]+", stem)) for file, stem in stems.items()}
    # Lists like shape_names.txt lie beside ModelNet's HDF5 files.
    by_name = {f: split for f, split in by_name.items() if split or f.suffix.lower() != ".txt"}
    named = set(by_name.values())
    return by_name if len(named) > 1 and "" not in named and 2 * len(by_name) > len(files) else {}
