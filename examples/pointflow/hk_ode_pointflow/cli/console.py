"""Shows the library's messages, with the Python options that they name rewritten as flags."""

import contextlib
import logging
import re
import sys
from collections.abc import Iterator
from pathlib import Path

_OPTION = re.compile(r"`(?P<name>[a-z][\w.]*)=(?P<quote>\"?)(?P<value>[^`]*?)(?P=quote)`")


def as_flags(message: str) -> str:
    """Turns "`training.batch_size=2`" into "--training.batch-size 2", and "`out=`" into "--out"."""

    def flag(option: re.Match[str]) -> str:
        return f"--{option['name'].replace('_', '-')} {option['value']}".rstrip()

    return _OPTION.sub(flag, message)


def printable(name: str) -> str:
    """Replaces unprintable characters: a file name may contain newlines or undecodable bytes."""
    return "".join(letter if letter.isprintable() else "_" for letter in name)


def wrote(*files: Path) -> None:
    print(f"Wrote {files[0]}" + (f" to {files[-1]}" if files[1:] else ""), file=sys.stderr)


class _FlagFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return as_flags(super().format(record))


@contextlib.contextmanager
def logging_to_stderr() -> Iterator[None]:
    """Prints PointFlow's notes and warnings, and other libraries' warnings."""
    logging.basicConfig(format="%(message)s")
    logger, handler = logging.getLogger("hk_ode_pointflow"), logging.StreamHandler()
    handler.setFormatter(_FlagFormatter())
    level, propagate = logger.level, logger.propagate
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
        logger.propagate = propagate
