"""Files of latent codes. `encode` stamps them with the model's checksum; `decode` checks it."""

import json
from pathlib import Path

import numpy as np

from ..errors import UserError
from ..storage.runs import Trained
from . import naming

_REMEDY = "Give a .npy or .npz file that `encode` wrote with this run."
_FORMAT = 1  # the format version of the stamp


def stamp_of(trained: Trained) -> bytes:
    stamp = {"hk_ode_codes": _FORMAT, "checksum": trained.checksum, "checkpoint": trained.step}
    return json.dumps(stamp).encode()


def _check_stamp(path: Path, note: bytes, trained: Trained) -> None:
    """Codes without a stamp, such as codes that a program has edited, are accepted unchecked."""
    try:
        stamp = json.loads(note)
        checksum, step = stamp["checksum"], stamp["checkpoint"]
    except (ValueError, KeyError, TypeError):
        return
    if checksum != trained.checksum:
        raise UserError(
            f"{path}: holds the codes of another model ({checksum}, from step {step}), which mean "
            f"nothing to this one ({trained.checksum}, from step {trained.step}). Encode the "
            f"shapes again, or decode with that model's run and --checkpoint {step}."
        )


def read_codes(path: Path, trained: Trained) -> tuple[np.ndarray, list[str]]:
    """Returns the codes `(shapes, size)`, and their names if they have any."""
    size = trained.config.model.code_size
    if not path.is_file():
        cause = "is a folder" if path.is_dir() else "there is no such file"
        raise UserError(f"{path}: {cause}. {_REMEDY}")
    try:
        with path.open("rb") as file:
            loaded = np.load(file)
            stacked = isinstance(loaded, np.ndarray)
            arrays = {"": loaded} if stacked else {k: np.asarray(v) for k, v in loaded.items()}
            note = file.read() if stacked else loaded.zip.comment
    except Exception as error:  # NumPy reports damage with errors of every type.
        raise UserError(f"{path}: is damaged, or not a NumPy file of numbers. {_REMEDY}") from error
    _check_stamp(path, note, trained)
    if not any(array.size for array in arrays.values()):
        raise UserError(f"{path}: holds no codes. {_REMEDY}")
    names: list[str] = []
    for key, array in arrays.items():
        if array.shape[-1:] != (size,) or array.ndim > 2 or array.dtype.kind not in "fiu":
            clouds = " These look like points; `reconstruct` takes those."
            raise UserError(
                f"{path}: holds {array.dtype} {array.shape}{key and f' as {key!r}'}, but this "
                f"run's codes are (shapes, {size}). {_REMEDY}{clouds * (array.shape[-1:] == (3,))}"
            )
        names += [key] if array.ndim == 1 else [f"{key}[{i}]" for i in range(len(array))]
    codes = np.vstack(list(arrays.values()))
    if len(bad := np.flatnonzero(~np.isfinite(codes).all(axis=1))):
        raise UserError(f"{path}: code {bad[0]}, counting from 0, holds NaN or infinity. Fix it.")
    return codes, naming.read_list(path, len(codes)) if stacked else naming.fit_for_files(names)
