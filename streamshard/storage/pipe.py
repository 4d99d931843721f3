"""`pipe:` URLs: the standard output or the standard input of a shell command."""

import contextlib
import fcntl
import os
import select
import shutil
import signal
import subprocess
from collections.abc import Generator
from typing import IO, Any

from streamshard.errors import ShardError
from streamshard.interrupts import defer_interrupts
from streamshard.storage.prefetch import CHUNK_SIZE, prefetch_chunks
from streamshard.storage.streams import StreamBlob
from streamshard.storage.urls import redact_url

_MAX_PIPE_SIZE = 1 << 20
"""The default limit of Linux for unprivileged users."""
_MAX_POLL_MILLISECONDS = 2**31 - 1


class PipeBlob(StreamBlob):
    """The output of a command, which each stream and each read runs again.

    Args:
        url: "pipe:" and the command.
        timeout: The seconds for which the command may produce no output, or None for no limit.
    """

    def __init__(self, url: str, timeout: float | None) -> None:
        self.name = redact_url(url)
        self._url, self._timeout = url, timeout

    def stream(self) -> IO[bytes]:
        owner_pid = os.getpid()

        def kill_if_owner() -> None:
            if os.getpid() == owner_pid:  # A forked worker that drops its copy of the stream must not kill the command.
                _kill_command(process)

        with contextlib.ExitStack() as cleanup_on_error:
            process = _start_command(self._url, cleanup_on_error, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE)
            stream = prefetch_chunks(self._iterate_output(process), kill_if_owner)
            cleanup_on_error.pop_all()
        return stream

    def _iterate_output(self, process: subprocess.Popen[bytes]) -> Generator[bytes]:
        assert process.stdout
        try:
            with process.stdout as output:
                # Each read of the pipe waits for the GIL, so fewer and larger reads are faster. Only Linux allows it.
                with contextlib.suppress(AttributeError, OSError):
                    fcntl.fcntl(output, fcntl.F_SETPIPE_SZ, _MAX_PIPE_SIZE)
                while chunk := self._read_chunk(output):
                    yield chunk
            _check_exit_status(process, self.name, self._timeout)
        except TimeoutError, subprocess.TimeoutExpired:
            _kill_command(process)
            raise ShardError(
                f"{self.name} produced no output for timeout={self._timeout} seconds, and was killed. "
                "Run the command in a shell to see why, or raise timeout."
            ) from None

    def _read_chunk(self, output: IO[bytes]) -> bytes:
        if self._timeout is None:
            return output.read(CHUNK_SIZE)
        poller = select.poll()
        poller.register(output, select.POLLIN)
        if not poller.poll(min(1000 * self._timeout, _MAX_POLL_MILLISECONDS)):
            raise TimeoutError
        return os.read(output.fileno(), _MAX_PIPE_SIZE)


def write_to_command(url: str, file: IO[bytes]) -> None:
    """Run the command of the `pipe:` URL `url` with `file` as its standard input."""
    file.seek(0)
    os.lseek(file.fileno(), 0, os.SEEK_SET)  # The child shares the descriptor, but not Python's buffer.
    with contextlib.ExitStack() as cleanup:
        _check_exit_status(_start_command(url, cleanup, stdin=file), redact_url(url))


def _start_command(url: str, cleanup: contextlib.ExitStack, **streams: Any) -> subprocess.Popen[bytes]:
    """Start the command of `url` with the standard `streams`, and register its termination with `cleanup`."""
    # Without pipefail, `curl ... | zstd -d` would hide curl's failure.
    bash = shutil.which("bash")
    shell = [bash, "-o", "pipefail"] if bash else ["/bin/sh"]
    with defer_interrupts():
        # In a new session, the whole pipeline can be killed, and not only its shell.
        process = subprocess.Popen([*shell, "-c", url.removeprefix("pipe:")], start_new_session=True, **streams)
        cleanup.callback(_kill_command, process)
    return process


def _check_exit_status(process: subprocess.Popen[bytes], name: str, timeout: float | None = None) -> None:
    if status := process.wait(timeout):
        raise ShardError(f"{name} failed with exit status {status}. Run the command in a shell to see why.")


def _kill_command(process: subprocess.Popen[bytes]) -> None:
    if process.returncode is None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
