"""Saving clouds as .npy or .ply."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ..errors import UserError

_PLY_HEADER = (
    "ply\nformat binary_little_endian 1.0\nelement vertex {}\n"
    "property double x\nproperty double y\nproperty double z\nend_header\n"
)


def write_clouds(path: str | Path, clouds: Sequence[np.ndarray] | np.ndarray) -> list[Path]:
    """Saves clouds in float64 and returns the files written.

    A .npy holds them as one stack. A .ply holds one cloud, so several go to NAME_000.ply and on.
    """
    path = Path(path)
    suffix = path.suffix.lower()
    if suffix not in (".npy", ".ply"):
        raise UserError(f"{path}: clouds are saved as .npy or .ply. Use one of those endings.")
    if suffix == ".npy" and len({len(cloud) for cloud in clouds}) > 1:
        raise UserError(f"{path}: clouds of different sizes do not stack. Save them as .ply.")
    targets = [path]
    if suffix == ".ply" and len(clouds) > 1:
        digits = max(3, len(str(len(clouds) - 1)))
        targets = [path.with_stem(f"{path.stem}_{i:0{digits}}") for i in range(len(clouds))]
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        for index, target in enumerate(targets):
            _write(target, np.asarray(clouds if suffix == ".npy" else clouds[index], "<f8"))
    except OSError as error:
        raise UserError(f"{path}: cannot be written ({error}). Choose another place.") from error
    return targets


def _write(path: Path, points: np.ndarray) -> None:
    """Replaces an earlier file only once the new one is whole."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("wb") as file:
            if path.suffix.lower() == ".npy":
                np.save(file, points)
            else:  # trimesh would round to float32, which loses survey coordinates.
                file.write(_PLY_HEADER.format(len(points)).encode() + points.tobytes())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
