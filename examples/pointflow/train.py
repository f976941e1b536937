"""Runs the `hk-ode-pointflow` command line from a checkout, installed or not."""

import importlib
import sys
from pathlib import Path

if __name__ == "__main__":
    # Python put this folder first on the path, where its modules would hide others of their names.
    here = Path(__file__).resolve().parent
    sys.path[:1] = [str(here.parent.parent), str(here.parent)]
    sys.exit(importlib.import_module(f"{here.name}.cli").main())
elif __package__:
    # Importing a submodule binds it in its package, where this one would hide the function `train`.
    # Python binds whatever is in `sys.modules` afterwards, so that is made the function.
    from .api import train

    sys.modules[__name__] = train  # type: ignore[assignment]
