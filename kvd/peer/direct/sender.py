"""The source's end of direct transfers."""

import asyncio
import socket
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress

from kvd.errors import PullFailed
from kvd.peer.addresses import Host
from kvd.peer.direct import runs
from kvd.peer.direct.threads import Threads
from kvd.peer.nixl.blocking_agent import Batches
from kvd.peer.nixl.descriptors import BATCH_BYTES, SlotCopy, batches_of
from kvd.peer.nixl.send_buffers import shrink_if_near
from kvd.v1 import peer_pb2 as pb

_CONNECTIONS = 2  # for one write
_BATCHES = 8  # of a large write over TCP: each costs both ends some Python
_IDLE_SECONDS = 20.0  # less than the reader keeps a connection


class Sender:
    """Sends batches on threads, over connections that it keeps for a while."""

    def __init__(self) -> None:
        self._threads = Threads("direct-send")
        self._idle: dict[tuple[Host, int, bytes], dict[socket.socket, asyncio.TimerHandle]] = {}

    async def write(
        self,
        reader: Host,
        landing: pb.Write.Direct,
        copies: Sequence[SlotCopy],
        hold: Callable[[], ExitStack],
        timeout: float,
    ) -> None:
        """Return once the reader has all the bytes.

        After a failure, what `hold` returns is closed once nothing here reads the slots.
        """
        loop, size = asyncio.get_running_loop(), sum(copy.size for copy in copies)
        most = BATCH_BYTES if landing.reads_memory else max(size // _BATCHES, BATCH_BYTES)
        shared = Batches(batches_of(copies, most))
        key = reader, landing.port, landing.listener
        taken = [self._take(key) for _ in range(_CONNECTIONS if size > BATCH_BYTES else 1)]
        jobs = [self._threads.run(_send, *one, reader, landing, shared, timeout) for one in taken]
        try:
            for job in (await asyncio.wait(jobs, return_when=asyncio.FIRST_EXCEPTION))[0]:
                job.result()
        except BaseException as error:
            held = hold()
            for connection, _ in taken:
                held.enter_context(connection)
                with suppress(OSError):
                    connection.shutdown(socket.SHUT_RDWR)
            asyncio.gather(*jobs, return_exceptions=True).add_done_callback(lambda _: held.close())
            if not isinstance(error, OSError):
                raise
            cause = f"nothing moved for {timeout:g} s" if type(error) is BlockingIOError else error
            raise PullFailed(
                f"sending to the reader's port {landing.port} failed ({cause}); check that both "
                "nodes are up, and that the source reaches the reader's data ports"
            ) from None
        for connection, _ in taken:
            timer = loop.call_later(_IDLE_SECONDS, self._expire, key, connection)
            self._idle.setdefault(key, {})[connection] = timer

    def _take(self, key: tuple[Host, int, bytes]) -> tuple[socket.socket, bool]:
        """A socket, and whether it has yet to connect."""
        if key not in self._idle:
            return socket.socket(socket.AF_INET if key[0].version == 4 else socket.AF_INET6), True
        connection = next(reversed(self._idle[key]))
        self._forget(key, connection)
        return connection, False

    def _expire(self, key: tuple[Host, int, bytes], connection: socket.socket) -> None:
        self._forget(key, connection)
        connection.close()

    def _forget(self, key: tuple[Host, int, bytes], connection: socket.socket) -> None:
        self._idle[key].pop(connection).cancel()
        if not self._idle[key]:
            del self._idle[key]


def _send(
    connection: socket.socket,
    is_new: bool,
    reader: Host,
    landing: pb.Write.Direct,
    batches: Batches,
    timeout: float,
) -> None:
    runs.prepare(connection, timeout)
    if is_new:
        connection.connect((str(reader), landing.port))
        shrink_if_near(connection)
    connection.sendall(landing.token)
    unanswered = 0
    while (batch := batches.take()) is not None:
        rows = runs.COUNT.pack(len(batch)) + batch.astype("<i8").tobytes()
        if landing.reads_memory:
            connection.sendall(rows)
            # One batch ahead keeps the reader's thread busy, and leaves the rest to any thread.
            runs.read_exactly(connection, unanswered)
            unanswered = 1
        else:
            connection.sendall(rows, socket.MSG_MORE)
            runs.send(connection, batch[:, ::2])
    connection.sendall(runs.COUNT.pack(0))
    runs.read_exactly(connection, unanswered + 1)
