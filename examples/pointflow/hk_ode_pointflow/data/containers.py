"""Lists and loads the named arrays in NPZ and HDF5 files."""

import contextlib
import math
import zipfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from ..errors import UserError, require

ENDINGS = (".npz", ".h5", ".hdf5")


class Array(NamedTuple):
    """An array whose values have not been read yet."""

    shape: tuple[int, ...]
    dtype: np.dtype
    load: Callable[[], np.ndarray]


# Maps a name to that array, or to all arrays in that group, keyed by their full names.
Lookup = Callable[[str], dict[str, Array]]


def divide(path: Path) -> tuple[Path, str]:
    """Splits a path such as shapes.h5/chair/train into the file and the name within it, or ""."""
    for file in path.parents:
        if file.suffix.lower() in ENDINGS and file.is_file():
            return file, path.relative_to(file).as_posix()
    return path, ""


@contextlib.contextmanager
def opened(path: Path) -> Iterator[Lookup]:
    if path.suffix.lower() == ".npz":
        with zipfile.ZipFile(path) as archive:
            yield lambda key: dict(_in_npz(archive, key))
    else:
        with require("h5py", "formats").File(path, "r") as file:
            yield lambda key: dict(_in_hdf5(path, file, key))


def npy_header(file: IO[bytes]) -> tuple[tuple[int, ...], np.dtype]:
    npy = np.lib.format
    read = (
        npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
    )
    shape, _, dtype = read(file)
    return shape, dtype


def _in_npz(archive: zipfile.ZipFile, key: str) -> Iterator[tuple[str, Array]]:
    def load(member: str) -> np.ndarray:
        with archive.open(member) as file:
            return np.lib.format.read_array(file)

    for member in archive.namelist():
        if member.endswith(".npy") and (not key or member.startswith((f"{key}/", f"{key}.npy"))):
            with archive.open(member) as file:
                header = npy_header(file)
            yield member.removesuffix(".npy"), Array(*header, partial(load, member))


def _in_hdf5(path: Path, file: Any, key: str) -> Iterator[tuple[str, Array]]:
    """Follows links of every kind. All names of one dataset share one `Array`."""
    h5py = require("h5py", "formats")

    def load(name: str) -> np.ndarray:
        if (dataset := file.get(name)) is None:
            raise UserError(f"{path}: {name} is a link to a missing file or array. Restore it.")
        _check_written(path, dataset)
        return dataset[()]

    def walk(name: str, node: Any, above: set[Any]) -> Iterator[tuple[str, Array]]:
        if node is None:  # List a broken link, so that no other array is read in its place.
            yield name, Array((), np.dtype(float), partial(load, name))
        elif isinstance(node, h5py.Dataset):
            array = Array(node.shape or (), node.dtype, partial(load, name))
            yield name, seen.setdefault(node, array)
        elif isinstance(node, h5py.Group) and node not in above:
            for child in node:
                yield from walk(f"{name}/{child}".lstrip("/"), node.get(child), above | {node})

    seen: dict[Any, Array] = {}
    if not key or key in file:
        yield from walk(key, file.get(key or "/"), set())


def _check_written(path: Path, dataset: Any) -> None:
    """Rejects an HDF5 dataset with unwritten parts, which would read as zeros."""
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
        f"{path}: takes its points from {key} in {given}, which is missing. Restore that file."
    )
