"""Meshes, and clouds in mesh formats: STL, OBJ and OFF.

trimesh parses STL, with a check here for truncated files. OBJ and OFF are parsed here, because
trimesh misplaces the relative indices of an OBJ with several objects, and repeats the lines of an
OFF that come before a comment.
"""

import io
import re
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import require
from .polygons import shape_from_polygons
from .shape import Shape, check_count
from .text import line_error, numbered_lines, open_text

# The statements of an OBJ whose vertices are control points, which need not lie on the shape.
_FREE_FORM_SURFACES, _FREE_FORM_CURVES = {"surf", "bsp", "bzp", "cdp"}, {"curv", "cdc"}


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
        with open_text(path) as file:
            text = file.read()
        if "endsolid" not in text.rstrip().rpartition("\n")[2].lower():
            raise ValueError("it does not end with endsolid")
        loaded = stl.load_stl_ascii(io.StringIO(text))
    solids = loaded["geometry"].values() if "geometry" in loaded else [loaded]
    vertices = np.concatenate([np.empty((0, 3)), *(solid["vertices"] for solid in solids)])
    return [shape_from_polygons(str(path), vertices, np.arange(len(vertices)).reshape(-1, 3))]


def read_obj(path: Path) -> list[Shape]:
    vertices: list[list[float]] = []
    faces, pending, first_lines = [], "", dict[str, int]()
    for number, line in numbered_lines(path):
        line = pending + line.partition("#")[0]
        pending = line[:-1] + " " if line.endswith("\\") else ""
        kind, *words = line.split() or [""]
        first_lines.setdefault(kind, number)
        if kind == "v" and not pending:
            vertices.append(_numbers(path, number, words[:3], float))
        elif kind == "f" and not pending:
            corners = _numbers(path, number, [word.partition("/")[0] for word in words], int)
            faces.append([i - 1 if i >= 0 else len(vertices) + i for i in corners])
    if pending:
        raise ValueError("its last line is continued")
    # In a file with faces, curves are ignored like lines, since they have no area.
    needed = _FREE_FORM_SURFACES if faces else _FREE_FORM_SURFACES | _FREE_FORM_CURVES
    if free_form := [number for kind, number in first_lines.items() if kind in needed]:
        cause = "describes a free-form (NURBS) surface or curve by its control points."
        raise line_error(path, free_form[0], f"{cause} Export it as a polygon mesh.")
    return [shape_from_polygons(str(path), vertices, faces)]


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
        faces.append(_numbers(path, number, words[1 : size + 1], int, least=max(1, size)))
    if (len(vertices), len(faces)) != (num_vertices, num_faces):
        raise ValueError(
            f"its header announces {num_vertices:,} vertices and {num_faces:,} faces, "
            f"and it holds {len(vertices):,} and {len(faces):,}"
        )
    return [shape_from_polygons(str(path), vertices, faces)]


def _numbers(path: Path, number: int, words: list[str], kind: type, least: int = 3) -> list[Any]:
    try:
        if len(words) >= least:
            return [kind(word.replace(",", ".")) for word in words]
    except ValueError:
        pass
    cause = f"expected {least} or more numbers, not {' '.join(words)[:80]!r}."
    raise line_error(path, number, f"{cause} Fix the line or export the file again.")
