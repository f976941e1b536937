"""Writing a file whole or not at all."""

import contextlib
import os
import tempfile
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from .errors import UserError

DRAFT = ".partial"  # the ending of a file that is still being written


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """A file that takes the place of `path` only once the block has ended without an error."""
    draft = path.with_name(f".{uuid.uuid4().hex}{DRAFT}")  # Its own name may be at the limit.
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with draft.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise UserError(
            f"{path}: cannot be written ({error}). Make room, or choose another place."
        ) from error


def check_writable(out: Path) -> None:
    """For use before long work. Also makes the file's folder."""
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=out.parent).close()
    except OSError as error:
        raise UserError(
            f"cannot write to {out}: {error.strerror}. Choose another `out=`."
        ) from None


def replace_text(path: Path, text: str) -> None:
    with replacing(path) as file:
        file.write(text.encode())
