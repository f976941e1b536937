"""The weights from a run's closing stage. They fit one model only, whose checksum names them."""

import contextlib
import shutil
from collections.abc import Sequence
from pathlib import Path

from ..errors import UserError
from ..model import Weights
from . import checkpoints


def load(run: Path, model: Weights) -> Weights | None:
    """None also if they are damaged, which is logged. Training fits them again."""
    with contextlib.suppress(UserError):
        if arrays := checkpoints.restore(_folder(run, model)):
            return checkpoints.unpack(arrays)
    return None


def save(run: Path, model: Weights, closing: Weights, keep: Sequence[Weights]) -> None:
    """Also removes those of every model but the ones to `keep`."""
    folder = _folder(run, model)
    checkpoints.save(folder, 0, checkpoints.pack(closing))
    for other in set(folder.parent.iterdir()) - {_folder(run, kept) for kept in keep}:
        shutil.rmtree(other, ignore_errors=True)


def name_of(model: Weights) -> str:
    return f"{checkpoints.checksum(checkpoints.pack(model)):08x}"


def _folder(run: Path, model: Weights) -> Path:
    return Path(run, "closing", name_of(model))
