"""Errors that the user can fix, which the command line prints without a traceback.

A message names an option as a keyword argument in backticks, with or without a value: "give
`data=`", "use `training.batch_size=2`". `cli/console.py` rewrites exactly that form as a flag.
"""

import importlib
import math
import numbers
import os
import re
from types import ModuleType


class UserError(Exception):
    """An error that the user can fix. The message names the cause and the remedy."""


def install_hint(missing: str, extra: str) -> str:
    return (
        f"this needs {missing}, which is not installed. "
        f'In the hk_ode source folder, run: pip install ".[{extra}]"'
    )


def require(module: str, extra: str) -> ModuleType:
    """Imports an optional module, or says which extra provides it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UserError(install_hint(module, extra)) from error


def check_local(*paths: object) -> None:
    """Rejects URLs, which `pathlib` would treat as local paths. Ignores values of other types."""
    for path in paths:
        text = os.fspath(path) if isinstance(path, str | os.PathLike) else ""
        # One slash is enough, since `Path` collapses two. A one-letter scheme is a Windows drive.
        if url := re.fullmatch(r"([a-zA-Z][a-zA-Z0-9+.-]+):/{1,2}(.*)", text):
            raise UserError(
                f"{url[1]}://{url[2]} is a URL, and only local files and folders can be used. "
                "Copy the files or mount their storage, and give that path. For a local folder "
                f"named {url[1]}:, give its absolute path."
            )


def check_positive(**options: float | None) -> None:
    """Rejects any value that is neither None nor a finite number above 0."""
    for name, value in options.items():
        if value is not None and not (isinstance(value, numbers.Real) and 0 < value < math.inf):
            raise UserError(f"`{name}=` is {value!r}, but must be above 0.")


def check_whole(**options: int) -> None:
    for name, value in options.items():
        if isinstance(value, bool) or not isinstance(value, numbers.Integral):
            raise UserError(f"`{name}=` is {value!r}, but must be a whole number.")
