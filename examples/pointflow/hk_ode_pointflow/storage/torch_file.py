"""Reads the tensors in a file written by `torch.save`, without PyTorch and without running code."""

import collections
import pickle
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from ..errors import UserError

_OLD_FORMAT_MAGIC = 0x1950A86A20F9469CFC6C
_DTYPES = {"Double": "<f8", "Float": "<f4", "Half": "<f2", "Long": "<i8", "Int": "<i4"}
_DTYPES |= {"Byte": "u1", "Bool": "?"}


class _Tensor(NamedTuple):
    storage: str
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class _Unpickler(pickle.Unpickler):
    """Builds containers and descriptions of tensors. It imports nothing that a file names."""

    def __init__(self, file: IO[bytes]):
        super().__init__(file)
        self.dtypes: dict[str, np.dtype] = {}

    def find_class(self, module: str, name: str) -> Any:
        allowed = {
            "collections.OrderedDict": collections.OrderedDict,
            "torch._utils._rebuild_tensor_v2": lambda *args: _Tensor(*args[:4]),
            "torch._utils._rebuild_parameter": lambda tensor, *_: tensor,
            **{f"torch.{kind}Storage": kind for kind in _DTYPES},
        }
        if f"{module}.{name}" not in allowed:
            raise pickle.UnpicklingError(f"it needs {module}.{name}, and only tensors are loaded")
        return allowed[f"{module}.{name}"]

    def persistent_load(self, saved: tuple) -> str:
        _, kind, key, _device, _size, *view = saved
        if any(view):
            raise pickle.UnpicklingError("it holds a view of a storage, from before PyTorch 0.4")
        self.dtypes[key] = np.dtype(_DTYPES[kind])
        return key


def _read_zip(file: IO[bytes]) -> tuple[Any, Callable[[str], np.ndarray]]:
    archive = zipfile.ZipFile(file)
    folder = zipfile.Path(archive, archive.namelist()[0].split("/")[0] + "/")
    if (folder / "byteorder").exists() and (folder / "byteorder").read_text() != "little":
        raise ValueError("it is big-endian")
    reader = _Unpickler((folder / "data.pkl").open("rb"))
    return reader.load(), lambda key: np.frombuffer(
        (folder / "data" / key).read_bytes(), reader.dtypes[key]
    )


def _read_old_format(file: IO[bytes]) -> tuple[Any, Callable[[str], np.ndarray]]:
    """Before PyTorch 1.6: five pickles, then each storage after its length."""
    if _Unpickler(file).load() != _OLD_FORMAT_MAGIC:
        raise ValueError("torch.save did not write it")
    _version, _system = _Unpickler(file).load(), _Unpickler(file).load()
    reader, storages = _Unpickler(file), {}
    saved = reader.load()
    for key in _Unpickler(file).load():
        size = int.from_bytes(file.read(8), "little") * reader.dtypes[key].itemsize
        storages[key] = np.frombuffer(file.read(size), reader.dtypes[key])
    return saved, storages.__getitem__


def _array(tensor: _Tensor, storage: np.ndarray) -> np.ndarray:
    item = storage.itemsize
    strides = [item * stride for stride in tensor.strides]
    # This constructor refuses a view that reaches outside its buffer.
    return np.ndarray(tensor.shape, storage.dtype, storage, item * tensor.offset, strides).copy()


def read_state_dict(path: Path) -> dict[str, np.ndarray]:
    """Reads the tensors of a state dict, which may be nested under the key "model"."""
    with path.open("rb") as file:
        read = _read_zip if file.peek(2).startswith(b"PK") else _read_old_format
        try:
            saved, storage = read(file)
            tensors = dict(saved.get("model", saved))
            if not all(isinstance(tensor, _Tensor) for tensor in tensors.values()):
                raise ValueError('it is neither a state dict nor a dict with one under "model"')
            return {str(name): _array(t, storage(t.storage)) for name, t in tensors.items()}
        except Exception as error:  # A damaged pickle can raise nearly anything.
            raise UserError(
                f"{path} cannot be read as a PyTorch checkpoint: {str(error) or 'it is damaged'}. "
                "Give a complete file written by torch.save(model.state_dict(), FILE)."
            ) from error
