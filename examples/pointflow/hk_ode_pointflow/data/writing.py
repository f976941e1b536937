"""Saving results: clouds, meshes and other arrays, in one file or in a file for each shape."""

import logging
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import IO, TYPE_CHECKING, Any

import numpy as np

from ..atomic import replacing
from ..errors import UserError

if TYPE_CHECKING:
    from trimesh import Trimesh

NAME = "{name}"  # in a file name, the placeholder for each shape's name
MESH_ENDINGS = (".ply", ".obj", ".stl", ".glb")

Arrays = Sequence[np.ndarray] | np.ndarray

_log = logging.getLogger(__name__)


def files_for(path: Path, count: int, names: Sequence[str] = ()) -> list[Path]:
    """The files for `count` shapes. A .ply or mesh file holds one, so several go to STEM_000, ...

    {name} in the file name is replaced by each shape's name, or else by its number.
    """
    numbers = [f"{i:0{max(3, len(str(count - 1)))}}" for i in range(count)]
    if NAME in path.name:
        own = map(PurePosixPath, names or numbers)
        return [path.parent / n.parent / path.name.replace(NAME, n.name) for n in own]
    if path.suffix.lower() in MESH_ENDINGS and count > 1:
        return [path.with_stem(f"{path.stem}_{number}") for number in numbers]
    return [path]


def write_arrays(
    path: str | Path, arrays: Arrays, names: Sequence[str] = (), note: bytes = b""
) -> list[Path]:
    """Saves an array for each shape, and returns the files written.

    A .npy holds them as one stack. A .npz holds each under its name, or else as arr_0, arr_1, ...
    `note` goes where `np.load` does not look: after a .npy's array, or into a .npz's comment.
    """
    path = Path(path)
    files, zipped = files_for(path, len(arrays), names), path.suffix.lower() == ".npz"
    contents: list[dict[str, Any]]
    if NAME in path.name:
        contents = [{"arr_0": array} for array in arrays]
    elif zipped:
        keys = names or [f"arr_{i}" for i in range(len(arrays))]
        contents = [dict(zip(keys, arrays, strict=True))]
    elif len({len(array) for array in arrays}) > 1:
        raise UserError(f"{path}: shapes of different sizes do not stack. Save a file for each.")
    else:
        contents = [{"arr_0": arrays}]
    for target, content in zip(files, contents, strict=True):
        with replacing(target) as file:
            if zipped:
                _write_npz(file, content, note)
            else:
                np.save(file, content["arr_0"])
                file.write(note)
    return files


def _write_npz(file: IO[bytes], arrays: Mapping[str, np.ndarray], comment: bytes) -> None:
    """Replaces `np.savez`, which would mistake a shape named "file" for its own argument."""
    with zipfile.ZipFile(file, "w") as archive:
        archive.comment = comment
        for key, array in arrays.items():
            with archive.open(f"{key}.npy", "w", force_zip64=True) as member:
                np.save(member, array)


def write_clouds(path: str | Path, clouds: Arrays, names: Sequence[str] = ()) -> list[Path]:
    """Saves clouds in float64, as .npy or .ply, and returns the files written."""
    path = Path(path)
    if path.suffix.lower() == ".npy":
        return write_arrays(path, [np.asarray(cloud, np.float64) for cloud in clouds], names)
    if path.suffix.lower() != ".ply":
        raise UserError(f"{path}: clouds are saved as .npy or .ply. Use one of those extensions.")
    files = files_for(path, len(clouds), names)
    for target, cloud in zip(files, clouds, strict=True):
        with replacing(target) as file:
            _write_ply(file, cloud)
    return files


def write_meshes(
    path: str | Path, meshes: Sequence["Trimesh"], names: Sequence[str] = ()
) -> list[Path]:
    """Saves one file per mesh, and returns the files. Only .ply and .obj hold float64."""
    path = Path(path)
    suffix = path.suffix.lower()
    if suffix not in MESH_ENDINGS:
        raise UserError(f"{path}: meshes are saved as {' or '.join(MESH_ENDINGS)}. Use one.")
    if suffix in (".stl", ".glb") and (shift := max(map(_shift_in_float32, meshes), default=0)):
        _log.warning(
            f"{path}: a {suffix} file holds float32, which this far from the origin moves vertices "
            f"by up to {shift:.2g}. Save .ply or .obj to keep them."
        )
    files = files_for(path, len(meshes), names)
    for target, mesh in zip(files, meshes, strict=True):
        with replacing(target) as file:
            if suffix == ".ply":
                _write_ply(file, mesh.vertices, mesh.faces)
            elif suffix == ".obj":
                np.savetxt(file, mesh.vertices, "v %.17g %.17g %.17g")
                np.savetxt(file, mesh.faces + 1, "f %d %d %d")
            else:
                mesh.export(file, file_type=suffix[1:])
    return files


def _shift_in_float32(mesh: "Trimesh") -> float:
    """How far rounding moves a vertex, or 0 if that is negligible for the mesh's size."""
    vertices = np.asarray(mesh.vertices)
    shift = float(np.abs(vertices.astype(np.float32) - vertices).max())
    return shift if shift > 1e-5 * np.ptp(vertices, axis=0).max() else 0.0


def _write_ply(file: IO[bytes], points: np.ndarray, faces: np.ndarray | None = None) -> None:
    """Writes float64. trimesh would round to float32, too coarse for survey coordinates."""
    header = ["ply", "format binary_little_endian 1.0", f"element vertex {len(points)}"]
    header += [f"property double {axis}" for axis in "xyz"]
    if faces is not None:
        header += [f"element face {len(faces)}", "property list uchar int vertex_indices"]
    file.write("\n".join([*header, "end_header\n"]).encode())
    file.write(np.asarray(points, "<f8").tobytes())
    if faces is not None:
        records = np.empty(len(faces), [("count", "u1"), ("corners", "<i4", 3)])
        records["count"], records["corners"] = 3, faces
        file.write(records.tobytes())
