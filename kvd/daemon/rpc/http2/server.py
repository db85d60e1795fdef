"""Serves grpcio's handlers on a listening socket."""

import asyncio
import logging
import socket
from collections.abc import Iterable
from functools import partial
from typing import NamedTuple

import grpc
from jh2.errors import ErrorCodes

from kvd.daemon.rpc.http2.call import Call
from kvd.daemon.rpc.http2.connection import Connection
from kvd.daemon.rpc.http2.stream import Stream

log = logging.getLogger(__name__)

_MAX_HELD_BYTES = 1 << 30
_BACKLOG = 4096


class _Details(NamedTuple):
    method: str


class Server:
    """A gRPC server, to which generated code adds services as it does to grpcio's.

    Requests that are partly read and replies that are partly sent take `most_bytes` at most. Past
    that, the client with the most is cut off, so that one that has stalled harms no other.
    """

    def __init__(self, most_bytes: int = _MAX_HELD_BYTES) -> None:
        self._most_bytes, self._held = most_bytes, 0
        self._handlers: list[grpc.GenericRpcHandler] = []
        self._connections: set[Connection] = set()
        self._tasks: set[asyncio.Task[None]] = set()

    def add_generic_rpc_handlers(self, handlers: Iterable[grpc.GenericRpcHandler]) -> None:
        """The first handler that has a method serves it."""
        self._handlers += handlers

    def add_registered_method_handlers(self, *_: object) -> None:
        """Generated code gives the same handlers in both ways."""

    def start(self, listener: socket.socket) -> None:
        listener.listen(_BACKLOG)
        listener.setblocking(False)
        self._accepting = asyncio.create_task(self._accept(listener))
        self._accepting.add_done_callback(lambda _: listener.close())

    async def stop(self, patience: float) -> None:
        """Refuse new calls, and cancel those that do not end in `patience` seconds."""
        self._accepting.cancel()
        await asyncio.wait([self._accepting])
        for connection in self._connections:
            connection.dismiss()
        deadline = asyncio.get_running_loop().time() + patience
        # Only by hanging up does a client show that it has read its last reply.
        while self._connections and asyncio.get_running_loop().time() < deadline:
            await asyncio.sleep(0.01)
        for connection in list(self._connections):
            connection.close()
        await asyncio.sleep(0)

    async def _accept(self, listener: socket.socket) -> None:
        """Out of descriptors, uvloop's own server would hang up on each client, and log nothing."""
        loop = asyncio.get_running_loop()
        new_connection = partial(Connection, self._serve, self._hold, self._connections)
        while True:
            try:
                client, _ = await loop.sock_accept(listener)
                await loop.connect_accepted_socket(new_connection, client)
            except OSError as error:
                log.error("cannot accept a client (%s); raise the limit on open files", error)
                await asyncio.sleep(1)

    def _serve(self, stream: Stream) -> None:
        details = _Details(stream.headers.get(b":path", b"").decode(errors="replace"))
        handler = next(filter(None, (each.service(details) for each in self._handlers)), None)
        stream.task = asyncio.create_task(Call(stream, handler).run())
        self._tasks.add(stream.task)
        stream.task.add_done_callback(self._tasks.discard)

    def _hold(self, more: int) -> None:
        self._held += more
        if self._held - more <= self._most_bytes < self._held:
            asyncio.get_running_loop().call_soon(self._cut_off)

    def _cut_off(self) -> None:
        while self._held > self._most_bytes:
            connection = max(self._connections, key=lambda each: each.held)
            log.warning(
                "cut off a client whose unfinished calls held %d MiB; "
                "it has stalled, or should make fewer large calls at once",
                connection.held >> 20,
            )
            connection.close(ErrorCodes.ENHANCE_YOUR_CALM)
