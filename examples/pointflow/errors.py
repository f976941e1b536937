"""Errors that the command line prints without a traceback."""

import importlib
from types import ModuleType


class UserError(Exception):
    """Something the user can mend. The message names the cause and the remedy."""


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
