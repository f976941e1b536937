"""The command line of `hk-ode-pointflow` and `train.py`: it parses, calls the library and prints.

Each command is a function in the table below. Its arguments are its flags, and its docstring is its
help text.
"""

import atexit
import contextlib
import gc
import sys
from collections.abc import Callable, Iterator, Sequence

from ..errors import UserError, check_local, install_hint
from .console import as_flags, logging_to_stderr


def _run(args: list[str]) -> int | None:
    if args == ["--version"]:
        from hk_ode import __version__

        print(f"hk_ode {__version__}")
        return 0
    try:  # here, so that a missing extra gives a message and not a traceback
        import tyro

        from . import commands, inspection, scoring
        from .compile_cache import keep_compiled_programs
        from .train import train
    except ModuleNotFoundError as error:
        raise UserError(install_hint(str(error.name), "pointflow")) from error

    table: dict[str, Callable[..., int | None]] = {
        "train": train,
        "sample": commands.sample,
        "reconstruct": commands.reconstruct,
        "complete": commands.complete,
        "interpolate": commands.interpolate,
        "trajectory": commands.trajectory,
        "encode": commands.encode,
        "decode": commands.decode,
        "score": commands.score,
        "evaluate": scoring.evaluate,
        "compare": scoring.compare,
        "inspect": inspection.inspect,
        "import": commands.import_checkpoint,
    }
    if not args or (args[0].startswith("-") and args[0] not in ("-h", "--help")):
        args = ["train", *args]
    chosen, *flags = args
    if chosen in table:
        check_local(*(flag.partition("=")[2] if flag.startswith("--") else flag for flag in flags))
        if chosen not in ("train", "compare", "inspect"):  # `train` decides; these compile nothing
            keep_compiled_programs()
        style = (tyro.conf.DisallowNone, tyro.conf.PositionalMetavarFromFieldName)
        return tyro.cli(table[chosen], args=flags, prog=f"hk-ode-pointflow {chosen}", config=style)
    if not chosen.startswith("-"):
        raise UserError(f"there is no command {chosen!r}. Choose from {', '.join(table)}.")
    print(
        "usage: hk-ode-pointflow [--version] [COMMAND] ...  (default: train; see COMMAND --help)\n"
    )
    for name, command in table.items():
        print(f"  {name:13}{str(command.__doc__).splitlines()[0]}")
    return 0


@contextlib.contextmanager
def _rare_collections() -> Iterator[None]:
    """Runs the garbage collector rarely: imports and tracing create many long-lived objects."""
    thresholds = gc.get_threshold()
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)  # also skips collecting them when the process ends
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a command and returns its exit status."""
    try:
        with logging_to_stderr(), _rare_collections():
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
