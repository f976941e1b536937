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
_SET_ASIDE = ".old"  # the extension of a checkpoint that is being replaced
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


def write(path: Path, step: int, arrays: Arrays) -> None:
    """Adds a checkpoint. An earlier one of that step stays until the new one is complete."""
    folder = _folder(path)
    new, final, old = (folder / f"{step}{ending}" for ending in (".new", "", _SET_ASIDE))
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with _checkpointer() as checkpointer:
            checkpointer.save(new, {**arrays, "checksum": checksum(arrays)}, force=True)
        if final.exists():  # A folder cannot be renamed over another.
            shutil.rmtree(old, ignore_errors=True)
            final.rename(old)
        new.rename(final)
    except (OSError, ValueError) as error:  # TensorStore reports a full disk as a ValueError
        raise UserError(
            f"could not save a checkpoint in {folder}: {_brief(error)}. Earlier checkpoints are "
            "unharmed: make room on the disk and resume the run."
        ) from error
    shutil.rmtree(old, ignore_errors=True)


def save(path: Path, step: int, arrays: Arrays, keep: int | None = None) -> None:
    """Writes a checkpoint, and only then removes all others except the one of step `keep`."""
    write(path, step, arrays)
    wanted = [entry for number, entry in _entries(path).items() if number in (step, keep)]
    for entry in _folder(path).iterdir():
        if entry.name.split(".")[0].isdigit() and entry not in wanted:
            shutil.rmtree(entry, ignore_errors=True)


def saved_steps(path: Path) -> list[int]:
    return sorted(_entries(path))


def read(path: Path, step: int) -> Arrays:
    """The arrays of one of the `saved_steps`. Raises a UserError if they are damaged."""
    entry = _entries(path)[step]
    try:
        with _checkpointer() as checkpointer:
            arrays = checkpointer.restore(entry)
        if arrays.pop("checksum") != checksum(arrays):
            raise ValueError("its checksum is wrong")
    except Exception as error:  # Orbax and TensorStore raise many types on damaged files
        raise UserError(f"damaged checkpoint {entry} ({_brief(error)}).") from error
    return arrays


def restore(path: Path) -> Arrays | None:
    """The arrays of the newest intact checkpoint, or None if none was ever completed.

    This fallback suits training, which repeats the lost steps. Inference calls `read` instead.
    """
    steps = saved_steps(path)
    for step in reversed(steps):
        try:
            return read(path, step)
        except UserError as error:
            _log.warning(f"Skipping {error}")
    if steps:
        raise UserError(f"every checkpoint in {_folder(path)} is damaged. Restore one from a copy.")
    return None


def _entries(path: Path) -> dict[int, Path]:
    """Each step's folder. A checkpoint being replaced counts until its successor is in place."""
    entries = sorted(_folder(path).glob("*"), reverse=True)
    return {int(e.stem): e for e in entries if e.stem.isdigit() and e.suffix in ("", _SET_ASIDE)}


def _folder(path: Path) -> Path:
    folder = Path(path, _CHECKPOINTS).resolve()
    if folder.parts[1] in _CLOUD_ROOTS:
        raise UserError(
            f"the checkpoint library, Orbax, would interpret {folder} as an address in cloud "
            f"storage. Keep the run in a folder that is not under /{folder.parts[1]}."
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


def name_of(model: Weights) -> str:
    """Identifies a model by the checksum of its weights."""
    return f"{checksum(pack(model)):08x}"


def _brief(error: Exception) -> str:
    return str(error).partition("\n")[0][:200] or type(error).__name__
