"""The weights from a run's closing stage, stored under the checksum of the model that they fit."""

import shutil
from pathlib import Path

from ..errors import UserError
from ..model import Weights
from . import checkpoints

_UNFINISHED = "unfinished"  # the folder of the state from which a stage resumes


def load(run: Path, model: Weights) -> Weights | None:
    """Returns the closing weights, or None if not yet fitted. Raises a UserError if damaged."""
    folder = _folder(run, model)
    if not checkpoints.saved_steps(folder):
        return None
    try:
        return checkpoints.unpack(checkpoints.read(folder, 0))
    except UserError as error:
        raise UserError(
            f"{error} It holds the result of a closing stage. Restore it from a copy, resume the "
            "run to fit it again, or delete it to use the model without it."
        ) from error


def save(run: Path, model: Weights, closing: Weights) -> None:
    checkpoints.save(_folder(run, model), 0, checkpoints.pack(closing))
    shutil.rmtree(_folder(run, model) / _UNFINISHED, ignore_errors=True)


def load_unfinished(run: Path, model: Weights) -> checkpoints.Arrays:
    """The state of an interrupted stage, which is empty if there is none."""
    folder = _folder(run, model) / _UNFINISHED
    return checkpoints.read(folder, 0) if checkpoints.saved_steps(folder) else {}


def save_unfinished(run: Path, model: Weights, arrays: checkpoints.Arrays) -> None:
    checkpoints.save(_folder(run, model) / _UNFINISHED, 0, arrays)


def _folder(run: Path, model: Weights) -> Path:
    return Path(run, "closing", checkpoints.name_of(model))
