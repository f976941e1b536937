"""Meshes, and clouds in mesh formats: PLY, STL, OBJ and OFF.

trimesh parses PLY and STL, and is checked here for files cut short. OBJ and OFF are parsed here:
trimesh misplaces the relative indices of an OBJ with several objects, and repeats the lines of an
OFF that come before a comment.
"""

import codecs
import io
import re
import struct
from collections.abc import Iterator
from itertools import islice, repeat
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import require
from .shape import Shape, check_count
from .text import line_error, numbered_lines

_PLY_TYPES = "char uchar short ushort int uint float double"
_PLY_SIZED_TYPES = "int8 uint8 int16 uint16 int32 uint32 float32 float64"
_PLY_CODES = dict(zip(f"{_PLY_TYPES} {_PLY_SIZED_TYPES}".split(), "bBhHiIfd" * 2, strict=True))


def read_ply(path: Path) -> list[Shape]:
    content = path.read_bytes().removeprefix(codecs.BOM_UTF8).lstrip()
    end = re.search(rb"^end_header[ \t\r]*\n", content, re.M)
    if not end:
        raise ValueError("it has no end_header line")
    lines = content[: end.end()].decode("ascii", "replace").splitlines()
    header = "".join(
        " ".join(words) + "\n"
        for words in map(str.split, lines)
        if words and words[0] not in ("comment", "obj_info")
    )
    counts = {name: int(n) for name, n in re.findall(r"element (\S+) (\d+)", header)}
    check_count(path, max(counts.values(), default=0))
    body = content[end.end() :]
    if "format ascii" in header:
        loaded = _ascii_ply(header, [row for row in body.splitlines() if row.strip()], counts)
    else:
        try:
            loaded = _trimesh_ply(header, body)
        except ValueError:  # trimesh needs every face of a binary file to have as many corners.
            if not counts.get("face"):
                raise
            loaded = _ascii_ply(header, _binary_ply_rows(header, body), counts)
    faces = loaded.get("faces")
    if counts.get("face") and faces is None:
        raise ValueError("its faces are missing")
    return [_shape(path, loaded.get("vertices", []), [] if faces is None else faces)]


def _trimesh_ply(header: str, body: bytes) -> dict[str, Any]:
    ply = require("trimesh.exchange.ply", "pointflow")
    # Under these names trimesh would build paths and textures, which can fail.
    header = header.replace("element edge", "element unused")
    header = re.sub(r"(?m) (texcoord|texture_u|u|s)$", r" unused_\1", header)
    return ply.load_ply(io.BytesIO(header.encode() + body), fix_texture=False, skip_materials=True)


def _ascii_ply(header: str, rows: list[bytes], counts: dict[str, int]) -> dict[str, Any]:
    if len(rows) != (total := sum(counts.values())):
        raise ValueError(f"its header announces {total:,} rows and it holds {len(rows):,}")
    for index, (properties, row) in enumerate(zip(_ply_layouts(header), rows, strict=True), 1):
        words, width = row.split(), 0
        for kind, *_ in properties:
            width += 1 + (int(words[width]) if kind == "list" else 0)
        if width != len(words):
            raise ValueError(f"row {index} after its header has {len(words)} values, not {width}")
    header = re.sub(r"format \S+", "format ascii", header)
    header = re.sub(r"property float(32)? ", "property double ", header)  # Keep every digit.
    return _trimesh_ply(header, b"\n".join(rows))


def _binary_ply_rows(header: str, body: bytes) -> list[bytes]:
    """A binary body as the rows of an ASCII one."""
    stream, order, rows = io.BytesIO(body), ">" if "big_endian" in header else "<", []

    def take(kind: str, count: int = 1) -> tuple[Any, ...]:
        layout = f"{order}{count}{_PLY_CODES[kind]}"
        return struct.unpack(layout, stream.read(struct.calcsize(layout)))

    for properties in _ply_layouts(header):
        row: list[Any] = []
        for kind, *rest in properties:
            row += take(rest[0] if kind == "list" else kind)
            row += take(rest[1], row[-1]) if kind == "list" else ()
        rows.append(" ".join(map(repr, row)).encode())
    return rows


def _ply_layouts(header: str) -> Iterator[list[list[str]]]:
    """For each row of the body, its properties as the header declares them."""
    for count, block in re.findall(r"element \S+ (\d+)\n((?:property .*\n)+)", header):
        yield from repeat([line.split()[1:] for line in block.splitlines()], int(count))


def read_stl(path: Path) -> list[Shape]:
    stl = require("trimesh.exchange.stl", "pointflow")
    content = path.read_bytes()
    count = int.from_bytes(content[80:84], "little")
    if len(content) == 84 + 50 * count:
        loaded = stl.load_stl_binary(io.BytesIO(content))
    elif b"\0" in content[:200]:
        check_count(path, count)
        raise ValueError(f"its length does not fit the {count:,} triangles of its header")
    else:
        # Solids' names go, as trimesh would take a "vertex" in one for data.
        text = re.sub(rb"solid.*", b"solid", b"\n".join(content.lower().splitlines()))
        if not text.rstrip().endswith(b"endsolid"):
            raise ValueError("it does not end with endsolid")
        loaded = stl.load_stl_ascii(io.BytesIO(text))
    solids = loaded["geometry"].values() if "geometry" in loaded else [loaded]
    vertices = np.concatenate([np.empty((0, 3)), *(solid["vertices"] for solid in solids)])
    return [_shape(path, vertices, np.arange(len(vertices)).reshape(-1, 3))]


def read_obj(path: Path) -> list[Shape]:
    vertices: list[list[float]] = []
    faces, pending = [], ""
    for number, line in numbered_lines(path):
        line = pending + line.partition("#")[0]
        pending = line[:-1] + " " if line.endswith("\\") else ""
        kind, *words = line.split() or [""]
        if kind == "v" and not pending:
            vertices.append(_numbers(path, number, words[:3], float))
        elif kind == "f" and not pending:
            corners = _numbers(path, number, [word.partition("/")[0] for word in words], int)
            faces.append([i - 1 if i >= 0 else len(vertices) + i for i in corners])
    if pending:
        raise ValueError("its last line is continued")
    return [_shape(path, vertices, faces)]


def read_off(path: Path) -> list[Shape]:
    lines = ((n, line.partition("#")[0].split()) for n, line in numbered_lines(path))
    rows = ((n, words) for n, words in lines if words)
    number, words = next(rows, (1, []))
    # ModelNet glues the counts to the keyword.
    if not (words := re.sub(r"^(ST)?C?N?OFF", "", " ".join(words)).split()):
        number, words = next(rows, (number, []))
    num_vertices, num_faces = _numbers(path, number, words[:2], int, least=2)
    check_count(path, max(num_vertices, num_faces))
    vertices = [_numbers(path, n, words[:3], float) for n, words in islice(rows, num_vertices)]
    faces = []
    for number, words in rows:
        (size,) = _numbers(path, number, words[:1], int, least=1)
        faces.append(_numbers(path, number, words[1 : size + 1], int, least=max(3, size)))
    if (len(vertices), len(faces)) != (num_vertices, num_faces):
        raise ValueError(
            f"its header announces {num_vertices:,} vertices and {num_faces:,} faces, "
            f"and it holds {len(vertices):,} and {len(faces):,}"
        )
    return [_shape(path, vertices, faces)]


def _numbers(path: Path, number: int, words: list[str], kind: type, least: int = 3) -> list[Any]:
    try:
        if len(words) >= least:
            return [kind(word.replace(",", ".")) for word in words]
    except ValueError:
        pass
    cause = f"expected {least} or more numbers, not {' '.join(words)[:80]!r}."
    raise line_error(path, number, f"{cause} Mend the line or export the file again.")


def _shape(path: Path, vertices: Any, polygons: Any) -> Shape:
    if len(polygons) == 0:
        return Shape.from_points(str(path), vertices)
    geometry = require("trimesh.geometry", "pointflow")
    if isinstance(polygons, np.ndarray) and polygons.dtype != object:
        polygons = np.atleast_2d(polygons)
    return Shape.from_mesh(str(path), vertices, geometry.triangulate_quads(polygons))
