"""The `openvocab` command. Each module here adds its commands, and imports what they need only when one runs."""

import argparse
import logging
import signal
import sys
from collections.abc import Sequence
from typing import NoReturn

from openvocab.cli import datasets, labelling, models, prediction, training
from openvocab.cli.termination import Terminated, unwinding_on_sigterm
from openvocab.errors import UserError
from openvocab.media.addresses import is_address

_HEADLESS_OPENCV = (
    "opencv-python needs graphics libraries that this machine lacks. Run: "
    "pip uninstall -y opencv-python && pip install --force-reinstall --no-deps opencv-python-headless"
)
_MISPLACED_ADDRESS = (
    "An address can only be a SOURCE of `predict`. Put all sources after MODEL, and before the options."
)


class _Parser(argparse.ArgumentParser):
    """A parser whose errors never repeat an address, which may hold a password."""

    def error(self, message: str) -> NoReturn:
        super().error(_MISPLACED_ADDRESS if "://" in message else message)


def build_parser() -> argparse.ArgumentParser:
    """Build the parser of all commands. It sets `run` to the chosen command's function."""
    parser = _Parser("openvocab", description="Find objects in images from any text prompt.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for module in (prediction, labelling, datasets, training, models):
        module.add_commands(commands)
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command. Gives the exit status: 2 for a user's mistake, and 1 if some inputs were skipped."""
    parser, arguments = build_parser(), sys.argv[1:] if arguments is None else arguments
    options = vars(parser.parse_args(arguments))
    if any(is_address(each) and each not in options.get("sources", ()) for each in arguments):
        parser.error(_MISPLACED_ADDRESS)  # as a prompt or a path, its password would be shown and stored
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    logger = logging.getLogger("openvocab")
    logger.handlers, logger.propagate = [logging.StreamHandler()], False
    logger.setLevel(logging.INFO)
    try:
        with unwinding_on_sigterm():
            return options.pop("run")(**options) or 0
    except UserError as error:
        print(f"openvocab: {error}", file=sys.stderr)
    except OSError as error:
        where = f"{error.filename2 or error.filename}: " if error.filename else ""
        print(f"openvocab: {where}{error.strerror or error}.", file=sys.stderr)
    except ImportError as error:
        if not any(library in str(error) for library in ("libGL", "libglib", "libgthread", "libxcb")):
            raise
        print(f"openvocab: {_HEADLESS_OPENCV}", file=sys.stderr)
    except Terminated:
        print("openvocab: terminated.", file=sys.stderr)
        return 128 + signal.SIGTERM
    except KeyboardInterrupt:
        print("openvocab: interrupted.", file=sys.stderr)
        return 128 + signal.SIGINT
    return 2
