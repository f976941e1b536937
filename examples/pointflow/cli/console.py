"""Shows the library's messages, with the Python options that they name rewritten as flags."""

import contextlib
import logging
import re
from collections.abc import Iterator

_OPTION = re.compile(r"`(?P<name>[a-z][\w.]*)=(?P<quote>\"?)(?P<value>[^`]*?)(?P=quote)`")


def as_flags(message: str) -> str:
    """Turns "`training.batch_size=2`" into "--training.batch-size 2", and "`out=`" into "--out"."""

    def flag(option: re.Match[str]) -> str:
        return f"--{option['name'].replace('_', '-')} {option['value']}".rstrip()

    return _OPTION.sub(flag, message)


class _FlagFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return as_flags(super().format(record))


@contextlib.contextmanager
def logging_to_stderr() -> Iterator[None]:
    """Prints PointFlow's notes and warnings, and other libraries' warnings."""
    logging.basicConfig(format="%(message)s")
    package, _, _ = __name__.partition(".")  # `train.py` imports it under its folder's name
    logger, handler = logging.getLogger(package), logging.StreamHandler()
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
