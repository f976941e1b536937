"""The command line of `hk-ode-pointflow` and `train.py`: it parses, calls the library and prints.

A command is a function in the table below. Its arguments are its flags, and its docstring its help.
"""

import sys
from collections.abc import Callable, Sequence

from ..errors import UserError, install_hint
from .console import as_flags, logging_to_stderr


def _run(args: list[str]) -> int | None:
    try:  # here, so that a missing extra gives a message and not a traceback
        import tyro

        from . import commands, scoring
        from .train import train
    except ModuleNotFoundError as error:
        raise UserError(install_hint(str(error.name), "pointflow")) from error

    table: dict[str, Callable[..., int | None]] = {
        "train": train,
        "sample": commands.sample,
        "reconstruct": commands.reconstruct,
        "interpolate": commands.interpolate,
        "trajectory": commands.trajectory,
        "encode": commands.encode,
        "score": commands.score,
        "evaluate": scoring.evaluate,
        "compare": scoring.compare,
        "inspect": scoring.inspect,
        "import": commands.import_checkpoint,
    }
    if not args or (args[0].startswith("-") and args[0] not in ("-h", "--help")):
        args = ["train", *args]
    chosen, *flags = args
    if chosen in table:
        style = (tyro.conf.DisallowNone, tyro.conf.PositionalMetavarFromFieldName)
        return tyro.cli(table[chosen], args=flags, prog=f"hk-ode-pointflow {chosen}", config=style)
    if not chosen.startswith("-"):
        raise UserError(f"there is no command {chosen!r}. Choose from {', '.join(table)}.")
    print("usage: hk-ode-pointflow [COMMAND] ...  (default: train; see COMMAND --help)\n")
    for name, command in table.items():
        print(f"  {name:13}{str(command.__doc__).splitlines()[0]}")
    return 0


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a command and returns its exit status."""
    try:
        with logging_to_stderr():
            return _run(list(sys.argv[1:] if argv is None else argv)) or 0
    except (UserError, OSError) as error:
        print(f"error: {as_flags(str(error))}", file=sys.stderr)
        return 1
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and "RESOURCE_EXHAUSTED" not in str(error):
            raise
        print(
            f"error: out of memory ({error}). Use fewer shapes or points; in training, lower "
            "--training.batch-size or --training.points.",
            file=sys.stderr,
        )
        return 1
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return 130
