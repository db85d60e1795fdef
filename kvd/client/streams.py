"""The two ways on which an attachment's requests and replies travel."""

import os
import select
import socket
import threading
from collections.abc import Iterator
from contextlib import suppress
from typing import Protocol

import grpc

from kvd.client.outbox import Outbox
from kvd.protocol import wire
from kvd.protocol.connection import Connection
from kvd.v1 import kvd_pb2 as pb


class Stream(Protocol):
    def send(self, message: pb.TransferRequest, alone: bool) -> int:
        """Never blocks. Returns the id of the request that will carry this one.

        It is `alone` if every earlier one has had its reply.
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

    def send(self, message: pb.TransferRequest, alone: bool) -> int:
        return self._outbox.add(message)

    def replies(self) -> Iterator[pb.TransferReply]:
        with suppress(grpc.RpcError):
            yield from self._call

    def cancel(self) -> None:
        self._call.cancel()

    def close(self) -> None:
        self._outbox.close()


class SocketStream:
    """On the fd socket, where a request passes through four threads fewer than on gRPC."""

    def __init__(self, fd_socket: socket.socket) -> None:
        self._socket = fd_socket
        self._outbox = Outbox()
        # To shut the socket down for reading would look like the daemon's close.
        self._cancelled = os.eventfd(0)
        fd_socket.settimeout(None)
        self._sender = threading.Thread(target=self._send_queued, name="kvd-sender", daemon=True)
        self._sender.start()

    def send(self, message: pb.TransferRequest, alone: bool) -> int:
        if not alone or len(data := message.SerializeToString()) > wire.FD_SOCKET_PART_BYTES:
            return self._outbox.add(message)
        self._write(data)  # the socket is empty, so one packet fits at once
        return message.id

    def replies(self) -> Iterator[pb.TransferReply]:
        poll = select.poll()
        for source in (self._socket, self._cancelled):
            poll.register(source, select.POLLIN)
        with suppress(OSError):
            while self._cancelled not in dict(poll.poll()):
                packet = self._socket.recv(wire.FD_SOCKET_PACKET_BYTES)
                if not packet.startswith(wire.FD_SOCKET_REPLY):
                    return
                yield pb.TransferReply.FromString(packet[1:])

    def cancel(self) -> None:
        os.eventfd_write(self._cancelled, 1)

    def close(self) -> None:
        self._outbox.close()
        self._sender.join()
        os.close(self._cancelled)

    def _send_queued(self) -> None:
        for message in self._outbox:
            self._write(message.SerializeToString())

    def _write(self, data: bytes) -> None:
        try:
            for start in range(0, len(data), wire.FD_SOCKET_PART_BYTES):
                stop = start + wire.FD_SOCKET_PART_BYTES
                kind = wire.FD_SOCKET_PART if stop < len(data) else wire.FD_SOCKET_REQUEST
                self._socket.send(kind + data[start:stop], socket.MSG_NOSIGNAL)
        except OSError:
            # Nothing may follow half a request. The daemon's close will end the replies.
            with suppress(OSError):
                self._socket.shutdown(socket.SHUT_WR)
