"""PLY clouds and meshes.

Parsed here, since trimesh rounds the digits of an ASCII file to float32 and reads neither strips
nor binary faces of several sizes, and plyfile is under the GPL.
"""

import io
import re
import struct
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from .polygons import shape_from_polygons, strip_triangles
from .shape import Shape, check_count

_TYPES = "char uchar short ushort int uint float double"
_SIZED_TYPES = "int8 uint8 int16 uint16 int32 uint32 float32 float64 int64 uint64 float16"
_CODES = dict(zip(f"{_TYPES} {_SIZED_TYPES}".split(), 2 * "bBhHiIfd" + "qQe", strict=True))


class _Property(NamedTuple):
    name: str
    code: str  # The type of its values, as `struct` and NumPy name it.
    length_code: str  # The type of a list's length; "" for a single value.


class _Element(NamedTuple):
    name: str
    rows: int
    properties: list[_Property]


def read_ply(path: Path) -> list[Shape]:
    header, *rest = re.split(rb"(?m)^end_header[ \t\r]*\n", path.read_bytes(), maxsplit=1)
    form = re.search(rb"(?im)^\s*format\s+(\S+)", header)
    if not (form and rest):
        raise ValueError("its header lacks the format or the end_header line")
    elements = _elements(header)
    check_count(path, max((element.rows for element in elements), default=0))
    order = ">" if b"big" in form[1].lower() else "<"
    is_ascii = form[1].lower() == b"ascii"
    body = _ascii(rest[0], elements) if is_ascii else _binary(rest[0], elements, order)
    tables = {
        element.name: {p.name: c for p, c in zip(element.properties, columns, strict=True)}
        for element, columns in zip(elements, body, strict=True)
    }
    vertex = tables.get("vertex", dict.fromkeys("xyz", ()))
    if not vertex.keys() >= set("xyz"):
        raise ValueError(f"its vertices have {list(vertex)}, not x, y and z")
    vertices = np.column_stack([vertex[axis] for axis in "xyz"])
    polygons = _corners(tables["face"]) if "face" in tables else []
    if "tristrips" in tables:
        polygons = [*polygons, *strip_triangles(_corners(tables["tristrips"]))]
    return [shape_from_polygons(str(path), vertices, polygons)]


def _elements(header: bytes) -> list[_Element]:
    """The elements that have rows."""
    elements = []
    for line in header.splitlines():
        match line.decode("ascii", "replace").split():
            case ["element", name, rows]:
                elements.append(_Element(name, int(rows), []))
            case ["property", "list", length, kind, name]:
                elements[-1].properties.append(_Property(name, _CODES[kind], _CODES[length]))
            case ["property", kind, name]:
                elements[-1].properties.append(_Property(name, _CODES[kind], ""))
    elements = [element for element in elements if element.rows]
    if not all(element.properties for element in elements):
        raise ValueError("an element has rows but no properties")
    return elements


def _corners(table: dict[str, Any]) -> Any:
    names = [n for n in table if n in ("vertex_indices", "vertex_index") or len(table) == 1]
    if not names:
        raise ValueError("its faces have no vertex_indices")
    faces = table[names[0]]
    return faces if isinstance(faces, np.ndarray) else [list(map(int, face)) for face in faces]


def _row(element: _Element, take: Callable[[str, int], Sequence]) -> list[Sequence]:
    """Reads each property's values. `take(code, count)` returns the next values of that type."""
    return [
        take(p.code, int(take(p.length_code, 1)[0]) if p.length_code else 1)
        for p in element.properties
    ]


def _ascii(body: bytes, elements: list[_Element]) -> Iterator[Sequence]:
    """Yields each element's columns, at the full precision of the text."""
    lines = [line for line in body.splitlines() if line.strip()]
    if len(lines) != (total := sum(element.rows for element in elements)):
        raise ValueError(f"its header announces {total:,} rows and it holds {len(lines):,}")
    unread = iter(lines)
    for element in elements:
        rows = islice(unread, element.rows)
        if any(p.length_code for p in element.properties):
            yield list(zip(*(_ascii_row(element, row) for row in rows), strict=True))
            continue
        columns = np.loadtxt(rows, ndmin=2, comments=None).T
        if len(columns) != (width := len(element.properties)):
            raise ValueError(f"each {element.name} has {len(columns)} values, not {width}")
        yield list(columns)


def _ascii_row(element: _Element, line: bytes) -> list[Sequence]:
    values = map(float, line.split())
    try:
        row = _row(element, lambda _, count: [next(values) for _ in range(count)])
        if next(values, None) is None:
            return row
    except StopIteration:
        pass
    raise ValueError(f"the {element.name} {line[:80].decode()!r} has too few or too many values")


def _binary(body: bytes, elements: list[_Element], order: str) -> Iterator[Sequence]:
    """Yields each element's columns: in one read if all rows have one layout, else row by row."""
    stream = io.BytesIO(body)

    def take(code: str, count: int) -> Sequence:
        layout = f"{order}{count}{code}"
        return struct.unpack(layout, stream.read(struct.calcsize(layout)))

    for element in elements:
        start, fields = stream.tell(), list[tuple]()
        for i, (p, values) in enumerate(zip(element.properties, _row(element, take), strict=True)):
            fields += [(f"length {i}", order + p.length_code)] if p.length_code else []
            fields += [(str(i), order + p.code, (len(values),))]
        size = stream.tell() - start
        table = np.frombuffer(body, fields, min(element.rows, (len(body) - start) // size), start)
        lengths = [table[name] for name, *_ in fields if name.startswith("length")]
        if len(table) == element.rows and all((n == n[0]).all() for n in lengths):
            stream.seek(start + table.nbytes)
            yield [table[str(i)] for i in range(len(element.properties))]
        elif lengths:
            stream.seek(start)
            yield list(zip(*(_row(element, take) for _ in range(element.rows)), strict=True))
        else:
            raise ValueError(f"it holds {len(table):,} of {element.rows:,} {element.name} rows")
    # In a mesh, misaligned values would show up as invalid faces. In a cloud they go unnoticed.
    if stream.read(1) and not any(element.name == "face" for element in elements):
        raise ValueError("it is longer than its header announces")
