"""The `ffnserve` command. Each subcommand is a module, which imports what it needs only once it runs."""

import argparse
import sys
from importlib import import_module
from importlib.metadata import version

from ..errors import FfnserveError
from ..extras import MissingExtraError
from ..redaction import redact_logs, redacted
from ..terminal import show_warnings_plainly
from .parser import Parser

_NAMES = ("serve", "export", "inspect", "bench", "cache", "promote", "transform", "capture", "explore", "cluster")
_COMMANDS = {name: import_module(f".{name}", __package__) for name in _NAMES}


def main() -> None:
    parser = Parser(
        prog="ffnserve",
        description="An inference server for the feed-forward and gMLP blocks of real models.",
        epilog="commands:\n" + "".join(f"  {name:<11}{command.__doc__}\n" for name, command in _COMMANDS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=version("ffnserve"))
    parser.add_argument("command", choices=_COMMANDS, metavar="COMMAND", help="see COMMAND --help")
    name = parser.parse_args(sys.argv[1:2]).command
    parser = Parser(prog=f"ffnserve {name}", description=_COMMANDS[name].__doc__, allow_abbrev=False)
    show_warnings_plainly()
    redact_logs()
    try:
        _COMMANDS[name].run(parser, sys.argv[2:])
    except (ValueError, OSError, MissingExtraError, FfnserveError) as error:
        message = redacted("; ".join([str(error), *getattr(error, "__notes__", ())]))
        sys.exit(f"ffnserve {name}: {' '.join(message.split())}")
    except KeyboardInterrupt:
        sys.exit(130)
