"""The slots that one direct transfer may fill."""

import secrets
import socket
import threading
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import suppress

import numpy as np

from kvd.fetch.source import Copy
from kvd.geometry.plan import merged
from kvd.peer.direct import runs


class Landing:
    """Takes batches from connections, or with a `pid` from that process, until it is closed.

    `fenced` ends once it is closed, and no thread writes to its slots any more.
    """

    def __init__(self, copies: Sequence[Copy], pid: int, timeout: float) -> None:
        self.token = secrets.token_bytes(runs.TOKEN_BYTES)
        self.landed = 0  # bytes
        self.fenced: Future[None] = Future()
        self._pid = pid
        self._timeout = timeout
        starts = np.concatenate([copy.addresses for copy in copies])
        sizes = np.repeat([c.frame.size for c in copies], [len(c.addresses) for c in copies])
        spans = merged(np.column_stack([starts, starts, sizes])[starts.argsort()])
        self._starts, self._ends = spans[:, 0].copy(), spans[:, 0] + spans[:, 2]
        self._lock = threading.Lock()
        self._connections: set[socket.socket] = set()
        self._is_closed = False

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            for connection in self._connections:
                with suppress(OSError):
                    connection.shutdown(socket.SHUT_RDWR)
            self._note_if_fenced()

    def fill_from(self, connection: socket.socket) -> None:
        """Take a connection's batches to their end. It blocks, and raises OSError."""
        with self._lock:
            if self._is_closed:
                raise ConnectionError("the transfer has ended")
            self._connections.add(connection)
        landed = 0
        try:
            runs.prepare(connection, self._timeout)
            while (batch := self._next_batch(connection)) is not None:
                # New slots mostly lie side by side.
                own = merged(batch[:, [1, 1, 2]])[:, 1:]
                if self._pid:
                    runs.read_process(self._pid, batch[:, ::2], own)
                    connection.sendall(b"\0")
                else:
                    runs.receive(connection, own)
                landed += int(own[:, 1].sum())
        finally:
            with self._lock:
                self.landed += landed
                self._connections.remove(connection)
                self._note_if_fenced()
        connection.sendall(b"\0")

    def _next_batch(self, connection: socket.socket) -> np.ndarray | None:
        (count,) = runs.COUNT.unpack(runs.read_exactly(connection, runs.COUNT.size))
        if not count:
            return None
        if self._is_closed or not 0 < count <= runs.MAX_RUNS:
            raise ConnectionError("a batch is late or too long")
        batch = np.frombuffer(runs.read_exactly(connection, 24 * count), "<i8").reshape(-1, 3)
        starts, sizes = batch[:, 1], batch[:, 2]
        spans = self._starts.searchsorted(starts, "right") - 1
        if ((spans < 0) | (sizes <= 0) | (sizes > self._ends[spans] - starts)).any():
            raise ConnectionError("a batch reaches outside the slots")
        return batch

    def _note_if_fenced(self) -> None:
        if self._is_closed and not self._connections and not self.fenced.done():
            self.fenced.set_result(None)
