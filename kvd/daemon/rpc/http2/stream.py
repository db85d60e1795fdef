"""The bytes of one call, in both directions."""

import asyncio
from collections import deque
from typing import TYPE_CHECKING

from jh2.errors import ErrorCodes

from kvd.daemon.rpc.buffers import new_buffer

if TYPE_CHECKING:
    from kvd.daemon.rpc.http2.connection import Connection

Headers = list[tuple[bytes, bytes]]

PIECE = 256 << 10  # what is sent in one turn
WINDOW = 1 << 20  # what a client may send ahead, once its call is being read
_OWN_BYTES, _VIEW_BYTES = 8 << 10, 256  # about what the objects of a call and of a piece take
_USED = {b":path", b"content-type", b"grpc-encoding", b"grpc-timeout"}


class Stream:
    """An HTTP/2 stream. Its task is cancelled when it closes."""

    def __init__(self, connection: "Connection", id: int, headers: Headers) -> None:
        self.id, self.headers = id, {name: value for name, value in headers if name in _USED}
        self.task: asyncio.Task[None] | None = None
        self.outbox: deque[memoryview] = deque()
        self._connection, self._h2 = connection, connection.h2
        self._inbox: deque[memoryview] = deque()
        self._trailers: Headers | None = None
        self._changed = asyncio.Event()
        self._has_all = self._closed = False
        self._held = 0
        self.hold(_OWN_BYTES + sum(map(len, self.headers.values())))

    @property
    def is_over(self) -> bool:
        return self._closed or self._trailers is not None

    def hold(self, more: int) -> None:
        """Count bytes that are kept until the client goes on."""
        if not self._closed:
            self._held += more
            self._connection.hold(more)

    async def read(self, size: int) -> memoryview:
        """The next `size` bytes, or fewer if the client has sent no more."""
        if self._inbox and len(self._inbox[0]) >= size:
            return self._take(size)
        whole, filled = new_buffer(size), 0
        self.hold(size)
        while filled < size and await self._more(size - filled):
            piece = self._take(size - filled)
            whole[filled : filled + len(piece)] = piece
            filled += len(piece)
        self.hold(-size)
        return whole[:filled].toreadonly()

    def send_headers(self, headers: Headers) -> None:
        self._h2.send_headers(self.id, headers)

    def queue(self, data: bytes | memoryview) -> None:
        self.outbox.append(view := memoryview(data))
        self.hold(_whole_size(view))

    async def drain(self) -> None:
        """Send what is queued. If this is cancelled, that is still sent whole."""
        self._connection.send(self)
        while self.outbox:
            self._changed.clear()
            await self._changed.wait()

    def finish(self, trailers: Headers) -> None:
        """Send what is queued, then the trailers, and close."""
        self._trailers = trailers
        if self.outbox:
            self._connection.send(self)
        else:
            self._send_trailers(trailers)
            self._connection.flush()

    def cancel(self) -> None:
        self._h2.reset_stream(self.id, ErrorCodes.CANCEL)
        self._connection.flush()
        self.close()

    def close(self) -> None:
        if self._closed:
            return
        self.hold(-self._held)
        self._closed = True
        self._connection.forget(self)
        self._inbox.clear()
        self.outbox.clear()
        self._changed.set()
        task, self.task = self.task, None
        if task and task is not asyncio.current_task():
            task.cancel()

    def receive(self, data: bytes) -> None:
        if data:
            self._inbox.append(memoryview(data))
            self.hold(_VIEW_BYTES + len(data))
            self._changed.set()

    def receive_end(self) -> None:
        self._has_all = True
        self._changed.set()

    def send_frame(self) -> int:
        """Returns how many bytes the client's windows let it send."""
        room = min(self._h2.local_flow_control_window(self.id), self._h2.max_outbound_frame_size)
        if room <= 0 or not self.outbox:
            return 0
        data = self.outbox.popleft()
        piece = data[: min(room, PIECE)]
        self._h2.send_data(self.id, piece)
        if len(piece) < len(data):
            self.outbox.appendleft(data[len(piece) :])
        else:
            self.hold(-_whole_size(data))
        if not self.outbox:
            self._changed.set()
            if self._trailers is not None:
                self._send_trailers(self._trailers)
        return len(piece)

    def _send_trailers(self, trailers: Headers) -> None:
        self._h2.send_headers(self.id, trailers, end_stream=True)
        if not self._has_all:
            self._h2.reset_stream(self.id, ErrorCodes.NO_ERROR)
        self.close()

    def _take(self, most: int) -> memoryview:
        piece = self._inbox.popleft()
        if len(piece) > most:
            self._inbox.appendleft(piece[most:])
        else:
            self.hold(-_VIEW_BYTES - _whole_size(piece))
        return piece[:most]

    async def _more(self, wanted: int) -> bool:
        """Let the client send more, and wait until some is there. False if none will come."""
        while not (self._inbox or self._has_all or self._closed):
            if (left := self._h2.remote_flow_control_window(self.id)) < min(wanted, WINDOW):
                self._h2.increment_flow_control_window(2 * WINDOW - left, self.id)
                self._connection.flush()
            self._changed.clear()
            await self._changed.wait()
        return bool(self._inbox)


def _whole_size(view: memoryview) -> int:
    """A view keeps all that it is a part of."""
    return memoryview(view.obj).nbytes
