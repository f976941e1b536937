"""Arrays of points: NPY, NPZ and HDF5."""

import logging
import math
import re
from pathlib import Path

import numpy as np

from ..errors import UserError
from . import containers
from .categories import SPLIT_NAMES
from .containers import Array
from .shape import MAY_BE_INDEX, TINY, Shape, check_count, check_stack, starts_with_index

_MAX_COLUMNS = 16
_VERTICES, _FACES = ("vertices", "verts"), ("faces", "triangles")
_USUAL_NAMES = ("points", "xyz", *_VERTICES, "pointcloud", "point_cloud", "pos", "data")
# Words in the name of an array that may hold shapes, and in the name of a per-point attribute.
_SHAPE_WORDS = {*_USUAL_NAMES, *SPLIT_NAMES, "cloud", "clouds", "pointclouds", "pc", "pts"}
_ATTRIBUTE = re.compile("normals?|colou?rs?|rgba?|labels?|seg|features?|faces?|triangles?|uvs?")

_log = logging.getLogger(__name__)


def read_npy(path: Path) -> list[Shape]:
    with path.open("rb") as file:
        array = Array(*containers.npy_header(file), lambda: np.load(path, mmap_mode="r"))
    return _shapes(str(path), _load(path, array))


def read_container(path: Path) -> list[Shape]:
    """Reads the shapes of an NPZ or HDF5 file, or of the array or group that `path` names in it."""
    file, key = containers.divide(path)
    with containers.opened(file) as lookup:
        arrays = lookup(key)
        if key and not arrays:
            raise UserError(f"{file}: has no array {key}. Choose from {list(lookup(''))[:10]}.")
        chosen = [key] if key in arrays else _choose(file, arrays)
        if key in arrays and path.name.lower() in _VERTICES:
            for name in _FACES:
                arrays |= lookup(key.removesuffix(path.name) + name)
        loaded = [_load(path, arrays[name]) for name in chosen]
        if len(loaded) > 1:
            return _shapes(str(path), np.stack(loaded, axis=-1))
        if faces := [name for name in _named(arrays, *_FACES) if name != key]:
            return [Shape.from_mesh(str(path), loaded[0], _load(path, arrays[faces[0]]))]
        return _shapes(str(path), loaded[0])


def _load(path: Path, array: Array) -> np.ndarray:
    if array.dtype.hasobject:
        raise UserError(
            f"{path}: holds pickled Python objects, which are not safe to load. "
            "Save plain arrays, with one file per cloud if their sizes differ."
        )
    columns = min((n for n in array.shape[1:] if 0 < n <= _MAX_COLUMNS), default=1)
    check_count(path, math.prod(array.shape) // columns)
    return array.load()


def _named(arrays: dict[str, Array], *names: str) -> list[str]:
    return [key for name in names for key in arrays if key.lower().rpartition("/")[2] == name]


def _choose(file: Path, arrays: dict[str, Array]) -> list[str]:
    """Picks the array of points, or the x, y and z arrays. Raises if the choice is ambiguous."""
    if all(len(_named(arrays, axis)) == 1 for axis in "xyz"):
        return _named(arrays, *"xyz")
    if not arrays:
        raise UserError(f"{file}: holds no arrays. Remove it or export it again.")
    usual = next(filter(None, (_named(arrays, name) for name in _USUAL_NAMES)), list(arrays))
    first = arrays[usual[0]]
    rivals = [key for key, array in arrays.items() if _may_hold_shapes(key, array, first)]
    if others := [key for key in usual + rivals if arrays[key] is not first]:
        names = list(dict.fromkeys([usual[0], *others]))
        example = min([key for key in names if key in rivals] or names, key=lambda k: "test" in k)
        every = file.joinpath(*["*"] * len(Path(example).parts))
        raise UserError(
            f"{file}: cannot tell which of its arrays {names[:10]} holds the points. Name one, as "
            f"in '{file / example}', or take them all with '{every}'. A * may also appear in the "
            "name of the file."
        )
    return usual[:1]


def is_attribute(key: str) -> bool:
    """Whether an array is named as normals, labels or the like."""
    return any(map(_ATTRIBUTE.fullmatch, _words(key)))


def words_in(name: str) -> list[str]:
    return [word.lower() for word in re.findall("[A-Z]?[a-z]+|[A-Z]+", name)]


def _words(key: str) -> set[str]:
    return set(words_in(key.rpartition("/")[2]))


def _may_hold_shapes(key: str, array: Array, chosen: Array) -> bool:
    """Whether `array` is laid out as points, and is named so or has other rows than `chosen`."""
    rows, columns = array.shape[-2:] if len(array.shape) in (2, 3) else (0, 0)
    is_table = 3 <= columns <= _MAX_COLUMNS or rows == 3 < columns
    if not (is_table or array.dtype.names) or is_attribute(key):
        return False
    is_small = is_table and max(rows, columns) <= TINY and array.shape[-2:] != chosen.shape[-2:]
    if is_small and _words(key).isdisjoint(_VERTICES):
        return False  # Such as a mean, a bounding box or a pose. A mesh may be this small.
    is_like = array.dtype.kind == "f" and len(array.shape) == len(chosen.shape) and rows > TINY
    return bool(_words(key) & _SHAPE_WORDS) or (is_like and array.shape[:-1] != chosen.shape[:-1])


def _shapes(name: str, array: np.ndarray) -> list[Shape]:
    """Converts a cloud or a stack: records, or coordinates along either of the last two axes."""
    if array.dtype.names:
        fields = {field.lower(): field for field in array.dtype.names}
        if not fields.keys() >= set("xyz"):
            raise UserError(f"{name}: its fields are {list(fields)}. Name three x, y and z.")
        array = np.stack([array[fields[axis]] for axis in "xyz"], axis=-1)
    if array.size == 0:
        return [Shape.from_points(name, array)]  # This raises the error for an empty cloud.
    rows, columns = array.shape[-2:] if array.ndim in (2, 3) else (0, 0)
    if rows == 3 and columns > _MAX_COLUMNS:
        array = array.swapaxes(-1, -2)
    elif not 3 <= columns <= _MAX_COLUMNS or rows == 3 < columns:
        raise UserError(
            f"{name}: cannot tell x, y and z in an array of shape {array.shape}. "
            "Save it as (points, 3) or (shapes, points, 3)."
        )
    if array.ndim == 2:
        shapes = [_cloud(name, array)]
    else:
        check_stack(name, *array.shape[:2])
        shapes = [_cloud(f"{name}[{i}]", cloud) for i, cloud in enumerate(array)]
    _check_filled(name, array[..., :3])
    return shapes


def _cloud(name: str, table: np.ndarray) -> Shape:
    shape = Shape.from_scan(name, table[:, :3])
    if table.shape[1] > 3 and starts_with_index(table):
        raise UserError(f"{name}: {MAY_BE_INDEX} Save only the columns x, y and z.")
    return shape


def _check_filled(name: str, points: np.ndarray) -> None:
    """Detects a preallocated, partly filled array, whose other shapes hold the fill value."""
    clouds = points.reshape(-1, *points.shape[-2:])
    blank = [i for i, cloud in enumerate(clouds) if (cloud == cloud[0, 0]).all()]
    if 0 < len(blank) < len(clouds) and clouds.shape[1] > 1:
        raise UserError(
            f"{name}: was only partly written: {len(blank)} of its {len(clouds)} shapes, from "
            f"[{blank[0]}], hold nothing but {clouds[blank[0], 0, 0]:g}. Export it without them."
        )
    if not blank and (padded := np.count_nonzero(~clouds[:, -2:].any(axis=(1, 2)))):
        _log.warning(
            "%s: %d of its %d shapes end in a run of zeros, which are read as points. If those "
            "are padding or were never written, remove them or make them NaN.",
            name,
            padded,
            len(clouds),
        )
