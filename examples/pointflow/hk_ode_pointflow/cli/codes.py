"""Reading the codes that `encode` wrote."""

from pathlib import Path

import numpy as np

from ..errors import UserError
from . import naming

_REMEDY = "Give a .npy or .npz file that `encode` wrote with this run."


def read_codes(path: Path, size: int) -> tuple[np.ndarray, list[str]]:
    """Codes `(shapes, size)`, and their names if they have any."""
    if not path.is_file():
        cause = "is a folder" if path.is_dir() else "there is no such file"
        raise UserError(f"{path}: {cause}. {_REMEDY}")
    try:
        with path.open("rb") as file:
            loaded = np.load(file)
            stacked = isinstance(loaded, np.ndarray)
            arrays = {"": loaded} if stacked else {k: np.asarray(v) for k, v in loaded.items()}
    except Exception as error:  # NumPy reports damage with errors of every type.
        raise UserError(f"{path}: is damaged, or no NumPy file of numbers. {_REMEDY}") from error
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
        raise UserError(f"{path}: code {bad[0]}, counting from 0, holds NaN or infinity. Mend it.")
    return codes, naming.read_list(path, len(codes)) if stacked else naming.fit_for_files(names)
