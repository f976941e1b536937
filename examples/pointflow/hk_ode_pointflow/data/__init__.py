"""Users' point clouds and meshes: finding, reading, checking, normalising and writing them."""

from .folders import load_split, read_shapes
from .inspection import inspect
from .memory import shapes_from_arrays
from .shape import POINTS, Shape
from .writing import write_clouds

__all__ = [
    "POINTS",
    "Shape",
    "inspect",
    "load_split",
    "read_shapes",
    "shapes_from_arrays",
    "write_clouds",
]
