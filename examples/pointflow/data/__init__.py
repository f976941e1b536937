"""Users' point clouds and meshes: finding, reading, checking and writing them."""

from .folders import describe, is_split_by_seed, load_split, read_shapes
from .shape import Shape
from .writing import write_clouds

__all__ = ["Shape", "describe", "is_split_by_seed", "load_split", "read_shapes", "write_clouds"]
