"""Names results after their inputs, and keeps the list of names in a file beside the result."""

import contextlib
import json
import logging
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from ..atomic import replacing
from ..data import Shape
from ..data.inspection import file_of
from ..data.paths import root_of
from .console import printable

_log = logging.getLogger(__name__)


def names_of(shapes: Sequence[Shape], input: Path) -> list[str]:
    """Paths relative to `input`, like "left/scan" or "stack[3]", with extensions only if needed."""
    root = start if (start := root_of(input)).is_dir() else start.parent
    files = {file: file.relative_to(root) for file in map(file_of, shapes)}
    stems = Counter(file.with_suffix("") for file in files.values())
    names = []
    for shape in shapes:
        file = files[file_of(shape)]
        name = file if stems[file.with_suffix("")] > 1 else file.with_suffix("")
        names.append(name.as_posix() + shape.name.removeprefix(str(file_of(shape))))
    return fit_for_files(names)


def fit_for_files(names: Iterable[str]) -> list[str]:
    """Makes names safe as paths: inside their folder, not hidden, and unique ignoring case."""
    taken: dict[str, str] = {}
    for name in names:
        parts = re.sub(r'[\\:*?"<>|]', "_", printable(name)).split("/")
        unique = name = "/".join(re.sub(r"^\.|^$", "_", part) for part in parts)
        copy = 1
        while unique.casefold() in taken:
            unique = f"{name}~{(copy := copy + 1)}"
        taken[unique.casefold()] = unique
    return list(taken.values())


def list_beside(result: Path) -> Path:
    """The path of a result's list of names. A .txt file would be read as a shape."""
    return result.with_name(f"{result.name}.names.json")


@contextlib.contextmanager
def listing(result: Path, names: Sequence[str]) -> Iterator[None]:
    """Replaces the list of names together with the result that the block writes, so they agree.

    With no names, it removes the list of an earlier result.
    """
    if not names:
        yield
        list_beside(result).unlink(missing_ok=True)
        return
    with replacing(list_beside(result)) as file:
        file.write(f"{json.dumps(list(names), indent=0, ensure_ascii=False)}\n".encode())
        file.flush()  # A full disk must be detected before the result is replaced.
        yield


def read_list(result: Path, count: int) -> list[str]:
    """Returns the names of a result's `count` shapes, or an empty list."""
    if not (file := list_beside(result)).exists():
        return []
    try:
        names = json.loads(file.read_bytes())
    except ValueError:
        names = None
    if isinstance(names, list) and [type(name) for name in names] == [str] * count:
        return fit_for_files(names)
    _log.warning(f"Ignored {file}, which is not a list of {count} names. The shapes are numbered.")
    return []
