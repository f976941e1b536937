"""A run's Orbax checkpoints, each a flat dictionary of named arrays with a checksum."""

import logging
import shutil
import zlib
from pathlib import Path
from typing import Any

import haiku as hk
import jax
import numpy as np
import orbax.checkpoint as ocp

from ..errors import UserError
from ..model import Weights

Arrays = dict[str, np.ndarray]

_CHECKPOINTS = "checkpoints"
_CLOUD_ROOTS = ("gs", "s3", "az", "hf")  # Orbax reads /gs/bucket as gs://bucket

_log = logging.getLogger(__name__)


def pack(weights: Weights) -> Arrays:
    """A model as the arrays of a checkpoint."""
    return {
        f"{part}:{module}:{name}": np.asarray(value)
        for part, tree in weights._asdict().items()
        for module, name, value in hk.data_structures.traverse(tree)
    }


def unpack(arrays: Arrays) -> Weights:
    trees: dict[str, dict[str, dict[str, Any]]] = {part: {} for part in Weights._fields}
    for key, value in arrays.items():
        part, _, rest = key.partition(":")
        if part in trees:
            module, name = rest.split(":")
            trees[part].setdefault(module, {})[name] = np.asarray(value)
    return Weights(**trees)


def save(path: Path, step: int, arrays: Arrays, keep: int | None = None) -> None:
    """Writes a checkpoint, and only then removes all others but that of step `keep`."""
    folder = _folder(path)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with _checkpointer() as checkpointer:
            checkpointer.save(
                folder / str(step), {**arrays, "checksum": checksum(arrays)}, force=True
            )
    except (OSError, ValueError) as error:  # TensorStore reports a full disk as a ValueError
        raise UserError(
            f"could not save a checkpoint in {folder}: {_brief(error)}. Earlier checkpoints are "
            "unharmed: make room on the disk and resume the run."
        ) from error
    for entry in folder.iterdir():
        if entry.name.split(".")[0].isdigit() and entry.name not in (str(step), str(keep)):
            shutil.rmtree(entry, ignore_errors=True)


def saved_steps(path: Path) -> list[int]:
    names = (entry.name for entry in Path(path, _CHECKPOINTS).glob("*"))
    return sorted(int(name) for name in names if name.isdigit())


def restore(path: Path) -> Arrays | None:
    """The arrays of the newest sound checkpoint, or None if none was ever completed."""
    folder = _folder(path)
    steps = saved_steps(path)
    for step in reversed(steps):
        try:
            with _checkpointer() as checkpointer:
                arrays = checkpointer.restore(folder / str(step))
            if arrays.pop("checksum") != checksum(arrays):
                raise ValueError("its checksum is wrong")
            return arrays
        except Exception as error:  # Orbax and TensorStore raise many types on damaged files
            _log.warning("Skipping damaged %s: %s", folder / str(step), _brief(error))
    if steps:
        raise UserError(f"every checkpoint in {folder} is damaged. Restore one from a copy.")
    return None


def _folder(path: Path) -> Path:
    folder = Path(path, _CHECKPOINTS).resolve()
    if folder.parts[1] in _CLOUD_ROOTS:
        raise UserError(
            f"Orbax would take {folder} for an address in cloud storage. Keep the run in a folder "
            f"that is not under /{folder.parts[1]}."
        )
    return folder


def _checkpointer() -> ocp.Checkpointer:
    """Every host holds the whole model, so each reads or writes without waiting for the others."""
    me = jax.process_index()
    alone = ocp.options.MultiprocessingOptions(primary_host=me, active_processes={me})
    handler = ocp.PyTreeCheckpointHandler(multiprocessing_options=alone)
    return ocp.Checkpointer(handler, multiprocessing_options=alone)


def checksum(arrays: Arrays) -> int:
    total = 0
    for key in sorted(arrays):
        total = zlib.crc32(key.encode() + np.asarray(arrays[key]).tobytes(), total)
    return total


def _brief(error: Exception) -> str:
    return str(error).partition("\n")[0][:200] or type(error).__name__
