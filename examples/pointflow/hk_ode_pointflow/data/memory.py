"""Clouds that a Python program passes as arrays."""

from collections.abc import Iterable, Mapping
from os import PathLike

import numpy as np

from ..errors import UserError
from .shape import Shape, check_stack


def shapes_from_arrays(name: str, clouds: Iterable) -> list[Shape]:
    """Checks a stack or a list of clouds, and returns its shapes. `name` is the argument's name."""
    expected = f"`{name}=` must be an array (shapes, points, 3) or a list of arrays (points, 3)"
    if isinstance(clouds, str | PathLike | Mapping) or not np.iterable(clouds):
        raise UserError(f"{expected}, not a {type(clouds).__name__}.")
    if len(dimensions := getattr(clouds, "shape", ())) == 3:
        check_stack(name, *dimensions[:2])
    shapes = []
    for index, cloud in enumerate(clouds):
        try:
            points = np.asarray(cloud)
        except ValueError as error:
            raise UserError(f"{expected}, but the rows of {name}[{index}] differ.") from error
        if points.shape == (3,):
            raise UserError(f"{expected}, but it holds points. Put a single cloud in a list.")
        shapes.append(Shape.from_points(f"{name}[{index}]", points))
    if not shapes:
        raise UserError(f"{expected}, but it is empty.")
    return shapes
