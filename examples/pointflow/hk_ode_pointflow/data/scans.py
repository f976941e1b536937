"""Scanner formats: PCD through pypcd4, and LAS and LAZ through laspy."""

import io
import logging
from pathlib import Path
from typing import IO

import numpy as np

from ..errors import UserError, require
from .shape import Shape, check_count

_LAS_CHUNK = 1_000_000  # Points unpacked at a time, since x, y and z are a small part of each.

_log = logging.getLogger(__name__)


def read_las(path: Path) -> list[Shape]:
    laspy = require("laspy", "formats")
    with laspy.open(path, read_evlrs=False) as file:
        check_count(path, count := file.header.point_count)
        if file.header.are_points_compressed:
            require("lazrs", "formats")
        kept, withheld = [np.empty((0, 3))], 0
        for chunk in file.chunk_iterator(_LAS_CHUNK):
            deleted = np.asarray(chunk.withheld, bool)  # The specification's meaning of the flag.
            kept.append(np.column_stack([chunk.x, chunk.y, chunk.z])[~deleted])
            withheld += int(deleted.sum())
    if withheld:
        _log.warning("%s: dropped %d points that are marked as withheld", path, withheld)
    return _cloud(path, np.concatenate(kept), count - withheld)


def read_pcd(path: Path) -> list[Shape]:
    pypcd4 = require("pypcd4", "formats")
    with path.open("rb") as file:
        layout = pypcd4.MetaData(**_pcd_layout(file))
        check_count(path, layout.points)
        names = layout.build_dtype().names
        if not set(names) >= set("xyz"):
            raise UserError(f"{path}: its fields are {layout.fields}. Name three x, y and z.")
        if layout.data == "ascii":  # pypcd4 would round to float32, and needs single spaces.
            lines = file.read().splitlines()
            records = np.loadtxt(lines, [(name, float) for name in names], ndmin=1)
        else:
            content = io.BytesIO(layout.compose_header().encode() + file.read())
            records = pypcd4.PointCloud.from_fileobj(content).pc_data
    points = np.column_stack([records[axis] for axis in "xyz"])
    # In a PCD, one coordinate that is not finite is enough to mark a point as missing.
    points = np.where(np.isfinite(points).all(axis=1, keepdims=True), points, np.nan)
    return _cloud(path, points, layout.points)


def _pcd_layout(file: IO[bytes]) -> dict[str, object]:
    """The header, with the defaults for what versions before 0.7 leave out and pypcd4 demands."""
    header: dict[str, list[str]] = {}
    while "data" not in header and (line := file.readline()):
        key, *values = line.decode("ascii", "replace").lower().split() or [""]
        header["fields" if key == "columns" else key] = values
    if not (header.keys() >= {"fields", "data"} and header.keys() & {"points", "width"}):
        raise ValueError("its header lacks FIELDS, POINTS or DATA")
    width, height = (int(header.get(key, ["1"])[0]) for key in ("width", "height"))
    points = int(header["points"][0]) if "points" in header else width * height
    fields = header["fields"]
    return {
        "fields": [f"padding{i}" if name == "_" else name for i, name in enumerate(fields)],
        "size": header.get("size", [4] * len(fields)),
        "type": [kind.upper() for kind in header.get("type", "F" * len(fields))],
        "count": header.get("count", [1] * len(fields)),
        "width": points,
        "points": points,
        "data": header["data"][0],
    }


def _cloud(path: Path, points: np.ndarray, announced: int) -> list[Shape]:
    if len(points) != announced:
        raise ValueError(f"its header announces {announced:,} points and it holds {len(points):,}")
    return [Shape.from_scan(str(path), points)]
