"""Puts and gets that come on an attachment's fd socket."""

import asyncio
import logging
import socket
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any

from google.protobuf.message import DecodeError

from kvd.daemon.unpacking import LOOP_BYTES, unpack
from kvd.daemon.workers.attachment import MAX_IN_FLIGHT, Attachment, refusal
from kvd.daemon.workers.transfers import LEFT
from kvd.errors import InvalidRequest, Unavailable
from kvd.protocol import wire
from kvd.v1 import kvd_pb2 as pb

log = logging.getLogger(__name__)

# The largest legal request has 262,144 keys of 64 bytes, and two million page numbers.
_MAX_REQUEST_BYTES = 40 << 20
_PART_OVERHEAD = 40
_GARBLED = "its request is no TransferRequest; see kvd.proto"


class SocketRequests:
    """Joins a worker's packets into requests, and answers them. `read` starts or stops reading."""

    def __init__(
        self, connection: socket.socket, attachment: Attachment, read: Callable[[bool], None]
    ) -> None:
        self._connection, self._attachment, self._read = connection, attachment, read
        self._parts: list[bytes] = []
        self._size = 0  # of the parts, and what it takes to keep them
        self._last: bytes | None = None  # the last request, if it was one packet
        self._layers_id, self._layers_done = 0, b""  # the reply is made during the copy
        self._in_flight = 0
        self._writing = asyncio.Lock()

    def take(self, packet: bytes) -> bool:
        """Returns False if the packet is no part of a request."""
        kind = packet[:1]
        if kind == wire.FD_SOCKET_LAYERS:
            return self._repeat(packet)
        self._parts.append(packet[1:])
        self._size += len(packet) + _PART_OVERHEAD
        self._last = self._parts[0] if len(self._parts) == 1 else None
        if self._attachment.layer_puts:
            self._attachment.layer_puts.forget()
        if not packet:  # the worker has left
            return False
        if kind not in (wire.FD_SOCKET_REQUEST, wire.FD_SOCKET_PART):
            return self.refuse(f"a packet begins with {kind!r}; send T, P, L, or F and descriptors")
        if not self._attachment.endpoint:
            return self.refuse("it has no tensors; wait for Attach's reply before a request")
        if self._size > _MAX_REQUEST_BYTES:
            return self.refuse(f"a request has over {_MAX_REQUEST_BYTES >> 20} MiB; send less")
        if kind == wire.FD_SOCKET_PART:
            return True
        self._start(self._serve(self._parts, self._size, self._last))
        self._parts, self._size = [], 0
        return True

    def refuse(self, why: str) -> bool:
        """Log why the attachment ends, since no reply can say it. Returns False, for `take`."""
        log.warning("worker %d is cut off: %s", self._attachment.status.pid, why)
        return False

    def _repeat(self, packet: bytes) -> bool:
        head, layer_puts = wire.LAYERS_HEAD, self._attachment.layer_puts
        layers = packet[head.size :]
        if not self._last or self._parts:
            return self.refuse("an L packet follows no request of one packet; send a whole request")
        if not layers or len(layers) % 4:
            return self.refuse("an L packet is cut short; send an id of 8 bytes, and layers of 4")
        _, request_id = head.unpack_from(packet)
        if layer_puts and layer_puts.start(layers, self._end_layers):
            self._layers_id, self._layers_done = request_id, wire.done_packet(request_id)
        else:
            self._start(self._serve_again(self._last, request_id, layers))
        return True

    def _end_layers(self, is_stored: bool) -> None:
        packet = self._layers_done
        if not is_stored:
            message = pb.TransferRequest(id=self._layers_id, op=pb.TransferRequest.PUT)
            packet = wire.reply_packet(refusal(message, Unavailable(LEFT)))
        try:
            self._connection.send(packet)
        except OSError:  # if the socket is only full, the reply waits
            with suppress(Unavailable):
                self._start(self._send(packet))

    def _start(self, work: Coroutine[Any, Any, None]) -> None:
        self._attachment.spawn(work).add_done_callback(self._count_ended)
        self._in_flight += 1
        if self._in_flight == MAX_IN_FLIGHT:
            self._read(False)

    def _count_ended(self, _: object) -> None:
        self._in_flight -= 1
        if self._in_flight == MAX_IN_FLIGHT - 1:
            self._read(True)

    async def _serve_again(self, last: bytes, request_id: int, layers: bytes) -> None:
        try:
            message = pb.TransferRequest.FromString(last)
        except DecodeError:
            self.refuse(_GARBLED)
            return self._hang_up()
        message.id, message.layers[:] = request_id, wire.unpack_layers(layers)
        await self._serve([message.SerializeToString()], 0, last)

    async def _serve(self, parts: list[bytes], size: int, origin: bytes | None) -> None:
        data = await asyncio.to_thread(b"".join, parts) if size > LOOP_BYTES else b"".join(parts)
        parts.clear()
        try:
            request = await unpack(pb.TransferRequest, data)
        except InvalidRequest:
            self.refuse(_GARBLED)
            return self._hang_up()
        reply = await self._attachment.answer(request, lambda: self._is_last(origin))
        await self._send(wire.reply_packet(reply))

    def _is_last(self, origin: bytes | None) -> bool:
        return origin is not None and origin is self._last

    async def _send(self, packet: bytes) -> None:
        try:
            async with self._writing:
                await asyncio.get_running_loop().sock_sendall(self._connection, packet)
        except OSError:
            self._hang_up()

    def _hang_up(self) -> None:
        """The worker must not wait for a reply. This leads to the socket's close."""
        with suppress(OSError):
            self._connection.shutdown(socket.SHUT_RD)
