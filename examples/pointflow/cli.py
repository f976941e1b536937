"""The entry point of `hk-ode-pointflow` and `train.py`."""

import logging
import sys
from collections.abc import Callable, Sequence

from .errors import UserError, install_hint


def _run(args: list[str]) -> None:
    try:
        import tyro

        from . import commands, scoring
        from .train_command import train
    except ModuleNotFoundError as error:
        raise UserError(install_hint(str(error.name), "pointflow")) from error

    table: dict[str, Callable[..., object]] = {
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
    if args[0] in table:
        style = (tyro.conf.DisallowNone, tyro.conf.PositionalMetavarFromFieldName)
        tyro.cli(table[args[0]], args=args[1:], prog=f"hk-ode-pointflow {args[0]}", config=style)
    elif args[0].startswith("-"):
        print("usage: hk-ode-pointflow [COMMAND] ...  (default: train; see COMMAND --help)\n")
        for name, command in table.items():
            print(f"  {name:13}{str(command.__doc__).splitlines()[0]}")
    else:
        raise UserError(f"there is no command {args[0]!r}. Choose from {', '.join(table)}.")


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a command and returns its exit status."""
    logging.basicConfig(format="%(message)s")
    try:
        _run(list(sys.argv[1:] if argv is None else argv))
    except (UserError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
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
    return 0
