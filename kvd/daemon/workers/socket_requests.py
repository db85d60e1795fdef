"""Puts and gets that come on an attachment's fd socket."""

import asyncio
import socket
from collections.abc import Callable
from contextlib import suppress

from google.protobuf.message import DecodeError

from kvd.daemon.workers.attachment import MAX_IN_FLIGHT, Attachment
from kvd.protocol import wire
from kvd.v1 import kvd_pb2 as pb

# The largest legal request has 262,144 keys of 64 bytes, and two million page numbers.
_MAX_REQUEST_BYTES = 40 << 20


class SocketRequests:
    """Joins a worker's packets into requests, and answers them. `read` starts or stops reading."""

    def __init__(
        self, connection: socket.socket, attachment: Attachment, read: Callable[[bool], None]
    ) -> None:
        self._connection, self._attachment, self._read = connection, attachment, read
        self._received = bytearray()
        self._in_flight = 0
        self._writing = asyncio.Lock()

    def take(self, packet: bytes) -> bool:
        """Returns False if the packet is no part of a request."""
        kind = packet[:1]
        self._received += packet[1:]
        if not self._attachment.endpoint or len(self._received) > _MAX_REQUEST_BYTES:
            return False
        if kind != wire.FD_SOCKET_REQUEST:
            return kind == wire.FD_SOCKET_PART
        data, self._received = self._received, bytearray()
        try:
            message = pb.TransferRequest.FromString(bytes(data))
        except DecodeError:
            return False
        self._attachment.spawn(self._serve(message))
        self._in_flight += 1
        if self._in_flight == MAX_IN_FLIGHT:
            self._read(False)
        return True

    async def _serve(self, message: pb.TransferRequest) -> None:
        packet = wire.FD_SOCKET_REPLY + (await self._attachment.answer(message)).SerializeToString()
        try:
            async with self._writing:
                await asyncio.get_running_loop().sock_sendall(self._connection, packet)
        except OSError:
            # The worker must not wait for this reply. This leads to the socket's close.
            with suppress(OSError):
                self._connection.shutdown(socket.SHUT_RD)
        self._in_flight -= 1
        if self._in_flight == MAX_IN_FLIGHT - 1:
            self._read(True)
