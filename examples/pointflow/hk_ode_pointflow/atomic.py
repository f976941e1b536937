"""Atomic file writes."""

import contextlib
import os
import tempfile
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from .errors import UserError

DRAFT = ".partial"  # the extension of a file that is still being written


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """Opens a temporary file that replaces `path` only if the block ends without an error."""
    draft = path.with_name(f".{uuid.uuid4().hex}{DRAFT}")  # `path.name` may be at the length limit.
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
            f"{path}: cannot be written ({error}). Free some space, or choose another path."
        ) from error


def check_writable(out: Path) -> None:
    """Checks, before a long computation, that `out` can be written. Creates its folder."""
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
