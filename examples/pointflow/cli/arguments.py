"""Flags that several commands share, and the check of --out that precedes any long work."""

import re
import tempfile
from dataclasses import dataclass
from pathlib import Path

from tyro.conf import FlagCreatePairsOff

from ..errors import UserError
from ..inference import Accuracy

Flag = FlagCreatePairsOff[bool]


@dataclass(frozen=True)
class AccuracyFlags(Accuracy):
    """How flows are solved, whatever solver and precision the run was trained with."""

    tolerance: float | None = None
    """The solver's tolerance. Default: 1e-5, or 1e-9 with --float64."""
    float64: bool = False
    """Compute in double precision."""


DEFAULT_ACCURACY = AccuracyFlags()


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
