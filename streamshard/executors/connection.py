"""The connection between the training process and one worker.

The queues of multiprocessing pass each message to a thread first, which costs more than a batch of large arrays does.
"""

import os
import pickle
import select
import socket
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from typing import Any

_LIVENESS_INTERVAL_MS = 250


class Connection:
    """One end. Both methods raise `ConnectionError` once the other end is shut down or its process has ended."""

    def __init__(self, endpoint: socket.socket) -> None:
        self._socket, self._creator_pid = endpoint, os.getpid()
        endpoint.setblocking(True)  # Whatever default timeout the application has set.

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._socket.setblocking(True)

    @staticmethod
    def create_pair() -> tuple[Connection, Connection]:
        one, other = socket.socketpair()
        return Connection(one), Connection(other)

    def send(self, message: Any) -> None:
        data = pickle.dumps(message, 5)
        self._socket.sendall(len(data).to_bytes(8, "little") + data)

    @cached_property
    def _poller(self) -> Any:
        poller = select.poll()
        poller.register(self._socket, select.POLLIN)
        return poller

    def has_message(self, milliseconds: int = 0) -> bool:
        return bool(self._poller.poll(milliseconds))

    def receive(self, is_peer_alive: Callable[[], bool]) -> Any:
        """Forked processes have copies of the other end, so the peer may be dead although it is open."""
        while not self.has_message(_LIVENESS_INTERVAL_MS):
            if not is_peer_alive():
                raise ConnectionError
        return pickle.loads(self._read(int.from_bytes(self._read(8), "little")))

    def _read(self, size: int) -> bytes:
        data = self._socket.recv(size, socket.MSG_WAITALL)
        while len(data) < size:
            if not (more := self._socket.recv(size - len(data), socket.MSG_WAITALL)):
                raise ConnectionError
            data += more
        return data

    def close(self) -> None:
        """Drop this process's copy."""
        self._socket.close()

    def shutdown(self) -> None:
        """End the connection for all its copies, and wake any process that waits on it."""
        if self._creator_pid == os.getpid():
            with suppress(OSError):  # macOS raises where the other end has closed.
                self._socket.shutdown(socket.SHUT_RDWR)
        self.close()
