"""The two ways on which an attachment's requests and replies travel."""

import socket
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Protocol

import grpc

from kvd.client.inbox import Inbox
from kvd.client.outbox import Outbox
from kvd.client.transfer import Transfer
from kvd.protocol import wire
from kvd.protocol.connection import Connection
from kvd.v1 import kvd_pb2 as pb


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
        self._inbox = inbox = Inbox(fd_socket)
        self.read_done, self.replies, self.cancel = inbox.read_done, inbox.replies, inbox.cancel
        fd_socket.settimeout(None)
        self._sender = threading.Thread(target=self._send_queued, name="kvd-sender", daemon=True)
        self._sender.start()

    def send(self, message: pb.TransferRequest, alone: bool, origin: Transfer | None) -> int:
        self._last, self._inbox.awaited = None, message.id if alone else 0
        if not alone or len(data := message.SerializeToString()) > wire.FD_SOCKET_PART_BYTES:
            return self._outbox.add(message)
        self._write(data)  # the socket is empty, so one packet fits at once
        self._last = origin if self._takes_layers else None
        return message.id

    def repeat(self, request_id: int, transfer: Transfer) -> bool:
        if not (self._last and transfer.layers and transfer.repeats(self._last)):
            return False
        self._inbox.awaited = request_id
        self._write_packets([wire.layers_packet(request_id, transfer.layers)])
        return True

    def close(self) -> None:
        self._outbox.close()
        self._sender.join()
        self._inbox.close()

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
