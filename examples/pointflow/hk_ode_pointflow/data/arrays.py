"""Arrays of points: NPY, NPZ and HDF5."""

import logging
import math
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

import numpy as np

from ..errors import UserError, require
from .shape import MAY_BE_INDEX, Shape, check_count, starts_with_index

_MAX_COLUMNS = 16
_USUAL_NAMES = ("points", "xyz", "vertices", "verts", "pointcloud", "point_cloud", "pos", "data")

_log = logging.getLogger(__name__)


def read_npy(path: Path) -> list[Shape]:
    with path.open("rb") as file:
        _check_size(path, _npy_shape(path, file))
    return _shapes(str(path), np.load(path, mmap_mode="r"))


def read_npz(path: Path) -> list[Shape]:
    with zipfile.ZipFile(path) as archive:
        members = [name for name in archive.namelist() if name.endswith(".npy")]

        def load(key: str) -> np.ndarray:
            with archive.open(f"{key}.npy") as file:
                _check_size(path, _npy_shape(path, file))
                file.seek(0)
                return np.lib.format.read_array(file)

        return _choose(path, [name.removesuffix(".npy") for name in members], load)


def read_hdf5(path: Path) -> list[Shape]:
    h5py = require("h5py", "formats")
    with h5py.File(path, "r") as file:
        names: list[str] = []
        file.visit(names.append)

        def load(key: str) -> np.ndarray:
            _check_size(path, file[key].shape)
            _check_written(path, file[key])
            return file[key][()]

        return _choose(path, [n for n in names if isinstance(file[n], h5py.Dataset)], load)


def _check_written(path: Path, dataset: Any) -> None:
    """Refuses an HDF5 dataset with holes, which would read as zeros."""
    written = whole = 1
    if dataset.is_virtual:
        sources = dataset.virtual_sources()
        for source in sources:
            _check_source(path, Path(dataset.file.filename), source.file_name, source.dset_name)
        written, whole = sum(s.vspace.get_select_npoints() for s in sources), dataset.size
    elif dataset.id.get_storage_size() == 0:
        written = 0
    elif dataset.chunks:
        written = dataset.id.get_num_chunks()
        whole = math.prod(-(-n // c) for n, c in zip(dataset.shape, dataset.chunks, strict=True))
    holes_are_marked = dataset.dtype.kind == "f" and np.isnan(dataset.fillvalue)
    if written < whole and not holes_are_marked:
        extent = "only partly" if written else "never"
        raise UserError(f"{path}: {dataset.name} was {extent} written. Export the file again.")


def _check_source(path: Path, holder: Path, file_name: str, key: str) -> None:
    """Checks one source of a virtual dataset in `holder`, looking for it where HDF5 does."""
    given = holder.absolute() if file_name == "." else Path(file_name)
    for place in filter(Path.is_file, [holder.parent / given, given, holder.parent / given.name]):
        with require("h5py", "formats").File(place, "r") as file:
            if key in file:
                return _check_written(path, file[key])
    raise UserError(
        f"{path}: takes its points from {key} in {given}, which is missing. Put that file back."
    )


def _npy_shape(path: Path, file: IO[bytes]) -> tuple[int, ...]:
    npy = np.lib.format
    read = (
        npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
    )
    shape, _, dtype = read(file)
    if dtype.hasobject:
        raise UserError(
            f"{path}: holds pickled Python objects, which are not safe to load. "
            "Save plain arrays, with one file a cloud where their sizes differ."
        )
    return shape


def _check_size(path: Path, shape: tuple[int, ...]) -> None:
    columns = min((n for n in shape[1:] if 0 < n <= _MAX_COLUMNS), default=1)
    check_count(path, math.prod(shape) // columns)


def _choose(path: Path, keys: list[str], load: Callable[[str], np.ndarray]) -> list[Shape]:
    """The shapes in a container of named arrays."""

    def named(*names: str) -> list[str]:
        return [key for name in names for key in keys if key.lower().rpartition("/")[2] == name]

    if all(len(named(axis)) == 1 for axis in "xyz"):
        return _shapes(str(path), np.stack([load(key) for key in named(*"xyz")], axis=-1))
    candidates = next((named(name) for name in _USUAL_NAMES if named(name)), keys)
    if len(candidates) != 1:
        raise UserError(
            f"{path}: cannot tell which of its arrays {keys[:10]} holds the points. "
            "Name exactly one of them 'points'."
        )
    points = load(candidates[0])
    if faces := named("faces", "triangles"):
        return [Shape.from_mesh(str(path), points, load(faces[0]))]
    return _shapes(str(path), points)


def _shapes(name: str, array: np.ndarray) -> list[Shape]:
    """One cloud or a stack of them, as records or with coordinates along either last axis."""
    if array.dtype.names:
        fields = {field.lower(): field for field in array.dtype.names}
        if not fields.keys() >= set("xyz"):
            raise UserError(f"{name}: its fields are {list(fields)}. Name three x, y and z.")
        array = np.stack([array[fields[axis]] for axis in "xyz"], axis=-1)
    if array.size == 0:
        return [Shape.from_points(name, array)]  # Which says that it is empty.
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
        shapes = [_cloud(f"{name}[{i}]", cloud) for i, cloud in enumerate(array)]
    _check_filled(name, array[..., :3])
    return shapes


def _cloud(name: str, table: np.ndarray) -> Shape:
    shape = Shape.from_scan(name, table[:, :3])
    if table.shape[1] > 3 and starts_with_index(table):
        raise UserError(f"{name}: {MAY_BE_INDEX} Save only the columns x, y and z.")
    return shape


def _check_filled(name: str, points: np.ndarray) -> None:
    """An array that was made first and filled only in part still holds its first value."""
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
