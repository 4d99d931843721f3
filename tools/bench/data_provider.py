"""Provides the data where an entry expects it: on disk, in or out of the page cache, or on a server."""

import os
import sys
from contextlib import ExitStack
from functools import cache
from pathlib import Path

from tools.bench.child import call_in_subprocess
from tools.bench.data import WRITER_BY_FORM, write_form
from tools.bench.environments import UnavailableError
from tools.bench.rows import Shards
from tools.servers import MinioS3, Nginx


class DataProvider(ExitStack):
    """Creates data and starts servers on first use. The servers stop at the end of the `with` block."""

    def __init__(self, root):
        super().__init__()
        self.root = root
        self._cached_inodes = set()
        self._start_server, self._upload = cache(self._start_server), cache(self._upload)

    def prepare(self, data, form):
        if not (self.root / data.get_directory(form)).exists():
            if source := data.get_source(form):
                self.prepare(*source)
            print(f"Creating {data.get_directory(form)}", file=sys.stderr, flush=True)
            call_in_subprocess(
                WRITER_BY_FORM.get(form) if data.copies == 1 else None, write_form, data, form, self.root
            )
            os.sync()

    def provide_shards(self, entry):
        if entry.data is None:
            return None
        data, form = entry.data, entry.form
        self.prepare(data, form)
        directory, options, presign = str(self.root / data.get_directory(form)), None, str
        if entry.server == "s3":
            s3 = self._start_server(MinioS3)
            directory, options, presign = self._upload(data.get_directory(form)), s3.options, s3.presign_url
            self._set_page_cache(s3.get_storage_directory(data.get_directory(form)), entry.cold)
            if entry.latency is not None:
                options = options | {"endpoint_url": self._start_server(Nginx, None, entry.latency, s3.endpoint).url}
        else:
            self._set_page_cache(directory, entry.cold)
            if entry.server == "http":
                directory = f"{self._start_server(Nginx, self.root, entry.latency or 0).url}/{data.get_directory(form)}"
        urls = [f"{directory}/{name}" for name in data.get_shard_names(form)]
        return Shards(data, directory, urls, list(map(presign, urls)), options)

    def _start_server(self, server, *arguments):
        try:
            return self.enter_context(server(*arguments))
        except RuntimeError as error:
            raise UnavailableError(str(error).partition("\n")[0]) from error

    def _upload(self, directory):
        url = self._start_server(MinioS3).upload(self.root / directory, directory)
        # Writeback of the upload would compete with the measurement.
        os.sync()
        return url

    def _set_page_cache(self, directory, cold):
        """Evict the files under `directory` from the page cache or, unless `cold`, load them sequentially.

        A file that was cached by random reads occupies small pages, which are slower for every contender.
        """
        buffer = bytearray(1 << 20)
        paths_by_inode = {file.stat().st_ino: file for file in Path(directory).rglob("*") if file.is_file()}
        for inode, path in paths_by_inode.items():
            with open(path, "rb", buffering=0) as file:
                if cold or inode not in self._cached_inodes:
                    os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
                while not cold and file.readinto(buffer):
                    pass
            if cold:
                self._cached_inodes.discard(inode)
            else:
                self._cached_inodes.add(inode)
