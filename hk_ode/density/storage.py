"""The model file format: a NumPy `.npz` archive of plain arrays, one of which is a JSON header."""

import json
import os
import uuid
import zipfile
from pathlib import Path
from typing import Any

import numpy as np

from .fitted import Fitted
from .flow import Network
from .scaling import Scaling, Warp
from .support import Support
from .tables import Columns

_KIND = "hk_ode.Density"
_FORMAT = 1
_UNREADABLE = zipfile.BadZipFile, EOFError, KeyError, OSError, RuntimeError, TypeError, ValueError


def write(fitted: Fitted, path: Path) -> None:
    """Writes the file atomically, so that a failure leaves an existing file unchanged."""
    path = path.resolve()
    if path.is_dir() or not path.parent.is_dir():
        raise ValueError(f"Cannot save to {path}. Name a file in a folder that exists.")
    header = {
        "kind": _KIND,
        "format": _FORMAT,
        "columns": fitted.columns._asdict(),
        "context_columns": fitted.context_columns._asdict(),
        "network": fitted.network._asdict(),
        "params": {module: list(params) for module, params in fitted.params.items()},
    }
    arrays: dict[str, Any] = {"header": json.dumps(header), "support": fitted.support}
    arrays |= {f"scaling/{name}": part for name, part in fitted.scaling._asdict().items()}
    for module, params in fitted.params.items():
        arrays |= {f"params/{module}/{name}": value for name, value in params.items()}
    draft = path.with_name(f".{uuid.uuid4().hex}.part")
    try:
        with draft.open("wb") as file:
            np.savez(file, **arrays)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def read(path: Path) -> Fitted:
    with path.open("rb") as file:
        try:
            arrays = np.lib.npyio.NpzFile(file, allow_pickle=False)
            # NumPy may not read far enough to verify a checksum.
            if zipfile.ZipFile(file).testzip():
                raise ValueError("A checksum is wrong.")
            header = json.loads(arrays["header"].item())
            if header["kind"] != _KIND:
                raise ValueError(f"It holds a {header['kind']}.")
            if header["format"] <= _FORMAT:
                return _from_format_1(header, arrays)
        except _UNREADABLE as error:
            raise ValueError(
                f"{path} was not written by Density.save, or is truncated or damaged. Check the "
                "path, or copy the file again."
            ) from error
    raise ValueError(
        f"{path} has format {header['format']}, but this hk_ode reads formats up to {_FORMAT}. "
        "Upgrade hk_ode."
    )


def _from_format_1(header: Any, arrays: Any) -> Fitted:
    columns, context_columns = (
        Columns(_tuples(header[key]["names"]), header[key]["of_frame"])
        for key in ("columns", "context_columns")
    )
    parts = {name: arrays[f"scaling/{name}"] for name in Scaling._fields}
    parts |= {name: Warp(*parts[name]) for name in ("first", "regressors", "last", "features")}
    params = {
        module: {name: arrays[f"params/{module}/{name}"] for name in names}
        for module, names in header["params"].items()
    }
    support, network = Support(*arrays["support"]), Network(**header["network"])
    return Fitted(columns, context_columns, support, Scaling(**parts), network, params)


def _tuples(value: Any) -> Any:
    """Restores the column names that were tuples, which JSON stores as lists."""
    return tuple(map(_tuples, value)) if isinstance(value, list) else value
