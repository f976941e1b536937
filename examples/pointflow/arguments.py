"""Checks of command-line arguments, made before any long work."""

import math
import re
import tempfile
from pathlib import Path

import numpy as np
from tyro.conf import FlagCreatePairsOff

from .data import Shape
from .errors import UserError

Flag = FlagCreatePairsOff[bool]
POINTS = 2048  # The paper's count; also what is drawn from a mesh where a cloud is needed.


def check_positive(**options: float | None) -> None:
    for name, value in options.items():
        if value is not None and not 0 < value < math.inf:
            raise UserError(f"--{name.replace('_', '-')} is {value}, but must be above 0.")


def check_output(out: Path, endings: tuple[str, ...], *inputs: Path) -> None:
    """Also makes the file's folder."""
    if out.suffix.lower() not in endings:
        raise UserError(f"--out {out} must end in {' or '.join(endings)}.")
    if out.is_dir():
        raise UserError(f"--out {out} is a folder. Give the name of a file.")
    numbered = re.compile(re.escape(out.stem) + r"_\d{3,}" + re.escape(out.suffix))
    if out.suffix.lower() == ".ply" and out.parent.is_dir():
        for file in out.parent.iterdir():
            if numbered.fullmatch(file.name):  # It could be an input, or mix with the new shapes.
                raise UserError(
                    f"--out {out} writes a numbered file for each shape, and {file} is there "
                    "already. Choose another name, or remove the numbered files."
                )
    for path in inputs:
        if out.exists() and path.resolve() in (out.resolve(), *out.resolve().parents):
            raise UserError(f"--out {out} would overwrite part of the input. Choose another place.")
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=out.parent).close()
    except OSError as error:
        raise UserError(f"cannot write to {out}: {error.strerror}. Choose another --out.") from None


def generator(seed: int) -> np.random.Generator:
    if seed < 0:
        raise UserError(f"--seed is {seed}, but must be at least 0.")
    return np.random.default_rng(seed)


def as_cloud(shape: Shape, rng: np.random.Generator, most: int | None = None) -> np.ndarray:
    """A cloud's points, or `most` of them if it has more; or a draw from a mesh's surface."""
    if shape.is_mesh:
        return shape.sample(most or POINTS, rng)
    points = shape.points
    return shape.sample(most, rng) if most and len(points) > most else points
