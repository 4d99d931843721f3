"""The options that several commands share."""

import argparse
import contextlib
import json
import logging
import os
import pkgutil
import re
import sys
from collections.abc import Iterator
from concurrent.futures import CancelledError
from typing import TYPE_CHECKING, Any

from streamshard.codecs.extras import import_optional

if TYPE_CHECKING:
    from streamshard.tasks.runner import Runner

_CONNECT_TIMEOUT_SECONDS = 10
_SIZE = re.compile(r"(\d+\.?\d*(?:e\+?\d{1,2})?) ?(?:([kmgt])(i?))?b?")


def parse_size(text: str) -> int:
    """Return the number of bytes in `text`, such as "500MB" or "1GiB"."""
    match = _SIZE.fullmatch(text.strip().lower().replace("_", ""))
    value = 0
    if match:
        number, prefix, binary_marker = match.groups()
        base = 1024 if binary_marker else 1000
        value = int(float(number) * base ** " kmgt".index(prefix or " "))
    if not value:
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 500MB, 1GiB or 1e9")
    return value


def parse_count(text: str, minimum: int = 1) -> int:
    """Return the integer in `text`, which must be at least `minimum`."""
    with contextlib.suppress(ValueError):
        if float(text).is_integer() and float(text) >= minimum:
            return int(float(text))
    raise argparse.ArgumentTypeError(f"{text!r} is not an integer of at least {minimum}")


def parse_count_or_zero(text: str) -> int:
    """Return the non-negative integer in `text`."""
    return parse_count(text, 0)


def parse_names(text: str) -> list[str]:
    """Return the names in the comma-separated `text`."""
    return [name.strip() for name in text.split(",") if name.strip()]


def _parse_json_object(text: str) -> dict[str, Any]:
    with contextlib.suppress(ValueError):
        if isinstance(value := json.loads(text), dict):
            return value
    # The text may contain a secret, so the message does not quote it.
    raise argparse.ArgumentTypeError("expected a JSON object, such as '{\"anon\": true}'")


def add_storage(parser: argparse.ArgumentParser) -> None:
    """Add `--storage-options` to `parser`."""
    parser.add_argument(
        "--storage-options", type=_parse_json_object, metavar="JSON", help="fsspec's options for remote URLs"
    )


def add_shards(parser: argparse.ArgumentParser) -> None:
    """Add the input shards, `--index-dir` and `--storage-options` to `parser`."""
    parser.add_argument("shards", nargs="+", metavar="SHARDS", help="paths, URLs, directories, globs or brace patterns")
    parser.add_argument("--index-dir", metavar="DIRECTORY", help="where the indexes are kept, if not beside the shards")
    add_storage(parser)


def add_metadata(parser: argparse.ArgumentParser) -> None:
    """Add `--metadata` and `--metadata-function` to `parser`."""
    parser.add_argument("--metadata", action="store_true", help="store columns for each sample, for queries")
    parser.add_argument(
        "--metadata-function", metavar="MODULE:NAME", help="--metadata, with further columns from this function"
    )


def load_metadata_argument(arguments: argparse.Namespace) -> Any:
    """Return the value of `metadata=` that `arguments` select. A function's module may be in the working directory."""
    if (name := arguments.metadata_function) is None:
        return arguments.metadata
    sys.path.append(os.getcwd())
    try:
        function = pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise ValueError(f"--metadata-function {name} cannot be imported: {error}. Use MODULE:NAME.") from None
    if not callable(function):
        raise ValueError(f"--metadata-function {name} is not a function. Use MODULE:NAME.")
    return function


def add_json(parser: argparse.ArgumentParser, text: str = "print JSON") -> None:
    """Add `--json` to `parser`, with the help `text`."""
    parser.add_argument("--json", action="store_true", help=text)


def add_execution(parser: argparse.ArgumentParser) -> None:
    """Add `--workers`, `--scheduler` and `--progress` to `parser`."""
    group = parser.add_mutually_exclusive_group()
    group.add_argument("--workers", type=parse_count, metavar="N", help="local processes (default: one for each core)")
    group.add_argument("--scheduler", metavar="ADDRESS", help="run the tasks on this Dask cluster")
    parser.add_argument("--progress", action=argparse.BooleanOptionalAction, help="show bars (default: on a terminal)")


@contextlib.contextmanager
def open_execution(arguments: argparse.Namespace) -> Iterator[dict[str, Any]]:
    """Yield the keyword arguments that select where tasks run, connecting to Dask if `arguments` say so."""
    progress = sys.stderr.isatty() if arguments.progress is None else arguments.progress
    keywords = {"workers": arguments.workers, "progress": progress, "storage_options": arguments.storage_options}
    if arguments.scheduler is None:
        yield keywords
        return
    import_optional("distributed", "dask")
    from distributed import Client, KilledWorker
    from distributed.comm.addressing import parse_address
    from distributed.comm.registry import get_backend

    # A client that is given an unknown scheme hangs, and one that fails to connect logs its whole traceback.
    get_backend(parse_address(arguments.scheduler)[0])
    logging.getLogger("distributed").setLevel(logging.CRITICAL)
    with Client(arguments.scheduler, set_as_default=False, timeout=_CONNECT_TIMEOUT_SECONDS) as client:
        if not client.nthreads():
            print("streamshard: waiting for the cluster's first worker", file=sys.stderr)
        try:
            yield {**keywords, "executor": client.get_executor(pure=False)}
        except (KilledWorker, CancelledError) as error:
            raise ChildProcessError(f"The cluster abandoned a task ({type(error).__name__}). Run this again.") from None


@contextlib.contextmanager
def open_runner(arguments: argparse.Namespace) -> Iterator[Runner]:
    """Yield the `Runner` that `arguments` select."""
    from streamshard.tasks.runner import open_runner

    with (
        open_execution(arguments) as execution,
        open_runner(execution.get("executor"), execution["workers"], execution["progress"]) as runner,
    ):
        yield runner
