"""Arrays of points: NPY, NPZ, HDF5 and PCD."""

import io
import math
import re
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import IO

import numpy as np

from ..errors import UserError, require
from .shape import Shape, check_count

_MAX_COLUMNS = 16
_USUAL_NAMES = ("points", "xyz", "vertices", "verts", "pointcloud", "point_cloud", "pos", "data")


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
            if file[key].id.get_storage_size() == 0:  # It would read as zeros.
                raise UserError(f"{path}: {key} was never written. Export the file again.")
            return file[key][()]

        return _choose(path, [n for n in names if isinstance(file[n], h5py.Dataset)], load)


def read_pcd(path: Path) -> list[Shape]:
    pypcd4 = require("pypcd4", "formats")
    content = path.read_bytes()
    found = re.search(rb"^POINTS[ \t]+(\d+)", content, re.M)
    if not found:
        raise ValueError("its header has no POINTS line")
    check_count(path, count := int(found[1]))
    if re.search(rb"^DATA ascii", content, re.M):
        # Keep every digit that was written; pypcd4 also wants exactly one space between values.
        content = re.sub(rb"(?m)^SIZE.*", lambda size: re.sub(rb"\d", b"8", size[0]), content)
        content = b"\n".join(b" ".join(line.split()) for line in content.splitlines())
    records = np.atleast_1d(pypcd4.PointCloud.from_fileobj(io.BytesIO(content)).pc_data)
    if len(records) != count:
        raise ValueError(f"its header announces {count:,} points and it holds {len(records):,}")
    return _shapes(str(path), records)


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
        return [Shape.from_points(name, array[:, :3])]
    return [Shape.from_points(f"{name}[{i}]", cloud[:, :3]) for i, cloud in enumerate(array)]
