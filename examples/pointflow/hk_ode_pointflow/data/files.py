"""Reads the shapes of one file, or raises an error that names the file."""

import contextlib
import logging
from collections.abc import Iterator
from pathlib import Path

from ..errors import UserError
from . import arrays, containers, glb, meshes, ply, scans, text
from .shape import Shape

MAX_BYTES = 32 * 2**30

READERS = {
    ".npy": arrays.read_npy,
    **dict.fromkeys(containers.ENDINGS, arrays.read_container),
    ".pcd": scans.read_pcd,
    ".las": scans.read_las,
    ".laz": scans.read_las,
    ".ply": ply.read_ply,
    ".obj": meshes.read_obj,
    ".off": meshes.read_off,
    ".stl": meshes.read_stl,
    ".glb": glb.read_glb,
    **dict.fromkeys([".xyz", ".xyzn", ".asc", ".pts", ".txt", ".csv", ".tsv"], text.read_text),
}
FORMATS = " ".join(READERS)

_log = logging.getLogger(__name__)


def read_file(path: Path) -> list[Shape]:
    """Reads the shapes of a file, or of the array that the path names within a file."""
    file, _ = containers.divide(path)
    if (suffix := file.suffix.lower()) not in READERS:
        raise UserError(f"{path}: is not a known format. Convert it to one of: {FORMATS}")
    with _reading(file):
        shapes = READERS[suffix](path)
    if missing := sum(shape.missing for shape in shapes):
        _log.warning("%s: dropped %d points that are marked as missing (NaN)", path, missing)
    return shapes


def array_names(file: Path) -> list[str]:
    with _reading(file), containers.opened(file) as lookup:
        return sorted(lookup(""))


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    """Checks a file's size, and converts errors in the block to a UserError that names the file."""
    try:
        size = path.stat().st_size
        if size == 0:
            raise UserError(f"{path}: is empty. Remove it or copy it again.")
        if size > MAX_BYTES:
            raise UserError(f"{path}: is past the limit of {MAX_BYTES >> 30} GiB. Split it.")
        yield
    except UserError:
        raise
    except MemoryError as error:
        raise UserError(f"{path}: does not fit in memory. Use fewer points or shapes.") from error
    except (PermissionError, FileNotFoundError) as error:
        raise UserError(f"{path}: cannot be opened ({error.strerror}).") from error
    except Exception as error:  # The libraries report damage with errors of every type.
        raise UserError(
            f"{path}: is cut short, damaged or not a {path.suffix.lower()} file ({error}). "
            "Copy or export it again."
        ) from error
