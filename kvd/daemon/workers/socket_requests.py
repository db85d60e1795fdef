"""Puts and gets that come on an attachment's fd socket."""

import asyncio
import socket
from collections.abc import Callable
from contextlib import suppress

from kvd.daemon.unpacking import LOOP_BYTES, unpack
from kvd.daemon.workers.attachment import MAX_IN_FLIGHT, Attachment
from kvd.errors import InvalidRequest
from kvd.protocol import wire
from kvd.v1 import kvd_pb2 as pb

# The largest legal request has 262,144 keys of 64 bytes, and two million page numbers.
_MAX_REQUEST_BYTES = 40 << 20
_PART_OVERHEAD = 40


class SocketRequests:
    """Joins a worker's packets into requests, and answers them. `read` starts or stops reading."""

    def __init__(
        self, connection: socket.socket, attachment: Attachment, read: Callable[[bool], None]
    ) -> None:
        self._connection, self._attachment, self._read = connection, attachment, read
        self._parts: list[bytes] = []
        self._size = 0  # of the parts, and what it takes to keep them
        self._in_flight = 0
        self._writing = asyncio.Lock()

    def take(self, packet: bytes) -> bool:
        """Returns False if the packet is no part of a request."""
        kind = packet[:1]
        self._parts.append(packet[1:])
        self._size += len(packet) + _PART_OVERHEAD
        if not self._attachment.endpoint or self._size > _MAX_REQUEST_BYTES:
            return False
        if kind != wire.FD_SOCKET_REQUEST:
            return kind == wire.FD_SOCKET_PART
        self._attachment.spawn(self._serve(self._parts, self._size))
        self._parts, self._size = [], 0
        self._in_flight += 1
        if self._in_flight == MAX_IN_FLIGHT:
            self._read(False)
        return True

    async def _serve(self, parts: list[bytes], size: int) -> None:
        data = await asyncio.to_thread(b"".join, parts) if size > LOOP_BYTES else b"".join(parts)
        parts.clear()
        try:
            reply = await self._attachment.answer(await unpack(pb.TransferRequest, data))
            packet = wire.FD_SOCKET_REPLY + reply.SerializeToString()
            async with self._writing:
                await asyncio.get_running_loop().sock_sendall(self._connection, packet)
        except (InvalidRequest, OSError):
            # The worker must not wait for this reply. This leads to the socket's close.
            with suppress(OSError):
                self._connection.shutdown(socket.SHUT_RD)
        self._in_flight -= 1
        if self._in_flight == MAX_IN_FLIGHT - 1:
            self._read(True)
