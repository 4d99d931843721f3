"""Write the samples of shards to a directory as files."""

import argparse
import contextlib
import errno
import os
from collections.abc import Iterator
from itertools import islice

from streamshard.cli import options
from streamshard.cli.output import format_count, print_error, print_json, print_line


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add this command's arguments to `parser`."""
    options.add_shards(parser)
    add = parser.add_argument
    add("output_directory", metavar="DIRECTORY", help="the output directory")
    add("--key", action="append", help="only this sample; may be given several times")
    add("--fields", type=options.parse_names, help="only these fields, such as jpg,cls")
    add("--limit", type=options.parse_count, metavar="N", help="stop after this many samples")
    add("--overwrite", action="store_true", help="replace files that already exist")
    options.add_json(parser)


class _OutputDirectory:
    """Writes regular files below `path`, replacing existing ones if `overwrite`. It follows no link."""

    def __init__(self, path: str, overwrite: bool) -> None:
        self._path, self._overwrite = path, overwrite
        self._written: set[str] = set()

    def __len__(self) -> int:
        return len(self._written)

    def add(self, name: str, data: bytes) -> None:
        """Write `data` to the relative path `name`. Raise `ValueError` if the member cannot be extracted."""
        *directory_names, file_name = parts = [part for part in name.split("/") if part not in ("", ".")]
        if ".." in parts or name.startswith("/"):
            raise ValueError("its name refers to a path outside the output directory")
        if "/".join(parts) in self._written:
            raise ValueError("an earlier member has that name. `streamshard write --rekey` makes the keys unique")
        if not self._written:  # Created late, so that a mistyped command leaves no directory.
            os.makedirs(self._path, exist_ok=True)
        try:
            with contextlib.ExitStack() as stack:
                stack.callback(os.close, parent := os.open(self._path, os.O_RDONLY | os.O_DIRECTORY))
                for directory_name in directory_names:
                    with contextlib.suppress(FileExistsError):
                        os.mkdir(directory_name, dir_fd=parent)
                    parent = os.open(directory_name, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=parent)
                    stack.callback(os.close, parent)
                self._write_file(parent, file_name, data)
        except FileExistsError:
            raise ValueError("the file exists. Pass --overwrite to replace it") from None
        except OSError as error:
            if error.errno not in (errno.ENOTDIR, errno.ELOOP, errno.EISDIR, errno.ENAMETOOLONG):
                raise OSError(error.errno, error.strerror, os.path.join(self._path, name)) from None
            raise ValueError(
                f"its path is too long, or it conflicts with a link, file or directory ({error.strerror})"
            ) from None
        self._written.add("/".join(parts))

    def _write_file(self, parent: int, name: str, data: bytes) -> None:
        if self._overwrite:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(name, dir_fd=parent)
        descriptor = os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666, dir_fd=parent)
        try:
            with open(descriptor, "wb") as file:
                file.write(data)
        except BaseException:
            os.unlink(name, dir_fd=parent)
            raise


def _read_samples(arguments: argparse.Namespace) -> Iterator[tuple[str, str, dict[str, bytes]]]:
    import numpy as np

    from streamshard.storage.urls import redact_url
    from streamshard.tar.table import Table
    from streamshard.tasks.index import open_shards
    from streamshard.tasks.reading import normalize_field_names, read_shard

    keys = set(arguments.key or ())
    fields = set(normalize_field_names(arguments.fields or ()))

    def select_members(table: Table) -> Table:
        if fields:
            table = table.filter_members(np.array([name in fields for name in table.names], bool)[table.fields])
        is_selected = np.array([key in keys for key in table.get_keys()], bool) if keys else True
        return table.take(np.flatnonzero((table.counts > 0) & is_selected))

    urls, storage = open_shards(arguments.shards, arguments.index_dir, arguments.storage_options)
    for url in urls:
        for sample_range in read_shard(url, storage, select=select_members):
            yield from ((redact_url(url), key, sample) for key, sample in sample_range.samples())


def run(arguments: argparse.Namespace) -> int:
    """Run the command with the parsed `arguments`, and return the exit status."""
    if (
        arguments.output_directory.lower().endswith((".tar", ".tgz", ".gz", ".zst"))
        or "://" in arguments.output_directory
    ):
        raise ValueError("The last argument must be the local output directory.")
    output_directory = _OutputDirectory(arguments.output_directory, arguments.overwrite)
    missing_keys = dict.fromkeys(arguments.key or ())
    errors = []
    sample_count = 0
    for shard, key, sample in islice(_read_samples(arguments), arguments.limit):
        sample_count += 1
        missing_keys.pop(key, None)
        for field, data in sample.items():
            try:
                output_directory.add(f"{key}.{field}", data)
            except ValueError as error:
                errors.append(f"{shard}: {key}.{field} was not extracted: {error}.")
    if sample_count != arguments.limit:
        field_condition = " and one of the fields" if arguments.fields else ""
        errors += [f"No sample has the key {key!r}{field_condition}." for key in missing_keys]
    if arguments.fields and not sample_count and not missing_keys:
        errors.append(f"No sample has any of the fields {arguments.fields}. `streamshard info` lists the fields.")
    if arguments.json:
        print_json({"samples": sample_count, "files": len(output_directory), "faults": errors})
    else:
        for message in errors:
            print_error(f"streamshard: {message}")
        extracted = f"{format_count(len(output_directory), 'file')} of {format_count(sample_count, 'sample')}"
        print_line(f"Extracted {extracted} to {arguments.output_directory}.")
    return int(bool(errors))
