"""A run on disk: its settings in `run.json`, and Orbax checkpoints. See docs/training.md."""

import contextlib
import dataclasses
import json
import os
import shutil
import sys
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import filelock
import haiku as hk
import jax
import numpy as np
import orbax.checkpoint as ocp

from .config import Config, updated
from .errors import UserError
from .normalisation import Normalisation

FORMAT = 1
_SETTINGS, _LOCK, _CHECKPOINTS = "run.json", "lock", "checkpoints"

Arrays = dict[str, np.ndarray]


class Trained(NamedTuple):
    """All that it takes to use a model."""

    config: Config
    params: hk.Params
    state: hk.State
    normalisation: Normalisation


class Settings(NamedTuple):
    """What `run.json` holds."""

    config: Config
    normalisation: Normalisation
    training_shapes: int | None  # None for an imported run


def load(path: Path) -> Trained:
    """The model in the newest sound checkpoint of a run."""
    settings, arrays = read_settings(path), restore(path)
    if arrays is None:
        raise UserError(f"{path} has no checkpoint yet. Run its train command again.")
    return Trained(settings.config, *unpack(arrays), settings.normalisation)


def create(path: Path, trained: Trained) -> None:
    """Makes a new run that holds a model and no training history."""
    check_vacant(path)
    with locked(path):
        save(path, 0, pack(trained.params, trained.state))
        write_settings(path, Settings(trained.config, trained.normalisation, None))


def exists(path: Path) -> bool:
    return Path(path, _SETTINGS).is_file()


def check_vacant(path: Path) -> None:
    """Refuses a place for a new run if anything there could be lost."""
    path, harmless = Path(path), (_LOCK, f"{_SETTINGS}.tmp", ".DS_Store")
    if path.is_file() or any(entry.name not in harmless for entry in path.glob("*")):
        raise UserError(f"{path} is already in use. Give --out a new or empty folder.")


@contextlib.contextmanager
def locked(path: Path) -> Iterator[None]:
    """Keeps other writers out. The system drops the lock when its process dies."""
    lock = filelock.FileLock(Path(path, _LOCK), blocking=False)
    try:
        Path(path).mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except filelock.Timeout:
        raise UserError(
            f"another process is training {path}. Wait for it, stop it, or choose another --out."
        ) from None
    except OSError as error:
        raise UserError(f"cannot write to {path}: {error}. Choose another --out.") from error
    try:
        yield
    finally:
        lock.release()


def read_settings(path: Path) -> Settings:
    file = Path(path, _SETTINGS)
    if not file.is_file():
        raise UserError(f"{path} is not a run: it has no {_SETTINGS}. Give the --out of `train`.")
    try:
        stored = json.loads(file.read_text())
        if stored["format"] > FORMAT:
            raise UserError(f"{path} has run format {stored['format']}. Upgrade hk_ode to open it.")
        return Settings(
            updated(Config(), stored["config"]),
            updated(Normalisation(), stored["normalisation"]),
            stored["training_shapes"],
        )
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise UserError(f"{file} is damaged ({error!r}). Restore it from a copy.") from error


def write_settings(path: Path, settings: Settings) -> None:
    stored = {"format": FORMAT, **settings._asdict()}
    replace_text(Path(path, _SETTINGS), json.dumps(stored, indent=2, default=dataclasses.asdict))


def replace_text(file: Path, text: str) -> None:
    """Leaves either the old file or the whole new one."""
    draft = file.with_name(f"{file.name}.tmp")
    with draft.open("w") as stream:
        stream.write(text)
        stream.flush()
        os.fsync(stream.fileno())
    draft.replace(file)


def pack(params: hk.Params, state: hk.State) -> Arrays:
    """A model as the arrays of a checkpoint."""
    return {
        f"{part}:{module}:{name}": np.asarray(value)
        for part, tree in (("params", params), ("state", state))
        for module, name, value in hk.data_structures.traverse(tree)
    }


def unpack(arrays: Arrays) -> tuple[hk.Params, hk.State]:
    trees: dict[str, dict[str, dict[str, Any]]] = {"params": {}, "state": {}}
    for key, value in arrays.items():
        part, *names = key.split(":")
        if part in trees:
            trees[part].setdefault(names[0], {})[names[1]] = np.asarray(value)
    return trees["params"], trees["state"]


def save(path: Path, step: int, arrays: Arrays, keep: int | None = None) -> None:
    """Writes a checkpoint, and only then removes all others but that of step `keep`."""
    folder = Path(path, _CHECKPOINTS).resolve()
    try:
        folder.mkdir(exist_ok=True)
        with _checkpointer() as checkpointer:
            checkpointer.save(
                folder / str(step), {**arrays, "checksum": _checksum(arrays)}, force=True
            )
    except (OSError, ValueError) as error:  # TensorStore reports a full disk as a ValueError
        raise UserError(
            f"could not save a checkpoint in {folder}: {_brief(error)}. Earlier checkpoints are "
            "unharmed: make room on the disk and run the same command again."
        ) from error
    for entry in folder.iterdir():
        if entry.name.split(".")[0].isdigit() and entry.name not in (str(step), str(keep)):
            shutil.rmtree(entry, ignore_errors=True)


def checkpoint_steps(path: Path) -> list[int]:
    names = (entry.name for entry in Path(path, _CHECKPOINTS).glob("*"))
    return sorted(int(name) for name in names if name.isdigit())


def restore(path: Path) -> Arrays | None:
    """The arrays of the newest sound checkpoint, or None if none was ever completed."""
    folder = Path(path, _CHECKPOINTS).resolve()
    steps = checkpoint_steps(path)
    for step in reversed(steps):
        try:
            with _checkpointer() as checkpointer:
                arrays = checkpointer.restore(folder / str(step))
            if arrays.pop("checksum") != _checksum(arrays):
                raise ValueError("its checksum is wrong")
            return arrays
        except Exception as error:  # Orbax and TensorStore raise many types on damaged files
            print(f"Skipping damaged {folder / str(step)}: {_brief(error)}", file=sys.stderr)
    if steps:
        raise UserError(f"every checkpoint in {folder} is damaged. Restore one from a copy.")
    return None


def _checkpointer() -> ocp.Checkpointer:
    """Every host holds the whole model, so each reads or writes without waiting for the others."""
    me = jax.process_index()
    alone = ocp.options.MultiprocessingOptions(primary_host=me, active_processes={me})
    handler = ocp.PyTreeCheckpointHandler(multiprocessing_options=alone)
    return ocp.Checkpointer(handler, multiprocessing_options=alone)


def _checksum(arrays: Arrays) -> int:
    total = 0
    for key in sorted(arrays):
        total = zlib.crc32(key.encode() + np.asarray(arrays[key]).tobytes(), total)
    return total


def _brief(error: Exception) -> str:
    return str(error).partition("\n")[0][:200] or type(error).__name__
