"""One file to its shapes."""

from pathlib import Path

import numpy as np

from .shape import Shape

READERS = {".npy": np.load}


def read_file(path: Path) -> list[Shape]:
    array = np.load(path)
    if array.ndim == 3:
        return [Shape.from_points(f"{path}[{i}]", cloud) for i, cloud in enumerate(array)]
    return [Shape.from_points(str(path), array)]
