"""The command line. Each command imports its dependencies when it runs, so that `--help` is fast."""

import argparse
import os
import signal
import sys
from collections.abc import Sequence
from typing import NoReturn

from streamshard import __version__
from streamshard.cli import extract, index, info, ls, plan, query, verify, view, write
from streamshard.cli.output import print_error
from streamshard.errors import ShardError

_COMMANDS = (write, index, verify, info, ls, query, extract, view, plan)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message} (see `{self.prog} --help`)\n")


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command line `arguments` (by default `sys.argv[1:]`), and return the exit status."""
    parser = _Parser(prog="streamshard", description="Write, verify and inspect tar shards.")
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    for module in _COMMANDS:
        name, summary = module.__name__.rpartition(".")[2], module.__doc__ or ""
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        command.set_defaults(run=module.run, report_usage_error=command.error)
        module.add_arguments(command)
    parsed, unknown_arguments = parser.parse_known_args(arguments)
    if unknown_arguments:  # argparse would refer to the top-level help, which lists no command's options.
        parsed.report_usage_error(f"unrecognized arguments: {' '.join(unknown_arguments)}")
    try:
        status = parsed.run(parsed) or 0
        sys.stdout.flush()
        return status
    except KeyboardInterrupt:
        print_error("streamshard: interrupted")
        return 128 + signal.SIGINT
    except BrokenPipeError:  # As in `streamshard ls | head`. Python flushes stdout again at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except (ShardError, OSError, ValueError, ImportError, MemoryError) as error:
        print_error(f"streamshard: {_format_error(error)}")
        return 1


def _format_error(error: Exception) -> str:
    if isinstance(error, OSError) and error.strerror:
        path = error.filename2 or error.filename
        return f"{os.fsdecode(path)}: {error.strerror}." if isinstance(path, (str, bytes)) else f"{error.strerror}."
    return "out of memory." if isinstance(error, MemoryError) else str(error)
