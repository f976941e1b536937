"""Triangulates polygons and triangle strips."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ..errors import require
from .shape import Shape


def shape_from_polygons(name: str, vertices: ArrayLike, polygons: Any) -> Shape:
    """Builds a mesh from lists of vertex indices, or a cloud if no list has three or more."""
    if not (isinstance(polygons, np.ndarray) and polygons.shape[-1] >= 3):
        polygons = [corners for corners in polygons if len(corners) >= 3]  # No points or edges.
    if len(polygons) == 0:
        return Shape.from_scan(name, vertices)
    fans = require("trimesh.geometry", "pointflow").triangulate_quads
    mesh = Shape.from_mesh(name, vertices, fans(polygons))
    if not (concave := dict(_cut_concave(mesh.points, polygons))):
        return mesh
    others = fans([polygon for i, polygon in enumerate(polygons) if i not in concave])
    return Shape.from_mesh(name, vertices, np.vstack([others.reshape(-1, 3), *concave.values()]))


def _cut_concave(points: np.ndarray, polygons: Any) -> Iterator[tuple[int, np.ndarray]]:
    """Yields the index and the triangles of each polygon that a triangle fan would overshoot."""
    sizes = np.fromiter(map(len, polygons), int)
    for size in np.unique(sizes[sizes > 3]):
        numbers = np.flatnonzero(sizes == size)
        corners = np.array([polygons[i] for i in numbers], np.int64)
        spokes = points[corners] - points[corners[:, :1]]
        fan = np.cross(spokes[:, 1:-1], spokes[:, 2:])
        normals = fan.sum(axis=1)
        areas, whole = np.linalg.norm(fan, axis=2), np.linalg.norm(normals, axis=1, keepdims=True)
        # A triangle over 120 degrees from its polygon's normal is folded back. At a smaller angle,
        # the face is only non-planar.
        folded = np.einsum("pti,pi->pt", fan, normals) < -0.5 * areas * whole
        for i in np.flatnonzero((folded & (areas > 1e-9 * whole)).any(axis=1)):
            outline = np.delete(spokes[i], np.abs(normals[i]).argmax(), axis=1)
            earcut = require("mapbox_earcut", "pointflow").triangulate_float64
            ears = earcut(np.ascontiguousarray(outline), np.array([size], np.uint32))
            yield numbers[i], corners[i, ears].reshape(-1, 3)


def strip_triangles(strips: Iterable[ArrayLike]) -> np.ndarray:
    """Makes a triangle of every three consecutive indices. -1 or a repeat starts a new strip."""
    corners = np.concatenate([np.append(np.asarray(strip, np.int64), -1) for strip in strips])
    a, b, c = triangles = np.stack([corners[:-2], corners[1:-1], corners[2:]])
    return triangles.T[(triangles != -1).all(axis=0) & (a != b) & (b != c) & (a != c)]
