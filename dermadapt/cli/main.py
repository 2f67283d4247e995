"""The `dermadapt` command. Nothing heavy is imported until a command needs it."""

import os
import sys
from collections.abc import Sequence

from dermadapt.cli.arguments import LIGHTNING_COMMANDS, build_parser
from dermadapt.errors import DivergedError, InputError
from dermadapt.process import keeping_memory
from dermadapt.progress import printable


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status."""
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    is_lightning = bool(arguments) and arguments[0] in LIGHTNING_COMMANDS
    options = None if is_lightning else build_parser().parse_args(arguments)
    os.environ.setdefault("NO_ALBUMENTATIONS_UPDATE", "1")

    from dermadapt.cli import commands, terminal

    try:
        with terminal.attached(), keeping_memory():
            if options is None:
                from dermadapt.cli.training import run_lightning

                return run_lightning(arguments)
            return getattr(commands, vars(options).pop("command"))(options) or 0
    except (InputError, DivergedError) as error:
        return _fail(str(error))
    except OSError as error:
        if not (error.strerror and error.errno):
            raise
        where = f" at {error.filename}" if error.filename else ""
        return _fail(f"{error.strerror}{where}. Mend that, and run the command again.")
    except SystemExit as stop:
        # On SIGTERM, Lightning exits with no status, which a script would take for success.
        if stop.code is None:
            return 143
        raise
    except KeyboardInterrupt:
        resume = "with --ckpt_path " if arguments[0] == "fit" else ""
        _fail(f"Interrupted. Run the same command {resume}to go on from what was cached or saved.")
        return 130


def _fail(message: str) -> int:
    print(f"dermadapt: error: {printable(' '.join(message.split(chr(10))))}", file=sys.stderr)
    return 1
