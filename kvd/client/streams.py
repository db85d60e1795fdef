"""The two ways on which an attachment's requests and replies travel."""

import os
import select
import socket
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Protocol

import grpc

from kvd.client.outbox import Outbox
from kvd.client.reply import READ_SECONDS
from kvd.client.transfer import Transfer
from kvd.protocol import wire
from kvd.protocol.connection import Connection
from kvd.v1 import kvd_pb2 as pb

_PEEK = int(socket.MSG_PEEK | socket.MSG_DONTWAIT)
# After one or two of these, the reader takes over from a waiter that a signal's handler holds up.
_STALL_SECONDS = 0.5


class Stream(Protocol):
    def send(self, message: pb.TransferRequest, alone: bool, origin: Transfer | None) -> int:
        """Never blocks. Returns the id of the request that will carry this one.

        It is `alone` if every earlier one has had its reply.
        """

    def repeat(self, request_id: int, transfer: Transfer) -> bool:
        """Send a request that is alone, if its layers are all that differ from the last origin."""

    def read_done(self, request_id: int, take: Callable[[], bool]) -> None:
        """Wait a moment for this request to end well, in place of the reader of `replies`.

        That gets every other reply, and this one too unless `take` returns True.
        """

    def replies(self) -> Iterator[pb.TransferReply]:
        """They end when the stream breaks or is cancelled. That proves nothing about the pages."""

    def cancel(self) -> None: ...

    def close(self) -> None:
        """Call it once the fd socket is shut down for writing, and before that is closed."""


class GrpcStream:
    """For a daemon that takes no requests on its fd socket."""

    def __init__(self, connection: Connection) -> None:
        self._outbox = Outbox()
        self._call = connection.stub.Transfer(iter(self._outbox))

    def send(self, message: pb.TransferRequest, alone: bool, origin: Transfer | None) -> int:
        return self._outbox.add(message)

    def repeat(self, request_id: int, transfer: Transfer) -> bool:
        return False

    def read_done(self, request_id: int, take: Callable[[], bool]) -> None:
        pass

    def replies(self) -> Iterator[pb.TransferReply]:
        with suppress(grpc.RpcError):
            yield from self._call

    def cancel(self) -> None:
        self._call.cancel()

    def close(self) -> None:
        self._outbox.close()


class SocketStream:
    """On the fd socket, where a request passes through four threads fewer than on gRPC."""

    def __init__(self, fd_socket: socket.socket, takes_layers: bool) -> None:
        self._socket, self._takes_layers = fd_socket, takes_layers
        self._outbox = Outbox()
        self._last: Transfer | None = None  # what the daemon would repeat
        self._awaited = 0  # the id of a request that is alone, until a thread reads for it
        self._waiter = self._seen_waiter = 0  # the id of one whose waiter reads for it
        self._is_polled = False  # by a waiter, even one that has lost its place
        self._reading = threading.Lock()
        # To shut the socket down for reading would look like the daemon's close.
        self._cancelled = os.eventfd(0)
        self._reader_poll, self._waiter_poll = select.epoll(), select.poll()
        for source in (fd_socket, self._cancelled):
            self._reader_poll.register(source, select.EPOLLIN)
            self._waiter_poll.register(source, select.POLLIN)
        fd_socket.settimeout(None)
        self._sender = threading.Thread(target=self._send_queued, name="kvd-sender", daemon=True)
        self._sender.start()

    def send(self, message: pb.TransferRequest, alone: bool, origin: Transfer | None) -> int:
        self._last, self._awaited = None, message.id if alone else 0
        if not alone or len(data := message.SerializeToString()) > wire.FD_SOCKET_PART_BYTES:
            return self._outbox.add(message)
        self._write(data)  # the socket is empty, so one packet fits at once
        self._last = origin if self._takes_layers else None
        return message.id

    def repeat(self, request_id: int, transfer: Transfer) -> bool:
        if not (self._last and transfer.layers and transfer.repeats(self._last)):
            return False
        self._awaited = request_id
        self._write_packets([wire.layers_packet(request_id, transfer.layers)])
        return True

    def read_done(self, request_id: int, take: Callable[[], bool]) -> None:
        is_waiter = False
        try:
            with self._reading:
                if self._awaited != request_id or self._is_polled:
                    return
                is_waiter = self._is_polled = True
                self._awaited, self._waiter = 0, request_id
                self._reader_poll.modify(self._socket, 0)
            done = wire.done_packet(request_id)
            # Outside the lock, since a signal's handler that runs in here may need the reader.
            self._waiter_poll.poll(READ_SECONDS * 1e3)
            with self._reading:
                # It stays in the socket until it is taken, so that no exception loses it.
                if self._waiter and self._socket.recv(len(done) + 1, _PEEK) == done and take():
                    self._socket.recv(1)
                    self._end_wait()
        except (BlockingIOError, ConnectionResetError):  # an alarm's TimeoutError must pass
            pass
        finally:
            if is_waiter:
                self._is_polled = False
            if is_waiter and self._waiter:
                with self._reading:
                    if self._waiter == request_id:
                        self._end_wait()

    def replies(self) -> Iterator[pb.TransferReply]:
        with suppress(OSError):
            while self._cancelled not in (ready := dict(self._reader_poll.poll(_STALL_SECONDS, 2))):
                with self._reading:
                    if not ready:
                        self._take_over()
                        continue
                    if self._waiter and select.EPOLLIN in ready.values():
                        continue  # the socket is the waiter's, unless it has been closed
                    try:
                        packet = self._socket.recv(wire.FD_SOCKET_PACKET_BYTES, socket.MSG_DONTWAIT)
                    except BlockingIOError:  # its waiter has read it
                        continue
                    self._awaited = 0
                if not packet.startswith(wire.FD_SOCKET_REPLY):
                    return
                yield pb.TransferReply.FromString(packet[1:])

    def cancel(self) -> None:
        os.eventfd_write(self._cancelled, 1)

    def close(self) -> None:
        self._outbox.close()
        self._sender.join()
        with self._reading:
            self._awaited = self._waiter = 0
            self._reader_poll.close()
            os.close(self._cancelled)

    def _take_over(self) -> None:
        """Watch the socket again, unless its waiter has come since the last call."""
        if self._waiter in (0, self._seen_waiter):
            self._end_wait()
        self._seen_waiter = self._waiter

    def _end_wait(self) -> None:
        self._waiter = 0
        self._reader_poll.modify(self._socket, select.EPOLLIN)

    def _send_queued(self) -> None:
        for message in self._outbox:
            self._write(message.SerializeToString())

    def _write(self, data: bytes) -> None:
        size = wire.FD_SOCKET_PART_BYTES
        self._write_packets(
            (wire.FD_SOCKET_PART if start + size < len(data) else wire.FD_SOCKET_REQUEST)
            + data[start : start + size]
            for start in range(0, len(data), size)
        )

    def _write_packets(self, packets: Iterable[bytes]) -> None:
        try:
            for packet in packets:
                self._socket.send(packet, socket.MSG_NOSIGNAL)
        except OSError as error:
            if error.errno is None:  # a signal's handler has raised it
                raise
            # Nothing may follow half a request. The daemon's close will end the replies.
            with suppress(OSError):
                self._socket.shutdown(socket.SHUT_WR)
